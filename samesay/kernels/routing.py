"""Routing a tile of tokens to their experts, in operations that XLA and both of Pallas's compilers have."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from samesay.kernels.interface import Routes, Routing


def routes(
    logits: Float[Array, "rows width"], bias: Float[Array, "1 width"] | None, experts: int, routing: Routing
) -> Routes:
    """The results are as wide as `logits`, in which only the first `experts` count. Later places are padding."""
    column = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
    real = column < experts
    spoiled = jnp.where(real & ~(jnp.abs(logits) < jnp.inf), 1.0, 0.0).max(axis=1, keepdims=True) > 0
    logits = jnp.where(real, logits, -jnp.inf)
    if routing.sigmoid:
        scores = 1 / (1 + jnp.exp(-logits))
    else:
        weights = jnp.exp(logits - logits.max(axis=1, keepdims=True))
        scores = weights / weights.sum(axis=1, keepdims=True)
    # The selection keeps a compiler from fusing the division's product with the bias.
    merits = jnp.where(real, scores, -jnp.inf) + (0 if bias is None else bias)
    ranks = logits if bias is None else jnp.where(real, merits, -jnp.inf)
    if routing.groups > 1:
        ranks = jnp.where(_in_best_groups(merits, lax.div(column, experts // routing.groups), routing), ranks, -jnp.inf)

    def take_next(place: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        ranks, chosen, shares = state
        best = jnp.minimum(first_greatest(ranks), experts - 1)
        share = jnp.where(column == best, scores, 0).sum(axis=1, keepdims=True)
        here = column == place
        return jnp.where(column == best, -jnp.inf, ranks), jnp.where(here, best, chosen), jnp.where(here, share, shares)

    start = ranks, jnp.zeros_like(column), jnp.zeros_like(scores)
    _, chosen, shares = lax.fori_loop(jnp.int32(0), jnp.int32(routing.used), take_next, start)
    if routing.normalised:
        shares /= shares.sum(axis=1, keepdims=True)
    return Routes(chosen, jnp.where(spoiled, jnp.nan, shares))


def first_greatest(x: Float[Array, "rows width"]) -> Int[Array, "rows 1"]:
    """The lowest column that holds each row's greatest value. It may be one past the end for a row with NaN."""
    column = lax.broadcasted_iota(jnp.int32, x.shape, 1)
    return jnp.where(x == x.max(axis=1, keepdims=True), column, x.shape[1]).min(axis=1, keepdims=True)


def _in_best_groups(merits: Array, group: Int[Array, "rows width"], routing: Routing) -> Bool[Array, "rows width"]:
    column = lax.broadcasted_iota(jnp.int32, merits.shape, 1)

    def rate(number: Array, ratings: Array) -> Array:
        own = jnp.where(group == number, merits, -jnp.inf)
        second = jnp.where(column == first_greatest(own), -jnp.inf, own).max(axis=1, keepdims=True)
        return jnp.where(group == number, own.max(axis=1, keepdims=True) + second, ratings)

    def strike_best(_: Array, ratings: Array) -> Array:
        best = jnp.where(column == first_greatest(ratings), group, 0).max(axis=1, keepdims=True)
        return jnp.where(group == best, -jnp.inf, ratings)

    ratings = lax.fori_loop(jnp.int32(0), jnp.int32(routing.groups), rate, jnp.full_like(merits, -jnp.inf))
    return lax.fori_loop(jnp.int32(0), jnp.int32(routing.groups_used), strike_best, ratings) < ratings
