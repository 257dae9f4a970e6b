"""Says what a schema rules out, in keywords that a grammar can enforce."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from samesay.serving.structured.schemas import patterns
from samesay.serving.structured.schemas.dialects import Schema

_TYPES = "null", "boolean", "number", "string", "array", "object"
_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITES |= {opposite: bound for bound, opposite in _OPPOSITES.items()}
_COUNTED = {"Length": "string", "Items": "array"}
_MOST_DEPTH, _MOST_CHARACTERS = 6, 400


def all_of(parts: list[Schema]) -> Schema:
    kept = [part for part in parts if part not in (True, {})]
    return False not in kept and (kept[0] if len(kept) == 1 else not kept or {"allOf": kept})


def any_of(parts: list[Schema]) -> Schema:
    kept = [part for part in parts if part is not False]
    return True in kept or {} in kept or (kept[0] if len(kept) == 1 else bool(kept) and {"anyOf": kept})


class Negator:
    """Gives a schema that every value fits which a given one rules out. Others may fit it too; at worst it is True."""

    def __init__(self, target: Callable[[str], Schema], relax: Callable[[Schema], Schema]) -> None:
        self._target, self._relax = target, relax

    def __call__(self, node: Schema, depth: int = 0) -> Schema:
        if isinstance(node, bool):
            return not node
        if depth > _MOST_DEPTH:
            return True
        ways: list[Schema] = []
        for keyword, value in node.items():
            for way in self._breaches(keyword, value, depth + 1):
                if way is True:
                    return True
                ways.append(way)
        return any_of(ways)

    def _breaches(self, keyword: str, value: Any, depth: int) -> Iterator[Schema]:
        """The ways in which a value can break one keyword."""
        if keyword == "type":
            kinds = [value] if isinstance(value, str) else value
            others = [kind for kind in _TYPES if kind not in kinds]
            yield bool(others) and {"type": others}
        elif keyword in ("const", "enum"):
            yield _other_than([value] if keyword == "const" else value)
        elif keyword == "required":
            yield from ({"type": "object", "properties": {name: False}} for name in value)
        elif keyword == "properties":
            for name, part in value.items():
                if (broken := self(part, depth)) is not False:
                    yield {"type": "object", "properties": {name: broken}, "required": [name]}
        elif keyword in _OPPOSITES:
            yield {"type": "number", _OPPOSITES[keyword]: value}
        elif (what := keyword[3:]) in _COUNTED and keyword[:3] == "min":
            yield value > 0 and {"type": _COUNTED[what], f"max{what}": value - 1}
        elif what in _COUNTED:
            yield {"type": _COUNTED[what], f"min{what}": value + 1}
        elif keyword == "$ref":
            yield self(self._target(value), depth)
        elif keyword == "allOf":
            yield from (self(part, depth) for part in value)
        elif keyword == "anyOf":
            yield all_of([self(part, depth) for part in value])
        elif keyword == "not":
            yield self._relax(value)
        elif keyword != "discriminator":
            yield True


def _other_than(values: list[Any]) -> Schema:
    if len(json.dumps(values)) > _MOST_CHARACTERS:
        return True
    words, numbers = [x for x in values if isinstance(x, str)], sorted({x for x in values if type(x) in (int, float)})
    ways: list[Schema] = [{"const": x} for x in (None, False, True) if not any(x is value for value in values)]
    ways += [
        {"type": ["array", "object"]},
        {"type": "string"} | ({"pattern": patterns.none_of(words)} if words else {}),
    ]
    for low, high in zip([None, *numbers], [*numbers, None], strict=True):
        bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        ways.append({"type": "number"} | {keyword: x for keyword, x in bounds.items() if x is not None})
    return any_of(ways)
