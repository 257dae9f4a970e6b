"""Symmetric int8 with a bfloat16 scale: how both weights and the cache are rounded."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int8

_LEAST = 2.0**-126  # the least normal float32


def round_rows(x: Float[Array, "*rows width"]) -> tuple[Int8[Array, "*rows width"], Float[Array, " *rows"]]:
    """The values and their scales. A row that is not finite gets a scale of NaN."""
    # Spelled out, since XLA's own maximum may pass over a NaN.
    peaks = lax.reduce(jnp.abs(x), np.float32(0), lambda a, b: jnp.where((a > b) | (a != a), a, b), [x.ndim - 1])
    # Anything smaller counts as zero, also on a chip that would keep it.
    x, exact = jnp.where(jnp.abs(x) < _LEAST, 0, x), peaks * (1 / 127)
    exact = jnp.where(peaks < 127 * _LEAST, 0, jnp.where(exact < _LEAST, _LEAST, exact))
    # Rounding the scale up, on its bits, means nothing is clipped and no compiler can skip the rounding.
    rounded = (exact.view(jnp.uint32) + jnp.uint32(0xFFFF)) & jnp.uint32(0xFFFF0000)
    scales = jnp.where(jnp.isfinite(exact), rounded.view(jnp.float32), jnp.nan)
    steps = jnp.where(scales > 0, scales, 1)
    return nearest(x, steps[..., None]).astype(jnp.int8), scales.astype(jnp.bfloat16)


def nearest(x: Array, step: Array) -> Array:
    """The integer nearest to `x / step`, ties to even, held to about 200. `step` is above zero, with 15 bits at most.

    Chips and compilers divide in ways of their own. So the quotient is only a guess, which exact products then check.
    """
    guess = jnp.round(jnp.clip(x / step, -200, 200))
    is_odd, above, below = guess.astype(jnp.int32) & 1 == 1, (guess + 0.5) * step, (guess - 0.5) * step
    is_low, is_high = jnp.where(is_odd, x >= above, x > above), jnp.where(is_odd, x <= below, x < below)
    return jnp.where(is_low, guess + 1, jnp.where(is_high, guess - 1, guess))
