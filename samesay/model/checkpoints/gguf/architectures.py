"""Makes a config.json from a GGUF file's metadata. What a file leaves out is what llama.cpp takes it to be."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from samesay.errors import CheckpointError
from samesay.model.checkpoints.gguf.header import Stored, shortest
from samesay.model.checkpoints.gguf.metadata import Metadata
from samesay.model.config import MOST_HEAD_DIM, MOST_LAYERS

Json = dict[str, Any]
ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor"}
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


class _Model:
    """What a file says of its model, and the parts of a config that several architectures share."""

    def __init__(self, keys: Metadata, tensors: Mapping[str, Stored], read: Callable[[Stored], np.ndarray]) -> None:
        self.keys, self.tensors, self._read = keys, tensors, read
        self.layers, self.context = keys.count("block_count", most=MOST_LAYERS), keys.count("context_length")
        self.hidden, self.heads = keys.count("embedding_length"), self.size("attention.head_count")
        self.head_dim = keys.count("attention.key_length", self.hidden // self.heads, MOST_HEAD_DIM)
        for name in ("value_length", "key_length_swa", "value_length_swa"):
            keys.require(f"attention.{name}", self.head_dim)

    def size(self, name: str, default: int | None = None) -> int:
        """A size that the file may give for each layer, if all have the same."""
        if not isinstance(sizes := self.keys.get(name), list):
            return self.keys.count(name, default)
        if len(set(sizes)) != 1:
            raise CheckpointError(f"{self.keys.source}: {name} differs between layers, which is not supported")
        return self.keys.replaced(**{name: sizes[0]}).count(name)

    def sizes(self, model_type: str, class_name: str) -> Json:
        return {
            "model_type": model_type,
            "architectures": [f"{class_name}ForCausalLM"],
            "hidden_size": self.hidden,
            "intermediate_size": self.size("feed_forward_length"),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.context,
        }

    def like_llama(self, model_type: str, class_name: str, *, turned: int | None = None) -> Json:
        for name in ("rope.dimension_count", "rope.dimension_count_swa"):
            self.keys.require(name, turned or self.head_dim)
        scaling = self._scaling(theta := self.keys.number("rope.freq_base", 10_000), turned or self.head_dim)
        return self.sizes(model_type, class_name) | {
            "num_key_value_heads": self.size("attention.head_count_kv", self.heads),
            "head_dim": self.head_dim,
            "rms_norm_eps": self.keys.number("attention.layer_norm_rms_epsilon"),
            "rope_theta": theta,
            **({"rope_scaling": scaling} if scaling else {}),
        }

    def biases(self, *places: str) -> Json:
        first = {"attention": "attn_output", "mlp": "ffn_down"}
        return {f"{place}_bias": f"blk.0.{first[place]}.bias" in self.tensors for place in places}

    def window(self, default: int = 0) -> int | None:
        return self.keys.natural("attention.sliding_window", default) or None

    def windows(self, every: int, default: int = 0) -> Json:
        """The windows of a model in which, unless the file says, one layer in `every` sees the whole sequence."""
        name, window = "attention.sliding_window_pattern", self.window(default)
        if isinstance(self.keys.get(name), list):
            slides = self.keys.items(name, (bool, int), self.layers)
        else:
            every = self.keys.natural(name, every)
            slides = [not every or (layer + 1) % every for layer in range(self.layers)]
        kinds = ["sliding_attention" if window and x else "full_attention" for x in slides]
        return {"sliding_window": window or self.context, "layer_types": kinds}

    def experts(self) -> Json:
        return {
            "num_local_experts": self.keys.count("expert_count"),
            "num_experts_per_tok": self.size("expert_used_count"),
        }

    def rotary_share(self) -> tuple[int, float]:
        """How many of a head's features turn, and the share from which a config's reader gets that count back."""
        share = (turned := self.keys.count("rope.dimension_count", self.head_dim, self.head_dim)) / self.head_dim
        return turned, share if int(self.head_dim * share) == turned else math.nextafter(share, 1)

    def _scaling(self, theta: float, turned: int) -> Json:
        keys = self.keys
        keys.require("rope.scaling.type", "linear", "none", "yarn", "longrope")
        kind, trained = keys.text("rope.scaling.type", "linear"), keys.get("rope.scaling.original_context_length")
        original = {"original_max_position_embeddings": trained or self.context}
        fixed, short, long = (self._factors(name, turned // 2) for name in ROPE_TENSORS)
        if ((short or long or fixed) and kind == "yarn") or (fixed and (short or long)):
            raise CheckpointError(f"{keys.source}: RoPE is scaled in two ways at once, which is not supported")
        if short or long or kind == "longrope":
            if not (short and long):
                raise CheckpointError(f"{keys.source}: longrope needs the tensors {' and '.join(ROPE_TENSORS[1:])}")
            factors = {"short_factor": short, "long_factor": long}
            magnitude = keys.number("rope.scaling.attn_factor", 1)
            return {"rope_type": "longrope", **factors, **original, "attention_factor": magnitude}
        if fixed:
            return _from_factors(fixed, theta, self.context)
        given = [keys.number(name) for name in ("rope.scaling.factor", "rope.scale_linear") if keys.has(name)]
        if kind == "none" or not given or (kind, given[0]) == ("linear", 1):
            return {}
        scaling: Json = {"rope_type": kind, "factor": given[0]}
        if kind == "yarn":
            scaling |= original
            scaling |= {x: keys.number(key) for name, x in _YARN.items() if keys.has(key := f"rope.scaling.{name}")}
            if keys.has(key := "rope.scaling.yarn_log_multiplier"):
                scaling |= {"mscale": 1.0, "mscale_all_dim": keys.number(key)}
            if not keys.flag("rope.scaling.yarn_truncate", True):
                scaling["truncate"] = False
        return scaling

    def _factors(self, name: str, count: int) -> list[float] | None:
        """What a tensor divides each of RoPE's frequencies by."""
        if (tensor := self.tensors.get(name)) is None:
            return None
        if tensor.shape != (count,) or not np.all(np.isfinite(values := self._read(tensor)) & (values > 0)):
            raise CheckpointError(f"{tensor.file}: tensor {name} must hold {count} positive numbers")
        return list(map(shortest, values.astype(np.float32)))


def _from_factors(factors: list[float], theta: float, context: int) -> Json:
    """Llama 3's scaling, of which a file keeps only the result. Any other factors are a longrope with no choice."""
    turns = 8192 * theta ** -(np.arange(len(factors)) / len(factors)) / (2 * math.pi)
    slowed = np.clip((4 - turns) / 3, 0, 1)
    if np.allclose(1 / (slowed / max(factors) + 1 - slowed), factors, rtol=1e-5, atol=0):
        return {"rope_type": "llama3", "factor": max(factors), **_LLAMA3}
    fixed = {"short_factor": factors, "long_factor": factors, "factor": 1.0, "attention_factor": 1.0}
    return {"rope_type": "longrope", "original_max_position_embeddings": context, **fixed}


def _llama(model: _Model) -> Json:
    """Llama, Mistral and Mixtral. The converter drops Mistral's window, so a file seldom has one."""
    if model.keys.has("expert_count"):
        return model.like_llama("mixtral", "Mixtral") | model.experts() | {"sliding_window": model.window()}
    if window := model.window():
        return model.like_llama("mistral", "Mistral") | {"sliding_window": window}
    return model.like_llama("llama", "Llama") | model.biases("attention", "mlp")


def _mistral3(model: _Model) -> Json:
    if not model.keys.has(growth := "attention.temperature_scale"):
        return _llama(model)
    config = model.like_llama("ministral3", "Ministral3")
    trained = model.keys.count("rope.scaling.original_context_length", model.context)
    rope = {"rope_type": "default", "original_max_position_embeddings": trained, **config.pop("rope_scaling", {})}
    rope |= {"rope_theta": config.pop("rope_theta"), "llama_4_scaling_beta": model.keys.number(growth)}
    return config | {"rope_parameters": rope, "sliding_window": model.window()}


def _smollm3(model: _Model) -> Json:
    rotates = [(layer + 1) % 4 for layer in range(model.layers)]
    if model.keys.has(name := "attention.rope_pattern"):
        rotates = model.keys.items(name, (bool, int), model.layers)
    config = model.like_llama("smollm3", "SmolLM3") | model.biases("attention", "mlp")
    return config | {"no_rope_layers": [int(bool(x)) for x in rotates]}


def _granite(model: _Model) -> Json:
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


def _qwen3_moe(model: _Model) -> Json:
    config = model.like_llama("qwen3_moe", "Qwen3Moe") | model.biases("attention") | model.experts()
    width = model.size("expert_feed_forward_length", config["intermediate_size"] // config["num_experts_per_tok"])
    config["num_experts"] = config.pop("num_local_experts")
    return config | {"moe_intermediate_size": width, "norm_topk_prob": True}


def _qwen35(model: _Model) -> Json:
    keys, (turned, share) = model.keys, model.rotary_share()
    keys.asked.add("rope.dimension_sections")  # which matter only to images
    layers = model.layers - (spare := keys.natural("nextn_predict_layers", 0))
    every = keys.count("full_attention_interval", 4)
    recurs = [(layer + 1) % every for layer in range(layers)]
    if keys.has(name := "attention.recurrent_layers"):
        recurs = keys.items(name, (bool, int), model.layers)[:layers]
    if keys.count("ssm.inner_size") % (heads := keys.count("ssm.time_step_rank")):
        raise CheckpointError(f"{keys.source}: ssm.time_step_rank must divide ssm.inner_size")
    return model.like_llama("qwen3_5_text", "Qwen3_5", turned=turned) | {
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": spare,
        "layer_types": ["linear_attention" if x else "full_attention" for x in recurs],
        "partial_rotary_factor": share,
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
    }


def _gemma(model: _Model, model_type: str, class_name: str, layers_of_27b: int) -> Json:
    """No file has the queries' scale. Only the largest models' is unusual, and llama.cpp knows them by their depth."""
    scalar = model.hidden // model.heads if model.layers == layers_of_27b else model.head_dim
    return model.like_llama(model_type, class_name) | model.biases("attention") | {"query_pre_attn_scalar": scalar}


def _gemma2(model: _Model) -> Json:
    config = _gemma(model, "gemma2", "Gemma2", 46) | model.windows(2, 4096)
    model.keys.require("rope.freq_base_swa", config["rope_theta"])
    caps = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    return config | {name: model.keys.number(name, cap) for name, cap in caps.items()}


def _gemma3(model: _Model) -> Json:
    config, keys = _gemma(model, "gemma3_text", "Gemma3", 62) | model.windows(6), model.keys
    cap = keys.number(name) if keys.has(name := "final_logit_softcapping") else None
    return config | {name: cap, "rope_local_base_freq": keys.number("rope.freq_base_swa", 10_000)}


def _olmo2(model: _Model) -> Json:
    if not model.window():
        model.keys.asked.add("attention.sliding_window_pattern")
        return model.like_llama("olmo2", "Olmo2") | model.biases("attention")
    config = model.like_llama("olmo3", "Olmo3") | model.biases("attention") | model.windows(4)
    model.keys.require("rope.freq_base_swa", config["rope_theta"])
    return config


def _phi3(model: _Model) -> Json:
    turned, share = model.rotary_share()
    return model.like_llama("phi3", "Phi3", turned=turned) | {
        "partial_rotary_factor": share,
        "sliding_window": model.window(),
        "original_max_position_embeddings": model.keys.count("rope.scaling.original_context_length", model.context),
    }


def _gptneox(model: _Model) -> Json:
    """No file says which GELU it has. This is Pythia's."""
    model.keys.require("attention.head_count_kv", model.heads)
    return (model.sizes("gpt_neox", "GPTNeoX") | model.biases("attention")) | {
        "hidden_act": "gelu",
        "layer_norm_eps": model.keys.number("attention.layer_norm_epsilon"),
        "rotary_pct": model.rotary_share()[1],
        "rotary_emb_base": model.keys.number("rope.freq_base", 10_000),
        "use_parallel_residual": model.keys.flag("use_parallel_residual", True),
    }


def _gpt2(model: _Model) -> Json:
    model.keys.require("attention.head_count_kv", model.heads)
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


ARCHITECTURES: dict[str, Callable[[_Model], Json]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "gptneox": _gptneox,
    "granite": _granite,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo2,
    "phi3": _phi3,
    "qwen2": lambda model: model.like_llama("qwen2", "Qwen2"),
    "qwen3": lambda model: model.like_llama("qwen3", "Qwen3") | model.biases("attention"),
    "qwen35": _qwen35,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}


def config(keys: Metadata, tensors: Mapping[str, Stored], read: Callable[[Stored], np.ndarray]) -> Json:
    """The config for the keys under one of the `ARCHITECTURES`. `read` gives a small tensor's values."""
    made = ARCHITECTURES[keys.prefix](model := _Model(keys, tensors, read))
    keys.asked.update(_IDLE)
    keys.refuse_the_rest(_NEUTRAL | {"attention.rope_pattern": ([True] * model.layers,)})
    if (embedding := tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"{keys.source}: the file lacks the tensor token_embd.weight")
    return made | {"vocab_size": embedding.shape[0], "tie_word_embeddings": "output.weight" not in tensors}
