"""How models write tool calls, and how tools are shown to a model whose chat template has no place for them."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from samesay import json_text
from samesay.errors import InputError

NAME = r"[A-Za-z0-9_.\-]{1,128}"
TAGS = "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<tool_response>", "</tool_response>", "<tools>", "</tools>"


class CallFormat(NamedTuple):
    """Calls are: an opening, a lead, then `head "name" middle arguments tail` with separators between, and the ending.

    Records depend on these.
    """

    openings: tuple[str, ...]
    leads: tuple[str, ...]
    head: str
    middle: str
    tail: str
    separator: str | None  # None if there can be only one
    ending: str = ""
    after_text: bool = True  # False if ordinary text could hold an opening, so that it counts only at the start

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        each = (f'{self.head}"{x["name"]}"{self.middle}{_arguments_text(x["arguments"])}{self.tail}' for x in calls)
        return self.openings[0] + self.leads[0] + (self.separator or "\n").join(each) + self.ending

    def read(self, text: str, decoder: json.JSONDecoder) -> Iterator[tuple[str, dict[str, Any]]]:
        """The whole calls in what follows an opening. Raises ValueError at one that is cut short."""
        named, at = re.compile(f'{re.escape(self.head)}"({NAME})"{re.escape(self.middle)}'), 0
        while found := named.search(text, at):
            arguments, at = json_text.raw_decode(text, found.end(), "the call", decoder)
            yield found[1], arguments


CALL_FORMATS = {
    "hermes": CallFormat(
        ("<tool_call>",), ("\n",), '{"name": ', ', "arguments": ', "}\n</tool_call>", "\n<tool_call>\n"
    ),
    "mistral": CallFormat(("[TOOL_CALLS]",), ("[", " ["), '{"name": ', ', "arguments": ', "}", ", ", "]"),
    "llama": CallFormat(
        ('{"name":', '<|python_tag|>{"name":'), ("",), " ", ', "parameters": ', "}", None, after_text=False
    ),
}


def format_in(template: str) -> str | None:
    """The name of the format of calls that a template asks for, if it is one of `CALL_FORMATS`."""
    if "[TOOL_CALLS]" in template:
        return None if "[ARGS]" in template else "mistral"
    if "<tool_call>" in template:
        return None if "<function=" in template or "<arg_key>" in template else "hermes"
    return "llama" if '"parameters": ' in template else None


def check_call(call: Any, number: int) -> dict[str, Any]:
    """One of a message's `tool_calls`, in the form that templates expect."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(
            f"a tool call in message {number} must be like {{'name': 'f', 'arguments': {{}}}}, but is {call!r:.80}; "
            "reply.message is a reply in that form"
        )
    known = "id", "index", "type", "name", "arguments", "parsed_arguments"  # OpenAI's client adds the last
    if unknown := [key for key, value in function.items() if key not in known and value is not None]:
        raise InputError(f"a tool call in message {number} has {unknown[0]!r}, but can have a name and arguments")
    arguments = _arguments(function.get("arguments"), f"a tool call's arguments in message {number}")
    identified = {} if call.get("id") is None else {"id": str(call["id"])}
    return {**identified, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _arguments(given: Any, what: str) -> dict[str, Any] | str:
    """A past call's arguments as an object, or as the text that the model wrote if that is not JSON."""
    try:
        text = given if isinstance(given, str) else json.dumps(given)
        value = json.loads(text.strip() or "null")
    except RecursionError:
        value = json_text.loads(text, f"the text of {what}")  # which states the limit
    except (TypeError, ValueError):
        if isinstance(given, str):
            return given
        raise InputError(f"{what} cannot be written as JSON: {given!r:.80}") from None
    if not isinstance(json_text.check_depth(value, f"the text of {what}"), dict | None):
        raise InputError(f"{what} must be a JSON object, but are {given!r:.80}")
    return value or {}


def with_arguments_as_objects(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages for a template that takes only objects, with any other arguments as the one named "arguments"."""

    def wrapped(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(arguments := call["function"]["arguments"], dict):
            return call
        return call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}

    return [x | {"tool_calls": list(map(wrapped, x["tool_calls"]))} if "tool_calls" in x else x for x in messages]


def with_calls_as_text(messages: list[dict[str, Any]], form: CallFormat) -> list[dict[str, Any]]:
    def written(message: dict[str, Any]) -> dict[str, Any]:
        calls = form.write([call["function"] for call in message["tool_calls"]])
        others = {name: value for name, value in message.items() if name != "tool_calls"}
        return others | {"content": message["content"] + calls}

    return [written(message) if "tool_calls" in message else message for message in messages]


def with_results_as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages with each run of tool results as one message from the user."""
    changed: list[dict[str, Any]] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            content = "\n".join(f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            changed.append({"role": "user", "content": content})
        else:
            changed += run
    return changed


def with_tools_as_text(
    messages: list[dict[str, Any]], tools: Sequence[Any], form: CallFormat, *, has_system: bool
) -> list[dict[str, Any]]:
    """The messages with the tools described in the system message, or in the first if the template takes none."""
    example = form.write([{"name": "the_tool", "arguments": {"a_parameter": "its value"}}])
    listed = "\n".join(_dumps(tool["function"]) for tool in tools)
    text = f"You can use these tools:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{example}"
    first, *rest = messages or [{"role": "system", "content": ""}]
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if has_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _arguments_text(arguments: Mapping[str, Any] | str) -> str:
    return arguments if isinstance(arguments, str) else _dumps(arguments)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
