"""Makes a config.json from a GGUF file's metadata. What a file leaves out is what llama.cpp takes it to be."""

import decimal
import math
from collections.abc import Callable, Mapping

import gguf
import numpy as np

from samesay.errors import CheckpointError
from samesay.model.checkpoints.gguf.description import Description, Json
from samesay.model.checkpoints.gguf.header import Stored
from samesay.model.checkpoints.gguf.metadata import Metadata
from samesay.model.config import MOST_HEAD_DIM

# These describe a file, or matter only to images.
_IDLE = {"vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "deepstack_mapping", "n_deepstack_layers"}
_IDLE |= {"rope.scaling.original_context_length"}
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "expert_weights_norm": (True,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "pooling_type": (0, -1),
    **dict.fromkeys(("expert_weights_scale", "expert_gating_func", "expert_group_count"), (0, 1)),
    **dict.fromkeys(("expert_group_used_count", "rope.scaling.factor", "rope.scale_linear"), (0, 1)),
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_shared_count", "nextn_predict_layers"), (0,)),
    **dict.fromkeys(("expert_shared_feed_forward_length", "attention.max_alibi_bias", "attention.clamp_kqv"), (0,)),
    "attention.sliding_window": (0,),
}


def _llama(model: Description) -> Json:
    """Llama, Mistral and Mixtral. The converter drops Mistral's window, so a file seldom has one."""
    if model.keys.has("expert_count"):
        return model.like_llama("mixtral", "Mixtral") | model.experts() | {"sliding_window": model.window()}
    if window := model.window():
        return model.like_llama("mistral", "Mistral") | {"sliding_window": window}
    return model.like_llama("llama", "Llama") | model.biases("attention", "mlp")


def _mistral3(model: Description) -> Json:
    if not model.keys.has(growth := "attention.temperature_scale"):
        return _llama(model)
    config = model.like_llama("ministral3", "Ministral3")
    trained = model.keys.count("rope.scaling.original_context_length", model.context)
    rope = {"rope_type": "default", "original_max_position_embeddings": trained, **config.pop("rope_scaling", {})}
    rope |= {"rope_theta": config.pop("rope_theta"), "llama_4_scaling_beta": model.keys.number(growth)}
    return config | {"rope_parameters": rope, "sliding_window": model.window()}


def _smollm3(model: Description) -> Json:
    rotates = [(layer + 1) % 4 for layer in range(model.layers)]
    if model.keys.has(name := "attention.rope_pattern"):
        rotates = model.keys.items(name, (bool, int), model.layers)
    config = model.like_llama("smollm3", "SmolLM3") | model.biases("attention", "mlp")
    return config | {"no_rope_layers": [int(bool(x)) for x in rotates]}


def _granite(model: Description) -> Json:
    keys = model.keys
    keys.require("rope.scaling.finetuned", True)  # which here says whether there is any RoPE
    # A Granite 4 with neither Mamba layers nor experts still has their sizes.
    keys.asked.update(x for x in keys.values if x.startswith("ssm.") or x == "expert_shared_feed_forward_length")
    scales = {
        "attention_multiplier": ("attention.scale", 1 / math.sqrt(model.head_dim)),
        "embedding_multiplier": ("embedding_scale", 1),
        "residual_multiplier": ("residual_scale", 1),
        "logits_scaling": ("logit_scale", 1),
    }
    config = model.like_llama("granite", "Granite") | model.biases("attention", "mlp")
    return config | {name: keys.number(key) if keys.has(key) else float(x) for name, (key, x) in scales.items()}


def _qwen3_moe(model: Description) -> Json:
    config = model.like_llama("qwen3_moe", "Qwen3Moe") | model.biases("attention") | model.experts()
    width = model.size("expert_feed_forward_length", config["intermediate_size"] // config["num_experts_per_tok"])
    config["num_experts"] = config.pop("num_local_experts")
    return config | {"moe_intermediate_size": width, "norm_topk_prob": True}


def _qwen_hybrid(model: Description, model_type: str, class_name: str, width: int | None = None) -> Json:
    keys, (turned, share) = model.keys, model.rotary_share()
    keys.asked.add("rope.dimension_sections")  # which matter only to images
    model.without_spare_layers()
    every = keys.count("full_attention_interval", 4)
    recurs = [(layer + 1) % every for layer in range(model.layers)]
    if keys.has(name := "attention.recurrent_layers"):
        recurs = keys.items(name, (bool, int), model.layers + model.spare)[: model.layers]
    if keys.count("ssm.inner_size") % (heads := keys.count("ssm.time_step_rank")):
        raise CheckpointError(f"{keys.source}: ssm.time_step_rank must divide ssm.inner_size")
    return model.like_llama(model_type, class_name, turned=turned, width=width) | {
        "layer_types": ["linear_attention" if x else "full_attention" for x in recurs],
        "partial_rotary_factor": share,
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
    }


def _qwen_hybrid_moe(model: Description, model_type: str, class_name: str) -> Json:
    """Every layer has experts, so a file need not have the width of a plain MLP."""
    plain = model.size("feed_forward_length") if model.keys.has("feed_forward_length") else None
    shared = model.size("expert_shared_feed_forward_length", plain)
    return _qwen_hybrid(model, model_type, class_name, plain or shared) | {
        "num_experts": model.keys.count("expert_count"),
        "num_experts_per_tok": model.size("expert_used_count"),
        "moe_intermediate_size": model.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": shared,
    }


def _gpt_oss(model: Description) -> Json:
    """No file has the constants of its SwiGLU. Older ones do not say that its YaRN is not truncated."""
    config, keys = model.like_llama("gpt_oss", "GptOss") | model.experts() | model.biases("attention"), model.keys
    keys.require("expert_feed_forward_length", config["intermediate_size"])
    keys.require("rope.freq_base_swa", config["rope_theta"])
    scaling = config.setdefault("rope_scaling", {"rope_type": "default"})  # or the family would assume YaRN
    if scaling["rope_type"] == "yarn":
        scaling["truncate"] = keys.flag("rope.scaling.yarn_truncate", False)
    return config | model.windows(2, keys.count("attention.sliding_window"))


def _deepseek2(model: Description) -> Json:
    """DeepSeek-V3's kind. V2 has the same architecture, and routes by a softmax."""
    keys = model.keys
    if (gating := keys.natural("expert_gating_func", 0)) != gguf.ExpertGatingFuncType.SIGMOID:
        raise CheckpointError(
            f"{keys.source}: expert_gating_func is {gating or 'missing'}, but only 2 is supported, "
            "which is DeepSeek-V3's sigmoid"
        )
    model.without_spare_layers()
    latent, turned = keys.count("attention.kv_lora_rank"), keys.count("rope.dimension_count", most=MOST_HEAD_DIM)
    # In newer files the usual keys describe the cache, which has one head.
    if suffix := "_mla" * keys.has("attention.key_length_mla"):
        keys.require("attention.key_length", latent + turned)
        keys.require("attention.value_length", latent)
    keys.require("attention.head_count_kv", 1 if suffix else model.heads)
    config = model.sizes("deepseek_v3", "DeepseekV3") | model.rope(turned) | model.biases("attention")
    if tenth := (scaling := config.get("rope_scaling", {})).get("mscale_all_dim"):  # as only this converter writes it
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), float(decimal.Decimal(str(tenth)) * 10))
    return config | {
        "num_key_value_heads": model.heads,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "kv_lora_rank": latent,
        "q_lora_rank": keys.natural("attention.q_lora_rank", 0) or None,
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": keys.count(f"attention.key_length{suffix}") - turned,
        "v_head_dim": keys.count(f"attention.value_length{suffix}"),
        "first_k_dense_replace": keys.natural("leading_dense_block_count", 0),
        "n_routed_experts": keys.count("expert_count"),
        "num_experts_per_tok": model.size("expert_used_count"),
        "n_shared_experts": keys.natural("expert_shared_count"),
        "moe_intermediate_size": model.size("expert_feed_forward_length"),
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "routed_scaling_factor": keys.number(name) if keys.has(name := "expert_weights_scale") else 1.0,
        "n_group": keys.natural("expert_group_count", 0) or 1,
        "topk_group": keys.natural("expert_group_used_count", 0) or 1,
    }


def _gemma(model: Description, model_type: str, class_name: str, layers_of_27b: int) -> Json:
    """No file has the queries' scale. Only the largest models' is unusual, and llama.cpp knows them by their depth."""
    scalar = model.hidden // model.heads if model.layers == layers_of_27b else model.head_dim
    return model.like_llama(model_type, class_name) | model.biases("attention") | {"query_pre_attn_scalar": scalar}


def _gemma2(model: Description) -> Json:
    config = _gemma(model, "gemma2", "Gemma2", 46) | model.windows(2, 4096)
    model.keys.require("rope.freq_base_swa", config["rope_theta"])
    caps = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    return config | {name: model.keys.number(name, cap) for name, cap in caps.items()}


def _gemma3(model: Description) -> Json:
    config, keys = _gemma(model, "gemma3_text", "Gemma3", 62) | model.windows(6), model.keys
    cap = keys.number(name) if keys.has(name := "final_logit_softcapping") else None
    return config | {name: cap, "rope_local_base_freq": keys.number("rope.freq_base_swa", 10_000)}


def _gemma4(model: Description) -> Json:
    """The usual keys for heads are those of the layers with no window."""
    keys, layers = model.keys, range(model.layers)
    slides = keys.items("attention.sliding_window_pattern", (bool, int), model.layers)
    if slides[-1]:
        raise CheckpointError(f"{keys.source}: attention.sliding_window_pattern must give the last layer no window")
    near, far = [x for x in layers if slides[x]], [x for x in layers if not slides[x]]
    model.require_heads(model.head_dim, model.head_dim)
    model.require_heads(width := keys.count("attention.key_length_swa"), width, "_swa")
    near_keys, far_keys = (model.size("attention.head_count_kv", model.heads, x) for x in (near or far, far))
    owners = max(1, model.layers - (sharing := keys.natural("attention.shared_kv_layers", 0)))
    narrow, wide = (model.size("feed_forward_length", None, x) for x in (layers[:owners], layers[owners:] or layers))
    if wide not in (narrow, 2 * narrow):
        raise CheckpointError(f"{keys.source}: feed_forward_length can only double, in the layers that share keys")
    # The converter keeps any keys and values that a checkpoint has for the layers that share another's.
    model.used.update(f"blk.{x}.attn_{part}.weight" for x in layers[owners:] for part in ("k", "v", "k_norm"))
    proportional = {"rope_type": "proportional", "partial_rotary_factor": model.proportional_share()}
    config = model.sizes("gemma4_text", "Gemma4", narrow) | model.biases("attention")
    config |= model.windows(0, keys.count("attention.sliding_window"))
    if keys.has("expert_count"):
        config |= {"enable_moe_block": True, "num_experts": keys.count("expert_count")}
        config["top_k_experts"] = model.size("expert_used_count")
        config["moe_intermediate_size"] = model.size("expert_feed_forward_length")
    else:
        keys.asked.add("expert_feed_forward_length")
    return config | {
        "head_dim": width,
        "num_key_value_heads": near_keys,
        "per_layer_config": {str(x): {"head_dim": model.head_dim, "num_key_value_heads": far_keys} for x in far},
        "attention_k_eq_v": not any(f"blk.{far[0]}.attn_{x}.weight" in model.tensors for x in ("v", "qkv")),
        "num_kv_shared_layers": sharing,
        "use_double_wide_mlp": wide != narrow,
        "hidden_size_per_layer_input": keys.natural("embedding_length_per_layer_input"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "final_logit_softcapping": keys.number(name) if keys.has(name := "final_logit_softcapping") else None,
        "rope_parameters": {
            "full_attention": proportional | {"rope_theta": keys.number("rope.freq_base", 10_000)},
            "sliding_attention": {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000)},
        },
    }


def _olmo2(model: Description) -> Json:
    if not model.window():
        model.keys.asked.add("attention.sliding_window_pattern")
        return model.like_llama("olmo2", "Olmo2") | model.biases("attention")
    config = model.like_llama("olmo3", "Olmo3") | model.biases("attention") | model.windows(4)
    model.keys.require("rope.freq_base_swa", config["rope_theta"])
    return config


def _phi3(model: Description) -> Json:
    turned, share = model.rotary_share()
    return model.like_llama("phi3", "Phi3", turned=turned) | {
        "partial_rotary_factor": share,
        "sliding_window": model.window(),
        "original_max_position_embeddings": model.keys.count("rope.scaling.original_context_length", model.context),
    }


def _gptneox(model: Description) -> Json:
    """No file says which GELU it has. This is Pythia's."""
    model.keys.require("attention.head_count_kv", model.heads)
    model.keys.require("attention.value_length", model.head_dim)
    return (model.sizes("gpt_neox", "GPTNeoX") | model.biases("attention")) | {
        "hidden_act": "gelu",
        "layer_norm_eps": model.keys.number("attention.layer_norm_epsilon"),
        "rotary_pct": model.rotary_share()[1],
        "rotary_emb_base": model.keys.number("rope.freq_base", 10_000),
        "use_parallel_residual": model.keys.flag("use_parallel_residual", True),
    }


def _gpt2(model: Description) -> Json:
    model.keys.require("attention.head_count_kv", model.heads)
    model.keys.require("attention.value_length", model.head_dim)
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": model.hidden,
        "n_inner": model.size("feed_forward_length"),
        "n_layer": model.layers,
        "n_head": model.heads,
        "n_positions": model.context,
        "layer_norm_epsilon": model.keys.number("attention.layer_norm_epsilon"),
    }


ARCHITECTURES: dict[str, Callable[[Description], Json]] = {
    "deepseek2": _deepseek2,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "gptneox": _gptneox,
    "granite": _granite,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo2,
    "phi3": _phi3,
    "qwen2": lambda model: model.like_llama("qwen2", "Qwen2"),
    "qwen3": lambda model: model.like_llama("qwen3", "Qwen3") | model.biases("attention"),
    "qwen35": lambda model: _qwen_hybrid(model, "qwen3_5_text", "Qwen3_5"),
    "qwen35moe": lambda model: _qwen_hybrid_moe(model, "qwen3_5_moe_text", "Qwen3_5Moe"),
    "qwen3moe": _qwen3_moe,
    "qwen3next": lambda model: _qwen_hybrid_moe(model, "qwen3_next", "Qwen3Next"),
    "smollm3": _smollm3,
}


def config(
    keys: Metadata, tensors: Mapping[str, Stored], read: Callable[[Stored], np.ndarray]
) -> tuple[Json, dict[str, Stored]]:
    """The config for the keys under one of the `ARCHITECTURES`, and the tensors that its model must account for.

    `read` gives a small tensor's values.
    """
    made = ARCHITECTURES[keys.prefix](model := Description(keys, tensors, read))
    keys.asked.update(_IDLE)
    keys.refuse_the_rest(_NEUTRAL | {"attention.rope_pattern": ([True] * model.layers,)})
    if (embedding := tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"{keys.source}: the file lacks the tensor token_embd.weight")
    made |= {"vocab_size": embedding.shape[0], "tie_word_embeddings": "output.weight" not in tensors}
    if "hidden_size_per_layer_input" in made:
        made["vocab_size_per_layer_input"] = made["vocab_size"]
    spare = tuple(f"blk.{model.layers + n}." for n in range(model.spare))
    return made, {name: x for name, x in tensors.items() if name not in model.used and not name.startswith(spare)}
