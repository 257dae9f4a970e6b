"""Row-invariant matmul, with dequantisation fused in.

The weights are the left operand. So a tile always has the 64 lines that Hopper's tensor cores want, even for one
token, and widened weights go to them straight from registers.

A narrow matrix has too few tiles to fill the chip, so its depth is cut into parts, at places that the shape of the
whole matrix decides, on any mesh. With few rows each part gets a program of its own, and with many one program does
them in turn. Either way each part is summed from zero, and the parts are added in order.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from samesay.kernels.gpu.launch import across, down, launch, low_half, pairs
from samesay.kernels.interface import Count, Weights
from samesay.kernels.padding import pad_axis, power_of_two, round_up
from samesay.kernels.pallas import words
from samesay.kernels.products import dot, operand_type
from samesay.kernels.segments import Segments

_COLUMNS = 128  # matrices are padded to a multiple of this
_DENSE_STEP_BYTES = 128
_LEAST_PART = 512  # of depth: enough turns of a loop to repay filling its pipeline
_ONE_HEIGHT = 64  # the tallest tile that still waits on memory rather than on the tensor cores


@dataclasses.dataclass(frozen=True)
class Steps:
    """Implements `interface.Layout`. A dense matrix stays in rows.

    A quantised one has its words as `[steps, columns, words]` and its scales as `[steps, words, columns]`, so that all
    of a tile is contiguous.
    """

    def pack(self, form: str, rows: Sequence[Array]) -> list[Array]:
        if form == "dense":
            return [pad_axis(pad_axis(rows[0], 0, _COLUMNS), 1, _DENSE_STEP_BYTES // rows[0].dtype.itemsize)]
        codes, scales = words.pack(form, rows, _COLUMNS, words.STEP)
        return [codes.swapaxes(0, 1), scales.transpose(1, 2, 0)]

    def unpack(self, weights: Weights) -> list[Array]:
        return self.take(weights, slice(None))

    def take(self, weights: Weights, outputs: Array | slice) -> list[Array]:
        if weights.form == "dense":
            return [weights.arrays[0][outputs]]
        codes, scales = weights.arrays
        return words.unpack(weights, codes[:, outputs].swapaxes(0, 1), scales[:, :, outputs].transpose(2, 0, 1))


@dataclasses.dataclass(frozen=True)
class _Tiling:
    form: str
    step: int  # of depth
    steps: int  # in each part
    parts: int
    rows: int
    columns: int
    spread: bool  # each part has a program of its own
    stages: int

    @classmethod
    def of(cls, weights: Weights, rows: int, together: int, shared_bytes: int, one_height: bool) -> "_Tiling":
        """Of all the `rows`, about `together` at a time share a matrix."""
        values = weights.arrays[0]
        if weights.form == "dense":
            step = _DENSE_STEP_BYTES // values.dtype.itemsize
            steps, programs = values.shape[1] // step, 256
        else:  # widening needs more warps at work than copying does
            step, steps, programs = words.STEP, len(values), 512
        width = round_up(weights.whole_outputs or weights.outputs, _COLUMNS)
        choices = [n for n in range(1, 9) if n == 1 or (steps % n == 0 and steps // n * step >= _LEAST_PART)]
        parts = next((n for n in choices if n * width // 64 >= programs), choices[-1])
        height = _ONE_HEIGHT if one_height else min(128, max(16, power_of_two(together)))
        columns = 128 if height == 128 else 64
        line_bytes = (
            _DENSE_STEP_BYTES if weights.form == "dense" else 4 * (values.shape[2] + weights.arrays[1].shape[1])
        )
        stage_bytes = columns * line_bytes + height * step * operand_type(weights).itemsize
        stages = min(5 if height <= 32 else 4, shared_bytes // stage_bytes)
        return cls(weights.form, step, steps // parts, parts, height, columns, parts > 1 and rows <= 128, stages)


def matmul(
    x: Array,
    weights: Weights,
    live: Count,
    residual: Array | None,
    shared_bytes: int,
    one_height: bool,
    interpret: bool,
) -> Array:
    tiling = _Tiling.of(weights, len(x), len(x), shared_bytes, one_height)
    return _multiply(tiling, pl.cdiv(len(x), tiling.rows), (live,), x, weights, residual, interpret)


def grouped_matmul(
    x: Array, stack: Weights, segments: Segments, shared_bytes: int, one_height: bool, interpret: bool
) -> Array:
    one = stack._replace(arrays=jax.eval_shape(lambda arrays: tuple(array[0] for array in arrays), stack.arrays))
    tiling = _Tiling.of(one, len(x), pl.cdiv(len(x), len(segments.chosen)), shared_bytes, one_height)
    tiles = segments.tiles(len(x), tiling.rows)
    return _multiply(tiling, len(tiles.first), (tiles.first, tiles.end, tiles.chosen), x, stack, None, interpret)


def _multiply(
    tiling: _Tiling, tiles: int, places: Any, x: Array, weights: Weights, residual: Array | None, interpret: bool
) -> Array:
    programs = tiling.parts if tiling.spread else 1
    call = launch(
        functools.partial(_kernel, tiling, _in_fixed_pieces if interpret else functools.partial(dot, transposed=True)),
        jax.ShapeDtypeStruct((programs, len(x), weights.outputs), jnp.float32),
        # Rows go first, so that the programs that share a tile of weights run at the same time.
        (tiles, pl.cdiv(weights.outputs, tiling.columns), programs),
        name=f"matmul_{weights.form}",
        interpret=interpret,
        warps=tiling.columns // 16,
        stages=tiling.stages,
    )
    x = pad_axis(x.astype(operand_type(weights)), 1, tiling.step * tiling.steps * tiling.parts)
    if not tiling.spread:
        return call(places, x, weights.arrays, residual)[0]
    product = functools.reduce(jnp.add, call(places, x, weights.arrays, None))
    return product if residual is None else product + residual


def _kernel(tiling: _Tiling, times: Any, places: Any, x: Any, weights: Sequence[Any], residual: Any, out: Any) -> None:
    """`places` is the count of live rows; or for a stack, each tile's first row, last row and matrix."""
    tile, first_column, own_part = pl.program_id(0), pl.program_id(1) * tiling.columns, pl.program_id(2)
    first_row, live, *own = [x[tile] for x in places] if len(places) > 1 else [tile * tiling.rows, places[0][()]]
    rows, columns = pl.ds(first_row, tiling.rows), pl.ds(first_column, tiling.columns)
    live = jnp.minimum(live, x.shape[0])
    is_live = first_row + down(tiling.rows) < live

    def add_step(step: Array, sums: Array) -> Array:
        def read(first: int, count: int) -> Array:
            return weights[0][*own, step, columns, pl.ds(first, count)]

        start = step * tiling.step
        if tiling.form == "dense":
            planes = [weights[0][*own, columns, pl.ds(start, tiling.step)]]
        else:
            scales = [weights[1][*own, step, word, columns][:, None] for word in range(weights[1].shape[-2])]
            planes = words.widen(tiling.form, read, scales, pairs, low_half)
        depth = tiling.step // len(planes)
        for index, plane in enumerate(planes):
            mask = jnp.broadcast_to(is_live, (tiling.rows, depth))
            inputs = plt.load(x.at[rows, pl.ds(start + index * depth, depth)], mask=mask, other=0)
            sums += times(plane, inputs)
        return sums

    def part(index: Array) -> Array:
        zeros = jnp.zeros((tiling.columns, tiling.rows), jnp.float32)
        return lax.fori_loop(0, tiling.steps, lambda step, sums: add_step(index * tiling.steps + step, sums), zeros)

    @pl.when(first_row < live)
    def _() -> None:
        if tiling.spread or tiling.parts == 1:
            product = part(own_part).T
        else:
            zeros = jnp.zeros((tiling.columns, tiling.rows), jnp.float32)
            product = lax.fori_loop(0, tiling.parts, lambda index, total: total + part(index), zeros).T
        inside = is_live & (first_column + across(tiling.columns) < out.shape[2])
        if residual is not None:
            product += plt.load(residual.at[rows, columns], mask=inside, other=0)
        plt.store(out.at[own_part, rows, columns], product, mask=inside)


def _in_fixed_pieces(plane: Array, inputs: Array) -> Array:
    """`plane @ inputs.T`, for the interpreter. XLA:CPU sums in an order that follows the tile's shape."""
    lines, rows = plane.reshape(-1, 64, plane.shape[1]), inputs.reshape(-1, 16, inputs.shape[1])
    pieces = lax.map(lambda a: lax.map(lambda b: dot(a, b, transposed=True), rows), lines)
    return pieces.swapaxes(1, 2).reshape(len(plane), len(inputs))
