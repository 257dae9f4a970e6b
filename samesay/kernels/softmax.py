"""Online softmax in base 2, for a tile of queries.

The running peak is a whole number, so every rescaling is by a power of two, and exact. A compiler may then fuse a
multiply-add in one kernel and not in another, and a row's bits stay the same.
"""

import enum
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from samesay.kernels import packed, slots
from samesay.kernels.interface import Scores
from samesay.kernels.products import dot

FLOOR = -1e30  # the peak of no keys; finite, so that two such peaks can be subtracted
_LOG2_E = math.log2(math.e)


class Partial(NamedTuple):
    """Attention over some of the keys. Over none, it leaves any other as it is."""

    peak: Float[Array, "rows 1"]
    mass: Float[Array, "rows 1"]
    sums: Float[Array, "rows width"]

    @classmethod
    def empty(cls, rows: int, width: int) -> "Partial":
        peak, mass = (jnp.full((rows, 1), value, jnp.float32) for value in (FLOOR, 0))
        return cls(peak, mass, jnp.zeros((rows, width), jnp.float32))

    @classmethod
    def of_sinks(cls, sinks: Float[Array, "rows 1"], width: int) -> "Partial":
        """Attention over nothing but each row's sink, which is `in_base_two`."""
        peak = jnp.maximum(jnp.ceil(sinks), FLOOR)
        return cls(peak, jnp.exp2(sinks - peak), jnp.zeros((len(sinks), width), jnp.float32))

    def advance(
        self, queries: Array, keys: Array, values: Array, visible: Bool[Array, "rows keys"], cap: float | None
    ) -> "Partial":
        """`queries` are `prepared`. Every value must be finite, since one that is not visible still weighs zero."""
        return self.weigh(dot(queries, keys, transposed=True), values, visible, cap)

    def weigh(self, scores: Array, values: Array, visible: Bool[Array, "rows keys"], cap: float | None) -> "Partial":
        """`advance`, from the products of the queries and the keys."""
        if cap:
            scores = jnp.tanh(scores) * (cap * _LOG2_E)
        scores = jnp.where(visible, scores, -jnp.inf)
        peak = jnp.maximum(self.peak, jnp.ceil(scores.max(axis=1, keepdims=True)))
        weights, shrink = jnp.exp2(scores - peak), _two_to(self.peak - peak)
        mass = self.mass * shrink + weights.sum(axis=1, keepdims=True)
        return Partial(peak, mass, self.sums * shrink + dot(weights.astype(values.dtype), values))

    def merge(self, other: "Partial") -> "Partial":
        peak = jnp.maximum(self.peak, other.peak)
        mine, theirs = _two_to(self.peak - peak), _two_to(other.peak - peak)
        return Partial(peak, self.mass * mine + other.mass * theirs, self.sums * mine + other.sums * theirs)

    def result(self) -> Float[Array, "rows width"]:
        """The weighted mean of the values. It is NaN over no keys."""
        return self.sums * (1 / self.mass)


class Reach(enum.Enum):
    """Which of the positions that a token sees are in one kind of page. `packed.py` defines the last two."""

    ALL, HISTORY, RECENT = range(3)

    def narrowed(self, visible: Array, at: Array, position: Array) -> Array:
        """`visible` says whether a token at `position` sees the key `at`, in any kind of page."""
        if self is Reach.ALL:
            return visible
        start = position & -packed.BLOCK
        return visible & ((at == 0) | (at >= start) if self is Reach.RECENT else (at > 0) & (at < start))

    def bounds(self, low: Array, first: Array, high: Array) -> tuple[Array, Array]:
        """The first and the last position to read for the tokens from `first` to `high`, which see from `low` on.

        Position 0 may come before those, as `adds_zero` says. In the history, the last may be below the first.
        """
        if self is Reach.RECENT:
            return jnp.maximum(low, first & -packed.BLOCK), high
        return low, (high & -packed.BLOCK) - 1 if self is Reach.HISTORY else high

    def adds_zero(self, low: Array, first: Array) -> Array | None:
        """Whether such tokens read position 0, though it is outside their `bounds`. None if no token does."""
        return (low == 0) & (first >= packed.BLOCK) if self is Reach.RECENT else None


def operand_type(stored: jnp.dtype) -> jnp.dtype:
    return jnp.dtype(jnp.bfloat16) if stored == jnp.int8 else stored


def prepared(queries: Array, scores: Scores, operand: jnp.dtype) -> Array:
    return (queries * (scores.scale / scores.cap if scores.cap else scores.scale * _LOG2_E)).astype(operand)


def in_base_two(sinks: Array | None) -> Array | None:
    """The sinks in base 2. Call it outside the kernel, where no sum can be fused with its product."""
    return None if sinks is None else sinks * _LOG2_E


def oldest_visible(position: Array, scores: Scores) -> Array:
    return jnp.maximum(position + 1 - scores.window, 0) if scores.window else jnp.zeros_like(position)


def to_store(
    new: Float[Array, "tokens sides kv_heads head_dim"], dtype: jnp.dtype, latent: int | None
) -> tuple[Array, Array | None]:
    """As `slots.rounded`, but with finite values: where one would not be, it is zero and its key is NaN instead.

    The tokens that see it still come out as NaN, and the earlier tokens of its tile do not.
    """
    if latent:
        values, rest = jnp.split(new, [latent], axis=3)
        finite = (jnp.abs(values) <= _most(dtype)).all(axis=3, keepdims=True)
        return slots.rounded(
            jnp.concatenate([jnp.where(finite, values, 0), jnp.where(finite, rest, jnp.nan)], 3), dtype
        )
    return slots.rounded(jnp.stack(finite_values(new[:, 0], new[:, 1], dtype), 1), dtype)


def finite_values(keys: Array, values: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
    """The keys and values that `to_store` rounds."""
    finite = jnp.abs(values) <= _most(dtype)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)


def to_codes(new: Float[Array, "tokens 2 kv_heads width"], bits: int, dtype: jnp.dtype) -> tuple[Array, Array]:
    """As `packed.rounded`, but with values that are finite in `dtype`, in the way of `to_store`."""
    codes, scales = packed.rounded(new, bits)
    return codes, jnp.stack(finite_scales(scales[:, 0], scales[:, 1], bits, dtype), axis=1)


def finite_scales(keys: Array, values: Array, bits: int, dtype: jnp.dtype) -> tuple[Array, Array]:
    """The scales of keys and values that `to_codes` gives."""
    finite = values.astype(jnp.float32) * packed.LEVELS[bits][-1] <= _most(dtype)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)


def turned_back(result: Float[Array, "*heads width"], unpadded: int | None = None) -> Float[Array, "*heads width"]:
    """A `Partial.result` over a packed cache, in the values' own channels. `unpadded` is as for `packed.rounded`."""
    return packed.hadamard(packed.unfused(result), unpadded)


def _most(dtype: jnp.dtype) -> float:
    return float(jnp.finfo(operand_type(dtype)).max)


def _two_to(exponent: Array) -> Array:
    """2 to the power of a whole number up to 0. It is 0 below -126."""
    return lax.bitcast_convert_type(jnp.maximum(exponent, -127).astype(jnp.int32) + 127 << 23, jnp.float32)
