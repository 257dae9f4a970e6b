"""Ragged paged attention with online softmax."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from samesay.kernels import slots
from samesay.kernels.interface import Ragged, Scores
from samesay.kernels.tiling import by_row, tree_sum

# The softmax advances this many positions at a time, counted from the start of the sequence, at any page size.
_SPAN = 64


def to_pages(stored: Array) -> Array:
    return stored


def from_pages(pages: Array, head_dim: int) -> Array:
    return pages


def attention(
    qkv: Array, pages: Array, ragged: Ragged, scores: Scores, sinks: Array | None = None
) -> tuple[Array, Array]:
    num_pages, page_size, sides, kv_heads, _ = pages.shape
    head_dim, live = qkv.shape[2], ragged.starts[-1]
    places = ragged.places(len(qkv), num_pages, page_size)
    queries, new = jnp.split(qkv, [qkv.shape[1] - sides * kv_heads], axis=1)
    new = by_row(lambda new: slots.store(new, pages.dtype), live, new.reshape(-1, sides, kv_heads, head_dim))
    pages = pages.at[places.page, places.slot].set(new, mode="drop")

    def attend(query: Array, sequence: Array, position: Array, sinks: Array | None) -> Array:
        grouped = query.reshape(kv_heads, -1, head_dim) * scores.scale
        return _attend(grouped, pages, ragged.page_table[sequence], position, scores, sinks).reshape(len(query), -1)

    own = None if sinks is None else jnp.tile(sinks.reshape(1, kv_heads, -1), (len(qkv), 1, 1))
    attended = by_row(attend, live, queries, places.sequence, places.position, own)
    return jnp.where(places.housed[:, None, None], attended, jnp.nan), pages


def _attend(query: Array, pages: Array, table: Array, position: Array, settings: Scores, sinks: Array | None) -> Array:
    """One token's queries, `[kv_heads, group, head_dim]`, over positions up to its own."""
    page_size = pages.shape[1]
    oldest = jnp.maximum(position + 1 - settings.window, 0) if settings.window else jnp.int32(0)

    def advance(span: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, mass, sums = state
        positions = span * _SPAN + jnp.arange(_SPAN, dtype=jnp.int32)
        # Other slots may hold anything, NaN included, so they are never read.
        read = jnp.clip(positions, oldest, position)
        stored = slots.read(pages[table[read // page_size], read % page_size])
        keys, values = stored[:, 0, :, None], stored[:, -1, :, None, : settings.latent]
        scores = tree_sum(query[None] * keys)
        if settings.cap:
            scores = settings.cap * jnp.tanh(scores / settings.cap)
        scores = jnp.where((positions == read)[:, None, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=0))
        weights, shrink = jnp.exp(scores - new_peak[None]), jnp.exp(peak - new_peak)
        sums = sums * shrink[..., None] + tree_sum(weights[..., None] * values, axis=0)
        return new_peak, mass * shrink + tree_sum(weights, axis=0), sums

    peak = jnp.full_like(query[..., 0], -jnp.inf) if sinks is None else sinks
    start = peak, jnp.full_like(peak, sinks is not None), jnp.zeros_like(query[..., : settings.latent])
    _, mass, sums = lax.fori_loop(oldest // _SPAN, position // _SPAN + 1, advance, start)
    return sums / mass[..., None]
