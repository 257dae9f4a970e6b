"""Where a request's time goes, from short prompts to long, with and without a prefix to reuse."""

import argparse
import dataclasses
import itertools
import statistics
import time

from speculation import ARTICLE
from tables import picture, row, table
from work import SAMPLING

import samesay
from samesay.serving.config import EngineConfig
from samesay.serving.core import Core

_PHASES = "tokenising", "queue", "prefill", "decode"
_LENGTHS, _REPLY = (64, 256, 1024, 4096), 32


def latency(options: argparse.Namespace) -> None:
    """One request at a time. The second of each pair has the first's text, and another question at its end."""
    table("prompt tokens", "reused", *(f"{phase}, ms" for phase in _PHASES))
    core, numbers = Core(samesay.model.load(options.model, quant="int8"), EngineConfig()), itertools.count()
    core.executor.warm_up().wait()
    words, found = core.inputs.tokenizer.encode(" ".join([ARTICLE] * 50)), {}
    for length in _LENGTHS:
        rounds = []
        for _ in range(options.rounds):
            text = f"{next(numbers)}. {core.inputs.tokenizer.decode(words[: length - 8])}"
            rounds.append([_timed(core, f"{text} {question}") for question in ("Why? Say why.", "When? Say when.")])
        for label, runs in zip(("cold", "reused"), zip(*rounds, strict=True), strict=True):
            tokens, reused, *found[length, label] = map(statistics.median, zip(*runs, strict=True))
            row(round(tokens), round(reused), *(f"{1000 * x:.{1 if x < 0.1 else 0}f}" for x in found[length, label]))
    core.close()
    with picture(options, "latency", 11, 3.4) as figure:
        for axes, label in zip(figure.subplots(1, 2, sharey=True), ("cold", "reused"), strict=True):
            for index, phase in enumerate(_PHASES):
                axes.loglog(_LENGTHS, [1000 * found[x, label][index] for x in _LENGTHS], "o-", label=phase)
            axes.minorticks_off()
            axes.set_xticks(_LENGTHS, map(str, _LENGTHS))
            axes.set(
                title="With nothing cached" if label == "cold" else "With the prefix reused", xlabel="prompt tokens"
            )
            axes.grid(axis="y", alpha=0.3)
        figure.axes[0].set_ylabel(f"ms, for a reply of {_REPLY} tokens")
        figure.axes[0].yaxis.set_major_formatter("{x:g}")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)


def _timed(core: Core, text: str) -> tuple[float, ...]:
    """The prompt's tokens, those reused, and the seconds of each phase."""
    cached, arrived = core.executor.stats().wait().cached_tokens, time.perf_counter()
    request = core.inputs.request(text, dataclasses.replace(SAMPLING, max_tokens=_REPLY))
    checked = time.perf_counter()
    with core.running(call := core.generation([request])):
        call.results[0].replies.wait()
    marks = arrived, checked, call.jobs[0].started, call.jobs[0].answered, time.perf_counter()
    reused = core.executor.stats().wait().cached_tokens - cached
    return len(request.tokens), reused, *(b - a for a, b in itertools.pairwise(marks))
