"""Fills an empty model from safetensors, one tensor at a time."""

import json
import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import xxhash

from samesay.model.causal import CausalLM
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.exports import exact
from samesay.model.checkpoints.gptq_layout import GptqLayout
from samesay.model.files.tensors import FLOAT_TYPES, Tensors, shards
from samesay.model.layers.slots import Slot
from samesay.model.parameters import parameters
from samesay.model.placement import Rounding, place
from samesay.quant import Matrix


class Weights:
    """A checkpoint's tensors, all checked against the model before any is converted."""

    def __init__(
        self, checkpoint: Checkpoint, layout: GptqLayout | None, exported: exact.Manifest | None, dtype: str | None
    ) -> None:
        config, family = checkpoint.config, checkpoint.family
        self._embedding, self._head = f"{family.embedding_name}.weight", f"{family.head_name}.weight"
        self._tensors = tensors = Tensors(
            checkpoint.files.name, shards(checkpoint.files, layout.file_stem if layout else None)
        )
        tensors.entries = {
            name: entry for stored, entry in tensors.entries.items() if (name := family.tensor_name(stored))
        }
        checkpoint.keep_names({name: entry.name for name, entry in tensors.entries.items() if name != entry.name})
        self._layout = layout
        tied = config.tied and self._is_tied((config.vocabulary, config.hidden))
        tensors.require(self._embedding, (config.vocabulary, config.hidden))
        self.empty = checkpoint.empty(dtype or FLOAT_TYPES[tensors.entries[self._embedding].dtype], tied=tied)
        needed = {name for slot in jax.tree.leaves(self.empty) for name in self._require(slot)}
        if unused := sorted(name for name in tensors.entries.keys() - needed if not self._is_harmless(name)):
            warnings.warn(
                f"{tensors.source}: its config has no use for {len(unused)} tensors, such as {unused[0]}", stacklevel=2
            )
        self._needed = needed
        self._exact = exact.Reader(checkpoint.files, exported) if exported else None
        self._names = {id(slot): name for name, slot in parameters(self.empty)}

    def convert(self, slot: Slot, form: str | None, bits: int = 4) -> Any:
        """A parameter's value: a `Matrix` in the given format, or a float32 vector."""
        if self._layout and self._layout.holds(self._tensors, slot):
            return place(self.empty, slot, self._layout.read(self._tensors, slot))
        values = self.read(slot)
        if self._exact and (name := self._names[id(slot)]) in self._exact.manifest.parameters:
            return place(self.empty, slot, self._exact.restore(name, values))
        value = values if slot.split is None else Matrix.from_rows("dense", [values], values.shape[1])
        return place(self.empty, slot, value, Rounding(form, bits) if form else None)

    def read(self, slot: Slot) -> Any:
        first, *others = parts = [x.T if slot.transposed else x for x in map(self._tensors.read, slot.tensors)]
        if slot.offset:
            return np.concatenate(parts).astype(np.float32) + np.float32(slot.offset)
        mixed = any(other.dtype != first.dtype for other in others)
        return np.concatenate([x.astype(np.float32) for x in parts] if mixed else parts) if others else first

    def former_names(self) -> list[str]:
        """The names that samesay 0.1.0 gave these weights, from their files. Every slot must have been read."""
        digests = {name: self._tensors.digests[name] for name in self._needed}
        content = json.dumps([self.empty.config.identity(), digests], sort_keys=True)
        earlier = self._exact.manifest.former_names if self._exact else []
        return [f"xxh3:{xxhash.xxh3_128_hexdigest(content.encode())}", *earlier]

    def _require(self, slot: Slot) -> list[str]:
        if self._layout and self._layout.holds(self._tensors, slot):
            return self._layout.require(self._tensors, slot)
        for name, shape in slot.tensors.items():
            self._tensors.require(name, shape[::-1] if slot.transposed else shape)
        return list(slot.tensors)

    def _is_tied(self, shape: tuple[int, int]) -> bool:
        """Whether the head is the embedding. A tied checkpoint may store either or both; two that differ are kept."""
        tensors = self._tensors
        if self._head not in tensors.entries:
            return self._head.replace(".weight", ".qweight") not in tensors.entries
        tensors.require(self._head, shape)
        if self._embedding in tensors.entries:
            for name in (self._embedding, self._head):
                tensors.read(name)
            if tensors.digests[self._embedding] != tensors.digests[self._head]:
                return False
        tensors.entries.setdefault(self._embedding, tensors.entries.pop(self._head))
        return True

    def _is_harmless(self, unused: str) -> bool:
        """Whether an unused tensor is RoPE's frequencies, as in old checkpoints, or a GPTQ packer's bias of zeros."""
        return unused.endswith("rotary_emb.inv_freq") or (
            unused.endswith(".bias") and not self._tensors.read(unused).any()
        )


def fill(empty: CausalLM, value_of: Callable[[Slot], Any]) -> CausalLM:
    slots, structure = jax.tree.flatten(empty)
    # The largest go first, while there is most room for their temporary copies.
    order = sorted(range(len(slots)), key=lambda i: -math.prod(slots[i].shape))
    # Several processes must start their programs in one order.
    with ThreadPoolExecutor(1 if empty.mesh is not None and empty.mesh.is_multi_process else 2) as pool:
        values = dict(zip(order, pool.map(value_of, (slots[i] for i in order)), strict=True))
    return jax.tree.unflatten(structure, [values[i] for i in range(len(slots))])
