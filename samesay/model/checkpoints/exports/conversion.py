"""Turns a model's parameters back into a checkpoint's tensors, one parameter at a time: `weights` in reverse."""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from samesay.errors import InputError
from samesay.model.causal import CausalLM
from samesay.model.checkpoints.exports import exact, packing
from samesay.model.checkpoints.exports.widening import widen
from samesay.model.files.writing import Header
from samesay.model.layers.slots import Slot
from samesay.model.lora.adapting import Part, merged_rows, parts_of, shapes_of
from samesay.model.parameters import is_matrix, parameters, plain_rows
from samesay.quant import Matrix


class _Parameter(NamedTuple):
    name: str
    slot: Slot
    value: Any
    headers: list[Header]  # under the layers' names for the tensors


class Conversion:
    """A model's tensors. Their `headers` are known at once, and their `arrays` are made as they are asked for.

    Args:
        stored_name: What the files are to call a tensor of the layers'.
        packed: Whether projections go in the GPTQ layout.
        merged: The parts of an adapter to add in, if any.
    """

    def __init__(
        self, model: CausalLM, stored_name: Callable[[str], str], *, packed: bool, merged: dict[str, Part]
    ) -> None:
        self._dtype, self._packed, self._merged = model.dtype, packed, merged
        slots = dict(parameters(model.blank()))
        found = [_Parameter(name, slots[name], x, self._headers(slots[name], x)) for name, x in parameters(model)]
        self._parameters = sorted(found, key=lambda parameter: -np.dtype(parameter.headers[0].dtype).itemsize)
        headers = [header for parameter in self._parameters for header in parameter.headers]
        self._uses = collections.Counter(header.name for header in headers)
        first: dict[str, Header] = {}
        for header in headers:
            first.setdefault(header.name, header)
        self.headers = [header._replace(name=stored_name(name)) for name, header in first.items()]

    def arrays(self, kept: exact.Writer) -> Iterator[np.ndarray]:
        """An array for each header. A family may read one tensor in several places, which must then still agree."""
        shared: dict[str, str] = {}
        for parameter in self._parameters:
            for header, array in zip(parameter.headers, self._arrays(parameter, kept), strict=True):
                is_new = header.name not in shared
                if self._uses[header.name] > 1:
                    digest = xxhash.xxh3_128_hexdigest(array.tobytes())
                    if shared.setdefault(header.name, digest) != digest:
                        raise InputError(f"several layers share {header.name}, but their copies of it now differ")
                if is_new:
                    yield array
                del array  # which keeps its whole parameter in memory

    def _headers(self, slot: Slot, value: Any) -> list[Header]:
        if self._packed and packing.is_packed(slot, value):
            return list(packing.headers(slot, value))
        dtype = self._dtype if is_matrix(value) else self._vector(slot, value).dtype.name
        return [Header(name, dtype, shape) for name, shape in slot.stored.items()]

    def _arrays(self, parameter: _Parameter, kept: exact.Writer) -> Iterator[np.ndarray]:
        name, slot, value, _ = parameter
        if self._packed and packing.is_packed(slot, value):
            yield from packing.arrays(slot, _on_host(value))
            return
        if is_matrix(value):
            joined = self._matrix(parameter, kept)
        else:
            joined = self._vector(slot, value)
            if slot.offset:
                kept.add_vector(name, np.asarray(value, np.float32), slot.offset + joined.astype(np.float32))
        yield from slot.apart(joined)

    def _matrix(self, parameter: _Parameter, kept: exact.Writer) -> np.ndarray:
        name, slot, matrix, _ = parameter
        if any(parts := parts_of(slot, self._merged)):
            if matrix.form != "dense":
                wide: Any = widen(_on_host(matrix), "float32")
                matrix = Matrix.from_rows("dense", [wide], slot.shape[1])
            return np.asarray(merged_rows(matrix, parts, shapes_of(slot)), self._dtype)
        matrix = _on_host(matrix)
        if matrix.form == "dense":
            return np.asarray(matrix.arrays[0], self._dtype)
        wide = widen(matrix, self._dtype)
        if not self._merged:
            kept.add_matrix(name, matrix, wide)
        return wide

    def _vector(self, slot: Slot, value: Any) -> np.ndarray:
        """A vector as it is stored. Models hold these in float32, so one that was trained may need all of that."""
        wide = np.asarray(value, np.float32) - np.float32(slot.offset)
        with np.errstate(over="ignore"):
            narrow = wide.astype(self._dtype)
        return narrow if narrow.astype(np.float32).tobytes() == wide.tobytes() else wide


def _on_host(matrix: Matrix) -> Matrix:
    rows, order = jax.device_get((plain_rows(matrix), matrix.order))
    return Matrix.from_rows(matrix.form, rows, matrix.shape[1], order)
