"""What the host spends on a step, shown by a model that leaves the device next to nothing to do."""

import argparse
import json
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file
from tables import row, spread, table

import samesay

_SEQUENCES, _STEPS, _WORDS, _WIDTH = 256, 96, 64, 8


def host(options: argparse.Namespace) -> None:
    """The host's time is that of the engine's thread, with detokenising and JAX's own dispatch."""
    table(f"{_SEQUENCES} sequences", "max_context", "the host's ms a step", "the whole step's")
    with tempfile.TemporaryDirectory() as folder:
        _write_model(Path(folder))
        for context, streamed in ((1024, False), (131_072, False), (131_072, True)):
            with samesay.load(folder, max_batch=_SEQUENCES, max_context=context, num_pages=8192) as engine:
                rounds = [
                    _seconds(engine, _STEPS + 8, streamed) - _seconds(engine, 8, streamed)
                    for _ in range(4 * options.rounds)
                ]
            times = (spread(list(1e3 * x / _STEPS), 2) for x in np.transpose(rounds[1:]))
            row("streamed" if streamed else "whole replies", context, *times)


def _seconds(engine: samesay.Engine, tokens: int, streamed: bool) -> np.ndarray:
    """The processor time of the engine's thread, and the time that passes."""
    [thread] = [x.ident for x in threading.enumerate() if x.name == "samesay-engine" and x.ident]
    clocks = time.pthread_getcpuclockid(thread), time.CLOCK_MONOTONIC
    sampling = samesay.Sampling(n=_SEQUENCES, max_tokens=tokens, ignore_eos=True)
    start = np.array(list(map(time.clock_gettime, clocks)))
    parts = engine.stream([1], sampling) if streamed else engine.generate([[1]], sampling)
    assert sum(len(part.tokens) for part in parts) == _SEQUENCES * tokens
    return np.array(list(map(time.clock_gettime, clocks))) - start


def _write_model(folder: Path) -> None:
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = {"model_type": "llama", "vocab_size": _WORDS, "max_position_embeddings": 131_072, **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    shapes = {"embed_tokens": (_WORDS, _WIDTH), "norm": (_WIDTH,)}
    shapes |= {f"layers.0.{name}_layernorm": (_WIDTH,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (_WIDTH, _WIDTH) for name in ("gate", "up", "down")}
    save_file(
        {f"model.{name}.weight": np.zeros(x, np.float32) for name, x in shapes.items()}, folder / "model.safetensors"
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġword{index}": index for index in range(_WORDS)}, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
