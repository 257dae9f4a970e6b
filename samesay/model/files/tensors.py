"""Reads safetensors files, single or sharded."""

import contextlib
import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and float8)
import numpy as np
import xxhash
from safetensors import safe_open

from samesay.errors import CheckpointError
from samesay.model.files import buckets
from samesay.model.files.buckets import AnyPath
from samesay.model.files.fields import Fields
from samesay.model.files.folder import Files

FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
FLOAT8_TYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_INTEGER_TYPES = {"I32": "int32", "I64": "int64", "I8": "int8", "U8": "uint8", "U32": "uint32"}
TYPES = FLOAT_TYPES | FLOAT8_TYPES | {"F8_E8M0": "float8_e8m0fnu"} | _INTEGER_TYPES  # all in use
_MOST_HEADER_BYTES = 100_000_000  # as the format has it
_MANY_TENSORS = 500


class Entry(NamedTuple):
    path: AnyPath
    name: str
    shape: tuple[int, ...]
    dtype: str
    start: int = 0  # the byte at which it is, in a file that is read without safetensors; otherwise 0


class Tensors:
    """A checkpoint's tensors by name. Opening reads and checks the headers only."""

    def __init__(self, source: str, paths: list[AnyPath]) -> None:
        self.source = source
        self.entries: dict[str, Entry] = {}
        self.digests: dict[str, str] = {}  # of those that have been read
        self._starts: dict[AnyPath, dict[str, int]] = {}  # of the tensors in the files that `unstack` has looked at
        for path in paths:
            for entry in _located_entries(path) if buckets.in_bucket(path) else _entries(path):
                if (other := self.entries.setdefault(entry.name, entry)) is not entry:
                    raise CheckpointError(f"tensor {entry.name} is in both {other.path} and {path}")

    def require(self, name: str, shape: tuple[int, ...], types: Collection[str] = FLOAT_TYPES) -> None:
        if (entry := self.entries.get(name)) is None:
            raise CheckpointError(f"{self.source} lacks the tensor {name}")
        if entry.shape != shape:
            raise CheckpointError(
                f"{entry.path}: tensor {name} has shape {entry.shape}, but the config implies {shape}"
            )
        if entry.dtype not in types:
            raise CheckpointError(f"{entry.path}: tensor {name} is {entry.dtype}, not one of {', '.join(types)}")

    def read(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        tensor = _read_located(entry) if entry.start else _read(entry)
        self.digests[name] = f"{entry.dtype}:{xxhash.xxh3_128_hexdigest(tensor.reshape(-1).view(np.uint8).data)}"
        return tensor

    def unstack(self, name: str, names: Sequence[str]) -> None:
        """Replaces a tensor with its slices along the first axis, so that each can be read alone."""
        self.require(name, self.entries[name].shape, TYPES)
        path, stored, shape, dtype, start = self.entries.pop(name)
        if not start and path not in self._starts:
            self._starts[path] = {entry.name: entry.start for entry in _located_entries(path)}
        first = Entry(path, stored, shape[1:], dtype, start or self._starts[path][stored])
        for number, own in enumerate(names):
            if own in self.entries:
                raise CheckpointError(f"{self.source} has the tensor {own} twice: by itself, and in {stored}")
            self.entries[own] = first._replace(start=first.start + number * _size(first))


def shards(files: Files, other_stem: str | None) -> list[AnyPath]:
    return [files.find(name) or files.folder / name for name in shard_names(files, other_stem)]


def shard_names(files: Files, other_stem: str | None) -> list[str]:
    """The files that hold the weights. All of them exist, and none is downloaded."""
    for stem in ("model", other_stem):
        if stem and Path(stem).name == stem and files.has(single := f"{stem}.safetensors"):
            return [single]
    index = files.find("model.safetensors.index.json")
    if index is None:
        raise files.lacks("model.safetensors or model.safetensors.index.json (pickled .bin weights are never read)")
    weight_map = Fields.read(index).section("weight_map")
    for name in (names := sorted({weight_map.text(tensor) for tensor in weight_map.values})):
        if Path(name).name != name or not files.has(name):
            raise files.lacks(f"shard {name}, which {index.name} lists")
    return names


def _entries(path: Path) -> list[Entry]:
    with _reading(path), safe_open(path, "numpy") as shard:
        headers = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118  (it is not a mapping)
        entries = [Entry(path, name, tuple(x.get_shape()), x.get_dtype()) for name, x in headers.items()]
    # safetensors cannot give NumPy an 8-bit float, and would parse a long header again for each tensor.
    is_own = len(entries) > _MANY_TENSORS or any(entry.dtype.startswith("F8") for entry in entries)
    return _located_entries(path) if is_own else entries


def _read(entry: Entry) -> np.ndarray:
    # Opened anew each time: a mapping that stayed open would keep the whole file in resident memory.
    with _reading(entry.path), safe_open(entry.path, "numpy") as shard:
        return shard.get_tensor(entry.name)


def _located_entries(path: AnyPath) -> list[Entry]:
    """The tensors in a file that safetensors cannot read: it is a JSON header's length, that header, and the data."""
    with _reading(path), path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > _MOST_HEADER_BYTES:
            raise ValueError("its header is too long")
        header, entries, at = json.loads(file.read(length)), [], 0
        header.pop("__metadata__", None)
        for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            entry = Entry(path, name, tuple(fields["shape"]), fields["dtype"], 8 + length + at)
            start, end = fields["data_offsets"]
            if start != at or (entry.dtype in TYPES and end - start != _size(entry)):
                raise ValueError(f"tensor {name} is not where its header says")
            entries.append(entry)
            at = end
        if (size := buckets.size(path)) != 8 + length + at:
            raise ValueError(f"it has {size} bytes, and should have {8 + length + at}")
        return entries


def _read_located(entry: Entry) -> np.ndarray:
    if entry.dtype not in TYPES:
        raise CheckpointError(f"{entry.path}: tensor {entry.name} is {entry.dtype}, not one of {', '.join(TYPES)}")
    with _reading(entry.path), entry.path.open("rb") as file:
        file.seek(entry.start)
        return np.frombuffer(file.read(_size(entry)), TYPES[entry.dtype]).reshape(entry.shape)


def _size(entry: Entry) -> int:
    return math.prod(entry.shape) * np.dtype(TYPES[entry.dtype]).itemsize


def _reading(path: AnyPath) -> contextlib.AbstractContextManager[None]:
    return buckets.failing_as(f"{path} is damaged, cut short or unreadable")
