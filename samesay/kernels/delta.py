"""The steps of `recurrence.DeltaRule`, as the xla kernel and the Pallas kernels share them.

A head's matrix has a row for each part of a key. So a key or a query is a column here, and a value is a row.
"""

import functools
import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from samesay.kernels.pallas.pointwise import sigmoid

Matrix = Float[Array, "*heads key_dim value_dim"]
Column = Float[Array, "*heads key_dim 1"]
Row = Float[Array, "*heads 1 value_dim"]


def convolved(recent: Sequence[Array], taps: Sequence[Array]) -> Array:
    """The SiLU of the convolution over a token's inputs and those before it, which come first."""
    total = functools.reduce(operator.add, (x * tap for x, tap in zip(recent, taps, strict=True)))
    return total * sigmoid(total)


def unit(x: Array, axis: int) -> Array:
    return x * lax.rsqrt((x * x).sum(axis=axis, keepdims=True) + 1e-6)


def gates(write: Array, decay: Array, decay_log: Array, decay_bias: Array) -> tuple[Array, Array]:
    """A head's rate of writing, and the share of its matrix that is kept, from a token's two logits."""
    biased = decay + decay_bias
    softplus = jnp.maximum(biased, 0) + jnp.log1p(jnp.exp(-jnp.abs(biased)))
    return sigmoid(write), jnp.exp(-jnp.exp(decay_log) * softplus)


def read(matrix: Matrix, at: Column) -> Row:
    return (matrix * at).sum(axis=-2, keepdims=True)


def written(matrix: Matrix, key: Column, value: Row, recalled: Row, rate: Array, kept: Array) -> Matrix:
    """The matrix after one more token. `recalled` is what it reads at the key now."""
    return matrix * kept + key * ((value - recalled * kept) * rate)
