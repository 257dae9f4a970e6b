"""The settings that shape a reply, each checked into plain text: it is hashable, and keeps the order of properties."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from samesay import json_text
from samesay.errors import InputError
from samesay.model.text.call_formats import NAME

# In characters. Compiling a regular expression can take time and memory that grow with the square of its length.
MAX_SCHEMA, MAX_PATTERN, MAX_MARKER = 128 << 10, 32 << 10, 64
AUTO, NONE, REQUIRED = "auto", "none", "required"

_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_BY_PLACE = "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf"


class _ModelText(str):
    """The JSON text of a schema or tool that was given as a Pydantic model. Records and servers get just the text."""

    model: type


def model_of(given: Any) -> Any:
    """The Pydantic model that this is, or that a checked schema or tool was made from. Otherwise None."""
    if isinstance(given, _ModelText):
        return given.model
    return given if isinstance(given, type) and hasattr(given, "model_json_schema") else None


def check_schema(schema: Any) -> str | None:
    if schema is None:
        return None
    return _with_model(_sized("json_schema", _text("json_schema", _schema("json_schema", schema))), model_of(schema))


def check_pattern(name: str, pattern: Any) -> str | None:
    if pattern is None:
        return None
    if not isinstance(pattern, str) or not pattern:
        raise InputError(f"{name} must be a string of one character or more, but is {pattern!r:.80}")
    return _sized(name, pattern, MAX_PATTERN)


def check_choices(choices: Any) -> tuple[str, ...] | None:
    if choices is None:
        return None
    listed = sorted(choices, key=str) if isinstance(choices, set | frozenset) else choices
    if isinstance(listed, str) or not isinstance(listed, Sequence) or not listed:
        raise InputError(f"choices must be a list of one string or more, but is {choices!r:.80}")
    for choice in listed:
        if not isinstance(choice, str):
            raise InputError(f"each choice must be a string, but one is {choice!r:.80}")
    _sized("choices", ",".join(listed))
    return tuple(map(str.__str__, listed))


def check_tools(tools: Any) -> tuple[str, ...]:
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise InputError(f"tools must be a list, but is {tools!r:.80}")
    texts: dict[str, str] = {}
    for function, model in map(_function, tools):
        if (name := function["name"]) in texts:
            raise InputError(f"two tools are named {name!r}")
        texts[name] = _with_model(_text("a tool", {"type": "function", "function": function}), model)
    _sized("tools", "".join(texts.values()))
    return tuple(texts.values())


def check_tool_choice(choice: Any, tools: Sequence[str]) -> str:
    """The choice as one word. OpenAI's function object becomes its name, and "none" of no tools is the default."""
    if choice == AUTO or (choice == NONE and not tools):
        return AUTO
    if not (names := list(functions_of(tools))):
        raise InputError("tool_choice does nothing without tools")
    for name in names:
        if choice in ({"type": "function", "function": {"name": name}}, {"type": "function", "name": name}):
            return name
    if choice not in (NONE, REQUIRED, *names):
        raise InputError(
            f"tool_choice must be auto, none, required or a tool's name ({', '.join(names):.200}), which may be given "
            f"as {{'type': 'function', 'function': {{'name': ...}}}}, but is {choice!r:.80}"
        )
    return choice


def forbids_calls(choice: str, tools: Sequence[str]) -> bool:
    """Whether the tools are only shown. If one of them is named "none", that word names it, as records have it."""
    return choice == NONE and NONE not in functions_of(tools)


def check_markers(markers: Any) -> tuple[str, ...] | None:
    if markers is None:
        return None
    listed = isinstance(markers, list | tuple) and all(isinstance(marker, str) for marker in markers)
    if listed and not any(markers):
        return ()
    if not listed or len(markers) != 2 or any(not marker or marker != marker.strip() for marker in markers):
        raise InputError(
            "thinking_markers must be two strings with no white space around them, as in ('<think>', '</think>'), "
            f"but is {markers!r:.80}"
        )
    return tuple(_sized("a thinking marker", marker, MAX_MARKER) for marker in markers)


def functions_of(tools: Sequence[str]) -> dict[str, Any]:
    """The functions of checked tools, by name."""
    return {function["name"]: function for function in (json.loads(tool)["function"] for tool in tools)}


def parameters_of(function: Mapping[str, Any]) -> dict[str, Any]:
    """The schema that a checked function's arguments are held to."""
    given = json.loads(json.dumps(function.get("parameters") or {"properties": {}}))
    given.pop("nullable", None)
    return {"type": "object"} | allowing_null(given)


def allowing_null(schema: dict[str, Any]) -> dict[str, Any]:
    """Changes a schema so that null fits each part that is `nullable`, as OpenAPI and transformers put it."""
    for node in subschemas(schema):
        if node.get("nullable") is not True:
            continue
        del node["nullable"]
        if parts := {name: node.pop(name) for name in ("$ref", "allOf", "anyOf", "oneOf", "const") if name in node}:
            node["anyOf"] = [parts, {"type": "null"}]
        for name, null in (("type", "null"), ("enum", None)):
            listed = [node[name]] if name == "type" and isinstance(node.get(name), str) else node.get(name)
            if isinstance(listed, list) and null not in listed:
                node[name] = [*listed, null]
    return schema


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema, and every schema inside it."""
    pending = [schema]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            yield node
            pending += [list(node[name].values()) for name in _BY_NAME if isinstance(node.get(name), dict)]
            pending += [node[name] for name in _BY_PLACE if name in node]


def _with_model(text: str, model: type | None) -> str:
    if model is None:
        return text
    kept = _ModelText(text)
    kept.model = model
    return kept


def _function(tool: Any) -> tuple[dict[str, Any], type | None]:
    """A tool's checked function, and the Pydantic model of its parameters if it has one."""
    given = json_text.loads(tool, "a tool") if isinstance(tool, str) else tool
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not re.fullmatch(NAME, str(name := function.get("name") or "")):
        raise InputError(
            "a tool must be like {'name': 'f', 'description': '...', 'parameters': a JSON Schema}, with a name of "
            f"letters, digits and _.-, but one is {tool!r:.80}"
        )
    if not isinstance(name, str) or name in (AUTO, REQUIRED):
        raise InputError(f"a tool cannot be named {name!r}, which tool_choice could not name")
    if given.get("type", "function") != "function":
        raise InputError(f"the tool {name} is of type {given['type']!r:.40}, but only functions can be offered")
    unknown = [key for key in function if key not in ("type", "name", "description", "parameters", "strict", "return")]
    if unknown := unknown or [key for key in given if given is not function and key not in ("type", "function")]:
        raise InputError(f"the tool {name} has {unknown[0]!r}, but can have a name, a description and parameters")
    kept = {key: value for key, value in function.items() if key != "type" and value is not None}
    if "parameters" in kept:
        kept["parameters"] = _schema(f"the parameters of {name}", kept["parameters"])
        if kept["parameters"].get("type", "object") != "object":
            raise InputError(f"the parameters of {name} must be of type object")
    return kept, model_of(tool if isinstance(tool, str) else function.get("parameters"))


def _schema(name: str, given: Any) -> dict[str, Any]:
    if isinstance(given, type) and model_of(given):
        try:
            given = model_of(given).model_json_schema()
        except Exception as error:
            raise InputError(f"{name} is a Pydantic model that has no JSON Schema: {error}") from error
    schema = json_text.loads(given if isinstance(given, str) else _text(name, given), name)
    if not isinstance(schema, dict):
        raise InputError(
            f"{name} must be a JSON Schema, as in {{'type': 'object'}}, or a Pydantic model, but is {given!r:.80}"
        )
    patterns = (
        node.get("pattern") or [*names] if isinstance(names := node.get("patternProperties", {}), dict) else ""
        for node in subschemas(schema)
    )
    _sized(f"the patterns in {name}", "".join(str(pattern) for pattern in patterns if pattern), MAX_PATTERN)
    return schema


def _text(name: str, value: Any) -> str:
    try:
        return json.dumps(dict(value) if isinstance(value, Mapping) else value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be written as JSON: {error}") from error


def _sized(name: str, text: str, most: int = MAX_SCHEMA) -> str:
    if len(text) > most:
        raise InputError(f"the size of {name} is {len(text)} characters, and the limit is {most}")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{name} is not valid Unicode: it has a lone surrogate")
    return text
