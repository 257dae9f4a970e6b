"""Writes a folder's model as GGUF, in the way of llama.cpp's converter."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests import tiny

Kind = gguf.GGMLQuantizationType
# Changes to the tiny model, so that blocks of 32 fill its rows.
BLOCKED = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}
LLAMA_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
_STACKS = {"w1": "gate", "w3": "up", "w2": "down"}
_ENDINGS = {
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "e_score_correction_bias": "exp_probs_b.bias",
    "dt_bias": "ssm_dt.bias",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def byte_vocabulary(size=tiny.CONFIG["vocab_size"]):
    """The keys for `tiny.byte_tokenizer`, padded to the embedding's size."""
    model = json.loads(tiny.byte_tokenizer().to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens + [f"[PAD{token}]" for token in range(len(tokens), size)],
        "token_type": [3, 3] + [1] * (len(tokens) - 2) + [5] * (size - len(tokens)),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": tiny.START,
        "eos_token_id": tiny.END,
        "add_bos_token": True,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": tiny.TEMPLATE}


def convert(folder, architecture="llama", keys=None):
    """A folder's metadata and float32 tensors. `keys` are the architecture's, beyond what Llama has."""
    config = json.loads((folder / "config.json").read_text())
    own = {key: config[name] for key, name in LLAMA_KEYS.items() if name in config} | (keys or {})
    metadata = {f"{architecture}.{key}": value for key, value in own.items()} | byte_vocabulary()
    [known] = (x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors, stacks = gguf.get_tensor_name_map(known, own["block_count"]), {}, {}
    for name, values in load_file(folder / "model.safetensors").items():
        if expert := re.search(r"(\d+)\.\w+\.experts\.(\d+)\.([a-z\d]+)", name):
            stack = f"blk.{expert[1]}.ffn_{_STACKS.get(expert[3], expert[3])}_exps.weight"
            stacks.setdefault(stack, {})[int(expert[2])] = values
            continue
        if own_tensors := _apart(name, values, config):
            tensors |= {f"blk.{name.split('.')[2]}.{role}": x for role, x in own_tensors.items()}
            continue
        if architecture in ("llama", "granite", "mistral3", "smollm3") and re.search(r"\.[qk]_proj\.", name):
            first, second = np.split(values.reshape(-1, config["head_dim"], *values.shape[1:]), 2, axis=1)
            values = np.stack([first, second], axis=2).reshape(values.shape)
        elif ".query_key_value." in name:
            by_head = values.reshape(config["num_attention_heads"], 3, -1, *values.shape[1:])
            values = np.concatenate([by_head[:, part] for part in range(3)]).reshape(values.shape)
        elif architecture in ("gemma2", "gemma3") and name.endswith("norm.weight"):
            values = values + 1
        elif "linear_num_key_heads" in config:
            values = _of_qwen_hybrid(name, values, config, tiles=architecture != "qwen3next")
        elif ".c_" in name:
            values = values.T
        special = [f"blk.{name.split('.')[2]}.{role}" for ending, role in _ENDINGS.items() if name.endswith(ending)]
        tensors[special[0] if special else names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    if architecture == "gemma4":
        pairs = own["attention.key_length"] // 2
        tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32)
    tensors |= {name: np.stack([stack[number] for number in sorted(stack)]) for name, stack in stacks.items()}
    return {"general.architecture": architecture} | metadata, tensors


def _apart(name, values, config):
    """What the converter makes of a tensor that it cuts up or turns over, by role."""
    if config["model_type"] == "gpt_oss" and ".experts." in name:
        kind, values = ("bias", values) if name.endswith("bias") else ("weight", values.swapaxes(1, 2))
        parts = {"down": values} if "down" in name else {"gate": values[:, 0::2], "up": values[:, 1::2]}
        return {f"ffn_{part}_exps.{kind}": x for part, x in parts.items()}
    if "kv_b_proj" in name:
        by_head, count = values.reshape(config["num_attention_heads"], -1, values.shape[1]), config["qk_nope_head_dim"]
        return {"attn_k_b.weight": by_head[:, :count].swapaxes(1, 2), "attn_v_b.weight": by_head[:, count:]}
    if "in_proj_qkvz" in name:
        by_head, count = (
            values.reshape(config["linear_num_key_heads"], -1, values.shape[1]),
            config["linear_key_head_dim"],
        )
        parts = by_head[:, :count], by_head[:, count : 2 * count], *np.split(by_head[:, 2 * count :], 2, axis=1)
        *qkv, gate = map(np.concatenate, parts)
        return {"attn_qkv.weight": np.concatenate(qkv), "attn_gate.weight": gate}
    return None


def _of_qwen_hybrid(name, values, config, tiles):
    if ".linear_attn." not in name:
        return values + name.endswith("norm.weight")
    groups, heads, width = (config[f"linear_{x}"] for x in ("num_key_heads", "num_value_heads", "value_head_dim"))

    def tiled(rows, count):
        """The last `count` rows are the value heads'."""
        by_group = rows[-count:].reshape(groups, heads // groups, -1, *rows.shape[1:])
        return np.concatenate([rows[:-count], *(by_group[g, n] for n in range(heads // groups) for g in range(groups))])

    part = name.split(".")[4]
    if tiles and part == "out_proj":
        values = tiled(values.T, heads * width).T
    elif tiles and part != "norm":
        values = tiled(values, heads * width if part in ("in_proj_qkv", "in_proj_z", "conv1d") else heads)
    return -np.exp(values) if part == "A_log" else values.squeeze()


def quantised(tensors, kind, **others):
    """The matrices as (type, bytes): of this type, or of the one that `others` has for a role such as attn_v."""

    def stored(name, values):
        role = name.removesuffix(".weight").rpartition(".")[2]
        if values.ndim == 1 or name.endswith(".bias") or role in ("ffn_gate_inp", "position_embd", "ssm_conv1d"):
            return values
        own = Kind[others.get(role, kind)]
        try:
            return own, gguf.quantize(values, own)
        except NotImplementedError:  # the package only reads this type, and any bytes with a small scale are valid
            rng, (weights, size) = np.random.RandomState(values.size), gguf.GGML_QUANT_SIZES[own]
            blocks = rng.randint(0, 256, (values.size // weights, size), np.uint8)
            places = {Kind.Q6_K: slice(-1, None), Kind.Q4_K: slice(2)}.get(own, slice(1))
            blocks.view(np.float16)[:, places] = rng.uniform(1e-5, 1e-4, (len(blocks), 1))
            return own, blocks.reshape(*values.shape[:-1], -1)

    return {name: stored(name, values) for name, values in tensors.items()}


def dequantised(tensors):
    return {name: gguf.dequantize(x[1], x[0]) if isinstance(x, tuple) else x for name, x in tensors.items()}


def write(path, metadata, tensors, **options):
    """A key whose value is None is left out. `options` are the writer's, such as `split_max_tensors`."""
    path.parent.mkdir(exist_ok=True, parents=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        kind, values = values if isinstance(values, tuple) else (None, values)
        writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path
