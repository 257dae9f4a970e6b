"""What quantised weights stand for. Each function takes rows of a matrix, as they are stored."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from samesay.kernels import nibbles

GROUP = 64  # int8 or NF4 weights that share a scale; their depth is padded to a multiple of this
BLOCK = 32  # the same for q8_0, q4_1 and MXFP4; an int4 group is a multiple of this


class Format(NamedTuple):
    """How a matrix is stored: its codes, in int8 or as `nibbles` packs them, and then the arrays of its `grid`."""

    bits: int  # of a code
    group: int  # weights that share an entry of the grid; for int4, the least
    grid: Mapping[str, str]  # each array's name and type
    nf4: bool = False  # a code stands for one of NF4's levels
    imported: bool = False  # it holds another project's codes, and samesay never rounds to it


FORMATS = {
    "int8": Format(8, GROUP, {"scales": "bfloat16"}),
    "int4": Format(4, BLOCK, {"scales": "float16", "zeros": "uint8"}),
    "nf4": Format(4, GROUP, {"scales": "bfloat16"}, nf4=True),
    "q8_0": Format(8, BLOCK, {"scales": "float16"}, imported=True),
    "q4_1": Format(4, BLOCK, {"scales": "float16", "minimums": "float16"}, imported=True),
    "nf4_f32": Format(4, GROUP, {"scales": "float32"}, nf4=True, imported=True),
    "mxfp4": Format(4, BLOCK, {"scales": "uint8"}, imported=True),
}
IMPORTED = frozenset(form for form, stored in FORMATS.items() if stored.imported)


def int8(values: Array, scales: Array) -> Array:
    return values.astype(jnp.float32) * _spread(scales, values)


def int4(words: Array, scales: Array, zeros: Array) -> Array:
    codes = nibbles.unpack(words)
    return (codes.astype(jnp.float32) - _spread(zeros, codes)) * _spread(scales, codes)


def q4_1(words: Array, scales: Array, minimums: Array) -> Array:
    """The product is exact, so no bit depends on whether the compiler fuses it with the sum."""
    codes = nibbles.unpack(words)
    return codes.astype(jnp.float32) * _spread(scales, codes) + _spread(minimums, codes)


def nf4(words: Array, scales: Array) -> Array:
    codes = nibbles.unpack(words)
    return jnp.asarray(nibbles.NF4_LEVELS)[codes] * _spread(scales, codes)


def mxfp4(words: Array, scales: Array) -> Array:
    """A scale is the exponent of a float32: `2 ** (scale - 127)`. The least is subnormal, and counts as zero."""
    codes, powers = nibbles.unpack(words), (scales.astype(jnp.uint32) << 23).view(jnp.float32)
    return jnp.asarray(nibbles.FP4_LEVELS)[codes] * _spread(powers, codes)


def _spread(per_group: Array, like: Array) -> Array:
    return jnp.repeat(per_group.astype(jnp.float32), like.shape[1] // per_group.shape[1], axis=1)


WIDEN: dict[str, Callable[..., Array]] = {
    "dense": lambda values: values.astype(jnp.float32),
    "int8": int8,
    "int4": int4,
    "nf4": nf4,
    "q8_0": int8,
    "q4_1": q4_1,
    "nf4_f32": nf4,
    "mxfp4": mxfp4,
}
