"""Matrix products over packed weights."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from samesay.kernels import quantised
from samesay.kernels.interface import Count, Weights
from samesay.kernels.panels import PANEL, STRIP, unpack
from samesay.kernels.reference.tiling import by_tiles

_TILE_ROWS = 8


def matmul(x: Array, weights: Weights, live: Count, residual: Array | None = None) -> Array:
    """Widens one strip of columns at a time, so that the whole matrix is never built."""
    x, columns = x.astype(jnp.float32), weights.outputs

    def one_strip(strip: Array) -> Array:
        rows = [unpack(_strip_of(array, strip)) for array in weights.arrays]
        widened = quantised.WIDEN[weights.form](*rows)[:, : x.shape[1]].T
        return by_tiles(lambda x: jnp.matmul(x, widened, precision=lax.Precision.HIGHEST), _TILE_ROWS, live, x)

    strips = lax.map(one_strip, jnp.arange(-(-columns // STRIP), dtype=jnp.int32))
    product = strips.swapaxes(0, 1).reshape(len(x), -1)[:, :columns]
    return product if residual is None else product + residual


def _strip_of(panels: Array, strip: Array) -> Array:
    """Sliced as bits, inside the loop: to slice bfloat16 on a CPU, XLA first converts the whole array to float32."""
    panels, strip = lax.optimization_barrier((panels, strip))
    bits = panels.view(jnp.uint16) if panels.dtype == jnp.bfloat16 else panels
    return lax.dynamic_slice_in_dim(bits, strip * (STRIP // PANEL), STRIP // PANEL).view(panels.dtype)
