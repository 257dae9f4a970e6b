"""Training data: JSON Lines of texts or chats, as tokens, with the ones that count towards the loss marked."""

import datetime
import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from samesay.errors import InputError
from samesay.model import Tokenizer
from samesay.textfiles import read_text

logger = logging.getLogger(__name__)

_FORMS = [{"text"}, {"messages"}, {"prompt", "completion"}]


class Example(NamedTuple):
    tokens: list[int]
    counted: list[bool]  # the first token never is, since nothing predicts it


def read_examples(
    path: str | os.PathLike[str], tokenizer: Tokenizer, most: int, now: datetime.datetime
) -> list[Example]:
    """Each has at `most` this many tokens. One bad row refuses the file: training on the rest would hide it."""
    text, cut = read_text(Path(path)), 0
    examples: list[Example] = []
    if Path(path).suffix.lower() == ".txt":
        rows: Any = [(1, {"text": text})]
    else:
        rows = [
            (number, line.removeprefix("\ufeff")) for number, line in enumerate(text.split("\n"), 1) if line.strip()
        ]
    for number, row in rows:
        try:
            fields = _fields(row)
            if "text" in fields:
                examples += _windows(_ended(tokenizer, fields["text"]), most)
                continue
            for tokens, counted in _answered(fields, tokenizer, now):
                cut += len(tokens) > most
                examples += [Example(tokens[:most], counted[:most])] * any(counted[:most])
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if cut:
        logger.warning("%s: %d examples are over max_length=%d, and lose their ends or are left out", path, cut, most)
    if not examples:
        raise InputError(f"{path} has nothing to train on")
    return examples


def _fields(row: Any) -> dict[str, Any]:
    try:
        value = json.loads(row) if isinstance(row, str) else row
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {getattr(error, 'msg', error)}") from None
    given = {name.strip().lower(): x for name, x in value.items() if x is not None} if isinstance(value, dict) else {}
    if (names := given.keys() & set().union(*_FORMS)) not in _FORMS:
        raise InputError(f'a row has "text", or "messages", or "prompt" and "completion", but this is {row!s:.80}')
    if name := next((name for name in names if not isinstance(given[name], list if name == "messages" else str)), None):
        raise InputError(f"{name} must be {'a list' if name == 'messages' else 'text'}, but is {given[name]!r:.80}")
    return {name: given[name] for name in names}


def _ended(tokenizer: Tokenizer, text: str) -> list[int]:
    tokens, end = tokenizer.encode(text), tokenizer.end_token
    return [*tokens, end] if text and end is not None and tokens[-1:] != [end] else tokens


def _windows(tokens: list[int], most: int) -> Iterator[Example]:
    """They overlap by one, so that every token is predicted once."""
    for start in range(0, len(tokens) - 1, most - 1):
        window = tokens[start : start + most]
        yield Example(window, [index > 0 for index in range(len(window))])


def _answered(fields: dict[str, Any], tokenizer: Tokenizer, now: datetime.datetime) -> list[Example]:
    if "completion" in fields:
        tokens = _ended(tokenizer, fields["prompt"] + fields["completion"])
        return [_marked(tokens, [(_shared(tokenizer.encode(fields["prompt"]), tokens), len(tokens))])]
    messages = fields["messages"]
    tokenizer.encode_chat(messages, reply=False, now=now)  # which checks them
    turns = []
    for index in (index for index, message in enumerate(messages) if index and message["role"] == "assistant"):
        tokens = tokenizer.encode_chat(messages[: index + 1], reply=False, now=now)
        turns.append((tokens, (_shared(tokenizer.encode_chat(messages[:index], now=now), tokens), len(tokens))))
    if not turns:
        raise InputError("the chat has no answer from the assistant to learn from")
    whole = turns[-1][0]
    if all(whole[: len(tokens)] == tokens for tokens, _ in turns):
        return [_marked(whole, [span for _, span in turns])]
    return [_marked(tokens, [span]) for tokens, span in turns]  # the template rewrites earlier turns


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _marked(tokens: list[int], spans: list[tuple[int, int]]) -> Example:
    return Example(tokens, [any(max(start, 1) <= index < end for start, end in spans) for index in range(len(tokens))])
