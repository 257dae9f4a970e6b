"""Teaches a model to answer with only the larger of two digits, by GRPO on a LoRA adapter.

    python examples/grpo.py [MODEL] [CURVE.png]

Each round draws a group of replies to each of a few pairs from an engine, and moves the adapter towards those that beat
their group. The method is from DeepSeekMath (Shao and others, arXiv 2402.03300).
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import samesay
from samesay.model import Adapter, CausalLM, adapt, score

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS, PAIRS, GROUP, UPDATES = 24, 4, 8, 2
REPLY, TEMPERATURE, CLIP, KL = 4, 0.9, 0.2, 0.02

engine, model = samesay.load(name), samesay.model.load(name).model
adapter = Adapter.new(model, jax.random.key(0), rank=8)
optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(0.3 / model.config.hidden))
moments = optimiser.init(adapter)
scored = jax.jit(functools.partial(score, temperature=TEMPERATURE))


def reward(text: str, answer: int) -> float:
    """1 for the answer and nothing else, and a little for starting with a digit."""
    return 1.0 if text.strip() == str(answer) else 0.1 * text.strip()[:1].isdigit()


@jax.jit
def train(adapter: Adapter, moments: optax.OptState, model: CausalLM, batch: dict) -> tuple:
    def loss(adapter: Adapter) -> tuple[jax.Array, jax.Array]:
        logprobs = scored(adapt(model, adapter), batch["tokens"])
        ratio, drift = jnp.exp(logprobs - batch["drawn"]), batch["reference"] - logprobs
        gain = jnp.minimum(ratio * batch["advantages"], ratio.clip(1 - CLIP, 1 + CLIP) * batch["advantages"])
        each = gain - KL * (jnp.exp(drift) - drift - 1)
        return -each.mean(axis=1, where=batch["counted"]).mean(), logprobs

    gradient, logprobs = jax.grad(loss, has_aux=True)(adapter)
    updates, moments = optimiser.update(gradient, moments)
    return optax.apply_updates(adapter, updates), moments, logprobs


def batch_of(replies: list[samesay.Reply], rewards: np.ndarray) -> dict:
    tokens = np.zeros((len(replies), max(len(reply.prompt_tokens) for reply in replies) + REPLY), np.int32)
    drawn, counted = np.zeros_like(tokens[:, 1:], np.float32), np.zeros_like(tokens[:, 1:], bool)
    for row, reply in enumerate(replies):
        own = slice(len(reply.prompt_tokens) - 1, len(whole := reply.prompt_tokens + reply.tokens) - 1)
        tokens[row, : len(whole)], drawn[row, own], counted[row, own] = whole, reply.sampling_logprobs, True
    advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, keepdims=True) + 1e-4)
    known = {"tokens": tokens, "drawn": drawn, "counted": counted, "advantages": advantages.reshape(-1, 1)}
    return known | {"reference": scored(model, tokens)}


curve = []
for seed in range(ROUNDS):
    pairs = np.random.default_rng(seed).integers(1, 10, (PAIRS, 2))
    engine.load_adapter("policy", adapter)
    sampling = samesay.Sampling(
        seed=seed, n=GROUP, max_tokens=REPLY, temperature=TEMPERATURE, stop="\n", adapter="policy"
    )
    prompts = [f"max({a},{b})=" for a, b in pairs]
    replies = engine.generate(prompts, sampling)
    answers = np.repeat(pairs.max(axis=1), GROUP)
    rewards = np.float32([reward(reply.text, x) for reply, x in zip(replies, answers, strict=True)])
    batch = batch_of(replies, rewards.reshape(PAIRS, GROUP))
    for update in range(UPDATES):
        adapter, moments, logprobs = train(adapter, moments, model, batch)
        assert update or (logprobs == batch["drawn"])[batch["counted"]].all()  # on-policy, to the bit
    curve.append(rewards.mean())
    print(f"round {seed}: reward {curve[-1]:.3f}, as in {prompts[0]}{replies[0].text!r}", flush=True)

if len(sys.argv) > 2:
    axes = Figure((6, 3), layout="constrained").subplots()
    axes.plot(curve, "o-")
    axes.set(xlabel="round", ylabel=f"mean reward of {PAIRS * GROUP} replies", ylim=(0, 1.03))
    axes.figure.savefig(sys.argv[2], dpi=90)
