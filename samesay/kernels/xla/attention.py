"""Ragged paged attention, whose work follows the real lengths.

Each sequence's new tokens are cut into tiles, and its positions into spans, counted from position 0. A loop goes
through the pairs of a tile and a span that it sees, several side by side. Each pair has a softmax of its own, and a
tile's are merged in order. A span that a token does not see leaves it as it was, so its tile cannot matter.

A packed cache takes the loop twice, over its history and over its recent pages. Codes are widened a turn at a time.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Int32, Shaped, UInt16

from samesay.kernels import packed, slots, softmax
from samesay.kernels.interface import Places, Ragged, Scores
from samesay.kernels.packed import Packed
from samesay.kernels.segments import Segments
from samesay.kernels.softmax import Partial, Reach
from samesay.kernels.xla.shapes import Shapes
from samesay.kernels.xla.tiles import apart, by_tiles, repeat

Pool = TypeVar("Pool")


class Pages(NamedTuple):
    """A slot's keys and values lie end to end, so that no chip pads a short axis. bfloat16 is held as its bits."""

    values: Shaped[Array, "pages page_size sides*kv_heads*head_dim"]
    scales: UInt16[Array, "pages page_size 2*kv_heads"] | None  # for int8

    @classmethod
    def of(cls, values: Array, scales: Array | None) -> "Pages":
        """Pages of what `slots.split` gives, with any axes in front."""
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

    def widened(self, head_dim: int, operand: jnp.dtype) -> Array:
        values, scales = self.split(head_dim)
        return values.astype(operand) if scales is None else values.astype(operand) * scales.astype(operand)[..., None]


class History(NamedTuple):
    """The pages of an int4 or int3 cache."""

    words: Int32[Array, "pages page_size kv_heads*bits*width/16"]
    scales: UInt16[Array, "pages page_size 2*kv_heads"]

    @classmethod
    def of(cls, codes: Array, scales: Array, bits: int) -> "History":
        front = codes.shape[:-3]
        return cls(packed.heads_to_words(codes, bits).reshape(*front, -1), scales.view(jnp.uint16).reshape(*front, -1))

    def split(self, width: int) -> tuple[Array, Array]:
        """Undoes `of`, but the codes are int32."""
        scales = self.scales.view(jnp.bfloat16).reshape(*self.scales.shape[:-1], 2, -1)
        words = self.words.reshape(*self.words.shape[:-1], scales.shape[-1], -1, width // 16)
        return packed.heads_from_words(words), scales

    def widened(self, width: int, operand: jnp.dtype) -> Array:
        (codes, scales), bits = self.split(width), 32 * self.words.shape[-1] // (self.scales.shape[-1] * width)
        levels = packed.level_of(codes, bits).astype(jnp.float32)
        return (levels * scales.astype(jnp.float32)[..., None]).astype(operand)


def to_history(stored: Array, bits: int) -> History:
    codes, scales = slots.split(stored)
    assert scales is not None
    return History.of(codes, scales, bits)


def from_history(history: History, bits: int, width: int) -> Array:
    codes, scales = history.split(width)
    return slots.join(codes.astype(jnp.int8), scales)


def to_pages(stored: Array) -> Pages:
    return Pages.of(*slots.split(stored))


def from_pages(pages: Pages, head_dim: int) -> Array:
    return slots.join(*pages.split(head_dim))


class _Tiles(NamedTuple):
    sequence: Int[Array, " tiles"]
    tokens: Int[Array, "tiles height"]  # one past the last, where the tile is not full
    positions: Int[Array, "tiles height"]  # -1 there, and for a token that has no page
    low: Int[Array, " tiles"]  # the first position that any of its tokens sees, as `Reach.bounds` has it
    high: Int[Array, " tiles"]  # and the last
    start: Int[Array, " tiles"]  # the number of its first pair
    end: Int[Array, " tiles"]
    adds_zero: Int[Array, " tiles"] | None  # 1 if its first pair is only for position 0

    @classmethod
    def of(cls, shapes: Shapes, ragged: Ragged, places: Places, scores: Scores, reach: Reach) -> "_Tiles":
        count, sequences = len(places.page), jnp.arange(len(ragged.lengths), dtype=jnp.int32)
        cut = Segments(ragged.starts, sequences).tiles(count, shapes.queries)
        tokens = cut.first[:, None] + jnp.arange(shapes.queries, dtype=jnp.int32)[None]
        tokens = jnp.where(tokens < cut.end[:, None], tokens, count)
        positions = jnp.where(places.housed, places.position, -1).at[tokens].get(mode="fill", fill_value=-1)
        low, high = softmax.oldest_visible(positions[:, 0], scores), positions.max(axis=1)
        extra, (low, high) = reach.adds_zero(low, positions[:, 0]), reach.bounds(low, positions[:, 0], high)
        spans = jnp.where(high < low, 0, high // shapes.span - low // shapes.span + 1)
        if extra is not None:
            spans += (extra := extra.astype(jnp.int32))
        end = jnp.cumsum(spans, dtype=jnp.int32)
        return cls(cut.chosen, tokens, positions, low, high, end - spans, end, extra)


def attention(
    shapes: Shapes, qkv: Array, pages: Pages, ragged: Ragged, scores: Scores, sinks: Array | None
) -> tuple[Array, Pages]:
    (count, _, head_dim), (num_pages, page_size, width) = qkv.shape, pages.values.shape
    kv_heads = width // (scores.sides * head_dim)
    if scores.latent:  # all of a token's heads are rows of one tile
        shapes = dataclasses.replace(shapes, queries=max(1, shapes.queries // 4))
    heads, places = qkv.shape[1] - scores.sides * kv_heads, ragged.places(count, num_pages, page_size)
    new = Pages.of(*softmax.to_store(qkv[:, heads:].reshape(count, -1, kv_heads, head_dim), pages.dtype, scores.latent))
    pages, operand = _written(pages, places, new), shapes.operand(softmax.operand_type(pages.dtype))
    queries = softmax.prepared(qkv[:, :heads], scores, operand).reshape(count, kv_heads, -1, head_dim)
    out = _sweep(shapes, Reach.ALL, queries, pages, ragged, places, scores, sinks)
    return jnp.where(places.housed[:, None, None], out.reshape(count, heads, -1), jnp.nan), pages


def packed_attention(
    shapes: Shapes,
    qkv: Array,
    pages: Packed,
    ragged: Ragged,
    recent_table: Array,
    balance: Array,
    scores: Scores,
    sinks: Array | None,
) -> tuple[Array, Packed]:
    (count, _, width), kv_heads, dtype = qkv.shape, balance.shape[1], pages.recent.dtype
    beside = dataclasses.replace(ragged, page_table=recent_table)
    places = ragged.places(count, *pages.history.words.shape[:2])
    others = beside.places(count, *pages.recent.values.shape[:2])

    def by_tokens(function: Callable[..., Any], *arguments: Any) -> Any:
        """No bit of these depends on a tile's height, so there are tiles only to skip padding."""
        height = min(count, shapes.rows) if shapes.skips_padding else count
        return by_tiles(shapes, height, function, ragged.starts[-1], *arguments)

    def prepare(qkv: Array) -> tuple[Array, History, Pages]:
        queries, new = jnp.split(packed.turned(qkv, balance), [qkv.shape[1] - 2 * kv_heads], axis=1)
        queries, new = queries.reshape(len(qkv), kv_heads, -1, width), new.reshape(len(qkv), 2, kv_heads, width)
        codes = History.of(*softmax.to_codes(new, pages.bits, dtype), pages.bits)
        return (
            softmax.prepared(queries, scores, shapes.operand(dtype)),
            codes,
            Pages.of(*softmax.to_store(new, dtype, None)),
        )

    queries, codes, unrounded = by_tokens(prepare, qkv)
    history, recent = _written(pages.history, places, codes), _written(pages.recent, others, unrounded)
    places = places._replace(housed=places.housed & others.housed)
    earlier = _sweep(shapes, Reach.HISTORY, queries, history, ragged, places, scores, None)
    by_blocks = dataclasses.replace(shapes, span=packed.BLOCK)
    later = _sweep(by_blocks, Reach.RECENT, queries, recent, beside, places, scores, sinks)
    out = by_tokens(lambda a, b: softmax.turned_back(a.merge(b).result()), earlier, later).reshape(count, -1, width)
    return jnp.where(places.housed[:, None, None], out, jnp.nan), Packed(history, recent, pages.bits)


def _written(pages: Pool, places: Places, new: Pool) -> Pool:
    return jax.tree.map(lambda old, new: old.at[places.page, places.slot].set(new, mode="drop"), pages, new)


def _sweep(
    shapes: Shapes,
    reach: Reach,
    queries: Array,
    pages: Pages | History,
    ragged: Ragged,
    places: Places,
    scores: Scores,
    sinks: Array | None,
) -> Any:
    """Each token's result, `[tokens, kv_heads, group, value_dim]`; or its `Partial`, if the pages hold only a part."""
    (count, kv_heads, group, head_dim), page_size = queries.shape, jax.tree.leaves(pages)[0].shape[1]
    tiles, value_dim = _Tiles.of(shapes, ragged, places, scores, reach), scores.latent or head_dim
    turns = lax.optimization_barrier((tiles.end[-1] + shapes.pairs - 1) // shapes.pairs)

    def gather(page: Array, slot: Array, tokens: Array, sinks: Array | None) -> tuple[Any, Array, Array | None]:
        return jax.tree.map(lambda x: x[page, slot], pages), queries[tokens], softmax.in_base_two(sinks)

    def turn(index: Array, state: tuple[Partial, Any]) -> tuple[Partial, Any]:
        running, out = state
        pair = index * shapes.pairs + jnp.arange(shapes.pairs, dtype=jnp.int32)
        number = jnp.sum(pair[:, None] >= tiles.end[None, :-1], axis=1, dtype=jnp.int32)
        own = jax.tree.map(lambda x: x[number], tiles)
        span = own.low // shapes.span + pair - own.start
        if own.adds_zero is not None:
            is_extra = pair < own.start + own.adds_zero
            span = jnp.where(is_extra, 0, span - own.adds_zero)
            own = own._replace(low=jnp.where(is_extra, 0, own.low), high=jnp.where(is_extra, 0, own.high))
        at = (span * shapes.span)[:, None] + jnp.arange(shapes.span, dtype=jnp.int32)[None]
        # Slots that the tile does not see may hold NaN, so the nearest that it does see is read in their place.
        seen = jnp.clip(at, own.low[:, None], jnp.maximum(own.high[:, None], 0))
        indices = ragged.page_table[own.sequence[:, None], seen // page_size], seen % page_size, own.tokens
        held, asking, logits = apart(shapes, turns, gather, *indices, sinks)  # it is slow with its indices fused in
        both = held.widened(head_dim, queries.dtype)
        keys, values = (both[:, :, side].swapaxes(1, 2) for side in (0, -1))
        by_head = asking.swapaxes(1, 2).reshape(shapes.pairs, kv_heads, -1, head_dim)
        given = lax.optimization_barrier(
            (by_head, keys, values[..., :value_dim], jnp.repeat(own.positions, group, axis=1), at)
        )
        partials = lax.optimization_barrier(jax.vmap(functools.partial(_attend, reach, scores))(*given))
        merged, sunk = [], None
        if logits is not None:
            by_row = jnp.tile(logits.reshape(kv_heads, group, 1), (1, shapes.queries, 1))
            sunk = lax.optimization_barrier(jax.vmap(lambda own: Partial.of_sinks(own, value_dim))(by_row))
        for place in range(shapes.pairs):
            partial, begins = Partial(*(x[place] for x in partials)), pair[place] == own.start[place]
            opening = partial if sunk is None else sunk.merge(partial)
            running = jax.tree.map(functools.partial(jnp.where, begins), opening, running.merge(partial))
            merged.append(running.result() if reach is Reach.ALL else running)

        def store(out: Array, *parts: Array) -> Array:
            results = jnp.stack(parts).reshape(shapes.pairs, kv_heads, -1, group, out.shape[-1]).swapaxes(1, 2)
            return out.at[jnp.where((pair == own.end - 1)[:, None], own.tokens, count)].set(results, mode="drop")

        return running, jax.tree.map(store, out, *merged)

    empty = jax.vmap(lambda: Partial.empty(shapes.queries * group, value_dim), axis_size=kv_heads)()
    out = Partial(*(x.reshape(count, kv_heads, group, -1) for x in Partial.empty(count * kv_heads * group, value_dim)))
    return repeat(turns, turn, (empty, out.sums if reach is Reach.ALL else out))[1]


def _attend(
    reach: Reach, scores: Scores, queries: Array, keys: Array, values: Array, positions: Array, at: Array
) -> Partial:
    """One pair's softmax, for each key head."""
    visible = (at[None] <= positions[:, None]) & (at[None] >= softmax.oldest_visible(positions, scores)[:, None])
    visible = reach.narrowed(visible, at[None], positions[:, None])
    empty = Partial.empty(queries.shape[1], values.shape[2])
    return jax.vmap(functools.partial(empty.advance, visible=visible, cap=scores.cap))(queries, keys, values)
