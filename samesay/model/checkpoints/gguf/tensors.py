"""A GGUF file's tensors under the names, and with the rows, that they had before llama.cpp's converter."""

import collections
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from samesay import decimals
from samesay.errors import CheckpointError
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.gguf import blocks
from samesay.model.checkpoints.gguf.architectures import ROPE_TENSORS
from samesay.model.checkpoints.gguf.header import Stored
from samesay.model.checkpoints.gguf.places import Finder, Place
from samesay.model.checkpoints.layouts import Layout, Part, grids
from samesay.model.files.tensors import Entry, Tensors
from samesay.quant import Matrix, recipes

ReadRows = Callable[[Stored, int, int], np.ndarray]  # a tensor's rows as bytes, given the first and their count


class GgufTensors(Tensors):
    """A GGUF file's tensors, checked against its config. `read` gives any of them as floats."""

    def __init__(
        self, checkpoint: Checkpoint, architecture: str, stored: Mapping[str, Stored], read_rows: ReadRows
    ) -> None:
        super().__init__(checkpoint.files.name, [])
        self._read_rows, self.places, self.forms = read_rows, dict[str, Place](), dict[str, str]()
        finder = Finder(self.source, architecture, checkpoint.config, stored)
        family: Any = checkpoint.family
        for slot in jax.tree.leaves(family(checkpoint.config)):
            places = {place.part.name: place for place in finder.places(slot)}
            keeps_codes = slot.split is not None and all(place.moves_whole_blocks for place in places.values())
            form = blocks.shared_form(place.stored.kind for place in places.values())
            self.forms |= dict.fromkeys(places, form if keeps_codes else "dense")
            self.places |= places
        used, layers = {*ROPE_TENSORS, *(x.stored.name for x in self.places.values())}, checkpoint.config.layers
        # The layers that predict further tokens come after the model's own.
        spare = tuple(f"blk.{layers + n}." for n in range(checkpoint.fields.natural("mtp_num_hidden_layers", 0)))
        if unused := sorted(name for name in stored.keys() - used if not name.startswith(spare)):
            raise CheckpointError(f"{self.source} has the tensor {unused[0]!r:.80}, which is not supported")
        for name, (part, tensor, *_) in self.places.items():
            shape = part.shape[::-1] if part.transposed else part.shape
            kind = tensor.kind.name if tensor.kind in blocks.FLOATS else "F32"
            self.entries[name] = Entry(Path(tensor.file), name, shape, kind)

    def read(self, name: str) -> np.ndarray:
        part, tensor, first, order, _, offset = place = self.places[name]
        values = blocks.floats(tensor.kind, self._rows(name))
        if len(part.shape) > 1:
            values = place.with_inputs_in_order(values).reshape(part.shape)
            return values.T if part.transposed else values
        values = values[0, first : first + part.shape[0]]
        values = values if order is None else values[order]
        if name.endswith(".A_log"):  # the converter leaves minus its exponential
            if not np.all(np.isfinite(values) & (values < 0)):
                raise CheckpointError(f"{tensor.file}: tensor {tensor.name} must hold negative numbers")
            return np.array([decimals.log(-float(x)) for x in values], np.float32)
        return values.astype(np.float32) - np.float32(offset) if offset else values

    def matrix(self, name: str) -> Matrix:
        """A quantised matrix in plain rows, in the form of its slot."""
        place, form, rows = self.places[name], self.forms[name], self._rows(name)
        if form == "dense":
            return grids.dense(place.with_inputs_in_order(blocks.floats(place.stored.kind, rows)))
        return blocks.matrix(place.stored.kind, place.with_inputs_in_order(rows), form)

    def _rows(self, name: str) -> np.ndarray:
        """The bytes of each of a matrix's rows, or of the one row that holds a vector."""
        part, tensor, first, order, *_ = self.places[name]
        is_matrix = len(part.shape) > 1
        rows = self._read_rows(tensor, first, part.shape[0]) if is_matrix else self._read_rows(tensor, 0, 1)
        self.digests[name] = f"{tensor.kind.name}:{xxhash.xxh3_128_hexdigest(rows.data)}"
        return rows[order] if is_matrix and order is not None else rows

    def layout(self) -> Layout | None:
        """The layout of those that are quantised, if any is."""
        return _Blocks(self) if any(x.stored.kind not in blocks.FLOATS for x in self.places.values()) else None


class _Blocks(Layout):
    def __init__(self, tensors: GgufTensors) -> None:
        self._tensors = tensors

    @property
    def recipe(self) -> dict[str, Any]:
        """It has the form and the type that most of the projections' weights have."""
        forms, kinds = collections.Counter[str](), collections.Counter[str]()
        for name, (part, tensor, *_) in self._tensors.places.items():
            forms[self._tensors.forms[name]] += (count := math.prod(part.shape) * part.is_projection)
            kinds[tensor.kind.name] += count
        [(form, _)], [(kind, _)] = forms.most_common(1), kinds.most_common(1)
        bits, group = (None, None) if form == "dense" else (8 if form == "q8_0" else 4, 32)
        return recipes.imported("gguf", form, bits, group) | {"type": kind}

    def form(self, part: Part) -> str:
        return self._tensors.forms.get(part.name, "dense")

    def quantises(self, part: Part) -> bool:
        return (place := self._tensors.places.get(part.name)) is not None and place.stored.kind not in blocks.FLOATS

    def holds(self, tensors: Tensors, part: Part) -> bool:
        return self.quantises(part)

    def require(self, tensors: Tensors, part: Part) -> list[str]:
        return [part.name]

    def read(self, tensors: Tensors, part: Part) -> Matrix:
        return self._tensors.matrix(part.name)
