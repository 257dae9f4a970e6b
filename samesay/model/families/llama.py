"""Llama 2 and 3, SmolLM2, TinyLlama and others whose model_type is "llama". Mistral and Qwen start from it."""

from samesay.model.causal import CausalLM
from samesay.model.config import Config
from samesay.model.files.fields import Fields
from samesay.model.layers import MLP, Attention, Block, Experts, Norm


class Llama(CausalLM):
    architectures: tuple[str, ...] = ("LlamaForCausalLM", "LLaMAForCausalLM")

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields.require("hidden_act", "silu", "swish")
        return Config.read(fields)

    def __init__(self, config: Config) -> None:
        norm = Norm("model.norm", config.hidden, config.norm_epsilon)
        super().__init__(config, (self._block(config, layer) for layer in range(config.layers)), norm)

    def _block(self, config: Config, layer: int) -> Block:
        name = f"model.layers.{layer}"
        first, second = (
            Norm(f"{name}.{place}_layernorm", config.hidden, config.norm_epsilon)
            for place in ("input", "post_attention")
        )
        return Block(first, self.attention(config, layer, f"{name}.self_attn"), second, self.mlp(config, layer, name))

    @staticmethod
    def attention(config: Config, layer: int, name: str) -> Attention:
        return Attention.named(config, layer, name)

    @staticmethod
    def mlp(config: Config, layer: int, block: str) -> MLP | Experts:
        return MLP.named(config, f"{block}.mlp")
