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
from samesay.model.families.deepseek import DeepseekConfig
from samesay.model.families.qwen_hybrid import HybridConfig
from samesay.model.layers.slots import Slot

_PAIRED = "llama", "granite", "mistral3", "smollm3"  # whose RoPE turns neighbours, so that their rows are shuffled
_TILED = "qwen35", "qwen35moe"  # whose value heads are shuffled
_EXPERT = re.compile(r"model\.layers\.(\d+)\.(?:\w+\.)?experts\.\d+\.(\w+)\.(weight|bias)")
_STACKS = {"w1": "gate", "w3": "up", "w2": "down"}
# What the converter does to a name before it looks it up.
_RENAMED = {r"\.dt_bias$": ".dt_proj.bias", r"_correction_bias$": "_correction.bias"}
_RENAMED |= {r"\.(sinks|layer_scalar)$": r".\1.weight"}
_ROUTER_SCALE = re.compile(r"model\.layers\.(\d+)\.router\.(per_expert_)?scale")
# A file may have all of a slot's parts in one tensor. These are its names, by that of the first part.
_FUSED = {
    "attn_q": "attn_qkv",
    "attn_qkv": "attn_qkv_gate",
    "ffn_gate_exps": "ffn_gate_up_exps",
    "ssm_beta": "ssm_beta_alpha",
}


class Piece(NamedTuple):
    """Some of a stored tensor's rows, or for a vector some of its items."""

    stored: Stored
    first: int
    length: int
    transposed: bool = False  # each of the tensor's matrices is


class Place(NamedTuple):
    """Where one of a model's tensors is."""

    part: Part
    pieces: tuple[Piece, ...]
    order: np.ndarray | None  # which of the pieces' rows each of its own is
    heads: np.ndarray | None  # the same for the heads into which its inputs divide
    offset: float  # what the converter has added

    @property
    def kinds(self) -> list[gguf.GGMLQuantizationType]:
        return [piece.stored.kind for piece in self.pieces]

    @property
    def moves_whole_blocks(self) -> bool:
        """Whether its inputs can be put in order without widening it."""
        if any(piece.transposed for piece in self.pieces):
            return False
        block = max(gguf.GGML_QUANT_SIZES[kind][0] for kind in self.kinds)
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
            name, count = self._name(part), part.shape[0]
            rows, front = slot.shape[0] // stack if fused else count, [stack] if slot.stack else []
            first, role = before if fused else number * stack // len(parts) * rows, _role(name)
            before += count
            if name not in self._stored and (cut := self._cut(name, part, front, first)):
                yield Place(part, *cut, None, slot.offset)
                continue
            shape = (*front, rows, *part.shape[1:])
            # The converter drops the middle axis of a convolution's taps.
            tensor = self._require(fused or name, shape[::2] if len(part.shape) == 3 else shape)
            heads = self._value_heads() if role == "ssm_out" else None
            yield Place(part, (Piece(tensor, first, count),), self._order(role, count), heads, slot.offset)

    def _name(self, part: Part) -> str:
        if expert := _EXPERT.fullmatch(name := part.name):
            role = _STACKS.get(expert[2], expert[2].removesuffix("_proj"))
            # Rows of gate and up in turn have no tensor of their own.
            return f"blk.{expert[1]}.ffn_{role.replace('_', '_and_')}_exps.{expert[3]}"
        if scale := _ROUTER_SCALE.fullmatch(name):
            return f"blk.{scale[1]}.{'ffn_down_exps' if scale[2] else 'ffn_gate_inp'}.scale"
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        return self._names.get_name(name, try_suffixes=(".weight", ".bias")) or part.name

    def _cut(self, name: str, part: Part, front: list[int], first: int) -> tuple[tuple[Piece, ...], np.ndarray] | None:
        """The pieces and the order of a tensor that the converter cuts in two."""
        config, role, (count, *inputs) = self._config, _role(name), part.shape

        def piece(own: str, rows: int, *shape: int, transposed: bool = False) -> Piece:
            return Piece(self._require(name.replace(role, own), shape), first // 2, rows, transposed)

        if role == "ffn_gate_and_up_exps":
            halves = (piece(f"ffn_{x}_exps", count // 2, *front, count // 2, *inputs) for x in ("gate", "up"))
            return tuple(halves), _in_turn(count // 2, [1, 1])
        if role == "ssm_in" and isinstance(config, HybridConfig):
            widths = [axis.width for axis in config.delta.channels]
            gates = config.delta.key_heads * widths[2]
            both = piece("attn_qkv", count - gates, count - gates, *inputs), piece("attn_gate", gates, gates, *inputs)
            return both, _in_turn(config.delta.key_heads, [*widths, widths[2]])
        if role == "attn_kv_b" and isinstance(config, DeepseekConfig):
            heads, keys, values = config.heads, config.latent.key_dim, config.latent.value_dim
            for_keys = piece("attn_k_b", heads * keys, heads, *inputs, keys, transposed=True)
            for_values = piece("attn_v_b", heads * values, heads, values, *inputs)
            return (for_keys, for_values), _in_turn(heads, [keys, values])
        return None

    def _fused(self, first: str) -> str | None:
        """The tensor that has a whole slot, if the file has that and not the slot's first part."""
        if first in self._stored or (role := _role(first)) not in _FUSED:
            return None
        return name if (name := first.replace(role, _FUSED[role])) in self._stored else None

    def _require(self, name: str, shape: tuple[int, ...]) -> Stored:
        if (tensor := self._stored.get(name)) is None:
            raise CheckpointError(f"{self._source} lacks the tensor {name}")
        # llama-quantize drops leading axes of 1.
        if (1,) * (len(shape) - len(tensor.shape)) + tensor.shape != shape:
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
        if self._architecture not in _TILED or not isinstance(config := self._config, HybridConfig):
            return None
        if config.delta.value_heads == config.delta.key_heads:
            return None
        return np.arange(config.delta.value_heads).reshape(-1, config.delta.key_heads).T.reshape(-1)


def _in_turn(heads: int, widths: list[int]) -> np.ndarray:
    """The order that gives each head's parts in turn, from rows that have each part's heads in turn."""
    parts = np.split(np.arange(heads * sum(widths)), heads * np.cumsum(widths[:-1]))
    return np.concatenate([part.reshape(heads, -1) for part in parts], axis=1).reshape(-1)


def _role(name: str) -> str:
    """A tensor's name without its layer, and without "weight" or "bias"."""
    return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
