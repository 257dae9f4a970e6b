"""Run one prompt over many seeds and strategies, and show how much the replies vary."""

import argparse
import itertools
import math
import statistics

from samesay import lab
from samesay.cli import flags, models, prompts, strategies, terminal
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.lab.pictures.decoding import histograms
from samesay.lab.wording import quoted
from samesay.serving.config import EngineConfig

_USUAL = "greedy", "beam", "sampled", "top_k=40", "top_p=0.9", "min_p=0.1", "typical_p=0.9", "mirostat_tau=3"
_NEUTRAL = {"seed", "max_tokens", "min_tokens", "truncate", "adapter"}
_BARS = "·▁▂▃▄▅▆▇█"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompts.add_arguments(parser)
    parser.add_argument("--seeds", type=int, default=16, help="how many, from --seed or 0 (default: 16)")
    parser.add_argument(
        "--strategy",
        action="append",
        help="greedy, sampled, beam, or settings as in top_k=40,temperature=0.8; may be repeated "
        "(default: eight usual ones, unless other flags say how to draw)",
    )
    parser.add_argument(
        "--sweep", action="append", metavar="NAME=VALUES", help="as in temperature=0.5,1,1.5; several are crossed"
    )
    flags.add_report(parser)
    flags.add_model(parser)
    flags.add_draft(parser)
    flags.add_sampling(parser, without=("n", "top_logprobs"), seed="0")
    flags.add_limits(parser)


def run(options: argparse.Namespace) -> int:
    common, config = flags.given(options, Sampling), EngineConfig(**flags.given(options, EngineConfig))
    axes = [*filter(None, [options.strategy]), *map(_swept, options.sweep or ())]
    names = list(map(",".join, itertools.product(*axes))) if axes else _USUAL if common.keys() <= _NEUTRAL else None
    chosen = strategies.read(names, common) if names else {"as given": Sampling(**common)}
    prompt = prompts.read(options)
    flags.check_report(options)
    with models.load_engine(options, config) as engine:
        probes = list(lab.probe(engine, prompt, chosen, seeds=options.seeds))
    if options.json:
        for probe in probes:
            terminal.print_result(probe)
    else:
        _print(probes)
    if options.plot is not None:
        lab.plot(probes, options.plot)
    return 0


def _swept(text: str) -> list[str]:
    name, equals, values = text.partition("=")
    if not equals:
        raise InputError(f"--sweep needs a setting and its values, as in temperature=0.5,1, but is {text!r}")
    return [f"{name}={value.strip()}" for value in values.split(",")]


def _print(probes: list[lab.Probe]) -> None:
    edges, counts = histograms(probes, 16)
    lengths = f"1 to {math.floor(edges[-1])} tokens"
    rows = [["strategy", "distinct", "agreement", "repetition", "entropy", "logprob", "median length", lengths]]
    for probe, own in zip(probes, counts, strict=True):
        median = statistics.median(len(reply.tokens) for reply in probe.replies)
        figures = f"{probe.agreement:.0%}", f"{probe.repetition:.1%}", f"{probe.entropy:.2f}", f"{probe.logprob:.2f}"
        bars = "".join(_BARS[math.ceil((len(_BARS) - 1) * count / max(1, own.max()))] for count in own)
        rows.append([probe.strategy, f"{probe.distinct} of {len(probe.replies)}", *figures, f"{median:g}", bars])
    terminal.print_table(rows, "<>>>>>><")
    print("\nThe most common reply:")
    commonest = [(probe.strategy, *next(iter(probe.counts.items()))) for probe in probes]
    terminal.print_table([[name, f"{count}x", quoted(text, 80)] for name, text, count in commonest], "<><")
