"""Small draft heads in their published formats, and EAGLE-3 in plain JAX, which shares no code with the package."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

import samesay
from samesay.cache import Span, make_batch
from samesay.model.causal import own_forward
from tests import families, tiny

TAPS = [0, 1, 2]
KEPT = np.flatnonzero(np.arange(301) % 7 != 3)  # the tokens that a head can draft
EAGLE = tiny.CONFIG | {"num_hidden_layers": 1, "draft_vocab_size": len(KEPT)}


def eagle_weights(seed=0):
    rng, hidden, wide = np.random.RandomState(seed), EAGLE["hidden_size"], EAGLE["intermediate_size"]
    shapes = {"fc": (hidden, 3 * hidden), "lm_head": (len(KEPT), hidden), "norm": (hidden,)}
    own = dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (hidden,))
    own |= {f"self_attn.{x}_proj": (width, 2 * hidden) for x, width in (("q", 120), ("k", 40), ("v", 40))}
    own |= {"self_attn.o_proj": (hidden, 120), "mlp.down_proj": (hidden, wide)}
    own |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (wide, hidden))
    shapes |= {f"midlayer.{name}": shape for name, shape in own.items()}
    return {
        f"{name}.weight": (rng.normal(1, 0.2, x) if len(x) == 1 else rng.normal(0, x[1] ** -0.5, x)).astype("f")
        for name, x in shapes.items()
    }


def write_eagle(folder, weights, **changes):
    folder.mkdir(exist_ok=True)
    maps = {"d2t": KEPT - np.arange(len(KEPT)), "t2d": np.isin(np.arange(301), KEPT)}
    tiny.save_file(maps | {name: np.asarray(x) for name, x in weights.items()}, folder / "model.safetensors")
    taps = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": TAPS}}
    tiny.write_json(folder / "config.json", EAGLE | taps | changes)
    return folder


def eagle(weights, features, embedded):
    """The logits and the stream, for `[tokens, hidden]` of each."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"][None]

    def rotate(x):
        angles = np.outer(np.arange(len(x)), 1e4 ** (-np.arange(10) / 10))[:, None]
        cos, sin, low, high = np.cos(angles), np.sin(angles), x[..., :10], x[..., 10:]
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

    both = jnp.concatenate([norm(embedded, "midlayer.input_layernorm"), norm(features, "midlayer.hidden_norm")], axis=1)
    q, k, v = (linear(both, f"midlayer.self_attn.{x}_proj").reshape(len(both), -1, 20) for x in "qkv")
    attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    x = features + linear(attended.reshape(len(both), -1), "midlayer.self_attn.o_proj")
    normed = norm(x, "midlayer.post_attention_layernorm")
    gate, up = (linear(normed, f"midlayer.mlp.{name}_proj") for name in ("gate", "up"))
    x += linear(jax.nn.silu(gate) * up, "midlayer.mlp.down_proj")
    return linear(norm(x, "norm"), "lm_head"), x


def write_multi_token(folder, family):
    """A checkpoint with such a head."""
    model = samesay.model.load(families.write(folder, family)).model
    tensors = families.random_tensors(model.multi_token_head(), seed=1) | load_file(folder / "model.safetensors")
    tiny.save_file(tensors, folder / "model.safetensors")
    return folder


@jax.jit
def tapped(model, head, tokens):
    """A head's features for these tokens, from one pass of the model."""
    residual = samesay.model.activations(model, tokens[None]).residual
    batch = make_batch([Span(tokens, 0, [0])])
    return head.features(jnp.concatenate([residual[x][0] for x in head.taps], axis=1), head.step_of(batch))


@jax.jit
def run(head, features, tokens):
    """A head's logits at every position, and the features that it would go on with."""
    batch = jax.tree.map(jnp.asarray, make_batch([Span(tokens, 0, range(16), len(tokens))]))
    batch, cache = dataclasses.replace(batch, features=features), head.empty_cache(16)
    step = head.step_of(batch)
    return own_forward(head, cache, batch)[0], head.carried(head.hidden(cache, batch, step)[0], step)
