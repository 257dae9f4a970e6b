"""The TPU's cache: its layout, and writing to it.

All is in lines of LANES 32-bit words, since only those can be copied from any line to any other. So a page may have
any size. A token's keys, all heads end to end, are cut into strips of LANES, and so are its values. The strips
alternate, key then value, and a line holds as many of them as fit in a word. A latent has only a key's.

A head is padded with zeros to half a strip or to whole strips, so that a kernel never moves it between lanes.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int32

from samesay.kernels import slots
from samesay.kernels.interface import Places
from samesay.kernels.padding import pad_axis, round_up
from samesay.kernels.pallas import words
from samesay.kernels.tpu.launch import LANES, launch


@dataclasses.dataclass(frozen=True)
class Geometry:
    dtype: jnp.dtype
    page_size: int
    kv_heads: int
    head_dim: int
    sides: int = 2  # as for `Scores`

    @property
    def per_word(self) -> int:
        return 4 // self.dtype.itemsize

    @property
    def head_lanes(self) -> int:
        return LANES // 2 if self.head_dim <= LANES // 2 and self.sides == 2 else round_up(self.head_dim, LANES)

    @property
    def strips(self) -> int:
        return pl.cdiv(self.kv_heads * self.head_lanes, LANES)

    @property
    def lines(self) -> int:
        """For each token."""
        return pl.cdiv(self.sides * self.strips, self.per_word)

    @property
    def scaled_slots(self) -> int:
        """How many slots have their scales in one line."""
        return LANES // self.kv_heads


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    lines: Int32[Array, "pages page_size*lines LANES"]
    scales: Int32[Array, "pages scale_lines LANES"] | None  # for int8: a word for each slot and head
    geometry: Geometry = dataclasses.field(metadata={"static": True})


def to_pages(stored: Array) -> Pages:
    values, scales = slots.split(stored)
    count, page_size, sides, kv_heads, head_dim = values.shape
    geometry = Geometry(values.dtype, page_size, kv_heads, head_dim, sides)
    lines = _lines(values, geometry).reshape(count, -1, LANES)
    if scales is None:
        return Pages(lines, None, geometry)
    whole = pad_axis(_scale_words(scales), 1, geometry.scaled_slots)
    return Pages(lines, pad_axis(whole.reshape(count, -1, geometry.scaled_slots * kv_heads), 2, LANES), geometry)


def from_pages(pages: Pages, head_dim: int) -> Array:
    geometry, count = pages.geometry, len(pages.lines)
    front, kv_heads = (count, geometry.page_size), geometry.kv_heads
    parts = lax.bitcast_convert_type(pages.lines, geometry.dtype).reshape(*front, -1, LANES, geometry.per_word)
    strips = parts.swapaxes(3, 4).reshape(*front, -1, geometry.sides, LANES)[:, :, : geometry.strips].swapaxes(2, 3)
    values = strips.reshape(*front, geometry.sides, -1, geometry.head_lanes)[..., :kv_heads, :head_dim]
    if pages.scales is None:
        return slots.join(values, None)
    scales = pages.scales[..., : geometry.scaled_slots * kv_heads].reshape(count, -1, kv_heads)[:, : front[1]]
    return slots.join(values, words.split(scales, 16).astype(jnp.uint16).view(jnp.bfloat16).swapaxes(2, 3))


def write(pages: Pages, places: Places, values: Array, scales: Array | None, interpret: Any) -> Pages:
    """One copy for each token, straight into its page, and all of them in flight at once."""
    geometry, (num_pages, *_) = pages.geometry, pages.lines.shape

    def kernel(page: Any, slot: Any, new: Any, _: Any, lines: Any, done: Any) -> None:
        def each_copy(action: str) -> None:
            @pl.loop(0, len(values))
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
    lines = call(places.page, places.slot, _lines(values, geometry).reshape(-1, LANES), pages.lines)
    if pages.scales is None or scales is None:
        return Pages(lines, None, geometry)
    line, place = jnp.divmod(places.slot, geometry.scaled_slots)
    starts = jnp.stack([places.page, line, place * geometry.kv_heads], axis=1)
    axes = lax.ScatterDimensionNumbers((1,), (0, 1), (0, 1, 2))
    return Pages(lines, lax.scatter(pages.scales, starts, _scale_words(scales), axes, mode="drop"), geometry)


def strip(lines: Array, index: int, geometry: Geometry) -> Array:
    """Inside a kernel: strip number `index` of those in each of `lines`, in float32."""
    if geometry.dtype == jnp.int8:
        return (lines << 24 - 8 * index >> 24).astype(jnp.float32)
    return words.half(lines, index) if geometry.dtype == jnp.bfloat16 else words.as_float(lines)


def _lines(values: Array, geometry: Geometry) -> Array:
    """From `[..., sides, kv_heads, head_dim]` to `[..., lines, LANES]`."""
    front, bits = values.shape[:-3], 8 * geometry.dtype.itemsize
    heads = pad_axis(values.view(f"uint{bits}"), -1, geometry.head_lanes)
    flat = pad_axis(heads.reshape(*front, geometry.sides, -1), -1, LANES)
    strips = flat.reshape(*front, geometry.sides, -1, LANES).swapaxes(-3, -2).reshape(*front, -1, LANES)
    parts = pad_axis(strips, -2, geometry.per_word).reshape(*front, -1, geometry.per_word, LANES)
    return words.join(parts.swapaxes(-2, -1), bits)


def _scale_words(scales: Array) -> Array:
    """From `[..., 2, kv_heads]` to `[..., kv_heads]`."""
    return words.join(scales.view(jnp.uint16).swapaxes(-2, -1), 16)
