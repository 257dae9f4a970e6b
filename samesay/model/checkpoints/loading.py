"""Opens a model, whichever way it is stored."""

import os

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from samesay import checks, forks
from samesay.errors import InputError
from samesay.model.checkpoints import layouts, stored
from samesay.model.checkpoints.checkpoint import Checkpoint, Pretrained, Target
from samesay.model.checkpoints.exports import exact
from samesay.model.checkpoints.weights import Weights, fill
from samesay.model.files.folder import Files
from samesay.model.files.tensors import FLOAT_TYPES, Tensors, shards
from samesay.model.parallel.sharding import check_mesh
from samesay.model.parameters import check_for_any_jit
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
    max_context: int | None = None,
) -> Pretrained:
    """Loads a hub model or a folder for use with the pure functions. `samesay.load` describes the arguments.

    `max_context` is the longest sequence that the model must take. It chooses the angles of one that has longrope.
    """
    max_context = None if max_context is None else checks.integer("max_context", max_context, 1)
    pretrained = open_model(
        model, revision=revision, dtype=dtype, quant=quant, mesh=mesh, invariant=invariant, max_context=max_context
    )
    if (max_context or 0) > (most := pretrained.model.config.context):
        raise InputError(f"max_context is {max_context}, but the model was made for at most {most} tokens")
    check_for_any_jit(pretrained.model)
    return pretrained


def open_model(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    quant: str | None = None,
    mesh: Mesh | None = None,
    invariant: bool = True,
    max_context: int | None = None,
) -> Pretrained:
    """Loads a model that samesay itself will compile, and so with the compiler's options that it needs."""
    if quant is not None:
        check_format(quant)
    wanted, target = dtype_name(dtype), Target(check_mesh(mesh), checks.flag("invariant", invariant), max_context)
    forks.check()
    source = Source(Files(model, revision), target)
    weights = source.weights(wanted)
    filled = fill(weights.empty, lambda slot: weights.convert(slot, quant))
    return source.checkpoint.pretrained(filled, weights.finish(quant), weights.former_names())


class Source:
    """A model's files, before its weights are read. `recipe` says how they are quantised, if they are."""

    def __init__(self, files: Files, target: Target | None = None) -> None:
        if manifest := stored.Manifest.find(files):
            manifest.verify_companions(files)
        self.checkpoint, self._manifest = Checkpoint(files, target), manifest
        self.layout = None if manifest else layouts.find(self.checkpoint)
        self._exported = None if manifest else exact.Manifest.find(files)
        known = manifest or self._exported or self.layout
        self.recipe = known.recipe if known else None

    def weights(self, dtype: str | None) -> Weights | stored.Restored:
        if self._manifest:
            return stored.Restored(self.checkpoint, self._manifest, dtype)
        files = self.checkpoint.files
        tensors = Tensors(files.name, shards(files, self.layout.file_stem if self.layout else None))
        return Weights(self.checkpoint, tensors, self.layout, self._exported, dtype)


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
