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
from samesay.model.lora.adapter import MOST_RANK, Adapter, adaptable
from samesay.model.parallel.sharding import replicate
from samesay.model.parameters import check_plain, is_linear, linears
from samesay.model.placement import place
from samesay.model.rewriting import with_matrix
from samesay.quant import Matrix

Part = tuple[Array, Array, np.float32] | None  # A, B and the scale, for one of a layer's projections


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
        merged = merged_rows(layer.matrix, own, tuple(slot.tensors.values()))
        return with_matrix(layer, place(blank, slot, Matrix.from_rows("dense", [merged], slot.shape[1])))

    return jax.tree.map(rewrite, model, is_leaf=is_linear)


def stack(model: CausalLM, adapters: Sequence[Adapter]) -> list[Lora | None]:
    """All the adapters as one, for each of the model's linear layers. Their number is rounded up to few shapes."""
    projections = adaptable(model)
    named = [_fitted(model, projections, adapter) for adapter in adapters]
    loras: list[Lora | None] = []
    for layer in linears(model.blank()):
        slot: Any = layer.matrix
        parts = [parts_of(slot, own) for own in named]
        parts += [[None] * len(slot.tensors)] * (power_of_two(len(parts)) - len(parts))
        shapes = tuple(slot.tensors.values())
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
    return _fitted(model, adaptable(model), adapter)


def _fitted(model: CausalLM, shapes: dict[str, tuple[int, ...]], adapter: Adapter) -> dict[str, Part]:
    if not isinstance(adapter, Adapter):
        raise InputError(f"the adapter must be a samesay.model.Adapter, but is {adapter!r:.80}")
    parts: dict[str, Part] = {}
    for stored, scale in adapter.scales:
        if (tensor := model.tensor_name(f"{stored}.weight")) is None:  # of a part that is left out, such as for images
            continue
        (a, b), name = adapter.weights[stored], tensor.removesuffix(".weight")
        if name not in shapes:
            raise InputError(f"the adapter changes {stored}, which is not an attention or MLP projection of this model")
        outputs, inputs = shapes[name]
        if (a.shape, b.shape) != ((len(a), inputs), (outputs, len(a))) or not 0 < len(a) <= MOST_RANK:
            raise InputError(
                f"the adapter's matrices for {stored} are {a.shape} and {b.shape}, but this model needs "
                f"(rank, {inputs}) and ({outputs}, rank), with a rank of at most {MOST_RANK}"
            )
        parts[name] = a, b, np.float32(scale)
    if not parts:
        raise InputError("the adapter changes nothing in the language model")
    return parts


def parts_of(slot: Slot, by_name: dict[str, Part]) -> list[Part]:
    """What an adapter has for each of the projections in one of the layers' matrices."""
    return [by_name.get(name.removesuffix(".weight")) for name in slot.tensors]


def _factors(parts: list[Part], shapes: tuple[tuple[int, ...], ...], rank: int) -> tuple[Array, Array]:
    """One A and one B for projections that lie side by side. Zeros come only at the end of the rank."""
    down = jnp.zeros((rank, shapes[0][1]), jnp.float32)
    up, row, at = jnp.zeros((sum(shape[0] for shape in shapes), rank), jnp.float32), 0, 0
    for part, (outputs, _) in zip(parts, shapes, strict=True):
        if part is not None:
            a, b, scale = part
            down = down.at[at : at + len(a)].set(a.astype(jnp.float32))
            up = up.at[row : row + outputs, at : at + len(a)].set(b.astype(jnp.float32) * scale)
            at += len(a)
        row += outputs
    return down, up


def _rank(parts: list[Part]) -> int:
    return sum(len(part[0]) for part in parts if part is not None)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _stacked(parts: list[list[Part]], shapes: tuple[tuple[int, ...], ...], dtype: str, layout: Layout) -> Lora:
    rank = max(map(_rank, parts))
    matrices = []
    for factors in zip(*(_factors(own, shapes, rank) for own in parts), strict=True):
        rows = jnp.concatenate(factors).astype(dtype)
        matrices.append(dataclasses.replace(Matrix.from_rows("dense", [rows], rows.shape[1]), stack=len(parts)))
    return Lora(*(matrix.laid_out(layout) for matrix in matrices))


@functools.partial(jax.jit, static_argnums=2)
def merged_rows(matrix: Matrix, parts: list[Part], shapes: tuple[tuple[int, ...], ...]) -> Array:
    """A dense matrix with its `parts` added in, as plain float32 rows."""
    down, up = _factors(parts, shapes, _rank(parts))
    return matrix.to_rows()[0].astype(jnp.float32) + jnp.matmul(up, down, precision=lax.Precision.HIGHEST)
