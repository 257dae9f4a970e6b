"""Reads safetensors files, single or sharded."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from samesay.errors import CheckpointError
from samesay.model.fields import Fields
from samesay.model.files import Files

FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Entry(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Tensors:
    """A checkpoint's tensors by name. Opening reads and checks the headers only."""

    def __init__(self, source: str, paths: list[Path]) -> None:
        self.source = source
        self.entries: dict[str, Entry] = {}
        self.digests: dict[str, str] = {}  # of those that have been read
        for path in paths:
            with _opened(path) as shard:
                for name in shard.keys():  # noqa: SIM118  (it is not a mapping)
                    if name in self.entries:
                        raise CheckpointError(f"tensor {name} is in both {self.entries[name].path} and {path}")
                    header = shard.get_slice(name)
                    self.entries[name] = Entry(path, name, tuple(header.get_shape()), header.get_dtype())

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
        # Opened anew each time: a mapping that stayed open would keep the whole file in resident memory.
        entry = self.entries[name]
        with _opened(entry.path) as shard:
            tensor = shard.get_tensor(entry.name)
        self.digests[name] = f"{entry.dtype}:{xxhash.xxh3_128_hexdigest(tensor.view(np.uint8).data)}"
        return tensor


def shards(files: Files, other_stem: str | None) -> list[Path]:
    for stem in ("model", other_stem):
        if stem and Path(stem).name == stem and (single := files.find(f"{stem}.safetensors")):
            return [single]
    index = files.find("model.safetensors.index.json")
    if index is None:
        raise files.lacks("model.safetensors or model.safetensors.index.json (pickled .bin weights are never read)")
    weight_map = Fields.read(index).section("weight_map")
    paths = []
    for name in sorted({weight_map.text(tensor) for tensor in weight_map.values}):
        if Path(name).name != name or (path := files.find(name)) is None:
            raise files.lacks(f"shard {name}, which {index.name} lists")
        paths.append(path)
    return paths


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as shard:
            yield shard
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged, cut short or unreadable: {error}") from error
