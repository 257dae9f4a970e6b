"""Row-invariant matmul: XLA's own product, of one strip of the matrix with one tile of rows at a time.

A strip is widened once, for all the tiles.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from samesay.kernels import quantised
from samesay.kernels.interface import Count, Weights
from samesay.kernels.padding import pad_axis, round_up
from samesay.kernels.products import dot
from samesay.kernels.segments import Segments
from samesay.kernels.xla.shapes import Shapes
from samesay.kernels.xla.tiles import apart, repeat, tile_count

# An adapter's rank is padded to that of the others, so a side that could be a rank is cut into pieces of one size.
_MOST_RANK, _RANK_PIECE = 768, 128


@dataclasses.dataclass(frozen=True)
class Rows:
    """Implements `interface.Layout`. A matrix stays as it is stored."""

    def pack(self, form: str, rows: Sequence[Array]) -> list[Array]:
        return list(rows)

    def unpack(self, weights: Weights) -> list[Array]:
        return list(weights.arrays)

    def take(self, weights: Weights, outputs: Array) -> list[Array]:
        return [array[outputs] for array in weights.arrays]


def matmul(shapes: Shapes, dtype: str, x: Array, weights: Weights, live: Count, residual: Array | None) -> Array:
    rows, height, operand = len(x), shapes.rows, _operand(shapes, dtype, weights)
    size, tiles = _strip_size(shapes, weights, x.shape[1], operand), _as_tiles(x, height, operand)
    count = tile_count(shapes, live, rows, height)
    padded = None if residual is None else pad_axis(residual, 0, height)

    def one_strip(first: Array, out: Array) -> Array:
        strip = _strip(weights, (first,), size, x.shape[1], operand)

        def one_tile(tile: Array, out: Array) -> Array:
            product, corner = _product(shapes, live, strip, tiles, tile), (tile * height, first)
            if padded is not None:
                product += lax.optimization_barrier(lax.dynamic_slice(padded, corner, product.shape))
            return lax.dynamic_update_slice(out, product, corner)

        return repeat(count, one_tile, out)

    out = jnp.zeros((len(tiles) * height, weights.outputs), jnp.float32)
    return _each_strip(one_strip, weights.outputs, size, out)[:rows]


def grouped_matmul(shapes: Shapes, dtype: str, x: Array, stack: Weights, segments: Segments) -> Array:
    """Each segment is moved to the start of a tile, so those that share a matrix are joined first."""
    if len(segments.chosen) > (matrices := len(stack.arrays[0])):
        chosen = segments.of_rows(len(x))
        order, back, joined = Segments.sorting(jnp.where(chosen < 0, matrices, chosen), matrices)
        return grouped_matmul(shapes, dtype, x[order], stack, joined)[back]
    (rows, depth), height, operand = x.shape, shapes.rows, _operand(shapes, dtype, stack)
    size, piece = _strip_size(shapes, stack, depth, operand), depth
    if stack.form == "dense" and depth <= _MOST_RANK:
        size, piece = stack.outputs, _RANK_PIECE
    if stack.form == "dense" and stack.outputs <= _MOST_RANK:
        size = _RANK_PIECE
    width, places = max(size, stack.outputs), segments.tiles(rows, height)
    gathered = pad_axis(x[places.sources], 1, piece)
    pieces = [_as_tiles(part, height, operand) for part in jnp.split(gathered, gathered.shape[1] // piece, axis=1)]

    def one_tile(tile: Array, out: Array) -> Array:
        def one_strip(first: Array, out: Array) -> Array:
            strip = _strip(stack, (places.chosen[tile], first), min(size, stack.outputs), depth, operand)
            parts = jnp.split(pad_axis(pad_axis(strip, 0, size), 1, piece), len(pieces), axis=1)
            start, *others = (
                _product(shapes, places.used, part, tiles, tile) for part, tiles in zip(parts, pieces, strict=True)
            )
            return lax.dynamic_update_slice(out, sum(others, start), (tile * height, first))

        return _each_strip(one_strip, width, size, out)

    count = tile_count(shapes, places.used, len(places.first), 1)
    return repeat(count, one_tile, jnp.zeros((len(gathered), width), jnp.float32))[places.places, : stack.outputs]


def _operand(shapes: Shapes, dtype: str, weights: Weights) -> jnp.dtype:
    values = weights.arrays[0]
    if weights.form == "dense" and values.ndim == 2 and values.dtype == dtype and dtype in shapes.as_stored:
        return values.dtype
    return shapes.operand(values.dtype if weights.form == "dense" else dtype)


def _strip_size(shapes: Shapes, weights: Weights, depth: int, operand: jnp.dtype) -> int:
    """The number of outputs in a strip. A single matrix that needs no widening is taken whole."""
    if weights.arrays[0].dtype == operand and weights.arrays[0].ndim == 2:
        return weights.outputs
    strips = -(-weights.outputs * depth // shapes.strip)
    return min(weights.outputs, round_up(-(-weights.outputs // strips), shapes.rows))


def _each_strip(body: Callable[[Array, Array], Array], outputs: int, size: int, out: Array) -> Array:
    """Calls `body` with each strip's first output. The last strip reaches back into the one before."""
    return repeat(-(-outputs // size), lambda index, out: body(jnp.minimum(index * size, outputs - size), out), out)


def _as_tiles(x: Array, height: int, operand: jnp.dtype) -> Array:
    """In float32 they are transposed, to be the right operand: a CPU's library reads the left one where it lies."""
    tiles = pad_axis(x.astype(operand), 0, height).reshape(-1, height, x.shape[1])
    return tiles.swapaxes(1, 2) if operand == jnp.float32 else tiles


def _strip(weights: Weights, place: tuple[Array, ...], size: int, depth: int, operand: jnp.dtype) -> Array:
    """`size` rows of the matrix, widened. `place` is the first of them, after the matrix's number in a stack."""
    # Tied to the loop's index, or XLA would widen the whole matrix once, outside the loop.
    arrays, place = lax.optimization_barrier((weights.arrays, place))

    def rows_of(array: Array) -> Array:
        """bfloat16 is sliced and widened as bits. On a CPU, XLA would convert the whole array first, and slowly."""
        bits = array.view(jnp.uint16) if array.dtype == jnp.bfloat16 else array
        shape = *[1] * (len(place) - 1), size, array.shape[-1]
        own = lax.dynamic_slice(bits, (*place, jnp.int32(0)), shape).reshape(size, -1)
        if array.dtype == jnp.bfloat16 != operand:
            return (own.astype(jnp.uint32) << 16).view(jnp.float32)
        return own.view(array.dtype)

    if arrays[0].dtype == operand and arrays[0].shape == (size, depth):
        return arrays[0]
    return quantised.WIDEN[weights.form](*map(rows_of, arrays))[:, :depth].astype(operand)


def _product(shapes: Shapes, live: Count, strip: Array, tiles: Array, tile: Array) -> Float[Array, "height outputs"]:
    own = lax.dynamic_index_in_dim(tiles, tile, keepdims=False)
    if own.dtype == jnp.float32:
        return apart(shapes, live, dot, strip, own).T
    return apart(shapes, live, functools.partial(dot, transposed=True), own, strip)
