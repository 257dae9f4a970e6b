"""Phi-3 and Phi-4 are Llama with fused projections. Some turn only part of each head, and stretch it by longrope."""

from samesay.model.config import Config
from samesay.model.families.llama import Llama
from samesay.model.files.fields import Fields
from samesay.model.layers import MLP, Attention, Experts, Linear
from samesay.model.rope import parameters_of, with_parameters


class Phi3(Llama):
    architectures = ("Phi3ForCausalLM",)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields.require("hidden_act", "silu", "swish")
        fields = fields.or_else(max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
        if (rope := parameters_of(fields)).text("rope_type", rope.text("type", "")) in ("su", "yarn"):  # its old names
            fields = with_parameters(fields, rope_type="longrope")
        config = Config.read(fields.replaced(attention_bias=False, mlp_bias=False), partial_rope=True)
        return config.with_windows(fields.replaced(layer_types=None), lambda _: True)

    @staticmethod
    def attention(config: Config, layer: int, name: str) -> Attention:
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        qkv = Linear(config.hidden, {f"{name}.qkv_proj": queries + 2 * keys}, Attention.QKV)
        return Attention(config, layer, qkv, Linear(queries, {f"{name}.o_proj": config.hidden}, Attention.OUT))

    @staticmethod
    def mlp(config: Config, layer: int, block: str) -> MLP | Experts:
        return MLP.of_two(config, f"{block}.mlp.gate_up_proj", f"{block}.mlp.down_proj", "swiglu")
