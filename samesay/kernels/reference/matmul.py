"""Matrix products over packed weights."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from samesay.kernels import quantised
from samesay.kernels.interface import Count, Weights
from samesay.kernels.padding import pad_axis
from samesay.kernels.panels import PANEL, STRIP, unpack
from samesay.kernels.segments import Segments
from samesay.kernels.tiling import by_tiles

_TILE_ROWS = 8
_PIECE = 64  # of depth


def matmul(x: Array, weights: Weights, live: Count, residual: Array | None = None) -> Array:
    """Widens one strip of columns at a time, so that the whole matrix is never built."""
    x, columns = x.astype(jnp.float32), weights.outputs
    if weights.arrays[0].dtype == jnp.bfloat16:
        x = lax.reduce_precision(x, 8, 7)

    def one_strip(strip: Array) -> Array:
        rows = [unpack(_sliced(array, strip, STRIP // PANEL, 0)) for array in weights.arrays]
        widened = quantised.WIDEN[weights.form](*rows)[:, : x.shape[1]].T
        return by_tiles(lambda x: jnp.matmul(x, widened, precision=lax.Precision.HIGHEST), _TILE_ROWS, live, x)

    strips = lax.map(one_strip, jnp.arange(-(-columns // STRIP), dtype=jnp.int32))
    product = strips.swapaxes(0, 1).reshape(len(x), -1)[:, :columns]
    return product if residual is None else product + residual


def grouped_matmul(x: Array, stack: Weights, segments: Segments) -> Array:
    tiles, all_rows = segments.tiles(len(x), _TILE_ROWS), jnp.int32(_TILE_ROWS)

    def one_tile(x: Array, chosen: Array) -> Array:
        own = stack._replace(arrays=tuple(_sliced(array, chosen[0], 1, 0)[0] for array in stack.arrays))
        if own.form != "dense":
            return matmul(x, own, all_rows)
        steps = _PIECE * PANEL // own.arrays[0].shape[2]
        x, panels = pad_axis(x, 1, _PIECE), pad_axis(own.arrays[0], 1, steps)

        def add(piece: Array, sums: Array) -> Array:
            part = own._replace(arrays=(_sliced(panels, piece, steps, 1),))
            return matmul(_sliced(x, piece, _PIECE, 1), part, all_rows, sums)

        pieces = lax.optimization_barrier(jnp.int32(x.shape[1] // _PIECE))
        return lax.fori_loop(jnp.int32(0), pieces, add, jnp.zeros((_TILE_ROWS, own.outputs), jnp.float32))

    chosen = jnp.repeat(tiles.chosen, _TILE_ROWS)
    return by_tiles(one_tile, _TILE_ROWS, tiles.used * _TILE_ROWS, x[tiles.sources], chosen)[tiles.places]


def _sliced(array: Array, index: Array, size: int, axis: int) -> Array:
    """Sliced as bits, inside the loop: to slice bfloat16 on a CPU, XLA first converts the whole array to float32."""
    array, index = lax.optimization_barrier((array, index))
    bits = array.view(jnp.uint16) if array.dtype == jnp.bfloat16 else array
    return lax.dynamic_slice_in_dim(bits, index * size, size, axis).view(array.dtype)
