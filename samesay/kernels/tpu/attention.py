"""Ragged paged attention.

The flat axis of tokens is cut into blocks, and an item is the part of one sequence that lies in one block. It goes
through that sequence's keys a span at a time, counted from position 0. While one span is computed, the pages of
the next are on their way from HBM: the program's own, or the first of the next program.

Scalar memory is small, so a row of the page table is cut into pieces, and an item has a program for each piece that it
sees. Each carries on the softmax where the last left it, so the cuts change no bit.

Programs run one after another on one core, so there is nothing to gain from giving a long context to several.

Heads narrower than a line are taken as many at a time as fill it, with each query zero outside its own head's lanes.
A latent's values are the first strips of its key.

A packed cache takes the kernel twice, over its history and over its recent pages, and XLA merges the two softmaxes.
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
from jaxtyping import Array

from samesay.kernels import packed, softmax
from samesay.kernels.interface import Ragged, Scores
from samesay.kernels.packed import Packed
from samesay.kernels.padding import pad_axis
from samesay.kernels.pallas import words
from samesay.kernels.softmax import Partial, Reach
from samesay.kernels.tpu import paging
from samesay.kernels.tpu.launch import LANES, launch
from samesay.kernels.tpu.paging import RUN, Geometry, Pages
from samesay.kernels.tpu.schedule import PIECE, Items, Plan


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
    pages = paging.write(pages, places, len(ragged.lengths), *new, interpret)

    operand = softmax.operand_type(geometry.dtype)
    plan = Plan(geometry, scores, _group(geometry, heads), ragged.page_table.shape[1], one_height, Reach.ALL, operand)
    attended = _launch(plan, *_widened(plan, qkv[:, :heads], sinks), pages, ragged, interpret)
    attended = _narrowed(plan, attended)[:tokens, :heads, : scores.latent or head_dim]
    return jnp.where(places.housed[:, None, None], attended, jnp.nan).astype(dtype), pages


def packed_attention(
    qkv: Array,
    pages: Packed,
    ragged: Ragged,
    recent_table: Array,
    balance: Array,
    scores: Scores,
    sinks: Array | None,
    dtype: str,
    one_height: bool,
    interpret: Any,
) -> tuple[Array, Packed]:
    geometry, (tokens, all_heads, width), sequences = pages.recent.geometry, qkv.shape, len(ragged.lengths)
    heads, beside = all_heads - 2 * geometry.kv_heads, dataclasses.replace(ragged, page_table=recent_table)
    queries, new = jnp.split(packed.turned(lax.optimization_barrier(qkv), balance), [heads], axis=1)
    new, group = new.reshape(tokens, 2, -1, width), _group(geometry, heads)
    places = ragged.places(tokens, len(pages.history.lines), geometry.page_size)
    others = beside.places(tokens, len(pages.recent.lines), geometry.page_size)
    codes, unrounded = softmax.to_codes(new, pages.bits, geometry.dtype), softmax.to_store(new, geometry.dtype, None)
    history = paging.write(pages.history, places, sequences, *codes, interpret)
    recent = paging.write(pages.recent, others, sequences, *unrounded, interpret)

    # A recent span is so short that a second height of tile would save little.
    near = Plan(geometry, scores, group, recent_table.shape[1], True, Reach.RECENT, geometry.dtype)
    far = Plan(history.geometry, scores, group, ragged.page_table.shape[1], one_height, Reach.HISTORY, geometry.dtype)
    wide, sinks = _widened(near, queries, sinks)
    earlier = _launch(far, wide, None, history, ragged, interpret)
    total = earlier.merge(_launch(near, wide, sinks, recent, beside, interpret))
    attended = softmax.turned_back(_narrowed(near, total.result())[:tokens, :heads, :width])
    attended = jnp.where((places.housed & others.housed)[:, None, None], attended, jnp.nan)
    return attended.astype(dtype), Packed(history, recent, pages.bits)


def _group(geometry: Geometry, heads: int) -> int:
    return geometry.side_by_side * heads // geometry.kv_heads


def _widened(plan: Plan, queries: Array, sinks: Array | None) -> tuple[Array, Array | None]:
    """The queries as `[wide_heads, rows, width]`, and the sink of each row of a block."""
    lanes, side_by_side = plan.geometry.head_lanes, plan.geometry.side_by_side
    own_lanes = np.eye(side_by_side, dtype=bool)[None, None, :, None, :, None]
    queries = pad_axis(pad_axis(queries, 1, plan.group), 2, lanes)
    grouped = queries.reshape(len(queries), -1, side_by_side, plan.group // side_by_side, 1, lanes)
    wide = pad_axis(jnp.where(own_lanes, grouped, 0), 0, plan.tokens).swapaxes(0, 1)
    if (sinks := softmax.in_base_two(sinks)) is not None:
        sinks = jnp.tile(pad_axis(sinks, 0, plan.group).reshape(len(wide), -1, 1), (1, plan.tokens, 1))
    return wide.reshape(len(wide), -1, side_by_side * lanes), sinks


def _narrowed(plan: Plan, wide: Array) -> Array:
    """The results as `[tokens, heads, width]`, with each axis still padded."""
    side_by_side, (wide_heads, rows, _) = plan.geometry.side_by_side, wide.shape
    shape = wide_heads, rows // plan.group, side_by_side, plan.group // side_by_side, side_by_side, -1
    attended = wide.reshape(shape).swapaxes(0, 1)
    own = jnp.stack([attended[:, :, index, :, index] for index in range(side_by_side)], axis=2)
    return own.reshape(len(own), -1, own.shape[-1])


class _Scratch(NamedTuple):
    lines: Any  # two buffers of pages: one being read, and one being filled
    scales: Any
    slot_scales: Any  # for each slot of the buffer being read, the line that holds its scales
    done: Any  # a semaphore for each buffer
    turn: Any  # which buffer the next span goes through
    state: Partial  # for each wide head


def _launch(plan: Plan, queries: Array, sinks: Array | None, pages: Pages, ragged: Ragged, interpret: Any) -> Any:
    """Each row's result; or its `Partial`, if the pages hold only a part of what it sees."""
    wide_heads, all_rows, width = queries.shape
    rows, page_size = plan.tokens * plan.group, plan.geometry.page_size
    items, count = Items.of(plan, ragged, all_rows // plan.group)
    table = pad_axis(ragged.page_table, 1, PIECE).reshape(-1, 1, PIECE)
    sizes = 1, 1, plan.value_width(width)
    parts: Any = [jax.ShapeDtypeStruct((wide_heads, all_rows, size), jnp.float32) for size in sizes]
    results = parts[-1] if plan.reach is Reach.ALL else Partial(*parts)

    def block(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((wide_heads, rows, width), lambda at, items: (0, items.block[items.of_program[at]], 0))

    def table_piece(ahead: int) -> pl.BlockSpec:
        def index(program: Array, items: Items) -> tuple[Array | int, ...]:
            item = items.of_program[program + ahead]
            piece = jnp.clip(program + ahead + items.skew[item], 0, plan.pieces - 1)
            return items.sequence[item] * plan.pieces + piece, 0, 0

        return pl.BlockSpec((None, 1, PIECE), index, memory_space=pltpu.SMEM)

    scaled = pages.scales is not None
    scratch: Any = _Scratch(
        pltpu.VMEM((2, plan.pages * pages.lines.shape[1], LANES), jnp.int32),
        None if pages.scales is None else pltpu.VMEM((2, plan.pages, *pages.scales.shape[1:]), jnp.int32),
        pltpu.VMEM((plan.pages * page_size, LANES), jnp.int32) if scaled else None,
        pltpu.SemaphoreType.DMA((2,)),
        pltpu.SMEM((1,), jnp.int32),
        Partial(*(pltpu.VMEM((wide_heads, rows, size), jnp.float32) for size in sizes)),
    )
    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    whole = None if sinks is None else pl.BlockSpec(sinks.shape, lambda *_: (0, 0, 0))
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(count,),
        in_specs=[[table_piece(0), table_piece(1)], block(width), whole, jax.tree.map(lambda _: anywhere, pages)],
        out_specs=[jax.tree.map(lambda x: block(x.shape[2]), results)],
        scratch_shapes=[scratch],
    )
    call = launch(functools.partial(_kernel, plan), [results], grid, name="attention", interpret=interpret)
    return call(items, [table, table], queries, sinks, pages)[0]


@dataclasses.dataclass(frozen=True)
class _Reader:
    """The keys and values that one item sees: positions `low` to `high`. A program reads those in its `piece`."""

    plan: Plan
    table: Any  # that piece
    pages: Pages
    scratch: _Scratch
    low: Array
    high: Array
    piece: Array
    adds_zero: Array | None  # as for `Reach`
    first_page: Array | None

    @classmethod
    def of(cls, plan: Plan, items: Items, program: Array, table: Any, pages: Pages, scratch: _Scratch) -> "_Reader":
        item = items.of_program[program]
        low, high = plan.seen(items.position[item], items.size[item])
        position, first_page = items.position[item], None if items.first_page is None else items.first_page[item]
        adds_zero = plan.reach.adds_zero(softmax.oldest_visible(position, plan.scores), position)
        return cls(plan, table, pages, scratch, low, high, program + items.skew[item], adds_zero, first_page)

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
        """The first and the end of those that this program reads. One before the item's first stands for position 0."""
        each = self.plan.piece_positions // self.plan.span
        first, end = lax.div(self.low, self.plan.span), lax.div(self.high, self.plan.span) + 1
        first, end = jnp.maximum(first, self.piece * each), jnp.minimum(end, (self.piece + 1) * each)
        return first if self.adds_zero is None else first - (self.adds_zero & self.opens).astype(jnp.int32), end

    def extent(self, span: Array) -> tuple[Array, ...]:
        """The position at which a span starts, and the bounds of those that may be read."""
        own = span * self.plan.span, self.low, self.high
        return (
            own if self.adds_zero is None else tuple(jnp.where(own[0] + self.plan.span > self.low, x, 0) for x in own)
        )

    def start(self, span: Array, buffer: Array) -> None:
        self._each_page(span, lambda *place: [copy.start() for copy in self._copies(buffer, *place)])

    def wait(self, span: Array, buffer: Array) -> None:
        """A buffer's copies share a semaphore, so none is known to have landed until all are waited for."""
        self._each_page(span, lambda *place: [copy.wait() for copy in self._copies(buffer, *place)])
        if self.pages.scales is not None:
            self._each_page(span, lambda _, place: self._spread_scales(buffer, place))
        if self.plan.geometry.bits:  # into the order of `Plan.offsets`
            ref, runs = self.scratch.slot_scales, self.plan.span // RUN
            ref[...] = jnp.concatenate([ref[pl.ds(slot, runs, RUN), :] for slot in range(RUN)])

    def read(self, span: Array, buffer: Array, strips: range) -> list[Array]:
        """The keys and the values in these strips, `[span, width]`. They are zero outside its `extent`."""
        geometry, size, (start, low, high) = self.plan.geometry, self.plan.span, self.extent(span)
        skipped = lax.rem(start, geometry.page_size) if size % geometry.page_size else 0
        at, lane = self.plan.offsets((size, LANES), 0) + start, lax.broadcasted_iota(jnp.int32, (size, LANES), 1)
        held = (at >= low) & (at <= high)

        @functools.cache
        def line(index: int) -> Array:
            if geometry.bits:  # any codes are finite, and their scales are masked
                return self.scratch.lines[buffer, pl.ds(index, size // RUN, geometry.lines), :]
            rows = pl.ds(skipped * geometry.lines + index, size, geometry.lines)
            return jnp.where(held, self.scratch.lines[buffer, rows, :], 0)

        @functools.cache
        def scale(head: int, side: int) -> Array:
            own = lax.rem(lax.rem(at, geometry.page_size), geometry.scaled_slots) * geometry.kv_heads + head
            scales = words.half(self.scratch.slot_scales[pl.ds(skipped, size), :], side)
            return jnp.where(held & (lane == own), scales, 0).sum(axis=1, keepdims=True)

        def one(strip: int, side: int) -> Array:
            if geometry.bits:
                values = paging.levels([line(strip * geometry.bits + bit) for bit in range(geometry.bits)], side)
            else:
                index, part = divmod(geometry.sides * strip + side, geometry.per_word)
                values = paging.strip(line(index), part, geometry)
            if self.pages.scales is not None:
                left, right = (min((strip * LANES + x) // geometry.head_lanes, geometry.kv_heads - 1) for x in (0, 64))
                values *= (
                    scale(left, side) if left == right else jnp.where(lane < 64, scale(left, side), scale(right, side))
                )
            return values.astype(self.plan.operand)

        keys, latent = [one(strip, 0) for strip in strips], self.plan.scores.latent
        values = keys[: pl.cdiv(latent, LANES)] if latent else [one(strip, 1) for strip in strips]
        return [jnp.concatenate(keys, axis=1), jnp.concatenate(values, axis=1)]

    def _each_page(self, span: Array, action: Callable[[Array, Array], object]) -> None:
        """Calls `action` with each page's index in the table, and its place in a buffer."""
        (start, low, high), size = self.extent(span), self.plan.geometry.page_size
        first, last = jnp.maximum(start, low), jnp.minimum(start + self.plan.span - 1, high)

        @pl.loop(lax.div(first, size), lax.div(last, size) + 1)
        def _(index: Array) -> None:
            action(index, index - lax.div(start, size))

    def _copies(self, buffer: Array, index: Array, place: Array) -> list[Any]:
        pages, scratch, (num_pages, height, _) = self.pages, self.scratch, self.pages.lines.shape
        entry = index - self.piece * PIECE
        if self.first_page is None:
            page = self.table[0, entry]
        else:
            page = jnp.where(entry < 0, self.first_page, self.table[0, jnp.maximum(entry, 0)])
        page = jnp.clip(page, 0, num_pages - 1)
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
    plan: Plan, items: Items, tables: list[Any], queries: Any, sinks: Any, pages: Pages, out: Any, scratch: _Scratch
) -> None:
    program, last = pl.program_id(0), pl.num_programs(0) - 1
    item = items.of_program[program]
    reader, following = (_Reader.of(plan, items, program + i, tables[i], pages, scratch) for i in (0, 1))
    (first_span, end_span), (wide_heads, all_rows, width) = reader.spans, queries.shape
    first_row, end_row = items.first[item] * plan.group, (items.first[item] + items.size[item]) * plan.group

    @pl.when(program == 0)
    def _() -> None:
        scratch.turn[0] = 0
        reader.start(first_span, jnp.int32(0))

    def attend(start: Array | int, height: int) -> None:
        """For `height` rows from `start`. Those of other sequences are computed too, and not stored."""
        rows, row = pl.ds(start, height), start + lax.broadcasted_iota(jnp.int32, (height, 1), 0)
        position = items.position[item] - items.first[item] + lax.div(row, plan.group)

        @pl.when(reader.opens)
        def _() -> None:
            for head in range(wide_heads):
                size = plan.value_width(width)
                first = Partial.empty(height, size) if sinks is None else Partial.of_sinks(sinks[head, rows, :], size)
                for ref, value in zip(scratch.state, first, strict=True):
                    ref[head, :height] = value

        @pl.loop(first_span, end_span)
        def _(span: Array) -> None:
            buffer = scratch.turn[0]
            scratch.turn[0] = other = 1 - buffer
            pl.when(span + 1 < end_span)(lambda: reader.start(span + 1, other))
            pl.when((span + 1 == end_span) & (program < last))(lambda: following.start(following.spans[0], other))
            reader.wait(span, buffer)
            at = reader.extent(span)[0] + plan.offsets((1, plan.span), 1)
            visible = (at <= position) & (at >= softmax.oldest_visible(position, plan.scores))
            visible = plan.reach.narrowed(visible, at, position)
            for head in range(wide_heads):
                keys, values = reader.read(span, buffer, range(head * width // LANES, (head + 1) * width // LANES))
                own = softmax.prepared(queries[head, rows, :], plan.scores, keys.dtype)
                state = Partial(*(ref[head, :height] for ref in scratch.state))
                for ref, value in zip(
                    scratch.state, state.advance(own, keys, values, visible, plan.scores.cap), strict=True
                ):
                    ref[head, :height] = value

        @pl.when(reader.closes)
        def _() -> None:
            for head in range(wide_heads):
                state = Partial(*(ref[head, :height] for ref in scratch.state))
                for ref, value in [(out, state.result())] if plan.reach is Reach.ALL else zip(out, state, strict=True):
                    ref[head, rows, :] = jnp.where((row >= first_row) & (row < end_row), value, ref[head, rows, :])

    if plan.one_height:
        attend(0, all_rows)
        return
    start = pl.multiple_of(jnp.minimum(first_row & -8, all_rows - plan.few_rows), 8)
    lax.cond(end_row <= start + plan.few_rows, lambda: attend(start, plan.few_rows), lambda: attend(0, all_rows))
