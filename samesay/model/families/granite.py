"""Granite is Llama with factors on its embedding, its scores, its branches and its logits."""

import dataclasses
from typing import cast

from jaxtyping import Array

from samesay.errors import CheckpointError
from samesay.kernels.interface import Pages
from samesay.model.config import Config
from samesay.model.families.llama import Llama
from samesay.model.files.fields import Fields
from samesay.model.layers import MLP, Block, Experts, Step


@dataclasses.dataclass(frozen=True)
class GraniteConfig(Config):
    embedding_factor: float = 1
    branch_factor: float = 1
    logit_divisor: float = 1


class ScaledBlock(Block):
    def __init__(self, block: Block, factor: float) -> None:
        super().__init__(block.attention_norm, block.attention, block.mlp_norm, block.mlp)
        self.factor = factor

    def __call__(self, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        attended, pages = self.attention(self.attention_norm(x, step), pages, step)
        x = step.add(x, step.scale(attended, self.factor), "attention")
        return step.add(x, step.scale(self.mlp(self.mlp_norm(x, step), step), self.factor), "mlp"), pages


class Granite(Llama):
    architectures: tuple[str, ...] = ("GraniteForCausalLM",)
    config: GraniteConfig

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields.require("hidden_act", "silu", "swish")
        return dataclasses.replace(
            GraniteConfig.read(fields),
            query_scale=fields.number("attention_multiplier", 1),
            embedding_factor=fields.number("embedding_multiplier", 1),
            branch_factor=fields.number("residual_multiplier", 1),
            logit_divisor=fields.number("logits_scaling", 1),
        )

    def __init__(self, config: GraniteConfig) -> None:
        super().__init__(config)
        for layer, block in enumerate(self.blocks):
            self.blocks[layer] = ScaledBlock(cast(Block, block), config.branch_factor)

    def embed(self, tokens: Array, step: Step) -> Array:
        return step.scale(super().embed(tokens, step), self.config.embedding_factor)

    def logits(self, x: Array, step: Step) -> Array:
        return step.scale(super().logits(x, step), 1 / self.config.logit_divisor)


class Granite4(Granite):
    """The Granite 4 models that have neither Mamba layers nor experts."""

    architectures = ("GraniteMoeHybridForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        kinds = fields.get("layer_types")
        if not isinstance(kinds, list) or any(kind not in ("attention", "full_attention") for kind in kinds):
            raise CheckpointError(f"{fields.source}: layer_types must all be attention; Mamba layers are not supported")
        fields.or_else(num_local_experts=8).require("num_local_experts", 0)
        wide = fields.count("shared_intermediate_size", 1024)
        config = super().read_config(fields.replaced(intermediate_size=wide, mlp_bias=False))
        return config if fields.get("position_embedding_type") == "rope" else dataclasses.replace(config, rope=None)

    @staticmethod
    def mlp(config: Config, layer: int, block: str) -> MLP | Experts:
        return MLP.of_two(config, f"{block}.shared_mlp.input_linear", f"{block}.shared_mlp.output_linear", "swiglu")
