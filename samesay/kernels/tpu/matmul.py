"""Row-invariant matmul, with dequantisation fused in.

A program has a tile of rows and a block of columns, each through the whole depth, so no sum crosses programs. It adds
up products of DEPTH at a time, in order, whatever the tile's height.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from samesay.kernels.interface import Count, Weights
from samesay.kernels.padding import pad_axis, power_of_two, round_up
from samesay.kernels.pallas import words
from samesay.kernels.products import dot, operand_type
from samesay.kernels.segments import Segments
from samesay.kernels.tpu.launch import launch, live_tiles
from samesay.kernels.tpu.layouts import COLUMNS, DEPTH, in_columns

_WEIGHT_BYTES = 2 << 20  # in a block: its copy hides the cost of a program, and the first one is not long to wait for
_INPUT_BYTES = 15 << 20
_ONE_HEIGHT, _ONE_GROUPED_HEIGHT = 128, 32  # every segment is padded to whole tiles, so those are lower


def matmul(x: Array, weights: Weights, live: Count, residual: Array | None, one_height: bool, interpret: Any) -> Array:
    x = pad_axis(x.astype(operand_type(weights)), 1, DEPTH)
    height = _height(x, _ONE_HEIGHT if one_height else len(x))
    return _multiply(x, weights, height, live_tiles(live, len(x), height), [], residual, interpret)


def grouped_matmul(x: Array, stack: Weights, segments: Segments, one_height: bool, interpret: Any) -> Array:
    """Each segment is moved to the start of a tile."""
    x = pad_axis(x.astype(operand_type(stack)), 1, DEPTH)
    height = _height(x, _ONE_GROUPED_HEIGHT if one_height else pl.cdiv(len(x), len(segments.chosen)))
    tiles = segments.tiles(len(x), height)
    count = jnp.maximum(tiles.used, 1)
    return _multiply(x[tiles.sources], stack, height, count, [tiles.chosen], None, interpret)[tiles.places]


def _height(x: Array, rows: int) -> int:
    tallest = power_of_two(_INPUT_BYTES // (x.shape[1] * x.dtype.itemsize) + 1) // 2
    return max(16, min(round_up(rows, 16), tallest, 512))


def _multiply(
    x: Array, weights: Weights, height: int, tiles: Count, chosen: list[Array], residual: Array | None, interpret: Any
) -> Array:
    """For a stack, `chosen` holds each tile's matrix."""
    depth, blocks, stacked = x.shape[1], pl.cdiv(weights.outputs, COLUMNS), len(chosen)
    arrays = in_columns(weights)
    each = sum(math.prod(array.shape[stacked:]) * array.dtype.itemsize for array in arrays)
    together = next(n for n in (4, 2, 1) if n == 1 or (n <= _WEIGHT_BYTES * blocks // each and blocks % n == 0))

    def block(array: Array) -> pl.BlockSpec:
        shape = (together * COLUMNS, depth) if weights.form == "dense" else (together, *array.shape[-2:])

        def index(row: Array, column: Array, *chosen: Any) -> tuple[Any, ...]:
            return *(matrices[row] for matrices in chosen), column, *[0] * (len(shape) - 1)

        return pl.BlockSpec((*[None] * stacked, *shape), index)

    out = pl.BlockSpec((height, together * COLUMNS), lambda row, column, *_: (row, column))
    inputs = pl.BlockSpec((height, depth), lambda row, *_: (row, 0))
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=stacked,
        grid=(tiles, blocks // together),
        in_specs=[inputs, [block(array) for array in arrays], None if residual is None else out],
        out_specs=out,
    )
    result, name = jax.ShapeDtypeStruct((len(x), weights.outputs), jnp.float32), f"matmul_{weights.form}"
    call = launch(lambda *refs: _kernel(weights.form, *refs[stacked:]), result, grid, name=name, interpret=interpret)
    return call(*chosen, x, list(arrays), residual)


def _kernel(form: str, x: Any, weights: Sequence[Any], residual: Any, out: Any) -> None:
    pieces = x.shape[1] // DEPTH
    unrolled = next(n for n in range(8, 0, -1) if pieces % n == 0)  # so that one piece widens while another multiplies

    @pl.loop(0, out.shape[1] // COLUMNS)
    def _(block: Array) -> None:
        columns = _nth(block, COLUMNS)

        def product(piece: Array) -> Array:
            inputs = x[:, _nth(piece, DEPTH)]
            if form == "dense":
                return dot(inputs, weights[0][columns, _nth(piece, DEPTH)], transposed=True)
            steps = [piece * (DEPTH // words.STEP) + index for index in range(DEPTH // words.STEP)]
            return dot(inputs, jnp.concatenate([x for step in steps for x in _planes(form, weights, block, step)]))

        def add(turn: Array, sums: Array) -> Array:
            return sum((product(turn * unrolled + index) for index in range(unrolled)), sums)

        sums = lax.fori_loop(0, pieces // unrolled, add, jnp.zeros((out.shape[0], COLUMNS), jnp.float32))
        out[:, columns] = sums if residual is None else sums + residual[:, columns]


def _nth(index: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(index * size, size), size)


def _planes(form: str, weights: Sequence[Any], block: Array, step: Array) -> list[Array]:
    shape = words.SHAPES[form]
    scales = [weights[1][block, pl.ds(step * shape.scale_words + word, 1), :] for word in range(shape.scale_words)]

    def read(first: int, count: int) -> Array:
        return weights[0][block, _nth(step * shape.sets + first // count, count), :]

    def pairs(both: Array) -> Array:
        return pltpu.bitcast(both, jnp.bfloat16)

    def single(low: Array) -> Array:
        return pairs(jnp.broadcast_to(low & 0xFFFF | low << 16, (shape.words // shape.sets, COLUMNS)))

    return words.widen(form, read, scales, pairs, single)
