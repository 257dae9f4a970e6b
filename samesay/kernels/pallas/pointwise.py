"""Functions of single numbers. By themselves, XLA gives an accelerator the same code for them at every shape."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from samesay.kernels import formulas
from samesay.kernels.interface import Count


def soft_cap(x: Array, cap: float, live: Count) -> Array:
    return lax.optimization_barrier(formulas.soft_cap(lax.optimization_barrier(x), cap))


def sigmoid(x: Array) -> Array:
    """The sigmoid, for use inside a kernel."""
    return 1 / (1 + jnp.exp(-x))


def temper(logits: Array, temperature: Array) -> Array:
    """`Kernels.temper`. The kernels multiply by the inverse, since they go over a row many times."""
    return (logits - logits.max(axis=1, keepdims=True)) * (1 / temperature)[:, None]
