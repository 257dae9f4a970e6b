"""Reads the header of a GGUF file: its metadata, and where its tensors are.

`gguf.GGUFReader` is of no use here. It needs the whole file on disk, takes seconds over a large vocabulary, and
believes any count.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np

from samesay.errors import CheckpointError

Fetch = Callable[[int, int], bytes]  # a file's bytes, given the first one's place and their count
_VERSIONS = 2, 3
_MOST_BYTES, _MOST_ENTRIES, _MOST_ITEMS = 1 << 26, 1 << 16, 1 << 21  # some four times what real files have
_FIRST_FETCH = 1 << 20
_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_NUMBERS = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<") for kind in gguf.GGUFValueType if kind not in (_STRING, _ARRAY)
}
_LENGTH = struct.Struct("<Q")


class Stored(NamedTuple):
    """A tensor in a GGUF file."""

    file: str
    name: str
    shape: tuple[int, ...]  # with the inputs last, which is the reverse of the file's order
    kind: gguf.GGMLQuantizationType
    start: int

    @property
    def row_bytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // weights * size

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


class Header(NamedTuple):
    metadata: dict[str, Any]  # an array of numbers is NumPy's, and one of strings is a list
    tensors: list[Stored]


def read(file: str, size: int, fetch: Fetch) -> Header:
    """The header of a file of `size` bytes, checked against that size."""
    cursor = _Cursor(file, size, fetch)
    if size < 4 or cursor.take(4) != b"GGUF":
        raise CheckpointError(f"{file} is not a GGUF file: it does not start with GGUF")
    if (version := cursor.integer(4)) not in _VERSIONS:
        if version and not version & 0xFFFF:
            raise CheckpointError(f"{file} is big-endian; convert it to little-endian with gguf-convert-endian")
        raise CheckpointError(f"{file} has GGUF version {version}, but only 2 and 3 are supported")
    tensor_count, key_count = cursor.count("tensors", _MOST_ENTRIES), cursor.count("keys", _MOST_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.string()) in metadata:
            raise cursor.damaged(f"it has {key!r:.80} twice")
        metadata[key] = cursor.value(key)
    tensors = [cursor.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged(f"general.alignment is {alignment!r:.40}, which is no power of 2")
    data = end = cursor.at + -cursor.at % alignment
    tensors = sorted((x._replace(start=data + x.start) for x in tensors), key=lambda x: x.start)
    for tensor in tensors:
        if tensor.start < end:
            raise cursor.damaged(f"tensor {tensor.name!r:.80} overlaps another")
        end = tensor.start + tensor.rows * tensor.row_bytes
    if tensors and end > size:
        raise CheckpointError(f"{file} is cut short: it has {size} bytes, and its tensors need {end}")
    return Header(metadata, tensors)


class _Cursor:
    """A place in a header, which is fetched as far as it is read."""

    def __init__(self, file: str, size: int, fetch: Fetch) -> None:
        self._file, self._size, self._fetch = file, size, fetch
        self._bytes, self.at, self._items = b"", 0, {"strings": 0, "numbers": 0}

    def damaged(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._file} is damaged: {reason}")

    def take(self, count: int) -> bytes:
        self._reach(end := self.at + count)
        start, self.at = self.at, end
        return self._bytes[start:end]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, most: int) -> int:
        if (count := self.integer(8)) > most:
            raise self.damaged(f"it claims {count} {what}, and the limit is {most}")
        return count

    def string(self) -> str:
        return self._texts(1)[0]

    def value(self, key: str) -> Any:
        kind, count = self.integer(4), None
        if kind == _ARRAY:
            kind, count = self.integer(4), self.integer(8)
        if kind == _STRING:
            return self.string() if count is None else self._texts(count)
        if kind not in _NUMBERS:
            raise self.damaged(f"{key!r:.80} has the unknown type {kind}")
        dtype = _NUMBERS[gguf.GGUFValueType(kind)]
        values = np.frombuffer(self.take(dtype.itemsize * self._claim("numbers", 1 if count is None else count)), dtype)
        if count is not None:
            return values
        return shortest(values[0]) if dtype.kind == "f" else values[0].item()

    def tensor(self) -> Stored:
        name = self.string()
        if not 1 <= (axes := self.integer(4)) <= 4:
            raise self.damaged(f"tensor {name!r:.80} has {axes} axes")
        shape, number = tuple(self.integer(8) for _ in range(axes))[::-1], self.integer(4)
        if number not in gguf.GGML_QUANT_SIZES:
            raise CheckpointError(
                f"{self._file}: tensor {name!r:.80} has the type {number}, which the gguf package does not know; "
                "upgrade that, or choose another file"
            )
        kind = gguf.GGMLQuantizationType(number)
        if not all(shape) or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise self.damaged(f"tensor {name!r:.80} has the shape {shape}, which {kind.name} cannot hold")
        return Stored(self._file, name, shape, kind, self.integer(8))

    def _claim(self, what: str, count: int) -> int:
        """Counts items against the whole header's limit, since each takes far more memory than it does here."""
        self._items[what] += count
        if self._items[what] > _MOST_ITEMS:
            raise self.damaged(f"it claims {self._items[what]} {what}, and the limit is {_MOST_ITEMS}")
        return count

    def _texts(self, count: int) -> list[str]:
        texts, at, known = [], self.at, self._bytes
        for _ in range(self._claim("strings", count)):  # the whole vocabulary passes here, so it calls little
            if (start := at + 8) > len(known):
                known = self._reach(start)
            if (at := start + _LENGTH.unpack_from(known, at)[0]) > len(known):
                known = self._reach(at)
            try:
                texts.append(known[start:at].decode())
            except UnicodeDecodeError:
                raise self.damaged(f"the string at byte {start} is not UTF-8") from None
        self.at = at
        return texts

    def _reach(self, end: int) -> bytes:
        if end > self._size:
            raise CheckpointError(f"{self._file} is cut short or damaged: its header runs past its {self._size} bytes")
        if end > _MOST_BYTES:
            raise self.damaged(f"its header claims over {_MOST_BYTES} bytes, which is the limit")
        if end > (known := len(self._bytes)):
            self._bytes += self._fetch(known, min(max(end, 2 * known, _FIRST_FETCH), self._size, _MOST_BYTES) - known)
        return self._bytes


def shortest(value: np.floating) -> float:
    """The shortest decimal that rounds to a value. It is what the first config said: 1e-5, not 9.99999975e-6."""
    return float(np.format_float_scientific(value))
