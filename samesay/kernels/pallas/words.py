"""Quantised weights as 32-bit words, and how a kernel widens them to bfloat16.

The depth is cut into steps of STEP weights, and a step into planes: runs of neighbouring depths within one group. Word
`j` holds depths `2j` and `2j + 1` of every plane, one in each of its halves. That is how both chips hold bfloat16 in
registers, so a shift and a mask give two weights at once, and no value moves between lanes.

A step's scales are in words too, two bfloat16 in each. For int4 one more word has a byte for each group: the zero
point, and above it the three bits that its float16 scale lost, so that nothing is lost to `unpack`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from samesay.kernels import nibbles
from samesay.kernels.interface import Weights
from samesay.kernels.padding import pad_axis
from samesay.kernels.quantised import BLOCK, GROUP

STEP = 128


class Shape(NamedTuple):
    """Of one step of one column."""

    bits: int
    group: int
    scale_words: int

    @property
    def planes(self) -> int:
        return 16 // self.bits

    @property
    def words(self) -> int:
        return STEP * self.bits // 32


SHAPES = {"int8": Shape(8, GROUP, 1), "int4": Shape(4, BLOCK, 3), "nf4": Shape(4, GROUP, 1)}
_BOTH = 0x10001  # times a half, gives it in both halves
_PLUS_128 = 0x4300  # the bfloat16 128, whose low seven bits count in ones
_ROUNDING = 0x8000
_NF4_BITS = nibbles.NF4_LEVELS.astype(jnp.bfloat16).view(np.uint16).astype(np.uint32)
_NF4_PAIRS = (_NF4_BITS[:8] | _NF4_BITS[8:] << 16).view(np.int32)

Words = Int32[Array, "columns steps words"]


def pack(form: str, rows: Sequence[Array], columns: int, depth: int) -> tuple[Words, Words]:
    """The codes and the scales, padded with zero weights to multiples of `columns` and `depth`."""
    shape = SHAPES[form]
    codes = rows[0].view(jnp.uint8) if form == "int8" else nibbles.unpack(rows[0]).astype(jnp.uint8)

    def steps(x: Array, each: int) -> Array:
        padded = pad_axis(pad_axis(x, 0, columns), 1, depth // STEP * each)
        return padded.reshape(len(padded), -1, each)

    def by_group(x: Array) -> Array:
        """An imported matrix may have larger groups. Its scales are repeated, so that there is one kernel for all."""
        return steps(jnp.repeat(x, codes.shape[1] // x.shape[1] // shape.group, axis=1), STEP // shape.group)

    planes = steps(codes, STEP)
    planes = planes.reshape(*planes.shape[:2], shape.planes, shape.words, 2)
    words = join(join(jnp.moveaxis(planes, 2, -1), shape.bits), 16)
    scales = by_group(rows[1]).astype(jnp.float32)
    bits = jnp.where(jnp.isnan(scales), jnp.nan, scales).view(jnp.int32) + _ROUNDING
    halves = join((bits >> 16 & 0xFFFF).reshape(*bits.shape[:2], -1, 2), 16)
    if form != "int4":
        return words, halves
    extras = join(by_group(rows[2]).astype(jnp.int32) | (bits >> 13 & 7) << 4, 8)
    return words, jnp.concatenate([halves, extras[..., None]], axis=2)


def unpack(weights: Weights, words: Words, scales: Words) -> list[Array]:
    """Undoes `pack`, but for the padding."""
    shape, columns = SHAPES[weights.form], len(words)
    planes = split(words, shape.bits).reshape(*words.shape, 2, shape.planes)
    codes = jnp.moveaxis(planes, -1, 2).reshape(columns, -1)
    values = codes.astype(jnp.uint8).view(jnp.int8) if weights.form == "int8" else nibbles.pack(codes)
    halves = split(scales[..., :2], 16).reshape(columns, -1)
    if weights.form != "int4":
        return [values, halves.astype(jnp.uint16).view(jnp.bfloat16)]
    extras = split(scales[..., 2], 8).reshape(columns, -1)
    exact = ((halves << 16 | extras >> 4 << 13) - _ROUNDING).view(jnp.float32).astype(jnp.float16)
    return [values, *(x[:, :: weights.group // BLOCK] for x in (exact, (extras & 15).astype(jnp.uint8)))]


def join(parts: Array, bits: int) -> Int32[Array, "..."]:
    """Unsigned parts along the last axis, as one word with the first part lowest."""
    words = parts[..., 0].astype(jnp.int32)
    for index in range(1, parts.shape[-1]):
        words |= parts[..., index].astype(jnp.int32) << bits * index
    return words


def split(words: Int32[Array, "..."], bits: int) -> Array:
    return jnp.stack([words >> shift & (1 << bits) - 1 for shift in range(0, 32, bits)], axis=-1)


def as_float(bits: Int32[Array, "..."]) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def half(words: Int32[Array, "..."], high: int) -> Float[Array, "..."]:
    """The bfloat16 in one half of each word, in float32."""
    return as_float(words & -(1 << 16) if high else words << 16)


def widen(
    form: str,
    words: Array,
    scales: Sequence[Array],
    pairs: Callable[[Array], Array],
    single: Callable[[Array], Array],
) -> list[Array]:
    """Inside a kernel: each plane of a tile of one step's words. No integer is converted, which is slow on a GPU.

    `pairs` reads both halves of each word as bfloat16, doubling the depth. `single` reads the low half of each of a
    line of words, as bfloat16 that broadcasts against a plane.
    """
    shape, planes = SHAPES[form], []
    for plane in range(shape.planes):
        group, codes = plane * STEP // shape.planes // shape.group, words >> plane * shape.bits
        if form == "int4":
            zero = single(scales[2] >> 8 * group & 15 | _PLUS_128)
            levels = pairs(codes & 15 * _BOTH | _PLUS_128 * _BOTH) - zero
        elif form == "int8":  # the sign bit turns 128 into 256
            levels = pairs(codes & 127 * _BOTH | _PLUS_128 * _BOTH) - pairs(codes & 128 * _BOTH | _PLUS_128 * _BOTH)
        else:
            levels = pairs(_nf4_level(codes) & 0xFFFF | _nf4_level(codes >> 16) << 16)
        planes.append(levels * single(scales[group // 2] >> 16 * (group % 2)))
    return planes


def _nf4_level(codes: Array) -> Array:
    """The level of the lowest code, in the low half: a tree of selections among the levels, two to a word."""
    bit = [codes & 1 << index != 0 for index in range(4)]
    choices = list(_NF4_PAIRS)
    for index in range(3):
        choices = [jnp.where(bit[index], odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return jnp.where(bit[3], choices[0] >> 16, choices[0])
