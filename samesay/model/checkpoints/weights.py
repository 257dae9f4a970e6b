"""Fills an empty model from safetensors, one tensor at a time."""

import json
import logging
import math
import re
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import xxhash

from samesay.memory import spelled
from samesay.model.causal import CausalLM
from samesay.model.checkpoints import fused, requantising
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.exports import exact
from samesay.model.checkpoints.layouts import Layout, Part, grids
from samesay.model.checkpoints.layouts.joining import join
from samesay.model.files.tensors import FLOAT_TYPES, Tensors
from samesay.model.layers.slots import Slot
from samesay.model.parameters import parameters
from samesay.model.placement import Rounding, place
from samesay.quant import Matrix, recipes

logger = logging.getLogger(__name__)
# How the names end of the tensors with which other engines round activations and the KV cache.
_UNAPPLIED = re.compile(r"\.(input|output|activation|act|prob|q|k|v|kv)_(scale|scale_ub|zero_point)$")


class Reader:
    """Makes a model's parameters from tensors, once it has been given the `empty` model."""

    empty: CausalLM

    def __init__(self, tensors: Tensors, layout: Layout | None, experts: int) -> None:
        self._tensors, self._layout, self._fused = tensors, layout, fused.unstack(tensors, experts)
        self._recipe = layout.recipe if layout else None
        self._exact: exact.Reader | None = None
        self._names: dict[int, str] = {}  # of the slots, for `_exact`
        self._widened: list[Slot] = []  # those that are stored quantised, and that no form holds

    def require(self, slots: list[Slot]) -> set[str]:
        """Checks the tensors for these slots, and gives their names."""
        return {name for slot in slots for part in self._parts(slot) for name in self._require(part)}

    def convert(self, slot: Slot, form: str | None, bits: int = 4) -> Any:
        """A parameter's value: a `Matrix` in the given format, or a float32 vector."""
        rounding = requantising.rounding_for(self._recipe, form, bits)
        value = self._value(slot, "float32" if form else self.empty.dtype)
        if not isinstance(value, Matrix):
            return place(self.empty, slot, value)
        if slot.split and slot.split.halves:  # which no quantised format holds
            return place(self.empty, slot, grids.dense(grids.as_floats(value, self.empty.dtype)))
        if value.form == "dense" and any(map(self._holds, self._parts(slot))):
            self._widened.append(slot)
            rounding = Rounding(form, bits) if form else None
        return place(self.empty, slot, requantising.ready(value, slot, rounding), rounding)

    def read(self, slot: Slot) -> np.ndarray:
        """A parameter's exact values, as floats."""
        value = self._value(slot, "float32")
        return grids.as_floats(value, "float32") if isinstance(value, Matrix) else value

    def warn_of_unused(self, used: set[str]) -> None:
        if unused := sorted(name for name in self._tensors.entries.keys() - used if not self._is_harmless(name)):
            count = f"{len(unused)} tensors, such as {unused[0]}"
            warnings.warn(f"{self._tensors.source}: its config has no use for {count}", stacklevel=3)

    def _is_harmless(self, unused: str) -> bool:
        """Whether an unused tensor is RoPE's frequencies, a spare, a scale that goes unapplied, or a bias of zeros."""
        return (
            unused.endswith("rotary_emb.inv_freq")
            or self.empty.is_spare(unused)
            or bool(self._layout and self._layout.unapplied and _UNAPPLIED.search(unused))
            or (unused.endswith(".bias") and not self._tensors.read(unused).any())
        )

    def _parts(self, slot: Slot) -> list[Part]:
        return Part.all_of(fused.as_stored(slot, self._fused))

    def _value(self, slot: Slot, dtype: str) -> np.ndarray | Matrix:
        """A vector, or a matrix in plain rows. If that has to be widened, it is to `dtype`."""
        if any(map(self._holds, parts := self._parts(slot))):
            return join([self._matrix(part, dtype) for part in parts], slot.stack, dtype)
        values = self._floats(fused.as_stored(slot, self._fused))
        if self._exact and (name := self._names[id(slot)]) in self._exact.manifest.parameters:
            return self._exact.restore(name, values)
        return values if slot.split is None else Matrix.from_rows("dense", [values], values.shape[1])

    def _floats(self, slot: Slot) -> Any:
        first, *others = parts = [x.T if slot.transposed else x for x in map(self._tensors.read, slot.tensors)]
        if slot.offset:
            return np.concatenate(parts).astype(np.float32) + np.float32(slot.offset)
        mixed = any(other.dtype != first.dtype for other in others)
        return np.concatenate([x.astype(np.float32) for x in parts] if mixed else parts) if others else first

    def _matrix(self, part: Part, dtype: str) -> Matrix:
        if not (self._layout and self._holds(part)):
            values = self._tensors.read(part.name)
            return grids.dense(values.T if part.transposed else values)
        matrix = self._layout.read(self._tensors, part._replace(dtype=dtype))
        # Narrowed at once, so that a layer's experts are never all in float32.
        return grids.dense(grids.as_floats(matrix, dtype)) if matrix.form == "dense" else matrix

    def _holds(self, part: Part) -> bool:
        return self._layout is not None and len(part.shape) == 2 and self._layout.holds(self._tensors, part)

    def _require(self, part: Part) -> list[str]:
        if self._layout and self._holds(part):
            return self._layout.require(self._tensors, part)
        self._tensors.require(part.name, part.stored_shape)
        return [part.name]


class Weights(Reader):
    """A checkpoint's tensors, all checked against the model before any is converted."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Tensors,
        layout: Layout | None,
        exported: exact.Manifest | None,
        dtype: str | None,
    ) -> None:
        config, family = checkpoint.config, checkpoint.family
        self._embedding, self._head = (
            Part(f"{name}.weight", (config.vocabulary, config.hidden), False, False)
            for name in (family.embedding_name, family.head_name)
        )
        tensors.entries = {
            name: entry for stored, entry in tensors.entries.items() if (name := family.tensor_name(stored))
        }
        checkpoint.keep_names({name: entry.name for name, entry in tensors.entries.items() if name != entry.name})
        super().__init__(tensors, layout, config.experts)
        tied = config.tied and self._is_tied()
        self._require(self._embedding)
        self.empty = checkpoint.empty(
            dtype or self._own_dtype(checkpoint), tied=tied, imported=bool(layout or exported)
        )
        self._needed = self.require(jax.tree.leaves(self.empty))
        self.warn_of_unused(self._needed)
        if layout and layout.unapplied:
            logger.warning(
                "%s also asks to have its %s quantised; samesay takes only its weights, so logits differ a little from "
                "those of engines that do",
                tensors.source,
                " and ".join(layout.unapplied),
            )
        if exported:
            self._exact, self._recipe = exact.Reader(checkpoint.files, exported), exported.recipe
            self._names = {id(slot): name for name, slot in parameters(self.empty)}

    def finish(self, form: str | None, bits: int = 4) -> dict[str, Any] | None:
        """The recipe of what `convert` has made. If it widened any matrix, this logs what that costs."""
        if rounding := requantising.rounding_for(self._recipe, form, bits):
            return recipes.rounding(*rounding, source=self._recipe)
        if not self._recipe or not self._widened:
            return self._recipe
        if form:
            return self._recipe | {"rounded": len(self._widened)}
        cheaper = [self._recipe["format"]] if self._recipe["format"] else ["int8", "int4"]
        count = sum(math.prod(slot.shape) for slot in self._widened)
        logger.warning(
            "%s has %s weights that none of samesay's formats holds exactly, so they are widened to %s and take %s; "
            "quant would round them again, to %s",
            self._tensors.source,
            f"{count:,}",
            self.empty.dtype,
            spelled(count * np.dtype(self.empty.dtype).itemsize),
            " or ".join(f"{spelled(count * recipes.BITS[name] / 8)} as {name}" for name in cheaper),
        )
        return self._recipe | {"format": None, "widened": len(self._widened)}

    def former_names(self) -> list[str]:
        """The names that samesay 0.1.0 gave these weights, from their files. Every slot must have been read."""
        digests = {name: self._tensors.digests[name] for name in self._needed}
        content = json.dumps([self.empty.config.identity(), digests], sort_keys=True)
        earlier = self._exact.manifest.former_names if self._exact else []
        return [f"xxh3:{xxhash.xxh3_128_hexdigest(content.encode())}", *earlier]

    def _own_dtype(self, checkpoint: Checkpoint) -> str:
        """The type of the embedding; or if that is quantised, the one that the config names."""
        if not self._holds(self._embedding):
            return FLOAT_TYPES[self._tensors.entries[self._embedding.name].dtype]
        return checkpoint.stated_dtype

    def _is_tied(self) -> bool:
        """Whether the head is the embedding. A tied checkpoint may store either or both; two that differ are kept."""
        tensors, head, embedding = self._tensors, self._head.name, self._embedding.name
        if self._holds(self._head):
            return False
        if head not in tensors.entries:
            return True
        self._require(self._head)
        if self._holds(self._embedding):
            return False
        if embedding in tensors.entries:
            for name in (embedding, head):
                tensors.read(name)
            if tensors.digests[embedding] != tensors.digests[head]:
                return False
        tensors.entries.setdefault(embedding, tensors.entries.pop(head))
        return True


def fill(empty: CausalLM, value_of: Callable[[Slot], Any]) -> CausalLM:
    slots, structure = jax.tree.flatten(empty)
    # The largest go first, while there is most room for their temporary copies.
    order = sorted(range(len(slots)), key=lambda i: -math.prod(slots[i].shape))
    # Several processes must start their programs in one order.
    with ThreadPoolExecutor(1 if empty.mesh is not None and empty.mesh.is_multi_process else 2) as pool:
        values = dict(zip(order, pool.map(value_of, (slots[i] for i in order)), strict=True))
    return jax.tree.unflatten(structure, [values[i] for i in range(len(slots))])
