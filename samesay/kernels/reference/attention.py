"""Ragged paged attention with online softmax."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from samesay.kernels import packed, slots
from samesay.kernels.interface import Places, Ragged, Scores
from samesay.kernels.packed import Packed
from samesay.kernels.tiling import by_row, tree_sum

# The softmax advances this many positions at a time, counted from the start of the sequence, at any page size.
_SPAN = 64


def to_pages(stored: Array) -> Array:
    return stored


def from_pages(pages: Array, head_dim: int) -> Array:
    return pages


def to_history(stored: Array, bits: int) -> Array:
    """The reference alone spends a byte on each code."""
    return stored


def from_history(history: Array, bits: int, width: int) -> Array:
    return history


def attention(
    qkv: Array, pages: Array, ragged: Ragged, scores: Scores, sinks: Array | None = None
) -> tuple[Array, Array]:
    pages, places = _written(qkv, pages, ragged, functools.partial(slots.store, storage=pages.dtype))

    def read(sequence: Array, _: Array, positions: Array) -> Array:
        return slots.read(_at(pages, ragged.page_table[sequence], positions))

    return _each_token(qkv, pages.shape[3], read, places, ragged.starts[-1], scores, sinks), pages


def packed_attention(
    qkv: Array,
    pages: Packed,
    ragged: Ragged,
    recent_table: Array,
    balance: Array,
    scores: Scores,
    sinks: Array | None = None,
) -> tuple[Array, Packed]:
    qkv, beside = packed.turned(qkv, balance), dataclasses.replace(ragged, page_table=recent_table)
    history, places = _written(qkv, pages.history, ragged, functools.partial(packed.store, bits=pages.bits))
    recent, others = _written(qkv, pages.recent, beside, functools.partial(slots.store, storage=pages.recent.dtype))

    def read(sequence: Array, position: Array, positions: Array) -> Array:
        is_recent = (positions == 0) | (positions // packed.BLOCK == position // packed.BLOCK)
        return jnp.where(
            is_recent[:, None, None, None],
            slots.read(_at(recent, recent_table[sequence], positions)),
            packed.read(_at(history, ragged.page_table[sequence], positions), pages.bits),
        )

    places = places._replace(housed=places.housed & others.housed)
    attended = _each_token(qkv, history.shape[3], read, places, ragged.starts[-1], scores, sinks)
    return packed.hadamard(attended), Packed(history, recent, pages.bits)


def _written(qkv: Array, pages: Array, ragged: Ragged, store: Callable[[Array], Array]) -> tuple[Array, Places]:
    num_pages, page_size, sides, kv_heads, _ = pages.shape
    places = ragged.places(len(qkv), num_pages, page_size)
    new = by_row(store, ragged.starts[-1], qkv[:, -sides * kv_heads :].reshape(len(qkv), sides, kv_heads, -1))
    return pages.at[places.page, places.slot].set(new, mode="drop"), places


def _at(pages: Array, table: Array, positions: Array) -> Array:
    return pages[table[positions // pages.shape[1]], positions % pages.shape[1]]


def _each_token(
    qkv: Array,
    kv_heads: int,
    read: Callable[[Array, Array, Array], Array],
    places: Places,
    live: Array,
    scores: Scores,
    sinks: Array | None,
) -> Array:
    """`read` takes a token's sequence and position, and gives the keys and values at some of the earlier positions."""

    def attend(query: Array, sequence: Array, position: Array, sinks: Array | None) -> Array:
        grouped = query.reshape(kv_heads, -1, qkv.shape[2]) * scores.scale
        own = functools.partial(read, sequence, position)
        return _attend(grouped, own, position, scores, sinks).reshape(len(query), -1)

    own = None if sinks is None else jnp.tile(sinks.reshape(1, kv_heads, -1), (len(qkv), 1, 1))
    attended = by_row(attend, live, qkv[:, : -scores.sides * kv_heads], places.sequence, places.position, own)
    return jnp.where(places.housed[:, None, None], attended, jnp.nan)


def _attend(
    query: Array, read_slots: Callable[[Array], Array], position: Array, settings: Scores, sinks: Array | None
) -> Array:
    """One token's queries, `[kv_heads, group, head_dim]`, over positions up to its own."""
    oldest = jnp.maximum(position + 1 - settings.window, 0) if settings.window else jnp.int32(0)

    def advance(span: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, mass, sums = state
        positions = span * _SPAN + jnp.arange(_SPAN, dtype=jnp.int32)
        # Other slots may hold anything, NaN included, so they are never read.
        read = jnp.clip(positions, oldest, position)
        stored = read_slots(read)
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
