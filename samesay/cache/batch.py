"""A batch: one flat, ragged axis of tokens that prefill and decode share."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from samesay.errors import InputError
from samesay.kernels.interface import Count, Ragged
from samesay.kernels.segments import located, owners


class Steering(NamedTuple):
    """Vectors to add to the input of each block."""

    table: Float[Array, "entries layers hidden"]
    chosen: Int[Array, " sequences"]  # each one's entry, or -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A step's tokens, and where they go. Positions are not stored, so they cannot disagree with the cache's slots."""

    tokens: Int[Array, " tokens"]
    ragged: Ragged
    outputs: Int[Array, " rows"]  # the indices of the tokens whose logits are wanted
    live_outputs: Count
    evicted: Int[Array, " sequences"] | None = None  # positions that have left the cache
    adapters: Int[Array, " sequences"] | None = None  # of an adapted model's, or -1. None: its first, for all.
    steering: Steering | None = None
    features: Float[Array, "tokens hidden"] | None = None  # for a draft head

    @property
    def live_tokens(self) -> Count:
        return self.ragged.starts[-1]

    @property
    def owners(self) -> Int[Array, " tokens"]:
        """Each token's sequence."""
        return located(jnp.asarray(self.ragged.starts), len(self.tokens))[0]

    @property
    def positions(self) -> Int[Array, " tokens"]:
        """Each token's position in its sequence, and 0 for padding."""
        token, ragged = jnp.arange(len(self.tokens), dtype=jnp.int32), self.ragged
        ends = jnp.asarray(ragged.lengths if self.evicted is None else ragged.lengths + self.evicted)
        return jnp.where(token < self.live_tokens, (ends - ragged.starts[1:])[self.owners] + token, 0)

    @property
    def output_lengths(self) -> Int[Array, " rows"]:
        """How many tokens each output comes after."""
        return self.positions[self.outputs] + 1

    def clashing(self, num_pages: int, page_size: int) -> Bool[Array, " sequences"]:
        """The sequences that write to a page which another writes too."""
        places, count = self.ragged.places(len(self.tokens), num_pages, page_size), len(self.ragged.lengths)
        pages, writers = jax.lax.sort((places.page, places.sequence), num_keys=2)
        shared = (pages[1:] == pages[:-1]) & (pages[1:] < num_pages) & (writers[1:] != writers[:-1])
        return jnp.zeros(count, bool).at[writers[1:]].max(shared).at[writers[:-1]].max(shared)

    def steerer(self) -> Callable[[int, Array], Array]:
        """A function that steers the input of a layer. Whatever gets no vector keeps its bits."""
        if self.steering is None:
            return lambda _, x: x
        table, chosen = self.steering.table, self.steering.chosen[self.owners]

        def steer(layer: int, x: Array) -> Array:
            vectors = table[chosen, layer]
            return jnp.where((chosen >= 0)[:, None] & (vectors != 0), x + vectors, x)

        return steer


class Span(NamedTuple):
    """One sequence's part of a batch."""

    tokens: Sequence[int]
    start: int  # the position of the first of `tokens`; the cache already holds all before it
    pages: Sequence[int]  # the sequence's pages in order, enough for `start + len(tokens)` positions
    outputs: int = 1  # logits are wanted for this many of the last tokens
    evicted: int = 0  # how many of the earlier positions have left the cache, and so take no room in `pages`
    adapter: int | None = None  # which of an adapted model's it uses, if the spans differ in that


class BatchShape(NamedTuple):
    tokens: int
    outputs: int
    sequences: int
    pages: int


def make_batch(spans: Sequence[Span], shape: BatchShape | None = None) -> Batch:
    """Lays the spans end to end, padded to `shape`. Logits come out in the same order.

    Tokens, starts and pages may be traced. What is not traced becomes NumPy arrays.
    """
    early = any(not isinstance(span.start, jax.core.Tracer) and span.start < 0 for span in spans)
    if not spans or early or any(not 0 <= span.outputs <= len(span.tokens) for span in spans):
        raise InputError("a batch needs a span or more, each with start >= 0 and no more outputs than tokens")
    shape = shape or BatchShape(
        tokens=max(1, sum(len(span.tokens) for span in spans)),
        outputs=max(1, sum(span.outputs for span in spans)),
        sequences=len(spans),
        pages=max(len(span.pages) for span in spans),
    )
    starts = [0, *itertools.accumulate(len(span.tokens) for span in spans)]
    outputs = [range(end - span.outputs, end) for span, end in zip(spans, starts[1:], strict=True)]
    pages = [_joined([span.pages], shape.pages, -1) for span in spans]  # so too few pages is an error
    lengths = [span.start + len(span.tokens) - span.evicted for span in spans]
    adapters = [-1 if span.adapter is None else span.adapter for span in spans]
    ragged = Ragged(
        _joined([starts], shape.sequences + 1, starts[-1]),
        _joined([lengths], shape.sequences),
        _joined(pages, shape.sequences * shape.pages, -1).reshape(shape.sequences, shape.pages),
    )
    return Batch(
        _joined([span.tokens for span in spans], shape.tokens),
        ragged,
        _joined(outputs, shape.outputs),
        _joined([[sum(map(len, outputs))]], 1).reshape(()),
        _joined([[span.evicted for span in spans]], shape.sequences),
        _joined([adapters], shape.sequences, -1) if any(span.adapter is not None for span in spans) else None,
    )


def pack_batch(
    tokens: Int[Array, "sequences width"], counts: Array, held: Array, page_table: Array, size: int
) -> Batch:
    """`make_batch` on the device, for `size` tokens and one output a sequence.

    Each sequence has `held` tokens in the cache, and brings its first `counts` of these.
    """
    starts, sequence, offset = owners(counts, size)
    ragged, outputs = Ragged(starts, held + counts, page_table), jnp.maximum(starts[1:] - 1, 0)
    return Batch(tokens[sequence, offset], ragged, outputs, jnp.int32(len(counts)))


def _joined(parts: Sequence[Any], size: int, fill: int = 0) -> Any:
    """The parts end to end, filled up to this size."""
    xp: Any = jnp if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(parts)) else np
    arrays = [xp.asarray(list(part) if isinstance(part, range) else part, np.int32) for part in parts]
    return xp.concatenate([*arrays, xp.full(size - sum(map(len, arrays)), fill, np.int32)])
