"""EAGLE-3 (Li et al., arXiv 2503.01840), as EAGLE, SpecForge and speculators save it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from samesay.errors import CheckpointError
from samesay.kernels.interface import Pages
from samesay.model.config import Config
from samesay.model.files.fields import Fields
from samesay.model.heads.head import Head
from samesay.model.layers import MLP, Attention, Linear, Norm, Split, Step
from samesay.model.parallel.division import Width

_LAYER, _TAPS = "layers.0", "eagle_aux_hidden_state_layer_ids"


@dataclasses.dataclass(frozen=True)
class EagleConfig(Config):
    taps: tuple[int, ...] = ()
    target_hidden: int = 1
    outputs: int = 1  # the tokens that it can draft
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    norm_output: bool = False


class _Block(nnx.Module):
    """A block whose attention reads the token's embedding beside the stream."""

    def __init__(self, config: EagleConfig) -> None:
        self.token_norm, self.attention_norm, self.mlp_norm = (
            Norm(f"{_LAYER}.{name}", config.hidden, config.norm_epsilon)
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        name, linear = f"{_LAYER}.self_attn", functools.partial(Linear, bias=config.attention_bias)
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        widths = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        qkv = linear(2 * config.hidden, widths, Attention.QKV)
        out = linear(queries, {f"{name}.o_proj": config.hidden}, Attention.OUT)
        query, key = (Norm(f"{name}.{side}_norm", config.head_dim, config.norm_epsilon) for side in "qk")
        self.attention = Attention(config, 0, qkv, out, (query, key) if config.family == "qwen3" else None)
        self.mlp, self.norm_before_residual = MLP.named(config, f"{_LAYER}.mlp"), config.norm_before_residual

    def __call__(self, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        normed = self.attention_norm(x, step)
        both = jnp.concatenate([self.token_norm(step.layer_input, step), normed], axis=1)
        x, pages = self.attention(both, pages, step, normed.astype(x.dtype) if self.norm_before_residual else x)
        return self.mlp(self.mlp_norm(x, step), step, residual=x), pages


class Eagle3(Head):
    embedding_name = "embed_tokens"

    @staticmethod
    def describes(fields: Fields) -> bool:
        """Whether a config.json is such a head's."""
        named = f"{fields.get('architectures')} {fields.get('speculators_model_type')}"
        return "eagle3" in named.lower() or fields.get("draft_vocab_size") is not None

    @staticmethod
    def config_for(fields: Fields, target: Config) -> EagleConfig:
        fields.require("speculators_model_type", "eagle3")
        layer = fields.section("transformer_layer_config") if fields.get("transformer_layer_config") else fields
        options = fields.or_else(**fields.section("eagle_config").values)
        layer.require("model_type", "llama", "qwen3")
        layer.require("hidden_act", "silu", "swish")
        layer.require("num_hidden_layers", 1)
        options.require("use_aux_hidden_state", True)
        options.require("fc_norm", False)
        config = EagleConfig.read(layer.replaced(tie_word_embeddings=False)).with_windows(layer, lambda _: False)
        taps = options.token_ids(_TAPS) or [2, target.layers // 2, target.layers - 3]
        if not all(0 <= tap <= target.layers for tap in taps):
            raise CheckpointError(f"{fields.source}: it reads layers {taps}, but the model has {target.layers}")
        if (width := fields.count("target_hidden_size", config.hidden)) != target.hidden:
            raise CheckpointError(f"{fields.source}: it is for a model of width {width}, not {target.hidden}")
        return dataclasses.replace(
            config,
            family=layer.text("model_type", "llama"),
            taps=tuple(taps),
            target_hidden=width,
            outputs=fields.count("draft_vocab_size", config.vocabulary, config.vocabulary),
            norm_before_residual=options.flag("norm_before_residual", False),
            norm_before_fc=options.flag("norm_before_fc", False),
            norm_output=options.flag("norm_output", False),
        )

    def __init__(self, config: EagleConfig) -> None:
        super().__init__(config, [_Block(config)], Norm("norm", config.hidden, config.norm_epsilon))
        self.taps, width = config.taps, len(config.taps) * config.target_hidden
        self.head = Linear(config.hidden, {self.head_name: config.outputs}, Split("gathered", (Width(config.outputs),)))
        self.join = Linear(width, {"fc": config.hidden}, Split("gathered", (Width(config.hidden),)))
        self.join_norm = Norm("input_norm", width, config.norm_epsilon) if config.norm_before_fc else None

    @staticmethod
    def tensor_name(stored: str) -> str:
        return stored.removeprefix("model.").replace("midlayer", _LAYER)

    def features(self, tapped: Array, step: Step) -> Array:
        return self.join(tapped if self.join_norm is None else self.join_norm(tapped, step), step)

    def carried(self, x: Array, step: Step) -> Array:
        return self.norm(x, step) if cast(EagleConfig, self.config).norm_output else x

    def embed(self, tokens: Array, step: Step) -> Array:
        return step.layer_input

    def layer_inputs(self, tokens: Array, x: Array, step: Step) -> Sequence[Any]:
        return [self.embedding.matrix.take(tokens)]
