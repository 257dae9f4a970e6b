"""How models write tool calls. The grammar of a call, its reader and its writer all follow these. So do records."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from samesay.errors import InputError
from samesay.model.text.thinking import HARMONY, names_in

NAME = r"[A-Za-z0-9_.\-]{1,128}"
ID, ID_PATTERN = "{id}", "[A-Za-z0-9]{9}"  # the place for a call's id in a format, and what Mistral's templates take
WORDS = {"True": True, "False": False, "None": None}  # which some templates write for a value, and their models too


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Notation(NamedTuple):
    """Arguments that are not JSON: `start`, then `before_key KEY after_key VALUE after_value` for each, then `end`."""

    start: str
    after_key: str
    between: str
    end: str
    before_key: str = ""
    after_value: str = ""
    quote: str | None = None  # on both sides of a string, which has no escapes. With None, strings are JSON's.
    nests: bool = False  # the objects and lists inside are in this notation too, and otherwise JSON

    @property
    def string_end(self) -> str:
        """What a string cannot hold, if it has no escapes."""
        return self.quote or self.after_value.strip()

    def write(self, arguments: Mapping[str, Any]) -> str:
        each = (f"{self.before_key}{k}{self.after_key}{self._value(x)}{self.after_value}" for k, x in arguments.items())
        return self.start + self.between.join(each) + self.end

    def _value(self, value: Any) -> str:
        if isinstance(value, str) and self.quote is not None:
            return self.quote + value + self.quote
        if isinstance(value, list) and self.nests:
            return f"[{self.between.join(map(self._value, value))}]"
        return self.write(value) if isinstance(value, Mapping) and self.nests else dumps(value)


class CallFormat(NamedTuple):
    """Calls are: an opening, a lead, then `head NAME middle ARGUMENTS tail` with separators between, and the ending.

    Where a part has several spellings, a model may use any, and samesay writes the first.
    """

    signs: tuple[str, ...]  # all of which are in a chat template that asks for it
    openings: tuple[str, ...]
    heads: tuple[str, ...]
    middles: tuple[str, ...]
    tails: tuple[str, ...]
    separator: str | None  # None if there can be only one
    leads: tuple[str, ...] = ("",)
    ending: str = ""
    notation: Notation | None = None  # of the arguments. None is JSON.
    after_text: bool = True  # False if an opening counts only at the start of an answer
    other_openings: tuple[str, ...] = ()  # which are understood, but never asked of a model
    bare: str = ""  # how every head starts, if a call may be the whole answer and have no opening
    linked: bool = False  # its templates want an id on each past call, and that and the tool's name on its result
    markers: tuple[str, ...] = ()  # of the reasoning, if calls cannot be found without them

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        head, middle, tail = self.heads[0], self.middles[0], self.tails[0]
        each = (f"{head}{call['name']}{middle}{self._arguments(call['arguments'])}{tail}" for call in calls)
        opening = "" if self.bare else self.openings[0]
        return opening + self.leads[0] + (self.separator or "\n").join(each) + self.ending

    def _arguments(self, given: Mapping[str, Any] | str) -> str:
        if self.notation is None:
            return given if isinstance(given, str) else dumps(given)
        return self.notation.write({"arguments": given} if isinstance(given, str) else given)


def _gemma(opening: str, closing: str, quote: str) -> CallFormat:
    notation = Notation("{", ":", ",", "}", quote=quote, nests=True)
    return CallFormat((opening,), (opening,), ("call:",), ("",), (closing,), opening, notation=notation, linked=True)


_HEAD, _MIDDLE = ('{"name": "',), ('", "arguments": ',)
_LIST = CallFormat((), (), _HEAD, _MIDDLE, ("}",), ", ", ("[", " ["), "]")
_JSON_TYPES = " <|constrain|>json", "<|constrain|>json", " json", ""

# A template asks for the first whose signs it has.
CALL_FORMATS = {
    "qwen3-coder": CallFormat(
        ("<tool_call>", "<function=", "<parameter="),
        ("<tool_call>",),
        ("<function=",),
        (">\n",),
        ("\n</tool_call>",),
        "\n<tool_call>\n",
        leads=("\n",),
        notation=Notation("", ">\n", "", "</function>", "<parameter=", "\n</parameter>\n", quote=""),
    ),
    "mistral-args": CallFormat(
        ("[TOOL_CALLS]", "[ARGS]"),
        ("[TOOL_CALLS]",),
        ("",),
        ("[ARGS]", f"[CALL_ID]{ID}[ARGS]"),
        ("",),
        "[TOOL_CALLS]",
        linked=True,
    ),
    "mistral": _LIST._replace(
        signs=("[TOOL_CALLS]",), openings=("[TOOL_CALLS]",), tails=("}", f', "id": "{ID}"}}'), linked=True
    ),
    "hermes": CallFormat(
        ("<tool_call>",), ("<tool_call>",), _HEAD, _MIDDLE, ("}\n</tool_call>",), "\n<tool_call>\n", leads=("\n",)
    ),
    "llama": CallFormat(
        ('"parameters": ', "ipython"),
        ("<|python_tag|>",),
        (*_HEAD, '{"name":"', '{"type": "function", "name": "', '{"type": "function", "function": "'),
        ('", "parameters": ', '","parameters":'),
        ("}",),
        None,
        bare='{"',
    ),
    "gemma4": _gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    "functiongemma": _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    "phi4-mini": _LIST._replace(signs=("<|/tool|>",), openings=("<|tool_call|>",), ending="]<|/tool_call|>"),
    "granite": _LIST._replace(signs=("<|tool_call|>",), openings=("<|tool_call|>",), other_openings=("<tool_call>",)),
    "olmo3": CallFormat(
        ("<function_calls>", "<functions>"),
        ("<function_calls>",),
        ("",),
        ("",),
        ("",),
        "\n",
        ending="</function_calls>",
        notation=Notation("(", "=", ", ", ")"),
    ),
    # A call is a message, and the tool's name may stand before its channel or after it.
    "harmony": CallFormat(
        ("<|channel|>", "<|call|>"),
        ("<|channel|>commentary to=",),
        ("functions.",),
        tuple(f"{channel}{kind}<|message|>" for channel in ("", "<|channel|>commentary") for kind in _JSON_TYPES),
        ("",),
        None,
        after_text=False,
        other_openings=("to=", "<|channel|>analysis to="),
        markers=HARMONY.markers,
    ),
}
FORMAT_NAMES = tuple(sorted(CALL_FORMATS))  # for users
# What two of those names meant in records before version 3.
CALL_FORMATS["mistral-old"] = CALL_FORMATS["mistral"]._replace(tails=("}",))
CALL_FORMATS["llama-old"] = CallFormat(
    (), ('{"name":', '<|python_tag|>{"name":'), (' "',), ('", "parameters": ',), ("}",), None, after_text=False
)

_UNKNOWN_SIGNS = "<arg_key>", "<invoke", "<function="  # of other forms that use the same tags
_EXAMPLE = [{"name": "f", "arguments": {}}]
TAGS = {
    "<tool_response>",
    "</tool_response>",
    "<tools>",
    "</tools>",
    *(name for form in CALL_FORMATS.values() for name in names_in(form.write(_EXAMPLE))),
    *(form.notation.quote for form in CALL_FORMATS.values() if form.notation and form.notation.quote),
}


def format_in(template: str) -> str | None:
    """The name of the format of calls that a template asks for, if it is one of `CALL_FORMATS`."""
    others = {sign for sign in _UNKNOWN_SIGNS if sign in template}
    fitting = (x for x, form in CALL_FORMATS.items() if form.signs and all(sign in template for sign in form.signs))
    return next((name for name in fitting if others <= set(CALL_FORMATS[name].signs)), None)


def check_tool_format(name: Any) -> str | None:
    if name not in (None, *CALL_FORMATS):
        raise InputError(f"tool_format must be one of {', '.join(FORMAT_NAMES)}, but is {name!r:.80}")
    return name
