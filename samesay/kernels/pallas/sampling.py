"""Drawing a token, and logprobs: one program a row, which branches on the row's own settings.

A branch in XLA would stop a GPU's queue until the host had read its condition, and would be taken for all rows alike.
`reference/sampling.py` says the same things more plainly.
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

from samesay.kernels.interface import Count, Filters, Logprobs
from samesay.kernels.noise import gumbel
from samesay.kernels.padding import pad_axis
from samesay.kernels.pallas.launch import fenced

LANES = 128
_LEAST, _MOST = -(2**31), 2**31 - 1
State = TypeVar("State")


@dataclasses.dataclass(frozen=True)
class Sampler:
    """A row of logits is folded into lines of LANES, and a program holds `height` lines at a time."""

    height: int
    scalars: pl.BlockSpec  # where a kernel reads single numbers from
    compiler_params: Any
    interpret: Any

    def draw(self, logits: Array, keys: Array, filters: Filters, live: Count) -> tuple[Array, Array]:
        # The noise is elementwise, so XLA can spread it over the whole chip.
        noise = jax.vmap(functools.partial(gumbel, vocabulary=logits.shape[1]))(keys)
        settings = [filters.temperature, filters.top_k, filters.top_p, filters.min_p, filters.floor, filters.typical_p]
        tokens, logprobs = self._each_row(_draw, "draw", live, settings, [logits, noise], [jnp.int32, jnp.float32])
        return jnp.clip(tokens[:, 0], 0, logits.shape[1] - 1), logprobs[:, 0]

    def logprobs(self, logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count) -> Logprobs:
        assert capacity <= LANES
        own = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
        kernel = functools.partial(_logprobs, logits.shape[1])
        types = [jnp.float32, jnp.int32, jnp.float32]
        chosen, top, values = self._each_row(kernel, "logprobs", live, [own, wanted], [logits], types)
        return Logprobs(chosen[:, 0], top[:, :capacity], values[:, :capacity])

    def _each_row(
        self,
        function: Callable[..., Sequence[Array]],
        name: str,
        live: Count,
        scalars: list[Array],
        wide: list[Array],
        types: Sequence[Any],
    ) -> list[Array]:
        """`function` takes a `_Row` and the row's scalars. Each of its results is a scalar, or a line."""
        rows = len(wide[0])
        lines = [pad_axis(x, 1, self.height * LANES, -jnp.inf).reshape(rows, -1, LANES) for x in wide]

        def kernel(live: Any, scalars: list[Any], lines: list[Any], *results: Any) -> None:
            row = pl.program_id(0)

            @pl.when(row < live[0])
            def _() -> None:
                values = function(_Row(lines, self.height), *(ref[row] for ref in scalars))
                for result, value in zip(results, values, strict=True):
                    result[...] = jnp.broadcast_to(value, result.shape)

        def own(height: int) -> pl.BlockSpec:
            return pl.BlockSpec((None, height, LANES), lambda row: (row, 0, 0))

        call = pl.pallas_call(
            kernel,
            [jax.ShapeDtypeStruct((rows, 1, LANES), dtype) for dtype in types],
            grid=(rows,),
            in_specs=[self.scalars, [self.scalars] * len(scalars), [own(x.shape[1]) for x in lines]],
            out_specs=[own(1)] * len(types),
            compiler_params=self.compiler_params,
            interpret=self.interpret,
            name=name,
        )
        return [x[:, 0] for x in fenced(call, self.interpret)(jnp.reshape(live, 1), scalars, lines)]


@dataclasses.dataclass(frozen=True)
class _Row:
    refs: list[Any]  # the logits, and any noise
    height: int

    def fold(self, step: Callable[..., State], start: State) -> State:
        """Calls `step(state, ids, logits, ...)` on each piece in turn."""
        shape = self.height, LANES

        def piece(index: Array, state: State) -> State:
            first = pl.multiple_of(index * self.height, self.height)
            ids = (first + lax.broadcasted_iota(jnp.int32, shape, 0)) * LANES + lax.broadcasted_iota(
                jnp.int32, shape, 1
            )
            return step(state, ids, *(ref[pl.ds(first, self.height), :] for ref in self.refs))

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.refs[0].shape[0] // self.height), piece, start)

    def sums(self, terms: Callable[..., Sequence[Array]], count: int) -> list[Array]:
        def add(totals: list[Array], *piece: Array) -> list[Array]:
            return [total + term.sum() for total, term in zip(totals, terms(*piece), strict=True)]

        return self.fold(add, [jnp.float32(0)] * count)

    def best(self, score: Callable[..., Array]) -> tuple[Array, Array]:
        """The greatest score, and the lowest id that has it."""

        def keep(best: tuple[Array, Array], ids: Array, *piece: Array) -> tuple[Array, Array]:
            scores = score(ids, *piece)
            peak = scores.max()
            first = jnp.where(scores == peak, ids, _MOST).min()
            return jnp.where(peak > best[0], peak, best[0]), jnp.where(peak > best[0], first, best[1])

        return self.fold(keep, (jnp.float32(-jnp.inf), jnp.int32(0)))

    def threshold(self, enabled: Array, target: Array, ranked: Callable[[Array], tuple[Array, Array]]) -> Array:
        """The greatest rank from which on the weights reach `target`. It finds two bits in each pass."""

        def narrow(done: Array, rank: Array) -> Array:
            unit = jnp.int32(1) << 30 - 2 * done

            def above(_: Array, logits: Array, *__: Array) -> list[Array]:
                ranks, weights = ranked(logits)
                return [jnp.where(ranks >= rank + digit * unit, weights, 0) for digit in (1, 2, 3)]

            return rank + sum(jnp.where(mass >= target, unit, 0) for mass in self.sums(above, 3))

        return lax.fori_loop(jnp.int32(0), 16 * enabled.astype(jnp.int32), narrow, jnp.int32(_LEAST))


def _rank(x: Array) -> Array:
    """Integers that order as the floats do."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, -(bits & _MOST), bits)


def _line(x: Array) -> Array:
    """A TPU's scalar unit has no division or logarithm."""
    return jnp.full((1, LANES), x)


def _draw(
    row: _Row, temperature: Array, top_k: Array, top_p: Array, min_p: Array, floor: Array, typical_p: Array
) -> tuple[Array, Array]:
    peak, likeliest = row.best(lambda _, logits, __: logits)

    def sample() -> tuple[Array, Array]:
        kth = row.threshold(top_k > 0, top_k.astype(jnp.float32), lambda x: (_rank(x), jnp.ones_like(x)))
        inverse = (1 / _line(temperature)).max()

        def scaled(logits: Array) -> Array:
            return jnp.where(_rank(logits) >= kth, (logits - peak) * inverse, -jnp.inf)

        def by_weight(logits: Array) -> tuple[Array, Array]:
            weights = jnp.exp(scaled(logits))
            return lax.bitcast_convert_type(weights, jnp.int32), weights

        [total] = row.sums(lambda _, logits, __: [by_weight(logits)[1]], 1)
        least = row.threshold(top_p < 1, jnp.maximum(top_p * total, 1), by_weight)
        lightest = jnp.maximum(jnp.maximum(min_p, floor * total), 2.0**-126)

        def likely(logits: Array) -> Array:
            ranks, weights = by_weight(logits)
            return jnp.where((ranks >= least) & (weights >= lightest) | (logits == peak), weights, 0)

        kept = _typical(row, typical_p, likely, scaled)
        _, token = row.best(lambda _, logits, noise: jnp.where(kept(logits) > 0, scaled(logits) + noise, -jnp.inf))
        mass, own = row.sums(lambda ids, logits, _: [kept(logits), jnp.where(ids == token, scaled(logits), 0)], 2)
        return token, own - jnp.log(_line(mass))

    return lax.cond(temperature > 0, sample, lambda: (likeliest, jnp.zeros((1, LANES), jnp.float32)))


def _typical(
    row: _Row, typical_p: Array, likely: Callable[[Array], Array], scaled: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """The weights that are left of those that `likely` gives."""

    def moments(_: Array, logits: Array, __: Array) -> list[Array]:
        weights = likely(logits)
        return [weights, jnp.where(weights > 0, weights * scaled(logits), 0)]

    mass, moment = lax.cond(typical_p < 1, lambda: row.sums(moments, 2), lambda: [typical_p] * 2)
    mean = (moment / _line(mass)).max()

    def by_nearness(logits: Array) -> tuple[Array, Array]:
        return _rank(-jnp.abs(scaled(logits) - mean)), likely(logits)

    least = row.threshold(typical_p < 1, jnp.maximum(typical_p * mass, 2.0**-126), by_nearness)
    return lambda logits: jnp.where(by_nearness(logits)[0] >= least, likely(logits), 0)


def _logprobs(vocabulary: int, row: _Row, own: Array, wanted: Array) -> tuple[Array, Array, Array]:
    peak = row.fold(lambda peak, _, logits: jnp.maximum(peak, logits.max()), jnp.float32(-jnp.inf))

    def terms(ids: Array, logits: Array) -> list[Array]:
        return [jnp.where((jnp.abs(logits) < jnp.inf) | (ids >= vocabulary), jnp.exp(logits - peak), jnp.nan)]

    log_mass = jnp.log(_line(row.sums(terms, 1)[0]))
    lane = lax.broadcasted_iota(jnp.int32, (1, LANES), 1)

    def next_likeliest(place: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        last, last_id, tokens, values = state
        value, token = row.best(
            lambda ids, logits: jnp.where((logits < last) | (logits == last) & (ids > last_id), logits, -jnp.inf)
        )
        return value, token, jnp.where(lane == place, token, tokens), jnp.where(lane == place, value - peak, values)

    start = jnp.float32(jnp.inf), jnp.int32(0), jnp.zeros_like(lane), jnp.zeros((1, LANES), jnp.float32)
    *_, tokens, values = lax.fori_loop(jnp.int32(0), jnp.minimum(wanted, LANES), next_likeliest, start)
    return (own - peak) - log_mass, tokens, values - log_mass
