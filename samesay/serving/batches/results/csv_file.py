"""A job's lines as CSV or TSV, in which no cell is a formula."""

import csv
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from samesay.serving.batches.results.layout import Layout, as_text

DELIMITERS = {"csv": ",", "tsv": "\t"}
# Text that already has apostrophes before such a start gets another, so that taking one off always undoes it.
_FORMULA = re.compile("'*(?:[\t\r\n]|[\\s\0\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20])")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE][-+]?\d+)?", re.ASCII)


def write(path: Path, lines: Iterable[Mapping[str, Any]], layout: Layout, delimiter: str) -> None:
    columns = layout.columns
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # without the mark, Excel takes it for cp1252
        # All text is quoted, for spreadsheets that also split cells at semicolons or spaces.
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(cells[name]) for name in columns] for cells in map(layout.cells, lines))


def original(cell: str) -> str:
    """The text that a cell was written for."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _cell(value: Any) -> Any:
    if value is None or type(value) is int:
        return value
    if type(value) is float:
        return value if value - value == 0 else _cell(as_text(value))  # -inf would be a formula
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
