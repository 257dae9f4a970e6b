"""What the small operations compute, along the last axis. Kernels and gradients both start from these."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation: `g * sigmoid(alpha * g) * (u + 1)`, with `g` at most `limit`, and `u` within it."""

    alpha: float
    limit: float


# The first three have a gate, which for "glu" is a bare sigmoid. Plain GELU is the tanh form.
NamedActivation = Literal["swiglu", "geglu", "glu", "gelu", "erf_gelu"]
Activation = NamedActivation | ClampedSwiglu
# The logit of the normal distribution function, over x, in powers of x². Up to x = 6 it gives GELU within 1.1e-7.
_ERF_SERIES = 1.59576797, 0.0726709738, -6.85926061e-5, -1.09646826e-4, 7.80669507e-6, -2.57693074e-7, 3.38086115e-9


def gate_of(kind: NamedActivation, x: Array) -> Array:
    """What an activation takes the sigmoid of."""
    if kind == "erf_gelu":
        square, series = jnp.minimum(x * x, 36), jnp.zeros_like(x)
        for term in reversed(_ERF_SERIES):
            series = series * square + term
        return x * series
    return x if kind in ("swiglu", "glu") else x * (1.5957691216057308 + 0.07135481627260025 * (x * x))


def width_after(kind: Activation, width: int) -> int:
    return width if kind in ("gelu", "erf_gelu") else width // 2


def curve(kind: Activation, x: Array, sigmoid: Callable[[Array], Array]) -> Array:
    if isinstance(kind, ClampedSwiglu):
        x = jnp.minimum(x, kind.limit)
        return x * sigmoid(x * kind.alpha)
    return sigmoid(x) if kind == "glu" else x * sigmoid(gate_of(kind, x))


def gated(kind: Activation, x: Array) -> Array:
    """What the gate's `curve` multiplies, from the second half."""
    return jnp.clip(x, -kind.limit, kind.limit) + 1 if isinstance(kind, ClampedSwiglu) else x


def activate(kind: Activation, x: Array, sigmoid: Callable[[Array], Array]) -> Array:
    own = x[..., : width_after(kind, x.shape[-1])]
    activated = curve(kind, own, sigmoid)
    return activated if own.shape == x.shape else activated * gated(kind, x[..., own.shape[-1] :])


def soft_cap(x: Array, cap: float) -> Array:
    return cap * jnp.tanh(x / cap)


def rotate(rotated: int, heads: Array, cos: Array, sin: Array) -> Array:
    low, high = jnp.split(heads[:rotated], 2, axis=-1)
    turned = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
    return jnp.concatenate([turned, heads[rotated:]])
