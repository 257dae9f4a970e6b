"""Opens a model, whichever way it is stored."""

import os

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from samesay import checks
from samesay.errors import InputError
from samesay.model import stored
from samesay.model.checkpoint import Checkpoint, Pretrained, Target
from samesay.model.files import Files
from samesay.model.gptq_layout import GptqLayout
from samesay.model.sharding import check_mesh
from samesay.model.tensors import FLOAT_TYPES
from samesay.model.weights import Weights, fill
from samesay.quant import recipes
from samesay.quant.rounding import check_format

_SHORT_NAMES = {"f32": "float32", "fp32": "float32", "bf16": "bfloat16", "f16": "float16", "fp16": "float16"}


def load(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    quant: str | None = None,
    mesh: Mesh | None = None,
    invariant: bool = True,
) -> Pretrained:
    """Loads a hub model or a folder for use with the pure functions. `samesay.load` describes the arguments."""
    if quant is not None:
        check_format(quant)
    wanted, target = dtype_name(dtype), Target(check_mesh(mesh), checks.flag("invariant", invariant))
    files = Files(model, revision)
    if manifest := stored.Manifest.find(files):
        _refuse_second_rounding(files, manifest.recipe["format"], quant)
        manifest.verify(files)
        return stored.restore(Checkpoint(files, target), manifest, wanted)
    checkpoint = Checkpoint(files, target)
    recipe = None if quant is None else recipes.rounding(quant)
    if layout := GptqLayout.find(checkpoint):
        _refuse_second_rounding(files, "int4", quant)
        recipe, quant = layout.recipe, None
    weights = Weights(checkpoint, layout, wanted)
    filled = fill(weights.empty, lambda slot: weights.convert(slot, quant))
    return checkpoint.pretrained(filled, recipe and stored.pinned(recipe, filled), weights.fingerprint())


def is_quantised(files: Files) -> bool:
    return bool(stored.Manifest.find(files) or GptqLayout.find(Checkpoint(files)))


def dtype_name(dtype: DTypeLike | None) -> str | None:
    if dtype is None:
        return None
    try:
        name = jnp.dtype(_SHORT_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = ""
    if name not in FLOAT_TYPES.values():
        raise InputError(f"dtype is {dtype!r}, but must be one of {', '.join(FLOAT_TYPES.values())}")
    return name


def _refuse_second_rounding(files: Files, stored_as: str, quant: str | None) -> None:
    if quant not in (None, stored_as):
        raise InputError(
            f"quant is {quant!r}, but {files.name} is already {stored_as}; start from the unquantised model"
        )
