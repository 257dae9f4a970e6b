"""Speculative decoding: drafting tokens, and checking them in one step.

The target draws every token as it always does, and a draft is accepted if it is that very token (Daliri, Musco and
Suresh, arXiv 2408.07978). So drafts can be anything at all. A drafter is right often because it draws with the same
noise. A rejected draft leaves keys behind in the cache, past the sequence's length, for the next step to overwrite.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from samesay.cache import Batch, KVCache
from samesay.cache.batch import pack_batch
from samesay.decode.draws import Drawn, Draws
from samesay.decode.sampler import Weightless, sample
from samesay.kernels.interface import Count, Ragged
from samesay.kernels.segments import owners
from samesay.model.causal import CausalLM, Visit, own_forward
from samesay.model.heads import Head

# A draft is right about as often as its probability to this power, as measured for SmolLM2-135M drafting for 1.7B.
_CONFIDENCE = 0.7
_NEVER = -1e30  # the logit of a token that a drafter lacks


class Drafts(NamedTuple):
    """For each row of `Draws`, guesses at its next tokens."""

    tokens: Int[Array, "rows most"]
    counts: Int[Array, " rows"]


class Tried(NamedTuple):
    """Drafts that have been through the model."""

    drafts: Drafts
    logits: Float[Array, "places vocabulary"]
    first: Int[Array, " rows"]  # where each row's places begin
    lengths: Int[Array, " rows"]  # before the drafts
    live: Count


class Verified(NamedTuple):
    drawn: Drawn  # with axes [rows, most + 1] in front
    counts: Int[Array, " rows"]  # of the tokens drawn: the drafts that were accepted, and one more
    draws: Draws  # for each row's token after those


class Goal(NamedTuple):
    """When a drafter stops."""

    counts: Int[Array, " rows"]  # the most tokens
    least_chance: Float[Array, ""]  # or sooner, when it thinks a row's drafts are all right with no more than this


def draft(
    model: CausalLM, cache: KVCache, batch: Batch, draws: Draws, goal: Goal, most: int, vocabulary: int
) -> tuple[Drafts, KVCache]:
    """Draws up to `most` tokens with a drafter, for a target of this `vocabulary`. Each sequence has one output."""
    lacking, head = max(0, vocabulary - model.config.vocabulary), model if isinstance(model, Head) else None

    def one_more(state: _Drafting) -> _Drafting:
        batch, (tokens, counts) = state.batch, state.drafts
        x, cache = model.hidden(state.cache, within_vocabulary(model, batch), step := model.step_of(batch))
        x, step = x[batch.outputs], dataclasses.replace(step, live=batch.live_outputs)
        logits = model.logits(x, step)
        if model.shortlist is not None:
            logits = jnp.pad(logits, [(0, 0), (0, 1)], constant_values=_NEVER)[:, model.shortlist]
        logits = jnp.pad(logits[:, :vocabulary], [(0, 0), (0, lacking)], constant_values=_NEVER)
        lengths = batch.output_lengths + int(head is not None)  # a head skips the first token
        drawn, draws = sample(model, logits, state.draws, lengths, batch.live_outputs)
        tokens = tokens.at[:, counts.max()].set(drawn.tokens)
        counts += state.going.astype(jnp.int32)
        chance = state.chance * jnp.exp(_CONFIDENCE * drawn.logprobs)
        going = state.going & (counts < goal.counts) & ~(chance < goal.least_chance)
        held, table = batch.ragged.lengths, batch.ragged.page_table
        packed = pack_batch(drawn.tokens[:, None], going.astype(jnp.int32), held, table, len(batch.tokens))
        following = dataclasses.replace(batch, tokens=packed.tokens, ragged=packed.ragged, outputs=packed.outputs)
        if head is not None:
            following = dataclasses.replace(
                following, features=head.carried(x, step).astype(jnp.float32)[packed.owners]
            )
        return _Drafting(Drafts(tokens, counts), going, chance, cache, following, draws)

    none = Drafts(jnp.zeros((len(goal.counts), most), jnp.int32), jnp.zeros_like(goal.counts))
    start = _Drafting(none, goal.counts > 0, jnp.ones(len(goal.counts), jnp.float32), cache, batch, draws)
    end = lax.while_loop(lambda state: state.going.any(), one_more, start)
    return end.drafts, end.cache


class _Drafting(NamedTuple):
    drafts: Drafts
    going: Bool[Array, " rows"]
    chance: Float[Array, " rows"]
    cache: KVCache
    batch: Batch
    draws: Draws


def within_vocabulary(model: CausalLM, batch: Batch) -> Batch:
    """The batch with only ids that this drafter has: a target may draw one that only pads its vocabulary."""
    return dataclasses.replace(batch, tokens=jnp.minimum(batch.tokens, model.config.vocabulary - 1))


def try_drafts(
    model: CausalLM, cache: KVCache, batch: Batch, drafts: Drafts, visit: Visit | None = None
) -> tuple[Tried, KVCache]:
    """Runs the model over a batch with its drafts, for `accept`.

    A row with drafts must be its sequence's last token. The batch's padding and pages must have room for them.
    """
    rows, most = drafts.tokens.shape
    longer, first = _with_drafts(batch, drafts, min(len(batch.tokens), rows * (most + 1)))
    logits, cache = own_forward(model, cache, longer, visit)
    return Tried(drafts, logits, first, batch.output_lengths, batch.live_outputs), cache


def accept(
    model: CausalLM | Weightless, tried: Tried, draws: Draws, allowed: UInt32[Array, "places words"] | None = None
) -> Verified:
    """Draws each row's tokens, for as long as its drafts are right."""
    drafts, (rows, most) = tried.drafts, tried.drafts.tokens.shape

    # A place at a time, since Mirostat needs the draw before. No time then goes on the places after a wrong draft.
    def draw_at(index: Array, going: Array, draws: Draws) -> tuple[Drawn, Draws]:
        filters = dataclasses.replace(draws.filters, temperature=jnp.where(going, draws.filters.temperature, 0))
        lengths, cheap = tried.lengths + index, dataclasses.replace(draws, filters=filters)
        logits, own = jax.tree.map(lambda x: x[tried.first + index], (tried.logits, allowed))
        drawn, after = sample(model, logits, cheap, lengths, tried.live, own)
        return drawn, _select(going, after, draws)

    def one_more(state: tuple[Array, Array, Verified]) -> tuple[Array, Array, Verified]:
        index, going, verified = state
        drawn, draws = draw_at(index, going, verified.draws)
        all_drawn = jax.tree.map(lambda all_, one: all_.at[:, index].set(one), verified.drawn, drawn)
        right = (index < drafts.counts) & (drawn.tokens == drafts.tokens[:, jnp.minimum(index, most - 1)])
        return index + 1, going & right, Verified(all_drawn, verified.counts + going.astype(jnp.int32), draws)

    live = jnp.arange(rows, dtype=jnp.int32) < tried.live
    one, _ = jax.eval_shape(draw_at, jnp.int32(0), live, draws)
    empty = jax.tree.map(lambda x: jnp.zeros((rows, most + 1, *x.shape[1:]), x.dtype), one)
    start = jnp.int32(0), live, Verified(empty, jnp.zeros(rows, jnp.int32), draws)
    return lax.while_loop(lambda state: state[1].any(), one_more, start)[2]


def _select(rows: Array, chosen: Any, others: Any) -> Any:
    """`where` by rows, over pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, others)


def _with_drafts(batch: Batch, drafts: Drafts, outputs: int) -> tuple[Batch, Int[Array, " rows"]]:
    """Puts each row's drafts after its token, with an output for each. Also gives where each row's outputs begin."""
    size, ragged = len(batch.tokens), batch.ragged
    row = jnp.arange(len(drafts.counts), dtype=jnp.int32)
    counts = jnp.where(row < batch.live_outputs, drafts.counts, 0)
    at = jnp.where(counts > 0, batch.outputs, size)
    added = jnp.zeros(size, jnp.int32).at[at].set(counts, mode="drop")
    row_of = jnp.zeros(size, jnp.int32).at[at].set(row, mode="drop")
    moved, source, past = owners(added + 1, size)
    tokens = jnp.where(past == 0, batch.tokens[source], drafts.tokens[row_of[source], past - 1])
    starts = moved[ragged.starts]
    lengths = ragged.lengths + jnp.diff(starts) - jnp.diff(ragged.starts)
    first, output_row, place = owners(counts + 1, outputs)
    return dataclasses.replace(
        batch,
        tokens=tokens,
        ragged=Ragged(starts, lengths, ragged.page_table),
        outputs=jnp.minimum(moved[batch.outputs[output_row]] + place, size - 1),
        live_outputs=batch.live_outputs + counts.sum(dtype=jnp.int32),
    ), first[:-1]
