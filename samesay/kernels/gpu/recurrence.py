"""The gated delta rule. A program keeps a strip of columns of one head's matrix in registers, for one sequence.

A column never meets another, so programs exchange nothing, and each writes its own part of a snapshot's matrices. But
several read the same queries and keys, and a sequence may reuse a page that it began from. So the log, and a snapshot's
last inputs, are written only after the kernel.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Bool, Int

from samesay.kernels import delta
from samesay.kernels.gpu.launch import across, down, launch
from samesay.kernels.padding import power_of_two
from samesay.kernels.recurrence import DeltaRule, StatePages, Trail

MOST_KEY_DIM, MOST_TAPS = 256, 8  # more would not fit in registers
_STRIP = 32


def delta_rule(rule: DeltaRule, x: Array, pages: StatePages, trail: Trail, interpret: bool) -> tuple[Array, StatePages]:
    ((matrices, tails), log), (count, size, _) = pages, pages.log.shape
    heads, sequences, (page, slot) = len(rule.decay_log), len(trail.logged), trail.places(count, size)
    fills, most = (page < count) & (slot == size - 1), min(len(x), len(x) // size + sequences, count)
    ends = jnp.where(fills, jnp.cumsum(fills, dtype=jnp.int32) - 1, most)  # each snapshot's number among the step's
    held = tails if tails.size else None
    results = [
        jax.ShapeDtypeStruct(matrices.shape, jnp.float32),
        jax.ShapeDtypeStruct(log.shape, jnp.float32),
        jax.ShapeDtypeStruct((len(x), heads * rule.value_dim), jnp.float32),
        None if held is None else jax.ShapeDtypeStruct((most, *tails.shape[1:]), jnp.float32),
    ]
    grid = sequences, heads, pl.cdiv(rule.value_dim, _STRIP)
    # The log goes through untouched. Were its update not bound to follow the kernel, XLA would copy it first.
    call = launch(_kernel, results, grid, name="delta_rule", interpret=interpret, aliases={0: 0, 1: 1})
    matrices, log, out, new = call(matrices, log, held, x, rule, trail._replace(pages=jnp.where(fills, page, -1)), ends)
    if new is not None:
        filled = jnp.full(most, count, jnp.int32).at[ends].set(page, mode="drop")
        tails = tails.at[filled].set(new, mode="drop")
    return out, StatePages((matrices, tails), log.at[page, slot].set(x, mode="drop"))


class _Channels(NamedTuple):
    """Some of a token's inputs: a column of a query or of a key, a row of values, or one logit."""

    at: Int[Array, "rows columns"]
    inside: Bool[Array, "rows columns"]

    def load(self, ref: Any, *front: Array | int, when: Array | bool = True) -> Array:
        return plt.load(ref.at[(*front, self.at)], mask=self.inside & when, other=0)


def _kernel(matrices: Any, log: Any, tails: Any, x: Any, rule: Any, trail: Trail, ends: Any, *results: Any) -> None:
    """`trail.pages` names only the pages that a token fills."""
    (new_matrices, _log, out, new_tails), (sequence, head, strip) = results, map(pl.program_id, range(3))
    (count, heads, key_dim, value_dim), (taps, channels) = matrices.shape, rule.taps.shape
    first, end = trail.starts[sequence], trail.starts[sequence + 1]

    @pl.when(first < end)
    def _() -> None:
        snapshot, page, logged = trail.snapshot[sequence], trail.log[sequence], trail.logged[sequence]
        lacking = (snapshot >= count) | (logged > 0) & ((page < 0) | (page >= count))
        resumes, total = (snapshot >= 0) & ~lacking, logged + end - first

        group, keys = heads // rule.key_heads, rule.key_heads * key_dim
        row, column = down(power_of_two(key_dim)), strip * _STRIP + across(_STRIP)
        mixed = [_Channels(start + lax.div(head, group) * key_dim + row, row < key_dim) for start in (0, keys)]
        mixed.append(_Channels(2 * keys + head * value_dim + column, column < value_dim))
        logits = [_Channels(start + head + across(1), across(1) == 0) for start in (channels, channels + heads)]
        cells, leads = (row < key_dim) & (column < value_dim), (lax.rem(head, group) == 0) & (strip == 0)
        weights = [[part.load(rule.taps, tap) for tap in range(taps)] for part in mixed]
        decay_log, decay_bias = rule.decay_log[head], rule.decay_bias[head]

        def inputs(index: Array) -> list[Array]:
            is_logged, token = index < logged, first + index - logged
            from_log = [part.load(log, page, index, when=is_logged & ~lacking) for part in mixed + logits]
            from_x = [part.load(x, token, when=~is_logged & (token < end)) for part in mixed + logits]
            return [jnp.where(is_logged, old, new) for old, new in zip(from_log, from_x, strict=True)]

        def one_token(index: Array, state: tuple[Array, list[list[Array]], list[Array]]) -> Any:
            """The next token's inputs are on their way while this one's are used."""
            (matrix, before, (*given, write, decay)), following = state, inputs(index + 1)
            recent = [[*old, new] for old, new in zip(before, given, strict=True)]
            query, key, value = map(delta.convolved, recent, weights)
            key, gates = delta.unit(key, 0), delta.gates(write, decay, decay_log, decay_bias)
            matrix = delta.written(matrix, key, value, delta.read(matrix, key), *gates)

            @pl.when(index >= logged)
            def _() -> None:
                token, answer = first + index - logged, delta.read(matrix, delta.unit(query, 0) * key_dim**-0.5)
                plt.store(out.at[token, head * value_dim + column], answer, mask=column < value_dim)

                @pl.when(trail.pages[token] >= 0)
                def _() -> None:
                    plt.store(new_matrices.at[trail.pages[token], head, row, column], matrix, mask=cells)
                    for part, last, owns in zip(mixed, recent, (leads, leads, jnp.bool_(True)), strict=True):
                        for tap, values in enumerate(last[1:]):
                            plt.store(new_tails.at[ends[token], tap, part.at], values, mask=part.inside & owns)

            return matrix, [last[1:] for last in recent], following

        matrix = plt.load(matrices.at[snapshot, head, row, column], mask=cells & resumes, other=0)
        before = [[part.load(tails, snapshot, tap, when=resumes) for tap in range(taps - 1)] for part in mixed]
        lax.fori_loop(0, total, one_token, (jnp.where(lacking, jnp.nan, matrix), before, inputs(jnp.int32(0))))
