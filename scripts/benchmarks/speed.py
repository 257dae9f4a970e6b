"""samesay, llama.cpp and transformers in turn, on the same weights and cores."""

import argparse
import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import peer
from matplotlib.figure import Figure
from processes import busy
from tables import compare, picture, row, spread, table
from work import DECODE, FORMATS, SAMPLING, Work, seconds

import samesay
from samesay.kernels.cpu.library import default_threads
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine

LONG = Work("decode at 4,096", 1, 4096 + 1, 32, reused=True)
WORK = [DECODE, Work("prefill of 512", 1, 512, 0), Work("decode, 32 streams", 32, 1, 12), LONG]
Rate = Callable[[], float]


class Result(NamedTuple):
    work: Work
    form: str
    rates: dict[str, list[float]]  # each rival's, by round

    def ratios(self, rival: str) -> list[float]:
        return [a / b for a, b in zip(self.rates["samesay"], self.rates[rival], strict=True)]


def speed(options: argparse.Namespace) -> None:
    table("work", "formats", "tokens/s", "llama.cpp", "ratio", "transformers", "ratio", "of bandwidth")
    results, bandwidth = [], Bandwidth()
    for name in options.formats:
        theirs, arguments = FORMATS[name]
        pretrained = samesay.model.load(options.model, **arguments)
        weights = sum(leaf.nbytes for leaf in jax.tree.leaves(pretrained.model))
        torch = Transformers(options.model) if name == "bf16" else None
        with (
            Engine(pretrained, EngineConfig()) as engine,
            contextlib.closing(peer.Peer(options.model, theirs)) as rival,
        ):
            for work in WORK:
                with _theirs(work, rival) as llama:
                    rivals = {"samesay": own_rate(work, engine), "llama.cpp": llama, "memory": bandwidth.measure}
                    rivals |= {"transformers": functools.partial(torch.rate, work)} if torch and work != LONG else {}
                    rounds = [dict(in_turn(rivals)) for _ in range(options.rounds)]
                results.append(Result(work, name, {who: [one[who] for one in rounds] for who in rivals}))
                _print(results[-1], weights + work.prompt * pretrained.model.cache_bytes_per_token())
    print(f"\nMemory was read at {spread([x / 1e9 for one in results for x in one.rates['memory']], 1)} GB/s.")
    with picture(options, f"speed-{options.model.rpartition('/')[2]}", 11, 3.2) as figure:
        _draw(figure, results, options.model)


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


class Bandwidth:
    """Bytes a second over 1 GiB: the better of NumPy's maximum, a part to each thread, and a product with a vector."""

    def __init__(self) -> None:
        self._matrix = np.ones((1 << 16, 1 << 12), np.float32)

    def measure(self) -> float:
        parts, times = np.array_split(self._matrix.view(np.int32), default_threads()), []
        with ThreadPoolExecutor(len(parts)) as pool:
            for read in 2 * [lambda: list(pool.map(np.max, parts))] + 3 * [lambda: self._matrix @ self._matrix[0]]:
                start = time.perf_counter()
                read()
                times.append(time.perf_counter() - start)
        return self._matrix.nbytes / min(times)


def in_turn(rivals: dict[Any, Rate]) -> Iterator[tuple[Any, float]]:
    for who, rate in rivals.items():
        time.sleep(0.2)  # until the last one's threads have stopped spinning
        yield who, rate()


def _print(result: Result, step_bytes: int) -> None:
    (work, form, rates), cells = result, []
    for rival in ("llama.cpp", "transformers"):
        cells += (
            [f"{statistics.median(rates[rival]):.1f}", spread(result.ratios(rival), 2)] if rival in rates else ["", ""]
        )
    share = f"{step_bytes * statistics.median(result.ratios('memory')):.0%}" if work.steps and work.streams == 1 else ""
    row(work.label, f"{form} / {FORMATS[form][0]}", f"{statistics.median(rates['samesay']):.1f}", *cells, share)


def _draw(figure: Figure, results: list[Result], model: str) -> None:
    rivals = "samesay", "llama.cpp", "transformers"
    for axes, work in zip(figure.subplots(1, len(WORK)), WORK, strict=True):
        own = [result for result in results if result.work == work]
        for index, who in enumerate(rivals):
            if found := [(at, x.rates[who]) for at, x in enumerate(own) if who in x.rates]:
                places, rates = map(np.array, zip(*found, strict=True))
                middle = np.median(rates, axis=1)
                errors = middle - rates.min(axis=1), rates.max(axis=1) - middle
                axes.bar(places + 0.27 * (index - 1), middle, 0.27, yerr=errors, color=f"C{index}", label=who)
        axes.set_xticks(range(len(own)), [result.form for result in own])
        axes.set_title(work.label)
    figure.suptitle(f"{model}: tokens a second, with the range over the rounds")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
