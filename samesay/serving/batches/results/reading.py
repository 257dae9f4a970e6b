"""Reads a job's lines back from OUT, in any format, one at a time."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from samesay import json_text
from samesay.errors import InputError
from samesay.serving.batches import parquet
from samesay.serving.batches.results import csv_file
from samesay.serving.batches.results.output import TABLES, format_of, journal_of
from samesay.serving.batches.rows import plain_lines
from samesay.serving.batches.source import Shard, Source

_START = b'{"line": '
_AS_JSON = "line", "sample", "tokens", "logprobs", "record"
_READ = "id", "error", *_AS_JSON


def read_lines(path: Path) -> Iterator[dict[str, Any]] | None:
    """The lines of a job, finished or not, with at least what is needed to replay them. None for any other file."""
    if not path.exists() and journal_of(path).is_file():
        path = journal_of(path)
    if not path.is_file():
        return None
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(_START)) == _START:
            return _json_lines(path)
    return _table_lines(path, form) if (form := format_of(path)) in TABLES else None


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, text in enumerate(file, 1):
            try:
                if filled := text.removeprefix("\ufeff").strip():
                    yield from plain_lines(json_text.loads(filled, f"line {number} of {path}"))
            except InputError:
                if text.endswith("\n") or number == 1:  # otherwise its job is writing it, or was killed
                    raise


def _table_lines(path: Path, form: str) -> Iterator[dict[str, Any]]:
    try:
        for number, cells in _parquet_rows(path) if form == "parquet" else _csv_rows(path, form):
            line = {name: value for name in _READ if (value := cells.get(name)) not in (None, "")}
            texts = {name: line[name] for name in _AS_JSON if isinstance(line.get(name), str)}
            parsed = {name: json_text.loads(text, f"the {name} in row {number}") for name, text in texts.items()}
            if isinstance(parsed.get("line"), float) and parsed["line"].is_integer():  # a data frame wrote 2 as 2.0
                parsed["line"] = int(parsed["line"])
            yield {"line": None, "id": None} | line | parsed
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _parquet_rows(path: Path) -> Iterator[tuple[int, Mapping[str, Any]]]:
    if "record" not in (names := parquet.schema_of(path).names):
        raise InputError("it has no column named record, so it is not the output of a job")
    return enumerate(parquet.rows(path, [name for name in _READ if name in names]), 1)


def _csv_rows(path: Path, form: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    for entry in Source(path, form, None, Shard(), columns=("record",), as_data=True).entries():
        if entry.error:
            raise InputError(f"row {entry.line}: {entry.error}")
        yield entry.line, {name.casefold(): csv_file.original(cell) for name, cell in entry.fields.items()}
