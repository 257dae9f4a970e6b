"""Mixtures of experts, and the routers that choose among them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from samesay.kernels.formulas import Activation
from samesay.kernels.interface import Routes, Routing
from samesay.kernels.segments import Segments
from samesay.model.config import Config
from samesay.model.layers.linear import Linear
from samesay.model.layers.mlp import MLP, NAMES
from samesay.model.layers.slots import GATE_UP, Slot, Split
from samesay.model.layers.step import Step
from samesay.model.parallel.division import Width


class Router(Linear):
    """The projection that gives each expert's logit. A subclass may have its own `routes`.

    Args:
        name: The projection's name in the checkpoint, without ".weight".
        routing: How logits choose experts, if not by the softmax that the config describes.
        bias: Whether the logits have a ".bias".
        selection_bias: The name of a tensor that counts in the choice of experts, but not in their shares.
        scale: A factor for every share.
    """

    def __init__(
        self,
        config: Config,
        name: str,
        routing: Routing | None = None,
        *,
        bias: bool = False,
        selection_bias: str | None = None,
        scale: float = 1,
    ) -> None:
        super().__init__(config.hidden, {name: config.experts}, Split("whole"), bias=bias)
        self.routing, self.factor = routing or Routing(config.experts_used, config.normalised_routing), scale
        self.selection_bias = nnx.Param(Slot({selection_bias: (config.experts,)})) if selection_bias else None

    def routes(self, x: Array, step: Step) -> Routes:
        """Each token's experts and their shares. In rows of padding, both may be anything."""
        bias = None if self.selection_bias is None else self.selection_bias[...]
        chosen, shares = step.kernels.route(self(x, step), bias, self.routing, step.live)
        return Routes(chosen, shares if self.factor == 1 else step.scale(shares, self.factor))


class Fused(NamedTuple):
    """Experts that transformers knows only as two tensors, `experts.gate_up_proj` and `experts.down_proj`."""

    transposed: bool = False  # each is [experts, inputs, outputs]
    interleaved: bool = False  # the gate has the even outputs, and not the first half


class SharedExpert(nnx.Module):
    """An MLP that every token gets, times the sigmoid of one more projection, named `gate`."""

    def __init__(self, config: Config, mlp: MLP, gate: str) -> None:
        self.mlp, self.gate = mlp, Linear(config.hidden, {gate: 1}, Split("whole"))

    def __call__(self, x: Array, step: Step) -> Array:
        y = self.mlp(x, step).astype(jnp.float32)
        gated = jnp.concatenate([jnp.broadcast_to(self.gate(x, step), y.shape), y], axis=1)
        return step.kernels.activate(gated, "glu", step.live)


class Experts(nnx.Module):
    """A mixture of gated MLPs. Every token gets the experts that it chose, however many others choose them.

    A checkpoint may have tensors for each expert, or one for all under `{name}.experts.gate_up_proj` and another under
    `{name}.experts.down_proj`.

    Args:
        parts: The gate, up and down matrices under `{name}.experts.{number}`.
        router: If not a plain one named `{name}.gate`.
        activation: One with a gate; or a function of a step and of rows whose first half is the gate's.
        bias: Whether the experts' matrices have biases.
        shared: A module of `(x, step)` whose output every token gets too: an `MLP` or a `SharedExpert`.
        fused: For a family whose exports must have the two tensors.
    """

    def __init__(
        self,
        config: Config,
        name: str,
        parts: tuple[str, str, str] = NAMES,
        *,
        router: Router | None = None,
        activation: Activation | Callable[[Array, Step], Array] = "swiglu",
        bias: bool = False,
        shared: nnx.Module | None = None,
        fused: Fused | None = None,
    ) -> None:
        count, hidden, wide = config.experts, config.hidden, config.expert_width
        transposed, self.interleaved = fused or Fused()
        self.router = Router(config, f"{name}.gate") if router is None else router
        self.activation, self.shared = activation, shared
        stack = functools.partial(Linear, bias=bias, transposed=transposed, stack=count, fused=fused is not None)
        experts = [f"{name}.experts.{number}" for number in range(count)]
        first, axis = ((GATE_UP,), Width(wide, 2)) if self.interleaved else (parts[:2], Width(wide))
        widths = {f"{expert}.{part}": wide * axis.unit for expert in experts for part in first}
        self.gate_up = stack(hidden, widths, Split("outputs", (axis,) * len(widths)))
        self.down = stack(wide, {f"{x}.{parts[2]}": hidden for x in experts}, Split("inputs", (Width(wide),)))

    def __call__(self, x: Array, step: Step, residual: Array | None = None, routed_by: Array | None = None) -> Array:
        """`routed_by` is the router's input, if that is not `x`."""
        chosen, shares = self.router.routes(x if routed_by is None else routed_by, step)
        count, used = self.router.matrix.shape[0], chosen.shape[1]
        is_live = jnp.arange(len(x), dtype=jnp.int32)[:, None] < step.live
        chosen = jnp.where(is_live, jnp.clip(chosen, 0, count - 1), count).reshape(-1)
        order, places, segments = Segments.sorting(chosen, count)
        tokens, shares = order // used, shares.reshape(-1, 1)[order]

        wide = self.gate_up.by_expert(x[tokens], step, segments, tokens)
        # Scaled before the last product, so that nothing but sums comes after it.
        wide = self._activated(wide, dataclasses.replace(step, live=segments.starts[-1])).astype(jnp.float32) * shares
        results = self.down.by_expert(wide, step, segments, tokens, shares[:, 0])[places.reshape(-1, used).T]
        y = self.down.matrix.joined(functools.reduce(jnp.add, results))
        if self.shared is not None:
            y += self.shared(x, step).astype(jnp.float32)
        return y if residual is None else step.add(residual, y, "experts")

    def _activated(self, wide: Array, step: Step) -> Array:
        if self.interleaved:
            wide = wide.reshape(len(wide), -1, 2).swapaxes(1, 2).reshape(wide.shape)
        if callable(self.activation):
            return self.activation(wide, step)
        return step.kernels.activate(wide, self.activation, step.live)
