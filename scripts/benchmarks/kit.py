"""A `lax.scan` over the decoding kit, beside the engine."""

import argparse
import dataclasses
import functools
import time

import jax
import numpy as np
from tables import compare, row, table
from work import SAMPLING, random_tokens, seconds

import samesay
from samesay.decode import advance, draw, prefill

_PROMPT, _TOKENS = 16, 48


@jax.jit
def _scan(model: samesay.model.CausalLM, prompts: jax.Array) -> jax.Array:
    def step(carry: tuple, _: None) -> tuple:
        tokens = draw(*carry, SAMPLING).tokens
        return advance(model, carry[1], tokens), tokens

    return jax.lax.scan(step, prefill(model, prompts, room=_TOKENS), length=_TOKENS)[1].T


def kit(options: argparse.Namespace) -> None:
    """Both are timed from the prompts to the last token."""
    model = samesay.model.load(options.small, quant="int8").model

    def scanned(streams: int) -> float:
        start = time.perf_counter()
        _scan(model, random_tokens(streams, _PROMPT)).block_until_ready()
        return streams * _TOKENS / (time.perf_counter() - start)

    def served(streams: int) -> float:
        return streams * _TOKENS / seconds(engine, random_tokens(streams, _PROMPT), _TOKENS)

    table(f"int8, {_TOKENS} tokens after {_PROMPT}", "scan, tokens/s", "engine", "ratio")
    with samesay.load(options.small, quant="int8") as engine:
        for streams in (1, 16):
            prompts = random_tokens(streams, _PROMPT)
            replies = engine.generate(prompts, dataclasses.replace(SAMPLING, max_tokens=_TOKENS))
            assert np.array_equal(_scan(model, prompts), [reply.tokens for reply in replies])
            rivals = functools.partial(scanned, streams), functools.partial(served, streams)
            row(f"{streams} at once", *compare(*rivals, options.rounds))
