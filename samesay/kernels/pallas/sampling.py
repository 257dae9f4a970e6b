"""Drawing a token, and logprobs, inside a kernel: as passes over a program's rows, of which only the needed are made.

A row's results do not depend on which passes the others needed. `reference/sampling.py` says the same things more
plainly.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from samesay.kernels.interface import Filters

LANES = 128
_LEAST, MOST = -(2**31), 2**31 - 1


class Rows(Protocol):
    """A program's logits. Each method is one pass over them, and gives a number for each row: a scalar or a column.

    A pass calls its function on each piece with the token ids, the logits, and the noise if there is any. Past the
    vocabulary, logits are -inf.
    """

    def peak(self) -> Array:
        """The greatest logit."""

    def best(self, score: Callable[..., Array]) -> tuple[Array, Array]:
        """The greatest score, and the lowest id that has it."""

    def sums(self, terms: Callable[..., Sequence[Array]], count: int) -> list[Array]:
        """The sum of each of `count` terms."""


def draw(rows: Rows, filters: Filters) -> tuple[Array, Array]:
    """Each row's token, and its logprob. If all the rows are greedy, it takes one pass and uses no noise."""
    peak, likeliest = rows.best(lambda _, logits, __: logits)
    sampled = filters.temperature > 0

    def sample() -> tuple[Array, Array]:
        top_k = filters.top_k.astype(jnp.float32)
        kth = _threshold(rows, sampled & (top_k > 0), top_k, lambda x: (_rank(x), jnp.ones_like(x)))
        inverse = 1 / filters.temperature

        def scaled(logits: Array) -> Array:
            return jnp.where(_rank(logits) >= kth, (logits - peak) * inverse, -jnp.inf)

        def by_weight(logits: Array) -> tuple[Array, Array]:
            weights = jnp.exp(scaled(logits))
            return lax.bitcast_convert_type(weights, jnp.int32), weights

        nucleus = sampled & (filters.top_p < 1)
        [total] = _sums(rows, nucleus | sampled & (filters.floor > 0), lambda x: [by_weight(x)[1]], 1)
        least = _threshold(rows, nucleus, jnp.maximum(filters.top_p * total, 1), by_weight)
        lightest = jnp.clip(jnp.maximum(filters.min_p, filters.floor * total), 2.0**-126, 1)

        def likely(logits: Array) -> Array:
            ranks, weights = by_weight(logits)
            return jnp.where((ranks >= least) & (weights >= lightest) | (logits == peak), weights, 0)

        kept = _typical(rows, sampled & (filters.typical_p < 1), filters.typical_p, likely, scaled)
        _, token = rows.best(lambda _, logits, noise: jnp.where(kept(logits) > 0, scaled(logits) + noise, -jnp.inf))
        mass, own = rows.sums(lambda ids, logits, _: [kept(logits), jnp.where(ids == token, scaled(logits), 0)], 2)
        return token, own - jnp.log(mass)

    token, logprob = lax.cond(_any(sampled), sample, lambda: (likeliest, peak))
    return jnp.where(sampled, token, likeliest), jnp.where(sampled, logprob, 0)


def logprobs(rows: Rows, vocabulary: int, own: Array, wanted: Array) -> tuple[Array, Array, Array]:
    """The logprob of each row's `own` logit; and a line each of its `wanted` likeliest tokens and their logprobs."""
    peak = rows.peak()

    def terms(ids: Array, logits: Array) -> list[Array]:
        return [jnp.where((jnp.abs(logits) < jnp.inf) | (ids >= vocabulary), jnp.exp(logits - peak), jnp.nan)]

    log_mass = jnp.log(rows.sums(terms, 1)[0])
    lane = lax.broadcasted_iota(jnp.int32, (wanted.size, LANES), 1)

    def next_likeliest(place: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        last, last_id, tokens, values = state
        value, token = rows.best(
            lambda ids, logits: jnp.where((logits < last) | (logits == last) & (ids > last_id), logits, -jnp.inf)
        )
        here = (lane == place) & (lane < wanted)
        return value, token, jnp.where(here, token, tokens), jnp.where(here, value - peak, values)

    start = jnp.full_like(peak, jnp.inf), jnp.zeros_like(wanted), jnp.zeros_like(lane), jnp.zeros(lane.shape, own.dtype)
    passes = jnp.minimum(wanted, LANES).astype(jnp.float32).max().astype(jnp.int32)
    *_, tokens, values = lax.fori_loop(jnp.int32(0), passes, next_likeliest, start)
    return (own - peak) - log_mass, tokens, values - log_mass


def _any(flags: Array) -> Array:
    return jnp.where(flags, jnp.float32(1), 0).max() > 0


def _sums(rows: Rows, enabled: Array, terms: Callable[[Array], Sequence[Array]], count: int) -> list[Array]:
    """Sums of terms of the logits. They are 1 in a row that is not `enabled`."""
    unused = [enabled.astype(jnp.float32)] * count  # Triton cannot return a constant from a branch
    totals = lax.cond(_any(enabled), lambda: rows.sums(lambda _, logits, __: terms(logits), count), lambda: unused)
    return [jnp.where(enabled, total, 1) for total in totals]


def _threshold(rows: Rows, enabled: Array, target: Array, ranked: Callable[[Array], tuple[Array, Array]]) -> Array:
    """The greatest rank from which on the weights reach `target`, or the least of all in a row that is not `enabled`.

    It finds two bits in each pass.
    """

    def narrow(done: Array, rank: Array) -> Array:
        unit = jnp.int32(1) << 30 - 2 * done

        def above(_: Array, logits: Array, __: Array) -> list[Array]:
            ranks, weights = ranked(logits)
            return [jnp.where(ranks >= rank + digit * unit, weights, 0) for digit in (1, 2, 3)]

        return rank + sum(jnp.where(enabled & (mass >= target), unit, 0) for mass in rows.sums(above, 3))

    passes = 16 * _any(enabled).astype(jnp.int32)
    return lax.fori_loop(jnp.int32(0), passes, narrow, jnp.full(enabled.shape, _LEAST, jnp.int32))


def _rank(x: Array) -> Array:
    """Integers that order as the floats do."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, -(bits & MOST), bits)


def _typical(
    rows: Rows, enabled: Array, typical_p: Array, likely: Callable[[Array], Array], scaled: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """The weights that are left of those that `likely` gives."""

    def moments(logits: Array) -> list[Array]:
        weights = likely(logits)
        return [weights, jnp.where(weights > 0, weights * scaled(logits), 0)]

    mass, moment = _sums(rows, enabled, moments, 2)
    mean = moment / mass

    def by_nearness(logits: Array) -> tuple[Array, Array]:
        return _rank(-jnp.abs(scaled(logits) - mean)), likely(logits)

    least = _threshold(rows, enabled, jnp.maximum(typical_p * mass, 2.0**-126), by_nearness)
    return lambda logits: jnp.where(by_nearness(logits)[0] >= least, likely(logits), 0)
