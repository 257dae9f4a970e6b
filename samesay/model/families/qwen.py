"""Qwen2 is Llama with biased queries, keys and values. Qwen3 has norms on its heads instead, and may have experts."""

import dataclasses

from samesay.model.config import Config
from samesay.model.families.llama import Llama
from samesay.model.files.fields import Fields
from samesay.model.layers import MLP, Attention, Experts, Norm


class Qwen2(Llama):
    architectures: tuple[str, ...] = ("Qwen2ForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields = fields.or_else(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
        fields.require("use_mrope", False)
        config, first = super().read_config(fields), fields.natural("max_window_layers", 28)
        return config.with_windows(fields, lambda i: i >= first) if fields.flag("use_sliding_window", False) else config

    @staticmethod
    def attention(config: Config, layer: int, name: str) -> Attention:
        return Attention.named(config, layer, name, qkv_bias=True)


class Qwen3(Qwen2):
    architectures = ("Qwen3ForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        return super().read_config(fields.or_else(head_dim=128))

    @staticmethod
    def attention(config: Config, layer: int, name: str) -> Attention:
        return Attention.named(
            config, layer, name, head_norm=lambda name, width: Norm(name, width, config.norm_epsilon)
        )


class Qwen3Moe(Qwen3):
    architectures = ("Qwen3MoeForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields = fields.or_else(head_dim=None, num_key_value_heads=4, num_experts=128, num_experts_per_tok=8)
        # A window is for all layers.
        config = super().read_config(fields.replaced(max_window_layers=0, layer_types=None))
        dense = dense_layers(fields, config.layers)
        return dataclasses.replace(
            config.with_experts(fields, fields.count("moe_intermediate_size", 768)),
            normalised_routing=fields.flag("norm_topk_prob", False),
            dense_layers=dense,
        )

    @staticmethod
    def mlp(config: Config, layer: int, block: str) -> MLP | Experts:
        return MLP.named(config, f"{block}.mlp") if layer in config.dense_layers else Experts(config, f"{block}.mlp")


def dense_layers(fields: Fields, layers: int) -> tuple[int, ...]:
    """The layers that have no experts, in a model that has them."""
    listed, every = fields.token_ids("mlp_only_layers"), fields.count("decoder_sparse_step", 1)
    return tuple(layer for layer in range(layers) if layer in listed or (layer + 1) % every)
