"""Drawing a token, and logprobs. Thresholds come from bisection, so nothing is sorted."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from samesay.kernels.interface import Count, Filters, Logprobs
from samesay.kernels.noise import gumbel
from samesay.kernels.tiling import by_row, tree_sum


def draw(logits: Array, keys: Array, filters: Filters, live: Count) -> tuple[Array, Array]:
    def draw_row(logits: Array, key: Array, filters: Filters) -> tuple[Array, Array]:
        greedy = logits.argmax().astype(jnp.int32), jnp.float32(0)
        return lax.cond(filters.temperature > 0, lambda: _sample(logits, key, filters), lambda: greedy)

    return by_row(draw_row, live, logits, keys, filters)


def temper(logits: Array, temperature: Array) -> Array:
    return by_row(lambda logits, own: (logits - logits.max()) / own, jnp.int32(len(logits)), logits, temperature)


def logprobs(logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count) -> Logprobs:
    def logprobs_row(logits: Array, token: Array, wanted: Array) -> Logprobs:
        shifted = logits - logits.max()
        log_mass = jnp.log(tree_sum(jnp.exp(shifted)))
        padded = jnp.pad(logits, (0, max(0, capacity - len(logits))), constant_values=-jnp.inf)
        top = lax.cond(wanted > 0, lambda: lax.top_k(padded, capacity)[1], lambda: jnp.zeros(capacity, jnp.int32))
        chosen = jnp.where(jnp.isfinite(logits).all(), shifted[token] - log_mass, jnp.nan)
        return Logprobs(chosen, top, shifted[top] - log_mass)

    return by_row(logprobs_row, live, logits, tokens, wanted)


def _sample(logits: Array, key: Array, filters: Filters) -> tuple[Array, Array]:
    scaled, weights = filtered(logits, filters)
    token = jnp.where(weights > 0, scaled + gumbel(key, len(logits)), -jnp.inf).argmax()
    return token.astype(jnp.int32), scaled[token] - jnp.log(tree_sum(weights))


def filtered(logits: Array, filters: Filters) -> tuple[Array, Array]:
    """One row's logits after temperature, and their exponentials with 0 for each that is cut."""
    scaled = (logits - logits.max()) / filters.temperature
    floor = _last_passing(filters.top_k > 0, lambda floor: jnp.sum(logits >= floor) >= filters.top_k)
    weights = jnp.where(logits >= floor, jnp.exp(scaled), 0)

    def mass_from(least: Array) -> Array:
        return tree_sum(jnp.where(weights >= least, weights, 0))

    total = tree_sum(weights)
    share = jnp.maximum(filters.top_p * total, 1)  # the most likely token weighs 1, and always stays
    least = _last_passing(filters.top_p < 1, lambda least: mass_from(least) >= share)
    least = jnp.clip(jnp.maximum(jnp.maximum(least, filters.min_p), filters.floor * total), 2.0**-126, 1)
    weights = jnp.where(weights >= least, weights, 0)
    return scaled, lax.cond(
        filters.typical_p < 1, lambda: _typical(weights, scaled, filters.typical_p), lambda: weights
    )


def _typical(weights: Array, scaled: Array, typical_p: Array) -> Array:
    """A token's surprise is as far from the entropy as its scaled logit is from their mean."""
    mass = tree_sum(weights)
    nearness = -jnp.abs(scaled - tree_sum(jnp.where(weights > 0, weights * scaled, 0)) / mass)
    share = jnp.maximum(typical_p * mass, 2.0**-126)
    least = _last_passing(typical_p < 1, lambda least: tree_sum(jnp.where(nearness >= least, weights, 0)) >= share)
    return jnp.where(nearness >= least, weights, 0)


def _last_passing(enabled: Array, passes: Callable[[Array], Array]) -> Array:
    """The greatest float that passes a test which all smaller ones pass too; -inf if none does, or if not enabled."""
    sign = jnp.uint32(1 << 31)

    def as_float(rank: Array) -> Array:
        return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)

    def try_bit(bit: Array, rank: Array) -> Array:
        higher = rank | sign >> bit.astype(jnp.uint32)
        return jnp.where(passes(as_float(higher)), higher, rank)

    rank = lax.fori_loop(0, jnp.where(enabled, 32, 0), try_bit, jnp.uint32(0))
    return jnp.where(rank == 0, -jnp.inf, as_float(rank))
