"""The maths in float64 NumPy, written as plainly as it can be. It shares no code with the package."""

import numpy as np
from scipy.special import expit, log_softmax, softmax


def attention(queries, keys, values, window=None, cap=None, sinks=None):
    """Causal, for `[tokens, heads, head_dim]`."""
    keys, values = (np.repeat(x, queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    scores = np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(queries.shape[-1])
    scores = cap * np.tanh(scores / cap) if cap else scores
    back = np.subtract.outer(np.arange(len(queries)), np.arange(len(queries)))
    scores = np.where((back >= 0) & (back < (window or len(queries))), scores, -np.inf)
    if sinks is not None:
        scores = np.concatenate([scores, np.tile(sinks[:, None, None], (1, len(queries), 1))], axis=2)
    return np.einsum("hqk,khd->qhd", softmax(scores, axis=-1)[..., : len(keys)], values)


def logits(weights, config, tokens, positions=None):
    """`[tokens, vocabulary]`, for a Llama with plain RoPE."""
    w = {name: value.astype(np.float64) for name, value in weights.items()}
    half = config["head_dim"] // 2
    turns = np.exp(1j * np.outer(positions or range(len(tokens)), config["rope_theta"] ** (-np.arange(half) / half)))

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + config["rms_norm_eps"]) * w[f"{name}.weight"]

    def rotate(x):
        turned = (x[..., :half] + 1j * x[..., half:]) * turns[:, None]
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = w["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{n}_proj").reshape(len(x), -1, 2 * half) for n in "qkv")
        x = x + linear(attention(rotate(q), rotate(k), v).reshape(len(x), -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        x = x + linear(gate * expit(gate) * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    head = "lm_head" if "lm_head.weight" in w else "model.embed_tokens"
    return linear(norm(x, "model.norm"), head)


def logprobs(weights, config, tokens, positions=None):
    return log_softmax(logits(weights, config, tokens, positions), axis=-1)


def scores(weights, config, tokens):
    return logprobs(weights, config, tokens)[np.arange(len(tokens) - 1), tokens[1:]]


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0):
    """The probabilities that a sampler should draw from, found by sorting."""
    p = softmax(logits.astype(np.float64) / temperature)
    if 0 < top_k < len(p):
        p = np.where(p >= np.sort(p)[-top_k], p, 0)
    if top_p < 1:
        descending = np.sort(p)[::-1]
        p = np.where(p >= descending[np.searchsorted(np.cumsum(descending), top_p * p.sum())], p, 0)
    p = np.where(p >= min_p * p.max(), p, 0)
    if typical_p < 1:
        p /= p.sum()
        surprise = -np.log(np.where(p > 0, p, 1e-300))
        distance = np.abs(surprise - (p * surprise).sum())
        order = np.argsort(distance)
        p = np.where(distance <= distance[order[np.searchsorted(np.cumsum(p[order]), typical_p)]], p, 0)
    return p / p.sum()
