"""Makes the tables and plots in docs/performance.md. Rivals take turns, so that a noisy machine slows both."""

import argparse
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from caches import caches
from costs import constraints, costs, eviction
from doors import batch, serving, strain
from fallback import fallback
from harness import harness
from host import host
from hybrid import hybrid
from kit import kit
from latency import latency
from learning import adapters, experts, finetuning, swap
from paging import growth, paging
from speculation import speculation
from speed import PEERS, sharing, speed
from starting import command
from work import FORMATS

import samesay
from samesay.cli.flags import DEFAULT_MODEL
from samesay.kernels.cpu.library import default_threads

PARTS = {
    "speed": speed,
    "sharing": sharing,
    "xla": fallback,
    "costs": costs,
    "constraints": constraints,
    "caches": caches,
    "eviction": eviction,
    "host": host,
    "latency": latency,
    "paging": paging,
    "growth": growth,
    "command": command,
    "speculation": speculation,
    "serving": serving,
    "load": strain,
    "batch": batch,
    "experts": experts,
    "hybrid": hybrid,
    "adapters": adapters,
    "swap": swap,
    "kit": kit,
    "harness": harness,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "finetuning"], default=list(PARTS))
    parser.add_argument("--texts", nargs=2, metavar=("TRAINING", "HELD_OUT"), help="text files, for finetuning")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="the model for speculation")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="and the one that drafts for it")
    parser.add_argument(
        "--small", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the parts with many requests"
    )
    parser.add_argument("--pictures", type=Path, default=Path("build"), help="the folder for plots")
    parser.add_argument("--peers", nargs="*", choices=PEERS[1:], default=PEERS[1:], help="beside llama.cpp")
    parser.add_argument("--long", action=argparse.BooleanOptionalAction, default=True, help="also decode at 4,096")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if ("finetuning" in options.parts) != (options.texts is not None):
        parser.error("--parts finetuning and --texts go together")
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{options.model}; {named[1] if named else platform.machine()}; {default_threads()} of {os.cpu_count()} cores;"
    )
    kernels = samesay.model.load(options.model).model.kernels.name
    packages = "jax", "llama-cpp-python", "openvino-genai", "transformers", "torch"
    print(f"{kernels} kernels;", *(f"{x} {version(x)};" for x in packages))
    for part in options.parts:
        PARTS.get(part, finetuning)(options)


if __name__ == "__main__":
    main()
