"""The arithmetic outside the big kernels, in plain JAX. A backend whose bits are defined has its own."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from samesay.kernels.products import dot

Rows = Float[Array, "rows width"]


@dataclasses.dataclass(frozen=True)
class PlainMaths:
    """Implements `interface.Maths`."""

    def multiply(self, x: Rows, factors: Float[Array, " rows"]) -> Rows:
        """Its test for NaN keeps a compiler from fusing it into a sum.

        XLA fuses across a barrier on a CPU, and LLVM sees through a mask of rows that an outer one repeats.
        """
        product = x * factors[:, None]
        return jnp.where(jnp.isnan(product), jnp.nan, product)

    def divide(self, x: Rows, divisors: Float[Array, " rows"]) -> Rows:
        return x / divisors[:, None]

    def apply(self, function: Literal["exp", "cos", "sin"], x: Rows) -> Rows:
        return {"exp": jnp.exp, "cos": jnp.cos, "sin": jnp.sin}[function](x)

    def dot(self, a: Rows, b: Rows) -> Rows:
        return dot(a, b, transposed=True)
