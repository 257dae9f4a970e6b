"""Rewrites a JSON Schema of any draft in one plain dialect of 2020-12, for both the grammar and the check.

Only keywords that decide validity are left, with `discriminator`. Every reference is to an entry of the top `$defs`,
so nothing that reads the result has anything to fetch.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urljoin

from samesay.errors import InputError
from samesay.serving.structured.schemas.patterns import respelled

Schema = dict[str, Any] | bool
DEFINITION = "#/$defs/"

_HOLD_ONE = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_HOLD_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
_HOLD_LIST = {"prefixItems", "allOf", "anyOf", "oneOf"}
_HOLD_NAMED = {"properties", "patternProperties", "dependentSchemas"}
_PLAIN = {"type", "const", "enum", "required", "dependentRequired", "uniqueItems", "pattern", "format", "multipleOf"}
_PLAIN |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "$ref", "discriminator"}
_PLAIN |= {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_KEPT = _HOLD_ONE | _HOLD_LIST | _HOLD_NAMED | _PLAIN
_REFERENCES = "$ref", "$dynamicRef", "$recursiveRef"
# The first draft to have a keyword. `const` counts in all of them, since the grammar enforces it in all.
_SINCE = dict.fromkeys(("contains", "propertyNames"), 6) | dict.fromkeys(("if", "then", "else"), 7)
_SINCE |= dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains"), 2019)
_SINCE |= {"unevaluatedItems": 2019, "unevaluatedProperties": 2019, "prefixItems": 2020}
_LATEST = 2020
_KINDS: dict[type, str] = {list: "a list", dict: "an object", str: "a string"}


def mapped(node: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy of a schema in the plain dialect, with each schema directly inside it changed."""

    def within(keyword: str, value: Any) -> Any:
        if keyword in _HOLD_LIST:
            return list(map(change, _typed(keyword, value, list)))
        if keyword in _HOLD_NAMED:
            return {name: change(part) for name, part in _typed(keyword, value, dict).items()}
        return change(value) if keyword in _HOLD_ONE else value

    return {keyword: within(keyword, value) for keyword, value in node.items()}


def plain(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema in the plain dialect. Raises InputError if it is malformed, or refers to what it does not hold."""
    return _Document(schema).rewritten()


class _Document:
    def __init__(self, root: dict[str, Any]) -> None:
        named = re.search(r"json-schema\.org/draft[-/](\d+)", str(root.get("$schema")))
        self._root, self._draft = root, int(named[1]) if named else _LATEST
        self._bases: dict[int, str] = {}  # the URI against which each node's references are read, by its id()
        self._named: dict[str, Any] = {}
        self._dynamic: list[Any] = []
        self._targets: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._index(root, "file:///", is_schema=True)

    def rewritten(self) -> dict[str, Any]:
        top: Any = self._rewrite(self._root)
        definitions = {str(number): self._rewrite(node) for number, node in enumerate(self._targets)}  # which grows
        return top | {"$defs": definitions}

    def _index(self, node: Any, base: str, *, is_schema: bool) -> None:
        if isinstance(node, list):
            for part in node:
                self._index(part, base, is_schema=True)
        if not isinstance(node, dict):
            return
        if is_schema:
            if isinstance(own := node.get("$id", node.get("id") if self._draft < 6 else None), str):
                base, _, anchor = _joined(base, own).partition("#")
                self._named.setdefault(f"{base}#{anchor}", node)
            self._named.setdefault(f"{base}#", node)
            for keyword in node.keys() & ("$anchor", "$dynamicAnchor"):
                self._named.setdefault(f"{base}#{node[keyword]}", node)
            self._dynamic += [node[keyword] for keyword in ("$dynamicAnchor", "$recursiveAnchor") if keyword in node]
        self._bases[id(node)] = base
        for key, value in node.items():
            if not (is_schema and key in ("const", "enum", "default", "examples")):
                holds_names = is_schema and key in (*_HOLD_NAMED, "$defs", "definitions", "dependencies")
                self._index(value, base, is_schema=not holds_names)

    def _rewrite(self, given: Any) -> Schema:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise InputError(f"a schema must be an object or a boolean, but one is {given!r:.80}")
        node = {keyword: value for keyword, value in given.items() if _SINCE.get(keyword, 0) <= self._draft}
        if keyword := next((keyword for keyword in _REFERENCES if keyword in node), None):
            if keyword != "$ref" and any(self._dynamic.count(anchor) > 1 for anchor in self._dynamic):
                raise InputError(f"{keyword} is not supported where two schemas have the same dynamic anchor")
            reference = self._reference(_typed(keyword, node[keyword], str), self._bases.get(id(given), "file:///"))
            node = (node if self._draft > 7 else {}) | {"$ref": reference}  # old drafts ignore all beside it
        _modernise(node)
        return mapped({keyword: value for keyword, value in node.items() if keyword in _KEPT}, self._rewrite)

    def _reference(self, reference: str, base: str) -> str:
        # People give parts an id without meaning to change what "#" is, so the whole document is tried too.
        for start in (base, self._bases[id(self._root)]):
            document, _, fragment = _joined(start, reference).partition("#")
            anchor, *path = unquote(fragment).split("/")
            with contextlib.suppress(LookupError, TypeError, ValueError):
                node = self._named[f"{document}#{anchor}"]
                for step in path:
                    node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
                if (number := self._numbers.setdefault(id(node), len(self._targets))) == len(self._targets):
                    self._targets.append(node)
                return f"{DEFINITION}{number}"
        raise InputError(f"the $ref {reference!r:.200} names no part of this schema, and no other file is read")


def _modernise(node: dict[str, Any]) -> None:
    """Replaces what older drafts spelled otherwise, whichever draft the schema claims."""
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    if node.get("prefixItems") == []:
        del node["prefixItems"]
    for name, needs in _typed("dependencies", node.get("dependencies", {}), dict).items():
        keyword = "dependentRequired" if isinstance(needs, list | str) else "dependentSchemas"
        node[keyword] = _typed(keyword, node.get(keyword, {}), dict) | {
            name: [needs] if isinstance(needs, str) else needs
        }
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    listed = node.pop("required", [])
    required = [
        _typed("required", x, str) for x in ([] if isinstance(listed, bool) else _typed("required", listed, list))
    ]
    for name, part in _typed("properties", node.get("properties", {}), dict).items():
        required += [name] * (isinstance(part, dict) and part.get("required") is True)
    if required:
        node["required"] = list(dict.fromkeys(required))
    if node.get("type") == "any":
        del node["type"]
    if isinstance(node.get("type"), list):
        node["type"] = list(dict.fromkeys(_typed("type", kind, str) for kind in node["type"]))
    if "pattern" in node:
        node["pattern"] = respelled(_typed("pattern", node["pattern"], str))
    if parts := _typed("patternProperties", node.get("patternProperties", {}), dict):
        node["patternProperties"] = {respelled(pattern): part for pattern, part in parts.items()}


def _joined(base: str, reference: str) -> str:
    with contextlib.suppress(ValueError):  # urljoin leaves a fragment alone if it does not know the base's scheme
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    return reference


def _typed(keyword: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{keyword} needs {_KINDS[kind]}, but has {value!r:.80}")
    return value
