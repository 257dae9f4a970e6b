"""A job's lines as a table: which columns it has, what each holds, and each line's cells."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from samesay.serving.batches.results.summary import answer_fields
from samesay.serving.batches.rows import OF_A_REPLY, OURS

_EXACT = 2**53
_SAMPLES = {"boolean": False, "integer": 0, "number": 0.0, "string": "", "object": {}, "array": []}


class Kind:
    """What a column has held, from which a type follows that holds all of it exactly."""

    def __init__(self) -> None:
        self._types: set[type] = set()
        self._least = self._most = 0
        self.items: Kind | None = None  # of its lists

    def add(self, value: Any) -> None:
        if value is not None:
            self._types.add(type(value))
        if type(value) is int:
            self._least, self._most = min(self._least, value), max(self._most, value)
        elif isinstance(value, list):
            self.items = self.items or Kind()
            for item in value:
                self.items.add(item)

    @property
    def name(self) -> str:
        """Arrow's name for the type; or "list"; or "json", for values that have to be written as text."""
        if self._types <= {str} or self._types == {bool}:
            return "bool" if bool in self._types else "string"
        if self._types == {int} and self._least >= -(2**63) and self._most < 2**63:
            return "int64"
        if self._types == {int} and self._least >= 0 and self._most < 2**64:
            return "uint64"
        if self._types <= {int, float} and max(-self._least, self._most) <= _EXACT:
            return "float64"
        return "list" if self._types == {list} and self.items and self.items.name not in ("list", "json") else "json"


@dataclasses.dataclass(frozen=True)
class Layout:
    """A table's columns, beside those that every table has."""

    answers: dict[str, str]  # the names of the schema's fields, by column
    carried: dict[str, str]  # the names that the input's columns have in the lines, by column
    kinds: dict[str, Kind]  # of those, and of the id

    @classmethod
    def of(cls, lines: Iterable[Mapping[str, Any]], schema: str | None) -> "Layout":
        """Reads through a job's lines. `schema` is the job's own."""
        fields, others, identifier = _declared(json.loads(schema or "{}")), dict[str, Kind](), Kind()
        for line in lines:
            identifier.add(line["id"])
            for name, value in answer_fields(line).items() if fields else ():
                if name in fields:
                    fields[name].add(value)
            for name in line:
                if name not in OURS:
                    others.setdefault(name, Kind()).add(line[name])
        taken = set(OURS)
        answers, carried = _named(fields, "answer_", taken), _named(others, "input_", taken)
        kinds = {column: fields[x] for column, x in answers.items()} | {x: others[y] for x, y in carried.items()}
        return cls(answers, carried, {"id": identifier, **kinds})

    @property
    def columns(self) -> list[str]:
        sample, text, *others = OF_A_REPLY
        return ["line", "id", sample, text, *self.answers, *others, *self.carried, "record", "version"]

    def cells(self, line: Mapping[str, Any]) -> dict[str, Any]:
        """A line's values, by column. Those that it lacks are None."""
        answer = answer_fields(line) if self.answers else {}
        cells = {name: line.get(name) for name in OURS} | {x: line.get(name) for x, name in self.carried.items()}
        return cells | {column: answer.get(name) for column, name in self.answers.items()}


def as_text(value: Any) -> str:
    """Text as it is, and any other value as JSON. Half a surrogate pair, which UTF-8 cannot hold, is spelled out."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _named(names: Iterable[str], prefix: str, taken: set[str]) -> dict[str, str]:
    """Names by their columns, which differ by more than case, since SQL and spreadsheets take no notice of it."""
    columns = {}
    for name in names:
        column = as_text(name)
        while column.casefold() in taken:
            column = prefix + column
        taken.add(column.casefold())
        columns[column] = name
    return columns


def _declared(schema: Any) -> dict[str, Kind]:
    """The fields of the object that a schema describes. Each has its declared type even if no answer has the field."""
    fields: dict[str, Kind] = {}
    for part in _alternatives(schema, schema):
        for name, field in part["properties"].items() if isinstance(part.get("properties"), dict) else ():
            kind = fields.setdefault(name, Kind())
            for alternative in _alternatives(field, schema):
                for sample in _samples(alternative):
                    kind.add(sample)
                for items in _alternatives(alternative.get("items"), schema):
                    kind.add(_samples(items))
    return fields


def _samples(schema: Mapping[str, Any]) -> list[Any]:
    """A value of each type that a schema names."""
    if isinstance(listed := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return listed
    named = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    return [sample for name, sample in _SAMPLES.items() if name in named]


def _alternatives(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """A schema, and those that it refers to or combines."""
    pending, seen = [schema], set()
    while pending:
        if not isinstance(node := pending.pop(), dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        for name in ("oneOf", "anyOf", "allOf"):
            pending += reversed(node[name]) if isinstance(node.get(name), list) else ()
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            target = root
            for step in reference.split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            pending.append(target)
