"""A batch job's input file. It is read once to check and count it, and again as the job goes."""

import codecs
import dataclasses
import hashlib
import io
import itertools
import json
import logging
import os
import re
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from samesay import json_text
from samesay.errors import InputError
from samesay.serving.batches import parquet, tables
from samesay.serving.batches.columns import (
    LONGEST_LINE,
    PROMPTS,
    SETTINGS,
    SKIPPED,
    TOO_LONG,
    Entry,
    find_column,
    listed,
    meaning,
    near_miss,
)
from samesay.textfiles import marked_encoding

logger = logging.getLogger(__name__)

FORMATS = {
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "text": (".txt",),
    "parquet": (".parquet", ".pq", ".parq"),
    "openai": (),
}
_SETTING_NAMES = {"sampling", *SETTINGS}
_UNDECODED = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of a bad byte
MOST_COLUMNS = 4096  # that are looked at


@dataclasses.dataclass(frozen=True)
class Shard:
    """One of `count` shares of a job, which has every `count`th row from `index` on."""

    index: int = 0
    count: int = 1


class Source:
    """A checked input file. A fault of the whole file raises InputError, and a fault of one row is in its `Entry`.

    A table's header is known by `columns`, of which the first holds the prompts. With `as_data` the file must have them
    all, and no column is a setting. With `any_one` too, one of them makes a header, and the caller checks each row.

    Attributes:
        names: Its columns, in the order that they first appear, up to one more than `MOST_COLUMNS`.
        settings: Those of them that set something in some row.
    """

    def __init__(
        self,
        path: Path,
        form: str | None,
        encoding: str | None,
        shard: Shard,
        *,
        columns: Sequence[str] = ("prompt",),
        as_data: bool = False,
        any_one: bool = False,
    ) -> None:
        self.path, self.shard, self._expected = path, shard, tables.Expected(tuple(columns), as_data, any_one)
        self.names: dict[str, None] = {}
        self.settings: dict[str, None] = {}
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError("it must be a regular file, since a job reads it more than once")
            self.format = form or _format_of(path)
            self._stamp = self._current_stamp()
            self.digest, self.encoding = self._read_bytes(encoding)
            has_header = self.is_table or self.format == "text"
            self._header = tables.find_header(self._lines(), self._expected) if has_header else None
            if self.format == "jsonl" and form is None and self._expected == tables.Expected() and self._is_openai():
                self.format = "openai"
            if self.format != "parquet":
                self._check_format(chosen=form is not None)
            self.rows = self._survey()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    @property
    def is_table(self) -> bool:
        return self.format in ("csv", "tsv")

    @property
    def _is_json(self) -> bool:
        return self.format in ("jsonl", "openai")

    @property
    def delimiter(self) -> str | None:
        return self._header.delimiter if self.is_table and self._header else None

    def entries(self) -> Iterator[Entry]:
        """The rows of this shard."""
        try:
            for index, entry in enumerate(self._all_entries()):
                if index % self.shard.count == self.shard.index:
                    self.check_unchanged()
                    yield entry
            self.check_unchanged()
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from error

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise InputError(f"{self.path} was changed while the job was running")

    def _current_stamp(self) -> tuple[int, int]:
        return (status := os.stat(self.path)).st_size, status.st_mtime_ns

    def _read_bytes(self, encoding: str | None) -> tuple[str, str]:
        with self.path.open("rb") as file:
            start = file.read(4096)
            digest = hashlib.file_digest(file, lambda: xxhash.xxh3_128(start))
        if self.format == "parquet":
            if encoding is not None:
                raise InputError("--encoding does nothing for Parquet, whose text is always UTF-8")
            if start.lstrip().startswith(b"{"):
                raise InputError("it is JSON, not Parquet; for JSON Lines, use --format jsonl")
            return f"xxh3:{digest.hexdigest()}", "utf-8"
        if start.startswith(parquet.MAGIC + b"\x15"):  # which opens a page's header
            raise InputError("it is Parquet, in spite of its name; use --format parquet")
        try:
            marked, given = marked_encoding(start), encoding and codecs.lookup(encoding).name
            "".encode(given or "utf-8")  # some codecs are not for text
        except LookupError:
            raise InputError(f"there is no text encoding named {encoding!r}") from None
        if marked and given and not given.startswith(marked.removesuffix("-sig")):
            raise InputError(f"its byte-order mark says that it is {marked}, not {encoding}")
        if not (marked or given) and start.count(0) > len(start) / 10:
            raise InputError("it is not UTF-8 text. If it is UTF-16 with no byte-order mark, use --encoding utf-16-le")
        return f"xxh3:{digest.hexdigest()}", marked or given or "utf-8"

    def _lines(self) -> Iterator[tables.Line]:
        """The numbered lines. A bad byte spoils one row of JSON Lines, which is always Unicode, or any other file."""
        number = 0
        try:
            with io.TextIOWrapper(self.path.open("rb"), self.encoding, "surrogateescape") as file:
                for number, text in enumerate(_short_lines(file), 1):
                    if not self._is_json and _UNDECODED.search(text):
                        raise InputError(
                            f"line {number} is not valid {self.encoding}; save the file as UTF-8, or name its "
                            "encoding, as in --encoding cp1252"
                        )
                    if text != "\x1a":  # which ends some files from Windows
                        yield number, text.removeprefix("\ufeff")  # files that were joined have one each
        except UnicodeError as error:
            raise InputError(f"it is not valid {self.encoding} after line {number}: {error}") from error

    def _is_openai(self) -> bool:
        """Whether the first row that can be read is a request, as in OpenAI's batch files."""
        names = next((x.fields for x in itertools.islice(self._all_entries(), 100) if x.fields), {})
        return {"custom_id", "body"} <= names.keys() and not any(meaning(name) in PROMPTS for name in names)

    def _check_format(self, *, chosen: bool) -> None:
        first = next((text.strip() for _, text in self._lines() if text.strip()), "")
        if self.is_table and self._header is None:
            raise InputError(tables.no_header(self._lines(), self._expected))
        if self.is_table and self._header and self._header.titles:
            logger.warning(
                "%s: the header is on line %d, so what is above it is left out", self.path, self._header.line
            )
        if self.format == "jsonl" and not chosen and re.match(r"[\[{]$|\[\s*\{\s*(?!\s*\"(role|content)\")", first):
            raise InputError("it is one JSON document, not an object on each line; jq -c '.[]' converts a list")
        if self.format == "text" and not chosen:
            if self._header and not self._header.titles:
                raise InputError("it starts like a table with a header; say which it is with --format tsv, csv or text")
            if any(meaning(name) in PROMPTS for name in _json_entry(1, first).fields):
                raise InputError("it starts like JSON Lines; say which it is with --format jsonl or text")

    def _all_entries(self) -> Iterator[Entry]:
        if self.is_table and self._header:
            return tables.entries(self._lines(), self._header, self._expected)
        if self.format == "parquet":
            names, (columns, as_data, any_one) = parquet.schema_of(self.path).names, self._expected
            needed = () if any_one else columns
            return parquet.entries(self.path, [find_column(x, names) for x in needed] if as_data else None)
        filled = ((number, text.removesuffix("\n")) for number, text in self._lines() if text.strip())
        read = _json_entry if self._is_json else lambda line, text: Entry(line, {"prompt": text})
        return (Entry(line, {}, TOO_LONG) if SKIPPED in text else read(line, text) for line, text in filled)

    def _survey(self) -> int:
        """Points out what is probably a mistake, before any time has gone on it. Returns the shard's rows."""
        rows, before, repeated, doubted = 0, None, False, False
        for entry in self._all_entries():
            rows += 1
            if self.format != "openai":
                self._note_columns(entry)
            if entry.doubt and not doubted:
                logger.warning("%s, line %d: %s", self.path, entry.line, entry.doubt)
                doubted = True
            asked = {name: value for name, value in entry.fields.items() if meaning(name) not in (None, "id")}
            if asked and asked == before and not repeated and not self._expected.as_data:
                message = "%s, line %d asks for the same as the row before, so it gets the same reply; n gives others"
                logger.warning(message, self.path, entry.line)
                repeated = True
            before = asked
        if not rows:
            raise InputError("it has no rows")
        self._check_columns()
        return len(range(self.shard.index, rows, self.shard.count))

    def _note_columns(self, entry: Entry) -> None:
        as_data = self._expected.as_data
        for name, value in entry.fields.items():
            if name not in self.names and len(self.names) <= MOST_COLUMNS:
                self.names[name] = None
                if not as_data and not meaning(name) and (meant := near_miss(name)):
                    message = "%s, line %d: %r means nothing here, and is only carried through; did you mean %s?"
                    logger.warning(message, self.path, entry.line, name, meant)
            if not as_data and name in self.names and meaning(name) in _SETTING_NAMES and value not in (None, ""):
                self.settings[name] = None

    def _check_columns(self) -> None:
        """Refuses a file in which no row could have a prompt."""
        if not self.names or len(self.names) > MOST_COLUMNS or self._expected.any_one:
            return
        if self._expected.as_data:
            for column in self._expected.columns:
                find_column(column, self.names)
        elif self._expected == tables.Expected() and not any(map(self._expected.holds_prompts, self.names)):
            lacking = f"it has no column named prompt or messages; its columns are {listed(self.names)}"
            raise InputError(f"{lacking}. {tables.NAME_THE_COLUMN}")


def _format_of(path: Path) -> str:
    for name, suffixes in FORMATS.items():
        if path.suffix.lower() in suffixes:
            return name
    raise InputError(f"its name does not tell its format; use --format with one of {', '.join(FORMATS)}")


def _short_lines(file: io.TextIOWrapper) -> Iterator[str]:
    """The file's lines, with `SKIPPED` for one that is too long to hold. It keeps a quote that it leaves open."""
    while text := file.readline(LONGEST_LINE + 1):
        if len(text) > LONGEST_LINE and not text.endswith("\n"):
            quotes = text.count('"')
            while not text.endswith("\n") and (text := file.readline(LONGEST_LINE)):
                quotes += text.count('"')
            text = '"' * (quotes % 2) + SKIPPED + "\n"
        yield text


def _json_entry(line: int, text: str) -> Entry:
    if _UNDECODED.search(text):
        return Entry(line, {}, "it is not valid UTF-8")
    try:
        value = json_text.loads(text, "it", json.JSONDecoder(object_pairs_hook=_object))
    except InputError as error:
        return Entry(line, {}, str(error))
    if not isinstance(value, dict):
        return Entry(line, {}, f'a row is an object like {{"prompt": "Hi"}}, but this is {text.strip():.80}')
    return Entry(line, value)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r:.80} is there twice")
    return fields
