"""Ragged paged attention, split along the keys at fixed places.

A program takes a tile of queries: neighbouring tokens of one sequence, with all the heads that share one key head. It
gathers SPAN positions at a time through the page table, so any page size gives the same numbers.

Runs of positions are dealt round to STRANDS strands, by position alone. Each strand has a softmax of its own, and the
strands are merged in order. In a small step they go to different programs and a second kernel merges them
(flash-decoding); in a large one a program does them in turn. The arithmetic and the tile's shape are the same.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Int, Int32, Shaped

from samesay.kernels import slots, softmax
from samesay.kernels.gpu.launch import across, down, launch
from samesay.kernels.interface import Ragged, Scores
from samesay.kernels.padding import power_of_two
from samesay.kernels.pallas import words
from samesay.kernels.softmax import Partial

ROWS = 64  # in a tile, so also the most query heads that can share a key head
_RUN, _STRANDS = 256, 16
_MOST_SPREAD_TOKENS, _ENOUGH_PROGRAMS = 64, 1024


class Pages(NamedTuple):
    """int8 is held two to an int16. Pallas gives an array under 4 GiB signed 32-bit offsets, too few for its bytes."""

    values: Shaped[Array, "pages page_size 2 kv_heads width"]
    scales: Int32[Array, "pages page_size kv_heads"] | None  # for int8: the key's and the value's, in one word

    @classmethod
    def of(cls, values: Array, scales: Array | None) -> "Pages":
        if scales is None:
            return cls(values, None)
        return cls(values.view(jnp.int16), words.join(scales.view(jnp.uint16).swapaxes(-1, -2), 16))

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype if self.scales is None else jnp.dtype(jnp.int8)


def to_pages(stored: Array) -> Pages:
    return Pages.of(*slots.split(stored))


def from_pages(pages: Pages, head_dim: int) -> Array:
    if pages.scales is None:
        return slots.join(pages.values, None)
    return slots.join(
        pages.values.view(jnp.int8), words.split(pages.scales, 16).astype(jnp.uint16).view(jnp.bfloat16).swapaxes(2, 3)
    )


class _Tiles(NamedTuple):
    sequence: Int[Array, " tiles"]
    first: Int[Array, " tiles"]  # token
    size: Int[Array, " tiles"]  # in tokens; 0 or less for a tile that this step has no use for

    @classmethod
    def of(cls, ragged: Ragged, tokens: int, most: int) -> "_Tiles":
        """The latest tokens come first: they have the most keys, and the short tiles then fill the gaps."""
        each = (ragged.starts[1:] - ragged.starts[:-1] + most - 1) // most
        ends = jnp.cumsum(each, dtype=jnp.int32)
        tile = ends[-1] - 1 - jnp.arange(min(tokens, (tokens - 1) // most + len(each)), dtype=jnp.int32)
        sequence = jnp.sum(tile[:, None] >= ends[None, :-1], axis=1, dtype=jnp.int32)
        first = ragged.starts[sequence] + (tile - (ends - each)[sequence]) * most
        return cls(sequence, first, jnp.where(tile < 0, 0, jnp.minimum(ragged.starts[sequence + 1] - first, most)))


@dataclasses.dataclass(frozen=True)
class _Plan:
    scores: Scores
    group: int
    span: int  # positions in a turn of the loop
    ways: int | None  # how many programs share a tile's strands; None if one does them all, and merges them


def attention(
    qkv: Array, pages: Pages, ragged: Ragged, scores: Scores, dtype: str, interpret: bool
) -> tuple[Array, Pages]:
    num_pages, page_size, _, kv_heads, _ = pages.values.shape
    tokens, head_dim, heads = len(qkv), qkv.shape[2], qkv.shape[1] - 2 * kv_heads
    places = ragged.places(tokens, num_pages, page_size)
    new = Pages.of(*softmax.to_store(qkv[:, heads:].reshape(tokens, 2, kv_heads, head_dim), pages.dtype))
    pages = jax.tree.map(lambda old, new: old.at[places.page, places.slot].set(new, mode="drop"), pages, new)

    positions = jnp.where(places.housed, places.position, -1)
    tiles = _Tiles.of(ragged, tokens, ROWS // (heads // kv_heads))
    ways = min(_STRANDS, power_of_two(pl.cdiv(_ENOUGH_PROGRAMS, len(tiles.first) * kv_heads)))
    line = head_dim * softmax.operand_type(pages.dtype).itemsize
    plan = _Plan(
        scores,
        heads // kv_heads,
        16 if pages.dtype == jnp.float32 else min(64, 16384 // line),
        ways if tokens <= _MOST_SPREAD_TOKENS else None,
    )
    result = jax.ShapeDtypeStruct((tokens, heads, head_dim), dtype)
    partials = [jax.ShapeDtypeStruct((_STRANDS, tokens, heads, n), jnp.float32) for n in (1, 1, head_dim)]
    call = launch(
        functools.partial(_attend, plan),
        [partials if plan.ways else result],
        (len(tiles.first), kv_heads, plan.ways or 1),
        name="attention",
        interpret=interpret,
        warps=8 if line > 256 else 4,
        stages=3,
    )
    [attended] = call(tiles, positions, ragged.page_table, qkv, pages)
    if plan.ways:
        merge = launch(_merge, result, (tokens, heads), name="attention_merge", interpret=interpret, warps=1)
        attended = merge(positions, attended)
    return attended, pages


def _strands_in_use(position: Array) -> Array:
    return jnp.minimum(lax.div(position + _RUN, _RUN), _STRANDS)


def _attend(plan: _Plan, tiles: _Tiles, positions: Any, table: Any, qkv: Any, pages: Pages, out: Any) -> None:
    tile, kv_head, way = (pl.program_id(axis) for axis in range(3))
    head_dim, operand = qkv.shape[2], softmax.operand_type(pages.dtype)
    sequence, first, count = (ref[tile] for ref in tiles)
    offset = lax.div(down(ROWS), plan.group)
    token, head, used = first + offset, kv_head * plan.group + lax.rem(down(ROWS), plan.group), offset < count
    wide, dims = jnp.broadcast_to(used, (ROWS, head_dim)), across(head_dim)
    position = plt.load(positions.at[token], mask=used, other=-1)
    oldest = softmax.oldest_visible(position, plan.scores)
    low, high = jnp.where(position < 0, 2**30, oldest).min(), position.max()

    def strand(queries: Array, number: Array) -> Partial:
        run, lap = _RUN // plan.span, _RUN // plan.span * _STRANDS

        def turns_before(span: Array) -> Array:
            return lax.div(span, lap) * run + jnp.clip(lax.rem(span, lap) - number * run, 0, run)

        def turn(index: Array, state: Partial) -> Partial:
            start = (lax.div(index, run) * lap + number * run + lax.rem(index, run)) * plan.span
            keys, values = _gather(pages, table, sequence, kv_head, start + down(plan.span), low, high)
            at = start + across(plan.span)
            visible = (at <= position) & (at >= oldest) if plan.scores.window else at <= position
            return state.advance(queries, keys, values, visible, plan.scores.cap)

        turns = turns_before(lax.div(low, plan.span)), turns_before(lax.div(high, plan.span) + 1)
        return lax.fori_loop(*turns, turn, Partial.empty(ROWS, head_dim))

    @pl.when((way < _strands_in_use(high)) if plan.ways else count > 0)
    def _() -> None:
        queries = softmax.prepared(plt.load(qkv.at[token, head, dims], mask=wide, other=0), plan.scores, operand)
        if not plan.ways:
            start = Partial.empty(ROWS, head_dim)
            total = lax.fori_loop(0, _strands_in_use(high), lambda n, total: total.merge(strand(queries, n)), start)
            plt.store(out.at[token, head, dims], total.result().astype(out.dtype), mask=wide)
            return

        @pl.loop(way, _strands_in_use(high), step=plan.ways)
        def _(number: Array) -> None:
            for ref, value in zip(out, strand(queries, number), strict=True):
                index = number, token, head, across(value.shape[1])
                plt.store(ref.at[index], value, mask=jnp.broadcast_to(used, value.shape))


def _gather(pages: Any, table: Any, sequence: Array, kv_head: Array, at: Array, low: Array, high: Array) -> list[Array]:
    """The keys and the values at a column of positions. Outside `low` to `high` nothing is read, and they are 0."""
    num_pages, page_size, _, _, width = pages.values.shape
    held = (at >= low) & (at <= high)
    page = plt.load(table.at[sequence, lax.div(at, page_size)], mask=held, other=0)
    page, slot, mask = (
        jnp.clip(page, 0, num_pages - 1),
        lax.rem(at, page_size),
        jnp.broadcast_to(held, (len(at), width)),
    )
    pair = [plt.load(pages.values.at[page, slot, side, kv_head, across(width)], mask=mask, other=0) for side in (0, 1)]
    if pages.scales is None:
        return pair
    scales = plt.load(pages.scales.at[page, slot, kv_head], mask=held, other=0)
    return [
        _bytes(x).astype(jnp.bfloat16) * words.half(scales, side).astype(jnp.bfloat16) for side, x in enumerate(pair)
    ]


def _bytes(pairs: Array) -> Array:
    return jnp.stack([pairs.astype(jnp.int8), (pairs >> 8).astype(jnp.int8)], axis=-1).reshape(len(pairs), -1)


def _merge(positions: Any, partials: list[Any], out: Any) -> None:
    token, head = pl.program_id(0), pl.program_id(1)
    in_use = _strands_in_use(positions[token])
    total = empty = Partial.empty(1, out.shape[2])
    for number in range(_STRANDS):  # unrolled, so that all the loads are in flight at once
        loaded = [
            plt.load(ref.at[number, token, head, across(x.shape[1])], mask=jnp.full(x.shape, number < in_use), other=x)
            for ref, x in zip(partials, empty, strict=True)
        ]
        total = total.merge(Partial(*loaded))
    out[token, pl.ds(head, 1), :] = total.result().astype(out.dtype)
