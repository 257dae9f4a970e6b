"""The part of a block that works on each token by itself."""

import functools
from typing import Self

from flax import nnx
from jaxtyping import Array

from samesay.kernels.formulas import Activation, width_after
from samesay.model.config import Config
from samesay.model.layers.linear import Linear
from samesay.model.layers.slots import Split
from samesay.model.layers.step import Step
from samesay.model.parallel.division import Width

NAMES = "gate_proj", "up_proj", "down_proj"


class MLP(nnx.Module):
    """A block's feed-forward network.

    `activation` is "swiglu" or "geglu", for which `gate_up` gives two halves, or "gelu" or "erf_gelu".
    """

    def __init__(self, gate_up: Linear, down: Linear, activation: Activation) -> None:
        self.gate_up, self.down, self.activation = gate_up, down, activation

    @classmethod
    def named(cls, config: Config, name: str, activation: Activation = "swiglu", *, width: int | None = None) -> Self:
        """An MLP from the tensors gate_proj, up_proj and down_proj. `width` replaces the config's `intermediate`."""
        gate, up, down = (f"{name}.{part}" for part in NAMES)
        hidden, wide, bias = config.hidden, width or config.intermediate, config.mlp_bias
        return cls(
            Linear(hidden, {gate: wide, up: wide}, Split("outputs", (Width(wide),) * 2), bias=bias),
            Linear(wide, {down: hidden}, Split("inputs", (Width(wide),)), bias=bias),
            activation,
        )

    @classmethod
    def of_two(cls, config: Config, up: str, down: str, activation: Activation, *, transposed: bool = False) -> Self:
        """An MLP from two tensors. If there is a gate, it is the first half of `up`."""
        hidden, wide, halves = config.hidden, config.intermediate, 2 // width_after(activation, 2)
        linear = functools.partial(Linear, bias=config.mlp_bias, transposed=transposed)
        return cls(
            linear(hidden, {up: halves * wide}, Split("outputs", (Width(wide),) * halves)),
            linear(wide, {down: hidden}, Split("inputs", (Width(wide),))),
            activation,
        )

    def __call__(self, x: Array, step: Step, residual: Array | None = None) -> Array:
        return self.down(step.kernels.activate(self.gate_up(x, step), self.activation, step.live), step, residual)
