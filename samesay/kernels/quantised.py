"""What quantised weights stand for. Each function takes rows of a matrix, as they are stored."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from samesay.kernels import nibbles

GROUP = 64  # int8 or NF4 weights that share a scale; their depth is padded to a multiple of this
BLOCK = 32  # an int4 group is a multiple of this


def int8(values: Array, scales: Array) -> Array:
    return values.astype(jnp.float32) * _spread(scales, values)


def int4(words: Array, scales: Array, zeros: Array) -> Array:
    codes = nibbles.unpack(words)
    return (codes.astype(jnp.float32) - _spread(zeros, codes)) * _spread(scales, codes)


def nf4(words: Array, scales: Array) -> Array:
    codes = nibbles.unpack(words)
    return jnp.asarray(nibbles.NF4_LEVELS)[codes] * _spread(scales, codes)


def _spread(per_group: Array, like: Array) -> Array:
    return jnp.repeat(per_group.astype(jnp.float32), like.shape[1] // per_group.shape[1], axis=1)


WIDEN: dict[str, Callable[..., Array]] = {
    "dense": lambda values: values.astype(jnp.float32),
    "int8": int8,
    "int4": int4,
    "nf4": nf4,
}
