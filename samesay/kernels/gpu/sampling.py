"""The GPU's sampler: one program a row, which branches on the row's own settings.

A branch in XLA would stop the GPU's queue until the host had read its condition, and would be taken for all rows alike.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from samesay.kernels.gpu.launch import across, down, launch
from samesay.kernels.interface import Count, Filters, Logprobs
from samesay.kernels.noise import gumbel
from samesay.kernels.padding import pad_axis, power_of_two
from samesay.kernels.pallas import sampling
from samesay.kernels.pallas.sampling import LANES, MOST

State = TypeVar("State")


def draw(logits: Array, keys: Array, filters: Filters, live: Count, interpret: bool) -> tuple[Array, Array]:
    # The noise is elementwise, so XLA can spread it over the whole chip.
    noise = jax.vmap(functools.partial(gumbel, vocabulary=logits.shape[1]))(keys)
    types = [jnp.int32, jnp.float32]
    tokens, drawn = _each_row(sampling.draw, "draw", live, [filters], [logits, noise], types, interpret)
    return jnp.clip(tokens[:, 0], 0, logits.shape[1] - 1), drawn[:, 0]


def logprobs(logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count, interpret: bool) -> Logprobs:
    def kernel(row: _Row, own: Array, wanted: Array) -> Sequence[Array]:
        return sampling.logprobs(row, logits.shape[1], own, wanted)

    assert capacity <= LANES
    own, types = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0], [jnp.float32, jnp.int32, jnp.float32]
    chosen, top, values = _each_row(kernel, "logprobs", live, [own, wanted], [logits], types, interpret)
    return Logprobs(chosen[:, 0], top[:, :capacity], values[:, :capacity])


def _each_row(
    function: Callable[..., Sequence[Array]],
    name: str,
    live: Count,
    settings: list[Any],
    wide: list[Array],
    types: Sequence[Any],
    interpret: bool,
) -> list[Array]:
    """`function` takes a `_Row` and the row's settings. Each of its results is a scalar, or a line."""
    rows, vocabulary = wide[0].shape
    # A pass over a row waits on memory once a piece, so a piece is as large as the registers allow.
    height = min(128, power_of_two(pl.cdiv(vocabulary, LANES)))
    lines = [pad_axis(x, 1, height * LANES, -jnp.inf).reshape(rows, -1, LANES) for x in wide]

    def kernel(live: Any, settings: list[Any], lines: list[Any], *results: Any) -> None:
        row = pl.program_id(0)

        @pl.when(row < live[()])
        def _() -> None:
            values = function(_Row(lines, row, height), *jax.tree.map(lambda ref: ref[row], settings))
            for result, value in zip(results, values, strict=True):
                result[pl.ds(row, 1), :] = jnp.broadcast_to(value, (1, LANES))

    results = [jax.ShapeDtypeStruct((rows, LANES), dtype) for dtype in types]
    call = launch(kernel, results, (rows,), name=name, interpret=interpret, warps=max(1, height // 8))
    return call(live, settings, lines)


@dataclasses.dataclass(frozen=True)
class _Row:
    """Implements `sampling.Rows`. The row is folded into lines of LANES, and a piece is `height` of them."""

    refs: list[Any]  # the logits, and any noise
    row: Array
    height: int

    def peak(self) -> Array:
        return self._fold(lambda peak, _, logits: jnp.maximum(peak, logits.max()), jnp.float32(-jnp.inf))

    def best(self, score: Callable[..., Array]) -> tuple[Array, Array]:
        def keep(best: tuple[Array, Array], ids: Array, *piece: Array) -> tuple[Array, Array]:
            scores = score(ids, *piece)
            peak = scores.max()
            first = jnp.where(scores == peak, ids, MOST).min()
            return jnp.where(peak > best[0], peak, best[0]), jnp.where(peak > best[0], first, best[1])

        return self._fold(keep, (jnp.float32(-jnp.inf), jnp.int32(0)))

    def sums(self, terms: Callable[..., Sequence[Array]], count: int) -> list[Array]:
        def add(totals: list[Array], *piece: Array) -> list[Array]:
            return [total + term.sum() for total, term in zip(totals, terms(*piece), strict=True)]

        return self._fold(add, [jnp.float32(0)] * count)

    def _fold(self, step: Callable[..., State], start: State) -> State:
        def piece(index: Array, state: State) -> State:
            first = pl.multiple_of(index * self.height, self.height)
            ids = (first + down(self.height)) * LANES + across(LANES)
            return step(state, ids, *(ref[self.row, pl.ds(first, self.height), :] for ref in self.refs))

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.refs[0].shape[1] // self.height), piece, start)
