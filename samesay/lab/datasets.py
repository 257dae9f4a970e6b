"""The rows of a file of training data, read as a batch job's input is, and checked. docs/finetuning.md lists them."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from samesay import checks, json_text
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.model.text.messages import SYSTEM_ROLES, Message, check_messages
from samesay.serving.batches import parquet
from samesay.serving.batches.cells import read_cell
from samesay.serving.batches.columns import Entry, is_named
from samesay.serving.batches.rows import plain_lines
from samesay.serving.batches.source import FORMATS, Shard, Source
from samesay.serving.outputs.records import Record
from samesay.storage import local_path

logger = logging.getLogger(__name__)

DATA_FORMATS = [name for name, suffixes in FORMATS.items() if suffixes]
_TEXTS = "text", "prompt", "completion"
_FORMS = [{"text"}, {"messages"}, {"prompt", "completion"}]
_OF_CHATS = "tools", "tool_format", "template_args", "allow_control_tokens", "thinking_markers"  # as in Sampling
_UNREAD = {  # which other trainers read
    "functions": "name it tools",
    "chat_template_kwargs": "name it template_args",
    "system": "make it the first of the messages",
    "weight": "put it in the assistant's message",
}
_ROLES = {*SYSTEM_ROLES, "user", "assistant", "tool", "function"}
_NAMES = *_TEXTS, "messages", "sampling", "line", "finish_reason", *_OF_CHATS, *_UNREAD


class Text(NamedTuple):
    text: str


class Completion(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[Message]
    learned: frozenset[int]  # the indices of the answers that count towards the loss
    settings: Sampling  # those that serving would render it with


class Drawn(NamedTuple):
    """A reply in a batch job's output."""

    record: Record
    tokens: list[int]
    text: str | None


Row = Text | Completion | Chat | Drawn


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A file of training data. Without a `format`, its name tells it, and a name that tells none means JSON Lines."""

    path: str | os.PathLike[str]
    format: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        local_path(self.path, "the data")
        if self.format not in (None, *DATA_FORMATS):
            raise InputError(f"format must be one of {', '.join(DATA_FORMATS)}, but is {self.format!r:.80}")
        if not isinstance(self.encoding, str | None):
            raise InputError(f"encoding must be a name such as 'cp1252', but is {self.encoding!r:.80}")

    def rows(self) -> Iterator[tuple[int, Row]]:
        """The rows, each with the line where it starts. One bad row refuses the file: going on would hide it."""
        path = local_path(self.path, "the data")
        is_told = any(path.suffix.lower() in suffixes for suffixes in FORMATS.values())
        form, columns = self.format or (None if is_told else "jsonl"), (*_TEXTS, "messages")
        source = Source(path, form, self.encoding, Shard(), columns=columns, as_data=True, any_one=True)
        if source.format == "text":
            yield 1, Text(self._whole_text(source))
            return
        failed, warned = 0, set[str]()
        for entry in source.entries():
            with self.at(entry.line):
                for fields in _parts(entry, source):
                    if fields is None:
                        failed += 1
                    elif _is_drawn(fields):  # its other columns were carried through, and mean nothing
                        yield entry.line, _drawn(fields)
                    else:
                        row = _row(known := _known(fields), source)
                        for doubt in sorted(_doubts(known, row) - warned):
                            logger.warning("%s, line %d: %s", path, entry.line, doubt)
                            warned.add(doubt)
                        yield entry.line, row
        if failed:
            logger.warning("%s: %d of the job's rows failed or have no reply, and are left out", path, failed)

    @contextlib.contextmanager
    def at(self, line: int) -> Iterator[None]:
        """Puts the file and the line in front of an InputError."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}, line {line}: {error}") from None

    def _whole_text(self, source: Source) -> str:
        try:
            text = source.path.read_bytes().decode(source.encoding).replace("\r\n", "\n")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read {self.path}: {error}") from error
        if self.format is None and re.match(r'[\s\[]*\{\s*"', text):  # whatever its names, and even if it is broken
            raise InputError(f"{self.path}: it starts like JSON Lines; say which it is with --format jsonl or text")
        return text


def _parts(entry: Entry, source: Source) -> Iterator[dict[str, Any] | None]:
    """The fields that are set in each of an entry's rows, or None for a row of a batch job's that has no reply.

    An entry is one row, unless it answers one of OpenAI's requests: it then has a row for each sample.
    """
    if entry.error:
        raise InputError(entry.error)
    for line in plain_lines(entry.fields):
        if not isinstance(line, dict):
            raise InputError(f"each of its samples must be an object, but one is {line!r:.80}")
        fields = {name: x for name, x in line.items() if not _is_null(x) and not (source.is_table and x == "")}
        # A job's table has no two columns that differ only in case, but its JSON may carry a user's "Error".
        own = {name.casefold(): x for name, x in fields.items()} if source.is_table else fields
        if _is_drawn(own):
            yield None if "error" in own else own
        else:
            was_refused = {"line", "error", "version"} <= own.keys() and "text" not in own
            yield None if was_refused or line is not entry.fields else fields


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # as a data frame has it


def _is_drawn(fields: Mapping[str, Any]) -> bool:
    return isinstance(record := fields.get("record"), str | dict) and "prompt_tokens" in record


def _known(written: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that mean something, by their usual names."""
    fields: dict[str, Any] = {}
    for key, value in written.items():
        if value is not None and (name := _meaning(key)):
            if name in fields:
                raise InputError(f"{name} is given twice")
            fields[name] = value
    return fields


@functools.lru_cache(1024)
def _meaning(key: str) -> str | None:
    return next((name for name in _NAMES if is_named(key, name)), None)


def _row(fields: dict[str, Any], source: Source) -> Text | Completion | Chat:
    names = fields.keys() & {*_TEXTS, "messages"}
    if {"text", "line", "finish_reason"} <= fields.keys():
        raise InputError('it is a reply from a batch job, but has no field "record", which holds its prompt')
    if names not in _FORMS:
        has = f"this has {' and '.join(sorted(names))}" if names else "this has none of them"
        raise InputError(f'a row has "text", or "messages", or "prompt" and "completion", but {has}')
    if "messages" in names:
        return _chat(fields, source)
    if name := next((name for name in sorted(names) if not isinstance(fields[name], str)), None):
        raise InputError(f"{name} must be text, but is {fields[name]!r:.80}")
    if fields.get("text") == "":
        raise InputError("the text is empty")
    if fields.get("template_args"):
        raise InputError('template_args is for a chat, but the row has no "messages"')
    return Text(fields["text"]) if "text" in names else Completion(fields["prompt"], fields["completion"])


def _doubts(fields: Mapping[str, Any], row: Row) -> set[str]:
    """Warnings about what has no effect in a row, although its author probably thinks that it has."""
    cures = _UNREAD if isinstance(row, Chat) else dict.fromkeys(("tools", *_UNREAD), 'it needs a row with "messages"')
    unread = {f"{name} is not read; {x}" for name, x in cures.items() if fields.get(name) not in (None, "", [], {})}
    roles = {message["role"] for message in row.messages} - _ROLES if isinstance(row, Chat) else set()
    return unread | {f"the role {role!r:.40} is not the assistant's, so it is not trained on" for role in roles}


def _chat(fields: dict[str, Any], source: Source) -> Chat:
    def value(name: str) -> Any:
        if isinstance(given := fields.get(name), str):
            return read_cell(name, given)
        return parquet.without_nulls(given) if source.format == "parquet" else given

    settings = {name: x for name in _OF_CHATS if (x := value(name)) is not None}
    if isinstance(nested := value("sampling"), dict):
        for name, x in _known(nested).items():
            if name in _OF_CHATS and settings.setdefault(name, x) != x:
                raise InputError(f"{name} is given twice")
    if not isinstance(listed := value("messages"), list):
        raise InputError(f"messages must be a list, but is {listed!r:.80}")
    messages = check_messages(listed)
    learned = frozenset(index for index, message in enumerate(messages) if _take_weight(message, index) and index)
    if not learned:
        raise InputError("the chat has no answer from the assistant to learn from")
    return Chat(list(messages), learned, Sampling(**settings))


def _take_weight(message: dict[str, Any], index: int) -> bool:
    """Whether a message counts towards the loss. Its weight is removed, so that no template sees it."""
    is_answer = message["role"] == "assistant"
    weights = [message.pop(key) for key in list(message) if _meaning(key) == "weight"]
    if len(weights) > 1:
        raise InputError(f"the weight of message {index} is given twice")
    if weights and weights[0] not in (0, 1):
        raise InputError(f"the weight of message {index} must be 0 or 1, but is {weights[0]!r:.80}")
    if weights == [1] and not is_answer:
        raise InputError(f"message {index} has a weight of 1, but only the assistant's messages can be trained on")
    return is_answer and weights != [0]


def _drawn(fields: Mapping[str, Any]) -> Drawn:
    record, tokens = Record.from_json(fields["record"]), fields.get("tokens")
    if not isinstance(tokens := json_text.loads(tokens, "tokens") if isinstance(tokens, str) else tokens, list):
        raise InputError(f"a batch job's reply needs its tokens, as a list of ids, but they are {tokens!r:.80}")
    for token in (*record.request.tokens, *tokens):
        checks.integer("a token id", token, 0)
    return Drawn(record, tokens, None if "text" not in fields else str(fields["text"]))
