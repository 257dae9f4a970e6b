"""Products on the matrix units."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from samesay.kernels.interface import Weights
from samesay.kernels.padding import pad_axis


def dot(a: Array, b: Array, *, transposed: bool = False) -> Array:
    """`a @ b` or `a @ b.T`, summed in float32. The precision is named, so that no flag of JAX's changes the bits."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = ((1,), (1 if transposed else 0,)), ((), ())
    return lax.dot_general(a, b, axes, precision, preferred_element_type=jnp.float32)


def operand_type(weights: Weights) -> jnp.dtype:
    return weights.arrays[0].dtype if weights.form == "dense" else jnp.dtype(jnp.bfloat16)


def xla_matmul(x: Float[Array, "rows depth"], weights: Weights, residual: Array | None) -> Array:
    """XLA's own product with a dense matrix in padded rows. It is not row-invariant."""
    [matrix] = weights.arrays
    product = dot(pad_axis(x.astype(matrix.dtype), 1, matrix.shape[1]), matrix, transposed=True)[:, : weights.outputs]
    return product if residual is None else product + residual
