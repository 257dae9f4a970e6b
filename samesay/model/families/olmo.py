"""OLMo 2 has its norms after each branch, and on whole queries and keys. OLMo 3 adds layers with a window."""

import dataclasses
import functools

from flax import nnx
from jaxtyping import Array

from samesay.kernels.interface import Pages
from samesay.model.causal import CausalLM
from samesay.model.config import Config
from samesay.model.files.fields import Fields
from samesay.model.layers import MLP, Attention, Norm, Step
from samesay.model.rope import Rope, by_layer_type


class WideAttention(Attention):
    """Attention whose norms span all the heads, so on a mesh each device needs the others' heads for them."""

    def project(self, x: Array, step: Step) -> Array:
        assert self.query_norm is not None
        assert self.key_norm is not None
        matrix, queries, keys = self.qkv.matrix, len(self.query_norm.weight[...]), len(self.key_norm.weight[...])
        normed = self.normed(matrix.all_outputs(self.qkv(x, step)), queries, keys, step)
        return matrix.beside_outputs(normed).reshape(len(x), -1, self.head_dim)


class Block(nnx.Module):
    def __init__(self, config: Config, layer: int) -> None:
        name, norm = f"model.layers.{layer}", functools.partial(Norm, epsilon=config.norm_epsilon)

        def wide_norm(name: str, head_dim: int) -> Norm:
            return norm(name, head_dim * (config.heads if name.endswith("q_norm") else config.kv_heads))

        self.attention = WideAttention.named(config, layer, f"{name}.self_attn", head_norm=wide_norm)
        self.mlp = MLP.named(config, f"{name}.mlp")
        self.after_attention = norm(f"{name}.post_attention_layernorm", config.hidden)
        self.after_mlp = norm(f"{name}.post_feedforward_layernorm", config.hidden)

    def __call__(self, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        attended, pages = self.attention(x, pages, step)
        x = step.add(x, self.after_attention(attended, step), "attention")
        return step.add(x, self.after_mlp(self.mlp(x, step), step), "mlp"), pages


class Olmo2(CausalLM):
    architectures: tuple[str, ...] = ("Olmo2ForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields.require("hidden_act", "silu", "swish")
        return Config.read(fields.or_else(rms_norm_eps=1e-5).replaced(mlp_bias=False))

    def __init__(self, config: Config) -> None:
        blocks = (Block(config, layer) for layer in range(config.layers))
        super().__init__(config, blocks, Norm("model.norm", config.hidden, config.norm_epsilon))


class Olmo3(Olmo2):
    architectures = ("Olmo3ForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        if (shared := fields.section("rope_parameters")).get("rope_type"):  # as transformers 5.0 saved it
            fields = fields.replaced(rope_scaling=shared.values, rope_theta=shared.get("rope_theta"))
        fields = fields.or_else(sliding_window=4096).replaced(rope_theta=fields.number("rope_theta", 5e5))
        far, near = by_layer_type(fields, fields.get("rope_theta"))
        config = super().read_config(far).with_windows(fields, lambda layer: bool((layer + 1) % 4))
        return dataclasses.replace(config, local_rope=Rope.read(near, config.head_dim, config.context))
