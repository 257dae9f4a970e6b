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
from typing import Any

from samesay import storage, textfiles
from samesay.decode.sampling import Sampling
from samesay.serving.outputs.replies import Chunk, Reply

_LOGGER = logging.getLogger("samesay")


def note(message: str) -> None:
    print(" ".join(message.splitlines()), file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message, level = record.getMessage(), record.levelname.lower()
        note(f"{message}..." if record.levelno == logging.INFO else f"samesay: {level}: {message}")


@contextlib.contextmanager
def messages() -> Iterator[None]:
    """Shows the library's progress and warnings, a line each."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can say what a terminal's encoding cannot
    handler, level = _Notes(), _LOGGER.level
    _LOGGER.addHandler(handler)
    _LOGGER.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _LOGGER.warning("%s", message)
            yield
    finally:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(level)


def stop_progress() -> None:
    """For when progress messages would land in the middle of the output."""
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
            if thought := chunk.reasoning + ending:
                print(
                    f"\x1b[2m{thought}\x1b[0m" if sys.stderr.isatty() else thought, end="", file=sys.stderr, flush=True
                )
            print(chunk.text, end="", flush=True)
    finally:
        _LOGGER.setLevel(level)
    assert chunk.reply is not None
    print(answer(chunk.reply).removeprefix(chunk.reply.text), flush=True)
    return chunk.reply


def answer(reply: Reply) -> str:
    calls = [json.dumps(vars(call), ensure_ascii=False) for call in reply.tool_calls]
    return "\n".join(filter(None, [reply.text, *calls]))


def print_json(reply: Reply, model: str, revision: str | None) -> None:
    """A record names its model by content. The name beside it tells `replay` where to look."""
    print(json.dumps({**dataclasses.asdict(reply), "model": model, "revision": revision}), flush=True)


def print_result(result: Any) -> None:
    """One of the lab's. JSON has no infinity, so that is the string "Infinity"."""
    fields = json.loads(json.dumps({"version": 1, **dataclasses.asdict(result)}), parse_constant=str)
    print(json.dumps(fields), flush=True)


def print_table(rows: Sequence[Sequence[str]], alignment: str, widths: Sequence[int] | None = None) -> None:
    """`alignment` has a < or a > for each column."""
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
    """A file, or standard input for "-"."""
    return textfiles.read_text(None if path == "-" else storage.local_path(path, "a file to read"))
