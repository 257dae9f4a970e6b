"""Where llama.cpp's converter puts each of a model's tensors, and how it shuffles them."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import gguf
import numpy as np

from samesay.errors import CheckpointError
from samesay.model.checkpoints.gguf.header import Stored
from samesay.model.checkpoints.layouts import Part
from samesay.model.config import Config
from samesay.model.families.qwen_hybrid import HybridConfig
from samesay.model.layers.slots import Slot

_PAIRED = "llama", "granite", "mistral3", "smollm3"  # whose RoPE turns neighbours, so that their rows are shuffled
_EXPERT = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight")
_STACKS = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
# A file may have all of a slot's parts in one tensor. These are its names, by that of the first part.
_FUSED = {
    "attn_q": "attn_qkv",
    "attn_qkv": "attn_qkv_gate",
    "ffn_gate_exps": "ffn_gate_up_exps",
    "ssm_beta": "ssm_beta_alpha",
}


class Place(NamedTuple):
    """Where one of a model's tensors is: in some of a stored one's rows, or for a vector in some of its items."""

    part: Part
    stored: Stored
    first: int
    order: np.ndarray | None  # which of those each of its own is
    heads: np.ndarray | None  # the same for the heads into which its inputs divide
    offset: float  # what the converter has added

    @property
    def moves_whole_blocks(self) -> bool:
        """Whether its inputs can be put in order without widening it."""
        block = gguf.GGML_QUANT_SIZES[self.stored.kind][0]
        return self.heads is None or self.part.shape[1] % (len(self.heads) * block) == 0

    def with_inputs_in_order(self, rows: np.ndarray) -> np.ndarray:
        """Rows of values, or of bytes if it `moves_whole_blocks`, with their heads as the model has them."""
        if self.heads is None:
            return rows
        return rows.reshape(len(rows), len(self.heads), -1).take(self.heads, 1).reshape(rows.shape)


class Finder:
    """Finds the places of a model's tensors, and checks their shapes."""

    def __init__(self, source: str, architecture: str, config: Config, stored: Mapping[str, Stored]) -> None:
        self._source, self._architecture, self._config, self._stored = source, architecture, config, stored
        known = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._names = gguf.get_tensor_name_map(known, config.layers)

    def places(self, slot: Slot) -> Iterator[Place]:
        parts, stack, before = Part.all_of(slot), slot.stack or 1, 0
        fused = self._fused(self._name(parts[0])) if len(parts) > stack else None
        for number, part in enumerate(parts):
            name, rows = self._name(part), slot.shape[0] // stack if fused else part.shape[0]
            shape = (*([stack] if slot.stack else []), rows, *part.shape[1:])
            # The converter drops the middle axis of a convolution's taps.
            tensor = self._require(fused or name, shape[::2] if len(part.shape) == 3 else shape)
            first, role = before if fused else number * stack // len(parts) * rows, _role(name)
            heads = self._value_heads() if role == "ssm_out" else None
            yield Place(part, tensor, first, self._order(role, part.shape[0]), heads, slot.offset)
            before += part.shape[0]

    def _name(self, part: Part) -> str:
        if expert := _EXPERT.fullmatch(part.name):
            return f"blk.{expert[1]}.ffn_{_STACKS[expert[3]]}_exps.weight"
        name = re.sub(r"\.dt_bias$", ".dt_proj.bias", part.name)
        return self._names.get_name(name, try_suffixes=(".weight", ".bias")) or part.name

    def _fused(self, first: str) -> str | None:
        """The tensor that has a whole slot, if the file has that and not the slot's first part."""
        if first in self._stored or (role := _role(first)) not in _FUSED:
            return None
        return name if (name := first.replace(role, _FUSED[role])) in self._stored else None

    def _require(self, name: str, shape: tuple[int, ...]) -> Stored:
        if (tensor := self._stored.get(name)) is None:
            raise CheckpointError(f"{self._source} lacks the tensor {name}")
        if tensor.shape != shape:
            raise CheckpointError(
                f"{tensor.file}: tensor {name} has shape {tensor.shape}, but its metadata implies {shape}"
            )
        return tensor

    def _order(self, role: str, count: int) -> np.ndarray | None:
        config = self._config
        if self._architecture in _PAIRED and role in ("attn_q", "attn_k"):
            return np.arange(count).reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).reshape(-1)
        if self._architecture == "gptneox" and role == "attn_qkv":  # which had each head's three together
            return np.arange(count).reshape(3, -1, config.head_dim).swapaxes(0, 1).reshape(-1)
        if not isinstance(config, HybridConfig) or (heads := self._value_heads()) is None:
            return None
        if role in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            return heads
        if role in ("attn_qkv", "attn_gate", "ssm_conv1d"):  # whose last rows are the values'
            start = count - len(heads) * config.delta.value_dim
            return np.append(np.arange(start), np.arange(start, count).reshape(len(heads), -1)[heads])
        return None

    def _value_heads(self) -> np.ndarray | None:
        """Where each value head of linear attention is. A file has every key head's first, and then their second."""
        if not isinstance(config := self._config, HybridConfig) or config.delta.value_heads == config.delta.key_heads:
            return None
        return np.arange(config.delta.value_heads).reshape(-1, config.delta.key_heads).T.reshape(-1)


def _role(name: str) -> str:
    """A tensor's name without its layer, and without "weight" or "bias"."""
    return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
