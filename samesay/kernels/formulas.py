"""What the small operations compute, along the last axis. Kernels and gradients both start from these."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array

Activation = Literal["swiglu", "geglu", "gelu"]  # GELU is in its tanh form. All but the last have a gate.


def gate_of(kind: Activation, x: Array) -> Array:
    """Each activation is `x * sigmoid(gate_of(kind, x))`."""
    return x if kind == "swiglu" else x * (1.5957691216057308 + 0.07135481627260025 * (x * x))


def width_after(kind: Activation, width: int) -> int:
    return width if kind == "gelu" else width // 2


def activate(kind: Activation, x: Array, sigmoid: Callable[[Array], Array]) -> Array:
    own = x[..., : width_after(kind, x.shape[-1])]
    activated = own * sigmoid(gate_of(kind, own))
    return activated if kind == "gelu" else activated * x[..., own.shape[-1] :]


def soft_cap(x: Array, cap: float) -> Array:
    return cap * jnp.tanh(x / cap)


def rotate(rotated: int, heads: Array, cos: Array, sin: Array) -> Array:
    low, high = jnp.split(heads[:rotated], 2, axis=-1)
    turned = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
    return jnp.concatenate([turned, heads[rotated:]])
