"""Puts a parameter where it will be used: on its devices, in its format, and laid out for the kernels."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from samesay.kernels.interface import Layout
from samesay.kernels.lookups import Use, layout_for
from samesay.model.causal import CausalLM
from samesay.model.layers.slots import Slot, Split
from samesay.model.parallel.sharding import Sharded, Share, replicate
from samesay.quant import Matrix, quantize
from samesay.quant.recipes import SENSITIVE_FORMAT

_MOST_AT_ONCE = 1 << 28  # weights that are rounded together on one device


class Rounding(NamedTuple):
    form: str
    bits: int = 4

    def of(self, split: Split) -> "Rounding | None":
        return None if not split.quantised else Rounding(SENSITIVE_FORMAT) if split.sensitive else self


def place(model: CausalLM, slot: Slot, value: Any, rounding: Rounding | None = None) -> Any:
    """Places a vector, or a `Matrix` in plain rows. A dense one is quantised from the values that it comes with."""
    if not isinstance(value, Matrix):
        vector = np.asarray(value, np.float32)
        return jnp.asarray(vector) if model.mesh is None else replicate(vector, model.mesh)
    assert slot.split
    rounding = rounding and rounding.of(slot.split)
    if rounding and model.mesh is None and value.form == "dense" and math.prod(value.shape) > _MOST_AT_ONCE:
        value = _rounded_in_pieces(value, rounding)
    value = dataclasses.replace(value, stack=slot.stack)
    if model.mesh is not None and slot.split.kind == "whole":
        value = jax.tree.map(functools.partial(replicate, mesh=model.mesh), value)
    elif model.mesh is not None and slot.split.kind != "whole":
        cuts = tuple(map(model.division.cut, slot.split.axes))
        value = Sharded.scatter(value, Share(model.mesh, slot.split.kind, cuts), invariant=model.kernels.invariant)
    use = use_of(model, slot.split, is_embedding=f"{model.embedding_name}.weight" in slot.tensors)
    return jax.block_until_ready(finish(value, model.dtype, rounding, slot.split.layout(model.kernels), use))


def _rounded_in_pieces(matrix: Matrix, rounding: Rounding) -> Matrix:
    """A large matrix, quantised without ever being whole in float32. Rows are rounded apart, so no bit differs."""
    [values], rows, pieces = matrix.arrays, max(1, _MOST_AT_ONCE // matrix.shape[1]), []
    for first in range(0, len(values), rows):
        piece = Matrix.from_rows("dense", [values[first : first + rows]], matrix.shape[1])
        pieces.append(jax.device_get(_rounded(piece, rounding).arrays))
    arrays: Any = [np.concatenate(parts) for parts in zip(*pieces, strict=True)]
    return Matrix.from_rows(rounding.form, arrays, matrix.shape[1])


@functools.partial(jax.jit, static_argnums=1)
def _rounded(matrix: Matrix, rounding: Rounding) -> Matrix:
    return quantize(matrix.arrays[0], rounding.form, bits=rounding.bits)


def use_of(model: CausalLM, split: Split, *, is_embedding: bool) -> Use:
    if is_embedding and model.config.tied:
        return "both"
    return "looked up" if is_embedding or split.looked_up else "multiplied"


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def finish(matrix: Matrix, dtype: str, rounding: Rounding | None, layout: Layout, use: Use = "multiplied") -> Matrix:
    def own(matrix: Matrix) -> Matrix:
        if matrix.form == "dense":
            [values] = matrix.to_rows()
            made = (
                quantize(values, rounding.form, bits=rounding.bits)
                if rounding
                else quantize(values.astype(dtype), None)
            )
            matrix = dataclasses.replace(made, stack=matrix.stack)
        return matrix.laid_out(layout_for(use, layout, matrix.form))

    return matrix.mapped(own)
