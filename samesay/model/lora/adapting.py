"""Puts adapters into a model: beside its matrices, whatever their format, or merged into them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from samesay.errors import InputError
from samesay.kernels.interface import Layout
from samesay.kernels.padding import power_of_two
from samesay.model.causal import CausalLM
from samesay.model.layers.linear import Lora
from samesay.model.layers.slots import Slot
from samesay.model.lora import experts, projections
from samesay.model.lora.adapter import Adapter, pairs_of
from samesay.model.lora.experts import Pair
from samesay.model.parallel.sharding import replicate
from samesay.model.parameters import check_plain, is_linear, linears
from samesay.model.placement import place
from samesay.model.rewriting import with_matrix
from samesay.quant import Matrix

Part = Pair | None  # for one of a layer's projections


class Stack(NamedTuple):
    """Adapters that can share a batch. Each sequence names one by its place here."""

    adapters: Mapping[str, Adapter]  # by fingerprint
    loras: list[Lora | None] | None  # on the model's devices

    @classmethod
    def of(cls, model: CausalLM, adapters: Mapping[str, Adapter]) -> Self:
        loras = stack(model, list(adapters.values())) if adapters else None
        if model.mesh is not None:
            loras = jax.tree.map(functools.partial(replicate, mesh=model.mesh), loras)
        return cls(adapters, loras)


def adapt(model: CausalLM, adapter: Adapter) -> CausalLM:
    """The model with the adapter beside its weights. It shares their memory, and can run inside `jit` and `grad`."""
    check_plain(model)
    return attach(model, stack(model, [adapter]))


def merge(model: CausalLM, adapter: Adapter) -> CausalLM:
    """A copy of an unquantised model with the adapter added in. That is faster to run, but rounds in another way."""
    check_plain(model)
    parts, blank = check(model, adapter), model.blank()
    slots: Any = iter([layer.matrix for layer in linears(blank)])

    def rewrite(layer: Any) -> Any:
        if not is_linear(layer) or not any(own := parts_of(slot := next(slots), parts)):
            return layer
        if layer.matrix.form != "dense":
            raise InputError(f"an adapter cannot be merged into {layer.matrix.form} weights; merge, and then quantise")
        merged = merged_rows(layer.matrix, own, shapes_of(slot))
        return with_matrix(layer, place(blank, slot, Matrix.from_rows("dense", [merged], slot.shape[1])))

    return jax.tree.map(rewrite, model, is_leaf=is_linear)


def stack(model: CausalLM, adapters: Sequence[Adapter]) -> list[Lora | None]:
    """All the adapters as one, for each of the model's linear layers. Their number is rounded up to few shapes."""
    adaptable = _adaptable(model)
    named = [_fitted(model, adaptable, adapter) for adapter in adapters]
    loras: list[Lora | None] = []
    for layer in linears(model.blank()):
        slot: Any = layer.matrix
        parts, shapes = [parts_of(slot, own) for own in named], shapes_of(slot)
        parts += [[None] * len(shapes)] * (power_of_two(len(parts)) - len(parts))
        loras.append(_stacked(parts, shapes, model.dtype, model.kernels.layout) if any(map(any, parts)) else None)
    return loras


def attach(model: CausalLM, loras: Sequence[Lora | None]) -> CausalLM:
    each = iter(loras)

    def rewrite(layer: Any) -> Any:
        if is_linear(layer) and (lora := next(each)) is not None:
            layer = with_matrix(layer, layer.matrix)
            layer.lora = lora
        return layer

    return jax.tree.map(rewrite, model, is_leaf=is_linear)


def check(model: CausalLM, adapter: Adapter) -> dict[str, Part]:
    """Checks that an adapter fits the model. Returns its parts, by the names that the model's layers have for them."""
    return _fitted(model, _adaptable(model), adapter)


def _adaptable(model: CausalLM) -> projections.Shapes:
    plain, mixed = projections.adaptable(model)
    return plain | mixed


def _fitted(model: CausalLM, shapes: projections.Shapes, adapter: Adapter) -> dict[str, Part]:
    if not isinstance(adapter, Adapter):
        raise InputError(f"the adapter must be a samesay.model.Adapter, but is {adapter!r:.80}")
    parts: dict[str, Part] = {}
    by_module = {model.module_name(name): name for name in shapes}
    for stored, (a, b, scale) in experts.stacked(pairs_of(adapter), model.config.experts).items():
        if (tensor := model.tensor_name(f"{stored}.weight")) is None or model.is_spare(tensor):
            continue  # it is of a part that is left out, such as for images
        if (name := by_module.get(stored, tensor.removesuffix(".weight"))) not in shapes:
            raise InputError(f"the adapter changes {stored}, which is not an attention or MLP projection of this model")
        if name in parts:
            raise InputError(f"the adapter changes {stored} twice, under two names")
        _check_shapes(stored, a.shape, b.shape, shapes[name])
        parts[name] = Pair(a, b, np.float32(scale))
    if not parts:
        raise InputError("the adapter changes nothing in the language model")
    return parts


def _check_shapes(name: str, a: tuple[int, ...], b: tuple[int, ...], projection: tuple[int, ...]) -> None:
    (*stack, outputs, inputs), rank = projection, b[-1] if b else 0
    most = experts.MOST_RANK * experts.projections_in(name)
    if (a, b) == ((*stack, rank, inputs), (*stack, outputs, rank)) and 0 < rank <= most:
        return
    each = f"{stack[0]}, " if stack else ""
    is_swapped = stack and inputs != outputs and (a, b) == ((*stack, rank, outputs), (*stack, inputs, rank))
    cause = "; PEFT 0.18 saved experts so, with inputs and outputs swapped, and no longer loads them"
    raise InputError(
        f"the adapter's matrices for {name} are {a} and {b}, but this model needs ({each}rank, {inputs}) and "
        f"({each}{outputs}, rank), with a rank of at most {most}{cause if is_swapped else ''}"
    )


def parts_of(slot: Slot, by_name: dict[str, Part]) -> list[Part]:
    """What an adapter has for each of the projections in one of the layers' matrices."""
    return [by_name.get(name) for name in projections.of_slot(slot)]


def shapes_of(slot: Slot) -> tuple[tuple[int, ...], ...]:
    return tuple(projections.of_slot(slot).values())


def _factors(parts: list[Part], shapes: tuple[tuple[int, ...], ...], rank: int) -> tuple[Array, Array]:
    """One A and one B for projections that lie side by side. Zeros come only at the end of the rank."""
    *stack, _, inputs = shapes[0]
    down = jnp.zeros((*stack, rank, inputs), jnp.float32)
    up, row, at = jnp.zeros((*stack, sum(shape[-2] for shape in shapes), rank), jnp.float32), 0, 0
    for part, (*_, outputs, _) in zip(parts, shapes, strict=True):
        if part is not None:
            end = at + part.b.shape[-1]
            down = down.at[..., at:end, :].set(part.a.astype(jnp.float32))
            up = up.at[..., row : row + outputs, at:end].set(part.b.astype(jnp.float32) * part.scale)
            at = end
        row += outputs
    return down, up


def _rank(parts: list[Part]) -> int:
    return sum(part.b.shape[-1] for part in parts if part is not None)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _stacked(parts: list[list[Part]], shapes: tuple[tuple[int, ...], ...], dtype: str, layout: Layout) -> Lora:
    rank = max(map(_rank, parts))
    matrices = []
    for factors in zip(*(_factors(own, shapes, rank) for own in parts), strict=True):
        each = jnp.stack(factors).reshape(-1, *factors[0].shape[-2:])  # by adapter, and then by any expert
        rows = each.reshape(-1, each.shape[2]).astype(dtype)
        matrices.append(dataclasses.replace(Matrix.from_rows("dense", [rows], rows.shape[1]), stack=len(each)))
    return Lora(*(matrix.laid_out(layout) for matrix in matrices))


@functools.partial(jax.jit, static_argnums=2)
def merged_rows(matrix: Matrix, parts: list[Part], shapes: tuple[tuple[int, ...], ...]) -> Array:
    """A dense matrix with its `parts` added in, as plain float32 rows."""
    down, up = _factors(parts, shapes, _rank(parts))
    change = jnp.matmul(up, down, precision=lax.Precision.HIGHEST).reshape(-1, down.shape[-1])
    return matrix.to_rows()[0].astype(jnp.float32) + change
