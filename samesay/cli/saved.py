"""Files of records, as `generate --json` and `batch` write them."""

from collections.abc import Iterator
from typing import Any

from samesay import json_text
from samesay.cli import terminal
from samesay.errors import InputError


def read_entries(path: str) -> list[Any]:
    """The entries in a file. Each is a record, or a reply that has one."""
    if not (entries := [entry for entry in _entries(terminal.read_text(path)) if not _is_bad_row(entry)]):
        raise InputError(f"there is no record in {path}")
    return entries


def model_named(entry: Any) -> dict[str, Any]:
    """The model and revision that an entry names. A batch job's "model" would be a column of the user's."""
    named = entry if isinstance(entry, dict) and "record" in entry and "line" not in entry else {}
    return {"model": named.get("model"), "revision": named.get("revision")}


def _is_bad_row(entry: Any) -> bool:
    """Whether an entry is a batch job's error line, for a row that never ran."""
    return isinstance(entry, dict) and {"line", "error"} <= entry.keys() and "record" not in entry


def _entries(text: str) -> Iterator[Any]:
    """JSON values one after another, on one line each or not, or in a list."""
    at = 0
    while at < len(text):
        if text[at].isspace():
            at += 1
            continue
        value, at = json_text.raw_decode(text, at, "a record")
        yield from value if isinstance(value, list) else [value]
