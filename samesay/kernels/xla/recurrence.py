"""The gated delta rule, whose work follows the sequences that are in the step.

They are taken a tile at a time, the longest first. A tile goes from its snapshots through its logged tokens and its new
ones in turns of at most TURN tokens, which stop at the end of a page. All that needs no state is done for a whole turn
at once, so that only the matrices are left for the loop over its tokens. No shape depends on the batch or on the pages.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from samesay.kernels import delta
from samesay.kernels.padding import pad_axis
from samesay.kernels.recurrence import DeltaRule, StatePages, Trail, of_pages
from samesay.kernels.xla.shapes import Shapes
from samesay.kernels.xla.tiles import apart, repeat

TURN = 16
Matrices = Float[Array, "sequences heads key_dim value_dim"]


class Turn(NamedTuple):
    """A turn's tokens, as the matrices take them."""

    queries: Float[Array, "sequences TURN key_heads key_dim"]
    keys: Float[Array, "sequences TURN key_heads key_dim"]
    values: Float[Array, "sequences TURN heads value_dim"]
    rates: Float[Array, "sequences TURN heads"]
    kept: Float[Array, "sequences TURN heads"]

    @classmethod
    def of(cls, rule: DeltaRule, recent: Float[Array, "sequences taps-1+TURN channels"], logits: Array) -> "Turn":
        taps, keys, front = len(rule.taps), rule.key_heads * rule.key_dim, (len(recent), TURN)
        mixed = delta.convolved([recent[:, tap : tap + TURN] for tap in range(taps)], list(rule.taps[:, None, None]))
        *both, values = jnp.split(mixed, [keys, 2 * keys], axis=2)
        q, k = (delta.unit(x.reshape(*front, -1, rule.key_dim), axis=3) for x in both)
        write, decay = jnp.split(logits, 2, axis=2)
        gates = delta.gates(write, decay, rule.decay_log[None, None], rule.decay_bias[None, None])
        return cls(q * rule.key_dim**-0.5, k, values.reshape(*front, -1, rule.value_dim), *gates)


# Takes each sequence's matrices through so many of a turn's tokens. It also gives their outputs, shaped as the values.
Advance = Callable[[Matrices, Turn, Int[Array, " sequences"]], tuple[Matrices, Array]]


class _Walk(NamedTuple):
    done: Int[Array, " sequences"]  # tokens since the snapshot that it began at
    state: tuple[Matrices, Float[Array, "sequences taps-1 channels"]]
    outputs: Float[Array, "tokens outputs"]
    pages: StatePages


def delta_rule(
    shapes: Shapes, rule: DeltaRule, x: Array, pages: StatePages, trail: Trail, advance: Advance | None = None
) -> tuple[Array, StatePages]:
    (count, size, _), (taps, channels), tile = pages.log.shape, rule.taps.shape, shapes.sequences
    advance, totals = advance or functools.partial(_advance, shapes), pad_axis(trail.totals, 0, tile)
    sequences = [pad_axis(y, 0, tile) for y in (trail.starts[:-1], trail.snapshot, trail.log, trail.logged)]
    order, offsets = jnp.argsort(-totals).astype(jnp.int32), jnp.arange(TURN, dtype=jnp.int32)[None]
    tiles = lax.optimization_barrier((jnp.sum(totals > 0, dtype=jnp.int32) + tile - 1) // tile)

    def one_tile(index: Array, results: tuple[Array, StatePages]) -> tuple[Array, StatePages]:
        own = lax.dynamic_slice_in_dim(order, index * tile, tile)
        total, first, snapshot, log, logged = (y[own] for y in (totals, *sequences))

        def one_turn(walk: _Walk) -> _Walk:
            (matrices, tails), at = walk.state, walk.done[:, None] + offsets
            length = jnp.minimum(jnp.minimum(size - walk.done % size, TURN), total - walk.done)
            is_logged = at < logged[:, None]
            token = jnp.where(is_logged | (offsets >= length[:, None]), len(x), (first - logged)[:, None] + at)

            def gather(at: Array, token: Array, is_logged: Array, tails: Array) -> tuple[Array, Array]:
                old, new = of_pages(walk.pages.log, log[:, None], at), x.at[token].get(mode="fill", fill_value=0)
                rows = jnp.where(is_logged[..., None], old, new)
                return rows, jnp.concatenate([tails, rows[..., :channels]], axis=1)

            rows, recent = apart(shapes, tiles, gather, at, token, is_logged, tails)
            matrices, y = advance(matrices, apart(shapes, tiles, Turn.of, rule, recent, rows[..., channels:]), length)
            state = matrices, jax.vmap(lambda rows, n: lax.dynamic_slice_in_dim(rows, n, taps - 1))(recent, length)

            page = trail.pages.at[token].get(mode="fill", fill_value=-1)
            page = jnp.where(page < 0, count, page)
            filled = jnp.where(at % size == size - 1, page, count).min(axis=1)
            snapshots = jax.tree.map(
                lambda all_, new: all_.at[filled].set(new, mode="drop"), walk.pages.snapshots, state
            )
            pages = StatePages(snapshots, walk.pages.log.at[page, at % size].set(rows, mode="drop"))
            outputs = walk.outputs.at[token].set(y.reshape(tile, TURN, -1), mode="drop")
            return _Walk(walk.done + length, state, outputs, pages)

        def taken_up(all_: Array) -> Array:
            return jnp.where(jnp.expand_dims(snapshot < 0, range(1, all_.ndim)), 0, of_pages(all_, snapshot))

        start = _Walk(jnp.zeros_like(total), jax.tree.map(taken_up, results[1].snapshots), *results)
        return lax.while_loop(lambda walk: (walk.done < total).any(), one_turn, start)[2:]

    return repeat(tiles, one_tile, (jnp.zeros((len(x), len(rule.decay_log) * rule.value_dim), jnp.float32), pages))


def _advance(shapes: Shapes, matrices: Matrices, turn: Turn, lengths: Array) -> tuple[Matrices, Array]:
    group, (sequences, heads, _, _) = matrices.shape[1] // turn.keys.shape[2], matrices.shape

    def read(matrices: Matrices, at: Array) -> Array:
        if shapes.sums_columns:
            return delta.read(matrices, at)
        return jnp.matmul(at.swapaxes(2, 3), matrices, precision=lax.Precision.HIGHEST)

    def one_token(index: Array, done: tuple[Matrices, Array]) -> tuple[Matrices, Array]:
        (old, outputs), now = done, Turn(*(lax.dynamic_index_in_dim(x, index, 1, keepdims=False) for x in turn))
        query, key = (jnp.repeat(x, group, axis=1)[..., None] for x in (now.queries, now.keys))
        rate, kept = (x.reshape(sequences, heads, 1, 1) for x in (now.rates, now.kept))
        new = delta.written(old, key, now.values[:, :, None], read(old, key), rate, kept)
        new = jnp.where((index < lengths)[:, None, None, None], new, old)
        return new, lax.dynamic_update_index_in_dim(outputs, read(new, query)[:, :, 0], index, 1)

    return repeat(lengths.max() if shapes.skips_padding else TURN, one_token, (matrices, jnp.zeros_like(turn.values)))
