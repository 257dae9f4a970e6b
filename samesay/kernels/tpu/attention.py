"""Ragged paged attention.

The flat axis of tokens is cut into blocks, and an item is the part of one sequence that lies in one block. It goes
through that sequence's keys SPAN positions at a time, counted from position 0. While one span is computed, the pages of
the next are on their way from HBM: the program's own, or the first of the next program.

Scalar memory is small, so a row of the page table is cut into pieces, and an item has a program for each piece that it
sees. Each carries on the softmax where the last left it, so the cuts change no bit.

Programs run one after another on one core, so there is nothing to gain from giving a long context to several.

Heads narrower than a line are taken as many at a time as fill it, with each query zero outside its own head's lanes.
A latent's values are the first strips of its key.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from samesay.kernels import softmax
from samesay.kernels.interface import Ragged, Scores
from samesay.kernels.padding import pad_axis, round_up
from samesay.kernels.pallas import words
from samesay.kernels.segments import owners
from samesay.kernels.softmax import Partial
from samesay.kernels.tpu import paging
from samesay.kernels.tpu.launch import LANES, launch
from samesay.kernels.tpu.paging import Geometry, Pages

_SPAN = 256
_PIECE = 2 * _SPAN  # entries of the page table. With pages of any size, they hold a whole number of spans.
_ROWS, _FEW_ROWS = 128, 16  # of queries in a block, and in the part of one that is enough to decode


@dataclasses.dataclass(frozen=True)
class _Plan:
    geometry: Geometry
    scores: Scores
    group: int  # rows of queries for each token and wide head
    table_width: int
    one_height: bool  # a whole block is computed even for one token

    @property
    def tokens(self) -> int:
        """In a block."""
        return max(8, _ROWS // self.group // 8 * 8)

    @property
    def few_rows(self) -> int:
        """The part of a block that is enough to decode. With a latent it has room for all of a token's heads."""
        whole = round_up(self.group + 7, 8) if self.group % 8 else self.group  # it starts at a multiple of 8
        return max(_FEW_ROWS, whole) if self.scores.latent else _FEW_ROWS

    def value_width(self, width: int) -> int:
        """Of the results, for wide heads of this width."""
        return round_up(self.scores.latent or width, LANES)

    @property
    def pages(self) -> int:
        """The most that a span can touch."""
        size = self.geometry.page_size
        return pl.cdiv(_SPAN, size) + (_SPAN % size != 0)

    @property
    def pieces(self) -> int:
        """In a row of the page table."""
        return pl.cdiv(self.table_width, _PIECE)

    @property
    def piece_positions(self) -> int:
        return _PIECE * self.geometry.page_size

    def seen(self, position: Array, size: Array) -> tuple[Array, Array]:
        """The first and the last position that `size` tokens from `position` on see."""
        high = jnp.minimum(position + size, self.table_width * self.geometry.page_size) - 1
        return jnp.minimum(softmax.oldest_visible(position, self.scores), high), high


class _Items(NamedTuple):
    """What each program works on."""

    of_program: Int[Array, " programs"]
    block: Int[Array, " items"]
    sequence: Int[Array, " items"]
    first: Int[Array, " items"]  # token, within the block
    size: Int[Array, " items"]  # in tokens
    position: Int[Array, " items"]  # of the first
    skew: Int[Array, " items"]  # added to a program's number, it gives the program's piece

    @classmethod
    def of(cls, plan: _Plan, ragged: Ragged, tokens: int) -> tuple["_Items", Array]:
        """The items, and how many programs are real. There is always one more than that."""
        starts, stops, most = ragged.starts[:-1], ragged.starts[1:], plan.tokens
        each = jnp.where(stops > starts, (stops - 1) // most - starts // most + 1, 0)
        items = pl.cdiv(tokens, most) + len(each)
        bounds, sequence, nth = owners(each, items)
        block = starts[sequence] // most + nth
        first, stop = jnp.maximum(starts[sequence], block * most), jnp.minimum(stops[sequence], (block + 1) * most)
        position = jnp.maximum(ragged.lengths[sequence] - (stops[sequence] - first), 0)
        low, high = (x // plan.piece_positions for x in plan.seen(position, stop - first))
        pieces = jnp.where(jnp.arange(items, dtype=jnp.int32) < bounds[-1], high - low + 1, 0)
        programs, of_program, _ = owners(pieces, items * plan.pieces)
        block = jnp.minimum(block, (tokens - 1) // most)
        return cls(of_program, block, sequence, first % most, stop - first, position, low - programs[:-1]), programs[-1]


def attention(
    qkv: Array,
    pages: Pages,
    ragged: Ragged,
    scores: Scores,
    sinks: Array | None,
    dtype: str,
    one_height: bool,
    interpret: Any,
) -> tuple[Array, Pages]:
    geometry, (tokens, _, head_dim) = pages.geometry, qkv.shape
    heads = qkv.shape[1] - scores.sides * geometry.kv_heads
    places = ragged.places(tokens, len(pages.lines), geometry.page_size)
    new = softmax.to_store(qkv[:, heads:].reshape(tokens, scores.sides, -1, head_dim), geometry.dtype, scores.latent)
    pages = paging.write(pages, places, *new, interpret)

    lanes, group = geometry.head_lanes, heads // geometry.kv_heads
    side_by_side = max(1, LANES // lanes)
    plan = _Plan(geometry, scores, side_by_side * group, ragged.page_table.shape[1], one_height)
    own_lanes = np.eye(side_by_side, dtype=bool)[None, None, :, None, :, None]
    queries = pad_axis(pad_axis(qkv[:, :heads], 1, plan.group), 2, lanes)
    grouped = queries.reshape(tokens, -1, side_by_side, group, 1, lanes)
    wide = pad_axis(jnp.where(own_lanes, grouped, 0), 0, plan.tokens).swapaxes(0, 1)
    if (sinks := softmax.in_base_two(sinks)) is not None:  # for each row of a block
        sinks = jnp.tile(pad_axis(sinks, 0, plan.group).reshape(len(wide), -1, 1), (1, plan.tokens, 1))
    attended = _launch(plan, wide.reshape(len(wide), -1, side_by_side * lanes), sinks, pages, ragged, interpret)
    attended = attended.reshape(*wide.shape[:-1], -1).swapaxes(0, 1)[:tokens]
    own = jnp.stack([attended[:, :, index, :, index] for index in range(side_by_side)], axis=2)
    attended = own.reshape(tokens, -1, own.shape[-1])[:, :heads, : scores.latent or head_dim]
    return jnp.where(places.housed[:, None, None], attended, jnp.nan).astype(dtype), pages


class _Scratch(NamedTuple):
    lines: Any  # two buffers of pages: one being read, and one being filled
    scales: Any
    slot_scales: Any  # for each slot of the buffer being read, the line that holds its scales
    done: Any  # a semaphore for each buffer
    turn: Any  # which buffer the next span goes through
    state: Partial  # for each wide head


def _launch(plan: _Plan, queries: Array, sinks: Array | None, pages: Pages, ragged: Ragged, interpret: Any) -> Array:
    wide_heads, all_rows, width = queries.shape
    rows, page_size = plan.tokens * plan.group, plan.geometry.page_size
    items, count = _Items.of(plan, ragged, all_rows // plan.group)
    table = pad_axis(ragged.page_table, 1, _PIECE).reshape(-1, 1, _PIECE)
    value_width = plan.value_width(width)

    def block(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((wide_heads, rows, width), lambda at, items: (0, items.block[items.of_program[at]], 0))

    def table_piece(ahead: int) -> pl.BlockSpec:
        def index(program: Array, items: _Items) -> tuple[Array | int, ...]:
            item = items.of_program[program + ahead]
            piece = jnp.clip(program + ahead + items.skew[item], 0, plan.pieces - 1)
            return items.sequence[item] * plan.pieces + piece, 0, 0

        return pl.BlockSpec((None, 1, _PIECE), index, memory_space=pltpu.SMEM)

    scaled = pages.scales is not None
    scratch: Any = _Scratch(
        pltpu.VMEM((2, plan.pages * pages.lines.shape[1], LANES), jnp.int32),
        None if pages.scales is None else pltpu.VMEM((2, plan.pages, *pages.scales.shape[1:]), jnp.int32),
        pltpu.VMEM((plan.pages * page_size, LANES), jnp.int32) if scaled else None,
        pltpu.SemaphoreType.DMA((2,)),
        pltpu.SMEM((1,), jnp.int32),
        Partial(*(pltpu.VMEM((wide_heads, rows, size), jnp.float32) for size in (1, 1, value_width))),
    )
    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    whole = None if sinks is None else pl.BlockSpec(sinks.shape, lambda *_: (0, 0, 0))
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(count,),
        in_specs=[[table_piece(0), table_piece(1)], block(width), whole, jax.tree.map(lambda _: anywhere, pages)],
        out_specs=block(value_width),
        scratch_shapes=[scratch],
    )
    result = jax.ShapeDtypeStruct((wide_heads, all_rows, value_width), jnp.float32)
    call = launch(functools.partial(_kernel, plan), result, grid, name="attention", interpret=interpret)
    return call(items, [table, table], queries, sinks, pages)


@dataclasses.dataclass(frozen=True)
class _History:
    """The keys and values that one item sees: positions `low` to `high`. A program reads those in its `piece`."""

    plan: _Plan
    table: Any  # that piece
    pages: Pages
    scratch: _Scratch
    low: Array
    high: Array
    piece: Array

    @classmethod
    def of(cls, plan: _Plan, items: _Items, program: Array, table: Any, pages: Pages, scratch: _Scratch) -> "_History":
        item = items.of_program[program]
        low, high = plan.seen(items.position[item], items.size[item])
        return cls(plan, table, pages, scratch, low, high, program + items.skew[item])

    @property
    def opens(self) -> Array:
        """Whether this is the item's first program."""
        return lax.div(self.low, self.plan.piece_positions) == self.piece

    @property
    def closes(self) -> Array:
        """Whether this is the item's last program."""
        return lax.div(self.high, self.plan.piece_positions) == self.piece

    @property
    def spans(self) -> tuple[Array, Array]:
        each = self.plan.piece_positions // _SPAN
        first, end = lax.div(self.low, _SPAN), lax.div(self.high, _SPAN) + 1
        return jnp.maximum(first, self.piece * each), jnp.minimum(end, (self.piece + 1) * each)

    def start(self, span: Array, buffer: Array) -> None:
        self._each_page(span, lambda *place: [copy.start() for copy in self._copies(buffer, *place)])

    def wait(self, span: Array, buffer: Array) -> None:
        """A buffer's copies share a semaphore, so none is known to have landed until all are waited for."""
        self._each_page(span, lambda *place: [copy.wait() for copy in self._copies(buffer, *place)])
        if self.pages.scales is not None:
            self._each_page(span, lambda _, place: self._spread_scales(buffer, place))

    def read(self, span: Array, buffer: Array, strips: range) -> list[Array]:
        """The keys and the values in these strips, `[_SPAN, width]`. They are zero outside `low` to `high`."""
        geometry, start = self.plan.geometry, span * _SPAN
        skipped = lax.rem(start, geometry.page_size) if _SPAN % geometry.page_size else 0
        at, lane = (lax.broadcasted_iota(jnp.int32, (_SPAN, LANES), axis) for axis in (0, 1))
        at += start
        held = (at >= self.low) & (at <= self.high)

        @functools.cache
        def line(index: int) -> Array:
            rows = pl.ds(skipped * geometry.lines + index, _SPAN, geometry.lines)
            return jnp.where(held, self.scratch.lines[buffer, rows, :], 0)

        @functools.cache
        def scale(head: int, side: int) -> Array:
            own = lax.rem(lax.rem(at, geometry.page_size), geometry.scaled_slots) * geometry.kv_heads + head
            scales = words.half(self.scratch.slot_scales[pl.ds(skipped, _SPAN), :], side)
            return jnp.where(held & (lane == own), scales, 0).sum(axis=1, keepdims=True)

        def one(strip: int, side: int) -> Array:
            index, part = divmod(geometry.sides * strip + side, geometry.per_word)
            values = paging.strip(line(index), part, geometry)
            if self.pages.scales is not None:
                left, right = (min((strip * LANES + x) // geometry.head_lanes, geometry.kv_heads - 1) for x in (0, 64))
                values *= (
                    scale(left, side) if left == right else jnp.where(lane < 64, scale(left, side), scale(right, side))
                )
            return values.astype(softmax.operand_type(geometry.dtype))

        keys, latent = [one(strip, 0) for strip in strips], self.plan.scores.latent
        values = keys[: pl.cdiv(latent, LANES)] if latent else [one(strip, 1) for strip in strips]
        return [jnp.concatenate(keys, axis=1), jnp.concatenate(values, axis=1)]

    def _each_page(self, span: Array, action: Callable[[Array, Array], object]) -> None:
        """Calls `action` with each page's index in the table, and its place in a buffer."""
        start, size = span * _SPAN, self.plan.geometry.page_size
        first, last = jnp.maximum(start, self.low), jnp.minimum(start + _SPAN - 1, self.high)

        @pl.loop(lax.div(first, size), lax.div(last, size) + 1)
        def _(index: Array) -> None:
            action(index, index - lax.div(start, size))

    def _copies(self, buffer: Array, index: Array, place: Array) -> list[Any]:
        pages, scratch, (num_pages, height, _) = self.pages, self.scratch, self.pages.lines.shape
        page = jnp.clip(self.table[0, index - self.piece * _PIECE], 0, num_pages - 1)
        pairs = [(pages.lines.at[page], scratch.lines.at[buffer, pl.ds(place * height, height)])]
        if pages.scales is not None:
            pairs.append((pages.scales.at[page], scratch.scales.at[buffer, place]))
        return [pltpu.make_async_copy(source, target, scratch.done.at[buffer]) for source, target in pairs]

    def _spread_scales(self, buffer: Array, place: Array) -> None:
        size, in_line = self.plan.geometry.page_size, self.plan.geometry.scaled_slots
        for line, slot in enumerate(range(0, size, in_line)):
            slots, scales = min(in_line, size - slot), self.scratch.scales[buffer, place, pl.ds(line, 1), :]
            self.scratch.slot_scales[pl.ds(place * size + slot, slots), :] = jnp.broadcast_to(scales, (slots, LANES))


def _kernel(
    plan: _Plan, items: _Items, tables: list[Any], queries: Any, sinks: Any, pages: Pages, out: Any, scratch: _Scratch
) -> None:
    program, last = pl.program_id(0), pl.num_programs(0) - 1
    item = items.of_program[program]
    history, following = (_History.of(plan, items, program + i, tables[i], pages, scratch) for i in (0, 1))
    (first_span, end_span), (wide_heads, all_rows, width) = history.spans, queries.shape
    first_row, end_row = items.first[item] * plan.group, (items.first[item] + items.size[item]) * plan.group

    @pl.when(program == 0)
    def _() -> None:
        scratch.turn[0] = 0
        history.start(first_span, jnp.int32(0))

    def attend(start: Array | int, height: int) -> None:
        """For `height` rows from `start`. Those of other sequences are computed too, and not stored."""
        rows, row = pl.ds(start, height), start + lax.broadcasted_iota(jnp.int32, (height, 1), 0)
        position = items.position[item] - items.first[item] + lax.div(row, plan.group)

        @pl.when(history.opens)
        def _() -> None:
            for head in range(wide_heads):
                first = (
                    Partial.empty(height, out.shape[2])
                    if sinks is None
                    else Partial.of_sinks(sinks[head, rows, :], out.shape[2])
                )
                for ref, value in zip(scratch.state, first, strict=True):
                    ref[head, :height] = value

        @pl.loop(first_span, end_span)
        def _(span: Array) -> None:
            buffer = scratch.turn[0]
            scratch.turn[0] = other = 1 - buffer
            pl.when(span + 1 < end_span)(lambda: history.start(span + 1, other))
            pl.when((span + 1 == end_span) & (program < last))(lambda: following.start(following.spans[0], other))
            history.wait(span, buffer)
            at = span * _SPAN + lax.broadcasted_iota(jnp.int32, (1, _SPAN), 1)
            visible = (at <= position) & (at >= softmax.oldest_visible(position, plan.scores))
            for head in range(wide_heads):
                keys, values = history.read(span, buffer, range(head * width // LANES, (head + 1) * width // LANES))
                own = softmax.prepared(queries[head, rows, :], plan.scores, keys.dtype)
                state = Partial(*(ref[head, :height] for ref in scratch.state))
                for ref, value in zip(
                    scratch.state, state.advance(own, keys, values, visible, plan.scores.cap), strict=True
                ):
                    ref[head, :height] = value

        @pl.when(history.closes)
        def _() -> None:
            for head in range(wide_heads):
                result = Partial(*(ref[head, :height] for ref in scratch.state)).result()
                out[head, rows, :] = jnp.where((row >= first_row) & (row < end_row), result, out[head, rows, :])

    if plan.one_height:
        attend(0, all_rows)
        return
    start = pl.multiple_of(jnp.minimum(first_row & -8, all_rows - plan.few_rows), 8)
    lax.cond(end_row <= start + plan.few_rows, lambda: attend(start, plan.few_rows), lambda: attend(0, all_rows))
