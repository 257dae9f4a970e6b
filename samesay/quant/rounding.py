"""Plain rounding: each group of weights goes to the nearest points of a grid, whose scale a short search picks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from samesay import checks
from samesay.errors import InputError
from samesay.kernels import int8, nibbles
from samesay.kernels.padding import pad_axis
from samesay.kernels.quantised import BLOCK, GROUP
from samesay.quant.matrix import Matrix

GROUP_SIZES = {"int8": GROUP, "int4": BLOCK, "nf4": GROUP}

# How much of a group's range the trial grids span. Clipping its extremes a little gives the rest a finer grid.
_INT4_SPANS = (1.0, 0.96, 0.92, 0.88)
_NF4_SPANS = (1.0, 0.9)
# Groups that are searched side by side: few enough to stay in a CPU's cache, or enough to fill an accelerator.
_CPU_LANES, _LANES = 512, 1 << 16

Groups = Float[Array, "group lanes"]


class Grid(NamedTuple):
    """The points `scale * (code - zero)`, for codes from 0 to `2**bits - 1`."""

    scale: Array
    zero: Array

    def codes(self, weights: Array, bits: int) -> Array:
        return jnp.clip(jnp.round(weights / jnp.where(self.scale > 0, self.scale, 1)) + self.zero, 0, 2**bits - 1)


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
        grid = fit_int4(weights, bits)
        return pack_int4(Grid(*(x[..., None] for x in grid)).codes(groups, bits).reshape(outputs, -1), grid, inputs)
    if form == "int8":
        values, scales = int8.round_rows(groups)
        return Matrix.from_rows(form, [values.reshape(outputs, -1), scales], inputs)
    scales = _each_group(_search_nf4, groups).astype(jnp.bfloat16)
    codes = _nf4_steps(groups, scales.astype(jnp.float32)[..., None], np.arange(16, dtype=np.float32))
    return Matrix.from_rows(form, [nibbles.pack(codes.reshape(outputs, -1)), scales], inputs)


def check_format(form: object) -> None:
    if not isinstance(form, str) or form not in GROUP_SIZES:
        raise InputError(f"quant is {form!r}, but the supported formats are: {', '.join(GROUP_SIZES)}")


def fit_int4(weights: Float[Array, "outputs depth"], bits: int, importance: Array | None = None) -> Grid:
    """A grid for each group, with the least weighted squared error found. `importance` has a weight for each input."""
    groups = weights.reshape(len(weights), -1, BLOCK)
    extra = [] if importance is None else [jnp.broadcast_to(importance.reshape(-1, BLOCK), groups.shape)]
    return _each_group(lambda *arrays: _search_int4(bits, *arrays), groups, *extra)


def pack_int4(codes: Array, grid: Grid, inputs: int) -> Matrix:
    rows = [nibbles.pack(codes), grid.scale.astype(jnp.float16), grid.zero.astype(jnp.uint8)]
    return Matrix.from_rows("int4", rows, inputs)


def _search_int4(bits: int, weights: Groups, importance: Groups | None = None) -> Grid:
    if importance is None:  # large weights matter more than their squared error says
        importance = weights * weights
    top = 2**bits - 1
    low, high = jnp.minimum(weights.min(axis=0), 0), jnp.maximum(weights.max(axis=0), 0)
    trials = []
    for span in _INT4_SPANS:
        scale = jnp.maximum((high - low) * (span / top), 1e-30)
        zero = jnp.clip(jnp.round(top / 2 - (high + low) / (2 * scale)), 0, top)
        points = jnp.clip(jnp.round(weights * (1 / scale)[None]), -zero[None], top - zero[None])
        trials.append((*_refit(weights, points, importance), zero))
    scale, zero = _best(trials)
    return Grid(_stored(scale, jnp.float16), zero)


def _search_nf4(weights: Groups) -> Array:
    """The scale takes the sign of the largest weight, since NF4 has one more level above zero than below."""
    low, high = weights.min(axis=0), weights.max(axis=0)
    peak = jnp.where(high >= -low, high, low)
    trials = [_refit(weights, _nf4_steps(weights, span * peak[None], nibbles.NF4_LEVELS), 1) for span in _NF4_SPANS]
    return _stored(_best(trials)[0], jnp.bfloat16)


def _nf4_steps(weights: Array, scale: Array, values: np.ndarray) -> Array:
    """For each weight, the one of `values` that belongs to its nearest level."""
    ratio = weights * (1 / jnp.where(scale == 0, 1, scale))
    result = jnp.full_like(ratio, values[0])
    for edge, value in zip((nibbles.NF4_LEVELS[:-1] + nibbles.NF4_LEVELS[1:]) / 2, values[1:], strict=True):
        result = jnp.where(ratio > edge, value, result)
    return result


def _refit(weights: Groups, points: Groups, importance: Groups | float) -> tuple[Array, Array]:
    """How much squared error these grid points take away at their least-squares scale, and that scale."""
    along, norm = lax.reduce(
        (importance * weights * points, importance * points * points),
        (np.float32(0), np.float32(0)),
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        [0],
    )
    scale = along / jnp.maximum(norm, 1e-30)  # NaN if a weight is not finite, and so is all that it multiplies
    return scale * along, scale


def _best(trials: Sequence[tuple[Array, ...]]) -> tuple[Array, ...]:
    best, *others = trials
    for trial in others:
        best = tuple(jnp.where(trial[0] > best[0], new, old) for new, old in zip(trial, best, strict=True))
    return best[1:]


def _stored(scale: Array, dtype: Any) -> Array:
    """Rounded as it will be stored, behind a barrier so that the compiler cannot skip the rounding."""
    return lax.optimization_barrier(scale.astype(dtype)).astype(jnp.float32)


def _each_group(search: Callable[..., Any], *arrays: Float[Array, "outputs groups group"]) -> Any:
    """Runs a search with each group down a column, where its sums need no work across vector lanes."""
    outputs, groups, size = arrays[0].shape
    lanes = _CPU_LANES if jax.default_backend() == "cpu" else _LANES
    batches = [pad_axis(x.reshape(-1, size), 0, lanes).reshape(-1, lanes, size) for x in arrays]
    found = lax.map(lambda batch: search(*(x.T for x in batch)), batches)
    return jax.tree.map(lambda x: x.reshape(-1)[: outputs * groups].reshape(outputs, groups), found)
