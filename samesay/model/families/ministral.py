"""Ministral 3 is Mistral with queries that grow a little at each multiple of the context that it was trained on."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from samesay import decimals
from samesay.errors import CheckpointError
from samesay.model.config import Config
from samesay.model.families.llama import Llama
from samesay.model.files.fields import Fields
from samesay.model.layers import Attention, Step
from samesay.model.rope import parameters_of

_MOST_STAGES = 1024
_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384}
_ROPE |= {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}


@dataclasses.dataclass(frozen=True)
class MinistralConfig(Config):
    stage: int = 0  # positions that share a factor
    growth: float = 0


class GrowingAttention(Attention):
    stage: int
    factors: tuple[float, ...]

    def project(self, x: Array, step: Step) -> Array:
        qkv = super().project(x, step)
        queries, rest = jnp.split(qkv, [qkv.shape[1] - 2 * step.kv_heads], axis=1)
        factors = jnp.array(self.factors, jnp.float32).at[step.positions // self.stage].get(mode="clip")
        grown = step.kernels.maths.multiply(queries.reshape(len(x), -1), factors)
        return jnp.concatenate([grown.reshape(queries.shape), rest], axis=1)


class Ministral3(Llama):
    architectures = ("Ministral3ForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields.require("hidden_act", "silu", "swish")
        fields = fields.or_else(num_key_value_heads=8, head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5)
        fields = fields if parameters_of(fields).values else fields.replaced(rope_parameters=_ROPE)
        config = MinistralConfig.read(fields.replaced(attention_bias=False, mlp_bias=False))
        config, rope = config.with_windows(fields.replaced(layer_types=None), lambda _: True), parameters_of(fields)
        if not rope.get("llama_4_scaling_beta"):
            return config
        if (stage := rope.count("original_max_position_embeddings")) * _MOST_STAGES < config.context:
            raise CheckpointError(f"{rope.source}: the context is over {_MOST_STAGES} times the original, {stage}")
        return dataclasses.replace(config, stage=stage, growth=rope.number("llama_4_scaling_beta"))

    @staticmethod
    def attention(config: Config, layer: int, name: str) -> Attention:
        if not isinstance(config, MinistralConfig) or not config.growth:
            return Attention.named(config, layer, name)
        attention, stages = GrowingAttention.named(config, layer, name), -(-config.context // config.stage)
        attention.stage = config.stage
        attention.factors = tuple(1 + config.growth * decimals.log(1 + stage) for stage in range(stages))
        return attention
