"""GPT-NeoX and Pythia: layer norms, RoPE on part of each head, and usually two branches from the same input."""

import dataclasses
import functools
import re

from jaxtyping import Array

from samesay.kernels.formulas import Activation
from samesay.kernels.interface import Pages
from samesay.model.causal import CausalLM
from samesay.model.config import Config
from samesay.model.files.fields import Fields
from samesay.model.layers import MLP, Attention, Block, Linear, Norm, Split, Step, Units


@dataclasses.dataclass(frozen=True)
class NeoxConfig(Config):
    parallel: bool = True
    activation: Activation = "erf_gelu"


class InterleavedAttention(Attention):
    """Attention whose projection gives each head's query, key and value together."""

    def project(self, x: Array, step: Step) -> Array:
        by_head = self.qkv(x, step).reshape(len(x), -1, 3, self.head_dim)
        return by_head.swapaxes(1, 2).reshape(len(x), -1, self.head_dim)


class ParallelBlock(Block):
    def __call__(self, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        attended, pages = self.attention(self.attention_norm(x, step), pages, step, residual=x)
        return self.mlp(self.mlp_norm(x, step), step, residual=attended), pages


class GptNeox(CausalLM):
    architectures = ("GPTNeoXForCausalLM",)
    embedding_name, head_name = "gpt_neox.embed_in", "embed_out"

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields.require("hidden_act", "gelu", "gelu_fast", "gelu_new", "gelu_pytorch_tanh")
        renamed = fields.or_else(attention_bias=True).replaced(
            rope_theta=fields.get("rotary_emb_base"),
            partial_rotary_factor=fields.number("rotary_pct", 0.25),
            rms_norm_eps=fields.number("layer_norm_eps", 1e-5),
            num_key_value_heads=None,
            head_dim=None,
            mlp_bias=True,
        )
        return dataclasses.replace(
            NeoxConfig.read(renamed, partial_rope=True),
            parallel=fields.flag("use_parallel_residual", True),
            activation="erf_gelu" if fields.text("hidden_act", "gelu") == "gelu" else "gelu",
        )

    def __init__(self, config: NeoxConfig) -> None:
        hidden, wide = config.hidden, config.heads * config.head_dim
        by_heads = Split("outputs", (Units(config.heads, 3 * config.head_dim),))
        linear = functools.partial(Linear, bias=config.attention_bias)
        norm = functools.partial(Norm, width=hidden, epsilon=config.norm_epsilon, centred=True)

        def block(layer: int) -> Block:
            name = f"gpt_neox.layers.{layer}"
            qkv = linear(hidden, {f"{name}.attention.query_key_value": 3 * wide}, by_heads)
            out = linear(wide, {f"{name}.attention.dense": hidden}, Attention.OUT)
            return (ParallelBlock if config.parallel else Block)(
                norm(f"{name}.input_layernorm"),
                InterleavedAttention(config, layer, qkv, out),
                norm(f"{name}.post_attention_layernorm"),
                MLP.of_two(config, f"{name}.mlp.dense_h_to_4h", f"{name}.mlp.dense_4h_to_h", config.activation),
            )

        super().__init__(config, map(block, range(config.layers)), norm("gpt_neox.final_layer_norm"))

    @staticmethod
    def tensor_name(stored: str) -> str | None:
        """A stored tensor's name here. None for the causal mask, which older checkpoints hold."""
        return None if re.search(r"\.attention\.(masked_)?bias$", stored) else re.sub(r"^lm_head", "embed_out", stored)
