"""A whole generation as one pure function: no engine, and no trip to the host."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from samesay import checks
from samesay.cache import Batch, KVCache
from samesay.cache.batch import pack_batch
from samesay.decode import keys, speculation
from samesay.decode.draws import FOR_EVER, Draws, Row, make_draws
from samesay.decode.sampling import Sampling, check_pure, ending_tokens
from samesay.errors import InputError
from samesay.model import CausalLM, forward
from samesay.model.parallel.sharding import on_mesh
from samesay.model.token_arrays import check_tokens

_PAGE = 64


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
    draft: CausalLM | None = None,
    draft_tokens: int = 4,
    kv_quant: str | None = None,
) -> Generated:
    """The replies that an engine would give, inside your own `jit` or `pmap`.

    Args:
        model: The model. It and `draft`, `prompts`, `key` and `lengths` may be traced; the rest are static.
        prompts: Token ids. Each row is padded on the right with anything.
        sampling: What needs the host is refused, such as stop strings and schemas, and so is `top_logprobs`.
        key: The seed, if `sampling` has none: one JAX key, or one for each prompt.
        lengths: Of each prompt, if they are padded. A traced one that is out of range fails its row.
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
    check_pure(sampling)
    sampling.check_vocabulary(model.config.vocabulary)
    prompts, lengths = check_tokens(prompts, lengths, model.config.vocabulary, model.config.context - 1)
    seeds = keys.seed_words(sampling.seed, key, len(prompts))
    prompts, lengths, seeds = (jnp.repeat(x, sampling.n, axis=0) for x in (prompts, lengths, seeds))
    loop = _Loop(sampling, most if draft is not None else 0, kv_quant)
    return on_mesh(
        lambda models, _, *given: (loop.run(*models, *given), None), (model, draft), None, prompts, lengths, seeds
    )[0]


class _State(NamedTuple):
    generated: Generated
    going: Bool[Array, " rows"]
    last: Int[Array, "rows 2"]  # tokens. A drafter may not have seen either.
    draws: Draws
    caches: list[KVCache]


@dataclasses.dataclass(frozen=True)
class _Loop:
    sampling: Sampling
    most: int  # drafts in a step
    kv_quant: str | None

    def run(self, model: CausalLM, draft: CausalLM | None, prompts: Array, lengths: Array, seeds: Array) -> Generated:
        (rows, width), max_tokens = prompts.shape, self.sampling.max_tokens
        room = jnp.minimum(max_tokens, model.config.context - lengths)
        pages = -(-min(width + max_tokens, model.config.context) // _PAGE)
        table = jnp.arange(rows * pages, dtype=jnp.int32).reshape(rows, pages)

        def batch_of(tokens: Array, counts: Array, start: Array, size: int) -> Batch:
            return pack_batch(tokens, counts, start, start, table, size)

        def prefilled(model: CausalLM, batch: Batch) -> KVCache:
            return forward(model, model.own_empty_cache(table.size, _PAGE, self.kv_quant), batch)[1]

        def advance(state: _State) -> _State:
            known, caches = lengths + state.generated.lengths, list(state.caches)
            going = state.going.astype(jnp.int32)
            counts = going * jnp.minimum(self.most, room - state.generated.lengths - 1)
            drafts = speculation.Drafts(jnp.zeros((rows, 1), jnp.int32), counts)
            if draft is not None:
                goal = speculation.Goal(counts, jnp.float32(0))
                unseen = jnp.minimum(known, 2) * going
                tokens = jnp.where((known > 1)[:, None], state.last, state.last[:, 1:])
                batch, vocabulary = batch_of(tokens, unseen, known - unseen, 2 * rows), model.config.vocabulary
                drafts, caches[1] = speculation.draft(draft, caches[1], batch, state.draws, goal, self.most, vocabulary)
            batch = batch_of(state.last[:, 1:], going, known - 1, rows * (self.most + 1))
            verified, caches[0] = speculation.verify(model, caches[0], batch, state.draws, drafts)
            return self._recorded(state._replace(caches=caches), verified, model, room)

        prefill = batch_of(prompts, jnp.maximum(lengths - 1, 0), jnp.zeros_like(lengths), prompts.size)
        prefill = dataclasses.replace(prefill, live_outputs=jnp.int32(0))
        caches = [prefilled(model, prefill)]
        if draft is not None:
            caches.append(prefilled(draft, speculation.within_vocabulary(draft, prefill)))
        zeros, none = jnp.zeros((rows, max_tokens), jnp.float32), jnp.zeros_like(lengths)
        empty = Generated(
            jnp.full(zeros.shape, -1, jnp.int32), none, zeros, zeros, none > 0, lengths == 0, jnp.int32(0)
        )
        last = jnp.take_along_axis(prompts, jnp.maximum(lengths[:, None] + np.array([[-2, -1]], np.int32), 0), axis=1)
        start = _State(empty, lengths > 0, last, self._draws(prompts, lengths, seeds), caches)
        return lax.while_loop(lambda state: state.going.any(), advance, start).generated

    def _draws(self, prompts: Array, lengths: Array, seeds: Array) -> Draws:
        """As for prompts of one token, and then moved to the real ones."""
        sampling = dataclasses.replace(self.sampling, seed=0)
        samples = [sampling.first_sample + row % sampling.n for row in range(len(prompts))]
        draws = jax.tree.map(jnp.asarray, make_draws([Row(sampling, x, (0, 0), -1, [0], 1) for x in samples]))
        held = jnp.arange(prompts.shape[1], dtype=jnp.int32)[None] < lengths[:, None]
        if edits := draws.edits:
            history = jnp.pad(jnp.where(held, prompts, -1), [(0, 0), (0, sampling.max_tokens)], constant_values=-1)
            until = jnp.where(
                edits.biased_until < FOR_EVER, edits.biased_until + lengths[:, None] - 1, edits.biased_until
            )
            endless = edits.endless_until + lengths - 1
            edits = dataclasses.replace(
                edits, history=history, prompt_length=lengths, biased_until=until, endless_until=endless
            )
        return dataclasses.replace(draws, seed=seeds, digest=keys.digests(prompts, held), edits=edits)

    def _recorded(self, state: _State, verified: speculation.Verified, model: CausalLM, room: Array) -> _State:
        drawn, old = verified.drawn, state.generated
        place = jnp.arange(drawn.tokens.shape[1], dtype=jnp.int32)[None]
        stops = jnp.isin(drawn.tokens, np.array(sorted(ending_tokens(self.sampling, model.end_tokens)), np.int32))
        failed = jnp.isnan(drawn.logprobs + drawn.sampling_logprobs)
        counts = jnp.minimum(verified.counts, jnp.where(stops | failed, place + 1, place.size).min(axis=1))
        kept = (place < counts[:, None]) & state.going[:, None]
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
        going = state.going & ~new.stopped & ~new.failed & (new.lengths < room)
        latest = jnp.concatenate([state.last, drawn.tokens], axis=1)
        last = jnp.take_along_axis(latest, counts[:, None] + np.array([[0, 1]], np.int32), axis=1)
        return _State(new, going, last, verified.draws, state.caches)
