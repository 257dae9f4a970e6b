"""Compare configurations: for quality, bytes and speed on a text, for recall of planted facts, or on a task."""

import argparse
import dataclasses
from typing import Any

from samesay.cli import flags, tasks, terminal
from samesay.compilation import keep_compilations
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.lab import Evaluation, Recall, Variant, evaluate, evaluate_recall, plot
from samesay.quant.rounding import GROUP_SIZES

_HEADINGS = "configuration", "perplexity", "change", "KL", "top-1", "ECE", "weights MB", "cache MB", "tokens/s"
_RECALL_HEADINGS = "configuration", "recalled", "logprob", "cache MB", "recalled in each tenth, from the start"
_SMALLER_CACHES = "kv_quant=int8", "kv_quant=int4", "kv_quant=int3"
_OPTIONS = "window", "windows"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("file", nargs="?", help="a text file; - reads standard input")
    subject.add_argument("--task", metavar="FILE", help="JSON Lines, CSV or TSV, with a question and an answer a row")
    parser.add_argument(
        "--config",
        action="append",
        help="one configuration, as in int4 or int4,kv_quant=int8 or model=FOLDER or kv_budget=256 or unquantised; "
        f"may be repeated (default: {', '.join(GROUP_SIZES)}; with --recall, each kv_quant; with --task, unquantised)",
    )
    flags.add_report(parser)
    group = parser.add_argument_group("with a text")
    group.add_argument(
        "--recall", action="store_true", default=None, help="plant facts at each depth of the text, and ask for them"
    )
    group.add_argument("--window", type=int, help="tokens of context (default: 512; with --recall, 2048)")
    group.add_argument(
        "--windows", type=int, help="how many, from the start of the text (default: 8; with --recall, 5)"
    )
    flags.add_model(parser, formats=False)
    tasks.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    is_task = options.task is not None
    for name in ("recall", *_OPTIONS) if is_task else (*tasks.OPTIONS, *flags.given(options, Sampling)):
        if getattr(options, name) is not None:
            raise InputError(f"{flags.flag_of(name)} does nothing {'with' if is_task else 'without'} --task")
    usual = ["unquantised"] if is_task else _SMALLER_CACHES if options.recall else GROUP_SIZES
    variants = list(map(_variant, options.config or usual))
    flags.check_report(options)
    results = tasks.run(options, variants) if is_task else _on_text(options, [x for x in variants if x != Variant()])
    if options.plot is not None:
        plot(results, options.plot)
    return 0


def _on_text(options: argparse.Namespace, variants: list[Variant]) -> list[Any]:
    text = terminal.read_text(options.file)
    keep_compilations()
    settings = {name: x for name in ("revision", "dtype", *_OPTIONS) if (x := getattr(options, name)) is not None}
    measure: Any = evaluate_recall if options.recall else evaluate
    headings, sides = (_RECALL_HEADINGS, "<>>><") if options.recall else (_HEADINGS, "<>>>>>>>>")
    widths = [max(8, len(heading)) for heading in headings]
    widths[0] = max([widths[0], *(len(variant.label) for variant in variants)])
    done: list[Any] = []
    for evaluation in measure(flags.model_name(options), text, variants, **settings):
        terminal.stop_progress()
        done.append(evaluation)
        if options.json:
            terminal.print_result(evaluation)
        else:
            row = (
                evaluation.variant.label,
                *(_recall_cells(evaluation) if options.recall else _cells(evaluation, done[0])),
            )
            terminal.print_table([headings, row] if len(done) == 1 else [row], sides, widths)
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


def _recall_cells(one: Recall) -> tuple[str, ...]:
    by_depth = " ".join(f"{share:4.0%}" for share in one.by_depth)
    return f"{one.recalled:.1%}", f"{one.logprob:.3f}", f"{one.cache_bytes / 1e6:.1f}", by_depth


def _cells(one: Evaluation, exact: Evaluation) -> tuple[str, ...]:
    quality = f"{one.perplexity:.3f}", f"{one.perplexity / exact.perplexity - 1:+.2%}", f"{one.kl:.5f}"
    sizes = f"{one.weight_bytes / 1e6:.1f}", f"{one.cache_bytes / 1e6:.1f}"
    return *quality, f"{one.top1:.1%}", f"{one.ece:.4f}", *sizes, f"{one.tokens_per_second:.1f}"
