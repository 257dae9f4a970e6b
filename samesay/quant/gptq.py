"""GPTQ (Frantar et al., arXiv 2210.17323): rounds one input's weights at a time, and lets those that are still to
come make up for the error, as far as the correlations between real inputs allow.

With the inputs' second moments factored as `H = R @ R.T`, R upper triangular, the error in the layer's output is
`|E @ R|**2` for a weight error E. Column k of that involves only the first k inputs, so it can be made small in turn.
This is the paper's update, with no need to invert H.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from samesay.kernels.padding import pad_axis
from samesay.kernels.quantised import BLOCK
from samesay.quant.matrix import Matrix
from samesay.quant.rounding import Grid, fit_int4, pack_int4

_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@jax.jit
def second_moments(x: Float[Array, "tokens inputs"]) -> Float[Array, "inputs inputs"]:
    x = x.astype(jnp.float32)
    return _dot(x.T, x) / len(x)


@functools.partial(jax.jit, static_argnames=("bits", "act_order"))
def solve(
    matrix: Float[Array, "outputs inputs"],
    moments: Float[Array, "inputs inputs"],
    *,
    bits: int,
    damping: float,
    act_order: bool,
) -> tuple[Matrix, Bool[Array, ""]]:
    """The matrix in int4, and whether the moments could be factored.

    `damping` adds that share of the mean diagonal to it. With `act_order`, the inputs with the most energy are rounded
    first, while there are most others to make up for them. Each group's grid is fixed beforehand, so the result is in
    the usual order, and runs as fast as plain rounding.
    """
    weights = pad_axis(matrix.astype(jnp.float32), 1, BLOCK)
    moments = pad_axis(pad_axis(moments, 0, BLOCK), 1, BLOCK)
    mean = jnp.diag(moments).mean()
    moments = moments / jnp.where(mean == 0, 1, mean) + damping * jnp.eye(len(moments), dtype=jnp.float32)
    energy = jnp.diag(moments)
    grid = fit_int4(weights, bits, energy)

    order = jnp.argsort(-energy) if act_order else jnp.arange(len(energy))
    upper = jnp.linalg.cholesky(moments[order[::-1]][:, order[::-1]])[::-1, ::-1]
    feedback = jnp.triu(upper / jnp.diag(upper)[None], 1).T
    codes = _round_in_turn(weights.T[order], Grid(*(x.T[order // BLOCK] for x in grid)), feedback, bits)
    return pack_int4(codes[jnp.argsort(order)].T, grid, matrix.shape[1]), jnp.isfinite(upper).all()


def _round_in_turn(weights: Float[Array, "inputs outputs"], grid: Grid, feedback: Array, bits: int) -> Array:
    """Input k aims at `weights[k] + feedback[k] @ errors`. What earlier blocks add is one matmul a block."""

    def block(errors: Array, start: Array) -> tuple[Array, Array]:
        own, scale, zero, rows = (lax.dynamic_slice_in_dim(x, start, BLOCK) for x in (weights, *grid, feedback))
        aims, within = own + _dot(rows, errors), lax.dynamic_slice_in_dim(rows, start, BLOCK, axis=1)

        def one(new_errors: Array, k: Array) -> tuple[Array, Array]:
            code = Grid(scale[k], zero[k]).codes(aims[k] + _dot(within[k], new_errors), bits)
            return new_errors.at[k].set(own[k] - (code - zero[k]) * scale[k]), code

        new_errors, codes = lax.scan(one, jnp.zeros_like(own), jnp.arange(BLOCK))
        return lax.dynamic_update_slice_in_dim(errors, new_errors, start, 0), codes

    return lax.scan(block, jnp.zeros_like(weights), jnp.arange(0, len(weights), BLOCK))[1].reshape(weights.shape)
