"""gpt-oss is Llama with attention sinks, a window on every other layer, and experts with a clamped SwiGLU."""

import dataclasses
from typing import cast

from samesay.model import rope
from samesay.model.config import Config
from samesay.model.families.llama import Llama
from samesay.model.files.fields import Fields
from samesay.model.layers import MLP, Attention, ClampedSwiglu, Experts, Fused, Router

_DEFAULTS = {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "max_position_embeddings": 131072}
_DEFAULTS |= {"num_experts": 128, "num_experts_per_tok": 4, "attention_bias": True, "rope_theta": 150_000}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclasses.dataclass(frozen=True)
class GptOssConfig(Config):
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7


class GptOss(Llama):
    architectures: tuple[str, ...] = ("GptOssForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields.require("hidden_act", "silu", "swish")
        fields = fields.or_else(**_DEFAULTS, rms_norm_eps=1e-5)
        fields.require("experts_per_token", fields.get("num_experts_per_tok"))  # OpenAI's own code reads this one
        if not rope.parameters_of(fields).values:
            fields = rope.with_parameters(fields, **_YARN)
        config = GptOssConfig.read(fields).with_windows(fields, lambda layer: layer % 2 == 0)
        return dataclasses.replace(
            config.with_experts(fields, config.intermediate),
            normalised_routing=True,  # which makes the shares a softmax over the chosen
            swiglu_alpha=fields.number("swiglu_alpha", config.swiglu_alpha),
            swiglu_limit=fields.number("swiglu_limit", config.swiglu_limit),
        )

    @staticmethod
    def attention(config: Config, layer: int, name: str) -> Attention:
        return Attention.named(config, layer, name, sinks=True)

    @staticmethod
    def mlp(config: Config, layer: int, block: str) -> MLP | Experts:
        own = cast(GptOssConfig, config)
        return Experts(
            config,
            f"{block}.mlp",
            router=Router(config, f"{block}.mlp.router", bias=True),
            activation=ClampedSwiglu(own.swiglu_alpha, own.swiglu_limit),
            bias=True,
            fused=Fused(transposed=True, interleaved=True),
        )
