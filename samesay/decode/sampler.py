"""The one sampler. The step, drafters, the check of their drafts and the pure loop all draw with it."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from samesay.decode import keys
from samesay.decode.draws import NAT, Drawn, Draws
from samesay.decode.editing import edit
from samesay.decode.sampling import MAX_TOP_LOGPROBS
from samesay.kernels.interface import Count
from samesay.model import CausalLM

_MOST_ALLOWANCE = 1000 * NAT  # it runs away when the target cannot be reached


def sample(
    model: CausalLM, logits: Float[Array, "rows vocabulary"], draws: Draws, lengths: Int[Array, " rows"], live: Count
) -> tuple[Drawn, Draws]:
    """Each row's next token after its `lengths`, and the draws for the token after that."""
    tokens, sampling_logprobs, after = choose(model, logits, draws, lengths, live)
    logprobs = model.kernels.logprobs(logits, tokens, draws.top_logprobs, MAX_TOP_LOGPROBS, live)
    return Drawn(
        tokens, logprobs.chosen, sampling_logprobs, *logprobs[1:], after.digest, after.mirostat.allowance
    ), after


def choose(model: CausalLM, logits: Array, draws: Draws, lengths: Array, live: Count) -> tuple[Array, Array, Draws]:
    """The same without the model's own logprobs, which a drafter has no use for."""
    draws = lax.optimization_barrier(draws)  # XLA would rewrite arithmetic on settings that it knew to be constant
    mirostat, edits, drawable = draws.mirostat, draws.edits, draws.given < 0
    if edits is not None:
        logits = edit(logits, edits, lengths, model.end_tokens, live)
        drawable &= (logits < jnp.inf).all(axis=1) & (logits > -jnp.inf).any(axis=1)
    floor = jnp.where(mirostat.gain > 0, jnp.exp(mirostat.allowance.astype(jnp.float32) * (-1 / NAT)), 0)
    row_keys = keys.token_keys(draws.seed, draws.sample, draws.digest)
    tokens, logprobs = model.kernels.draw(logits, row_keys, dataclasses.replace(draws.filters, floor=floor), live)
    tokens = jnp.where(draws.given < 0, tokens, draws.given)

    change = jnp.round((mirostat.target + logprobs) * mirostat.gain).astype(jnp.int32)
    allowance = jnp.clip(mirostat.allowance + change, -_MOST_ALLOWANCE, _MOST_ALLOWANCE)
    if edits is not None:
        history = edits.history.at[jnp.arange(len(tokens)), lengths].set(tokens, mode="drop")
        edits = dataclasses.replace(edits, history=history)
    after = dataclasses.replace(
        draws,
        digest=keys.extend(draws.digest, tokens, lengths),
        mirostat=dataclasses.replace(mirostat, allowance=allowance),
        edits=edits,
    )
    return tokens, jnp.where(drawable, logprobs, jnp.nan), after
