"""Validates JSON against a whole schema. It runs in a worker process, since a schema can make it take any time."""

import itertools
import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

from samesay.errors import InputError
from samesay.serving.structured.schemas import dialects

MAX_VISITS = 1_000_000  # to definitions, which is how a short schema makes work that grows exponentially
_VISIT = "x-visit"


def validator(schema: dict[str, Any], give_up: Callable[[str], object]) -> Callable[[str], str | None]:
    """A function that says why JSON text does not fit. Past the limit it calls `give_up`, which must not return."""
    import jsonschema_rs

    visits, plain = itertools.count(1), dialects.plain(schema)
    plain["$defs"] = {name: {_VISIT: True, "allOf": [part]} for name, part in plain["$defs"].items()}

    class Visit:
        def __init__(self, *_: Any) -> None:
            pass

        def validate(self, _: Any) -> None:
            if next(visits) > MAX_VISITS:
                give_up(f"the limit is {MAX_VISITS} uses of a $ref")

    keywords: dict[str, Any] = {_VISIT: Visit}
    # A match that ran out of backtracking could count as a mismatch, which `not` turns into a pass.
    patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=sys.maxsize, size_limit=128 << 20)
    try:
        compiled = jsonschema_rs.Draft202012Validator(
            plain, validate_formats=True, pattern_options=patterns, keywords=keywords, offline=True
        )
    except jsonschema_rs.ValidationError as error:
        keyword = next((step for step in reversed(error.instance_path) if isinstance(step, str)), "schema")
        raise InputError(f"its {keyword} is not valid: {_short(error.message)}") from None

    def flaw(text: str) -> str | None:
        try:
            compiled.validate(json.loads(text))
        except jsonschema_rs.ValidationError as error:
            return described(error.instance_path, error.message)
        return None

    return flaw


def described(path: Iterable[object], message: str) -> str:
    """One line on a flaw, and where in the JSON it is."""
    place = "".join(f"/{step}" for step in path)
    return f"at {_short(place)}, {_short(message)}" if place else _short(message)


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 240 else f"{line[:100]} ... {line[-135:]}"
