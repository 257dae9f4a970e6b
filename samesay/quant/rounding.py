"""Plain rounding: each group of weights goes to the nearest points of a grid, whose scale a short search picks.

The search is in integers, so that the same weights give the same result on every chip and under every compiler.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped

from samesay import checks
from samesay.errors import InputError
from samesay.kernels import int8, nibbles
from samesay.kernels.padding import pad_axis
from samesay.kernels.quantised import BLOCK, GROUP
from samesay.quant.matrix import Matrix

GROUP_SIZES = {"int8": GROUP, "int4": BLOCK, "nf4": GROUP}

# How much of a group's range the trial grids span, in parts of the first. Clipping gives the rest a finer grid.
_INT4_SPANS, _NF4_SPANS = (25, 24, 23, 22), (10, 9)
_NF4_UNIT = 1023  # its levels are searched in these parts
_POINT = 22  # the binary places of a reciprocal
# Groups that are searched side by side: few enough to stay in a CPU's cache, or enough to fill an accelerator.
_CPU_LANES, _LANES = 512, 1 << 16

Groups = Shaped[Array, "group lanes"]


class Grid(NamedTuple):
    """The points `scale * (code - zero)`, for codes from 0 to `2**bits - 1`."""

    scale: Array
    zero: Array

    def codes(self, weights: Array, bits: int) -> Array:
        return jnp.clip(int8.nearest(weights, jnp.where(self.scale > 0, self.scale, 1)) + self.zero, 0, 2**bits - 1)


def quantize(matrix: Float[Array, "outputs inputs"], form: str | None, *, bits: int = 4) -> Matrix:
    """Packs a matrix as "int8", "int4" or "nf4", or as it is for None. int4 can keep to fewer `bits`."""
    outputs, inputs = matrix.shape
    if checks.integer("bits", bits, 3, 4) != 4 and form != "int4":
        raise InputError(f"bits applies to int4 only, but the format is {form!r}")
    if form is None:
        return Matrix.from_rows("dense", [matrix], inputs)
    check_format(form)
    weights = pad_axis(matrix.astype(jnp.float32), 1, GROUP_SIZES[form])
    groups = weights.reshape(outputs, -1, GROUP_SIZES[form])
    if form == "int4":
        grid = _each_group(lambda groups: _search_int4(bits, groups), groups)
        return pack_int4(Grid(*(x[..., None] for x in grid)).codes(groups, bits).reshape(outputs, -1), grid, inputs)
    if form == "int8":
        values, scales = int8.round_rows(groups)
        return Matrix.from_rows(form, [values.reshape(outputs, -1), scales], inputs)
    scales = _each_group(_search_nf4, groups).astype(jnp.bfloat16)
    wide = jnp.where(scales == 0, 1, scales.astype(jnp.float32))[..., None]
    edges = [edge * jnp.abs(wide) for edge in (nibbles.NF4_LEVELS[:-1] + nibbles.NF4_LEVELS[1:]) / 2]
    codes = _steps(jnp.where(wide < 0, -groups, groups), edges, range(16))
    return Matrix.from_rows(form, [nibbles.pack(codes.reshape(outputs, -1)), scales], inputs)


def check_format(form: object) -> None:
    if not isinstance(form, str) or form not in GROUP_SIZES:
        raise InputError(f"quant is {form!r}, but the supported formats are: {', '.join(GROUP_SIZES)}")


def pack_int4(codes: Array, grid: Grid, inputs: int) -> Matrix:
    rows = [nibbles.pack(codes), grid.scale.astype(jnp.float16), grid.zero.astype(jnp.uint8)]
    return Matrix.from_rows("int4", rows, inputs)


def _search_int4(bits: int, weights: Groups) -> Grid:
    (whole, unit), top = _in_units(weights), 2**bits - 1
    squares = whole * whole >> 13  # large weights matter more than their squared error says
    importance = squares + (squares.sum(axis=0, dtype=jnp.int32) >> 5)[None] + 1
    low, high = jnp.minimum(whole.min(axis=0), 0), jnp.maximum(whole.max(axis=0), 0)
    trials = []
    for span in _INT4_SPANS:
        inverse = lax.div(jnp.full_like(low, top * _INT4_SPANS[0] << _POINT), jnp.maximum((high - low) * span, 1))
        zero = jnp.clip(((top + 1 << _POINT) - (high + low) * inverse) >> _POINT + 1, 0, top)
        points = jnp.clip((whole * inverse[None] + (1 << _POINT - 1)) >> _POINT, -zero[None], top - zero[None])
        trials.append((*_refit(*_sums(importance * points, whole, points)), zero))
    scale, zero = _best(trials)
    return Grid(as_stored(scale * unit, jnp.float16), zero.astype(jnp.float32))


def _search_nf4(weights: Groups) -> Array:
    """Each group's scale. It takes the sign of the largest weight, since NF4 has one more level above zero."""
    (whole, unit), levels = _in_units(weights), np.round(nibbles.NF4_LEVELS * _NF4_UNIT).astype(int).tolist()
    low, high = whole.min(axis=0), whole.max(axis=0)
    whole, peak = jnp.where((high >= -low)[None], whole, -whole), jnp.maximum(high, -low)[None]
    trials = []
    for span in _NF4_SPANS:
        edges = [(a + b) * span * peak for a, b in itertools.pairwise(levels)]
        points = _steps(whole * (2 * _NF4_UNIT * _NF4_SPANS[0]), edges, levels)
        along, norm = _sums(points, whole, points)
        trials.append(_refit(along, norm >> 4))
    return as_stored(_best(trials)[0] * jnp.where(high >= -low, unit, -unit) * (_NF4_UNIT / 16), jnp.bfloat16)


def _in_units(values: Groups) -> tuple[Groups, Array]:
    """Each group in whole units, and its unit: the power of two that gives its largest 11 bits, or NaN."""
    exponent = jnp.maximum((values.view(jnp.int32) & 0x7FFFFFFF).max(axis=0) >> 23, 32)
    unit, inverse = (((power + 127) << 23).view(jnp.float32) for power in (exponent - 137, 137 - exponent))
    whole = jnp.where(exponent[None] < 255, jnp.round(values * inverse[None]), 0).astype(jnp.int32)
    return whole, jnp.where(exponent < 255, unit, jnp.nan)


def _steps(x: Array, edges: Sequence[Array], values: Iterable[int]) -> Array:
    """For each of `x`, the value that follows the last of the rising `edges` that it is above."""
    first, *others = values
    result = jnp.full(x.shape, first, jnp.int32)
    for edge, value in zip(edges, others, strict=True):
        result = jnp.where(x > edge, value, result)
    return result


def _sums(common: Groups, first: Groups, second: Groups) -> tuple[Array, Array]:
    """Each group's sums of `common` times the other two, in one pass."""
    return lax.reduce(
        (common * first, common * second), (np.int32(0),) * 2, lambda a, b: (a[0] + b[0], a[1] + b[1]), [0]
    )


def _refit(along: Array, norm: Array) -> tuple[Array, Array]:
    """How much squared error some grid points take away at their least-squares scale, and that scale."""
    whole = lax.div(along, norm := jnp.maximum(norm, 1))
    scale = ((whole << 8) + lax.div(along - whole * norm << 8, norm)).astype(jnp.float32) * 2**-8
    return scale * along.astype(jnp.float32), scale


def _best(trials: Sequence[tuple[Array, ...]]) -> tuple[Array, ...]:
    best, *others = trials
    for trial in others:
        best = tuple(jnp.where(trial[0] > best[0], new, old) for new, old in zip(trial, best, strict=True))
    return best[1:]


def as_stored(scale: Array, dtype: Any) -> Array:
    """A scale, rounded as it will be stored, behind a barrier so that the compiler cannot skip the rounding."""
    return lax.optimization_barrier(scale.astype(dtype)).astype(jnp.float32)


def _each_group(search: Callable[..., Any], weights: Float[Array, "outputs groups group"]) -> Any:
    """Runs a search with each group down a column, where its sums need no work across vector lanes."""
    outputs, groups, size = weights.shape
    lanes = _CPU_LANES if jax.default_backend() == "cpu" else _LANES
    batches = pad_axis(weights.reshape(-1, size), 0, lanes).reshape(-1, lanes, size)
    found = lax.map(lambda batch: search(batch.T), batches)
    return jax.tree.map(lambda x: x.reshape(-1)[: outputs * groups].reshape(outputs, groups), found)
