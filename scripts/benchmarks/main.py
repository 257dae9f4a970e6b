"""Prints the tables in docs/performance.md. Rivals take turns, so that a noisy machine slows both."""

import argparse
import dataclasses
import functools
import os
import platform
import re
import sys
import time
from pathlib import Path

import jax
import numpy as np
import peer
from doors import batch, serving, strain
from learning import adapters, experts, finetuning, swap
from processes import watch
from speculation import speculation
from tables import compare, row, spread, summary, table

import samesay
from samesay.cli.flags import DEFAULT_MODEL
from samesay.kernels.cpu.library import default_threads
from samesay.serving.engine import Engine
from samesay.serving.limits import Wishes

SAMPLING = samesay.Sampling(temperature=0.8, top_p=0.95, seed=0, ignore_eos=True)
RNG = np.random.default_rng(0)

# Our name, llama.cpp's name, and the arguments of `load`.
FORMATS = {
    "bf16": ("F16", {"dtype": "bfloat16"}),
    "int8": ("Q8_0", {"quant": "int8"}),
    "int4": ("Q4_0", {"quant": "int4"}),
}


@dataclasses.dataclass(frozen=True)
class Work:
    label: str
    streams: int
    prompt: int
    steps: int  # 0 times the prefill

    def prompts(self) -> np.ndarray:
        return RNG.integers(100, 30_000, (self.streams, self.prompt))  # new each time, so no prefix is reused

    def ours(self, engine: Engine, sampling: samesay.Sampling = SAMPLING) -> float:
        """Tokens a second. Decoding is a whole call less one that stops at the first token."""

        def seconds(tokens: int) -> float:
            prompts, settings = self.prompts(), dataclasses.replace(sampling, max_tokens=tokens)
            start = time.perf_counter()
            replies = engine.generate(prompts, settings)
            elapsed = time.perf_counter() - start
            assert all(len(reply.tokens) == tokens for reply in replies)
            return elapsed

        prefill = seconds(1)
        return self._rate(prefill, seconds(self.steps + 1) - prefill if self.steps else 0)

    def theirs(self, rival: peer.Peer) -> float:
        return self._rate(*rival.seconds(self.prompts(), self.steps))

    def _rate(self, prefill: float, decode: float) -> float:
        return self.streams * (self.steps / decode if self.steps else self.prompt / prefill)


DECODE = Work("decode, one stream", 1, 16, 64)
WORK = [DECODE, Work("prefill of 512", 1, 512, 0), Work("decode, 32 streams", 32, 16, 32)]


def speed(options: argparse.Namespace) -> None:
    table("work", "formats", "samesay, tokens/s", "llama.cpp, tokens/s", "ratio")
    for name in options.formats:
        theirs, arguments = FORMATS[name]
        rival = peer.Peer(options.model, theirs)
        with samesay.load(options.model, **arguments) as engine:
            for work in WORK:
                figures = compare(lambda: work.ours(engine), lambda: work.theirs(rival), options.rounds)  # noqa: B023
                row(work.label, f"{name} / {theirs}", *figures)
        rival.close()


def costs(options: argparse.Namespace) -> None:
    table("decode, one stream", "tokens/s", "plain int8", "ratio")
    pretrained = samesay.model.load(options.model, quant="int8")
    greedy, wishes = dataclasses.replace(SAMPLING, temperature=0), Wishes(num_pages=400)
    changes = {
        "a pool ten times larger": lambda: (Engine(pretrained, Wishes(num_pages=4000)), SAMPLING),
        "greedy": lambda: (Engine(pretrained, wishes), greedy),
        "int8 cache": lambda: (Engine(pretrained, wishes, "int8"), SAMPLING),
        "int4": lambda: (samesay.load(options.model, quant="int4", num_pages=400), SAMPLING),
        "nf4": lambda: (samesay.load(options.model, quant="nf4", num_pages=400), SAMPLING),
    }
    with Engine(pretrained, wishes) as plain:
        for label, change in changes.items():
            changed = functools.partial(DECODE.ours, *change())
            row(label, *compare(changed, lambda: DECODE.ours(plain), options.rounds))


def eviction(options: argparse.Namespace) -> None:
    table("int8, kv_budget=410", "tokens/s", "no budget", "ratio")
    budgeted = dataclasses.replace(SAMPLING, kv_budget=410)
    with samesay.load(options.model, quant="int8") as engine:

        def rates(sampling: samesay.Sampling) -> tuple[float, float]:
            start = time.perf_counter()
            chunks = engine.stream(RNG.integers(100, 30_000, 2048), dataclasses.replace(sampling, max_tokens=205))
            first, *_, last = (time.perf_counter() for _ in chunks)
            return 2048 / (first - start), 204 / (last - first)  # two whole rounds of eviction

        rates(budgeted)
        pairs = [(rates(budgeted), rates(SAMPLING)) for _ in range(options.rounds)]
    for phase, label in enumerate(["prefill of 2,048", "decode after it"]):
        row(label, *summary([(ours[phase], plain[phase]) for ours, plain in pairs]))


def command(options: argparse.Namespace) -> None:
    """The command in a process of its own: time to its first byte of text, and its peak resident memory."""
    table("format", "first token, s", "peak memory, MB", "weights", "pool", "the rest")
    for name in options.formats:
        arguments = FORMATS[name][1]
        flags = [f"--{flag}={value}" for flag, value in {"model": options.model, **arguments}.items()]
        start = [sys.executable, "-m", "samesay", "generate", "--seed=7", "--max-tokens=8", *flags]
        waits = [watch([*start, "Why is the sky blue?"])[0] for _ in range(options.rounds + 1)][1:]
        _, peak, _ = watch([*start, "--n=64", "word " * 1000])  # the largest step there is, and a full batch
        pretrained = samesay.model.load(options.model, **arguments)
        weights = sum(leaf.nbytes for leaf in jax.tree.leaves(pretrained.model))
        with Engine(pretrained, Wishes()) as engine:
            pool = engine.stats().cache_bytes
        row(name, spread(waits, 1), *(round(size / 1e6) for size in (peak, weights, pool, peak - weights - pool)))


PARTS = {"speed": speed, "costs": costs, "eviction": eviction, "command": command, "speculation": speculation}
PARTS |= {"serving": serving, "load": strain, "batch": batch, "experts": experts, "adapters": adapters, "swap": swap}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "finetuning"], default=list(PARTS))
    parser.add_argument("--texts", nargs=2, metavar=("TRAINING", "HELD_OUT"), help="text files, for finetuning")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="the model for speculation")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="and the one that drafts for it")
    parser.add_argument("--small", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for load, batch and finetuning")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if ("finetuning" in options.parts) != (options.texts is not None):
        parser.error("--parts finetuning and --texts go together")
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{options.model}; {named[1] if named else platform.machine()}; {default_threads()} of {os.cpu_count()} cores;"
    )
    kernels = samesay.model.load(options.model).model.kernels.name
    print(f"{kernels} kernels; JAX {jax.__version__}; llama-cpp-python {peer.VERSION}")
    for part in options.parts:
        PARTS.get(part, finetuning)(options)


if __name__ == "__main__":
    main()
