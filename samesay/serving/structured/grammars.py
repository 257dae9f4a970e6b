"""Settings as llguidance's grammars. Records depend on how they are written."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from samesay.decode.constraints import subschemas
from samesay.decode.sampling import Sampling
from samesay.errors import InputError

# With no other white space, a model that favours it still has to close the object.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_EXACT, _WIDEST = 2**53, 9e18
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_UNUSABLE = re.compile(r"^[^\S\n]*[?!]?[\w-]+\s*\[[^\]\n]*\b(temperature|stop)\s*=", re.MULTILINE)

Prepare = Callable[[dict[str, Any], bool], dict[str, Any]]  # `prepared`, or what relaxes a schema first


def of_schema(schema: dict[str, Any]) -> str:
    """The grammar of a schema that has been prepared."""
    return json.dumps({"grammars": [{"json_schema": schema}]})


def of_text(sampling: Sampling) -> tuple[str, str] | None:
    """The name of the setting that constrains the answer, and its grammar, if there is one and it is not a schema."""
    import llguidance

    if sampling.regex is not None:
        if (len(sampling.regex) - len(sampling.regex.rstrip("\\"))) % 2:
            raise InputError("the regex cannot be used: it ends in a backslash that escapes nothing")
        return "regex", lark(f"start: /{llguidance.regex_to_lark(sampling.regex, 'd')}/")
    if sampling.choices is not None:
        return "choices", lark(f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, sampling.choices))}")
    if sampling.grammar is None:
        return None
    if found := _UNUSABLE.search(sampling.grammar):
        raise InputError(f"the grammar cannot be used: a rule's {found[1]}= is not supported")
    return "grammar", lark(sampling.grammar)


def after_a_space(grammar: str) -> str:
    """The same grammar, with a space that may come first."""
    [answer] = json.loads(grammar)["grammars"]
    return json.dumps({"grammars": [{"lark_grammar": 'start: " "? @answer'}, {"name": "answer", **answer}]})


def prepared(schema: dict[str, Any], closed: bool) -> dict[str, Any]:
    """The schema as llguidance is to read it.

    An object gets only the properties that it lists, unless it says otherwise or schemas have to be merged. `closed`
    says that even an empty list of them, at the top, is to be taken so.
    """
    nodes = list(subschemas(schema))
    if not any(map(_merges, nodes)):
        for node in nodes:
            listed, required = node.get("properties"), node.get("required", [])
            if not isinstance(listed, dict) or not (listed or (closed and node is schema)):
                continue
            is_whole = isinstance(required, list) and all(str(name) in listed for name in required)
            if is_whole and node.keys().isdisjoint(("patternProperties", "minProperties")):
                node.setdefault("additionalProperties", False)
    if "x-guidance" in schema:
        raise InputError("a schema cannot have x-guidance, whose options can drop constraints or break the JSON")
    for node in nodes:
        _keep_to_floats(node)
    return schema | {"x-guidance": _LAYOUT}


def _keep_to_floats(node: dict[str, Any]) -> None:
    """Moves bounds inwards to fit llguidance's floats and int64s, and refuses a value that it would round."""

    def exact(digits: str) -> None:
        if abs(int(digits)) > _EXACT:
            raise InputError(f"the schema's {digits:.40} is past 2**53, and would be rounded; make it a string")

    json.loads(json.dumps([node.get(name) for name in ("const", "enum", "multipleOf")]), parse_int=exact)
    for name, outwards in _BOUNDS.items():
        if isinstance(bound := node.get(name), int | float) and bound * outwards > _WIDEST:
            node[name] = _WIDEST * outwards
        elif isinstance(bound, int) and _EXACT < abs(bound) < 1e308:
            node[name] = math.nextafter(bound, -outwards * math.inf)


def _merges(node: dict[str, Any]) -> bool:
    refers = sum(name in node for name in ("anyOf", "$ref", "enum", "const"))
    narrows = any(name in node for name in ("properties", "required", "items", "minProperties"))
    return "allOf" in node or "oneOf" in node or refers + narrows > 1


def lark(text: str) -> str:
    return json.dumps({"grammars": [{"lark_grammar": text}]})


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
