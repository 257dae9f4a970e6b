"""A chat's messages as clients write them, checked into the one form that templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from samesay import json_text
from samesay.errors import InputError
from samesay.model.text import tools

Message = Mapping[str, Any]
SYSTEM_ROLES = "system", "developer"
_ROLES = *SYSTEM_ROLES, "user", "assistant", "tool", "function"
_OF_CLIENTS = "annotations", "parsed"  # OpenAI's client adds these to a reply, and they say nothing to a model


def check_messages(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise InputError(f"a chat is a list of messages, but this is {json_text.check_depth(messages, 'it')!r:.80}")
    return [_check_message(message, number) for number, message in enumerate(messages)]


def _check_message(message: object, number: int) -> dict[str, Any]:
    json_text.check_depth(message, f"message {number}")
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"].strip():
        raise InputError(f"message {number} must be like {{'role': 'user', 'content': 'Hi'}}, but is {message!r:.80}")
    plain = {name: x for name, x in message.items() if name == "content" or (x is not None and name not in _OF_CLIENTS)}
    if (role := plain["role"].strip().lower()) in _ROLES:
        plain["role"] = role
    if "audio" in plain:
        raise InputError(f"message {number} has audio, but samesay reads only text")
    calls = list(filter(None, [plain.pop("tool_calls", None), plain.pop("function_call", None)]))
    refusal = _text(plain.pop("refusal", ""), number)
    silent = plain.get("content") is None and bool(calls or (role == "assistant" and "content" in plain) or refusal)
    plain["content"] = ("" if silent else _text(plain.get("content"), number)) + refusal
    if not isinstance(reasoning := plain.get("reasoning_content", ""), str):
        raise InputError(f"the reasoning_content of message {number} must be a string, but is {reasoning!r:.80}")
    if calls:
        listed = (call for given in calls for call in (given if isinstance(given, list | tuple) else [given]))
        plain["tool_calls"] = [tools.check_call(call, number) for call in listed]
    return plain


def _text(content: Any, number: int) -> str:
    if isinstance(content, list | tuple):
        return "".join(_part(part, number) for part in content)
    if not isinstance(content, str):
        raise InputError(
            f"the content of message {number} must be a string or a list of text parts, but is {content!r:.80}"
        )
    return content


def _part(part: Any, number: int) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in ("text", "refusal") and isinstance(part.get(kind), str):
        return part[kind]
    if kind not in (None, "text", "refusal"):
        raise InputError(f"message {number} has a part of type {kind!r:.40}, but samesay reads only text")
    raise InputError(
        f"each part of message {number} must be like {{'type': 'text', 'text': 'Hi'}}, but one is {part!r:.80}"
    )


class Turn(NamedTuple):
    """An assistant's content, cut at the markers of any reasoning that it starts with. Joined, it is the content."""

    space: str = ""
    opening: str = ""
    reasoning: str = ""
    closing: str = ""
    answer: str = ""

    @classmethod
    def of(cls, message: Message, markers: Sequence[str]) -> "Turn":
        content = message["content"]
        if not markers or message["role"] != "assistant" or message.get("reasoning_content"):
            return cls(answer=content)
        space, opening, rest = content.partition(markers[0])
        if opening and not space.strip():
            return cls(space, opening, *rest.partition(markers[1]))
        # Some templates open the reasoning themselves, so that a reply only closes it.
        reasoning, closing, answer = content.partition(markers[1])
        return (
            cls("", "", reasoning, closing, answer) if closing and markers[0] not in reasoning else cls(answer=content)
        )


def is_reasoning(message: Message, markers: Sequence[str]) -> bool:
    """Whether an assistant's message stops in the middle of its reasoning."""
    turn = Turn.of(message, markers)
    return bool(
        markers and not turn.closing and (turn.opening or (message.get("reasoning_content") and not turn.answer))
    )
