"""Ragged paged attention, split along the keys at fixed places.

A program takes a tile of queries: neighbouring tokens of one sequence, with all the heads that share one key head. It
gathers SPAN positions at a time through the page table, so any page size gives the same numbers.

Runs of positions are dealt round to STRANDS strands, by position alone. Each strand has a softmax of its own, and the
strands are merged in order. Either they go to different programs and a second kernel merges them (flash-decoding), or
one program does them in turn: `schedule.py` chooses for each tile. The arithmetic and the tile's shape are the same.
The first strand starts from any sink.

A head is padded to a power of two as it is loaded, and takes only its own size in the cache. A latent and the rest
of its key are loaded and padded apart, and its heads are dealt out to several programs.

Over a packed cache, a strand goes through its runs in the history and then through those in the recent pages.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Int32, Shaped

from samesay.kernels import slots, softmax
from samesay.kernels.gpu import packing
from samesay.kernels.gpu.launch import across, down, interleaved, launch
from samesay.kernels.gpu.packing import History
from samesay.kernels.gpu.schedule import PLACES, RUN, STRANDS, Programs, schedule
from samesay.kernels.interface import Ragged, Scores
from samesay.kernels.packed import Packed
from samesay.kernels.padding import power_of_two
from samesay.kernels.pallas import words
from samesay.kernels.products import dot
from samesay.kernels.softmax import Partial, Reach

ROWS = 64  # in a tile, so also the most query heads that can share a key head
_WIDE_ROWS = 32  # so that a tile's sums, at 512 for each row, stay in registers
_ENOUGH_PROGRAMS = 1024


class Pages(NamedTuple):
    """int8 is held two to an int16. Pallas gives an array under 4 GiB signed 32-bit offsets, too few for its bytes."""

    values: Shaped[Array, "pages page_size sides kv_heads width"]
    scales: Int32[Array, "pages page_size kv_heads"] | None  # for int8: the key's and the value's, in one word

    @classmethod
    def of(cls, values: Array, scales: Array | None) -> "Pages":
        if scales is None:
            return cls(values, None)
        return cls(values.view(jnp.int16), words.of_scales(scales))

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype if self.scales is None else jnp.dtype(jnp.int8)


def to_pages(stored: Array) -> Pages:
    return Pages.of(*slots.split(stored))


def from_pages(pages: Pages, head_dim: int) -> Array:
    if pages.scales is None:
        return slots.join(pages.values, None)
    return slots.join(pages.values.view(jnp.int8), words.scales_in(pages.scales))


@dataclasses.dataclass(frozen=True)
class _Plan:
    scores: Scores
    rows: int
    group: int  # of query heads in a tile
    width: int  # of a value, padded
    span: int  # positions in a turn of the loop
    merges: bool  # some programs merge their own strands. In a small step none does, which saves registers.
    reaches: tuple[Reach, ...]  # of each pool, in the order in which they are read

    def finished(self, total: Partial, out: Any) -> Array:
        result = total.result()
        return (result if Reach.ALL in self.reaches else softmax.turned_back(result, out.shape[2])).astype(out.dtype)


class _Pool(NamedTuple):
    pages: Any  # `Pages` or a `History`
    table: Any


def attention(
    qkv: Array, pages: Pages, ragged: Ragged, scores: Scores, sinks: Array | None, dtype: str, interpret: bool
) -> tuple[Array, Pages]:
    num_pages, page_size, sides, kv_heads, _ = pages.values.shape
    tokens, head_dim, heads = len(qkv), qkv.shape[2], qkv.shape[1] - sides * kv_heads
    places = ragged.places(tokens, num_pages, page_size)
    new = Pages.of(
        *softmax.to_store(qkv[:, heads:].reshape(tokens, sides, kv_heads, head_dim), pages.dtype, scores.latent)
    )
    pages = jax.tree.map(lambda old, new: old.at[places.page, places.slot].set(new, mode="drop"), pages, new)

    positions, pools = jnp.where(places.housed, places.position, -1), {Reach.ALL: _Pool(pages, ragged.page_table)}
    return _launch(qkv, heads, pools, ragged, positions, scores, sinks, dtype, interpret), pages


def packed_attention(
    qkv: Array,
    pages: Packed,
    ragged: Ragged,
    recent_table: Array,
    balance: Array,
    scores: Scores,
    sinks: Array | None,
    dtype: str,
    interpret: bool,
) -> tuple[Array, Packed]:
    places = ragged.places(len(qkv), *pages.history.words.shape[:2])
    others = dataclasses.replace(ragged, page_table=recent_table).places(len(qkv), *pages.recent.values.shape[:2])
    queries, history, values = packing.write(
        qkv, balance, pages.history, places, pages.recent.values, others, interpret
    )
    recent, positions = Pages(values, None), jnp.where(places.housed & others.housed, places.position, -1)
    pools = {Reach.HISTORY: _Pool(history, ragged.page_table), Reach.RECENT: _Pool(recent, recent_table)}
    attended = _launch(queries, queries.shape[1], pools, ragged, positions, scores, sinks, dtype, interpret)
    return attended, Packed(history, recent, pages.bits)


def _launch(
    qkv: Array,
    heads: int,
    pools: dict[Reach, _Pool],
    ragged: Ragged,
    positions: Array,
    scores: Scores,
    sinks: Array | None,
    dtype: str,
    interpret: bool,
) -> Array:
    """The first `heads` of `qkv` are the queries. The last of the `pools` says what type they are multiplied in."""
    *_, (pages, _) = pools.values()
    (tokens, _, head_dim), kv_heads = qkv.shape, pages.values.shape[3]
    # Wide heads fill an L4's shared memory, so a history's codes need a lower tile, and above 256 no pipeline.
    is_crowded = Reach.HISTORY in pools and head_dim > 128
    is_low = scores.latent or (is_crowded and heads <= _WIDE_ROWS * kv_heads)
    rows, value_dim = _WIDE_ROWS if is_low else ROWS, scores.latent or head_dim
    group, width = min(heads // kv_heads, rows), _padded(value_dim)
    groups = pl.cdiv(heads, group)
    programs, placed = schedule(ragged, tokens, rows // group, scores.window, pl.cdiv(_ENOUGH_PROGRAMS, groups))
    line = width * softmax.operand_type(pages.dtype).itemsize
    span = 16 if pages.dtype == jnp.float32 else min(64, max(16, 16384 // line))
    plan = _Plan(scores, rows, group, width, span, merges=tokens > PLACES, reaches=tuple(pools))
    result = jax.ShapeDtypeStruct((tokens, heads, value_dim), dtype)
    partials = [jax.ShapeDtypeStruct((STRANDS, len(placed), heads, n), jnp.float32) for n in (1, 1, width)]
    attend = launch(
        functools.partial(_attend, plan),
        [partials, result if plan.merges else None],
        (len(programs.first), groups),
        name="attention",
        interpret=interpret,
        warps=8 if line > 256 else 4,
        stages=1 if is_crowded and head_dim > 256 else 2 if scores.latent else 3,
    )
    parts, merged = attend(programs, positions, qkv, softmax.in_base_two(sinks), list(pools.values()))
    merge = launch(
        functools.partial(_merge, plan, not interpret),
        result,
        (len(placed), heads),
        name="attention_merge",
        interpret=interpret,
        warps=1,
        aliases={0: 0} if plan.merges else None,
    )
    return merge(merged, placed, positions, parts)


def _padded(size: int) -> int:
    return max(16, power_of_two(size))


def _strands_in_use(position: Array) -> Array:
    return jnp.minimum(lax.div(position + RUN, RUN), STRANDS)


def _inside(rows: Array, size: int, width: int) -> Array:
    """A mask `width` wide: the first `size` columns of those `rows` that are true."""
    return jnp.broadcast_to(rows, (len(rows), width)) if size == width else rows & (across(width) < size)


def _attend(
    plan: _Plan,
    programs: Programs,
    positions: Any,
    qkv: Any,
    sinks: Any,
    pools: list[_Pool],
    partials: list[Any],
    out: Any,
) -> None:
    program, kv_head = pl.program_id(0), pl.program_id(1)
    sequence, first, count, way, ways, place = (ref[program] for ref in programs)
    offset, latent, head_dim = lax.div(down(plan.rows), plan.group), plan.scores.latent, qkv.shape[2]
    token, head, used = first + offset, kv_head * plan.group + lax.rem(down(plan.rows), plan.group), offset < count
    used = used & (head < qkv.shape[1] - 1) if latent else used
    wide, dims = _inside(used, latent or head_dim, plan.width), across(plan.width)
    parts = [(0, latent), (latent, head_dim - latent)] if latent else [(0, head_dim)]  # of a query: starts and sizes
    position = plt.load(positions.at[token], mask=used, other=-1)
    oldest = softmax.oldest_visible(position, plan.scores)
    low, high = jnp.where(position < 0, 2**30, oldest).min(), position.max()
    earliest = jnp.where(position < 0, 2**30, position).min()

    def sweep(queries: list[Array], number: Array, reach: Reach, pool: _Pool, opening: Partial) -> Partial:
        """Carries a strand's softmax on through one pool."""
        run, lap = RUN // plan.span, RUN // plan.span * STRANDS
        (least, most), adds_zero = reach.bounds(low, earliest, high), reach.adds_zero(low, earliest)

        def turns_before(span: Array) -> Array:
            return lax.div(span, lap) * run + jnp.clip(lax.rem(span, lap) - number * run, 0, run)

        begin, end = turns_before(lax.div(least, plan.span)), turns_before(lax.div(most, plan.span) + 1)

        def turn(index: Array, state: Partial) -> Partial:
            start = (lax.div(index, run) * lap + number * run + lax.rem(index, run)) * plan.span
            start = start if adds_zero is None else jnp.where(index < begin, 0, start)
            column, at = start + down(plan.span), start + across(plan.span)
            held = (column >= least) & (column <= most)
            held = held if adds_zero is None else held | (column == 0)
            visible = (at <= position) & (at >= oldest) if plan.scores.window else at <= position
            visible, slot = reach.narrowed(visible, at, position), _locate(pool, sequence, column, held)
            if not latent:
                whole_keys, values = _gather(pool.pages, *slot, kv_head, held, plan, queries[0].dtype)
                return state.advance(queries[0], whole_keys, values, visible, plan.scores.cap)
            keys = [_load_part(pool.pages.values, (*slot, 0, 0), held, *part) for part in parts]
            own, rest = (dot(*pair, transposed=True) for pair in zip(queries, keys, strict=True))
            return state.weigh(own + rest, keys[0], visible, plan.scores.cap)

        sooner = begin if adds_zero is None else begin - (adds_zero & (number == 0)).astype(jnp.int32)
        return lax.fori_loop(sooner, end, turn, opening)

    def strand(queries: list[Array], number: Array) -> Partial:
        if sinks is None:
            state = Partial.empty(plan.rows, plan.width)
        else:
            own = plt.load(sinks.at[head], mask=(position >= 0) & (number == 0), other=softmax.FLOOR * 2)  # it weighs 0
            state = Partial.of_sinks(own, plan.width)
        for reach, pool in zip(plan.reaches, pools, strict=True):
            state = sweep(queries, number, reach, pool, state)
        return state

    @pl.when(count > 0)
    def _() -> None:
        loaded = [_load_part(qkv, (token, head), used, *part) for part in parts]
        queries = [softmax.prepared(x, plan.scores, softmax.operand_type(pools[-1].pages.dtype)) for x in loaded]

        def add_strand(index: Array, total: Partial | None) -> Partial | None:
            own = strand(queries, number := way + index * ways)

            @pl.when(place >= 0)
            def _() -> None:
                for ref, value in zip(partials, own, strict=True):
                    where = number, place + offset, head, across(value.shape[1])
                    plt.store(ref.at[where], value, mask=jnp.broadcast_to(used, value.shape))

            return None if total is None else total.merge(own)

        strands = lax.div(_strands_in_use(high) - way + ways - 1, ways)
        total = lax.fori_loop(0, strands, add_strand, Partial.empty(plan.rows, plan.width) if plan.merges else None)
        if total is not None:
            plt.store(out.at[token, head, dims], plan.finished(total, out), mask=wide & (place < 0))


def _load_part(array: Any, rows: tuple[Array | int, ...], used: Array, start: int, size: int) -> Array:
    """`size` features from `start` on, padded with 0. Rows that are not `used` are not read."""
    width = _padded(size)
    return plt.load(array.at[(*rows, start + across(width))], mask=_inside(used, size, width), other=0)


def _locate(pool: _Pool, sequence: Array, at: Array, held: Array) -> tuple[Array, Array]:
    """The page and the slot of each of a column of positions."""
    num_pages, page_size = pool.pages[0].shape[:2]
    page = plt.load(pool.table.at[sequence, lax.div(at, page_size)], mask=held, other=0)
    return jnp.clip(page, 0, num_pages - 1), lax.rem(at, page_size)


def _gather(
    pages: Any, page: Array, slot: Array, kv_head: Array, held: Array, plan: _Plan, operand: jnp.dtype
) -> list[Array]:
    """The keys and the values in a column of slots. Those that are not `held` are not read, and are 0."""
    if isinstance(pages, History):
        return _gather_codes(pages, (page, slot, kv_head), held, plan.width // 16, operand)
    width = plan.width if pages.scales is None else plan.width // 2
    mask = _inside(held, pages.values.shape[4], width)
    pair = [plt.load(pages.values.at[page, slot, side, kv_head, across(width)], mask=mask, other=0) for side in (0, 1)]
    if pages.scales is None:
        return pair
    scales = plt.load(pages.scales.at[page, slot, kv_head], mask=held, other=0)
    return [
        _bytes(x).astype(jnp.bfloat16) * words.half(scales, side).astype(jnp.bfloat16) for side, x in enumerate(pair)
    ]


def _gather_codes(history: Any, heads: tuple[Array, ...], held: Array, width: int, operand: jnp.dtype) -> list[Array]:
    """`_gather` from a history, whose planes are padded to `width` words."""
    bits, mask = history.words.shape[3], _inside(held, history.words.shape[4], width)
    planes = [plt.load(history.words.at[(*heads, plane, across(width))], mask=mask, other=0) for plane in range(bits)]
    return packing.widened(planes, plt.load(history.scales.at[heads], mask=held, other=0), operand)


def _bytes(pairs: Array) -> Array:
    return interleaved(pairs.astype(jnp.int8), (pairs >> 8).astype(jnp.int8))


def _merge(
    plan: _Plan, unrolled: bool, merged: Any, placed: Any, positions: Any, partials: list[Any], out: Any
) -> None:
    """`out` starts as `merged`, which holds the results of the tokens that have no place.

    Unrolled, all the loads are in flight at once. An interpreter would only take longer to compile.
    """
    place, head, width = pl.program_id(0), pl.program_id(1), partials[-1].shape[-1]
    token = placed[place]

    @pl.when(token >= 0)
    def _() -> None:
        in_use, empty = _strands_in_use(positions[token]), Partial.empty(1, width)

        def add(total: Partial, number: Array | int) -> Partial:
            loaded = [
                plt.load(ref.at[number, place, head, across(x.size)], mask=jnp.full(x.shape, number < in_use), other=x)
                for ref, x in zip(partials, empty, strict=True)
            ]
            return total.merge(Partial(*loaded))

        if unrolled:
            total = functools.reduce(add, range(STRANDS), empty)
        else:
            total = lax.fori_loop(0, STRANDS, lambda number, total: add(total, number), empty)
        plt.store(out.at[token, head, across(width)], plan.finished(total, out), mask=across(width) < out.shape[2])
