"""Rewrites a schema that llguidance refuses as one that it takes. Records depend on how.

What it lacks is said in other words where that is possible, and otherwise left to the check of the finished reply.
"""

import contextlib
import enum
import functools
import graphlib
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from samesay.errors import InputError
from samesay.serving.structured.schemas import dialects, patterns
from samesay.serving.structured.schemas.dialects import DEFINITION, Schema
from samesay.serving.structured.schemas.negation import Negator, all_of, any_of

_MOST_WAYS = 32  # into which conditions may split one schema. The parser follows all of them at once.
_MOST_PERMUTED = 4  # values, all of whose orders are listed for uniqueItems
_MERGED = "$ref", "allOf", "anyOf"
_OF_STRINGS = "pattern", "format", "minLength", "maxLength"
_UNSPOKEN = {"oneOf", "discriminator", "not", "if", "then", "else", "dependentRequired", "dependentSchemas"}
_UNSPOKEN |= {"uniqueItems", "contains", "minContains", "maxContains", "propertyNames"}
_UNSPOKEN |= {"unevaluatedItems", "unevaluatedProperties"}

_FORMATS = {name: name for name in ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6")}
_FORMATS |= {"uuid": "uuid", "uri": "uri", "iri": "uri", "idn-email": "email", "idn-hostname": "hostname"}
_HEX, _SEGMENT = "[0-9a-fA-F]", r"(?:[A-Za-z0-9._~!$&'()*+,;=@-]|%[0-9a-fA-F]{2})"
_POINTER, _TAIL = "(?:/(?:[^/~]|~[01])*)*", f"(?:{_SEGMENT}|[:/?])*"
_REFERENCE = (
    rf"^(?:(?:[A-Za-z][A-Za-z0-9+.-]*:)?//[A-Za-z0-9._~-]*(?::[0-9]+)?(?:/(?:{_SEGMENT}|[:/])*)?"
    rf"|(?:[A-Za-z][A-Za-z0-9+.-]*:(?:{_SEGMENT}|:)*|{_SEGMENT}*)(?:/(?:{_SEGMENT}|:)+)*/?)(?:\?{_TAIL})?(?:#{_TAIL})?$"
)
_SHAPES = {
    "uri-reference": _REFERENCE,
    "iri-reference": _REFERENCE,
    "uri-template": rf"^(?:[A-Za-z0-9._~!$&()*+,;=@:/?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+\*?(?:,\w+\*?)*\}})*$",
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(?:0|[1-9][0-9]*)(?:#|{_POINTER})$",
    "base64": "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?$",
} | {  # Pydantic's
    f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for version in range(1, 9)
}


class Level(enum.IntEnum):
    """How much is left to the check. The first level that compiles is used."""

    CONDITIONS = 0  # are kept, as alternatives
    MERGES = 1  # of allOf, anyOf and $ref are kept
    RECURSION = 2  # is not merged with anything, since llguidance cannot merge what it is still defining
    PARTS = 3  # of a schema are not merged: the first stands for all


def relaxed(schema: dict[str, Any], level: int, compiles: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    """The schema for the grammar. `compiles` says whether llguidance takes a small one."""
    return _Relaxer(dialects.plain(schema), Level(level), compiles).whole()


def without_definition(schema: dict[str, Any], name: str) -> dict[str, Any]:
    """A relaxed schema with False for a definition that nothing fits, which llguidance refuses even where optional."""

    def changed(node: Schema) -> Any:
        return (
            node if isinstance(node, bool) else node.get("$ref") != DEFINITION + name and dialects.mapped(node, changed)
        )

    definitions = {other: changed(node) for other, node in schema["$defs"].items() if other != name}
    return _document(changed(schema), definitions)


def _document(top: Schema, definitions: dict[str, Schema]) -> dict[str, Any]:
    return (top if isinstance(top, dict) else {"allOf": [top]}) | {"$defs": definitions}


class _Relaxer:
    def __init__(self, plain: dict[str, Any], level: Level, compiles: Callable[[dict[str, Any]], bool]) -> None:
        self._top, self._definitions, self._level = plain, plain.pop("$defs"), level
        self._compiles, self._pattern = compiles, functools.cache(self._usable_pattern)
        self._negated = Negator(self._target, self._relax)

    def whole(self) -> dict[str, Any]:
        try:
            graphlib.TopologicalSorter({name: _merged_in(x) for name, x in self._definitions.items()}).prepare()
        except graphlib.CycleError:
            raise InputError("it has circular references, by which a schema is defined as itself") from None
        for node in (self._top, *self._definitions.values()):
            self._require_tags(node)
        return _document(self._relax(self._top), {name: self._relax(node) for name, node in self._definitions.items()})

    def _target(self, reference: str) -> Schema:
        return self._definitions[reference.removeprefix(DEFINITION)]

    def _resolved(self, node: Schema) -> dict[str, Any]:
        """What a schema refers to, if it does so. A boolean gives no keywords."""
        for _ in self._definitions:
            if not isinstance(node, dict) or "$ref" not in node or "properties" in node:
                break
            node = self._target(node["$ref"])
        return node if isinstance(node, dict) else {}

    def _values(self, node: Schema) -> list[Any] | None:
        """The only values that a schema may have, if it lists them."""
        node = self._resolved(node)
        if "const" in node:
            return [node["const"]]
        return [False, True] if node.get("type") == "boolean" and "enum" not in node else node.get("enum")

    def _branches(self, node: dict[str, Any]) -> list[dict[str, Any]]:
        """The alternatives of a oneOf, and in the place of one that is itself a oneOf, its own."""
        found, pending = {}, list(node.get("oneOf", []))
        while pending:
            if id(branch := self._resolved(pending.pop())) not in found:
                found[id(branch)] = branch
                pending += branch.get("oneOf", [])
        return [branch for branch in found.values() if "oneOf" not in branch]

    def _tags(self, node: dict[str, Any]) -> list[str]:
        """The properties whose values tell the alternatives of a oneOf apart."""
        listed = [branch.get("properties", {}) for branch in self._branches(node)]
        named = node.get("discriminator")
        named = named.get("propertyName") if isinstance(named, dict) else named

        def tells(name: str) -> bool:
            each = [self._values(properties.get(name, True)) or [] for properties in listed]
            values = [json.dumps(value) for own in each for value in own]
            return all(each) and (name == named or len(set(values)) == len(values))

        return sorted(filter(tells, listed[0]), key=lambda name: name != named) if len(listed) > 1 else []

    def _require_tags(self, node: Schema) -> None:
        """Makes the alternatives of each oneOf write their tag. With none, an object would fit several."""
        if isinstance(node, dict):
            for tag in self._tags(node)[:1]:
                for branch in self._branches(node):
                    branch["required"] = list(dict.fromkeys([*branch.get("required", []), tag]))
            positive = {keyword: value for keyword, value in node.items() if keyword not in ("not", "if")}
            dialects.mapped(positive, self._require_tags)

    def _relax(self, given: Schema) -> Schema:
        if isinstance(given, bool):
            return given
        node = dialects.mapped({key: value for key, value in given.items() if key not in _UNSPOKEN}, self._relax)
        self._string(node)
        self._array(node, given)
        also = self._object(node, given)
        if "oneOf" in given:
            alternatives = self._exclusive(given)
            also += [] if node.setdefault("anyOf", alternatives) is alternatives else [{"anyOf": alternatives}]
        ways = 1
        for condition in self._conditions(given) if self._level is Level.CONDITIONS else ():
            if condition is not True and ways * _ways(condition) <= _MOST_WAYS:
                also.append(condition)
                ways *= _ways(condition)
        # llguidance reads the keywords on each side of a merge apart, so they go together. Properties keep their order.
        early = list(itertools.takewhile(lambda keyword: keyword != "properties", node))
        merges = {keyword: -1 if keyword in early else 1 for keyword in (*_MERGED, "const", "enum")}
        node = dict(sorted(node.items(), key=lambda item: merges.get(item[0], 0)))
        if not self._merges(given):
            return _unmerged(node)
        return {"allOf": [node, *also]} if also else node

    def _merges(self, node: dict[str, Any]) -> bool:
        if self._level is Level.RECURSION:
            return self._recursive.isdisjoint(references(node))
        return self._level is not Level.PARTS

    @functools.cached_property
    def _recursive(self) -> set[str]:
        """The names of the definitions from which references go on for ever."""
        order = graphlib.TopologicalSorter({name: references(node) for name, node in self._definitions.items()})
        with contextlib.suppress(graphlib.CycleError):
            order.prepare()
        names = set(self._definitions)
        while finite := order.get_ready():
            order.done(*finite)
            names.difference_update(finite)
        return names

    def _conditions(self, given: dict[str, Any]) -> Iterator[Schema]:
        if "not" in given:
            yield self._negated(given["not"])
        if "if" in given:
            met = all_of([self._relax(given["if"]), self._relax(given.get("then", True))])
            yield any_of([met, all_of([self._negated(given["if"]), self._relax(given.get("else", True))])])
        needs = [(name, {"required": names}) for name, names in given.get("dependentRequired", {}).items()]
        for name, needed in (*needs, *given.get("dependentSchemas", {}).items()):
            yield any_of([{"properties": {name: False}}, all_of([{"required": [name]}, self._relax(needed)])])

    def _exclusive(self, given: dict[str, Any]) -> list[Schema]:
        """The alternatives of a oneOf. Where that is short to say, each rules out the others."""
        options = given["oneOf"]
        kept = list(map(self._relax, options))
        if self._level is not Level.CONDITIONS or len(options) > _MOST_WAYS or self._tags(given):
            return kept
        negations, exclusive = list(map(self._negated, options)), []
        for own, option in zip(options, kept, strict=True):
            others = [
                negation
                for other, negation in zip(options, negations, strict=True)
                if other is not own and not self._differ_in_type(own, other)
            ]
            is_short = len(options) * math.prod(map(_ways, others)) <= _MOST_WAYS
            exclusive.append(all_of([option, *others]) if is_short else option)
        return exclusive

    def _differ_in_type(self, *nodes: Schema) -> bool:
        kinds = [self._resolved(node).get("type") for node in nodes]
        named = [kind.replace("integer", "number") for kind in kinds if isinstance(kind, str)]
        return len(named) == len(kinds) and len(set(named)) > 1

    def _usable_pattern(self, pattern: str) -> str | None:
        options = pattern, patterns.without_look_around(pattern)
        return next((option for option in options if self._compiles({"type": "string", "pattern": option})), None)

    def _string(self, node: dict[str, Any]) -> None:
        """Changes a node's keywords for strings."""
        name, pattern = node.pop("format", None), "pattern" in node and self._pattern(node.pop("pattern"))
        if pattern := pattern or _SHAPES.get(name):
            node["pattern"] = pattern
        if name in _FORMATS:
            node["format"] = _FORMATS[name]
        bounds = {key: node[key] for key in _OF_STRINGS if key in node}
        if self._level > Level.CONDITIONS and len(bounds) > 1:
            for keyword in ("maxLength", "minLength", "format"):
                if not self._compiles({"type": "string"} | {key: node[key] for key in bounds if key in node}):
                    node.pop(keyword, None)

    def _array(self, node: dict[str, Any], given: dict[str, Any]) -> None:
        """Changes a node's keywords for arrays."""
        if "unevaluatedItems" in given and given.keys().isdisjoint((*_MERGED, "oneOf", "if", "contains")):
            node.setdefault("items", self._relax(given["unevaluatedItems"]))
        if "contains" in given:
            node["minItems"] = max(node.get("minItems", 0), given.get("minContains", 1))
        values = None if "prefixItems" in given else self._values(given.get("items", True))
        if not given.get("uniqueItems") or values is None:
            return
        values = list({json.dumps(value): value for value in values}.values())
        node["maxItems"] = min(node.get("maxItems", len(values)), len(values))
        if len(values) <= _MOST_PERMUTED and given.get("type") == "array" and node.keys().isdisjoint(("const", "enum")):
            counts = range(int(node.get("minItems", 0)), int(node["maxItems"]) + 1)
            node["enum"] = [list(order) for count in counts for order in itertools.permutations(values, count)]
            del node["items"]

    def _object(self, node: dict[str, Any], given: dict[str, Any]) -> list[Schema]:
        """Changes a node's keywords for objects, and gives other schemas that it must fit."""
        applied = *_MERGED, "oneOf", "if", "dependentSchemas"
        if "unevaluatedProperties" in given and given.keys().isdisjoint(applied):
            node.setdefault("additionalProperties", self._relax(given["unevaluatedProperties"]))
        also = self._limit_names(node, given["propertyNames"]) if "propertyNames" in given else []
        if "patternProperties" in node:
            self._part_patterns(node)
        return also + self._count_properties(node)

    def _count_properties(self, node: dict[str, Any]) -> list[Schema]:
        required = node.get("required", [])
        optional = [name for name in node.get("properties", ()) if name not in required]
        if not optional and self._level is Level.CONDITIONS:
            return []
        # llguidance counts properties only where none that is listed is optional.
        node.pop("maxProperties", None)
        missing = int(node.pop("minProperties", 0)) - len(required)
        if (
            missing <= 0
            or self._level is not Level.CONDITIONS
            or not 0 < math.comb(len(optional), missing) <= _MOST_WAYS
        ):
            return []
        return [any_of([{"required": list(names)} for names in itertools.combinations(optional, missing)])]

    def _limit_names(self, node: dict[str, Any], names: Schema) -> list[Schema]:
        """Says propertyNames as properties or as a pattern: in the node, or in the schema that is given back."""
        is_bare = node.keys().isdisjoint(("properties", "patternProperties"))
        value = node.get("additionalProperties", True) if is_bare else True
        rules = dict(self._resolved(names))
        limited: dict[str, Any] = {"additionalProperties": False}
        self._string(rules)
        if (listed := [] if names is False else self._values(names)) is not None:
            limited["properties"] = {name: value for name in listed if isinstance(name, str)}
        elif not is_bare:  # a pattern that only listed names fit would leave the grammar no way on after a comma
            for name in node.get("properties", ()):
                if not self._compiles({key: rules[key] for key in _OF_STRINGS if key in rules} | {"const": name}):
                    node["properties"][name] = False
            return []
        elif rules.keys() & ("pattern", "minLength", "maxLength"):
            length = f"^(?s:.){{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
            limited["patternProperties"] = {rules.get("pattern", length): value}
        else:
            return []
        node.update(limited if is_bare else {})
        return [] if is_bare else [limited]

    def _part_patterns(self, node: dict[str, Any]) -> None:
        """llguidance takes only patterns of names that cannot overlap. Others become one."""
        parts = node.pop("patternProperties")
        usable = [self._pattern(pattern) for pattern in parts]
        if "properties" in node and not self._merges(node):  # each is merged with the patterns that it fits
            return
        if None in usable:
            node["additionalProperties"] = any_of([node.get("additionalProperties", True), *parts.values()])
        elif len(set(usable)) == len(parts) and self._compiles({"patternProperties": dict.fromkeys(usable, True)}):
            node["patternProperties"] = dict(zip(usable, parts.values(), strict=True))
        else:
            node["patternProperties"] = {"|".join(f"(?:{x})" for x in usable): any_of(list(parts.values()))}


def references(node: Schema) -> list[str]:
    """The names of the definitions that a schema refers to, at any depth."""
    if isinstance(node, bool):
        return []
    names = [node["$ref"].removeprefix(DEFINITION)] if "$ref" in node else []
    dialects.mapped(node, lambda part: names.extend(references(part)))
    return names


def _merged_in(node: Schema) -> list[str]:
    """The names of the definitions that a value has to fit as well."""
    if isinstance(node, bool):
        return []
    own = [node["$ref"].removeprefix(DEFINITION)] if "$ref" in node else []
    return own + [name for part in node.get("allOf", ()) for name in _merged_in(part)]


def _ways(node: Schema) -> int:
    """How many alternatives for an object a schema has, once it is multiplied out."""
    if isinstance(node, bool) or "object" not in node.get("type", "object"):
        return 0
    alternatives = sum(map(_ways, node.get("anyOf", ())))
    return max(1, alternatives) * math.prod(max(1, _ways(part)) for part in node.get("allOf", ()))


def _unmerged(node: dict[str, Any]) -> Schema:
    """One of a schema's parts, to stand for all: its own properties if it has any. Its type is handed down."""
    if "properties" in node or node.keys().isdisjoint(_MERGED):
        return {keyword: value for keyword, value in node.items() if keyword not in _MERGED}
    if "$ref" in node:
        return {"$ref": node["$ref"]}
    typed = {"type": node["type"]} if "type" in node else {}
    parts = node.get("anyOf") or node["allOf"][:1]
    return any_of([_unmerged(typed | part) if isinstance(part, dict) else part and typed for part in parts])
