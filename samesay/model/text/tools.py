"""A chat's tools, calls and results, put into a form that its template takes."""

import hashlib
import itertools
import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from samesay import json_text
from samesay.errors import InputError
from samesay.model.text.call_formats import ID_PATTERN, CallFormat, dumps

Messages = list[dict[str, Any]]
_SILENCE: dict[str, Any] = {"role": "assistant", "content": ""}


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


def with_arguments_as_objects(messages: Messages) -> Messages:
    """The messages for a template that takes only objects, with any other arguments as the one named "arguments"."""

    def wrapped(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(arguments := call["function"]["arguments"], dict):
            return call
        return call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}

    return [x | {"tool_calls": list(map(wrapped, x["tool_calls"]))} if "tool_calls" in x else x for x in messages]


def with_results_linked(messages: Messages) -> Messages:
    """The messages with an id of nine letters or digits on each call, and that and the tool's name on its result.

    Another id is replaced by its hash. A result with none is of the first call that has had no result.
    """

    def fitted(given: object) -> str:
        is_fit = isinstance(given, str) and re.fullmatch(ID_PATTERN, given)
        return str(given) if is_fit else hashlib.sha256(json.dumps(str(given)).encode()).hexdigest()[:9]

    changed: Messages = []
    waiting: dict[str, str] = {}  # each tool's name, by the id of its call
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [x | {"id": fitted(x.get("id", (number, at)))} for at, x in enumerate(message["tool_calls"])]
            message, waiting = message | {"tool_calls": calls}, {x["id"]: x["function"]["name"] for x in calls}
        elif message["role"] == "tool":
            own = fitted(message.get("tool_call_id", next(iter(waiting), number)))
            message = ({"name": waiting.pop(own)} if own in waiting else {}) | message | {"tool_call_id": own}
        changed.append(message)
    return changed


def with_one_call_a_turn(messages: Messages) -> Messages:
    """The messages with each of a turn's further calls as a turn of its own, after the result of the call before it."""
    changed: Messages = []
    pending = deque(messages)
    while pending:
        if len(calls := (message := pending.popleft()).get("tool_calls", ())) < 2:
            changed.append(message)
            continue
        order = {call["id"]: at for at, call in enumerate(calls) if "id" in call}
        results = [pending.popleft() for _ in list(itertools.takewhile(lambda x: x["role"] == "tool", pending))]
        places = [order.get(str(x.get("tool_call_id")), min(at, len(calls) - 1)) for at, x in enumerate(results)]
        turns = [[(message if not at else _SILENCE) | {"tool_calls": [call]}] for at, call in enumerate(calls)]
        for at, result in zip(places, results, strict=True):
            turns[at].append(result)
        changed += itertools.chain(*turns)
    return changed


def with_results_answered(messages: Messages) -> Messages:
    """The messages with an empty answer wherever the user follows a result."""
    changed = messages[:1]
    for before, message in itertools.pairwise(messages):
        changed += [_SILENCE, message] if (before["role"], message["role"]) == ("tool", "user") else [message]
    return changed


def with_calls_as_text(messages: Messages, form: CallFormat) -> Messages:
    def written(message: dict[str, Any]) -> dict[str, Any]:
        calls = form.write([call["function"] for call in message["tool_calls"]])
        others = {name: value for name, value in message.items() if name != "tool_calls"}
        return others | {"content": message["content"] + calls}

    return [written(message) if "tool_calls" in message else message for message in messages]


def with_results_as_text(messages: Messages, *, alternating: bool) -> Messages:
    """The messages with each run of tool results as one from the user. If `alternating`, the user's words join it."""

    def words(message: dict[str, Any]) -> str:
        is_result = message["role"] == "tool"
        return f"<tool_response>\n{message['content']}\n</tool_response>" if is_result else message["content"]

    changed: Messages = []
    for _, group in itertools.groupby(messages, lambda x: x["role"] == "tool" or (alternating and x["role"] == "user")):
        run = list(group)
        has_results = any(message["role"] == "tool" for message in run)
        changed += [{"role": "user", "content": "\n".join(map(words, run))}] if has_results else run
    return changed


def with_tools_in_system(messages: Messages, tools: Sequence[Any]) -> Messages:
    """The messages with the tools as JSON in a field of the system message, where Phi-4-mini's template looks."""
    listed = {"tools": dumps([tool.get("function", tool) for tool in tools])}
    if messages and messages[0]["role"] == "system":
        return [messages[0] | listed, *messages[1:]]
    return [{"role": "system", "content": ""} | listed, *messages]


def described(tool: Mapping[str, Any]) -> dict[str, Any]:
    """A tool with an empty description and no parameters, unless it has its own."""
    function = tool.get("function", tool)
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": {**function, **blank, **function}}


def with_tools_as_text(messages: Messages, tools: Sequence[Any], form: CallFormat, *, has_system: bool) -> Messages:
    """The messages with the tools described in the system message, or in the first if the template takes none."""
    example = form.write([{"name": "the_tool", "arguments": {"a_parameter": "its value"}}])
    listed = "\n".join(dumps(tool.get("function", tool)) for tool in tools)
    text = f"You can use these tools:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{example}"
    first, *rest = messages or [{"role": "system", "content": ""}]
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if has_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
