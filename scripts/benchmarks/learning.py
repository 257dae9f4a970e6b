"""What experts, adapters, a swap of weights and fine-tuning cost."""

import argparse
import dataclasses
import functools
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from processes import watch
from tables import compare, row, spread, table

import samesay
from samesay.lab import Training
from samesay.lab.chip.models import random_model
from samesay.lab.examples import Example
from samesay.lab.packing import choose_shape, packed
from samesay.model.checkpoints.checkpoint import Target
from samesay.model.checkpoints.loading import Source
from samesay.model.files.folder import Files
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine

_SAMPLING = samesay.Sampling(seed=0, ignore_eos=True, max_tokens=48)
_RNG = np.random.default_rng(0)
_MIXTRAL = {"model_type": "mixtral", "vocab_size": 1000, "hidden_size": 1024, "intermediate_size": 2048}
_MIXTRAL |= {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2}
_FINETUNING = "--steps=60", "--batch-size=2", "--max-length=256", "--learning-rate=1e-3", "--seed=0"


def _rate(engine: Engine, names: list[str | None], prompt: int = 2, reply: int = 48) -> float:
    """Tokens a second, read and drawn, with a stream for each adapter's name."""
    settings = [dataclasses.replace(_SAMPLING, adapter=name, max_tokens=reply) for name in names]
    prompts, start = _RNG.integers(2, 1000, (len(names), prompt)), time.perf_counter()
    engine.generate(prompts, settings)
    return len(names) * (prompt + reply - 1) / (time.perf_counter() - start)


def experts(options: argparse.Namespace) -> None:
    """Random weights in int8, of which the experts are nearly all."""

    def engine(present: int, chosen: int) -> Engine:
        config = _MIXTRAL | {"num_local_experts": present, "num_experts_per_tok": chosen}
        return Engine(random_model(config, "int8", Target()), EngineConfig(num_pages=64))

    table("experts chosen, of those present", "work", "tokens/s", "2 of 8", "ratio")
    with engine(8, 2) as usual:
        for present, chosen in ((32, 2), (8, 4), (8, 8)):
            with engine(present, chosen) as other:
                for label, sizes in (("decode", (2, 200)), ("prefill of 512", (512, 1))):
                    rates = (functools.partial(_rate, x, [None], *sizes) for x in (other, usual))
                    row(f"{chosen} of {present}", label, *compare(*rates, options.rounds))


def adapters(options: argparse.Namespace) -> None:
    table("int8, rank 16 on every projection", "tokens/s", "no adapter", "ratio")
    pretrained = samesay.model.load(options.model, quant="int8")
    named = {str(i): samesay.model.Adapter.new(pretrained.model, jax.random.key(i)) for i in range(4)}
    with Engine(pretrained, EngineConfig(), None, None, named) as engine:
        for label, names in (("one stream", ["0"]), ("32 streams over 4 adapters", [*named] * 8)):
            rates = (functools.partial(_rate, engine, x) for x in (names, [None] * len(names)))
            row(label, *compare(*rates, options.rounds))


def swap(options: argparse.Namespace) -> None:
    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(work())
        return time.perf_counter() - start

    table("engine", "update_weights, s", "a copy alone, s")
    params = samesay.model.load(options.model).model
    for quant in (None, "int8"):
        with samesay.load(options.model, quant=quant) as engine:
            works = functools.partial(engine.update_weights, params), lambda: jax.tree.map(jnp.copy, params)
            timings = [list(map(seconds, works)) for _ in range(options.rounds + 1)][1:]
        row(quant or params.dtype, *(spread(list(column), 2) for column in zip(*timings, strict=True)))


def _packing(options: argparse.Namespace) -> None:
    """Counts the tokens that go through the model for the training text's paragraphs, each an example."""
    table("batch size", "rows x width of a pass", "filled when packed, %", "when padded, %")
    checkpoint, rng = Source(Files(options.small, None)).checkpoint, np.random.RandomState(0)
    paragraphs = filter(str.strip, Path(options.texts[0]).read_text().splitlines())
    tokens = (checkpoint.tokenizer.encode(text)[: Training.max_length] for text in paragraphs)
    examples = [Example(x, [True] * len(x)) for x in tokens]
    examples = [examples[index] for index in rng.permutation(len(examples))]
    real, longest = sum(len(x.tokens) for x in examples), max(len(x.tokens) for x in examples)
    for size in (4, 16, 64):
        steps = [examples[start : start + size] for start in range(0, len(examples), size)]
        lengths = [[len(x.tokens) for x in step] for step in steps]
        shape = choose_shape(lengths, longest, size, 1, checkpoint.config.context)
        tight, loose = sum(rows.tokens.size for x in steps for rows in packed(x, shape)), len(steps) * size * longest
        filled = (round(100 * real / slots) for slots in (tight, loose))
        row(size, f"{shape.rows} x {shape.width}", *filled)


def finetuning(options: argparse.Namespace) -> None:
    _packing(options)
    table("frozen model", "held-out loss before", "after", "gain", "peak memory, MB")
    for quant in ([], ["--quant=nf4"]):
        with tempfile.TemporaryDirectory() as scratch:
            (held_out := Path(scratch, "held.txt")).write_text(Path(options.texts[1]).read_text()[:32_000])
            command = [sys.executable, "-m", "samesay", "finetune", options.texts[0], f"{scratch}/out", *quant]
            _, peak, printed = watch([*command, f"--model={options.small}", f"--held-out={held_out}", *_FINETUNING])
        before, after = map(float, re.findall(r"\d+\.\d+", printed))
        row("NF4" if quant else "bfloat16", before, after, f"{before - after:.4f}", round(peak / 1e6))
