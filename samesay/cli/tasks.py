"""`eval --task`: accuracy on questions with known answers."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

from samesay import lab
from samesay.cli import flags, models, strategies, terminal
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.lab.questions import STYLES
from samesay.lab.tasks import examples_of
from samesay.model.files.folder import Files
from samesay.serving.engine import load
from samesay.serving.outputs.choosing import last_match

OPTIONS = "strategy", "style", "shots", "extract", "encoding"
_USUAL = "greedy", "sampled", "beam", "vote"
_HEADINGS = "weights", "style", "strategy", "accuracy", "95% interval", "cut short", "prompt tokens", "reply tokens"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --task")
    group.add_argument(
        "--strategy",
        action="append",
        help=f"{', '.join(_USUAL)}, or settings as in n=9,top_p=0.9; may be repeated (default: those four)",
    )
    group.add_argument("--style", action="append", choices=STYLES, help="of prompt; may be repeated (default: all)")
    group.add_argument("--shots", type=int, help="the first so many questions are few-shot's examples (default: 4)")
    group.add_argument("--extract", metavar="REGEX", help="the answer is its last match in a reply")
    group.add_argument("--encoding", help="of the file, as in cp1252 (default: UTF-8)")
    flags.add_sampling(parser, without=("n", "beams", "top_logprobs", "first_sample"), seed="0")


def run(options: argparse.Namespace, variants: Sequence[lab.Variant]) -> list[lab.Accuracy]:
    questions, styles = lab.read_questions(options.task, encoding=options.encoding), options.style or STYLES
    if options.shots is not None and "few-shot" not in styles:
        raise InputError("--shots does nothing without the style few-shot")
    examples_of(questions, styles, shots := 4 if options.shots is None else options.shots)
    if any(variant.keep or variant.kv_budget for variant in variants):
        raise InputError("with --task, a --config names weights and formats; kv_budget is a flag or part of a strategy")
    chosen = strategies.read(options.strategy or _USUAL, flags.given(options, Sampling))
    extract = None if options.extract is None else last_match(options.extract)
    adapters = models.read_adapters(options)
    for variant in variants:
        if variant.model is not None:
            Files(variant.model, None)  # so that a mistyped name fails before the others have run
    labels = ["unquantised", *(variant.label for variant in variants)], styles, chosen, ["100.0%"], ["100.0% to 100.0%"]
    widths = [
        max(map(len, [heading, *column])) for heading, column in zip(_HEADINGS, [*labels, [], [], []], strict=True)
    ]
    results: list[lab.Accuracy] = []
    for variant in variants:
        model, revision = (variant.model, None) if variant.model else (flags.model_name(options), options.revision)
        formats: dict[str, Any] = {
            "dtype": variant.dtype or options.dtype,
            "quant": variant.quant,
            "kv_quant": variant.kv_quant,
        }
        with load(model, revision=revision, **formats) as engine:
            for name, adapter in adapters.items():
                engine.load_adapter(name, adapter)
            for result in lab.evaluate_task(engine, questions, chosen, styles=styles, shots=shots, extract=extract):
                terminal.stop_progress()
                if variant.model or variant.kv_quant or (variant.dtype and variant.quant):  # more than one format
                    result = dataclasses.replace(result, weights=variant.label)
                results.append(result)
                if options.json:
                    terminal.print_result(result)
                else:
                    terminal.print_table([_HEADINGS] * (len(results) == 1) + [_cells(result)], "<<<>>>>>", widths)
    return results


def _cells(result: lab.Accuracy) -> tuple[str, ...]:
    accuracy = f"{result.accuracy:.1%}", "{:.1%} to {:.1%}".format(*result.interval)
    counts = result.cut_short, result.prompt_tokens, result.reply_tokens
    return result.weights, result.style, result.strategy, *accuracy, *map(str, counts)
