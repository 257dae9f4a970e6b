"""Say why two replies differ, given their records."""

import argparse
import itertools
import math
import os
from typing import Any

from samesay import lab
from samesay.cli import flags, saved, terminal
from samesay.errors import InputError
from samesay.lab.explaining import Difference, Side
from samesay.lab.wording import percent, quoted, visible
from samesay.model.files.folder import Files
from samesay.serving.outputs.records import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", help="a record, a line from generate --json, or a batch job's OUT")
    parser.add_argument("second", metavar="B", nargs="?", help="another; or leave it out, if A has both")
    parser.add_argument(
        "--model",
        action="append",
        help=f"to run them on; may be repeated (default: those named in the files, or {flags.DEFAULT_MODEL})",
    )
    parser.add_argument("--load-adapter", action="append", metavar="SOURCE", help="one that a record used")
    parser.add_argument("--no-run", action="store_true", help="only compare the records, and load no model")
    saved.add_rows(parser, "Give one for both files, or two: the first for A, and the second for B or else A.")
    flags.add_report(parser)


def run(options: argparse.Namespace) -> int:
    entries = _two(options)
    if options.no_run and (options.model or options.load_adapter):
        raise InputError("--model and --load-adapter do nothing with --no-run")
    flags.check_report(options)
    for model in options.model or ():
        Files(model, None)  # so that a mistyped name is an error
    named = [entry.sources for entry in entries]
    models: list[Any] = options.model or [(str(x.model or flags.DEFAULT_MODEL), x.revision) for x in named]
    adapters = [] if options.no_run else options.load_adapter or _adapters(entries)
    found = lab.explain(entries[0].entry, entries[1].entry, [] if options.no_run else models, adapters=adapters)
    if options.json:
        terminal.print_result(found)
    else:
        _print(found)
    if not options.no_run and any("is not at hand" in note for note in found.notes):
        terminal.note("[say where a model is with --model, and an adapter with --load-adapter]")
    if options.plot is not None:
        lab.plot(found, options.plot)
    return 0


def _two(options: argparse.Namespace) -> list[saved.Saved]:
    paths = [path for path in (options.first, options.second) if path is not None]

    def share(values: list[Any] | None, index: int) -> list[Any] | None:
        return values[index : index + 1] if values and len(values) == len(paths) == 2 else values

    reads = (saved.read(path, share(options.rows, i), share(options.sample, i)) for i, path in enumerate(paths))
    if len(entries := list(itertools.islice(itertools.chain.from_iterable(reads), 3))) != 2:
        count = "is only one" if len(entries) == 1 else "are more"
        cure = "; choose with --id, --line or --sample" if any(x.field("line") for x in entries) else ""
        raise InputError(f"explain compares two records, but there {count} in {' and '.join(paths)}{cure}")
    return entries


def _adapters(entries: list[saved.Saved]) -> list[str]:
    """Where the jobs found the adapters that these records used. For one that is gone, the error names the flag."""
    used = (x.sources.adapters.get(str(Record.from_json(x.record).origin.model.get("adapter"))) for x in entries)
    sources = list(dict.fromkeys(filter(None, used)))
    if gone := next((x for x in sources if os.path.isabs(x) and not os.path.isdir(x)), None):
        raise InputError(f"a record needs the adapter that was at {gone}; say where it is with --load-adapter")
    return sources


def _print(found: lab.Explanation) -> None:
    terminal.show(found.verdict)
    if found.differences:
        print("\nWhat differs:" if found.same else "\nWhat differs, and what each does to the first reply by itself:")
        rows = [[f"  {x.kind}", "" if found.same else _effect(x), x.detail] for x in found.differences]
        terminal.print_table(rows, "<<<")
    if found.position is not None:
        after = f", after {quoted(found.shared[-50:])}" if found.shared else ""
        print(f"\nThey part at token {found.position}{after}.")
        for name, side in zip(("first", "second"), found.sides, strict=True):
            terminal.show(f"  The {name} {_draw(side)}.")
    elif not found.same and found.sides[0].tokens is not None and found.sides[0].tokens == found.sides[1].tokens:
        print("\nThey have the same tokens, and differ only in their logprobs.")
    reasons = [f"The {x.kind} was not tried: {x.untried}." for x in found.differences if x.untried]
    if notes := found.notes + (reasons if found.sides[0].reproduced is not None else []):
        print("", *map(visible, notes), sep="\n")


def _effect(difference: Difference) -> str:
    if difference.effect in (None, "none"):
        return "no effect" if difference.effect else "not tried"
    return f"{difference.effect}" + ("" if difference.position is None else f", from token {difference.position}")


def _draw(side: Side) -> str:
    if side.token is None:
        return "had ended"
    told = f"drew {f'id {side.token}' if side.text is None else quoted(side.text)}"
    if side.probability is not None:
        told += f", to which the model gave {percent(side.probability)}"
    if side.rival_probability is not None:
        told += f" against {percent(side.rival_probability)} for the other"
    if side.margin is None or math.isnan(side.margin):
        return told
    if side.margin == math.inf:
        return f"{told}; its settings ruled that out"
    return f"{told}; it {'won' if side.margin >= 0 else 'loses here'} by {abs(side.margin):.3g} nats"
