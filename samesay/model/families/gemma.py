"""Gemma 2, and the text model of Gemma 3: norms on both sides of each branch, and mostly local attention."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from samesay import decimals
from samesay.kernels.interface import Pages
from samesay.model.causal import CausalLM
from samesay.model.config import Config
from samesay.model.families import images
from samesay.model.files.fields import Fields
from samesay.model.layers import MLP, Attention, Norm, Step
from samesay.model.rope import Rope, by_layer_type

_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
_DEFAULTS |= {"tie_word_embeddings": True, "query_pre_attn_scalar": 256}


class Block(nnx.Module):
    def __init__(self, config: Config, layer: int, head_norms: bool) -> None:
        name, norm = f"model.layers.{layer}", functools.partial(Norm, epsilon=config.norm_epsilon, offset=1)
        self.attention = Attention.named(config, layer, f"{name}.self_attn", head_norm=norm if head_norms else None)
        self.mlp = MLP.named(config, f"{name}.mlp", "geglu")
        self.attention_norm, self.after_attention, self.mlp_norm, self.after_mlp = (
            norm(f"{name}.{place}_layernorm", config.hidden)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def __call__(self, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        attended, pages = self.attention(self.attention_norm(x, step), pages, step)
        x = step.add(x, self.after_attention(attended, step), "attention")
        return step.add(x, self.after_mlp(self.mlp(self.mlp_norm(x, step), step), step), "mlp"), pages


class Gemma2(CausalLM):
    architectures: tuple[str, ...] = ("Gemma2ForCausalLM",)
    head_norms = False

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        return _read(fields.or_else(**_DEFAULTS, **caps, max_position_embeddings=8192), every=2)

    def __init__(self, config: Config) -> None:
        blocks = (Block(config, layer, self.head_norms) for layer in range(config.layers))
        super().__init__(config, blocks, Norm("model.norm", config.hidden, config.norm_epsilon, offset=1))

    def embed(self, tokens: Array, step: Step) -> Array:
        return step.scale(super().embed(tokens, step), rounded_root(self.config.hidden, self.dtype))


class Gemma3(Gemma2):
    architectures = ("Gemma3ForCausalLM",)
    head_norms = True

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields = fields.or_else(**_DEFAULTS, vocab_size=262208, max_position_embeddings=131072)
        fields.require("attn_logit_softcapping", None)
        far, near = by_layer_type(fields.or_else(rope_theta=1e6), fields.get("rope_local_base_freq"))
        config = _read(far, every=fields.count("sliding_window_pattern", 6))
        return dataclasses.replace(
            config, local_rope=Rope.read(near, config.head_dim, fields.count("max_position_embeddings", 2048))
        )

    tensor_name = staticmethod(images.text_name)  # adapters for it are often made on a checkpoint with images


def rounded_root(width: int, dtype: str) -> float:
    """The factor for an embedding so wide, rounded as it was in training."""
    return float(np.asarray(decimals.power(width, 0.5), jnp.dtype(dtype)))


def _read(fields: Fields, every: int) -> Config:
    """The config of a Gemma in which one layer in `every` sees the whole sequence."""
    fields.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    fields.require("use_bidirectional_attention", False)
    attention_cap, logit_cap = (
        None if fields.get(name) is None else fields.number(name)
        for name in ("attn_logit_softcapping", "final_logit_softcapping")
    )
    config = Config.read(fields).with_windows(fields, lambda layer: bool((layer + 1) % every))
    scale = decimals.power(fields.number("query_pre_attn_scalar"), -0.5)
    return dataclasses.replace(config, query_scale=scale, attention_cap=attention_cap, logit_cap=logit_cap)
