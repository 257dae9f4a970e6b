"""The part of a block that works on each token by itself: one MLP, or a few of many."""

import functools
from typing import Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from samesay.kernels.formulas import Activation, width_after
from samesay.kernels.interface import Routing
from samesay.kernels.segments import Segments
from samesay.model.config import Config
from samesay.model.layers.linear import Linear
from samesay.model.layers.slots import Split
from samesay.model.layers.step import Step
from samesay.model.parallel.division import Axis

_NAMES = "gate_proj", "up_proj", "down_proj"


class MLP(nnx.Module):
    """`activation` is "swiglu" or "geglu", for which `gate_up` gives two halves, or "gelu" or "erf_gelu"."""

    def __init__(self, gate_up: Linear, down: Linear, activation: Activation) -> None:
        self.gate_up, self.down, self.activation = gate_up, down, activation

    @classmethod
    def named(cls, config: Config, name: str, activation: Activation = "swiglu") -> Self:
        """From the tensors gate_proj, up_proj and down_proj."""
        gate, up, down = (f"{name}.{part}" for part in _NAMES)
        hidden, wide, bias = config.hidden, config.intermediate, config.mlp_bias
        return cls(
            Linear(hidden, {gate: wide, up: wide}, Split("outputs", ("intermediate",) * 2), bias=bias),
            Linear(wide, {down: hidden}, Split("inputs", ("intermediate",)), bias=bias),
            activation,
        )

    @classmethod
    def of_two(cls, config: Config, up: str, down: str, activation: Activation, *, transposed: bool = False) -> Self:
        """From two tensors. If there is a gate, it is the first half of `up`."""
        hidden, wide, halves = config.hidden, config.intermediate, 2 // width_after(activation, 2)
        linear = functools.partial(Linear, bias=config.mlp_bias, transposed=transposed)
        return cls(
            linear(hidden, {up: halves * wide}, Split("outputs", ("intermediate",) * halves)),
            linear(wide, {down: hidden}, Split("inputs", ("intermediate",))),
            activation,
        )

    def __call__(self, x: Array, step: Step, residual: Array | None = None) -> Array:
        return self.down(step.kernels.activate(self.gate_up(x, step), self.activation, step.live), step, residual)


class Experts(nnx.Module):
    """A mixture of SwiGLU experts. Every token gets the experts that it chose, however many others choose them.

    The router is `{name}.gate`. `parts` name the gate, up and down matrices under `{name}.experts.{number}`.
    """

    def __init__(self, config: Config, name: str, parts: tuple[str, str, str] = _NAMES) -> None:
        count, hidden, wide = config.experts, config.hidden, config.expert_width
        self.routing = Routing(config.experts_used, config.normalised_routing)
        self.router = Linear(hidden, {f"{name}.gate": count}, Split("whole"))
        experts = [f"{name}.experts.{number}" for number in range(count)]
        widths = {f"{expert}.{part}": wide for expert in experts for part in parts[:2]}
        axes: tuple[Axis, ...] = ("expert_width",)
        self.gate_up = Linear(hidden, widths, Split("outputs", axes * len(widths)), stack=count)
        downs = {f"{expert}.{parts[2]}": hidden for expert in experts}
        self.down = Linear(wide, downs, Split("inputs", axes), stack=count)

    def __call__(self, x: Array, step: Step, residual: Array | None = None) -> Array:
        kernels, count, used = step.kernels, self.router.matrix.shape[0], self.routing.used
        chosen, shares = kernels.route(self.router(x, step), None, self.routing, step.live)
        is_live = jnp.arange(len(x), dtype=jnp.int32)[:, None] < step.live
        chosen = jnp.where(is_live, jnp.clip(chosen, 0, count - 1), count).reshape(-1)
        order, places, segments = Segments.sorting(chosen, count)

        wide = self.gate_up.by_expert(x[tokens := order // used], step, segments, tokens)
        # Scaled before the last product, so that nothing but sums comes after it.
        wide = kernels.activate(wide, "swiglu", segments.starts[-1]).astype(jnp.float32) * shares.reshape(-1, 1)[order]
        results = self.down.by_expert(wide, step, segments, tokens)[places.reshape(-1, used).T]
        y = self.down.matrix.joined(functools.reduce(jnp.add, results))
        return y if residual is None else step.add(residual, y, "experts")
