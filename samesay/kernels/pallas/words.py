"""Quantised weights as 32-bit words, and how a kernel widens them to bfloat16.

The depth is cut into steps of STEP weights, and a step into planes: runs of neighbouring depths within one group. Word
`j` holds depths `2j` and `2j + 1` of every plane, one in each of its halves. That is how both chips hold bfloat16 in
registers, so a shift and a mask give two weights at once, and no value moves between lanes. q8_0 has more groups than
a word has room for planes, so its step is two such sets of words, end to end.

A step's scales are in words too, two bfloat16 in each, and so are q4_1's minimums after them. Where scales are of
another type, a last word has the bits that they lost, so that nothing is lost to `unpack`. For float32 that is half a
word for each group. For float16 it is three bits in the high half of a byte, whose low half has int4's zero point, or
the three bits of q4_1's minimum. MXFP4's scales are bytes, and a step's four fill one word.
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
from samesay.kernels.quantised import FORMATS

STEP = 128


class Shape(NamedTuple):
    """The sizes of one step of one column."""

    bits: int
    group: int
    scale_words: int

    @property
    def planes(self) -> int:
        """The number of planes in each set of words."""
        return 16 // self.bits

    @property
    def sets(self) -> int:
        return max(1, STEP // self.group // self.planes)

    @property
    def words(self) -> int:
        return STEP * self.bits // 32


_SCALE_WORDS = {"int8": 1, "int4": 3, "nf4": 1, "q8_0": 3, "q4_1": 5, "nf4_f32": 2, "mxfp4": 1}
SHAPES = {form: Shape(stored.bits, stored.group, _SCALE_WORDS[form]) for form, stored in FORMATS.items()}
BOTH = 0x10001  # times a half, gives it in both halves
PLUS_128 = 0x4300  # the bfloat16 128, whose low seven bits count in ones
_ROUNDING = 0x8000
_NF4_BITS = nibbles.NF4_LEVELS.astype(jnp.bfloat16).view(np.uint16).astype(np.uint32)
_NF4_PAIRS = (_NF4_BITS[:8] | _NF4_BITS[8:] << 16).view(np.int32)

Words = Int32[Array, "columns steps words"]


def pack(form: str, rows: Sequence[Array], columns: int, depth: int) -> tuple[Words, Words]:
    """The codes and the scales, padded with zero weights to multiples of `columns` and `depth`."""
    shape = SHAPES[form]
    codes = rows[0].view(jnp.uint8) if shape.bits == 8 else nibbles.unpack(rows[0]).astype(jnp.uint8)

    def steps(x: Array, each: int) -> Array:
        padded = pad_axis(pad_axis(x, 0, columns), 1, depth // STEP * each)
        return padded.reshape(len(padded), -1, each)

    def by_group(x: Array) -> Array:
        """An imported matrix may have larger groups. Its scales are repeated, so that there is one kernel for all."""
        return steps(jnp.repeat(x, codes.shape[1] // x.shape[1] // shape.group, axis=1), STEP // shape.group)

    planes = steps(codes, STEP)
    planes = planes.reshape(*planes.shape[:2], shape.sets, shape.planes, -1, 2)
    words = join(join(jnp.moveaxis(planes, 3, -1), shape.bits), 16).reshape(*planes.shape[:2], shape.words)
    if form == "mxfp4":
        return words, join(by_group(rows[1]), 8)[..., None]
    halves, lost = _shortened(by_group(rows[1]))
    if FORMATS[form].grid["scales"] == "bfloat16":
        return words, halves
    if form == "nf4_f32":
        return words, jnp.concatenate([halves, join(lost, 16)[..., None]], axis=2)
    extras = lost >> 13 << 4
    if form == "int4":
        extras |= by_group(rows[2]).astype(jnp.int32)
    elif form == "q4_1":
        minimums, lost = _shortened(by_group(rows[2]))
        halves, extras = jnp.concatenate([halves, minimums], axis=2), extras | lost >> 13
    return words, jnp.concatenate([halves, join(extras, 8)[..., None]], axis=2)


def _shortened(values: Float[Array, "columns steps groups"]) -> tuple[Words, Int32[Array, "columns steps groups"]]:
    """The values rounded to bfloat16, two to a word; and the sixteen bits of each that `_restored` needs."""
    wide = values.astype(jnp.float32)
    bits = jnp.where(jnp.isnan(wide), jnp.nan, wide).view(jnp.int32) + _ROUNDING
    return join((bits >> 16 & 0xFFFF).reshape(*bits.shape[:2], -1, 2), 16), bits & 0xFFFF


def _restored(half: Array, lost: Array) -> Array:
    return as_float((half << 16 | lost) - _ROUNDING)


def unpack(weights: Weights, words: Words, scales: Words) -> list[Array]:
    """Undoes `pack`, but for the padding."""
    shape, columns = SHAPES[weights.form], len(words)
    planes = split(words, shape.bits).reshape(*words.shape[:2], shape.sets, -1, 2, shape.planes)
    codes = jnp.moveaxis(planes, -1, 3).reshape(columns, -1)
    values = codes.astype(jnp.uint8).view(jnp.int8) if shape.bits == 8 else nibbles.pack(codes)

    def parts(words: Array, bits: int) -> Array:
        return split(words, bits).reshape(columns, -1)

    if FORMATS[weights.form].grid["scales"] == "bfloat16":
        return [values, parts(scales, 16).astype(jnp.uint16).view(jnp.bfloat16)]
    if weights.form == "mxfp4":
        return [values, parts(scales, 8).astype(jnp.uint8)]
    if weights.form == "nf4_f32":
        return [values, _restored(parts(scales[..., 0], 16), parts(scales[..., 1], 16))]
    extras = parts(scales[..., -1], 8)
    grid = [_restored(parts(scales[..., :2], 16), extras >> 4 << 13).astype(jnp.float16)]
    if weights.form == "int4":
        grid.append((extras & 15).astype(jnp.uint8))
    elif weights.form == "q4_1":
        grid.append(_restored(parts(scales[..., 2:4], 16), (extras & 7) << 13).astype(jnp.float16))
    return [values, *(x[:, :: weights.group // shape.group] for x in grid)]


def join(parts: Array, bits: int) -> Int32[Array, "..."]:
    """Unsigned parts along the last axis, as one word with the first part lowest."""
    words = parts[..., 0].astype(jnp.int32)
    for index in range(1, parts.shape[-1]):
        words |= parts[..., index].astype(jnp.int32) << bits * index
    return words


def split(words: Int32[Array, "..."], bits: int) -> Array:
    return jnp.stack([words >> shift & (1 << bits) - 1 for shift in range(0, 32, bits)], axis=-1)


def of_scales(scales: Float[Array, "*slots 2 kv_heads"]) -> Int32[Array, "*slots kv_heads"]:
    """The bfloat16 scales of each head's key and value, in one word."""
    return join(scales.view(jnp.uint16).swapaxes(-2, -1), 16)


def scales_in(words: Int32[Array, "*slots kv_heads"]) -> Float[Array, "*slots 2 kv_heads"]:
    return split(words, 16).astype(jnp.uint16).view(jnp.bfloat16).swapaxes(-2, -1)


def as_float(bits: Int32[Array, "..."]) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def half(words: Int32[Array, "..."], high: int) -> Float[Array, "..."]:
    """The bfloat16 in one half of each word, in float32."""
    return as_float(words & -(1 << 16) if high else words << 16)


def widen(
    form: str,
    read: Callable[[int, int], Array],
    scales: Sequence[Array],
    pairs: Callable[[Array], Array],
    single: Callable[[Array], Array],
) -> list[Array]:
    """Inside a kernel: each plane of a tile of one step's words. No integer is converted, which is slow on a GPU.

    `read` loads some of those words, given the first and their count. `pairs` reads both halves of each word as
    bfloat16, doubling the depth. `single` reads the low half of each of a line of words, as bfloat16 that broadcasts
    against a plane.
    """
    shape, planes = SHAPES[form], []
    count, each = shape.sets * shape.planes, shape.words // shape.sets
    sets = [read(first, each) for first in range(0, shape.words, each)]
    for plane in range(count):
        group = plane * STEP // count // shape.group
        codes = sets[plane // shape.planes] >> plane % shape.planes * shape.bits
        if form == "q4_1":
            planes.append(_from_minimum(pairs(codes & 15 * BOTH | PLUS_128 * BOTH), scales, group))
            continue
        if form == "mxfp4":
            planes.append(pairs(_fp4_levels(codes)) * single((scales[0] >> 8 * group & 255) << 7))
            continue
        if form == "int4":
            zero = single(scales[2] >> 8 * group & 15 | PLUS_128)
            levels = pairs(codes & 15 * BOTH | PLUS_128 * BOTH) - zero
        elif shape.bits == 8:  # the sign bit turns 128 into 256
            levels = pairs(codes & 127 * BOTH | PLUS_128 * BOTH) - pairs(codes & 128 * BOTH | PLUS_128 * BOTH)
        else:
            levels = pairs(_nf4_level(codes) & 0xFFFF | _nf4_level(codes >> 16) << 16)
        planes.append(levels * single(scales[group // 2] >> 16 * (group % 2)))
    return planes


def _from_minimum(plus_128: Array, scales: Sequence[Array], group: int) -> Array:
    """q4_1's weights, worked out in float32: the two terms nearly cancel, and there their product is exact."""
    word, shift, extras = group // 2, 16 * (group % 2), scales[4] >> 8 * group
    scale = _restored(scales[word] >> shift, (extras >> 4 & 7) << 13)
    minimum = _restored(scales[2 + word] >> shift, (extras & 7) << 13)
    return ((plus_128 - 128).astype(jnp.float32) * scale + minimum).astype(jnp.bfloat16)


def _fp4_levels(codes: Array) -> Array:
    """The level of the lowest code in each half. From 1 up, a code's bits are a bfloat16's, but for the bias."""
    sizes = codes & 7 * BOTH
    from_half, from_one = ((sizes + (8 - least) * BOTH) >> 3 & BOTH for least in (1, 2))
    return (sizes + 251 * from_half + from_one) << 6 | (codes & 8 * BOTH) << 12


def _nf4_level(codes: Array) -> Array:
    """The level of the lowest code, in the low half: a tree of selections among the levels, two to a word."""
    bit = [codes & 1 << index != 0 for index in range(4)]
    choices = list(_NF4_PAIRS)
    for index in range(3):
        choices = [jnp.where(bit[index], odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return jnp.where(bit[3], choices[0] >> 16, choices[0])
