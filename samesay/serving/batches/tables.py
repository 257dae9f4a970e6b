"""CSV and TSV files, as spreadsheets save them and people type them. Every value is text."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from samesay.errors import InputError
from samesay.serving.batches.columns import (
    LONGEST_LINE,
    PROMPTS,
    SKIPPED,
    TOO_LONG,
    Entry,
    is_named,
    listed,
    meaning,
    near_miss,
)

Line = tuple[int, str]
NAME_THE_COLUMN = "Choose one with --prompt-column, or several with --template"
_MOST_TITLE_LINES = 30
_LONGEST_HEADER = 1 << 20  # characters
_LOOK_AHEAD = 200  # lines, for the end of a broken cell
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud801"  # which decoding never gives: in a table of one column, a comma is part of the prompt


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    titles: int  # lines above it that are not blank
    spaced: bool  # a space follows each delimiter


class Expected(NamedTuple):
    """The names by which a header is known, of which the first holds the prompts."""

    columns: Sequence[str] = ("prompt",)
    as_data: bool = False  # so no other name means anything
    any_one: bool = False  # of the columns may hold the prompts, and none is needed by itself

    @property
    def leading(self) -> Sequence[str]:
        return self.columns if self.any_one else self.columns[:1]

    def holds_prompts(self, name: str) -> bool:
        return any(is_named(name, x) for x in self.leading) or (not self.as_data and meaning(name) in PROMPTS)

    def knows(self, name: str) -> bool:
        return meaning(name) is not None or any(is_named(name, column) for column in self.columns)

    def rank(self, header: Header) -> tuple[int, int, int]:
        return sum(map(self.knows, header.names)), sum(map(bool, header.names)), len(header.names)


class _Row(NamedTuple):
    line: int
    cells: list[str] | None  # None if its quotes are broken
    doubt: str | None = None


def find_header(lines: Iterable[Line], expected: Expected) -> Header | None:
    """The first line that names a column of prompts, unless the next names more: it was then a title like "Prompt"."""
    found, above = None, list[Header]()
    for splits in _first_lines(lines):
        naming = (x for x in splits if any(map(expected.holds_prompts, x.names)))
        best = max((x for x in naming if not _is_data(x, above, expected)), key=expected.rank, default=None)
        if found and (best is None or expected.rank(best)[:2] <= expected.rank(found)[:2]):
            break
        found, above = best, above if best else above + splits
    return found._replace(delimiter=_NO_DELIMITER, spaced=False) if found and len(found.names) == 1 else found


def no_header(lines: Iterable[Line], expected: Expected) -> str:
    """What to say of a table in which `find_header` finds none."""
    splits = [max(line, key=expected.rank) for line in _first_lines(lines)]
    is_plain = expected == Expected()
    lacking = f"it has no column named {'prompt or messages' if is_plain else ' or '.join(expected.leading):.80}"
    if not splits:
        return f"{lacking}: it is empty"
    names = next(filter(_is_all_names, splits), splits[0]).names
    told = f"{lacking}; its columns are {listed(names)}"
    if expected.as_data:
        return told
    unknown = (name for x in splits for name in x.names if not meaning(name))
    if close := next((name for name in unknown if near_miss(name) in PROMPTS), None):
        return f"{told}; is {close!r:.40} meant to be {near_miss(close)}?"
    return f"{told}. {NAME_THE_COLUMN}; for a prompt a line, use --format text" if is_plain else told


def _first_lines(lines: Iterable[Line]) -> Iterator[list[Header]]:
    """Each line that could be the header, split at each delimiter."""
    filled = ((number, text) for number, text in lines if text.strip(f'{_DELIMITERS} \n"') and text[:4] != "sep=")
    for titles, (number, text) in enumerate(itertools.islice(filled, _MOST_TITLE_LINES)):
        yield [
            Header(number, _header_cells(text, x), x, titles, text.count(x) == text.count(f"{x} ")) for x in _DELIMITERS
        ]


def _is_all_names(line: Header) -> bool:
    """Whether a line looks like a header. A title has a phrase, a label with a colon, a number or an empty end."""
    pattern = r"[^\W\d][^:\s]*( [^:\s]+){0,2}" if len(line.names) > 1 else r"\w+"
    filled = line.names[1:] if line.names[:1] == [""] else line.names  # a data frame's index has no name
    return bool(filled) and all(re.fullmatch(pattern, name) for name in filled)


def _is_data(line: Header, above: list[Header], expected: Expected) -> bool:
    """Whether a line that says "prompt" is a row under a header that does not, as `1,prompt` is under `id,text`."""
    alike = (x for x in above if x.delimiter == line.delimiter and len(x.names) >= len(line.names))
    return sum(map(expected.knows, line.names)) < 2 and any(map(_is_all_names, alike))


def entries(lines: Iterable[Line], header: Header, expected: Expected) -> Iterator[Entry]:
    csv.field_size_limit(LONGEST_LINE)
    names = [name or f"column {index}" for index, name in enumerate(header.names, 1)]
    for name, count in Counter(name if expected.as_data else meaning(name) or name for name in names).items():
        if count > 1:
            raise InputError(f"the header on line {header.line} has the column {name!r} {count} times")
    unnamed = {name for name, given in zip(names, header.names, strict=True) if not given}
    rows = _rows(itertools.dropwhile(lambda x: x[0] <= header.line, lines), header)
    first = list(itertools.islice(rows, _MOST_TITLE_LINES))
    # Some programs end every row, but not the header, with a delimiter.
    widths = Counter(len(row.cells) for row in first if row.cells and any(row.cells))
    most = max([len(names), *(width for width, count in widths.most_common(1) if count > 1)])
    for line, cells, doubt in itertools.chain(first, rows):
        if cells is None:
            yield Entry(line, {}, "a quoted cell is not closed, or has a quote in it that is not doubled")
        elif any(SKIPPED in cell for cell in cells):
            yield Entry(line, {}, TOO_LONG)
        elif any(map(str.strip, cells)) and (len(names) == 1 or [x.strip() for x in cells] != header.names):
            padded = zip(names, itertools.chain(cells, itertools.repeat("")), strict=False)
            fields = {name: cell for name, cell in padded if cell or name not in unnamed}
            yield Entry(line, fields, _excess(cells, header, most), doubt)


def _excess(cells: Sequence[str], header: Header, most: int) -> str | None:
    """The error for a row with too many cells. Text under the empty end of a header has spilled from a cell."""
    width = max(index for index, name in enumerate(header.names, 1) if name)
    if len(cells) <= most and not any(map(str.strip, cells[width:])):
        return None
    return f"it has more cells than the header's {width}; put quotes around any that holds a {header.delimiter!r}"


def _header_cells(text: str, delimiter: str) -> list[str]:
    reader = csv.reader([text[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
    try:
        return [name.strip() for name in next(reader, [])]
    except csv.Error:
        return []


def _rows(lines: Iterator[Line], header: Header) -> Iterator[_Row]:
    """The rows under a header. One whose quotes are broken swallows none of those after it."""
    again: deque[Line] = deque()
    taken: list[Line] = []
    delimiter = header.delimiter

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=header.spaced, strict=True), None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            again.extend(itertools.islice(lines, max(0, _LOOK_AHEAD - len(again))))
            number, text = taken[0]
            rest = [again.popleft() for _ in range(_rest_of_cell(text, again, delimiter))]
            # Many programs write TSV with no quoting at all.
            yield _Row(number, text.removesuffix("\n").split("\t") if delimiter == "\t" and not rest else None)
            yield from (_Row(number, None) for number, text in rest if text.strip())
            continue
        if cells is None:
            return
        doubt = None
        if len(taken) > 1 and len(cells) > 1 and all(text.count(delimiter) == len(cells) - 1 for _, text in taken):
            doubt = f"a quoted cell runs on to line {taken[-1][0]}, but each line looks like a row; if it is, quote it"
        yield _Row(taken[0][0], cells, doubt)


def _rest_of_cell(first: str, following: Iterable[Line], delimiter: str) -> int:
    """How many more lines it takes to close a quote that the `first` leaves open. 0 if none seems to."""
    for count, (_, text) in enumerate(itertools.islice(following, _LOOK_AHEAD * (first.count('"') % 2)), 1):
        if text.count('"') % 2:
            opens = text.startswith('"') or f'{delimiter}"' in text
            return count if not opens and text.rpartition('"')[2][:1] in ("", "\n", delimiter) else 0
    return 0
