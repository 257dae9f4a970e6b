import jax.numpy as jnp

from samesay import Sampling
from tests import tiny
from tests.schemas import DIGIT, FLAG, SHORT, record

MARKERS = "<think>", "</think>"
HI = [{"role": "user", "content": "Hi"}]
ADD = {"name": "add", "parameters": record(a=DIGIT, b=DIGIT)}
NOW = {"name": "now"}
THING = record(name=SHORT, ready=FLAG)


def parrot(logits, history):
    """Makes the model wish to say its prompt again."""
    return logits + jnp.where(
        jnp.arange(len(logits)) == history.tokens[history.length - history.prompt_length], 99, 0.0
    )


def wishing(engine, text, **settings):
    """A prompt and settings under which the model says this and ends, as far as it is allowed to."""
    script = [*engine.tokenizer.encode_plainly(text), tiny.END]
    return script, Sampling(**{"seed": 0, "max_tokens": 120, "processors": [parrot]} | settings)


def said(engine, text, **settings):
    """The reply of an engine that wishes to say this text, checked to be the same streamed."""
    prompt, sampling = wishing(engine, text, **settings)
    [reply], chunks = engine.generate([prompt], sampling), list(engine.stream(prompt, sampling))
    assert chunks[-1].reply == reply
    assert "".join(chunk.text for chunk in chunks) == reply.text
    assert "".join(chunk.reasoning for chunk in chunks) == reply.reasoning
    assert sum(chunk.reasoning_tokens for chunk in chunks) == reply.reasoning_tokens
    return reply
