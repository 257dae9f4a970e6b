"""Projections, and what an adapter adds to them."""

import functools
from collections.abc import Mapping
from typing import NamedTuple, cast

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from samesay.kernels.interface import Kernels
from samesay.kernels.segments import Segments
from samesay.model.layers.slots import DOWN, GATE_UP, Slot, Split
from samesay.model.layers.step import Step
from samesay.model.parallel.sharding import Sharded
from samesay.quant import Matrix


class Lora(NamedTuple):
    """LoRA's two stacks, with a matrix for each adapter, or for each expert of each. Every device holds them all."""

    down: Matrix
    up: Matrix

    def change(self, kernels: Kernels, x: Array, segments: Segments) -> Array:
        return self.up.multiply_by(kernels, self.down.multiply_by(kernels, x, segments), segments)


class Linear(nnx.Module):
    """One projection, or several of the same input side by side.

    Args:
        inputs: The width of the input.
        outputs: Each projection's name in the checkpoint, without ".weight", and its width.
        split: How a mesh cuts it.
        bias: Whether each has a ".bias".
        transposed: Whether the checkpoint has it as `[inputs, outputs]`.
        stack: If it is this many experts, one after another.
        fused: Whether transformers reads such a stack only from one tensor.
    """

    def __init__(
        self,
        inputs: int,
        outputs: Mapping[str, int],
        split: Split,
        *,
        bias: bool = False,
        transposed: bool = False,
        stack: int | None = None,
        fused: bool = False,
    ) -> None:
        self.split = split
        # The same in every block, so that they trace once.
        self.site = ".".join(part for part in next(iter(outputs)).split(".")[-2:] if not part.isdigit())
        weights: dict[str, tuple[int, ...]] = {f"{name}.weight": (width, inputs) for name, width in outputs.items()}
        biases: dict[str, tuple[int, ...]] = {f"{name}.bias": (width,) for name, width in outputs.items()}
        layer, own = next(iter(outputs)).rpartition(".experts.")[0], DOWN if split.kind == "inputs" else GATE_UP
        slot = functools.partial(Slot, stack=stack, stack_name=f"{layer}.experts.{own}" if stack else "", fused=fused)
        self.weight = nnx.Param(slot(weights, split, transposed=transposed))
        self.bias = nnx.Param(slot(biases)) if bias else None
        self.lora: Lora | None = nnx.data(None)

    @property
    def matrix(self) -> Matrix:
        return cast(Matrix, self.weight.get_value())

    def __call__(self, x: Array, step: Step, residual: Array | None = None) -> Array:
        if residual is None:
            return self._project(x, step, None)
        if step.dropout is not None:
            return step.add(residual, self(x, step), self.site)
        return step.joined(self._project(x, step, residual), lambda: self(x, step))

    def by_expert(
        self,
        x: Array,
        step: Step,
        experts: Segments,
        tokens: Int[Array, " rows"],
        shares: Float[Array, " rows"] | None = None,
    ) -> Array:
        """A stack's `multiply_by`, with its biases and what adapters add. Each row is for one of the step's `tokens`.

        If the rows have been scaled by their `shares`, so are the biases.
        """
        matrix = self.matrix
        y = matrix.multiply_by(step.kernels, x, experts)
        if self.bias is not None:
            owner = experts.of_rows(len(x))
            biases = matrix.beside_outputs(self.bias[...].reshape(len(experts.chosen), -1)[owner])
            if shares is not None:
                biases = step.kernels.maths.multiply(biases, jnp.where(owner < 0, 0, shares))
            y += jnp.where(owner[:, None] < 0, 0, biases)
        if self.lora is None:
            return y
        adapter, expert = step.adapters.of_rows(len(step.positions))[tokens], experts.of_rows(len(x))
        is_plain, count = (adapter < 0) | (expert < 0), cast(int, self.lora.down.stack)
        chosen = jnp.where(is_plain, count, adapter * len(experts.chosen) + expert)
        order, places, segments = Segments.sorting(chosen, count)
        change = self.lora.change(step.kernels, matrix.whole_inputs(x)[order], segments)[places]
        return jnp.where(is_plain[:, None], y, y + matrix.beside_outputs(change))

    def _project(self, x: Array, step: Step, residual: Array | None) -> Array:
        matrix = self.matrix
        y = matrix.multiply(step.kernels, x, step.live, residual)
        if self.bias is not None:
            y += matrix.beside_outputs(self.bias[...][None])
        if self.lora is None:
            return y
        if not isinstance(matrix, Sharded):
            inner = self.lora.down.multiply_by(step.kernels, x, step.adapters)
            return self.lora.up.added_by(step.kernels, inner, step.adapters, y)
        change = matrix.beside_outputs(self.lora.change(step.kernels, matrix.whole_inputs(x), step.adapters))
        return jnp.where(step.adapters.of_rows(len(x))[:, None] < 0, y, y + change)
