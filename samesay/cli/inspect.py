"""Show a reply by probability, with its alternatives, and what each setting did to one token."""

import argparse
import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Iterator

from samesay import checks, lab
from samesay.cli import flags, models, prompts, saved, terminal
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.lab import pictures
from samesay.lab.wording import BANDS, band, percent, quoted, visible
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from samesay.serving.inputs.prompts import Prompt
from samesay.serving.outputs.records import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompts.add_arguments(parser)
    parser.add_argument("--position", type=int, default=0, help="of the reply's token to take apart (default: 0)")
    parser.add_argument(
        "--top", type=int, default=8, help="how many alternatives; the first table shows up to 4 (default: 8)"
    )
    parser.add_argument("--lens", action="store_true", help="show what each layer would have said at that position")
    parser.add_argument("--html", metavar="FILE", help="save a page, on which each token shows its alternatives")
    saved.add_rows(
        parser, "With one, the prompt is the name of OUT. The row gives the model and all settings but the flags."
    )
    flags.add_adapters(parser)
    flags.add_report(parser)
    flags.add_model(parser)
    flags.add_draft(parser)
    flags.add_sampling(parser, without=("n", "top_logprobs"))
    flags.add_limits(parser)


def run(options: argparse.Namespace) -> int:
    config = EngineConfig(**flags.given(options, EngineConfig))
    position = checks.integer("--position", options.position, 0)
    flags.check_report(options)
    if options.html is not None:
        pictures.check_path(options.html, pictures.HTML)
    with (_of_row if options.rows or options.sample else _of_prompt)(options, config) as (engine, prompt, sampling):
        found = lab.inspect(engine, prompt, sampling, position=position, top=options.top, lens=options.lens)
    if options.json:
        terminal.print_result(found)
    else:
        _print(found)
        terminal.note_seed(found.reply, sampling)
    for path in filter(None, (options.plot, options.html)):
        lab.plot(found, path)
    return 0


@contextlib.contextmanager
def _of_prompt(options: argparse.Namespace, config: EngineConfig) -> Iterator[tuple[Engine, Prompt, Sampling]]:
    sampling, prompt = Sampling(**flags.given(options, Sampling)), prompts.read(options)
    with models.load_engine(options, config) as engine:
        yield engine, prompt, sampling


@contextlib.contextmanager
def _of_row(options: argparse.Namespace, config: EngineConfig) -> Iterator[tuple[Engine, Prompt, Sampling]]:
    """A row's engine and request. The row is replayed first, so that what is taken apart is known to be its reply."""
    if options.raw or options.messages or options.tokens or options.system is not None:
        raise InputError("--raw, --messages, --tokens and --system do nothing for a row, whose prompt is in its record")
    row, *others = saved.read(options.prompt, options.rows, options.sample)
    if others:
        found = ", ".join(f"line {x.field('line')} sample {x.field('sample')}" for x in (row, *others)[:4])
        raise InputError(
            f"inspect takes one reply, but there are {len(others) + 1}; choose by --line and --sample: {found}"
        )
    request = Record.from_json(row.record).request
    sampling = dataclasses.replace(request.sampling, **flags.given(options, Sampling))
    with saved.engine_for(row, options, config) as engine:
        adapter = saved.prepare(engine, row, options)
        engine.replay(row.record)
        yield engine, request.tokens, dataclasses.replace(sampling, adapter=sampling.adapter or adapter)


def _print(found: lab.Inspection) -> None:
    reply, texts = found.reply, {token: quoted(text, 24) for token, text in found.texts.items()}
    bands = [band(math.exp(logprob)) for logprob in reply.logprobs]
    print("".join(map(_coloured, map(visible, found.pieces), bands)), end="\n\n")
    if _has_colour():
        print(*(_coloured(f" {name} ", index) for index, (_, name, _) in enumerate(BANDS)), end="\n\n")
    rows = [["", "token", "chance", "alternatives"]]
    for at, (token, top) in enumerate(zip(reply.tokens, reply.top_logprobs, strict=True)):
        others = [f"{texts[other]} {percent(math.exp(logprob))}" for other, logprob in top.items() if other != token]
        rows.append([str(at), texts[token], percent(math.exp(reply.logprobs[at])), "  ".join(others[:4])])
    terminal.print_table(rows, "><><")

    print(f"\nToken {found.position}, after each setting:")
    rows = [["", *(stage.name for stage in found.stages), ""]]
    for index, token in enumerate(found.candidates):
        mark = "drawn" if token == reply.tokens[found.position] else ""
        rows.append([texts[token], *(percent(stage.probabilities[index]) for stage in found.stages), mark])
    rows.append(["tokens kept", *(str(stage.kept) for stage in found.stages), ""])
    rows.append(["entropy, nats", *(f"{stage.entropy:.2f}" for stage in found.stages), ""])
    terminal.print_table(rows, "<" + ">" * len(found.stages) + "<")
    if found.lens:
        print(f"\nToken {found.position}, through the logit lens:")
        rows = [["blocks", "chance", "rank", "likeliest"]]
        for layer in found.lens:
            best = "  ".join(f"{texts[token]} {percent(chance)}" for token, chance in list(layer.top.items())[:4])
            rows.append([str(layer.blocks), percent(layer.probability), str(layer.rank), best])
        terminal.print_table(rows, ">>><")


def _has_colour() -> bool:
    return not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))


def _coloured(text: str, index: int) -> str:
    if not _has_colour():
        return text
    red, green, blue = (round(5 * (x / 255) ** 2) for x in BANDS[index][2])  # the nearest of the 256 that all have
    return "\n".join(f"\x1b[38;5;16;48;5;{16 + 36 * red + 6 * green + blue}m{x}\x1b[0m" for x in text.split("\n"))
