"""Small random checkpoints, with sizes that fit no tile, panel or group."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

START, END = 0, 1
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": END,
}
# Changes to it for the accelerators' kernels, and for a mesh: each of four devices gets part of every axis.
WIDE = {"head_dim": 64, "num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 400, "vocab_size": 401}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def _finish(tokenizer):
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    return tokenizer


def byte_tokenizer():
    """In the manner of GPT-2 and Llama 3. One token ends in the first byte of an emoji."""
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("a", "b"), ("!", "ð")]
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _finish(tokenizer)


def piece_tokenizer():
    """In the manner of Llama 2: SentencePiece's marks for spaces, and bytes for all it has no piece for."""
    merges = [("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁")]
    pieces = ["<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *"▁abthe.", *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _finish(tokenizer)


def weights(seed=0, **changes):
    config, rng = CONFIG | changes, np.random.RandomState(seed)  # this generator's stream is frozen
    hidden, wide, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocabulary, hidden)
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        shapes |= {f"{layer}.{norm}_layernorm.weight": (hidden,) for norm in ("input", "post_attention")}
        attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
        mlp = {"gate": (wide, hidden), "up": (wide, hidden), "down": (hidden, wide)}
        for part, projections, bias in (("self_attn", attention, "attention_bias"), ("mlp", mlp, "mlp_bias")):
            for name, shape in projections.items():
                shapes[f"{layer}.{part}.{name}_proj.weight"] = shape
                if config.get(bias):
                    shapes[f"{layer}.{part}.{name}_proj.bias"] = shape[:1]

    def draw(shape):
        return rng.normal(1, 0.3, shape) if len(shape) == 1 else rng.normal(0, 1.5 / shape[1] ** 0.5, shape)

    return {name: draw(shape).astype(np.float32) for name, shape in shapes.items()}


def write(folder, tensors=None, *, shards=1, **changes):
    folder.mkdir(exist_ok=True)
    tensors = weights(**changes) if tensors is None else tensors
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
    else:
        homes = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
        for home in set(homes.values()):
            save_file({name: tensors[name] for name in tensors if homes[name] == home}, folder / home)
        write_json(folder / "model.safetensors.index.json", {"weight_map": homes})
    write_json(folder / "config.json", CONFIG | changes)
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE})
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def write_json(path, value):
    path.write_text(json.dumps(value))


def tokens(count, seed=0):
    return np.random.RandomState(seed).randint(2, CONFIG["vocab_size"] - 1, count).tolist()
