"""How plain JAX is made row-invariant.

XLA picks its loop order, and which multiply-adds to fuse, from the shapes it sees. So it is only shown one shape: each
kernel is the body of a loop over tiles of a fixed height, whose trip count is hidden from the compiler.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from samesay.kernels.padding import pad_axis, power_of_two

Result = TypeVar("Result")
# Options for `jax.jit`. A GPU's autotuner times several kernels for a product, and could pick another in each process.
# Untuned, XLA's own Triton products take one small tile for every shape, whereas cuBLAS chooses by rule.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def by_tiles(function: Callable[..., Result], height: int, live: Int[Array, ""], *arguments: Any) -> Result:
    """Applies `function` to the first `live` rows of `arguments` (pytrees of arrays), `height` rows at a time."""
    rows = len(jax.tree.leaves(arguments)[0])
    # Two tiles at least, or the compiler would see that every slice starts at zero.
    padded = jax.tree.map(lambda x: pad_axis(x, 0, height if rows > height else 2 * height), arguments)
    total = len(jax.tree.leaves(padded)[0])

    @jax.jit
    def tile(start: Array) -> Result:
        return function(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, height), padded))

    def fill(index: Array, results: Result) -> Result:
        start = index * height
        return jax.tree.map(
            lambda out, part: lax.dynamic_update_slice_in_dim(out, part, start, 0), results, tile(start)
        )

    empty = jax.tree.map(lambda x: jnp.zeros((total, *x.shape[1:]), x.dtype), tile.eval_shape(jnp.int32(0)))
    tiles = lax.optimization_barrier((jnp.minimum(live, rows).astype(jnp.int32) + height - 1) // height)
    return jax.tree.map(lambda x: x[:rows], lax.fori_loop(jnp.int32(0), tiles, fill, empty))


def by_row(function: Callable[..., Result], live: Int[Array, ""], *arguments: Any) -> Result:
    """`by_tiles` for a function of a single row."""

    def tile(*rows: Any) -> Result:
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], rows)))

    return by_tiles(tile, 1, live, *arguments)


def tree_sum(x: Array, axis: int = -1) -> Array:
    """A sum in an order that depends on nothing but the length of `axis`."""
    axis %= x.ndim
    x = pad_axis(x, axis, power_of_two(x.shape[axis]))
    while x.shape[axis] > 1:
        low, high = jnp.split(x, 2, axis)
        x = low + high
    return x.squeeze(axis)
