"""Opens a model, whichever way it is stored."""

import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from samesay import checks, forks
from samesay.errors import InputError
from samesay.model.causal import CausalLM, check_kv_quant
from samesay.model.checkpoints import layouts, mapped, stored
from samesay.model.checkpoints.checkpoint import Checkpoint, Pretrained, Target
from samesay.model.checkpoints.exports import exact
from samesay.model.checkpoints.footprint import Footprint
from samesay.model.checkpoints.weights import Weights, fill
from samesay.model.files.buckets import AnyPath
from samesay.model.files.folder import Files
from samesay.model.files.tensors import FLOAT_TYPES, Tensors, shard_names, shards
from samesay.model.parallel.sharding import check_mesh
from samesay.model.parameters import check_for_any_jit, parameters
from samesay.quant.rounding import check_format

_SHORT_NAMES = {"f32": "float32", "fp32": "float32", "bf16": "bfloat16", "f16": "float16", "fp16": "float16"}


@jax.core.eval_context()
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
    """Loads a model for use with the pure functions. `samesay.load` describes the arguments.

    `max_context` is the longest sequence that the model must take. It chooses the angles of one that has longrope.
    """
    max_context = None if max_context is None else checks.integer("max_context", max_context, 1)
    pretrained = open_model(
        model, revision=revision, dtype=dtype, quant=quant, mesh=mesh, invariant=invariant, max_context=max_context
    )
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
    capped: bool = False,
    kv_quant: str | None = None,
) -> Pretrained:
    """Loads a model that samesay itself will compile, and so with the compiler's options that it needs.

    A `max_context` beyond the model's longest is refused, unless it may be `capped` to that. `kv_quant` is only
    checked, so that a cache that the model cannot have is refused before its weights are read.
    """
    check_kv_quant(kv_quant)
    if quant is not None:
        check_format(quant)
    wanted, target = dtype_name(dtype), Target(check_mesh(mesh), checks.flag("invariant", invariant), max_context)
    forks.check()
    source = Source(Files(model, revision), target)
    if not capped and (max_context or 0) > (most := source.checkpoint.config.context):
        raise InputError(f"max_context is {max_context}, but the model was made for at most {most} tokens")
    if kv_quant:
        empty = source.checkpoint.empty(source.footprint(wanted).dtype, tied=source.checkpoint.config.tied)
        empty.cache_bytes_per_token(kv_quant)
    weights = source.weights(wanted, quant)
    kept = mapped.Kept(weights.empty, source.paths(), [quant, source.recipe, source.checkpoint.fields.values])
    if found := kept.open():
        return source.checkpoint.known_as(*found)
    filled = fill(weights.empty, lambda slot: weights.convert(slot, quant))
    pretrained = source.checkpoint.pretrained(filled, weights.finish(quant), weights.former_names())
    is_widened = "widened" in (pretrained.recipe or {})  # only reading them tells what that costs, which must be logged
    if not is_widened and kept.keep(filled, pretrained.provenance) and (found := kept.open()):
        return source.checkpoint.known_as(*found)  # mapped, so that the next model cannot make room by removing it
    return pretrained


class Source:
    """A model's files, before its weights are read. `recipe` says how they are quantised, if they are."""

    def __init__(self, files: Files, target: Target | None = None) -> None:
        self.files = files
        self._manifest = self._exported = self._gguf = None
        if files.gguf:
            from samesay.model.checkpoints.gguf.model import Gguf  # other models do not wait for its import

            self._gguf = Gguf(files, target)
            self.checkpoint, self.layout = self._gguf.checkpoint, self._gguf.layout
        elif manifest := stored.Manifest.find(files):
            manifest.verify_companions(files)
            self.checkpoint, self.layout, self._manifest = Checkpoint(files, target), None, manifest
        else:
            self.checkpoint = Checkpoint(files, target)
            self.layout, self._exported = layouts.find(self.checkpoint), exact.Manifest.find(files)
        known = self._manifest or self._exported or self.layout
        self.recipe, self._mesh = known.recipe if known else None, target.mesh if target else None

    @property
    def is_original(self) -> bool:
        """Whether it is in safetensors that samesay did not write."""
        return not (self._manifest or self._exported or self._gguf)

    def weights(self, dtype: str | None, quant: str | None) -> Weights | stored.Restored:
        """The weights, once it is known that they fit in memory in this format."""
        if self.files.hub:  # before their download, by the config alone
            self.check_memory(self.footprint(dtype), quant)
        weights = self._open(dtype)
        self.check_memory(self._footprint(weights.empty, weights.empty.dtype), quant)
        return weights

    def footprint(self, dtype: str | None) -> Footprint:
        """What the small files say of the weights' memory."""
        checkpoint, manifest = self.checkpoint, self._manifest
        config = dataclasses.replace(checkpoint.config, tied=manifest.tied) if manifest else checkpoint.config
        family: Any = checkpoint.family
        return self._footprint(family(config), dtype or (manifest.dtype if manifest else checkpoint.stated_dtype))

    def check_memory(self, footprint: Footprint, quant: str | None) -> None:
        footprint.check(self.files.name, quant, self._mesh)

    def download_size(self) -> int:
        """The bytes in the weights' files. It raises if one is missing."""
        if self._manifest:
            return sum(size for size, _ in self._manifest.files.values())
        return sum(map(self.files.size, self._weight_files()))

    def paths(self) -> list[AnyPath]:
        """The files that decide the weights' values, beside config.json."""
        names = [stored.MANIFEST, *self._manifest.files] if self._manifest else self._weight_files()
        if self._exported:
            names = [*names, exact.MANIFEST, *(f"{exact.FOLDER}/{name}" for name in self._exported.files)]
        return [self.files.folder / name for name in (*names, layouts.SETTINGS) if self.files.holds(name)]

    def safetensors(self) -> Tensors:
        """The tensors of a model that is in safetensors, whose files this downloads."""
        return Tensors(self.files.name, shards(self.files, self._file_stem))

    @property
    def _file_stem(self) -> str | None:
        return self.layout.file_stem if self.layout else None

    def _weight_files(self) -> list[str]:
        return self.files.gguf or shard_names(self.files, self._file_stem)

    def _footprint(self, blank: CausalLM, dtype: str) -> Footprint:
        widened: set[str] = set()
        if self._manifest:
            forms = self._manifest.formats
        elif self._exported:
            forms = {name: fields.get("form", "dense") for name, fields in self._exported.parameters.items()}
        elif self.layout:
            forms = {name: self.layout.expected_form(slot) for name, slot in parameters(blank)}
            widened = {name for name, slot in parameters(blank) if self.layout.expects_to_widen(slot)}
        else:
            forms = {}
        kept = {name: form for name, form in forms.items() if form != "dense"}
        return Footprint(blank, dtype, kept, self.recipe, widened)

    def _open(self, dtype: str | None) -> Weights | stored.Restored:
        if self._manifest:
            return stored.Restored(self.checkpoint, self._manifest, dtype)
        if self._gguf:
            return Weights(self.checkpoint, self._gguf.tensors(), self.layout, None, dtype)
        return Weights(self.checkpoint, self.safetensors(), self.layout, self._exported, dtype)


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
