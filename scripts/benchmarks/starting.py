"""The command in a process of its own: time to its first byte of text, and its peak resident memory."""

import argparse
import sys
import tempfile

import jax
from processes import watch
from tables import row, spread, table
from work import FORMATS

import samesay
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine


def command(options: argparse.Namespace) -> None:
    table("format", "first token, s", "with nothing compiled", "peak memory, MB", "weights", "pool", "the rest")
    for name in options.formats:
        _measure(name, {"model": options.model, **FORMATS[name][1]}, options.rounds)
    if "int4" in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            samesay.model.save(samesay.model.load(options.model, quant="int4"), saved := f"{folder}/int4")
            _measure("int4, saved", {"model": saved}, options.rounds)


def _measure(name: str, arguments: dict[str, str], rounds: int) -> None:
    flags = [f"--{flag}={value}" for flag, value in arguments.items()]
    start = [sys.executable, "-m", "samesay", "generate", "--seed=7", "--max-tokens=8", *flags]
    with tempfile.TemporaryDirectory() as cache:
        cold, *waits = (watch([*start, "Why is the sky blue?"], SAMESAY_CACHE=cache)[0] for _ in range(rounds + 1))
        # The largest step there is, and a full batch.
        _, peak, _ = watch([*start, "--n=64", "word " * 1000], SAMESAY_CACHE=cache)
    pretrained = samesay.model.load(**arguments)
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(pretrained.model))
    with Engine(pretrained, EngineConfig()) as engine:
        pool = engine.stats().cache_bytes
    sizes = (round(size / 1e6) for size in (peak, weights, pool, peak - weights - pool))
    row(name, spread(waits, 1), f"{cold:.1f}", *sizes)
