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
from samesay.model.checkpoints.gguf.header import Stored
from samesay.model.checkpoints.gguf.places import Finder, Piece, Place
from samesay.model.checkpoints.layouts import Layout, Part, grids
from samesay.model.checkpoints.layouts.joining import join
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
            form = blocks.shared_form(kind for place in places.values() for kind in place.kinds)
            self.forms |= dict.fromkeys(places, form if keeps_codes else "dense")
            self.places |= places
        used = {piece.stored.name for place in self.places.values() for piece in place.pieces}
        if unused := sorted(stored.keys() - used):
            raise CheckpointError(f"{self.source} has the tensor {unused[0]!r:.80}, which is not supported")
        for name, place in self.places.items():
            kind, *others = set(place.kinds)
            dtype = kind.name if kind in blocks.FLOATS and not others else "F32"
            self.entries[name] = Entry(Path(place.pieces[0].stored.file), name, place.part.stored_shape, dtype)

    def read(self, name: str) -> np.ndarray:
        part, pieces, *_, offset = place = self.places[name]
        values = self._floats(place)
        if len(part.shape) > 1:
            return values.T if part.transposed else values.reshape(part.shape)
        if name.endswith(".A_log"):  # the converter leaves minus its exponential
            if not np.all(np.isfinite(values) & (values < 0)):
                tensor = pieces[0].stored
                raise CheckpointError(f"{tensor.file}: tensor {tensor.name} must hold negative numbers")
            return np.array([decimals.log(-float(x)) for x in values], np.float32)
        return values.astype(np.float32) - np.float32(offset) if offset else values

    def matrix(self, name: str) -> Matrix:
        """A quantised matrix in plain rows, in the form of its slot."""
        place, form = self.places[name], self.forms[name]
        if form == "dense":
            return grids.dense(self._floats(place))
        matrices = []
        for (tensor, *_), rows in zip(place.pieces, self._bytes(place), strict=True):
            if not blocks.fits_float32(tensor.kind, rows):
                raise CheckpointError(f"{tensor.file}: tensor {tensor.name} has a scale that is too large for float32")
            matrices.append(blocks.matrix(tensor.kind, place.with_inputs_in_order(rows), form))
        whole = join(matrices, None, "float32") if len(matrices) > 1 else matrices[0]
        if place.order is None:
            return whole
        return grids.matrix(whole.form, [array[place.order] for array in whole.arrays], whole.shape[1])

    def _floats(self, place: Place) -> np.ndarray:
        """A matrix's rows, or a vector's items, in the model's order."""
        found = []
        for (tensor, first, count, transposed), rows in zip(place.pieces, self._bytes(place), strict=True):
            values = blocks.floats(tensor.kind, rows)
            if transposed:
                values = values.reshape(-1, *tensor.shape[-2:]).swapaxes(1, 2).reshape(count, -1)
            is_vector = len(place.part.shape) == 1
            values = values[0, first % tensor.shape[-1] :][:count] if is_vector else place.with_inputs_in_order(values)
            found.append(values if len(set(place.kinds)) == 1 else values.astype(np.float32))
        values = np.concatenate(found) if len(found) > 1 else found[0]
        return values if place.order is None else values[place.order]

    def _bytes(self, place: Place) -> list[np.ndarray]:
        """The stored rows that hold each of a place's pieces."""

        def rows_of(piece: Piece) -> np.ndarray:
            tensor, first, count, transposed = piece
            if len(place.part.shape) == 1:
                return self._read_rows(tensor, first // tensor.shape[-1], 1)
            return self._read_rows(tensor, first, tensor.rows if transposed else count)

        found = list(map(rows_of, place.pieces))
        digests = (
            f"{kind.name}:{xxhash.xxh3_128_hexdigest(x.data)}" for kind, x in zip(place.kinds, found, strict=True)
        )
        self.digests[place.part.name] = " ".join(digests)
        return found

    def layout(self) -> Layout | None:
        """The layout of those that are quantised, if any is."""
        return _Blocks(self) if any(map(_is_quantised, self.places.values())) else None


def _is_quantised(place: Place) -> bool:
    return any(kind not in blocks.FLOATS for kind in place.kinds)


class _Blocks(Layout):
    def __init__(self, tensors: GgufTensors) -> None:
        self._tensors = tensors

    @property
    def recipe(self) -> dict[str, Any]:
        """The recipe, with the form and the type that most of the projections' weights have."""
        forms, kinds = collections.Counter[str](), collections.Counter[str]()
        for name, (part, pieces, *_) in self._tensors.places.items():
            forms[self._tensors.forms[name]] += (count := math.prod(part.shape) * part.is_projection)
            kinds[pieces[0].stored.kind.name] += count
        [(form, _)], [(kind, _)] = forms.most_common(1), kinds.most_common(1)
        bits, group = (None, None) if form == "dense" else (8 if form == "q8_0" else 4, 32)
        return recipes.imported("gguf", form, bits, group) | {"type": kind}

    def form(self, part: Part) -> str:
        return self._tensors.forms.get(part.name, "dense")

    def quantises(self, part: Part) -> bool:
        return (place := self._tensors.places.get(part.name)) is not None and _is_quantised(place)

    def holds(self, tensors: Tensors, part: Part) -> bool:
        return self.quantises(part)

    def require(self, tensors: Tensors, part: Part) -> list[str]:
        return [part.name]

    def read(self, tensors: Tensors, part: Part) -> Matrix:
        return self._tensors.matrix(part.name)
