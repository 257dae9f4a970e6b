"""Compare configurations: for quality, bytes and speed on a text, or for accuracy on a task."""

import argparse
import dataclasses
from typing import Any

from samesay.cli import flags, tasks, terminal
from samesay.compilation import keep_compilations
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.lab import Evaluation, Variant, evaluate, plot
from samesay.quant.rounding import GROUP_SIZES

_HEADINGS = "configuration", "perplexity", "change", "KL", "top-1", "ECE", "weights MB", "cache MB", "tokens/s"
_OPTIONS = "window", "windows"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("file", nargs="?", help="a text file; - reads standard input")
    subject.add_argument("--task", metavar="FILE", help="JSON Lines, CSV or TSV, with a question and an answer a row")
    parser.add_argument(
        "--config",
        action="append",
        help="one configuration, as in int4 or int4,kv_quant=int8 or model=FOLDER or kv_budget=256 or unquantised; "
        f"may be repeated (default: {', '.join(GROUP_SIZES)}; with --task, unquantised)",
    )
    flags.add_report(parser)
    group = parser.add_argument_group("with a text")
    group.add_argument("--window", type=int, help="tokens of context (default: 512)")
    group.add_argument("--windows", type=int, help="how many, from the start of the text (default: 8)")
    flags.add_model(parser, formats=False)
    tasks.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    is_task = options.task is not None
    for name in _OPTIONS if is_task else (*tasks.OPTIONS, *flags.given(options, Sampling)):
        if getattr(options, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} does nothing {'with' if is_task else 'without'} --task")
    variants = list(map(_variant, options.config or (["unquantised"] if is_task else GROUP_SIZES)))
    flags.check_report(options)
    results = tasks.run(options, variants) if is_task else _on_text(options, [x for x in variants if x != Variant()])
    if options.plot is not None:
        plot(results, options.plot)
    return 0


def _on_text(options: argparse.Namespace, variants: list[Variant]) -> list[Evaluation]:
    text = terminal.read_text(options.file)
    keep_compilations()
    settings = {name: x for name in ("revision", "dtype", *_OPTIONS) if (x := getattr(options, name)) is not None}
    widths = [max(8, len(heading)) for heading in _HEADINGS]
    widths[0] = max([widths[0], *(len(variant.label) for variant in variants)])
    done: list[Evaluation] = []
    for evaluation in evaluate(flags.model_name(options), text, variants, **settings):
        terminal.stop_progress()
        done.append(evaluation)
        if options.json:
            terminal.print_result(evaluation)
        else:
            row = evaluation.variant.label, *_cells(evaluation, done[0])
            terminal.print_table([_HEADINGS, row] if len(done) == 1 else [row], "<>>>>>>>>", widths)
    return done


def _variant(config: str) -> Variant:
    names = [field.name for field in dataclasses.fields(Variant)]
    settings: dict[str, Any] = {}
    for part in [] if config == "unquantised" else config.split(","):
        name, _, value = part.strip().partition("=") if "=" in part else ("quant", "", part.strip())
        name = name.replace("-", "_")
        if name not in names or name in settings:
            raise InputError(f"--config {config}: {name} is unknown or repeated; the names are {', '.join(names)}")
        settings[name] = int(value) if name == "kv_budget" and value.isdecimal() else value
    try:
        return Variant(**settings)
    except InputError as error:
        raise InputError(f"--config {config}: {error}") from None


def _cells(one: Evaluation, exact: Evaluation) -> tuple[str, ...]:
    quality = f"{one.perplexity:.3f}", f"{one.perplexity / exact.perplexity - 1:+.2%}", f"{one.kl:.5f}"
    sizes = f"{one.weight_bytes / 1e6:.1f}", f"{one.cache_bytes / 1e6:.1f}"
    return *quality, f"{one.top1:.1%}", f"{one.ece:.4f}", *sizes, f"{one.tokens_per_second:.1f}"
