"""Finds the grammar for a request's schemas: each as it is written if llguidance takes that, and otherwise relaxed."""

import functools
import json
from collections.abc import Callable
from typing import Any

from samesay.errors import InputError
from samesay.serving.structured import grammars
from samesay.serving.structured.matching import Grammar, Grammars, Stuck, Unsupported
from samesay.serving.structured.relaxing import Level

_MOST_KEPT = 64


class SchemaFitter:
    """Compiles the grammars that hold schemas. Only a complaint relaxes one, never a limit that a machine decides."""

    def __init__(self, compiled: Grammars) -> None:
        self._compiled = compiled
        self._relaxed: dict[str, str] = {}  # grammars, by the one that was refused

    def get(self, what: str, write: Callable[[grammars.Prepare], str]) -> Grammar:
        """Compiles what `write` gives. `what` names its setting in an InputError."""
        if (text := self._relaxed.get(written := write(grammars.prepared))) is None:
            try:
                return self._compiled.get(what, written)
            except Unsupported:
                pass
            try:
                text = write(functools.partial(_fitted, self._compiled.asker()))
            except (Stuck, InputError) as error:
                raise InputError(f"the {what} cannot be used: {error}") from None
            self._relaxed = dict([*self._relaxed.items(), (written, text)][-_MOST_KEPT:])
        return self._compiled.get(what, text)


def _fitted(ask: Callable[..., Any], schema: dict[str, Any], closed: bool) -> dict[str, Any]:
    text, complaints = json.dumps(schema), []
    if not ask("complaint", grammars.of_schema(as_written := grammars.prepared(schema, closed))):
        return as_written
    for level in Level:
        relaxed = grammars.prepared(ask("relax", text, level), closed)
        if not (complaint := ask("complaint", grammars.of_schema(relaxed))):
            return relaxed
        complaints.append(complaint)
        if complaint.startswith("Unsatisfiable"):  # a looser grammar would only write replies that fail
            break
    raise InputError(" ".join(complaints[-1].split())[:400])
