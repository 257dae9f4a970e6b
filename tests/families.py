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
    checkpoint, rng, tensors = Checkpoint(Files(folder, None)), np.random.RandomState(0), {}
    for slot in jax.tree.leaves(checkpoint.empty("float32", tied=checkpoint.config.tied)):
        for name, shape in slot.tensors.items():
            centre = name.endswith("weight") - slot.offset if len(shape) == 1 else 0
            values = rng.normal(centre, 0.3 if len(shape) == 1 else 1.5 / shape[1] ** 0.5, shape).astype(np.float32)
            tensors[name] = np.ascontiguousarray(values.T if slot.transposed else values)
    tiny.save_file(tensors, folder / "model.safetensors")
    return folder


def random_adapter(model, seed=0, **options):
    rng, adapter = np.random.RandomState(seed), jax.eval_shape(lambda: Adapter.new(model, jax.random.key(0), **options))
    return jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype(np.float32), adapter)
