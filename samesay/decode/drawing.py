"""Drawing from logits of your own, with the keys and the sampler of an engine."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from samesay.decode import keys, traced
from samesay.decode.draws import FOR_EVER, Drawn, Draws, Row, make_draws
from samesay.decode.kit import State, check_state
from samesay.decode.sampler import Weightless, sample
from samesay.decode.sampling import RULED_OUT, Sampling, check_pure
from samesay.decode.steering import steering_table
from samesay.errors import InputError
from samesay.model.parallel.sharding import on_mesh
from samesay.model.token_arrays import refuse

_PENALTIES = {"repetition_penalty": "repetition", "frequency_penalty": "frequency", "presence_penalty": "presence"}


def draw(logits: Float[Array, "rows vocabulary"], state: State, sampling: Sampling, key: Array | None = None) -> Drawn:
    """Each row's next token, as an engine would draw it from these logits. Ending a row is up to the caller.

    A row that has failed, or has no token to draw, gets -1 and NaN.

    Args:
        logits: The model's, or anything made from them. -inf rules a token out.
        state: The noise comes from a row's tokens, so one key serves for every step.
        sampling: With `n`, each `n` rows in turn are the samples of one prompt: that is how forks come to differ.
        key: The seed, if `sampling` has none: one JAX key, or one for each `n` rows.
    """
    rows = check_state(state)
    check_drawable(sampling, state.vocabulary)
    if sampling.mirostat_tau:
        raise InputError("Mirostat adapts from one draw to the next, which draw cannot; use decode.generate")
    if rows % sampling.n:
        raise InputError(f"n is {sampling.n}, which does not divide the state's {rows} rows; fork them with take")
    if getattr(logits, "shape", None) != (rows, state.vocabulary):
        shown = list(logits.shape) if hasattr(logits, "shape") else f"{logits!r:.80}"
        raise InputError(f"logits must be an array of shape [{rows}, {state.vocabulary}], but is {shown}")
    seeds = jnp.repeat(keys.seed_words(sampling.seed, key, rows // sampling.n), sampling.n, axis=0)
    draws, usable = draws_for(state, sampling, seeds)
    usable &= _is_steered_by(state, sampling)
    return _draw(state.sampler, logits, draws, state.lengths, usable & ~state.failed)


def check_drawable(sampling: Any, vocabulary: int) -> None:
    if not isinstance(sampling, Sampling) or sampling.truncate:
        raise InputError(f"sampling must be a samesay.Sampling without truncate, but is {sampling!r:.80}")
    check_pure(sampling)
    sampling.check_vocabulary(vocabulary)


def draws_for(state: State, sampling: Sampling, seeds: UInt32[Array, "rows 2"]) -> tuple[Draws, Bool[Array, ""]]:
    """How to draw each row's next token, and whether any traced settings are in range."""
    rows, (values, usable) = len(state.lengths), traced.lowered(traced.of(sampling))
    known = dataclasses.replace(sampling, seed=0, steer=(), **traced.stand_ins(values))
    # As for prompts of one token, and then moved to the real ones.
    samples = [known.first_sample + row % known.n for row in range(rows)]
    draws = jax.tree.map(jnp.asarray, make_draws([Row(known, x, (0, 0), -1, [0], 1) for x in samples]))
    values = {name: jnp.broadcast_to(value, rows) for name, value in values.items()}
    penalties = {field: values.pop(name) for name, field in _PENALTIES.items() if name in values}
    if edits := draws.edits:
        moved, until = state.prompt_lengths - 1, edits.biased_until
        edits = dataclasses.replace(
            edits,
            history=state.tokens,
            prompt_length=state.prompt_lengths,
            biased_until=jnp.where(until < FOR_EVER, until + moved[:, None], until),
            endless_until=edits.endless_until + moved,
            **penalties,
        )
    filters, digests = dataclasses.replace(draws.filters, **values), keys.digests(state.tokens, state.tokens >= 0)
    return dataclasses.replace(draws, seed=seeds, digest=digests, filters=filters, edits=edits), usable


def _is_steered_by(state: State, sampling: Sampling) -> Array | bool:
    """Whether the state has any steering vectors that the settings have. Only the model can apply them."""
    if not sampling.steer:
        return True
    same = state.steering is not None and (state.steering == steering_table(sampling.steer, state.config)).all()
    refuse(same ^ True, "sampling has steering vectors that the state was not made with; give them to prefill")
    return same


@jax.jit
def _draw(model: Weightless, logits: Array, draws: Draws, lengths: Array, usable: Array) -> Drawn:
    def own(model: Weightless, _: None, logits: Array, draws: Draws, lengths: Array) -> tuple[Drawn, None]:
        return sample(model, jnp.maximum(logits, RULED_OUT), draws, lengths, jnp.int32(len(logits)))[0], None

    drawn = on_mesh(own, model, None, logits := logits.astype(jnp.float32), draws, lengths)[0]
    allowed = jnp.take_along_axis(logits, drawn.tokens[:, None], axis=1)[:, 0] > RULED_OUT  # edits may leave no other
    usable &= allowed & ~jnp.isnan(drawn.logprobs + drawn.sampling_logprobs)
    logprobs, sampling_logprobs = (jnp.where(usable, x, jnp.nan) for x in (drawn.logprobs, drawn.sampling_logprobs))
    tokens = jnp.where(usable, drawn.tokens, -1)
    return dataclasses.replace(drawn, tokens=tokens, logprobs=logprobs, sampling_logprobs=sampling_logprobs)
