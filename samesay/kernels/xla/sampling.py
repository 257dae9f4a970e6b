"""Drawing a token, and logprobs, for a tile of rows. Nothing is sorted, and a filter that no row has takes no pass."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from samesay.kernels.interface import Filters, Logprobs
from samesay.kernels.noise import gumbel
from samesay.kernels.routing import first_greatest
from samesay.kernels.xla.tiles import repeat

Tile = Float[Array, "rows vocabulary"]
_LEAST, _MOST = -(2**31), 2**31 - 1


def draw(logits: Tile, keys: Array, filters: Filters) -> tuple[Array, Array]:
    likeliest, sampled = _token(logits), filters.temperature > 0

    def sample() -> tuple[Array, Array]:
        scaled, weights = filtered(logits, filters)
        noise = jax.vmap(gumbel, (0, None))(keys, logits.shape[1])
        tokens = _token(jnp.where(weights > 0, scaled + noise, -jnp.inf))
        logprobs = (_of(scaled, tokens) - jnp.log(_sum(weights)))[:, 0]
        return jnp.where(sampled, tokens, likeliest), jnp.where(sampled, logprobs, 0)

    return lax.cond(sampled.any(), sample, lambda: (likeliest, jnp.zeros(len(logits), jnp.float32)))


def filtered(logits: Tile, filters: Filters) -> tuple[Tile, Tile]:
    """The logits after temperature, and their exponentials with 0 for each that is cut."""
    filters = jax.tree.map(lambda x: x[:, None], filters)
    sampled, peak = filters.temperature > 0, logits.max(axis=1, keepdims=True)
    scaled, by_logit = (logits - peak) / filters.temperature, _rank(logits)
    top_k = filters.top_k.astype(jnp.float32)
    weights = jnp.where(_reaching(sampled & (top_k > 0), top_k, by_logit, lambda: 1.0), jnp.exp(scaled), 0)

    total = _sum(weights)
    share = jnp.maximum(filters.top_p * total, 1)  # the most likely token weighs 1, and always stays
    nucleus = _reaching(sampled & (filters.top_p < 1), share, _rank(weights), lambda: weights)
    least = jnp.maximum(jnp.maximum(filters.min_p, filters.floor * total), 2.0**-126)
    likely = jnp.where(nucleus & (weights >= least) | (logits == peak), weights, 0)

    def typical() -> Array:
        """A token's surprise is as far from the entropy as its scaled logit is from their mean."""
        mass = _sum(likely)
        nearness = -jnp.abs(scaled - _sum(jnp.where(likely > 0, likely * scaled, 0)) / mass)
        share = jnp.maximum(filters.typical_p * mass, 2.0**-126)
        return jnp.where(_reaching(is_typical, share, _rank(nearness), lambda: likely), likely, 0)

    is_typical = sampled & (filters.typical_p < 1)
    return scaled, lax.cond(is_typical.any(), typical, lambda: likely)


def temper(logits: Tile, temperature: Float[Array, " rows"]) -> Tile:
    return (logits - logits.max(axis=1, keepdims=True)) / temperature[:, None]


def logprobs(capacity: int, logits: Tile, tokens: Array, wanted: Array) -> Logprobs:
    peak = logits.max(axis=1, keepdims=True)
    log_mass = jnp.log(_sum(jnp.where(jnp.isfinite(logits), jnp.exp(logits - peak), jnp.nan)))
    ids = lax.broadcasted_iota(jnp.int32, logits.shape, 1)

    def next_likeliest(place: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        last, last_id, top = state
        token = _token(jnp.where((logits < last) | (logits == last) & (ids > last_id), logits, -jnp.inf))
        return _of(logits, token), token[:, None], top.at[:, place].set(token)

    start = jnp.full_like(peak, jnp.inf), jnp.zeros_like(tokens)[:, None], jnp.zeros((len(logits), capacity), jnp.int32)
    *_, top = repeat(jnp.minimum(wanted.max(), capacity), next_likeliest, start)
    top = jnp.where(jnp.arange(capacity, dtype=jnp.int32)[None] < wanted[:, None], top, 0)
    top_logprobs = jnp.take_along_axis(logits, top, axis=1) - peak - log_mass
    return Logprobs((_of(logits, tokens) - peak - log_mass)[:, 0], top, top_logprobs)


def _reaching(
    enabled: Bool[Array, "rows 1"], target: Array, ranks: Array, weights: Callable[[], Array | float]
) -> Bool[Array, "rows vocabulary"]:
    """The fewest tokens of the highest ranks whose weights reach `target`; or all, if they do not or it is not enabled.

    The threshold is found by bisection, a bit in each pass.
    """

    def try_bit(done: Array, rank: Array) -> Array:
        higher = rank + (jnp.int32(1) << 31 - done)
        mass = _sum(jnp.where(ranks >= higher, weights(), jnp.float32(0)))
        return jnp.where(enabled & (mass >= target), higher, rank)

    passes = 32 * enabled.any().astype(jnp.int32)
    return ranks >= repeat(passes, try_bit, jnp.full(enabled.shape, _LEAST, jnp.int32))


def _rank(x: Array) -> Array:
    """Integers that order as the floats do."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, -(bits & _MOST), bits)


def _sum(x: Tile) -> Float[Array, "rows 1"]:
    return x.sum(axis=1, keepdims=True)


def _token(scores: Tile) -> Int[Array, " rows"]:
    return jnp.minimum(first_greatest(scores)[:, 0], scores.shape[1] - 1)


def _of(x: Tile, tokens: Array) -> Float[Array, "rows 1"]:
    return jnp.take_along_axis(x, tokens[:, None], axis=1)
