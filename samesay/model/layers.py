"""The layers that model families share.

A module is built without weights: each parameter starts as a `Slot` that says which tensors of the checkpoint fill it.
"""

import dataclasses
from typing import Literal, NamedTuple, cast

import jax
from flax import nnx
from jaxtyping import Array, Float

from samesay.kernels.interface import Count, Kernels, Pages, Ragged, Scores
from samesay.model.config import Config
from samesay.model.division import Axis
from samesay.quant import Matrix


class Split(NamedTuple):
    """How a mesh cuts a matrix. `sharding.Share` describes the kinds."""

    kind: Literal["outputs", "inputs", "gathered"]
    axes: tuple[Axis, ...]  # what each of its tensors is cut along

    @property
    def sensitive(self) -> bool:
        """An embedding or a head loses too much in fewer than eight bits."""
        return "vocabulary" in self.axes


BY_VOCABULARY = Split("gathered", ("vocabulary",))


@dataclasses.dataclass(frozen=True)
class Slot:
    """Checkpoint tensors by name and shape, to be joined along their first axis."""

    tensors: dict[str, tuple[int, ...]]
    split: Split | None = None  # a vector has none: every device holds all of it

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.tensors.values())
        return sum(shape[0] for shape in shapes), *shapes[0][1:]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """What every layer needs to know about the batch, and how it uses the cache."""

    ragged: Ragged
    live: Count
    cos: Float[Array, "tokens half"]
    sin: Float[Array, "tokens half"]
    kv_heads: int = dataclasses.field(metadata={"static": True})  # on this device

    def attend(self, kernels: Kernels, qkv: Array, pages: Pages, scores: Scores) -> tuple[Array, Pages]:
        return kernels.attention(qkv, pages, self.ragged, scores)


class Linear(nnx.Module):
    """One projection, or several of the same input side by side: `outputs` gives each one's name and width."""

    def __init__(
        self, kernels: Kernels, inputs: int, outputs: dict[str, int], split: Split, *, bias: bool = False
    ) -> None:
        self.kernels = kernels
        self.split = split
        self.weight = nnx.Param(Slot({f"{name}.weight": (width, inputs) for name, width in outputs.items()}, split))
        self.bias = nnx.Param(Slot({f"{name}.bias": (width,) for name, width in outputs.items()})) if bias else None

    @property
    def matrix(self) -> Matrix:
        return cast(Matrix, self.weight.get_value())

    def __call__(self, x: Array, live: Count, residual: Array | None = None) -> Array:
        y = self.matrix.multiply(self.kernels, x, live, residual)
        return y if self.bias is None else y + self.matrix.beside_outputs(self.bias[...])[None]


class RMSNorm(nnx.Module):
    def __init__(self, kernels: Kernels, config: Config, name: str) -> None:
        self.kernels = kernels
        self.epsilon = config.norm_epsilon
        self.weight = nnx.Param(Slot({f"{name}.weight": (config.hidden,)}))

    def __call__(self, x: Array, live: Count) -> Array:
        return self.kernels.rms_norm(x, self.weight[...], self.epsilon, live)


class Attention(nnx.Module):
    def __init__(self, kernels: Kernels, config: Config, name: str) -> None:
        self.kernels = kernels
        self.config = config
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        widths = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        bias, out = config.attention_bias, {f"{name}.o_proj": config.hidden}
        self.qkv = Linear(kernels, config.hidden, widths, Split("outputs", ("queries", "keys", "keys")), bias=bias)
        self.out = Linear(kernels, queries, out, Split("inputs", ("queries",)), bias=bias)

    def __call__(self, x: Array, residual: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        config = self.config
        qkv = self.qkv(x, step.live).reshape(len(x), -1, config.head_dim)
        qkv = self.kernels.rotate(qkv, step.cos, step.sin, qkv.shape[1] - step.kv_heads, step.live)
        attended, pages = step.attend(self.kernels, qkv, pages, Scores(config.head_dim**-0.5))
        return self.out(attended.reshape(len(x), -1), step.live, residual), pages


class GatedMLP(nnx.Module):
    def __init__(self, kernels: Kernels, config: Config, name: str) -> None:
        self.kernels = kernels
        widths = {f"{name}.gate_proj": config.intermediate, f"{name}.up_proj": config.intermediate}
        bias, down = config.mlp_bias, {f"{name}.down_proj": config.hidden}
        self.gate_up = Linear(kernels, config.hidden, widths, Split("outputs", ("intermediate",) * 2), bias=bias)
        self.down = Linear(kernels, config.intermediate, down, Split("inputs", ("intermediate",)), bias=bias)

    def __call__(self, x: Array, residual: Array, live: Count) -> Array:
        return self.down(self.kernels.swiglu(self.gate_up(x, live), live), live, residual)
