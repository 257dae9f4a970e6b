"""Layers that carry a state from token to token. docs/hybrids.md says how they keep the promise.

A token's state is always worked out from the last snapshot, one token at a time, through the inputs logged since. So
its bits cannot depend on where a step began, and to roll back is only to count fewer tokens.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from samesay.kernels.segments import located
from samesay.kernels.tiling import tree_sum

_CHUNK = 64  # tokens between the states that a backward pass keeps


class Rule(Protocol):
    """A recurrence. It is a pytree of its parameters."""

    def start(self) -> Any:
        """The state before any token: a pytree of float32 zeros."""

    def __call__(self, state: Any, x: Float[Array, " width"]) -> tuple[Any, Float[Array, " outputs"]]:
        """The state after one more token, and that token's outputs."""


class StatePages(NamedTuple):
    snapshots: Any  # a rule's states, with an axis for the pages in front: each after its page's last token
    log: Float[Array, "pages page_size width"]  # the inputs of each page's tokens

    @classmethod
    def empty(cls, state: Any, width: int, pages: int, page_size: int) -> Self:
        snapshots = jax.tree.map(lambda x: jnp.zeros((pages, *x.shape), jnp.float32), state)
        return cls(snapshots, jnp.zeros((pages, page_size, width), jnp.float32))


class Trail(NamedTuple):
    """Where each sequence of a step takes up its recurrence, and where its new tokens are logged.

    Everything that a sequence reads is as it was before the step, and no other sequence writes to it in the step. A
    page that it lacks is an error, or gives NaN.
    """

    starts: Int[Array, " sequences+1"]  # as in `Ragged`. A sequence that brings no tokens is ignored.
    snapshot: Int[Array, " sequences"]  # the page that has its last, or -1 to start from zeros
    log: Int[Array, " sequences"]  # the page of the tokens since then, if there are any
    logged: Int[Array, " sequences"]  # how many those are. Its new tokens take the slots that follow.
    pages: Int[Array, " tokens"]  # or -1. One in a page's last slot leaves a snapshot. No two have one slot of a page.

    @classmethod
    def of(cls, starts: Array, positions: Array, page_table: Array, pages: StatePages) -> Self:
        """From a table in which -1 leaves a page out. If a sequence names a page twice, the later place has it.

        A sequence lacks a snapshot that another is making in the same step.
        """
        count, size, _ = pages.log.shape
        sequences, (owner, _) = jnp.arange(len(page_table), dtype=jnp.int32), located(starts, len(positions))

        def at(rows: Array, places: Array) -> Array:
            page = page_table.at[rows, places].get(mode="fill", fill_value=-1)
            return jnp.where((page < 0) | (page >= count), count, page)

        place, logged = jnp.divmod(positions.at[starts[:-1]].get(mode="clip"), size)
        is_live = jnp.arange(len(positions), dtype=jnp.int32) < starts[-1]
        page = jnp.where(is_live, at(owner, positions // size), count)
        last = jnp.zeros(count + 1, jnp.int32).at[page].max(positions // size)
        written = jnp.where((page < count) & (last[page] == positions // size), page, -1)
        snapshot, writers = at(sequences, place - 1), jnp.full(count + 1, -1, jnp.int32).at[page].max(owner)
        snapshot = jnp.where((writers[snapshot] < 0) | (writers[snapshot] == sequences), snapshot, count)
        return cls(starts, jnp.where(place > 0, snapshot, -1), at(sequences, place), logged, written)

    @property
    def totals(self) -> Int[Array, " sequences"]:
        """How many tokens each sequence goes through, the logged ones included."""
        new = jnp.diff(self.starts)
        return jnp.where(new > 0, self.logged + new, 0)

    def places(self, count: int, size: int) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
        """Each token's page among `count`, or one past them if it is not logged; and its slot."""
        owner, offset = located(self.starts, len(self.pages))
        is_logged = (self.pages >= 0) & (jnp.arange(len(self.pages), dtype=jnp.int32) < self.starts[-1])
        return jnp.where(is_logged, self.pages, count), (self.logged[owner] + offset) % size


def of_pages(pool: Array, *indices: Array) -> Array:
    """Part of a pool, with NaN for any page that it does not have."""
    return pool.at[indices].get(mode="fill", wrap_negative_indices=False)


class DeltaShape(NamedTuple):
    """The sizes of a `DeltaRule`."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule (Yang et al., arXiv 2412.06464) behind a short convolution. Implements `Rule`.

    A token's inputs are its queries, keys and values, then a logit for each value head's rate of writing, and one for
    its decay. Neighbouring value heads share a key head. docs/arithmetic.md has the order of the CPU's sums.
    """

    taps: Float[Array, "taps channels"]  # the last is for the token itself
    decay_log: Float[Array, " heads"]
    decay_bias: Float[Array, " heads"]
    key_heads: int = dataclasses.field(metadata={"static": True})
    key_dim: int = dataclasses.field(metadata={"static": True})

    @property
    def value_dim(self) -> int:
        return (self.taps.shape[1] - 2 * self.key_heads * self.key_dim) // self.decay_log.shape[0]

    def start(self) -> tuple[Float[Array, "heads key_dim value_dim"], Float[Array, "taps-1 channels"]]:
        """Each head's matrix, and the last inputs of the convolution."""
        (taps, channels), heads = self.taps.shape, self.decay_log.shape[0]
        shapes = (heads, self.key_dim, self.value_dim), (taps - 1, channels)
        return jnp.zeros(shapes[0], jnp.float32), jnp.zeros(shapes[1], jnp.float32)

    def __call__(self, state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        (matrices, tail), heads, keys = state, len(self.decay_log), self.key_heads * self.key_dim
        mixed, write, decay = jnp.split(x, [len(x) - 2 * heads, len(x) - heads])
        recent = jnp.concatenate([tail, mixed[None]])
        q, k, v = jnp.split(jax.nn.silu(tree_sum(recent * self.taps, axis=0)), [keys, 2 * keys])
        q, k = (jnp.repeat(_unit(y.reshape(self.key_heads, -1)), heads // self.key_heads, axis=0) for y in (q, k))
        kept = jnp.exp(-jnp.exp(self.decay_log) * jax.nn.softplus(decay + self.decay_bias))[:, None]
        recalled = kept * tree_sum(matrices * k[..., None], axis=1)
        change = (v.reshape(heads, -1) - recalled) * jax.nn.sigmoid(write)[:, None]
        matrices = kept[..., None] * matrices + k[..., None] * change[:, None]
        return (matrices, recent[1:]), tree_sum(matrices * (q * self.key_dim**-0.5)[..., None], axis=1).reshape(-1)


def _unit(x: Float[Array, "heads width"]) -> Array:
    return x * lax.rsqrt(tree_sum(x * x, axis=1) + 1e-6)[:, None]


def scan(rule: Rule, x: Float[Array, "tokens width"], pages: StatePages, trail: Trail) -> tuple[Array, StatePages]:
    """Any rule in plain JAX, one token of one sequence at a time, so that no shape depends on the batch."""
    zeros, (count, size, _), totals = rule.start(), pages.log.shape, trail.totals
    outputs = jnp.zeros((len(x), jax.eval_shape(lambda: rule(zeros, x[0])[1]).size), jnp.float32)

    def one_sequence(s: Array, done: tuple[Array, Any]) -> tuple[Array, Any]:
        first, snapshot, logged = trail.starts[s], trail.snapshot[s], trail.logged[s]

        def one_token(i: Array, now: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
            (state, outputs, snapshots), token = now, jnp.where(i < logged, len(x), first + i - logged)
            given = jnp.where(i < logged, of_pages(pages.log, trail.log[s], i), x.at[token].get(mode="clip"))
            state, y = lax.optimization_barrier(rule(*lax.optimization_barrier((state, given))))
            page = trail.pages.at[token].get(mode="fill", fill_value=-1)
            page = jnp.where((page >= 0) & (i % size == size - 1), page, count)
            snapshots = jax.tree.map(lambda all_, one: all_.at[page].set(one, mode="drop"), snapshots, state)
            return state, outputs.at[token].set(y, mode="drop"), snapshots

        state = jax.tree.map(lambda all_: jnp.where(snapshot < 0, 0, of_pages(all_, snapshot)), done[1])
        return lax.fori_loop(0, totals[s], one_token, (state, *done))[1:]

    live = jnp.sum(trail.starts[:-1] < trail.starts[-1], dtype=jnp.int32)
    outputs, snapshots = lax.fori_loop(0, live, one_sequence, (outputs, pages.snapshots))
    return outputs, StatePages(snapshots, pages.log.at[trail.places(count, size)].set(x, mode="drop"))


def whole_rows(rule: Rule, x: Float[Array, "length width"], positions: Int[Array, " length"]) -> Array:
    """A rule over sequences that lie end to end, for derivatives. It starts again at each position of 0."""

    def one_token(state: Any, given: tuple[Array, Array]) -> tuple[Any, Array]:
        return rule(jax.tree.map(lambda part: jnp.where(given[1] == 0, 0, part), state), given[0])

    size = min(len(x), _CHUNK)
    chunks = jax.tree.map(
        lambda y: jnp.pad(y, [(0, -len(y) % size)] + [(0, 0)] * (y.ndim - 1)).reshape(-1, size, *y.shape[1:]),
        (x, positions),
    )
    outputs = lax.scan(jax.checkpoint(lambda state, chunk: lax.scan(one_token, state, chunk)), rule.start(), chunks)[1]
    return outputs.reshape(-1, outputs.shape[2])[: len(x)]
