"""Splits a schema into the kinds of value that it allows, for a notation in which each type is written its own way.

What a merge loses, such as the second of two patterns, is left to the check of the finished call.
"""

import json
from typing import Any

from samesay.errors import InputError
from samesay.serving.structured.schemas import dialects
from samesay.serving.structured.schemas.dialects import DEFINITION, Schema
from samesay.serving.structured.schemas.relaxing import references

Kind = dict[str, Any]  # a schema with one `type`, perhaps an `enum`, and no parts to merge

MAX_WORK = 8 << 20  # characters of schemas, as they are merged and copied
_TYPES: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_TYPES |= {list: "array", dict: "object"}
_SPLIT = "$ref", "allOf", "anyOf", "oneOf", "type", "const", "enum"


def is_of(value: Any, name: str) -> bool:
    own = "integer" if isinstance(value, float) and value.is_integer() else _TYPES[type(value)]
    return name == own or (name, own) == ("number", "integer")


class Parameters:
    """A tool's parameters, in the plain dialect. The schema must be well formed."""

    def __init__(self, schema: dict[str, Any]) -> None:
        top = dialects.plain(schema)
        self._definitions, self._work = top.pop("$defs"), 0
        self._known: dict[str, list[Kind]] = {}
        self.objects = self.kinds(top)

    def kinds(self, node: Schema) -> list[Kind]:
        """The kinds of value that fit a part of the schema. There are none if nothing does."""
        if (text := self.text(node)) not in self._known:
            self._known[text] = []  # for a part that is defined as itself
            self._known[text] = self._split({} if node is True else node) if node is not False else []
        return self._known[text]

    def of_property(self, name: str) -> list[Kind]:
        return self.kinds({"anyOf": [x.get("properties", {}).get(name, unlisted(x)) for x in self.objects]})

    def alone(self, node: Schema) -> dict[str, Any]:
        """A copy of a part as a schema of its own, with the definitions that it needs."""
        needed, pending = {}, references(node)
        while pending:
            if (name := pending.pop()) not in needed:
                needed[name] = self._definitions[name]
                pending += references(needed[name])
        return json.loads(self.text((node if isinstance(node, dict) else {}) | ({"$defs": needed} if needed else {})))

    def text(self, node: Schema) -> str:
        """A part as JSON. All work on a part begins here, and so is counted."""
        self._work += len(text := json.dumps(node)) + 40
        if self._work > MAX_WORK:
            raise InputError(f"a tool is too large once its parts are merged: the limit is {MAX_WORK} characters")
        return text

    def _split(self, node: dict[str, Any]) -> list[Kind]:
        named = node.get("type", [name for name in _TYPES.values() if name != "integer"])
        rest = {keyword: value for keyword, value in node.items() if keyword not in _SPLIT}
        found = [rest | {"type": name} for name in ([named] if isinstance(named, str) else named)]
        if (values := [node["const"]] if "const" in node else node.get("enum")) is not None:
            found = [x | {"enum": own} for x in found if (own := [y for y in values if is_of(y, x["type"])])]
        parts = [[part] for part in node.get("allOf", ())] + [node[x] for x in ("anyOf", "oneOf") if x in node]
        parts += [[self._definitions[node["$ref"].removeprefix(DEFINITION)]]] if "$ref" in node else []
        for options in parts:
            others = [kind for option in options for kind in self.kinds(option)]
            merged = {self.text(both := _both(a, b)): both for a in found for b in others}
            found = [kind for kind in merged.values() if kind]
        return found


def unlisted(kind: Kind) -> Schema:
    """The schema of an object's properties that it does not list."""
    rest = kind.get("additionalProperties", "patternProperties" not in kind)
    return {"anyOf": [rest, *kind["patternProperties"].values()]} if "patternProperties" in kind else rest


def _both(a: Kind, b: Kind) -> Any:
    """The kind of the values that are of both kinds, or False."""
    types = {a["type"], b["type"]}
    if len(types) > 1 and types != {"integer", "number"}:
        return False
    both = a | b | {"type": min(types)}
    for keyword in a.keys() & b.keys():
        first, second = a[keyword], b[keyword]
        if keyword == "properties":
            both[keyword] = first | {x: _all(first[x], y) if x in first else y for x, y in second.items()}
        elif keyword in ("items", "additionalProperties"):
            both[keyword] = _all(first, second)
        elif keyword == "required":
            both[keyword] = list(dict.fromkeys(first + second))
        elif keyword == "enum":
            others = set(map(json.dumps, second))
            both[keyword] = [value for value in first if json.dumps(value) in others]
        elif keyword.startswith(("min", "exclusiveMin")):
            both[keyword] = max(first, second)
        elif keyword.startswith(("max", "exclusiveMax")):
            both[keyword] = min(first, second)
    if "enum" in both:
        both["enum"] = [value for value in both["enum"] if is_of(value, both["type"])]
    return both.get("enum") != [] and both


def _all(first: Schema, second: Schema) -> Schema:
    return first if first == second else {"allOf": [first, second]}
