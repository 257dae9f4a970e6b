"""Decoding at a long context with an int4 or int3 cache, beside bfloat16."""

import argparse
import time
from collections.abc import Callable

import jax
import numpy as np
from tables import row, summary, table
from work import random_tokens

import samesay
from samesay import decode

_CONTEXT, _CHUNK, _STEPS, _STREAMS = 4096, 512, 8, (1, 16)
_advance = jax.jit(decode.advance, donate_argnums=1)


def _rate(model: samesay.model.CausalLM, state: decode.State, streams: int) -> Callable[[], float]:
    """Each stream has a copy of the keys and values, so that none is read twice and the prompt is computed once."""
    held, tokens = [decode.take(state, np.zeros(streams, np.int32))], random_tokens(streams)

    def rate() -> float:
        state, start = held.pop(), time.perf_counter()
        for _ in range(_STEPS):
            logits, state = _advance(model, state, tokens)
        logits.block_until_ready()
        elapsed = time.perf_counter() - start
        held.append(state)
        return streams * _STEPS / elapsed

    rate()
    return rate


def caches(options: argparse.Namespace) -> None:
    table(f"int8 weights, at {_CONTEXT:,} tokens", "tokens/s", "bfloat16 cache", "ratio")
    model, prompt = samesay.model.load(options.model, quant="int8").model, random_tokens(1, _CONTEXT)
    room = _CONTEXT - _CHUNK + _STEPS * (2 * options.rounds + 1)
    states = {x: decode.prefill(model, prompt[:, :_CHUNK], room=room, kv_quant=x)[1] for x in (None, "int4", "int3")}
    chunks = []
    for start in range(_CHUNK, _CONTEXT, _CHUNK):
        chunks.append({})
        for kv_quant, state in states.items():
            begun = time.perf_counter()
            logits, states[kv_quant] = _advance(model, state, prompt[:, start : start + _CHUNK])
            logits.block_until_ready()
            chunks[-1][kv_quant] = _CHUNK / (time.perf_counter() - begun)
    for kv_quant in ("int4", "int3"):
        row(f"{kv_quant} cache, prefill of the last 1,536", *summary([(x[kv_quant], x[None]) for x in chunks[-3:]]))
    for streams in _STREAMS:
        plain = _rate(model, states[None], streams)
        for kv_quant in ("int4", "int3"):
            own = _rate(model, states[kv_quant], streams)
            pairs = [(own(), plain()) for _ in range(options.rounds)]
            row(f"{kv_quant} cache, {streams} at once", *summary(pairs))
            del own
        del plain
