"""Biases, penalties, min_tokens, users' processors and constraints, in that order.

It is all elementwise, or counts in integers. Products and quotients are the backend's, so XLA cannot rewrite them.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from samesay.decode.draws import Edits
from samesay.decode.processors import History, Processor, widths
from samesay.kernels.interface import Count, Maths
from samesay.kernels.padding import pad_axis
from samesay.kernels.tiling import by_row


def edit(
    maths: Maths,
    logits: Float[Array, "rows vocabulary"],
    edits: Edits,
    lengths: Int[Array, " rows"],
    end_tokens: Sequence[int],
    live: Count,
) -> Float[Array, "rows vocabulary"]:
    """The edited logits. A row with neutral settings comes out as it went in."""
    row, vocabulary = jnp.arange(len(logits), dtype=jnp.int32)[:, None], logits.shape[1]
    biased = jnp.where(lengths[:, None] < edits.biased_until, edits.biased, vocabulary)
    logits = logits.at[row, biased].add(edits.bias, mode="drop")

    # One count serves both: the low bit says that a token is in the prompt, and the rest counts it in the reply.
    tokens = jnp.where(edits.history < 0, vocabulary, edits.history)
    in_reply = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None] >= edits.prompt_length[:, None]
    seen = jnp.zeros(logits.shape, jnp.int32).at[row, jnp.where(in_reply, vocabulary, tokens)].set(1, mode="drop")
    seen = seen.at[row, jnp.where(in_reply, tokens, vocabulary)].add(2, mode="drop")
    own, seen = (x.at[row, tokens].get(mode="clip") for x in (logits, seen))
    own = jnp.where(own < 0, maths.multiply(own, edits.repetition), maths.divide(own, edits.repetition))
    for penalty in (maths.multiply((seen >> 1).astype(jnp.float32), edits.frequency), edits.presence[:, None]):
        own -= jnp.where(seen > 1, penalty, 0)
    logits = logits.at[row, tokens].set(own, mode="drop")  # a token that is there twice gets the same value twice

    for token in end_tokens:
        if token < vocabulary:
            logits = logits.at[:, token].set(jnp.where(lengths < edits.endless_until, -jnp.inf, logits[:, token]))
    if not edits.chains:
        return logits

    sizes = widths(tokens.shape[1])

    def process(logits: Array, chain: Array, history: History) -> Array:
        branches = [functools.partial(_in_turn, processors, size) for processors in edits.chains for size in sizes]
        size = jnp.sum(history.length > jnp.array(sizes[:-1], jnp.int32), dtype=jnp.int32)
        branch = jnp.where(chain < 0, 0, 1 + chain * len(sizes) + size)
        return lax.switch(branch, [lambda logits, _: logits, *branches], logits, history)

    # One row at a time, and at a width of its own, so that a processor cannot tell what else is in the batch.
    padded = pad_axis(tokens, 1, sizes[-1], vocabulary)
    return by_row(process, live, logits, edits.chain, History(padded, lengths, edits.prompt_length))


def restrict(logits: Float[Array, "rows vocabulary"], allowed: UInt32[Array, "rows words"]) -> Array:
    bits = allowed[:, :, None] & (jnp.uint32(1) << jnp.arange(32, dtype=jnp.uint32))[None, None]
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] != 0, logits, -jnp.inf)


def _in_turn(processors: Sequence[Processor], width: int, logits: Array, history: History) -> Array:
    for processor in processors:
        logits = processor(logits, history._replace(tokens=history.tokens[:width]))
    return logits
