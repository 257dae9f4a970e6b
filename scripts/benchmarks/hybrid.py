"""A model with linear attention, at the shape of Qwen3.5-0.8B, beside transformers. The weights are random."""

import argparse
import functools
import tempfile
import time
from typing import Any

import tokenizers
from speed import Rate, in_turn, own_rate
from tables import row, summary, table
from work import Work

import samesay
from samesay.kernels.cpu.library import default_threads

_SHAPE = {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
_SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True}
_SHAPE |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
# 32 steps meet each distance from the last snapshot twice.
_SHORT, _LONG = (Work(f"decode at {length:,}", 1, length + 1, 32, reused=True) for length in (128, 8192))
_WORK = _SHORT, _LONG, Work("prefill of 512", 1, 512, 0), Work("decode, 8 streams", 8, 1, 16)
_THEIR_STEPS = 8


def _their_rate(work: Work, model: Any) -> Rate:
    """Of their forward pass alone. Decoding goes on from where the round before stopped."""
    import torch

    @torch.no_grad()
    def run(tokens: Any, cache: Any = None) -> Any:
        return model(torch.from_numpy(tokens), past_key_values=cache, logits_to_keep=1).past_key_values

    def rate() -> float:
        prompts, start = work.prompts(), time.perf_counter()
        for _ in range(_THEIR_STEPS if work.steps else 1):
            run(prompts[:, :1], cache) if work.steps else run(prompts)
        return work.streams * (_THEIR_STEPS if work.steps else work.prompt) / (time.perf_counter() - start)

    cache = run(work.prompts())
    return rate


def hybrid(options: argparse.Namespace) -> None:
    import torch
    import transformers

    torch.set_num_threads(default_threads())
    config = transformers.AutoConfig.for_model("qwen3_5_text", **_SHAPE)
    theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?")).save(f"{folder}/tokenizer.json")
        load = functools.partial(samesay.load, folder, quant="int8", dtype="bfloat16", max_context=8400)
        engine, narrow = load(), load(max_batch=1)
    with engine, narrow:
        rivals = {(work, "ours"): own_rate(work, engine) for work in _WORK}
        rivals[_SHORT, "narrow"] = own_rate(_SHORT, narrow)
        rivals |= {(work, "theirs"): _their_rate(work, theirs) for work in _WORK}
        rounds = [dict(in_turn(rivals)) for _ in range(options.rounds)]
    table("Qwen3.5-0.8B's shape, int8", "tokens/s", "transformers", "ratio")
    for work in _WORK:
        row(work.label, *summary([(one[work, "ours"], one[work, "theirs"]) for one in rounds]))
    kept = summary([(one[_LONG, "ours"], one[_SHORT, "ours"]) for one in rounds])[2]
    print(f"\nAt {_LONG.prompt - 1:,} tokens, decoding keeps {kept} of its speed at {_SHORT.prompt - 1}.")
    alone = summary([(one[_SHORT, "ours"], one[_SHORT, "narrow"]) for one in rounds])[2]
    print(f"One stream has {alone} of the speed that it has in an engine with room for no other.")
