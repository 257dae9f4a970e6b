"""The Llama family: Llama 2 and 3, SmolLM2, TinyLlama and others whose model_type is "llama"."""

from flax import nnx
from jaxtyping import Array

from samesay.kernels.interface import Count, Kernels, Pages
from samesay.model.causal import CausalLM
from samesay.model.config import Config
from samesay.model.fields import Fields
from samesay.model.layers import BY_VOCABULARY, Attention, GatedMLP, Linear, RMSNorm, Step

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def read_config(fields: Fields) -> Config:
    fields.require("hidden_act", "silu", "swish")
    fields.require("architectures", ["LlamaForCausalLM"], ["LLaMAForCausalLM"])
    fields.require("is_causal", True)
    return Config.read(fields)


class Block(nnx.Module):
    def __init__(self, kernels: Kernels, config: Config, name: str) -> None:
        self.attention_norm = RMSNorm(kernels, config, f"{name}.input_layernorm")
        self.attention = Attention(kernels, config, f"{name}.self_attn")
        self.mlp_norm = RMSNorm(kernels, config, f"{name}.post_attention_layernorm")
        self.mlp = GatedMLP(kernels, config, f"{name}.mlp")

    def __call__(self, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        x, pages = self.attention(self.attention_norm(x, step.live), x, pages, step)
        return self.mlp(self.mlp_norm(x, step.live), x, step.live), pages


class Llama(CausalLM):
    def __init__(self, kernels: Kernels, config: Config, dtype: str) -> None:
        super().__init__(kernels, config, dtype)
        self.embedding = Linear(kernels, config.hidden, {EMBEDDING: config.vocabulary}, BY_VOCABULARY)
        self.blocks = nnx.List(Block(kernels, config, f"model.layers.{i}") for i in range(config.layers))
        self.norm = RMSNorm(kernels, config, "model.norm")
        self.head = None if config.tied else Linear(kernels, config.hidden, {HEAD: config.vocabulary}, BY_VOCABULARY)

    def embed(self, tokens: Array) -> Array:
        return self.embedding.matrix.take(tokens)

    def logits(self, x: Array, live: Count) -> Array:
        return (self.embedding if self.head is None else self.head)(self.norm(x, live), live)
