"""The TPU's cache: its layout, and writing to it.

All is in lines of LANES 32-bit words, since only those can be copied from any line to any other. So a page may have
any size. A token's keys, all heads end to end, are cut into strips of LANES, and so are its values. The strips
alternate, key then value, and a line holds as many of them as fit in a word. A latent has only a key's.

A head is padded with zeros to half a strip or to whole strips, so that a kernel never moves it between lanes.

A token's int4 or int3 codes would seldom fill a line. So a history has runs of RUN slots, and a run has as many lines
for each strip as a code has bits. Each lane of those holds one channel's keys and values, as `packed.to_words` does.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int32

from samesay.kernels import packed, slots
from samesay.kernels.interface import Places
from samesay.kernels.padding import pad_axis, round_up
from samesay.kernels.pallas import words
from samesay.kernels.tpu.launch import LANES, launch

RUN = 16


@dataclasses.dataclass(frozen=True)
class Geometry:
    dtype: jnp.dtype
    page_size: int
    kv_heads: int
    head_dim: int
    sides: int = 2  # as for `Scores`
    bits: int = 0  # of a history's codes

    @property
    def per_word(self) -> int:
        return 4 // self.dtype.itemsize

    @property
    def head_lanes(self) -> int:
        return LANES // 2 if self.head_dim <= LANES // 2 and self.sides == 2 else round_up(self.head_dim, LANES)

    @property
    def side_by_side(self) -> int:
        """The heads in a strip."""
        return max(1, LANES // self.head_lanes)

    @property
    def strips(self) -> int:
        return pl.cdiv(self.kv_heads * self.head_lanes, LANES)

    @property
    def lines(self) -> int:
        """The number of lines for each token, or for each run of a history."""
        return self.bits * self.strips or pl.cdiv(self.sides * self.strips, self.per_word)

    @property
    def scaled_slots(self) -> int:
        """How many slots have their scales in one line."""
        return LANES // self.kv_heads


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    lines: Int32[Array, "pages page_lines LANES"]
    scales: Int32[Array, "pages scale_lines LANES"] | None  # for codes: a word for each slot and head
    geometry: Geometry = dataclasses.field(metadata={"static": True})


def to_pages(stored: Array, bits: int = 0) -> Pages:
    """Stored slots in this layout. With `bits`, they are a history's."""
    values, scales = slots.split(stored)
    count, page_size, sides, kv_heads, head_dim = values.shape
    geometry = Geometry(values.dtype, page_size, kv_heads, head_dim, sides, bits)
    grouped = values.reshape(count, -1, RUN, *values.shape[2:]) if bits else values
    lines = _lines(grouped, geometry).reshape(count, -1, LANES)
    if scales is None:
        return Pages(lines, None, geometry)
    whole = pad_axis(words.of_scales(scales), 1, geometry.scaled_slots)
    return Pages(lines, pad_axis(whole.reshape(count, -1, geometry.scaled_slots * kv_heads), 2, LANES), geometry)


def from_pages(pages: Pages, head_dim: int) -> Array:
    geometry, count = pages.geometry, len(pages.lines)
    front, kv_heads = (count, geometry.page_size), geometry.kv_heads
    if geometry.bits:
        planes = pages.lines.reshape(-1, geometry.strips, geometry.bits, LANES)
        strips = packed.from_words(planes.swapaxes(2, 3)).transpose(0, 4, 3, 1, 2).astype(jnp.int8)
    else:
        parts = lax.bitcast_convert_type(pages.lines, geometry.dtype).reshape(*front, -1, LANES, geometry.per_word)
        strips = parts.swapaxes(3, 4).reshape(*front, -1, geometry.sides, LANES)[:, :, : geometry.strips].swapaxes(2, 3)
    values = strips.reshape(*front, geometry.sides, -1, geometry.head_lanes)[..., :kv_heads, :head_dim]
    if pages.scales is None:
        return slots.join(values, None)
    scales = pages.scales[..., : geometry.scaled_slots * kv_heads].reshape(count, -1, kv_heads)[:, : front[1]]
    return slots.join(values, words.scales_in(scales))


def from_history(history: Pages, bits: int, width: int) -> Array:
    return from_pages(history, width)


def write(pages: Pages, places: Places, sequences: int, values: Array, scales: Array | None, interpret: Any) -> Pages:
    """One copy for each token, or each run of a history, straight into its page, and all of them in flight at once."""
    geometry, (num_pages, *_) = pages.geometry, pages.lines.shape
    if geometry.bits:
        *targets, fresh = _rewritten_runs(pages, places, sequences, values)
    else:
        *targets, fresh = places.page, places.slot, _lines(values, geometry)

    def kernel(page: Any, slot: Any, new: Any, _: Any, lines: Any, done: Any) -> None:
        def each_copy(action: str) -> None:
            @pl.loop(0, len(fresh))
            def _(token: Array) -> None:
                @pl.when(page[token] < num_pages)
                def _() -> None:
                    source = new.at[pl.ds(token * geometry.lines, geometry.lines)]
                    target = lines.at[page[token], pl.ds(slot[token] * geometry.lines, geometry.lines)]
                    getattr(pltpu.make_async_copy(source, target, done), action)()

        each_copy("start")
        each_copy("wait")

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(1,),
        in_specs=[anywhere, anywhere],
        out_specs=anywhere,
        scratch_shapes=[pltpu.SemaphoreType.DMA(())],
    )
    result = jax.ShapeDtypeStruct(pages.lines.shape, jnp.int32)
    call = launch(kernel, result, grid, name="write_pages", interpret=interpret, aliases={3: 0})
    lines = call(*targets, fresh.reshape(-1, LANES), pages.lines)
    if pages.scales is None or scales is None:
        return Pages(lines, None, geometry)
    line, place = jnp.divmod(places.slot, geometry.scaled_slots)
    starts = jnp.stack([places.page, line, place * geometry.kv_heads], axis=1)
    axes = lax.ScatterDimensionNumbers((1,), (0, 1), (0, 1, 2))
    return Pages(lines, lax.scatter(pages.scales, starts, words.of_scales(scales), axes, mode="drop"), geometry)


def _rewritten_runs(pages: Pages, places: Places, sequences: int, codes: Array) -> tuple[Array, Array, Array]:
    """The page, the place in it and the lines of each run that gets new codes. Its other slots keep theirs."""
    geometry, tokens = pages.geometry, len(codes)
    in_page, most = geometry.page_size // RUN, min(tokens, tokens // RUN + 2 * sequences)
    own, nowhere = places.page * in_page + places.slot // RUN, len(pages.lines) * in_page
    runs = jnp.unique(own, size=most, fill_value=nowhere)
    is_in = (own[None] == runs[:, None])[:, None] & (
        places.slot[None] % RUN == jnp.arange(RUN, dtype=jnp.int32)[:, None]
    )[None]
    sources = jnp.where(is_in, jnp.arange(tokens, dtype=jnp.int32)[None, None], -1).max(axis=2)
    ones = jnp.where(sources < 0, 0, (1 << geometry.bits) - 1)
    fresh = jnp.tile(packed.to_words(jnp.stack([ones, ones], axis=1), geometry.bits), (1, geometry.strips))[..., None]
    page, run = jnp.divmod(runs, in_page)
    old = pages.lines[page[:, None], run[:, None] * geometry.lines + jnp.arange(geometry.lines, dtype=jnp.int32)[None]]
    return page, run, old & ~fresh | _lines(codes[sources], geometry) & fresh


def strip(lines: Array, index: int, geometry: Geometry) -> Array:
    """Inside a kernel: strip number `index` of those in each of `lines`, in float32."""
    if geometry.dtype == jnp.int8:
        return (lines << 24 - 8 * index >> 24).astype(jnp.float32)
    return words.half(lines, index) if geometry.dtype == jnp.bfloat16 else words.as_float(lines)


def levels(planes: list[Array], side: int) -> Array:
    """Inside a kernel: a strip of keys or of values in float32, from each of its lines in some runs of a history.

    The first slot of every run comes first, then the second, and so on. That way no code moves between sublanes.
    """
    own = [packed.levels_in(word, len(planes)) for word in packed.four_words(planes)[2 * side : 2 * side + 2]]
    shifts = [packed.shift_of(place) for place in range(RUN // 2)]
    biased = jnp.concatenate([halves[shift // 4 % 2] >> shift // 8 * 8 for halves in own for shift in shifts])
    return ((biased & 255) - packed.BIAS).astype(jnp.float32)


def _lines(values: Array, geometry: Geometry) -> Array:
    """From `[..., sides, kv_heads, head_dim]` to `[..., lines, LANES]`. A history's last axis in front is a run."""
    front, bits = values.shape[:-3], 8 * geometry.dtype.itemsize
    heads = pad_axis(values.view(f"uint{bits}"), -1, geometry.head_lanes)
    flat = pad_axis(heads.reshape(*front, geometry.sides, -1), -1, LANES)
    if geometry.bits:
        planes = packed.to_words(flat.swapaxes(-3, -1), geometry.bits).reshape(*front[:-1], -1, LANES, geometry.bits)
        return planes.swapaxes(-2, -1).reshape(*front[:-1], -1, LANES)
    strips = flat.reshape(*front, geometry.sides, -1, LANES).swapaxes(-3, -2).reshape(*front, -1, LANES)
    parts = pad_axis(strips, -2, geometry.per_word).reshape(*front, -1, geometry.per_word, LANES)
    return words.join(parts.swapaxes(-2, -1), bits)
