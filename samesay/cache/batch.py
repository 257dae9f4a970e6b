"""A batch: one flat, ragged axis of tokens that prefill and decode share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from samesay.errors import InputError
from samesay.kernels.interface import Count, Ragged
from samesay.kernels.segments import owners


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    tokens: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    ragged: Ragged
    outputs: Int[Array, " rows"]  # the indices of the tokens whose logits are wanted
    live_outputs: Count
    adapters: Int[Array, " sequences"] | None = None  # of an adapted model's, or -1. None: its first, for all.

    @property
    def live_tokens(self) -> Count:
        return self.ragged.starts[-1]

    @property
    def output_lengths(self) -> Int[Array, " rows"]:
        """How many tokens each output comes after."""
        return self.positions[self.outputs] + 1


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
    """Lays the spans end to end in NumPy arrays, padded to `shape`. Logits come out in the same order."""
    if not spans or any(span.start < 0 or not 0 <= span.outputs <= len(span.tokens) for span in spans):
        raise InputError("a batch needs a span or more, each with start >= 0 and no more outputs than tokens")
    shape = shape or BatchShape(
        tokens=max(1, sum(len(span.tokens) for span in spans)),
        outputs=max(1, sum(span.outputs for span in spans)),
        sequences=len(spans),
        pages=max(len(span.pages) for span in spans),
    )
    tokens: list[int] = []
    positions: list[int] = []
    outputs: list[int] = []
    starts = [0]
    page_table: Any = np.full((shape.sequences, shape.pages), -1, np.int32)  # so too few pages is an error
    for row, span in enumerate(spans):
        tokens.extend(span.tokens)
        positions.extend(range(span.start, span.start + len(span.tokens)))
        outputs.extend(range(len(tokens) - span.outputs, len(tokens)))
        starts.append(len(tokens))
        page_table[row, : len(span.pages)] = span.pages
    lengths = [span.start + len(span.tokens) - span.evicted for span in spans]
    adapters = [-1 if span.adapter is None else span.adapter for span in spans]
    ragged = Ragged(_padded(starts, shape.sequences + 1, len(tokens)), _padded(lengths, shape.sequences), page_table)
    return Batch(
        _padded(tokens, shape.tokens),
        _padded(positions, shape.tokens),
        ragged,
        _padded(outputs, shape.outputs),
        _padded([len(outputs)], 1).reshape(()),
        _padded(adapters, shape.sequences, -1) if any(span.adapter is not None for span in spans) else None,
    )


def pack_batch(
    tokens: Int[Array, "sequences width"], counts: Array, start: Array, held: Array, page_table: Array, size: int
) -> Batch:
    """`make_batch` on the device, for `size` tokens and one output a sequence.

    Each sequence brings its first `counts` tokens from position `start` on, and has `held` in the cache.
    """
    starts, sequence, offset = owners(counts, size)
    ragged, outputs = Ragged(starts, held + counts, page_table), jnp.maximum(starts[1:] - 1, 0)
    return Batch(tokens[sequence, offset], start[sequence] + offset, ragged, outputs, jnp.int32(len(counts)))


def _padded(values: list[int], size: int, fill: int = 0) -> Any:
    array = np.full(size, fill, np.int32)
    array[: len(values)] = values
    return array
