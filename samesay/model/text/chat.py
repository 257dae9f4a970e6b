"""Chat templates, run in Jinja's sandbox with the helpers that Hugging Face templates expect."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser

from samesay import json_text, sandbox
from samesay.errors import CheckpointError, InputError
from samesay.model.text import tools

Message = Mapping[str, Any]
_PROBE = "samesay_probe"
_GREETING = {"role": "user", "content": "Hi"}


class Template:
    """A checkpoint's chat template. `for_tools` is one that some have for chats with tools."""

    def __init__(self, text: str, for_tools: str | None, special_tokens: Mapping[str, str], file: str) -> None:
        self.text, self.for_tools, self._special_tokens, self._file = text, for_tools, special_tokens, file

    @property
    def tool_format(self) -> str | None:
        """The format in which the template asks for tool calls. None if samesay does not know it."""
        return tools.format_in(self.for_tools or self.text) if self._shows_tools else "hermes"

    def render(
        self,
        messages: Sequence[Message],
        offered: Sequence[Any],
        tool_format: str | None,
        now: datetime.datetime | None,
        *,
        reply: bool,
    ) -> str:
        """The conversation as text. If a `reply` is to follow, it runs up to where that begins.

        Tools, calls and results that the template would pass over are written into the messages' own text.
        """
        json_text.check_depth(offered, "the list of tools")
        plain = [check_message(message, number) for number, message in enumerate(messages)]
        has_tools = bool(offered) or any("tool_calls" in message for message in plain)
        if has_tools:
            form = tools.CALL_FORMATS[tool_format or self.tool_format or "hermes"]
            plain = plain if self._shows_calls else tools.with_calls_as_text(plain, form)
            if not self._shows_tools:
                plain = tools.with_results_as_text(plain)
                if offered:
                    plain = tools.with_tools_as_text(plain, offered, form, has_system=self._shows_system)
        return self._run(self.for_tools if has_tools else None, plain, offered, now, reply=reply)

    @functools.cached_property
    def _shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": _PROBE, "description": "", "parameters": parameters}
        return self._shows([_GREETING], [{"type": "function", "function": function}])

    @functools.cached_property
    def _shows_calls(self) -> bool:
        call = tools.check_call({"id": "0" * 9, "name": _PROBE}, 1)
        return self._shows([_GREETING, {"role": "assistant", "content": "", "tool_calls": [call]}])

    @functools.cached_property
    def _shows_system(self) -> bool:
        return self._shows([{"role": "system", "content": _PROBE}, _GREETING])

    def _shows(self, messages: Sequence[Message], offered: Sequence[Any] = ()) -> bool:
        try:
            return _PROBE in self._run(self.for_tools, messages, offered, None, reply=False)
        except InputError:
            return False

    def _run(
        self,
        text: str | None,
        messages: Sequence[Message],
        offered: Sequence[Any],
        now: datetime.datetime | None,
        *,
        reply: bool,
    ) -> str:
        compiled = _compile(text or self.text, self._file)
        given: dict[str, Any] = {"messages": messages, "tools": list(offered) or None, "documents": None}
        given |= {**self._special_tokens, "add_generation_prompt": reply, "raise_exception": _refuse}
        given["strftime_now"] = (now or datetime.datetime.now()).strftime
        try:
            return sandbox.render(compiled, given, characters=len(repr([messages, offered])), items=len(messages))
        except sandbox.OverLimit as error:
            raise InputError(f"the chat template in {self._file} {error}") from None
        except Exception as error:  # a template is a program, and may fail in any way
            raise InputError(f"the chat template refused these messages: {error}") from error


def check_message(message: object, number: int) -> dict[str, Any]:
    """A copy of a message, in the form that templates expect."""
    json_text.check_depth(message, f"message {number}")
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise InputError(f"message {number} must be like {{'role': 'user', 'content': 'Hi'}}, but is {message!r:.80}")
    plain = dict(message)
    if calls := plain.pop("tool_calls", None):
        checked = [tools.check_call(call, number) for call in (calls if isinstance(calls, list | tuple) else [calls])]
        plain |= {"content": "" if plain.get("content") is None else plain["content"], "tool_calls": checked}
    if not isinstance(plain.get("content"), str):
        raise InputError(f"the content of message {number} must be a string, but is {plain.get('content')!r:.80}")
    return plain


def check_template_args(given: Any) -> str | None:
    """A template's arguments as JSON text, or None if there are none."""
    values = json_text.loads(given, "template_args") if isinstance(given, str) else given
    if values is None:
        return None
    if not isinstance(values, Mapping) or not all(isinstance(name, str) and name.isidentifier() for name in values):
        raise InputError(
            f'template_args must map names to values, as in {{"enable_thinking": false}}, but is {given!r:.80}'
        )
    try:
        text = json.dumps(dict(sorted(values.items())), ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"template_args cannot be written as JSON: {error}") from None
    return text if values else None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for trainers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compile(template: str, file: str) -> jinja2.Template:
    filters = {"tojson": functools.partial(json.dumps, ensure_ascii=False)}  # Jinja's own escapes HTML
    try:
        return sandbox.compile_template(template, [jinja2.ext.loopcontrols, _GenerationTag], filters)
    except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:  # Python has limits of its own
        raise CheckpointError(f"{file}: the chat template is not valid: {error}") from error
