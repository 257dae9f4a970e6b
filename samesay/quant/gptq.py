"""GPTQ (Frantar et al., arXiv 2210.17323): rounds one input's weights at a time, and lets those that are still to
come make up for the error, as far as the correlations between real inputs allow.

With the inputs' second moments factored as `H = R @ R.T`, R upper triangular, the error in the layer's output is
`|E @ R|**2` for a weight error E. Column k of that involves only the first k inputs, so it can be made small in turn.
This is the paper's update, with no need to invert H. Unlike there, each group is rounded on several grids, and each
output keeps the one that left it the least of that error.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from samesay.kernels.padding import pad_axis
from samesay.kernels.quantised import BLOCK
from samesay.quant.matrix import Matrix
from samesay.quant.rounding import Grid, as_stored, pack_int4

_SPANS = np.linspace(0.8, 1.05, 16, dtype=np.float32)  # of the trial grids, as shares of a group's range
_OWN_DAMPING = 0.01  # how much an input's own energy counts in its damping, which keeps the strongest factorable
_RIDGE = 4  # the damping of a drift's fit, when there are as many tokens as inputs

Weights = Float[Array, "outputs inputs"]
Inputs = Float[Array, "tokens inputs"]
Moments = Float[Array, "inputs inputs"]

_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@jax.jit
def second_moments(x: Inputs) -> Moments:
    x = x.astype(jnp.float32)
    return _dot(x.T, x) / len(x)


@jax.jit
def without_drift(
    matrix: Weights, moments: Moments, x: Inputs, drift: Inputs, residual_drift: Float[Array, "tokens outputs"] | None
) -> Weights:
    """The matrix whose outputs on `x` are nearest to this one's on `x + drift`, by ridge regression.

    `moments` are those of `x`. If the outputs are added to a residual, they also make up for its drift.
    """
    matrix = matrix.astype(jnp.float32)
    if residual_drift is None:
        missed = _dot(_dot(x.T, drift), matrix.T)
    else:
        missed = _dot(x.T, _dot(drift, matrix.T) + residual_drift)
    factor = jnp.linalg.cholesky(_damped(moments, _RIDGE * x.shape[1] / len(x)))
    return matrix + jax.scipy.linalg.cho_solve((factor, True), missed / len(x)).T


@functools.partial(jax.jit, static_argnames=("bits", "act_order"))
def solve(
    matrix: Weights, moments: Moments, *, bits: int, damping: float, act_order: bool
) -> tuple[Matrix, Bool[Array, ""]]:
    """The matrix in int4, and whether the moments could be factored.

    `damping` adds that share of the median diagonal to it. With `act_order`, the groups with the strongest inputs are
    rounded first, and those inputs first within them, while there are most others to make up for them. No input
    leaves its group, so the result is in the usual order, and runs as fast as plain rounding.
    """
    weights = pad_axis(matrix.astype(jnp.float32), 1, BLOCK)
    moments = _damped(pad_axis(pad_axis(moments, 0, BLOCK), 1, BLOCK), damping)
    energy = jnp.diag(moments)
    order = _strongest_first(energy) if act_order else jnp.arange(len(energy))
    upper = jnp.linalg.cholesky(moments[order[::-1]][:, order[::-1]] / energy.mean())[::-1, ::-1]
    codes, grid = _round_in_turn(weights.T[order], upper, bits)
    grid = Grid(*(x[jnp.argsort(order[::BLOCK])].T for x in grid))
    return pack_int4(codes[jnp.argsort(order)].T, grid, matrix.shape[1]), jnp.isfinite(upper).all()


def _damped(moments: Moments, damping: float) -> Moments:
    """The mean would be no measure: in some layers one token's massive activations are nearly all of it."""
    energy = jnp.diag(moments)
    usual = jnp.nan_to_num(jnp.nanmedian(jnp.where(energy > 0, energy, jnp.nan)), nan=1)
    return moments + jnp.diag(damping * (usual + _OWN_DAMPING * energy))


def _strongest_first(energy: Float[Array, " inputs"]) -> Int[Array, " inputs"]:
    groups = energy.reshape(-1, BLOCK)
    order = jnp.argsort(-groups.max(axis=1))
    return (order[:, None] * BLOCK + jnp.argsort(-groups[order], axis=1)).reshape(-1)


def _round_in_turn(weights: Float[Array, "inputs outputs"], upper: Moments, bits: int) -> tuple[Array, Grid]:
    """Input k aims at `weights[k] + feedback[k] @ errors`. What earlier groups add is one matmul a group."""
    feedback, costs = jnp.triu(upper / jnp.diag(upper)[None], 1).T, jnp.diag(upper) ** 2

    def group(errors: Array, start: Array) -> tuple[Array, tuple[Array, Grid]]:
        own, rows, cost = (lax.dynamic_slice_in_dim(x, start, BLOCK) for x in (weights, feedback, costs))
        aims, within = own + _dot(rows, errors), lax.dynamic_slice_in_dim(rows, start, BLOCK, axis=1)
        trials = _trial_grids(aims, bits)
        best = _round_group(own, aims, within, cost, trials, bits)[1].argmin(axis=0)[None]
        grid = Grid(*(jnp.take_along_axis(x, best, axis=0)[0] for x in trials))
        codes = _round_group(own, aims, within, cost, Grid(*(x[None] for x in grid)), bits)[0][:, 0]
        new_errors = own - (codes - grid.zero[None]) * grid.scale[None]
        return lax.dynamic_update_slice_in_dim(errors, new_errors, start, 0), (codes, grid)

    codes, grid = lax.scan(group, jnp.zeros_like(weights), jnp.arange(0, len(weights), BLOCK))[1]
    return codes.reshape(weights.shape), grid


def _trial_grids(aims: Float[Array, "group outputs"], bits: int) -> Grid:
    """Grids for each span and output, centred on the group's range."""
    low, high, top = jnp.minimum(aims.min(axis=0), 0)[None], jnp.maximum(aims.max(axis=0), 0)[None], 2**bits - 1
    scale = as_stored((high - low) * (_SPANS[:, None] / top), jnp.float16)
    return Grid(scale, jnp.clip(jnp.round((top - (high + low) / jnp.where(scale > 0, scale, 1)) / 2), 0, top))


def _round_group(
    own: Float[Array, "group outputs"],
    aims: Float[Array, "group outputs"],
    within: Float[Array, "group group"],
    cost: Float[Array, " group"],
    grids: Grid,
    bits: int,
) -> tuple[Float[Array, "group grids outputs"], Float[Array, "grids outputs"]]:
    """A group's codes on each of some grids, and the error that they leave in each output."""

    def one(state: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        errors, loss = state
        aim = aims[k][None] + _dot(within[k], errors).reshape(loss.shape)
        code = grids.codes(aim, bits)
        value = (code - grids.zero) * grids.scale
        return (errors.at[k].set((own[k][None] - value).reshape(-1)), loss + cost[k] * (aim - value) ** 2), code

    start = jnp.zeros((BLOCK, grids.scale.size), jnp.float32), jnp.zeros_like(grids.scale)
    (_, loss), codes = lax.scan(one, start, jnp.arange(BLOCK))
    return codes, loss
