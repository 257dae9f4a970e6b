"""GPT-2: learned positions, layer norms, biases, and matrices that are stored transposed."""

import functools
import re

from jaxtyping import Array

from samesay.model.causal import CausalLM
from samesay.model.config import MOST_LAYERS, Config
from samesay.model.files.fields import Fields
from samesay.model.layers import MLP, Attention, Block, Linear, Norm, Split, Step


class Gpt2(CausalLM):
    architectures = ("GPT2LMHeadModel", "GPT2Model")
    embedding_name = "transformer.wte"

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        fields.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
        for name in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
            fields.require(name, False)
        fields.require("pruned_heads", {})
        hidden, heads = fields.count("n_embd", 768), fields.count("n_head", 12)
        return Config(
            vocabulary=fields.count("vocab_size", 50257),
            hidden=hidden,
            intermediate=fields.count("n_inner", 4 * hidden),
            layers=fields.count("n_layer", 12, MOST_LAYERS),
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            context=fields.count("n_positions", 1024),
            norm_epsilon=fields.number("layer_norm_epsilon", 1e-5),
            rope=None,
            tied=fields.flag("tie_word_embeddings", True),
            attention_bias=True,
            mlp_bias=True,
            query_scale=None if fields.flag("scale_attn_weights", True) else 1.0,
        )

    def __init__(self, config: Config) -> None:
        hidden = config.hidden
        linear = functools.partial(Linear, bias=True, transposed=True)
        norm = functools.partial(Norm, width=hidden, epsilon=config.norm_epsilon, centred=True)

        def block(layer: int) -> Block:
            name = f"transformer.h.{layer}"
            qkv = linear(hidden, {f"{name}.attn.c_attn": 3 * hidden}, Attention.QKV)
            out = linear(config.heads * config.head_dim, {f"{name}.attn.c_proj": hidden}, Attention.OUT)
            mlp = MLP.of_two(config, f"{name}.mlp.c_fc", f"{name}.mlp.c_proj", "gelu", transposed=True)
            return Block(norm(f"{name}.ln_1"), Attention(config, layer, qkv, out), norm(f"{name}.ln_2"), mlp)

        super().__init__(config, map(block, range(config.layers)), norm("transformer.ln_f"))
        self.positions = Linear(hidden, {"transformer.wpe": config.context}, Split("whole"))

    def embed(self, tokens: Array, step: Step) -> Array:
        return super().embed(tokens, step) + self.positions.matrix.take(step.positions)

    @staticmethod
    def tensor_name(stored: str) -> str | None:
        """A stored tensor's name here, or None for a causal mask. Older checkpoints hold those, and have no prefix."""
        if re.search(r"\.attn\.(masked_)?bias$", stored):
            return None
        return stored if stored.startswith(("transformer.", "lm_head.")) else f"transformer.{stored}"
