"""Writes safetensors files, single or sharded, with one tensor in memory at a time."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from samesay.model.files.buckets import AnyPath
from samesay.model.files.tensors import TYPES

_CODES = {name: code for code, name in TYPES.items()}
_PIECE = 1 << 24  # bytes; a bucket's client copies all that it is given at once


class Header(NamedTuple):
    """What a file says of a tensor, all of which must be known before the first tensor is written."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def write_shards(folder: AnyPath, headers: Sequence[Header], arrays: Iterator[np.ndarray], most_bytes: float) -> None:
    """Writes a model's tensors under the hub's file names. One that is larger than `most_bytes` gets its own shard."""
    shards: list[list[Header]] = [[]]
    size = 0
    for header in headers:
        if shards[-1] and size + header.size > most_bytes:
            shards.append([])
            size = 0
        shards[-1].append(header)
        size += header.size
    if len(shards) == 1:
        write_file(folder / "model.safetensors", headers, arrays)
        return
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        write_file(folder / (name := f"model-{number:05}-of-{len(shards):05}.safetensors"), shard, arrays)
        homes |= {header.name: name for header in shard}
    index = {"metadata": {"total_size": sum(header.size for header in headers)}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def write_file(path: AnyPath, headers: Sequence[Header], arrays: Iterator[np.ndarray]) -> None:
    """Takes an array for each header. The format has no gaps, so wider types must come first to stay aligned."""
    listing: dict[str, object] = {"__metadata__": {"format": "pt"}}
    at = 0
    for header in headers:
        offsets = at, (at := at + header.size)
        listing[header.name] = {"dtype": _CODES[header.dtype], "shape": header.shape, "data_offsets": offsets}
    text = json.dumps(listing, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for header in headers:
            array = next(arrays)
            assert (array.dtype.name, array.shape) == (header.dtype, header.shape), header
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for start in range(0, len(content), _PIECE):
                file.write(content[start : start + _PIECE].data)
            del array, content  # before the next is made
