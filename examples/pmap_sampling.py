"""Samples on every local device at once, inside pmap. Usage: python examples/pmap_sampling.py [MODEL]"""

import sys

import jax
import jax.numpy as jnp

import samesay

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
loaded = samesay.model.load(name, quant="int8")
prompt = loaded.tokenizer.encode("Once upon a time")


def sample(model: samesay.model.CausalLM, key: jax.Array) -> samesay.decode.Generated:
    return samesay.decode.generate(model, jnp.array([prompt]), samesay.Sampling(temperature=0.8, max_tokens=24), key)


keys = jax.random.split(jax.random.key(7), jax.local_device_count())
generated = jax.device_get(jax.pmap(sample, in_axes=(None, 0))(loaded.model, keys))

with samesay.load(name, quant="int8") as engine:
    for key, [tokens], [length] in zip(keys, generated.tokens, generated.lengths, strict=True):
        [reply] = engine.generate([prompt], samesay.Sampling(temperature=0.8, max_tokens=24, seed=key))
        assert reply.tokens == tokens[:length].tolist()  # each device drew what an engine draws with its key
        print(repr(reply.text))
