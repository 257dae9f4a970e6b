"""Mistral is Llama with a sliding window, which in Ministral only some layers have. Mixtral has experts too."""

import dataclasses

from samesay.model.config import Config
from samesay.model.families.llama import Llama
from samesay.model.files.fields import Fields
from samesay.model.layers import MLP, Experts


class Mistral(Llama):
    architectures: tuple[str, ...] = ("MistralForCausalLM", "MinistralForCausalLM")

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields = fields.or_else(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
        return super().read_config(fields).with_windows(fields, lambda _: True)


class Mixtral(Mistral):
    architectures = ("MixtralForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields.require("layer_types", None)
        config = super().read_config(fields.or_else(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5))
        config = config.with_experts(fields.or_else(num_experts=8, num_experts_per_tok=2), config.intermediate)
        return dataclasses.replace(config, normalised_routing=True)

    @staticmethod
    def mlp(config: Config, layer: int, block: str) -> MLP | Experts:
        return Experts(config, f"{block}.block_sparse_moe", ("w1", "w3", "w2"))

    def module_name(self, name: str) -> str:
        return name.replace(".block_sparse_moe.", ".mlp.")
