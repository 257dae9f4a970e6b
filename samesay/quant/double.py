"""NF4 whose scales are quantised too, as in QLoRA (Dettmers et al., arXiv 2305.14314): 4.13 bits a weight, not 4.25."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from samesay.kernels import int8
from samesay.kernels.interface import Weights
from samesay.kernels.padding import pad_axis
from samesay.quant.matrix import Matrix

_BLOCK = 256  # scales that share a scale


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class DoubleQuantised(Matrix):
    """An NF4 matrix as its codes, the scales' roots in int8, and a scale for those. Each product widens the scales."""

    scales: tuple[tuple[int, ...], str] = dataclasses.field(metadata={"static": True})  # shape and type, as laid out

    @classmethod
    def of(cls, matrix: Matrix) -> Self:
        """Quantises the scales of NF4 that is laid out. Every layout holds them as bfloat16, some two to a word."""
        codes, laid_out = matrix.arrays
        scales = pad_axis(laid_out.view(jnp.bfloat16).reshape(-1), 0, _BLOCK).astype(jnp.float32).reshape(-1, _BLOCK)
        roots = int8.round_rows(jnp.sign(scales) * jnp.sqrt(jnp.abs(scales)))  # so that small ones keep more bits
        fields: dict[str, Any] = vars(matrix) | {"arrays": (codes, *roots)}
        return cls(**fields, scales=(laid_out.shape, laid_out.dtype.name))

    @property
    def _weights(self) -> Weights:
        (codes, values, steps), (shape, dtype) = self.arrays, self.scales
        roots = values.astype(jnp.float32) * steps.astype(jnp.float32)[:, None]
        halves = (roots * jnp.abs(roots)).astype(jnp.bfloat16).reshape(-1)
        scales = halves[: math.prod(shape) * jnp.dtype(dtype).itemsize // 2].view(dtype).reshape(shape)
        return super()._weights._replace(arrays=(codes, scales))
