"""Teaches a model to use the letter e, by REINFORCE. Usage: python examples/policy_gradient.py [MODEL]

Each round samples from an engine, takes an optax step on the samples, and swaps the new weights in.
"""

import functools
import sys

import jax
import numpy as np
import optax

import samesay

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS, SAMPLES, LENGTH = 12, 16, 12

engine = samesay.load(name, dtype="float32")
params = samesay.model.load(name, dtype="float32").model
optimiser = optax.adam(0.03 / params.config.hidden)
state = optimiser.init(params)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train(params: optax.Params, state: optax.OptState, tokens: jax.Array, advantages: jax.Array) -> tuple:
    def loss(params: optax.Params) -> tuple[jax.Array, jax.Array]:
        logprobs = samesay.model.score(params, tokens)[:, -LENGTH:]
        return -(advantages * logprobs.sum(axis=1)).mean(), logprobs

    gradient, logprobs = jax.grad(loss, has_aux=True)(params)
    updates, state = optimiser.update(gradient, state)
    return optax.apply_updates(params, updates), state, logprobs


for seed in range(ROUNDS):
    replies = engine.generate("My story:", samesay.Sampling(seed=seed, n=SAMPLES, max_tokens=LENGTH, ignore_eos=True))
    rewards = np.array([reply.text.count("e") for reply in replies], np.float32)
    tokens = np.array([reply.prompt_tokens + reply.tokens for reply in replies])
    params, state, logprobs = train(params, state, tokens, rewards - rewards.mean())
    assert logprobs.tolist() == [reply.logprobs for reply in replies]  # on-policy, to the bit
    engine.update_weights(params)
    print(f"round {seed}: reward {rewards.mean():.2f}, as in {replies[0].text!r}")
