"""`samesay check --speed`: checks and times this machine's chip, and prints a report."""

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path

from samesay import checks
from samesay.cli import terminal
from samesay.errors import InputError
from samesay.lab.chip import report
from samesay.lab.chip.cases import SHAPES, Result
from samesay.lab.chip.sections import SECTIONS, Supervisor

FLAGS = "shape", "only", "seconds", "out"
_SECONDS, _MOST_SECONDS = 1800, 86400
_VERSION = 2  # of the JSON


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speed, on random weights instead of a model")
    group.add_argument("--speed", action="store_true", help="check and time this chip, and print Markdown tables")
    group.add_argument(
        "--shape", nargs="+", choices=list(SHAPES), help="of the models (default: 1B, and 8B on a chip that has room)"
    )
    group.add_argument("--only", nargs="+", choices=[x.name for x in SECTIONS], help="the sections to run")
    group.add_argument("--seconds", type=float, help=f"the most that all of it may take (default: {_SECONDS})")
    group.add_argument("--out", metavar="FILE", help="also keep every figure here as JSON, as each comes")


def run(options: argparse.Namespace) -> int:
    given = _SECONDS if options.seconds is None else options.seconds
    seconds = checks.real("--seconds", given, f"above 0 and at most {_MOST_SECONDS}", lambda x: 0 < x <= _MOST_SECONDS)
    start = time.monotonic()

    def keep(results: Sequence[Result]) -> None:
        if results:
            terminal.note(report.line(results[-1]))
        if options.out is not None:
            _write(options.out, results, time.monotonic() - start)

    keep([])
    supervisor = Supervisor(options.shape or [], keep)
    try:
        supervisor.run([x for x in SECTIONS if options.only is None or x.name in options.only], seconds)
    finally:  # after Ctrl-C too
        terminal.show(report.markdown(supervisor.results))
    return 1 if any(result.status == "FAILED" for result in supervisor.results) else 0


def _write(out: str, results: Sequence[Result], seconds: float) -> None:
    if "://" in out:
        raise InputError(f"--out must be a local file, but is the URL {out}")
    whole = {"version": _VERSION, "seconds": round(seconds), "ratios": report.ratios(results)}
    try:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        Path(out).write_text(json.dumps(whole | {"cases": list(map(vars, results))}, indent=1))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error
