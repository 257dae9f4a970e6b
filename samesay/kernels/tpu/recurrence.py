"""The gated delta rule's loop over tokens, inside the xla kernel's loop over sequences and their turns.

A program keeps one head's matrix on the chip through a turn. XLA moves the pages, since it may lay out a pool of odd
sizes in its own way, and would copy all of such a one to hand it to a kernel.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from samesay.kernels import delta
from samesay.kernels.recurrence import DeltaRule, StatePages, Trail
from samesay.kernels.tpu.launch import launch
from samesay.kernels.xla import recurrence
from samesay.kernels.xla.recurrence import TURN, Matrices, Turn
from samesay.kernels.xla.shapes import SHAPES

MOST_WIDTH = 512  # of a key or a value: a matrix is then 1 MiB


def delta_rule(rule: DeltaRule, x: Array, pages: StatePages, trail: Trail, interpret: Any) -> tuple[Array, StatePages]:
    # Programs run one after another, so there is nothing to gain from taking several sequences together.
    shapes = dataclasses.replace(SHAPES["cpu" if interpret else "tpu"], sequences=1)
    return recurrence.delta_rule(shapes, rule, x, pages, trail, functools.partial(_advance, interpret))


def _advance(interpret: Any, matrices: Matrices, turn: Turn, length: Array) -> tuple[Matrices, Array]:
    queries, keys, values, rates, kept = (x[0] for x in turn)
    heads, values = matrices.shape[1], values.swapaxes(0, 1)
    columns = jnp.stack([queries, keys]).transpose(2, 0, 3, 1)

    def own(x: Array, sharing: int = 1) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda head, *_: (lax.div(head, sharing), *[0] * (x.ndim - 1)))

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=3,
        grid=(heads,),
        in_specs=[own(matrices[0]), own(values), own(columns, heads // len(columns))],
        out_specs=[own(matrices[0]), own(values)],
    )
    results = [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (matrices[0], values)]
    call = launch(_kernel, results, grid, name="delta_rule", interpret=interpret, aliases={3: 0})
    after, outputs = call(length, rates.T.reshape(-1), kept.T.reshape(-1), matrices[0], values, columns)
    return after[None], outputs.swapaxes(0, 1)[None]


def _kernel(length: Any, rates: Any, kept: Any, before: Any, values: Any, columns: Any, after: Any, out: Any) -> None:
    """A token is picked out by a sum with zeros, since a slice cannot start at any lane."""
    first = pl.program_id(0) * TURN
    row, lane = lax.broadcasted_iota(jnp.int32, values.shape, 0), lax.broadcasted_iota(jnp.int32, columns.shape[1:], 1)

    def one_token(index: Array, done: tuple[Array, Array]) -> tuple[Array, Array]:
        query, key = (jnp.where(lane == index, columns[side], 0).sum(axis=1, keepdims=True) for side in (0, 1))
        value = jnp.where(row == index, values[...], 0).sum(axis=0, keepdims=True)
        matrix = delta.written(done[0], key, value, delta.read(done[0], key), rates[first + index], kept[first + index])
        return matrix, jnp.where(row == index, delta.read(matrix, query), done[1])

    after[...], out[...] = lax.fori_loop(0, length[0], one_token, (before[...], jnp.zeros(out.shape, jnp.float32)))
