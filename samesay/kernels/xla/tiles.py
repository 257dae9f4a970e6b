"""Computes a tile apart from all that is around it, so that XLA compiles it in one way only."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from samesay.kernels.interface import Count
from samesay.kernels.padding import pad_axis
from samesay.kernels.tiling import Result
from samesay.kernels.xla.shapes import Shapes


def apart(shapes: Shapes, count: Count, function: Callable[..., Result], *operands: Any) -> Result:
    """Nothing is fused into `function`, or out of it. Its result is unspecified if `count` is not above zero.

    Where barriers do not hold, it is a branch of a condition that the compiler cannot settle.
    """
    if shapes.heeds_barriers:
        return lax.optimization_barrier(function(*lax.optimization_barrier(operands)))
    function = jax.jit(function)

    def nothing(*operands: Any) -> Result:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, *operands))

    return lax.cond(lax.optimization_barrier(count) > 0, function, nothing, *operands)


def by_tiles(shapes: Shapes, height: int, function: Callable[..., Result], live: Count, *arguments: Any) -> Result:
    """Applies `function` to the first `live` rows of `arguments` (pytrees of arrays), `height` rows at a time."""
    rows = len(jax.tree.leaves(arguments)[0])
    padded = jax.tree.map(lambda x: pad_axis(x, 0, height), arguments)

    @jax.jit
    def tile(start: Array) -> Result:
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, height), padded)
        return apart(shapes, live, function, *own)

    def fill(index: Array, results: Result) -> Result:
        start = index * height
        return jax.tree.map(lambda x, part: lax.dynamic_update_slice_in_dim(x, part, start, 0), results, tile(start))

    most = -(-rows // height)
    empty = jax.tree.map(lambda x: jnp.zeros((most * height, *x.shape[1:]), x.dtype), tile.eval_shape(jnp.int32(0)))
    return jax.tree.map(lambda x: x[:rows], repeat(tile_count(shapes, live, rows, height), fill, empty))


def tile_count(shapes: Shapes, live: Count, rows: int, height: int) -> Count | int:
    if rows <= height or not shapes.skips_padding:
        return -(-rows // height)
    return (jnp.minimum(live, rows).astype(jnp.int32) + height - 1) // height


def repeat(count: Count | int, body: Callable[[Array, Result], Result], start: Result) -> Result:
    """A loop whose index has 32 bits, whatever JAX's flags say."""
    if isinstance(count, int) and count == 1:
        return body(jnp.int32(0), start)
    return lax.fori_loop(np.int32(0), np.int32(count) if isinstance(count, int) else count, body, start)
