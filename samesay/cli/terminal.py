"""What commands read and print. Replies go to stdout, and everything else to stderr."""

import contextlib
import dataclasses
import io
import json
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from samesay import textfiles
from samesay.serving.replies import Chunk, Reply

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
    """Prints one sample as it comes."""
    level = _LOGGER.level
    try:
        for chunk in chunks:
            stop_progress()
            print(chunk.text, end="", flush=True)
    finally:
        _LOGGER.setLevel(level)
    print(flush=True)
    assert chunk.reply is not None
    return chunk.reply


def print_json(reply: Reply, model: str, revision: str | None) -> None:
    """A record names its model by content. The name beside it tells `replay` where to look."""
    print(json.dumps({**dataclasses.asdict(reply), "model": model, "revision": revision}), flush=True)


def read_text(path: str) -> str:
    """A file, or standard input for "-"."""
    return textfiles.read_text(None if path == "-" else Path(path))
