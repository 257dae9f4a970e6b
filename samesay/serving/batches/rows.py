"""What a row asks for, and the lines of output that answer it. docs/batch.md describes the format."""

import dataclasses
import datetime
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.model.text.messages import SYSTEM_ROLES
from samesay.serving.batches.cells import read_cell
from samesay.serving.batches.columns import PROMPTS, SETTINGS, Entry, meaning
from samesay.serving.batches.template import Template
from samesay.serving.outputs.replies import Reply

VERSION = 1
OF_A_REPLY = (
    *("sample", "text", "reasoning", "reasoning_tokens", "tool_calls"),
    *("tokens", "logprobs", "sampling_logprobs", "top_logprobs", "finish_reason", "error"),
)
OURS = {"line", "id", "version", "record", *OF_A_REPLY}


@dataclasses.dataclass(frozen=True)
class Defaults:
    """What the job says of every row."""

    sampling: Mapping[str, Any]
    chat: bool = False
    system: str | None = None
    date: datetime.date | None = None
    template: Template | None = None  # with one, columns are data, never settings


class Carried(NamedTuple):
    """What a row's lines of output take from the input."""

    line: int
    id: Any
    columns: dict[str, Any]

    @classmethod
    def of(cls, entry: Entry, defaults: Defaults) -> "Carried":
        names = carried_names(entry.fields, as_data=defaults.template is not None)
        columns = {name: entry.fields[written] for name, written in names.items()}
        return cls(entry.line, columns.pop("id", None), columns)


def carried_names(names: Collection[str], *, as_data: bool) -> dict[str, str]:
    """The input's columns that are carried through, its id among them, by the names that they have in the output."""
    ids = sorted((name for name in names if meaning(name) == "id"), key=lambda name: name != "id")[:1]
    own = dict.fromkeys(name for name in names if name not in ids and (as_data or meaning(name) is None))
    return dict(zip(["id"], ids, strict=False)) | {_renamed(x, own) if x in OURS else x: x for x in own}


def read_row(entry: Entry, defaults: Defaults, *, is_table: bool) -> tuple[Any, Sampling]:
    """A row's prompt and its settings."""
    if entry.error:
        raise InputError(entry.error)
    if template := defaults.template:
        prompt = template.fill(entry.fields)
        if is_table and not template.texts and meaning(template.columns[0]) == "messages":
            return _prompt({"messages": read_cell("messages", prompt)}, defaults), Sampling(**defaults.sampling)
        return _prompt({"prompt": prompt}, defaults), Sampling(**defaults.sampling)
    given = _meant(entry.fields, is_table=is_table)
    nested = given.pop("sampling", {})
    if not isinstance(nested, dict) or any(meaning(name) not in SETTINGS for name in nested):
        raise InputError(f'sampling must be an object of settings, as in {{"top_p": 0.9}}, but is {nested!r:.80}')
    settings = {name: value for name, value in given.items() if name in SETTINGS}
    for name, value in _meant(nested, is_table=False).items():
        if settings.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice")
    return _prompt(given, defaults), Sampling(**{**defaults.sampling, **settings})


def reply_line(row: Carried, reply: Reply) -> dict[str, Any]:
    fields = {name: getattr(reply, name) for name in OF_A_REPLY}
    fields["tool_calls"] = list(map(vars, reply.tool_calls))
    for name in ("reasoning", "reasoning_tokens", "tool_calls", "error", "top_logprobs"):
        if not fields[name]:
            del fields[name]
    return _line(row, fields, {"record": reply.record})


def error_line(row: Carried, error: str) -> dict[str, Any]:
    return _line(row, {"error": f"line {row.line}: {error}"}, {})


def plain_lines(line: Any) -> list[Any]:
    """A line for each sample, given one in OpenAI's form. Any other is left as it is."""
    if not isinstance(line, dict) or list(line)[:3] != ["line", "id", "custom_id"]:
        return [line]
    if not isinstance(samples := line.get("samples"), list) or not isinstance(line.get("error"), dict | None):
        raise InputError(f"the row of line {line['line']!r:.40} is damaged: it needs its samples and its error")
    error = {"error": line["error"].get("message")} if line.get("error") else {}
    is_told = any(isinstance(sample, dict) and "error" in sample for sample in samples)
    own = {"line": line["line"], "id": line["custom_id"], **error}
    return samples + [own] * (not samples or (bool(error) and not is_told))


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
    if defaults.system is None or not is_chat or str(prompt[0].get("role")).strip().lower() in SYSTEM_ROLES:
        return prompt
    return [{"role": "system", "content": defaults.system}, *prompt]


def _line(row: Carried, answer: Mapping[str, Any], tail: Mapping[str, Any]) -> dict[str, Any]:
    """A line of output. Its `line` comes first, so that `sort` can merge shards."""
    return {"line": row.line, "id": row.id, **answer, **row.columns, **tail, "version": VERSION}


def _renamed(name: str, taken: Mapping[str, Any]) -> str:
    return _renamed(f"input_{name}", taken) if name in taken else name
