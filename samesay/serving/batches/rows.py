"""What a row asks for, and the lines of output that answer it. docs/batch.md describes the format."""

import dataclasses
import datetime
import json
from collections.abc import Mapping
from typing import Any

from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.serving.batches.cells import read_cell
from samesay.serving.batches.columns import PROMPTS, SETTINGS, Entry, meaning
from samesay.serving.outputs.replies import Reply

VERSION = 1
_OF_A_REPLY = (
    *("sample", "text", "reasoning", "reasoning_tokens", "tool_calls"),
    *("tokens", "logprobs", "sampling_logprobs", "top_logprobs", "finish_reason", "error"),
)
_OURS = {"line", "id", "version", "record", *_OF_A_REPLY}


@dataclasses.dataclass(frozen=True)
class Defaults:
    """What the job says of every row."""

    sampling: Mapping[str, Any]
    chat: bool = False
    system: str | None = None
    date: datetime.date | None = None


def read_row(entry: Entry, defaults: Defaults, *, is_table: bool) -> tuple[Any, Sampling]:
    """A row's prompt and its settings."""
    if entry.error:
        raise InputError(entry.error)
    given = _meant(entry.fields, is_table=is_table)
    nested = given.pop("sampling", {})
    if not isinstance(nested, dict) or any(meaning(name) not in SETTINGS for name in nested):
        raise InputError(f'sampling must be an object of settings, as in {{"top_p": 0.9}}, but is {nested!r:.80}')
    settings = {name: value for name, value in given.items() if name in SETTINGS}
    for name, value in _meant(nested, is_table=False).items():
        if settings.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice")
    return _prompt(given, defaults), Sampling(**{**defaults.sampling, **settings})


def reply_line(entry: Entry, reply: Reply) -> dict[str, Any]:
    fields = {name: getattr(reply, name) for name in _OF_A_REPLY}
    fields["tool_calls"] = list(map(vars, reply.tool_calls))
    for name in ("reasoning", "reasoning_tokens", "tool_calls", "error", "top_logprobs"):
        if not fields[name]:
            del fields[name]
    return _line(entry, fields, {"record": reply.record})


def error_line(entry: Entry, error: str) -> dict[str, Any]:
    return _line(entry, {"error": f"line {entry.line}: {error}"}, {})


def as_json(line: Mapping[str, Any]) -> str:
    try:
        return json.dumps(line, allow_nan=False)
    except ValueError:  # JSON has no NaN and no infinity
        return json.dumps(json.loads(json.dumps(line), parse_constant=lambda _: None))


def _meant(fields: Mapping[str, Any], *, is_table: bool) -> dict[str, Any]:
    """The fields that mean something and are set."""
    values = {}
    for written, value in fields.items():
        if (name := meaning(written)) is None:
            continue
        if name in values:
            raise InputError(f"{name} is given twice")
        if is_table:
            value = (value or None) if name in ("id", "prompt") else read_cell(name, value)
        elif name in SETTINGS and isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            value = int(value)  # a data frame with gaps in a column writes 64 as 64.0
        values[name] = value
    return {name: value for name, value in values.items() if value is not None}


def _prompt(given: Mapping[str, Any], defaults: Defaults) -> Any:
    if len(names := [name for name in PROMPTS if name in given]) != 1:
        raise InputError("it has both a prompt and messages" if names else "it has no prompt or messages")
    if (prompt := given[names[0]]) == "":
        raise InputError("the prompt is empty")
    if "messages" in given and not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)):
        raise InputError(f'messages must be a list like [{{"role": "user", "content": "Hi"}}], but is {prompt!r:.80}')
    if defaults.chat and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    is_chat = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
    if defaults.system is None or not is_chat or prompt[0].get("role") == "system":
        return prompt
    return [{"role": "system", "content": defaults.system}, *prompt]


def _line(entry: Entry, answer: Mapping[str, Any], tail: Mapping[str, Any]) -> dict[str, Any]:
    """A line of output. Its `line` comes first, so that `sort` can merge shards."""
    own = {name: value for name, value in entry.fields.items() if meaning(name) is None}
    carried = {_renamed(name, own) if name in _OURS else name: value for name, value in own.items()}
    identifier = next((value for name, value in entry.fields.items() if meaning(name) == "id"), None)
    return {"line": entry.line, "id": identifier, **answer, **carried, **tail, "version": VERSION}


def _renamed(name: str, taken: Mapping[str, Any]) -> str:
    return _renamed(f"input_{name}", taken) if name in taken else name
