"""CSV and TSV files, as spreadsheets save them and people type them. Every value is text."""

import csv
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from samesay.errors import InputError
from samesay.serving.batches.columns import PROMPTS, Entry, meaning, near_miss

Line = tuple[int, str]
_MOST_TITLE_LINES = 30
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # for a table of one column, where a comma can only be part of the prompt
_LARGEST_CELL = 1 << 24  # characters. It is also how far an unclosed quote is followed.


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    titles: int  # lines above it that are not blank


def find_header(lines: Iterable[Line]) -> Header | None:
    """The first line that names a column of prompts. Blank lines do not count towards how far down it may be."""
    filled = ((number, text) for number, text in lines if text.strip(f'{_DELIMITERS} \n"') and text[:4] != "sep=")
    alone = None
    for titles, (number, text) in enumerate(itertools.islice(filled, _MOST_TITLE_LINES)):
        splits = {delimiter: _header_cells(text, delimiter) for delimiter in _DELIMITERS}
        fitting = [x for x, names in splits.items() if any(meaning(name) in PROMPTS for name in names)]
        if fitting:
            delimiter = max(
                fitting, key=lambda x: sum(meaning(name) is not None for name in splits[x]) + len(splits[x]) / 1e4
            )
            header = Header(number, splits[delimiter], delimiter, titles)
            if len(header.names) > 1 and (alone is None or sum(map(bool, map(meaning, header.names))) > 1):
                return header
            alone = alone or header._replace(delimiter=_NO_DELIMITER)  # unless that was a title, as in "Prompt"
    return alone


def no_header(lines: Iterable[Line]) -> str:
    """What to say when there is none."""
    first = [text for _, text in itertools.islice((x for x in lines if x[1].strip()), _MOST_TITLE_LINES)]
    names = (name for text in first for delimiter in _DELIMITERS for name in _header_cells(text, delimiter))
    if close := next((name for name in names if near_miss(name) in PROMPTS), None):
        return f"it has no column named prompt or messages; is {close!r:.40} meant to be {near_miss(close)}?"
    start = f"it starts with {first[0].strip()!r:.80}" if first else "it is empty"
    return f"it has no column named prompt or messages: {start}. For a prompt a line, use --format text"


def entries(lines: Iterable[Line], header: Header) -> Iterator[Entry]:
    csv.field_size_limit(_LARGEST_CELL)
    names = [name or f"column {index}" for index, name in enumerate(header.names, 1)]
    for name, count in Counter(meaning(name) or name for name in names).items():
        if count > 1:
            raise InputError(f"the header on line {header.line} has the column {name!r} {count} times")
    unnamed = {name for name, given in zip(names, header.names, strict=True) if not given}
    for line, cells in _rows(itertools.dropwhile(lambda x: x[0] <= header.line, lines), header.delimiter):
        if cells is None:
            yield Entry(line, {}, "a quoted cell is not closed, or has a quote in it that is not doubled")
        elif any(map(str.strip, cells)) and (len(names) == 1 or [x.strip() for x in cells] != header.names):
            padded = zip(names, itertools.chain(cells, itertools.repeat("")), strict=False)
            fields = {name: cell for name, cell in padded if cell or name not in unnamed}
            yield Entry(line, fields, _excess(cells, header))


def _excess(cells: Sequence[str], header: Header) -> str | None:
    """Text under the empty end of a header has spilled from the cell before."""
    width = max(index for index, name in enumerate(header.names, 1) if name)
    if not any(map(str.strip, cells[width:])):
        return None
    return f"it has more cells than the header's {width}; put quotes around any that holds a {header.delimiter!r}"


def _header_cells(text: str, delimiter: str) -> list[str]:
    try:
        return [name.strip() for name in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _rows(lines: Iterator[Line], delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """None for a row whose quotes are broken. It costs only its first line, and swallows none of those after it."""
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        taken.clear()
        try:
            if (cells := next(csv.reader(feed(), delimiter=delimiter, strict=True), None)) is None:
                return
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            # Many programs write TSV with no quoting at all.
            cells = taken[0][1].removesuffix("\n").split("\t") if delimiter == "\t" else None
        yield taken[0][0], cells
