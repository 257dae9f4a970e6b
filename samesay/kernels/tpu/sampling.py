"""The TPU's sampler: a program takes a tile of rows, each on a sublane, just as the logits lie in memory.

A pass keeps a running result in every lane, and goes across the lanes once, at its end.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float

from samesay.kernels.interface import Count, Filters, Logprobs
from samesay.kernels.noise import gumbel
from samesay.kernels.padding import pad_axis, round_up
from samesay.kernels.pallas import sampling
from samesay.kernels.pallas.sampling import LANES
from samesay.kernels.segments import owners
from samesay.kernels.tpu.launch import launch, live_tiles

_HEIGHT = 8
_PIECE = 8 * LANES  # so that the three sums of a search for a threshold stay in registers
State = TypeVar("State")


def draw(logits: Array, keys: Array, filters: Filters, live: Count, interpret: Any) -> tuple[Array, Array]:
    """Noise is made and read only for the tiles that have a live row which is not greedy."""
    (rows, vocabulary), width = logits.shape, round_up(logits.shape[1], _PIECE)
    filters = dataclasses.replace(filters, temperature=_if_live(filters.temperature, live))
    noisy = pad_axis(filters.temperature > 0, 0, _HEIGHT).reshape(-1, _HEIGHT).any(axis=1)

    def kernel(
        noisy: Any, logits: Any, filters: Filters, all_noise: Any, out: list[Any], noise: Any, done: Any
    ) -> None:
        tile = pl.program_id(0)

        @pl.when(noisy[tile] > 0)
        def _() -> None:
            copy = pltpu.make_async_copy(all_noise.at[tile], noise, done)
            copy.start()
            copy.wait()

        _store(out, sampling.draw(_Tile([logits, noise], vocabulary), jax.tree.map(lambda ref: ref[...], filters)))

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(live_tiles(live, rows, _HEIGHT),),
        in_specs=[_block(width), jax.tree.map(lambda _: _block(1), filters), pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=[[_block(LANES)] * 2],
        scratch_shapes=[pltpu.VMEM((_HEIGHT, width), jnp.float32), pltpu.SemaphoreType.DMA(())],
    )
    call = launch(kernel, [_lines(rows, jnp.int32, jnp.float32)], grid, name="draw", interpret=interpret)
    [[tokens, drawn]] = call(
        noisy.astype(jnp.int32), logits, jax.tree.map(_column, filters), _noise(keys, noisy, width)
    )
    return jnp.clip(tokens[:, 0], 0, vocabulary - 1), drawn[:, 0]


def logprobs(logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count, interpret: Any) -> Logprobs:
    assert capacity <= LANES
    rows, vocabulary = logits.shape

    def kernel(logits: Any, own: Any, wanted: Any, *out: Any) -> None:
        _store(out, sampling.logprobs(_Tile([logits], vocabulary), vocabulary, own[...], wanted[...]))

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=0,
        grid=(live_tiles(live, rows, _HEIGHT),),
        in_specs=[_block(round_up(vocabulary, _PIECE)), _block(1), _block(1)],
        out_specs=[_block(LANES)] * 3,
    )
    call = launch(kernel, _lines(rows, jnp.float32, jnp.int32, jnp.float32), grid, name="logprobs", interpret=interpret)
    own = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
    chosen, top, values = call(logits, _column(own), _column(_if_live(wanted, live)))
    return Logprobs(chosen[:, 0], top[:, :capacity], values[:, :capacity])


def _noise(keys: Array, noisy: Bool[Array, " tiles"], width: int) -> Float[Array, "tiles _HEIGHT width"]:
    """The other tiles' noise is left unwritten."""
    keys = pad_axis(keys, 0, _HEIGHT).reshape(len(noisy), _HEIGHT, 2)
    bounds, tiles, _ = owners(noisy.astype(jnp.int32), len(noisy))

    def fill(index: Array, noise: Array) -> Array:
        own = jax.vmap(functools.partial(gumbel, vocabulary=width))(keys[tiles[index]])
        return lax.dynamic_update_index_in_dim(noise, own, tiles[index], 0)

    return lax.fori_loop(jnp.int32(0), bounds[-1], fill, lax.empty((len(noisy), _HEIGHT, width), jnp.float32))


def _if_live(setting: Array, live: Count) -> Array:
    """Padding gets 0, so that it asks for no pass."""
    return jnp.where(jnp.arange(len(setting), dtype=jnp.int32) < live, setting, 0)


def _column(setting: Array) -> Array:
    return pad_axis(setting, 0, _HEIGHT)[:, None]


def _block(width: int) -> pl.BlockSpec:
    return pl.BlockSpec((_HEIGHT, width), lambda tile, *_: (tile, 0))


def _lines(rows: int, *types: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((rows, LANES), dtype) for dtype in types]


def _store(refs: Sequence[Any], values: Sequence[Array]) -> None:
    for ref, value in zip(refs, values, strict=True):
        ref[...] = jnp.broadcast_to(value, ref.shape)


@dataclasses.dataclass(frozen=True)
class _Tile:
    """Implements `sampling.Rows`."""

    refs: list[Any]  # the logits, and any noise
    vocabulary: int

    def peak(self) -> Array:
        return self._fold(lambda peaks, _, logits: jnp.maximum(peaks, logits), _full(-jnp.inf)).max(1, keepdims=True)

    def best(self, score: Callable[..., Array]) -> tuple[Array, Array]:
        def keep(best: tuple[Array, Array], ids: Array, *piece: Array) -> tuple[Array, Array]:
            scores = score(ids, *piece)
            return jnp.where(scores > best[0], scores, best[0]), jnp.where(scores > best[0], ids, best[1])

        scores, ids = self._fold(keep, (_full(-jnp.inf), _full(0, jnp.int32)))
        peak = scores.max(1, keepdims=True)
        # Sums and extremes across lanes are float operations, and a float holds any id that fits in VMEM.
        negated = jnp.where(scores == peak, -ids.astype(jnp.float32), -float(self.vocabulary)).max(1, keepdims=True)
        return peak, -negated.astype(jnp.int32)

    def sums(self, terms: Callable[..., Sequence[Array]], count: int) -> list[Array]:
        def add(totals: list[Array], *piece: Array) -> list[Array]:
            return [total + term for total, term in zip(totals, terms(*piece), strict=True)]

        return [total.sum(1, keepdims=True) for total in self._fold(add, [_full(0)] * count)]

    def _fold(self, step: Callable[..., State], start: State) -> State:
        def piece(index: Array, state: State) -> State:
            first = pl.multiple_of(index * _PIECE, _PIECE)
            ids = first + lax.broadcasted_iota(jnp.int32, (_HEIGHT, _PIECE), 1)
            logits, *noise = (ref[:, pl.ds(first, _PIECE)] for ref in self.refs)
            return step(state, ids, jnp.where(ids < self.vocabulary, logits, -jnp.inf), *noise)

        return lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(self.vocabulary, _PIECE)), piece, start)


def _full(value: float, dtype: Any = jnp.float32) -> Array:
    return jnp.full((_HEIGHT, _PIECE), value, dtype)
