"""Finds the grammar for a request's schemas: each as it is written if llguidance takes that, and otherwise relaxed."""

import functools
import itertools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from samesay.decode.constraints import subschemas
from samesay.errors import InputError
from samesay.serving.structured import grammars
from samesay.serving.structured.matching import Grammar, Grammars, Stuck, Unsupported
from samesay.serving.structured.schemas.relaxing import Level, without_definition

MAX_OPTIONAL = 3000  # properties in a row. The parser's work before a key grows with the square of their number.
_MOST_KEPT, _MOST_EMPTY = 64, 8
_EMPTY_DEFINITION = re.compile(r"Unsatisfiable.*while processing \S*#/\$defs/(\d+)", re.DOTALL)

Write = Callable[[grammars.Prepare], str]


class _Written(NamedTuple):
    text: str
    optional: int  # properties, for which the parser needs room
    schemas: tuple[str, ...]  # as they were given


class SchemaFitter:
    """Compiles the grammars that hold schemas. Only a complaint relaxes one, never a limit that a machine decides."""

    def __init__(self, compiled: Grammars) -> None:
        self._compiled = compiled
        self._relaxed: dict[_Written, _Written] = {}  # by the grammar that was refused
        self._check_schemas = functools.lru_cache(_MOST_KEPT)(compiled.check_schemas)

    def get(self, what: str, write: Write) -> Grammar:
        """Compiles what `write` gives, provided that replies can be checked. `what` names its setting in an error."""
        grammar = self._grammar(what, write, written := _written(write, grammars.prepared))
        self.check(what, written.schemas)
        return grammar

    def check(self, what: str, schemas: tuple[str, ...]) -> None:
        """Refuses schemas that are malformed."""
        try:
            self._check_schemas(schemas)
        except (Stuck, InputError) as error:
            raise InputError(f"the {what} cannot be used: {error}") from None

    def _grammar(self, what: str, write: Write, written: _Written) -> Grammar:
        if (relaxed := self._relaxed.get(written)) is None:
            try:
                return self._compiled.get(what, written.text, written.optional)
            except Unsupported:
                pass
            try:
                relaxed = _written(write, functools.partial(_fitted, self._compiled.asker()))
            except (Stuck, InputError) as error:
                raise InputError(f"the {what} cannot be used: {error}") from None
            self._relaxed = dict([*self._relaxed.items(), (written, relaxed)][-_MOST_KEPT:])
        return self._compiled.get(what, relaxed.text, relaxed.optional)


def _written(write: Write, prepare: grammars.Prepare) -> _Written:
    runs: list[int] = []
    schemas: list[str] = []

    def measured(schema: dict[str, Any], closed: bool) -> dict[str, Any]:
        schemas.append(json.dumps(schema))
        ready = prepare(schema, closed)
        runs.extend(run for node in subschemas(ready) for run in _optional_runs(node))
        return ready

    text = write(measured)
    if (longest := max(runs, default=0)) > MAX_OPTIONAL:
        raise InputError(f"an object has {longest} optional properties in a row, and the limit is {MAX_OPTIONAL}")
    return _Written(text, min(sum(runs), MAX_OPTIONAL), tuple(schemas))


def _optional_runs(node: dict[str, Any]) -> list[int]:
    listed, required = node.get("properties"), node.get("required")
    names = set(map(str, required)) if isinstance(required, list) else set()
    groups = itertools.groupby(listed if isinstance(listed, dict) else (), names.__contains__)
    return [len(list(run)) for is_required, run in groups if not is_required]


def _fitted(ask: Callable[..., Any], schema: dict[str, Any], closed: bool) -> dict[str, Any]:
    text = json.dumps(schema)
    if not ask("complaint", grammars.of_schema(as_written := grammars.prepared(schema, closed))):
        return as_written
    for level in Level:
        relaxed = grammars.prepared(ask("relax", text, level), closed)
        for _ in range(_MOST_EMPTY):
            if not (complaint := ask("complaint", grammars.of_schema(relaxed))):
                return relaxed
            if not (empty := _EMPTY_DEFINITION.match(complaint)):
                break
            relaxed = without_definition(relaxed, empty[1])
        if complaint.startswith("Unsatisfiable"):  # a looser grammar would only write replies that fail
            break
    raise InputError(" ".join(complaint.split())[:400])
