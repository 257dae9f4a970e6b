"""samesay and its peers in turn, on the same weights and cores."""

import argparse
import contextlib
import dataclasses
import functools
import math
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import peer
from limits import Bandwidth, arithmetic_peak
from matplotlib.figure import Figure
from openvino_peer import OpenVino
from processes import busy
from tables import compare, picture, row, spread, table
from work import DECODE, FORMATS, SAMPLING, Work, seconds

import samesay
from samesay.kernels.cpu.library import default_threads
from samesay.model.parameters import linears
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine

LONG = Work("decode at 4,096", 1, 4096 + 1, 32, reused=True)
WORK = [DECODE, Work("prefill of 512", 1, 512, 0), Work("decode, 32 streams", 32, 1, 12), LONG]
PEERS, _BITS = ("llama.cpp", "OpenVINO", "transformers"), {"bf16": 16, "int8": 8, "int4": 4}
_MOST_TRIES, _FEW_FAULTS = 4, 20
Rate = Callable[[], float]


class Result(NamedTuple):
    work: Work
    form: str
    rates: dict[str, list[float]]  # each rival's, by round

    def ratios(self, rival: str) -> list[float]:
        return [a / b for a, b in zip(self.rates["samesay"], self.rates[rival], strict=True)]


def speed(options: argparse.Namespace) -> None:
    table("work", "formats", "tokens/s", *PEERS, "over the fastest", "of the limit")
    results, bandwidth = [], Bandwidth()
    for name in options.formats:
        results += _format(options, name, bandwidth)
    memory = [x / 1e9 for one in results if one.work.is_bound_by_memory for x in one.rates["limit"]]
    print(f"\nMemory was read at {spread(memory, 1)} GB/s.")
    with picture(options, f"speed-{options.model.rpartition('/')[2]}", 11, 3.2) as figure:
        _draw(figure, results, options.model)


def _format(options: argparse.Namespace, name: str, bandwidth: Bandwidth) -> Iterator[Result]:
    theirs, arguments = FORMATS[name]
    pretrained = samesay.model.load(options.model, **arguments)
    peak = functools.partial(arithmetic_peak, pretrained.model.kernels.isa, _BITS[name])
    others: dict[str, Any] = {"OpenVINO": OpenVino(options.model, theirs)} if "OpenVINO" in options.peers else {}
    others |= (
        {"transformers": Transformers(options.model)} if name == "bf16" and "transformers" in options.peers else {}
    )
    with Engine(pretrained, EngineConfig()) as engine, contextlib.closing(peer.Peer(options.model, theirs)) as rival:
        for work in WORK[: None if options.long else -1]:
            with _theirs(work, rival) as llama:
                rivals = {"samesay": own_rate(work, engine), "llama.cpp": llama}
                for who, other in others.items() if work != LONG else ():
                    other.rate(dataclasses.replace(work, steps=min(work.steps, 2)))  # compiles
                    rivals[who] = functools.partial(other.rate, work)
                rivals["limit"] = bandwidth.measure if work.is_bound_by_memory else peak
                rounds = [dict(in_turn(rivals)) for _ in range(options.rounds)]
            yield (result := Result(work, name, {who: [one[who] for one in rounds] for who in rivals}))
            _print(result, _cost(pretrained.model, work))


def _cost(model: samesay.model.CausalLM, work: Work) -> int:
    """A token's bytes if the work is bound by memory, and otherwise its multiply-adds with weights."""
    if work.is_bound_by_memory:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(model)) + work.prompt * model.cache_bytes_per_token()
    blocks = sum(math.prod(layer.matrix.shape) for layer in linears(model.blocks))
    return blocks + bool(work.steps) * model.config.vocabulary * model.config.hidden


def sharing(options: argparse.Namespace) -> None:
    """Decoding beside programs that keep a core busy each, and the processor time that an idle engine takes."""
    table("int8 / Q8_0, busy neighbours", "tokens/s", "llama.cpp", "ratio")
    work = dataclasses.replace(DECODE, steps=16)
    with (
        samesay.load(options.model, quant="int8") as engine,
        contextlib.closing(peer.Peer(options.model, "Q8_0")) as rival,
        _theirs(work, rival) as llama,
    ):
        for count in sorted({0, 1, default_threads()}):
            with busy(count):
                row(count, *compare(lambda: work.ours(engine), llama, options.rounds))
        time.sleep(1)
        before = time.process_time()
        time.sleep(5)
        print(f"\nAn idle engine took {(time.process_time() - before) / 5:.2%} of a core.")


def own_rate(work: Work, engine: Engine) -> Rate:
    if not work.reused:
        work.ours(engine)  # compiles
        return functools.partial(work.ours, engine)
    seconds(engine, prompts := work.prompts(), 2)
    return lambda: work.rate(seconds(engine, prompts, work.steps + 1) - seconds(engine, prompts, 1))


@contextlib.contextmanager
def _theirs(work: Work, rival: peer.Peer) -> Iterator[Rate]:
    with contextlib.closing(rival.context(work.streams, work.prompt + work.steps)) as context:
        context.run(work.prompts() if work.steps else work.prompts()[:, :16], 0)

        def rate() -> float:
            if not work.steps:
                return work.rate(context.run(work.prompts(), 0))
            return work.rate(sum(context.run(work.prompts()[:, :1], work.prompt + i) for i in range(work.steps)))

        yield rate


class Transformers:
    """Through its `generate`, in float32: few processors give torch a fast bfloat16 product."""

    def __init__(self, model: str) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        torch.set_num_threads(default_threads())
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._tensor = torch.from_numpy
        self._seconds(DECODE, 2)

    def rate(self, work: Work) -> float:
        first = self._seconds(work, 1)
        return work.rate(self._seconds(work, work.steps + 1) - first if work.steps else first)

    def _seconds(self, work: Work, tokens: int) -> float:
        prompts, start = self._tensor(work.prompts()), time.perf_counter()
        settings = {"temperature": SAMPLING.temperature, "top_p": SAMPLING.top_p, "do_sample": True}
        self._model.generate(
            prompts, attention_mask=prompts > 0, min_new_tokens=tokens, max_new_tokens=tokens, **settings
        )
        return time.perf_counter() - start


def in_turn(rivals: dict[Any, Rate]) -> Iterator[tuple[Any, float]]:
    for who, rate in rivals.items():
        time.sleep(0.2)  # until the last one's threads have stopped spinning
        yield who, _from_memory(who, rate)


def _from_memory(who: Any, rate: Rate) -> float:
    """A rate that did not wait on the disk. Linux drops one rival's mapped weights when another needs the memory."""
    for _ in range(_MOST_TRIES):
        before, found = resource.getrusage(resource.RUSAGE_SELF).ru_majflt, rate()
        if resource.getrusage(resource.RUSAGE_SELF).ru_majflt - before <= _FEW_FAULTS:
            return found
    raise SystemExit(f"{who} keeps reading from disk, so the rivals do not fit in memory. Name fewer --peers.")


def _print(result: Result, cost: int) -> None:
    work, form, rates = result
    medians = {who: statistics.median(rates[who]) for who in ("samesay", *PEERS) if who in rates}
    fastest = max(medians.keys() & PEERS, key=medians.__getitem__)
    cells = (f"{medians[who]:.1f}" if who in rates else "" for who in ("samesay", *PEERS))
    share = f"{cost * statistics.median(result.ratios('limit')):.0%}"
    row(work.label, f"{form} / {FORMATS[form][0]}", *cells, spread(result.ratios(fastest), 2), share)


def _draw(figure: Figure, results: list[Result], model: str) -> None:
    rivals, works = ("samesay", *PEERS), dict.fromkeys(result.work for result in results)
    for axes, work in zip(figure.subplots(1, len(works)), works, strict=True):
        own = [result for result in results if result.work == work]
        for index, who in enumerate(rivals):
            if found := [(at, x.rates[who]) for at, x in enumerate(own) if who in x.rates]:
                places, rates = map(np.array, zip(*found, strict=True))
                middle = np.median(rates, axis=1)
                errors = middle - rates.min(axis=1), rates.max(axis=1) - middle
                axes.bar(places + 0.21 * (index - 1.5), middle, 0.21, yerr=errors, color=f"C{index}", label=who)
        axes.set_xticks(range(len(own)), [result.form for result in own])
        axes.set_title(work.label)
    figure.suptitle(f"{model}: tokens a second, with the range over the rounds")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
