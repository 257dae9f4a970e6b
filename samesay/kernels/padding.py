"""Rounding sizes up to whole tiles."""

import jax.numpy as jnp
from jaxtyping import Array


def pad_axis(x: Array, axis: int, multiple: int, fill: float = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths, constant_values=fill)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def power_of_two(size: int) -> int:
    """The least power of two that is not below `size`."""
    return 1 << (size - 1).bit_length()
