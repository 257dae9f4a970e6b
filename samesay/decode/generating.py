"""A whole generation as one pure function: no engine, and no trip to the host."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from samesay import checks
from samesay.cache.batch import pack_batch
from samesay.decode import keys, speculation
from samesay.decode.drawing import check_drawable, draws_for
from samesay.decode.draws import Draws
from samesay.decode.kit import State, advance, begin, read, rewind
from samesay.decode.sampling import Sampling, ending_tokens
from samesay.decode.steering import Steer
from samesay.errors import InputError
from samesay.model import CausalLM
from samesay.model.parallel.sharding import on_mesh
from samesay.model.token_arrays import Padded, check_tokens


class Generated(NamedTuple):
    """A row for each prompt and then each sample. Past a reply's length, tokens are -1 and logprobs 0."""

    tokens: Int[Array, "rows max_tokens"]  # an end token too
    lengths: Int[Array, " rows"]
    logprobs: Float[Array, "rows max_tokens"]
    sampling_logprobs: Float[Array, "rows max_tokens"]
    stopped: Bool[Array, " rows"]  # on an end or stop token, rather than at a limit
    failed: Bool[Array, " rows"]  # on logits that were not finite, or on edits that left no token to draw
    steps: Int[Array, ""]  # that the model ran after the prompts; drafts make them fewer


def generate(
    model: CausalLM,
    prompts: Int[Array, "prompts width"],
    sampling: Sampling,
    key: Array | None = None,
    *,
    lengths: Int[Array, " prompts"] | None = None,
    mask: Bool[Array, "prompts width"] | None = None,
    draft: CausalLM | None = None,
    draft_tokens: int = 4,
    kv_quant: str | None = None,
) -> Generated:
    """The replies that an engine would give, inside your own `jit` or `pmap`.

    Args:
        model: The model. It, `draft` and the arrays may be traced, and so may some of `sampling`.
        prompts: Token ids. Padding may be anything.
        sampling: What needs the host is refused, such as stop strings and schemas, and so is `top_logprobs`.
        key: The seed, if `sampling` has none: one JAX key, or one for each prompt.
        lengths: The prompts' lengths, if they are padded on the right. A traced one out of range fails its row.
        mask: False for padding, which may be on either side.
        draft: A model with the same tokenizer, which changes only the time taken.
        draft_tokens: How many tokens it drafts for each step.
        kv_quant: As for `samesay.load`.
    """
    if not isinstance(sampling, Sampling) or sampling.truncate or sampling.top_logprobs:
        raise InputError("sampling must be a samesay.Sampling without truncate or top_logprobs; those need an engine")
    if not isinstance(model, CausalLM) or not isinstance(draft, CausalLM | None):
        raise InputError(
            'model and draft must each be the .model of what samesay.model.load gives; "ngram" needs an engine'
        )
    most = checks.integer("draft_tokens", draft_tokens, 1, checks.MAX_DRAFT_TOKENS)
    if draft is not None and draft.mesh != model.mesh:
        raise InputError("the draft model must be on the model's mesh")
    check_drawable(sampling, model.config.vocabulary)
    padded = check_tokens(prompts, lengths, mask, model.config.vocabulary, model.config.context - 1)
    seeds = keys.seed_words(sampling.seed, key, len(padded.tokens))
    given = jax.tree.map(lambda x: jnp.repeat(x, sampling.n, axis=0), (padded, seeds))
    loop = _Loop(sampling, most if draft is not None else 0, kv_quant)
    return on_mesh(lambda models, _, *given: (loop.run(*models, *given), None), (model, draft), None, *given)[0]


class _Progress(NamedTuple):
    generated: Generated
    going: Bool[Array, " rows"]
    last: Int[Array, "rows 2"]  # tokens. The model has not seen the second, and a drafter may not have seen either.
    draws: Draws
    state: State
    drafter: State | None


@dataclasses.dataclass(frozen=True)
class _Loop:
    sampling: Sampling
    most: int  # drafts in a step
    kv_quant: str | None

    def run(self, model: CausalLM, draft: CausalLM | None, prompts: Padded, seeds: Array) -> Generated:
        (rows, width), lengths, max_tokens = prompts.tokens.shape, prompts.lengths, self.sampling.max_tokens
        capacity = min(width + max_tokens, model.config.context)
        room, known = (
            jnp.minimum(max_tokens, model.config.context - lengths),
            prompts._replace(lengths=lengths - 1).held,
        )

        def prefilled(model: CausalLM, tokens: Array, steer: Sequence[Steer]) -> State:
            """A state that holds all of each prompt but its last token."""
            state = begin(model, lengths, lengths + room, capacity, self.kv_quant, steer)
            return read(model, state, tokens, known, None)[1]

        def one_step(old: _Progress) -> _Progress:
            counts = jnp.where(old.going, jnp.minimum(self.most, room - old.generated.lengths - 1), 0)
            drafts, drafter = speculation.Drafts(jnp.zeros((rows, 1), jnp.int32), counts), old.drafter
            if draft is not None and drafter is not None:
                drafts, drafter = self._drafted(draft, drafter, old, counts)
            fed = jnp.where(old.going, counts + 1, 0)
            tokens = jnp.concatenate([old.last[:, 1:], drafts.tokens[:, : self.most]], axis=1)
            place = jnp.arange(self.most + 1, dtype=jnp.int32)[None]
            logits, state = advance(model, old.state, tokens, mask=place < fed[:, None])
            first = jnp.arange(rows, dtype=jnp.int32) * (self.most + 1)
            tried = speculation.Tried(
                drafts, logits.reshape(tokens.size, -1), first, old.state.lengths + 1, jnp.int32(rows)
            )
            verified = speculation.accept(model, tried, old.draws)
            state = rewind(state, jnp.maximum(fed - verified.counts, 0))
            return self._recorded(old._replace(state=state, drafter=drafter), verified, model, room)

        drafter = None
        state = prefilled(model, prompts.tokens, self.sampling.steer)
        if draft is not None:  # which may lack an id that only pads the model's vocabulary
            drafter = prefilled(draft, jnp.minimum(prompts.tokens, draft.config.vocabulary - 1), ())
        whole = state.holding(prompts.tokens, prompts.held & ~known)
        draws, usable = draws_for(whole, self.sampling, seeds)
        going = usable & ~whole.failed
        zeros, none = jnp.zeros((rows, max_tokens), jnp.float32), jnp.zeros_like(lengths)
        empty = Generated(jnp.full(zeros.shape, -1, jnp.int32), none, zeros, zeros, none > 0, ~going, jnp.int32(0))
        last = jnp.take_along_axis(whole.tokens, jnp.maximum(lengths[:, None] + np.array([[-2, -1]], np.int32), 0), 1)
        start = _Progress(empty, going, last, draws, state, drafter)
        return lax.while_loop(lambda progress: progress.going.any(), one_step, start).generated

    def _drafted(
        self, draft: CausalLM, drafter: State, old: _Progress, counts: Array
    ) -> tuple[speculation.Drafts, State]:
        """Each row's drafts, and the drafter's state, of which only the cache is kept up."""
        known = old.state.lengths + 1
        unseen = jnp.where(old.going, jnp.minimum(known, 2), 0)
        tokens = jnp.where((known > 1)[:, None], old.last, old.last[:, 1:])
        batch = pack_batch(tokens, unseen, known - unseen, drafter.page_table, tokens.size)
        goal, vocabulary = speculation.Goal(counts, jnp.float32(0)), old.state.vocabulary
        drafts, cache = speculation.draft(draft, drafter.cache, batch, old.draws, goal, self.most, vocabulary)
        return drafts, dataclasses.replace(drafter, cache=cache)

    def _recorded(self, progress: _Progress, verified: speculation.Verified, model: CausalLM, room: Array) -> _Progress:
        drawn, old = verified.drawn, progress.generated
        place = jnp.arange(drawn.tokens.shape[1], dtype=jnp.int32)[None]
        stops = jnp.isin(drawn.tokens, np.array(sorted(ending_tokens(self.sampling, model.end_tokens)), np.int32))
        failed = jnp.isnan(drawn.logprobs + drawn.sampling_logprobs)
        counts = jnp.minimum(verified.counts, jnp.where(stops | failed, place + 1, place.size).min(axis=1))
        kept = (place < counts[:, None]) & progress.going[:, None]
        ended, kept = kept & failed, kept & ~failed
        at = jnp.arange(len(kept))[:, None], jnp.where(kept, old.lengths[:, None] + place, self.sampling.max_tokens)
        new = Generated(
            old.tokens.at[at].set(drawn.tokens, mode="drop"),
            old.lengths + kept.sum(axis=1, dtype=jnp.int32),
            old.logprobs.at[at].set(drawn.logprobs, mode="drop"),
            old.sampling_logprobs.at[at].set(drawn.sampling_logprobs, mode="drop"),
            old.stopped | (kept & stops).any(axis=1),
            old.failed | ended.any(axis=1),
            old.steps + 1,
        )
        going = progress.going & ~new.stopped & ~new.failed & (new.lengths < room)
        latest = jnp.concatenate([progress.last, drawn.tokens], axis=1)
        last = jnp.take_along_axis(latest, counts[:, None] + np.array([[0, 1]], np.int32), axis=1)
        return progress._replace(generated=new, going=going, last=last, draws=verified.draws)
