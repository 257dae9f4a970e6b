"""The state that stays on the device from step to step: where each running sequence stands, in a row for each slot.

The host writes a slot once, when a sequence takes it. From then on the device knows the sequence better than the host
does, so a step can start before the results of the last one have been read.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from samesay.cache import Batch
from samesay.cache.batch import Steering
from samesay.decode.draws import Draws, Edits, Row, draws_without_edits
from samesay.decode.processors import Processor
from samesay.decode.speculation import Drafts
from samesay.kernels.interface import Count, Ragged
from samesay.kernels.segments import owners

LATEST = -1  # as a span's start: its tokens are its sequence's newest, which the device knows


class Latest(NamedTuple):
    """The end of each slot's sequence."""

    length: Int[Array, " slots"]
    tokens: Int[Array, "slots 2"]  # the last two: a drafter may not have seen either


class Rows(NamedTuple):
    """Whose each row of a step's logits is."""

    slots: Int[Array, " rows"]
    given: Int[Array, " rows"]  # a token to score, or -1 to draw one
    lengths: Int[Array, " rows"]  # how many tokens it comes after
    live: Count


class Spans(NamedTuple):
    """All that the host sends for a step."""

    tokens: Int[Array, " tokens"]  # end to end. Those of a span that starts at LATEST are ignored.
    columns: Int[Array, "sequences 5"]  # each one's slot, start, and counts of tokens, outputs and evicted positions
    given: Int[Array, " rows"]
    adapters: Int[Array, " sequences"] | None
    steered: Int[Array, " sequences"] | None = None  # each one's slot if it is steered, or else -1

    def unpacked(
        self,
        page_tables: Int[Array, "groups slots width"],
        latest: Latest,
        vectors: Float[Array, "slots layers hidden"] | None = None,
    ) -> tuple[Batch, Rows]:
        slots, start, counts, outputs, evicted = self.columns.T
        known, start = start == LATEST, jnp.where(start == LATEST, latest.length[slots] - counts, start)
        starts, span, offset = owners(counts, len(self.tokens))
        live = jnp.arange(len(self.tokens), dtype=jnp.int32) < starts[-1]
        newest = latest.tokens[slots[span], offset - counts[span] + 2]
        bounds, owner, place = owners(outputs, len(self.given))
        wanted = jnp.arange(len(self.given), dtype=jnp.int32) < bounds[-1]
        batch = Batch(
            jnp.where(live & known[span], newest, self.tokens),
            Ragged(starts, start + counts - evicted, page_tables[:, slots]),
            jnp.where(wanted, starts[owner + 1] - outputs[owner] + place, 0),
            bounds[-1],
            evicted,
            self.adapters,
            None if self.steered is None or vectors is None else Steering(vectors, self.steered),
        )
        return batch, Rows(slots[owner], self.given, batch.output_lengths, batch.live_outputs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chains:
    """Users' processors. They are a part of the program, so they are named with each step and not stored."""

    index: Int[Array, " slots"]
    chains: tuple[tuple[Processor, ...], ...] = dataclasses.field(metadata={"static": True})


class Progress(NamedTuple):
    """Each slot's sequence, and how its next token is to be drawn."""

    latest: Latest
    draws: Draws  # with no edits
    edits: Edits | None = None  # apart from the draws, since most steps go without

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        """The progress of these rows, in NumPy arrays, with no edits."""
        lengths, last = [len(row.tokens) for row in rows], [[0, 0, *row.tokens[-2:]][-2:] for row in rows]
        arrays: Any = np.array(lengths, np.int32), np.array(last, np.int32)
        return cls(Latest(*arrays), draws_without_edits(rows))

    def draws_for(self, rows: Rows, chains: Chains | None) -> Draws:
        edits = self.edits and (
            dataclasses.replace(self.edits, chain=chains.index, chains=chains.chains) if chains else self.edits
        )
        draws = jax.tree.map(lambda x: x[rows.slots], dataclasses.replace(self.draws, edits=edits))
        return dataclasses.replace(draws, given=rows.given)

    def advanced(self, rows: Rows, tokens: Int[Array, "rows most"], counts: Array, after: Draws) -> "Progress":
        """The progress once each row has drawn the first `counts` of its `tokens`, which leaves these draws."""
        drew = (jnp.arange(len(counts), dtype=jnp.int32) < rows.live) & (rows.given < 0)
        slots = jnp.where(drew, rows.slots, len(self.latest.length))

        def put(old: Array, new: Array) -> Array:
            return old.at[slots].set(new, mode="drop")

        tokens = jnp.concatenate([self.latest.tokens[rows.slots], tokens], axis=1)
        last = jnp.take_along_axis(tokens, counts[:, None] + np.array([[0, 1]], np.int32), axis=1)
        draws, edits = self.draws, self.edits
        mirostat = dataclasses.replace(
            draws.mirostat, allowance=put(draws.mirostat.allowance, after.mirostat.allowance)
        )
        if edits and after.edits:
            edits = dataclasses.replace(edits, history=put(edits.history, after.edits.history))
        latest = Latest(put(self.latest.length, rows.lengths + counts), put(self.latest.tokens, last))
        return Progress(
            latest, dataclasses.replace(draws, digest=put(draws.digest, after.digest), mirostat=mirostat), edits
        )


class Guesses(NamedTuple):
    """The host's guesses at how each slot's sequence goes on. It may have gone on since, as guessed or not."""

    tokens: Int[Array, "slots 2*most+3"]  # the last two that the host knew, and then its guesses
    columns: Int[Array, "slots 3"]  # the length that it knew, the length with its guesses, and the most drafts

    def aligned(self, latest: Latest) -> Drafts:
        """What is left of them after the sequence's newest tokens, if they had those right."""
        known, guessed, room = self.columns.T
        places = (latest.length - known)[:, None] + jnp.arange((self.tokens.shape[1] + 1) // 2, dtype=jnp.int32)[None]
        tokens = jnp.take_along_axis(self.tokens, places, axis=1, mode="clip")
        right = (tokens[:, :2] == latest.tokens).all(axis=1)
        return Drafts(tokens[:, 2:], jnp.where(right, jnp.clip(guessed - latest.length, 0, room), 0))
