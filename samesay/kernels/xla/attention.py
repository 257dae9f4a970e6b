"""Ragged paged attention, whose work follows the real lengths.

Each sequence's new tokens are cut into tiles, and its positions into spans, counted from position 0. A loop goes
through the pairs of a tile and a span that it sees, several side by side. Each pair has a softmax of its own, and a
tile's are merged in order. A span that a token does not see leaves it as it was, so its tile cannot matter.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped, UInt16

from samesay.kernels import slots, softmax
from samesay.kernels.interface import Places, Ragged, Scores
from samesay.kernels.segments import Segments
from samesay.kernels.softmax import Partial
from samesay.kernels.xla.shapes import Shapes
from samesay.kernels.xla.tiles import apart, repeat


class Pages(NamedTuple):
    """A slot's keys and values lie end to end, so that no chip pads a short axis. bfloat16 is held as its bits."""

    values: Shaped[Array, "pages page_size sides*kv_heads*head_dim"]
    scales: UInt16[Array, "pages page_size 2*kv_heads"] | None  # for int8

    @classmethod
    def of(cls, values: Array, scales: Array | None) -> "Pages":
        """From what `slots.split` gives, with any axes in front."""
        flat = values.view(slots.STORAGE[values.dtype.name]).reshape(*values.shape[:-3], -1)
        return cls(flat, None if scales is None else scales.view(jnp.uint16).reshape(*flat.shape[:-1], -1))

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.bfloat16) if self.values.dtype == jnp.uint16 else self.values.dtype

    def split(self, head_dim: int) -> tuple[Array, Array | None]:
        """Undoes `of`."""
        sides = 1 if self.values.shape[-1] == head_dim else 2
        values = self.values.view(self.dtype).reshape(*self.values.shape[:-1], sides, -1, head_dim)
        return values, None if self.scales is None else self.scales.view(jnp.bfloat16).reshape(values.shape[:-1])


def to_pages(stored: Array) -> Pages:
    return Pages.of(*slots.split(stored))


def from_pages(pages: Pages, head_dim: int) -> Array:
    return slots.join(*pages.split(head_dim))


class _Tiles(NamedTuple):
    sequence: Int[Array, " tiles"]
    tokens: Int[Array, "tiles height"]  # one past the last, where the tile is not full
    positions: Int[Array, "tiles height"]  # -1 there, and for a token that has no page
    low: Int[Array, " tiles"]  # the first position that any of its tokens sees
    high: Int[Array, " tiles"]  # and the last
    start: Int[Array, " tiles"]  # the number of its first pair
    end: Int[Array, " tiles"]

    @classmethod
    def of(cls, shapes: Shapes, ragged: Ragged, places: Places, scores: Scores) -> "_Tiles":
        count, sequences = len(places.page), jnp.arange(len(ragged.lengths), dtype=jnp.int32)
        cut = Segments(ragged.starts, sequences).tiles(count, shapes.queries)
        tokens = cut.first[:, None] + jnp.arange(shapes.queries, dtype=jnp.int32)[None]
        tokens = jnp.where(tokens < cut.end[:, None], tokens, count)
        positions = jnp.where(places.housed, places.position, -1).at[tokens].get(mode="fill", fill_value=-1)
        low, high = softmax.oldest_visible(positions[:, 0], scores), positions.max(axis=1)
        spans = jnp.where(high < 0, 0, high // shapes.span - low // shapes.span + 1)
        end = jnp.cumsum(spans, dtype=jnp.int32)
        return cls(cut.chosen, tokens, positions, low, high, end - spans, end)


def attention(
    shapes: Shapes, qkv: Array, pages: Pages, ragged: Ragged, scores: Scores, sinks: Array | None
) -> tuple[Array, Pages]:
    (count, _, head_dim), (num_pages, page_size, width) = qkv.shape, pages.values.shape
    kv_heads, value_dim = width // (scores.sides * head_dim), scores.latent or head_dim
    if scores.latent:  # all of a token's heads are rows of one tile
        shapes = dataclasses.replace(shapes, queries=max(1, shapes.queries // 4))
    heads, places = qkv.shape[1] - scores.sides * kv_heads, ragged.places(count, num_pages, page_size)
    new = Pages.of(*softmax.to_store(qkv[:, heads:].reshape(count, -1, kv_heads, head_dim), pages.dtype, scores.latent))
    pages = jax.tree.map(lambda old, new: old.at[places.page, places.slot].set(new, mode="drop"), pages, new)

    tiles, group = _Tiles.of(shapes, ragged, places, scores), heads // kv_heads
    operand = shapes.operand(softmax.operand_type(pages.dtype))
    queries = softmax.prepared(qkv[:, :heads], scores, operand).reshape(count, kv_heads, group, head_dim)
    turns = lax.optimization_barrier((tiles.end[-1] + shapes.pairs - 1) // shapes.pairs)

    def gather(page: Array, slot: Array, tokens: Array, sinks: Array | None) -> tuple[Pages, Array, Array | None]:
        return jax.tree.map(lambda x: x[page, slot], pages), queries[tokens], softmax.in_base_two(sinks)

    def turn(index: Array, state: tuple[Partial, Array]) -> tuple[Partial, Array]:
        running, out = state
        pair = index * shapes.pairs + jnp.arange(shapes.pairs, dtype=jnp.int32)
        number = jnp.sum(pair[:, None] >= tiles.end[None, :-1], axis=1, dtype=jnp.int32)
        own = jax.tree.map(lambda x: x[number], tiles)
        first = (own.low // shapes.span + pair - own.start) * shapes.span
        at = first[:, None] + jnp.arange(shapes.span, dtype=jnp.int32)[None]
        # Slots that the tile does not see may hold NaN, so the nearest that it does see is read in their place.
        seen = jnp.clip(at, own.low[:, None], jnp.maximum(own.high[:, None], 0))
        indices = ragged.page_table[own.sequence[:, None], seen // page_size], seen % page_size, own.tokens
        held, asking, logits = apart(shapes, turns, gather, *indices, sinks)  # it is slow with its indices fused in
        keys, values = _widened(held, head_dim, operand)
        by_head = asking.swapaxes(1, 2).reshape(shapes.pairs, kv_heads, -1, head_dim)
        given = lax.optimization_barrier(
            (by_head, keys, values[..., :value_dim], jnp.repeat(own.positions, group, axis=1), at)
        )
        partials = lax.optimization_barrier(jax.vmap(functools.partial(_attend, scores))(*given))
        merged, sunk = [], None
        if logits is not None:
            by_row = jnp.tile(logits.reshape(kv_heads, group, 1), (1, shapes.queries, 1))
            sunk = lax.optimization_barrier(jax.vmap(lambda own: Partial.of_sinks(own, value_dim))(by_row))
        for place in range(shapes.pairs):
            partial, begins = Partial(*(x[place] for x in partials)), pair[place] == own.start[place]
            opening = partial if sunk is None else sunk.merge(partial)
            running = jax.tree.map(functools.partial(jnp.where, begins), opening, running.merge(partial))
            merged.append(running.result())
        results = jnp.stack(merged).reshape(shapes.pairs, kv_heads, -1, group, value_dim).swapaxes(1, 2)
        return running, out.at[jnp.where((pair == own.end - 1)[:, None], own.tokens, count)].set(results, mode="drop")

    empty = jax.vmap(lambda: Partial.empty(shapes.queries * group, value_dim), axis_size=kv_heads)()
    _, out = repeat(turns, turn, (empty, jnp.zeros((count, kv_heads, group, value_dim), jnp.float32)))
    return jnp.where(places.housed[:, None, None], out.reshape(count, heads, value_dim), jnp.nan), pages


def _widened(held: Pages, head_dim: int, operand: jnp.dtype) -> list[Array]:
    """The keys and the values, `[pairs, kv_heads, span, head_dim]`."""
    values, scales = held.split(head_dim)
    values = values.astype(operand) if scales is None else values.astype(operand) * scales.astype(operand)[..., None]
    return [values[:, :, side].swapaxes(1, 2) for side in (0, -1)]


def _attend(scores: Scores, queries: Array, keys: Array, values: Array, positions: Array, at: Array) -> Partial:
    """One pair's softmax, for each key head."""
    visible = (at[None] <= positions[:, None]) & (at[None] >= softmax.oldest_visible(positions, scores)[:, None])
    empty = Partial.empty(queries.shape[1], values.shape[2])
    return jax.vmap(functools.partial(empty.advance, visible=visible, cap=scores.cap))(queries, keys, values)
