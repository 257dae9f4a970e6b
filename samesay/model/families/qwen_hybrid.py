"""Qwen3-Next and Qwen3.5: most layers have linear attention, and the others gate what they attend to."""

import dataclasses
from typing import cast

import jax.numpy as jnp
from jaxtyping import Array

from samesay.errors import CheckpointError
from samesay.kernels.interface import Pages
from samesay.model.causal import CausalLM
from samesay.model.config import Config
from samesay.model.families.images import text_name
from samesay.model.families.qwen import dense_layers
from samesay.model.files.fields import Fields
from samesay.model.heads import MultiToken
from samesay.model.layers import MLP, Attention, Block, Experts, Linear, Norm, SharedExpert, Split, Step
from samesay.model.layers.delta import DeltaSizes, GatedDelta
from samesay.model.rope import for_text

_KINDS = "full_attention", "linear_attention"
_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}
_MOST_TAPS, _MOST_WIDTH = 64, 4096


@dataclasses.dataclass(frozen=True)
class HybridConfig(Config):
    linear_layers: tuple[int, ...] = ()
    delta: DeltaSizes = DeltaSizes(1, 1, 1, 1, 1)  # noqa: RUF009
    shared_width: int = 0  # of the shared expert


class GatedAttention(Attention):
    """Attention in which each head's query is followed by a gate for its output."""

    def __call__(self, x: Array, pages: Pages, step: Step, residual: Array | None = None) -> tuple[Array, Pages]:
        heads = self.qkv(x, step).reshape(len(x), -1, self.head_dim)
        pairs, rest = jnp.split(heads, [heads.shape[1] - 2 * step.kv_heads], axis=1)
        qkv = self.normed(jnp.concatenate([pairs[:, 0::2], rest], axis=1), pairs.shape[1] // 2, step.kv_heads, step)
        attended, pages = self.attend(self.rotate(qkv, step), pages, step)
        both = jnp.concatenate([pairs[:, 1::2], attended.astype(jnp.float32)], axis=1).reshape(len(x), -1)
        return self.out(step.kernels.activate(both, "glu", step.live), step, residual), pages


def _norm(config: Config, name: str, width: int | None = None) -> Norm:
    return Norm(name, width or config.hidden, config.norm_epsilon, offset=1)


def _attention(config: Config, layer: int, name: str) -> GatedAttention:
    queries, keys, bias = config.heads * config.head_dim, config.kv_heads * config.head_dim, config.attention_bias
    widths = {f"{name}.q_proj": 2 * queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
    qkv = Linear(config.hidden, widths, Split("outputs", ("gated_queries", "keys", "keys")), bias=bias)
    out = Linear(queries, {f"{name}.o_proj": config.hidden}, Attention.OUT, bias=bias)
    norms = _norm(config, f"{name}.q_norm", config.head_dim), _norm(config, f"{name}.k_norm", config.head_dim)
    return GatedAttention(config, layer, qkv, out, norms)


class Qwen35(CausalLM):
    architectures: tuple[str, ...] = ("Qwen3_5ForCausalLM",)
    by_head = False

    @classmethod
    def read_config(cls, fields: Fields) -> HybridConfig:
        fields.require("hidden_act", "silu", "swish")
        fields.require("attn_output_gate", True)
        fields.require("output_gate_type", "silu", "swish")
        config = HybridConfig.read(for_text(fields.or_else(num_key_value_heads=4, **_DEFAULTS)), partial_rope=True)
        every = fields.count("full_attention_interval", 4)
        kinds = fields.get("layer_types") or [_KINDS[bool((layer + 1) % every)] for layer in range(config.layers)]
        if not isinstance(kinds, list) or len(kinds) != config.layers or any(kind not in _KINDS for kind in kinds):
            raise CheckpointError(f"{fields.source}: layer_types must be {config.layers} of {' or '.join(_KINDS)}")
        delta = DeltaSizes(
            fields.count("linear_num_key_heads", 16, _MOST_WIDTH),
            fields.count("linear_num_value_heads", 32, _MOST_WIDTH),
            fields.count("linear_key_head_dim", 128, _MOST_WIDTH),
            fields.count("linear_value_head_dim", 128, _MOST_WIDTH),
            fields.count("linear_conv_kernel_dim", 4, _MOST_TAPS),
        )
        if delta.value_heads % delta.key_heads:
            raise CheckpointError(f"{fields.source}: linear_num_key_heads must divide linear_num_value_heads")
        linear = tuple(layer for layer, kind in enumerate(kinds) if kind == _KINDS[True])
        return dataclasses.replace(config, linear_layers=linear, delta=delta, mlp_bias=False)

    def __init__(self, config: HybridConfig) -> None:
        blocks = (self._block(config, layer, f"model.layers.{layer}") for layer in range(config.layers))
        super().__init__(config, blocks, _norm(config, "model.norm"))

    def multi_token_head(self) -> MultiToken:
        config = cast(HybridConfig, self.config)
        token, feature = (_norm(config, f"mtp.pre_fc_norm_{part}") for part in ("embedding", "hidden"))
        block = self._block(config, config.layers, "mtp.layers.0")
        return MultiToken(config, token, feature, "mtp.fc", block, _norm(config, "mtp.norm"))

    def _block(self, config: HybridConfig, layer: int, name: str) -> Block:
        return Block(
            _norm(config, f"{name}.input_layernorm"),
            GatedDelta(config, config.delta, f"{name}.linear_attn", by_head=self.by_head)
            if layer in config.linear_layers
            else _attention(config, layer, f"{name}.self_attn"),
            _norm(config, f"{name}.post_attention_layernorm"),
            self.mlp(config, layer, f"{name}.mlp"),
        )

    @staticmethod
    def mlp(config: HybridConfig, layer: int, name: str) -> MLP | Experts:
        if not config.experts or layer in config.dense_layers:
            return MLP.named(config, name)
        shared = MLP.named(config, f"{name}.shared_expert", width=config.shared_width)
        return Experts(config, name, shared=SharedExpert(config, shared, f"{name}.shared_expert_gate"))

    @staticmethod
    def tensor_name(stored: str) -> str | None:
        """A stored tensor's name here, or None for the head that predicts further tokens.

        A text model that was saved by itself may still have the names that it had beside its image encoder.
        """
        return None if stored.startswith("mtp.") else text_name(stored)


class Qwen3Next(Qwen35):
    architectures = ("Qwen3NextForCausalLM",)
    by_head = True

    @classmethod
    def read_config(cls, fields: Fields) -> HybridConfig:
        fields = fields.or_else(num_key_value_heads=2, num_experts=512, num_experts_per_tok=10)
        config = super().read_config(fields)
        dense = dense_layers(fields, config.layers)
        return dataclasses.replace(
            config.with_experts(fields, fields.count("moe_intermediate_size", 512)),
            normalised_routing=fields.flag("norm_topk_prob", True),
            dense_layers=dense,
            shared_width=fields.count("shared_expert_intermediate_size", 512),
        )


class Qwen35Moe(Qwen3Next):
    """Qwen3-Next's experts in every layer, with Qwen3.5's linear attention."""

    architectures = ("Qwen3_5MoeForCausalLM",)
    by_head = False

    @classmethod
    def read_config(cls, fields: Fields) -> HybridConfig:
        for name, implemented in {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}.items():
            fields.require(name, implemented)
        fields = fields.replaced(intermediate_size=fields.count("shared_expert_intermediate_size", 512))
        return super().read_config(fields.or_else(num_experts=256, num_experts_per_tok=8))
