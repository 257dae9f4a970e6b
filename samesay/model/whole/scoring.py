"""Logprobs and logits of whole sequences."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from samesay import checks
from samesay.errors import InputError
from samesay.kernels.padding import pad_axis
from samesay.model.causal import CausalLM, check_model
from samesay.model.whole.layout import Layout
from samesay.model.whole.passes import Pass, Passed, Patches

_HEAD_ROWS = 512  # of logits at a time, which would otherwise be the largest array of all


def score(
    model: CausalLM,
    tokens: Int[Array, "rows width"],
    *,
    lengths: Int[Array, " rows"] | None = None,
    mask: Bool[Array, "rows width"] | None = None,
    segments: Int[Array, "rows width"] | None = None,
    max_segments: int | None = None,
    temperature: float | Float[Array, ""] | None = None,
    patch: Patches | None = None,
    kv_quant: str | None = None,
    key: Array | None = None,
    dropout: float | None = None,
) -> Float[Array, "rows width-1"]:
    """The logprob of each token after the first column, as `Engine.score` gives it. For `jax.grad`.

    Padding scores 0, and so does the first token of a sequence. A traced row that would have been refused is NaN.

    Args:
        model: Its dense matrices may be in a wider type than it was loaded in, as an optimiser's copies are.
        tokens: Token ids. Padding may be anything.
        lengths: Of each row, if they are padded on the right.
        mask: False for padding, which may be on either side.
        segments: Packs several sequences into a row. Each run of one value is a sequence; a negative one is padding.
        max_segments: The most sequences in a row. It saves memory when `segments` is traced.
        temperature: Gives the `sampling_logprobs` of replies drawn at this temperature, with no filter or penalty.
        patch: As for `activations`.
        kv_quant: As for `samesay.load`, to match an engine that has it.
        key: Turns on dropout, after the embedding and after each branch of a block. One key, or one for each row.
        dropout: The share to drop, if there is a key. By default 0.1.
    """
    check_model(model)
    layout, temperature = Layout.of(model.config, tokens, lengths, mask, segments, max_segments), _check(temperature)

    def head(passed: Passed, layout: Layout) -> Array:
        @jax.checkpoint
        def chunk(x: Array, following: Array) -> Array:
            step = dataclasses.replace(passed.step, live=jnp.int32(len(x)))
            values = passed.model.logits(x, step)
            if temperature is not None:
                values = step.kernels.temper(values, lax.optimization_barrier(jnp.full(len(x), temperature)))
            return step.kernels.logprobs(values, following, jnp.zeros_like(following), 1, step.live).chosen

        following = jnp.clip(jnp.roll(layout.tokens, -1, axis=1), 0, model.config.vocabulary - 1).reshape(-1)
        count = -(-len(following) // _HEAD_ROWS)
        chunks = [pad_axis(array, 0, count).reshape(count, -1, *array.shape[1:]) for array in (passed.x, following)]
        return lax.map(lambda pair: chunk(*pair), chunks).reshape(-1)[: len(following)].reshape(layout.tokens.shape)

    logprobs = Pass.of(model, layout, kv_quant, key, dropout, patch).run(model, head)
    known = (layout.tokens >= 0) & (layout.tokens < model.config.vocabulary)
    logprobs = jnp.where(layout.opens, 0, jnp.where(known, jnp.roll(logprobs, 1, axis=1), jnp.nan))
    return layout.shown(logprobs)[:, 1:, 0]


def logits(
    model: CausalLM,
    tokens: Int[Array, "rows width"],
    *,
    lengths: Int[Array, " rows"] | None = None,
    mask: Bool[Array, "rows width"] | None = None,
    segments: Int[Array, "rows width"] | None = None,
    max_segments: int | None = None,
    patch: Patches | None = None,
    kv_quant: str | None = None,
    key: Array | None = None,
    dropout: float | None = None,
) -> Float[Array, "rows width vocabulary"]:
    """The logits after each token, and 0 for padding, for a loss on whole distributions. See `score`."""
    check_model(model)
    layout = Layout.of(model.config, tokens, lengths, mask, segments, max_segments)
    return Pass.of(model, layout, kv_quant, key, dropout, patch).run(
        model, lambda passed, layout: layout.shown(passed.model.logits(passed.x, passed.step))
    )


def _check(temperature: Any) -> Array | None:
    """A temperature in the sampler's range. A traced one that is not above 0 becomes NaN."""
    if temperature is None:
        return None
    if not isinstance(temperature, jax.core.Tracer):
        checked = checks.real("temperature", temperature, "above 0", lambda x: x > 0)
        return jnp.float32(min(max(checked, 1e-30), 1e30))
    if temperature.shape:
        raise InputError(f"temperature must be one number, but has the shape {temperature.shape}")
    value = temperature.astype(jnp.float32)
    return jnp.where(value > 0, jnp.clip(value, 1e-30, 1e30), jnp.nan)
