"""The small operations between matmuls."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from samesay.kernels import formulas
from samesay.kernels.interface import Count
from samesay.kernels.tiling import by_row, tree_sum


def rms_norm(x: Array, weight: Array, epsilon: float, live: Count, centred: bool = False) -> Array:
    def normalise(x: Array) -> Array:
        x = x - tree_sum(x) / len(x) if centred else x
        return x / jnp.sqrt(tree_sum(x * x) / len(x) + epsilon) * weight

    return by_row(normalise, live, x)


def rotate(x: Array, cos: Array, sin: Array, rotated: int, live: Count) -> Array:
    return by_row(functools.partial(formulas.rotate, rotated), live, x, cos[:, None], sin[:, None])


def activate(x: Array, kind: formulas.Activation, live: Count) -> Array:
    return by_row(lambda x: formulas.activate(kind, x, jax.nn.sigmoid), live, x)


def soft_cap(x: Array, cap: float, live: Count) -> Array:
    return by_row(lambda x: formulas.soft_cap(x, cap), live, x)
