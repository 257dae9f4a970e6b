"""A GGUF file's tensors under the names, and with the rows, that they had before llama.cpp's converter."""

import collections
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax
import numpy as np
import xxhash

from samesay.errors import CheckpointError
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.gguf import blocks
from samesay.model.checkpoints.gguf.architectures import ROPE_TENSORS
from samesay.model.checkpoints.gguf.header import Stored
from samesay.model.checkpoints.layouts import Layout, Part
from samesay.model.config import Config
from samesay.model.files.tensors import Entry, Tensors
from samesay.quant import Matrix, recipes

ReadRows = Callable[[Stored, int, int], np.ndarray]  # a tensor's rows as bytes, given the first and their count
_PAIRED = "llama", "granite", "mistral3", "smollm3"  # whose RoPE turns neighbours, so that their rows are shuffled
_EXPERT = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight")
_STACKS = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}


class _Place(NamedTuple):
    """Where one of a model's tensors is: in some of a stored one's rows, or for a vector in some of its items."""

    part: Part
    stored: Stored
    first: int
    order: np.ndarray | None  # which of those each of its own is
    offset: float  # what the converter has added


class GgufTensors(Tensors):
    """A GGUF file's tensors, checked against its config. `read` gives any of them as floats."""

    def __init__(
        self, checkpoint: Checkpoint, architecture: str, stored: Mapping[str, Stored], read_rows: ReadRows
    ) -> None:
        super().__init__(checkpoint.files.name, [])
        self._read_rows, self.places, self.forms = read_rows, dict[str, _Place](), dict[str, str]()
        finder = _Finder(self.source, architecture, checkpoint.config, stored)
        for slot in jax.tree.leaves(checkpoint.family(checkpoint.config)):
            places = {part.name: finder.place(part, slot.offset) for part in Part.all_of(slot)}
            form = blocks.shared_form(place.stored.kind for place in places.values())
            self.forms |= dict.fromkeys(places, form if slot.split and slot.split.kind != "whole" else "dense")
            self.places |= places
        if unused := sorted(stored.keys() - {*ROPE_TENSORS, *(place.stored.name for place in self.places.values())}):
            raise CheckpointError(f"{self.source} has the tensor {unused[0]!r:.80}, which is not supported")
        for name, (part, tensor, *_) in self.places.items():
            shape = part.shape[::-1] if part.transposed else part.shape
            kind = tensor.kind.name if tensor.kind in blocks.FLOATS else "F32"
            self.entries[name] = Entry(Path(tensor.file), name, shape, kind)

    def read(self, name: str) -> np.ndarray:
        part, tensor, first, order, offset = self.places[name]
        values = blocks.floats(tensor.kind, self.rows(name))
        if len(part.shape) == 2:
            return values.T if part.transposed else values
        values = values[0, first : first + part.shape[0]]
        values = values if order is None else values[order]
        return values.astype(np.float32) - np.float32(offset) if offset else values

    def rows(self, name: str) -> np.ndarray:
        """The bytes of each of a matrix's rows, or of the one row that holds a vector."""
        part, tensor, first, order, _ = self.places[name]
        is_matrix = len(part.shape) == 2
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

    def holds(self, tensors: Tensors, part: Part) -> bool:
        return (place := self._tensors.places.get(part.name)) is not None and place.stored.kind not in blocks.FLOATS

    def require(self, tensors: Tensors, part: Part) -> list[str]:
        return [part.name]

    def read(self, tensors: Tensors, part: Part) -> Matrix:
        kind = self._tensors.places[part.name].stored.kind
        return blocks.matrix(kind, self._tensors.rows(part.name), self.form(part))


class _Finder:
    """Finds where the converter has put each of a model's tensors."""

    def __init__(self, source: str, architecture: str, config: Config, stored: Mapping[str, Stored]) -> None:
        self._source, self._architecture, self._config, self._stored = source, architecture, config, stored
        known = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._names = gguf.get_tensor_name_map(known, config.layers)

    def place(self, part: Part, offset: float) -> _Place:
        config, shape, first = self._config, part.shape, 0
        if expert := _EXPERT.fullmatch(part.name):
            name = f"blk.{expert[1]}.ffn_{_STACKS[expert[3]]}_exps.weight"
            shape, first = (config.experts, *shape), int(expert[2]) * shape[0]
        else:
            name = self._names.get_name(part.name, try_suffixes=(".weight", ".bias")) or part.name
        order = self._order(name, part.shape[0])
        separate = re.fullmatch(r"(blk\.\d+\.attn_)([qkv])(\.\w+)", name)
        if separate and name not in self._stored and (fused := f"{separate[1]}qkv{separate[3]}") in self._stored:
            queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
            name, shape = fused, (queries + 2 * keys, *shape[1:])
            first = {"q": 0, "k": queries, "v": queries + keys}[separate[2]]
        if (tensor := self._stored.get(name)) is None:
            raise CheckpointError(f"{self._source} lacks the tensor {name}")
        if tensor.shape != shape:
            raise CheckpointError(
                f"{tensor.file}: tensor {name} has shape {tensor.shape}, but its metadata implies {shape}"
            )
        return _Place(part, tensor, first, order, offset)

    def _order(self, name: str, count: int) -> np.ndarray | None:
        role, head_dim = name.split(".")[-2], self._config.head_dim
        if self._architecture in _PAIRED and role in ("attn_q", "attn_k"):
            return np.arange(count).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).reshape(-1)
        if self._architecture == "gptneox" and role == "attn_qkv":  # which had each head's three together
            return np.arange(count).reshape(3, -1, head_dim).swapaxes(0, 1).reshape(-1)
        return None
