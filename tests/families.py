"""A small config for each family, with every feature that it has turned on, and random weights for it."""

import jax
import numpy as np

from samesay.model import Adapter
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.files.folder import Files
from tests import tiny

_COMMON = {name: value for name, value in tiny.CONFIG.items() if name not in ("model_type", "architectures")}
_LOCAL = {"sliding_window": 19}
_GEMMA = _COMMON | _LOCAL | {"query_pre_attn_scalar": 9, "tie_word_embeddings": True}
_QWEN = _COMMON | _LOCAL | {"use_sliding_window": True, "max_window_layers": 1}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
_GRANITE = _COMMON | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.3}
_GRANITE |= {"logits_scaling": 1.7}
_HYBRID = _COMMON | {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 0.4}
_HYBRID |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
_HYBRID |= {"linear_key_head_dim": 10, "linear_value_head_dim": 7}
_GEMMA4 = {name: value for name, value in _COMMON.items() if name != "rope_theta"} | _LOCAL
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 28, "tie_word_embeddings": True}
_GEMMA4 |= {"final_logit_softcapping": 5.0, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 301}
# Gemma 4's other shapes, as changes to the one below, which is E2B's.
GEMMA4_DENSE = _GEMMA4 | {"num_hidden_layers": 2, "num_kv_shared_layers": 0, "attention_k_eq_v": True}
GEMMA4_DENSE |= {"num_key_value_heads": 6, "num_global_key_value_heads": 2, "attention_bias": True}
GEMMA4_EXPERTS = GEMMA4_DENSE | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 150}
_SHARED = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 150}
_SHARED |= {"shared_expert_intermediate_size": 133}
_LATENT = {name: value for name, value in _COMMON.items() if name != "head_dim"}
_LATENT |= {"num_attention_heads": 5, "num_key_value_heads": 5, "q_lora_rank": 27, "kv_lora_rank": 22}
_LATENT |= {"qk_nope_head_dim": 13, "qk_rope_head_dim": 6, "v_head_dim": 11, "first_k_dense_replace": 1}
_LATENT |= {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "n_shared_experts": 2}
_LATENT |= {"moe_intermediate_size": 75, "rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}
CONFIGS = {
    "llama": _COMMON,
    "mistral": _COMMON | _LOCAL,
    "mixtral": _COMMON | _LOCAL | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"attention_bias": True},
    "qwen3_moe": _QWEN
    | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 150, "mlp_only_layers": [0]},
    "smollm3": _COMMON | _LOCAL | {"use_sliding_window": True, "no_rope_layer_interval": 2, "pad_token_id": None},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": _GEMMA
    | {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "gemma4_text": _GEMMA4
    | {"num_hidden_layers": 4, "layer_types": _GEMMA4["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 11, "use_double_wide_mlp": True},
    "olmo2": _COMMON | {"attention_bias": True},
    "olmo3": _COMMON
    | _LOCAL
    | {"rope_theta": 5e5, "layer_types": ["sliding_attention", "full_attention"], "rope_scaling": _YARN},
    "gpt_neox": _COMMON | {"rotary_pct": 0.5, "rotary_emb_base": 300, "head_dim": 12, "num_key_value_heads": 6},
    "phi3": _COMMON
    | _LOCAL
    | {"head_dim": 12, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 128, "pad_token_id": None}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 5, 9]}},
    "granite": _GRANITE | {"mlp_bias": True},
    "granitemoehybrid": _GRANITE
    | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
    | {"shared_intermediate_size": 90, "mamba_n_heads": 6},
    "ministral": _COMMON | _LOCAL | {"layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": _COMMON | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3, "rope_theta": 1e4}},
    "qwen3_5_text": _HYBRID,
    "gpt_oss": _COMMON
    | _LOCAL
    | {"num_local_experts": 5, "num_experts_per_tok": 3, "swiglu_limit": 1.5, "swiglu_alpha": 1.4}
    | {"rope_scaling": _YARN | {"truncate": False}},
    "qwen3_5_moe_text": _HYBRID | _SHARED,
    "qwen3_next": _HYBRID | _SHARED | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "deepseek_v3": _LATENT,
    "gpt2": {
        "vocab_size": 301,
        "n_embd": 72,
        "n_layer": 2,
        "n_head": 6,
        "n_positions": 256,
        "eos_token_id": tiny.END,
        "bos_token_id": tiny.START,
    },
}
# Between them, these have every kind of layer that Llama lacks.
UNLIKE_LLAMA = ["gemma2", "qwen3_moe", "gpt2"]


def write(folder, family, **changes):
    tiny.write(folder, {})
    tiny.write_json(folder / "config.json", CONFIGS[family] | {"model_type": family} | changes)
    checkpoint = Checkpoint(Files(folder, None))
    blank = checkpoint.empty("float32", tied=checkpoint.config.tied)
    tiny.save_file(random_tensors(blank), folder / "model.safetensors")
    return folder


def random_tensors(blank, seed=0):
    rng, tensors = np.random.RandomState(seed), {}
    for slot in jax.tree.leaves(blank):
        parts = []
        for name, shape in slot.tensors.items():
            centre = name.endswith("weight") - slot.offset if len(shape) == 1 else 0
            centre += name.endswith(("layer_scalar", "router.scale", "per_expert_scale"))
            centre -= 3 * name.endswith("A_log")  # so that a state remembers many tokens
            parts.append(rng.normal(centre, 1.5 / shape[1] ** 0.5 if slot.split else 0.3, shape).astype(np.float32))
        tensors |= zip(slot.stored, map(np.ascontiguousarray, slot.apart(np.concatenate(parts))), strict=True)
    return tensors


def random_adapter(model, seed=0, **options):
    rng, adapter = np.random.RandomState(seed), jax.eval_shape(lambda: Adapter.new(model, jax.random.key(0), **options))
    return jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype(np.float32), adapter)
