"""What the sections have in common. It imports no JAX, so that transformers can have the device to itself."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

Figures = dict[str, Any]
Case = Callable[[], Figures]
Cases = Iterator[tuple[str, Case]]

DTYPE = "bfloat16"
CACHES = DTYPE, "int8", "int4", "int3"
NOT_INVARIANT = f"{DTYPE}, not invariant"
DECODE, SHARE, COPY, FREE = "decode tokens/s", "share of bandwidth", "copy GB/s", "free GiB"  # names of figures
_ROOM_FOR_8B = 28  # GiB: 15 of weights, and what it takes to make them


def _llama(hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": hidden // heads,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
    } | others


# The shapes of Llama 3.1 8B and Llama 3.2 1B.
MODELS = {"8B": _llama(4096, 14336, 32, 32, 8), "1B": _llama(2048, 8192, 16, 32, 8, tie_word_embeddings=True)}
SHAPES = MODELS | {"toy": _llama(128, 192, 1, 2, 1, vocab_size=300)}


@dataclasses.dataclass(frozen=True)
class Result:
    section: str
    name: str
    status: Literal["ok", "skipped", "FAILED"]
    figures: Figures


class Skipped(Exception):
    """A case does not apply here. The message says why."""


class Failed(Exception):
    """A case ran to its end and found a fault."""

    def __init__(self, figures: Figures) -> None:
        self.figures = figures


@dataclasses.dataclass(frozen=True)
class Setting:
    shapes: Sequence[str]  # those that the user asked for, if any
    device: Figures  # what the first section measured

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """The configs of the models to try, the largest first."""
        has_room = not self.on_cpu and (self.device.get(FREE) or 0) >= _ROOM_FOR_8B
        wanted = self.shapes or (["8B", "1B"] if has_room else ["1B"])
        return {name: config for name, config in SHAPES.items() if name in wanted}

    @property
    def toy(self) -> bool:
        return list(self.models) == ["toy"]

    @property
    def on_cpu(self) -> bool:
        return self.device.get("platform") == "cpu"

    @property
    def steps(self) -> int:
        """The number of decoding steps in one timing."""
        return 4 if self.toy else 16 if self.on_cpu else 64

    def share_of_bandwidth(self, size: int, seconds: float) -> float | None:
        return size / seconds / 1e9 / copy if (copy := self.device.get(COPY)) else None

    def decoding(self, generate: Callable[[int], object]) -> float:
        """The seconds that a step takes. `generate` makes that many tokens after a prompt of one, and waits."""
        return seconds(lambda: generate(self.steps)) / self.steps


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The median time that `work` takes, after one run to warm up."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def matrices(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """The shapes of a block's matrices, as (outputs, inputs)."""
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    qkv = hidden + 2 * config["num_key_value_heads"] * config["head_dim"]
    return {"qkv": (qkv, hidden), "out": (hidden, hidden), "gate_up": (2 * wide, hidden), "down": (hidden, wide)}


def heads(config: dict[str, Any]) -> tuple[int, int, int]:
    return config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
