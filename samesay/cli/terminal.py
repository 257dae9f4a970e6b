"""What commands read and print. Replies go to stdout, and everything else to stderr."""

import contextlib
import dataclasses
import io
import json
import logging
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from samesay import storage, textfiles
from samesay.decode.sampling import Sampling
from samesay.lab.wording import visible
from samesay.serving.outputs.replies import Chunk, Reply

_LOGGER = logging.getLogger("samesay")


def show(text: str, end: str = "\n") -> None:
    """Prints to stdout. Any text that a model or a file had a part in goes through this, `note` or `print_table`."""
    print(_safe(text, sys.stdout), end=end, flush=True)


def note(message: str) -> None:
    """Prints one line to stderr."""
    print(_safe(" ".join(message.splitlines()), sys.stderr), file=sys.stderr, flush=True)


def _safe(text: str, stream: TextIO) -> str:
    """The text, with its control characters spelled out if the stream is a terminal, which would obey them."""
    return visible(text) if stream.isatty() else text


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message, level = record.getMessage(), record.levelname.lower()
        note(f"{message}..." if record.levelno == logging.INFO else f"samesay: {level}: {message}")


def _has_no_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info


@contextlib.contextmanager
def messages() -> Iterator[None]:
    """Shows the library's progress and warnings, a line each."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can say what a terminal's encoding cannot
    # Orbax logs a traceback from each of its threads for an error that it also raises, even after raising it.
    logging.getLogger("absl").addFilter(_has_no_traceback)
    handler, level = _Notes(), _LOGGER.level
    _LOGGER.addHandler(handler)
    # Orbax's first message would give a bare root logger a handler, which would repeat each of samesay's.
    (others := logging.StreamHandler()).addFilter(lambda record: record.name.partition(".")[0] != _LOGGER.name)
    if not logging.root.handlers:
        logging.root.addHandler(others)
    _LOGGER.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _LOGGER.warning("%s", message)
            yield
    finally:
        _LOGGER.removeHandler(handler)
        logging.root.removeHandler(others)
        _LOGGER.setLevel(level)


def stop_progress() -> None:
    """Silences progress messages, for when they would land in the middle of the output."""
    _LOGGER.setLevel(logging.WARNING)


def print_stream(chunks: Iterable[Chunk]) -> Reply:
    """Prints one sample as it comes. Reasoning goes to stderr, and each tool call is a line of JSON."""
    level, unended = _LOGGER.level, False
    try:
        for chunk in chunks:
            stop_progress()
            unended = not chunk.reasoning.endswith("\n") if chunk.reasoning else unended
            ending = "\n" if unended and (chunk.text or chunk.reply) else ""
            unended &= not ending
            if thought := _safe(chunk.reasoning + ending, sys.stderr):
                print(
                    f"\x1b[2m{thought}\x1b[0m" if sys.stderr.isatty() else thought, end="", file=sys.stderr, flush=True
                )
            show(chunk.text, end="")
    finally:
        _LOGGER.setLevel(level)
    assert chunk.reply is not None
    show(answer(chunk.reply).removeprefix(chunk.reply.text))
    return chunk.reply


def answer(reply: Reply) -> str:
    calls = [json.dumps(vars(call), ensure_ascii=False) for call in reply.tool_calls]
    return "\n".join(filter(None, [reply.text, *calls]))


def print_json(reply: Reply, model: str, revision: str | None) -> None:
    """Prints a reply as JSON, with the model's name for `replay`: a record names its model only by content."""
    print(json.dumps({**dataclasses.asdict(reply), "model": model, "revision": revision}), flush=True)


def print_result(result: Any) -> None:
    """Prints one of the lab's results as JSON. JSON has no infinity, so that is the string "Infinity"."""
    fields = json.loads(json.dumps({"version": 1, **dataclasses.asdict(result)}), parse_constant=str)
    print(json.dumps(fields), flush=True)


def print_table(rows: Sequence[Sequence[str]], alignment: str, widths: Sequence[int] | None = None) -> None:
    """Prints rows in columns. `alignment` has a < or a > for each column."""
    rows = [[_safe(cell, sys.stdout) for cell in row] for row in rows]
    widths = widths or [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = (" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (
            cell + gap if side == "<" else gap + cell for cell, gap, side in zip(row, gaps, alignment, strict=True)
        )
        print("  ".join(cells).rstrip(), flush=True)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(x) else 2 if unicodedata.east_asian_width(x) in "WF" else 1 for x in text)


def note_seed(reply: Reply, sampling: Sampling) -> None:
    if sampling.seed is None and sampling.temperature and not sampling.beams:
        note(f"[to get this again: --seed {reply.record['sampling']['seed']}]")


def read_text(path: str) -> str:
    """The text of a file, or of standard input for "-"."""
    return textfiles.read_text(None if path == "-" else storage.local_path(path, "a file to read"))
