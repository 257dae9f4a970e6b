"""The models and requests behind records.jsonl, which freezes docs/arithmetic.md.

Never make a record again to get a test to pass: users' records would break with it. `python -m tests.golden.cases` adds
the records of new cases, and leaves the others alone.
"""

import contextlib
import json
import shutil
import tempfile
import warnings
import zlib
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

import samesay
from samesay import Sampling
from samesay.model import Adapter
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.files.folder import Files

HERE = Path(__file__).parent
RECORDS = HERE / "records.jsonl"
# Each of four devices gets part of every axis, and with two key heads, a copy of one.
_SIZES = {"vocab_size": 401, "hidden_size": 70, "intermediate_size": 400, "num_hidden_layers": 2, "head_dim": 32}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 256, "eos_token_id": 1}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA = {"sliding_window": 19, "query_pre_attn_scalar": 24, "attn_logit_softcapping": 2, "final_logit_softcapping": 5}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 150, "norm_topk_prob": True}
_GPT2 = {"vocab_size": 401, "n_embd": 72, "n_layer": 2, "n_head": 6, "n_positions": 256, "eos_token_id": 1}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 3, "linear_num_value_heads": 6}
_DELTA |= {"linear_key_head_dim": 19, "linear_value_head_dim": 21}
_SINKS = {"hidden_size": 96, "intermediate_size": 160, "sliding_window": 19, "swiglu_limit": 1.5, "rope_scaling": _YARN}
_SINKS |= {"num_local_experts": 5, "num_experts_per_tok": 3, "quantization_config": {"quant_method": "mxfp4"}}
_LATENT = {"num_key_value_heads": 8, "q_lora_rank": 27, "kv_lora_rank": 38, "qk_nope_head_dim": 13, "v_head_dim": 11}
_LATENT |= {"qk_rope_head_dim": 6, "first_k_dense_replace": 1, "n_routed_experts": 9, "n_group": 3, "topk_group": 2}
_LATENT |= {"num_experts_per_tok": 3, "moe_intermediate_size": 75, "rope_scaling": _YARN | {"mscale_all_dim": 1.3}}
_SHARING = {"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
_SHARING |= {"num_kv_shared_layers": 1, "sliding_window": 19, "global_head_dim": 48, "final_logit_softcapping": 5}
_SHARING |= {"hidden_size_per_layer_input": 11, "vocab_size_per_layer_input": 401}
_NEOX = {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 24, "rotary_pct": 0.25}
_PADDED = _GEMMA | {"sliding_window": 90, "head_dim": 80}
CASES = {
    "float32": (_GPT2 | {"model_type": "gpt2"}, {"dtype": "float32"}),
    "bfloat16": (_SIZES | _GEMMA | {"model_type": "gemma2"}, {"dtype": "bfloat16"}),
    "float16": (_SIZES | {"model_type": "llama", "rope_scaling": _LLAMA3}, {"dtype": "float16"}),
    "int8": (_SIZES | {"model_type": "llama"}, {"dtype": "bfloat16", "quant": "int8", "kv_quant": "int8"}),
    "int4": (_SIZES | _EXPERTS | {"model_type": "qwen3_moe"}, {"dtype": "bfloat16", "quant": "int4"}),
    "nf4": (_SIZES | {"model_type": "qwen2", "rope_scaling": _YARN}, {"dtype": "float16", "quant": "nf4"}),
    "delta": (_SIZES | _DELTA | {"model_type": "qwen3_5_text"}, {"dtype": "bfloat16"}),
    "sinks": (_SIZES | _SINKS | {"model_type": "gpt_oss"}, {"dtype": "bfloat16"}),
    "latent": (_SIZES | _LATENT | {"model_type": "deepseek_v3"}, {"dtype": "bfloat16"}),
    "sharing": (_SIZES | _SHARING | {"model_type": "gemma4_text"}, {"dtype": "bfloat16"}),
    "neox": (_SIZES | _NEOX | {"model_type": "gpt_neox"}, {"dtype": "float16"}),
    "int4 cache": (_SIZES | {"model_type": "llama", "head_dim": 64}, {"dtype": "bfloat16", "kv_quant": "int4"}),
    "int3 cache": (_SIZES | _PADDED | {"model_type": "gemma2"}, {"dtype": "float16", "kv_quant": "int3"}),
}
# Of these, CI runs only some, on one device.
LONG_CASES = {"delta", "sinks", "latent", "sharing", "neox", "int4 cache", "int3 cache"}
_LONG = {"max_tokens": 16, "ignore_eos": True}
_PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.37, "presence_penalty": 0.11, "logit_bias": {9: 5.5}}
REQUESTS = [
    (70, Sampling(seed=1, temperature=0.7, top_k=90, top_p=0.9, min_p=0.01, typical_p=0.9, top_logprobs=3, **_LONG)),
    (9, Sampling(seed=2, **_PENALTIES, **_LONG)),
    (3, Sampling(seed=3, mirostat_tau=4, **_LONG)),
    (5, Sampling(beams=3, length_penalty=0.7, max_tokens=5)),
    (2, Sampling(seed=4, json_schema={"type": "array", "items": {"type": "integer"}, "minItems": 3}, max_tokens=12)),
    (6, Sampling(seed=5, adapter="golden", temperature=0, **_LONG)),
    (30, Sampling(seed=6, kv_budget=24, **_LONG)),
]


# An int4 or int3 cache rounds nothing that a query of the first block reads.
_LONGER = [(130, REQUESTS[0][1]), (60, REQUESTS[5][1]), (160, Sampling(seed=6, kv_budget=96, **_LONG))]


def requests_of(case):
    return _LONGER if case.endswith("cache") else REQUESTS


def _values(name, shape, spread):
    """Bell-shaped values that follow from a name by integers alone."""
    draws = np.random.RandomState(zlib.crc32(name.encode())).randint(-1000, 1001, (3, *shape), np.int32)
    return draws.sum(axis=0).astype(np.float32) * np.float32(spread / 1000)


def write(folder, case):
    shutil.copy(HERE / "tokenizer.json", folder)
    (folder / "config.json").write_text(json.dumps(CASES[case][0]))
    checkpoint, tensors = Checkpoint(Files(folder, None)), {}
    for slot in jax.tree.leaves(checkpoint.empty("float32", tied=checkpoint.config.tied)):
        parts = []
        for name, shape in slot.tensors.items():
            centre = np.float32(name.endswith("weight") - slot.offset if len(shape) == 1 else 0)
            centre -= 3 * name.endswith("A_log")  # so that a state remembers many tokens
            centre += name.endswith("layer_scalar")
            parts.append(centre + _values(name, shape, 0.3 if len(shape) == 1 else 1.5 / np.sqrt(shape[1])))
        tensors |= zip(slot.stored, map(np.ascontiguousarray, slot.apart(np.concatenate(parts))), strict=True)
    for name in [name for name in tensors if name.endswith("_proj")]:  # gpt-oss's experts, which get MXFP4 instead
        (experts, inputs, outputs), draws = tensors.pop(name).shape, np.random.RandomState(zlib.crc32(name.encode()))
        tensors[f"{name}_blocks"] = draws.randint(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        tensors[f"{name}_scales"] = draws.randint(120, 124, (experts, outputs, inputs // 32), np.uint8)
    save_file(tensors, folder / "model.safetensors")
    return folder


@contextlib.contextmanager
def engine_for(case, mesh=None):
    with tempfile.TemporaryDirectory() as folder:
        path, limits = write(Path(folder), case), {"num_pages": 32, "max_batch": 1, "max_step_tokens": 4}
        with samesay.load(path, mesh=mesh, **CASES[case][1], **limits) as engine:
            model = engine._core.weights.pretrained.model
            shapes = jax.eval_shape(lambda: Adapter.new(model, jax.random.key(0), rank=3))
            weights = {
                x: tuple(_values(f"{x}{y.shape}", y.shape, 0.1) for y in pair) for x, pair in shapes.weights.items()
            }
            engine.load_adapter("golden", Adapter(weights, shapes.scales))
            yield engine


def records_of(case):
    return [line["record"] for line in map(json.loads, RECORDS.read_text().splitlines()) if line["case"] == case]


def replay(case, mesh=None):
    """Raises unless every record of a case gives its bits, with no warning. Returns the set-up that it ran under."""
    with engine_for(case, mesh) as engine, warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*llguidance was")
        replies = [engine.replay(record) for record in records_of(case)]
        assert [reply.record["outcome"] for reply in replies] == [record["outcome"] for record in records_of(case)]
        assert (len(replies), engine.stats().evictions) == (len(requests_of(case)), 4)
    return replies[0].record["setup"]


if __name__ == "__main__":
    with RECORDS.open("a") as file:
        for name in [name for name in CASES if not records_of(name)]:
            with engine_for(name) as made:
                requests = requests_of(name)
                prompts = [[(7 + 31 * at * at + length) % 301 for at in range(length)] for length, _ in requests]
                for reply in made.generate(prompts, [sampling for _, sampling in requests]):
                    print(json.dumps({"case": name, "record": reply.record}, separators=(",", ":")), file=file)
