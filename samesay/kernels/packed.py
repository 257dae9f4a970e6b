"""The int4 and int3 caches: how keys and values are turned, rounded to codes, and read back.

A key is centred and balanced by channel, and its queries by the inverse, which changes no softmax. Then every head is
multiplied by a Hadamard matrix, which leaves its values nearly normal, and is rounded to levels that suit that.

A layer keeps each token twice: as codes in its history, and unrounded in its recent pages. A query reads position 0 and
its own aligned block from the recent pages, and all else from the history. So what it sees depends on its position
alone, and recent pages can be given back once their block is past.

Only sums, integers and products that no sum follows are used here, so every compiler gives the same bits.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8, Int32

from samesay.kernels import slots

BITS = {"int4": 4, "int3": 3}
BLOCK = 64  # positions
WIDTH = 32  # heads are padded with zeros to a multiple of this
PAGE_SIZES = 16, 32, 64
# The Lloyd-Max levels of a normal distribution, in small integers. A code is an index, with a sign in its top bit.
LEVELS = {4: (1, 3, 5, 7, 10, 13, 16, 21), 3: (2, 6, 11, 17)}
_STRIDES = np.array([69, 76, 84, 92, 102], np.int32)  # the grids that are tried, in 512ths of the mean magnitude
_LEAST_EXPONENT = 32  # a head whose largest value is below 2 ** (this - 127) counts as zero
_ROUNDER = np.float32(3 << 22)  # added to a small number, it rounds that to an integer in the low bits
_EACH_NIBBLE, _EACH_BYTE = 0x11111111, 0x01010101
BIAS = 64  # of the levels that `levels_in` gives

Balance = Float[Array, "3 kv_heads width"]  # the keys' centre, the keys' factors, and their inverses for the queries


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A layer's two kinds of page. Each has a pool and a page table of its own, and both have one page size."""

    history: Any  # as `Kernels.to_history` lays it out
    recent: Any  # as `Kernels.to_pages` does, in the model's dtype, and `turned`
    bits: int = dataclasses.field(metadata={"static": True})


def turned(qkv: Float[Array, "tokens all_heads width"], balance: Balance) -> Float[Array, "tokens all_heads width"]:
    """Queries, keys and values as attention takes them. A `hadamard` of its result gives the values' own channels."""
    (tokens, _, width), (centre, factors, inverses) = qkv.shape, balance[:, None]
    heads = qkv.shape[1] - 2 * centre.shape[1]
    queries, keys, values = jnp.split(qkv.astype(jnp.float32), [heads, heads + centre.shape[1]], axis=1)
    queries = (queries.reshape(tokens, centre.shape[1], -1, width) * inverses[:, :, None]).reshape(queries.shape)
    mixed = hadamard(jnp.concatenate([unfused(queries), unfused((keys - centre) * factors), values], axis=1))
    return mixed * np.where(np.arange(qkv.shape[1]) < heads, 1, 1 / order(width)).astype("f")[None, :, None]


def hadamard(x: Float[Array, "*heads width"], unpadded: int | None = None) -> Float[Array, "*heads width"]:
    """Each head times a matrix of ones and minus ones, in pieces of its `order`. `unpadded` is as for `rounded`."""
    size = order(unpadded or x.shape[-1])
    # Triton can stack only along the last axis. For XLA, that is left to the pieces, so no stage shuffles a vector.
    pieces, axis = (x.reshape(-1, size), 1) if unpadded else (x.reshape(-1, size).T, 0)
    for _ in range(size.bit_length() - 1):
        low, high = jnp.split(pieces, 2, axis)
        pieces = jnp.stack([low + high, low - high], axis + 1).reshape(pieces.shape)
    return (pieces if unpadded else pieces.T).reshape(x.shape)


def order(width: int) -> int:
    """The largest power of two that divides a head's width."""
    return width & -width


def unfused(product: Array) -> Array:
    """A product without its last bit, so that no compiler can fuse it into a sum."""
    return (product.view(jnp.int32) & -2).view(jnp.float32)


def rounded(
    x: Float[Array, "*heads width"], bits: int, unpadded: int | None = None
) -> tuple[Int8[Array, "*heads width"], Float[Array, " *heads"]]:
    """The codes and the bfloat16 scale of each head. One that is not finite gets codes of 0 and a scale of NaN.

    A head is first rounded to integers, of which the largest is from 512 to 1,024. Then a few grids are tried, and the
    first of those whose levels point most nearly its way stays. The scale keeps the head's product with itself. One of
    least squares would shrink every score and value a little, which costs more than the error that it saves.

    A Triton kernel, whose arrays are padded with zeros to a power of two, gives the heads' `unpadded` width.
    """
    levels, flat, width = LEVELS[bits], x.reshape(-1, x.shape[-1]), unpadded or x.shape[-1]
    exponent = (flat.view(jnp.int32) & 0x7FFFFFFF).max(axis=1, keepdims=True) >> 23
    usual = (exponent >= _LEAST_EXPONENT) & (exponent < 255)
    whole = jnp.where(usual, (flat * _two_to(136 - exponent) + _ROUNDER).view(jnp.int32) - _ROUNDER.view(np.int32), 0)
    sizes = jnp.abs(whole)
    mean = (sizes.sum(axis=1, keepdims=True, dtype=jnp.int32) << 4) // width

    def indices(stride: Array) -> Array:
        bounds = (mean * stride * (low + high) >> 14 for low, high in itertools.pairwise(levels))
        return sum(((sizes > bound).astype(jnp.int32) for bound in bounds), jnp.int32(0))

    def fit(stride: Array) -> tuple[Array, ...]:
        own = _level(indices(stride), bits)
        along, energy = (y.sum(axis=1, keepdims=True, dtype=jnp.int32) for y in (own * sizes, own * own))
        return jnp.full_like(along, stride), along, energy - (x.shape[-1] - width) * levels[0] ** 2

    best, *others = map(fit, _STRIDES) if unpadded else zip(*jax.vmap(fit)(jnp.asarray(_STRIDES)), strict=True)
    for other in others:
        (_, along, energy), (_, new_along, new_energy) = ([y.astype(jnp.float32) for y in own] for own in (best, other))
        is_better = new_along * new_along * energy > along * along * new_energy
        best = tuple(jnp.where(is_better, new, old) for new, old in zip(other, best, strict=True))
    stride, along = best[0], jnp.maximum(best[1], 1)
    quotient, rest = jnp.divmod((whole * whole).sum(axis=1, keepdims=True, dtype=jnp.int32), along)
    scales = ((quotient << 7) + (rest << 7) // along).astype(jnp.float32) * _two_to(exponent - 143)
    halves = jnp.where(exponent < 255, scales.view(jnp.int32) + 0x8000 >> 16, 0x7FC0).astype(jnp.uint16)
    codes = indices(stride) + jnp.where(whole < 0, len(levels), 0)
    return codes.astype(jnp.int8).reshape(x.shape), halves.view(jnp.bfloat16).reshape(x.shape[:-1])


def level_of(codes: Array, bits: int) -> Array:
    """The integer that each int32 code stands for. It takes no gather, so a Pallas kernel can call it."""
    size = _level(codes & (1 << bits - 1) - 1, bits)
    return jnp.where(codes >> bits - 1 == 0, size, -size)


def store(x: Float[Array, "*heads width"], bits: int) -> Int8[Array, "*heads width+2"]:
    """Heads as `Kernels.to_history` takes them: a code in each byte, and then the scale, as `slots` has it for int8."""
    return slots.join(*rounded(x, bits))


def read(stored: Int8[Array, "*heads width+2"], bits: int) -> Float[Array, "*heads width"]:
    codes, scales = slots.split(stored)
    assert scales is not None
    return level_of(codes.astype(jnp.int32), bits).astype(jnp.float32) * scales.astype(jnp.float32)[..., None]


def to_words(codes: Int8[Array, "*runs 2 16"], bits: int) -> Int32[Array, "*runs bits"]:
    """Sixteen codes of keys and sixteen of values, as XLA and the accelerators hold them."""
    eights = codes.astype(jnp.int32).reshape(*codes.shape[:-2], 4, 8)
    four = (eights << _shifts(eights.ndim)).sum(axis=-1, dtype=jnp.int32)
    return four if bits == 4 else jnp.stack(fewer_words(jnp.unstack(four, axis=-1), bits), axis=-1)


def shift_of(place: Any) -> Any:
    """Where a word has each of its eight codes. Neighbours are a half apart, as are two bfloat16 in a register."""
    return (place & 1) << 4 | place >> 1 << 2


def fewer_words(four: Sequence[Array], bits: int) -> list[Array]:
    """With three bits, the last of four words of nibbles is dealt out to the spare bits of the others."""
    return list(four) if bits == 4 else [four[bit] | (four[3] >> bit & _EACH_NIBBLE) << 3 for bit in range(3)]


def four_words(words: Sequence[Array]) -> list[Array]:
    """The keys' two words and the values' two. It undoes `fewer_words`, but does not clear the spare bits."""
    if len(words) == 4:
        return list(words)
    low, middle, high = (word >> 3 - bit & _EACH_NIBBLE << bit for bit, word in enumerate(words))
    return [*words, low | middle | high]


def levels_in(word: Array, bits: int) -> list[Array]:
    """BIAS plus `level_of` each code of a word, in bytes: a word for its even nibbles, and a word for its odd ones.

    Each operation serves four or eight codes, where those of `level_of` serve one.
    """
    index, extras = word & ((1 << bits - 1) - 1) * _EACH_NIBBLE, _extras(bits)
    nibbles: Any = extras[0] * _EACH_NIBBLE
    for least, (before, extra) in enumerate(itertools.pairwise(extras), 1):
        if extra != before:
            nibbles += (index + (8 - least) * _EACH_NIBBLE >> 3 & _EACH_NIBBLE) * (extra - before)

    def signed(shift: int) -> Array:
        size = 2 * (index >> shift & 15 * _EACH_BYTE) + (nibbles >> shift & 15 * _EACH_BYTE)
        negative = word >> shift + bits - 1 & _EACH_BYTE
        return (size ^ BIAS * _EACH_BYTE - negative) + negative

    return [signed(0), signed(4)]


def from_words(words: Int32[Array, "*runs bits"]) -> Int32[Array, "*runs 2 16"]:
    four = jnp.stack(four_words(jnp.unstack(words, axis=-1)), axis=-1)[..., None]
    return (four >> _shifts(four.ndim) & (1 << words.shape[-1]) - 1).reshape(*words.shape[:-1], 2, 16)


def heads_to_words(codes: Int8[Array, "*slots 2 kv_heads width"], bits: int) -> Int32[Array, "*slots kv_heads bits _"]:
    """`to_words` of each run of sixteen channels."""
    runs = jnp.moveaxis(codes.reshape(*codes.shape[:-1], -1, 16), -4, -2)
    return to_words(runs, bits).swapaxes(-1, -2)


def heads_from_words(words: Int32[Array, "*slots kv_heads bits _"]) -> Int32[Array, "*slots 2 kv_heads width"]:
    runs = jnp.moveaxis(from_words(words.swapaxes(-1, -2)), -2, -4)
    return runs.reshape(*runs.shape[:-2], -1)


def _shifts(axes: int) -> Any:
    return shift_of(np.arange(8, dtype=np.int32)).reshape(*[1] * (axes - 1), 8)


def _level(index: Array, bits: int) -> Array:
    """Each level is twice its index, plus a nibble of one constant."""
    nibbles = sum(extra << 4 * place for place, extra in enumerate(_extras(bits)))
    return 2 * index + (nibbles >> 4 * index & 15)


def _extras(bits: int) -> list[int]:
    return [level - 2 * index for index, level in enumerate(LEVELS[bits])]


def _two_to(exponent: Array) -> Array:
    return (jnp.clip(exponent + 127, 1, 254) << 23).view(jnp.float32)
