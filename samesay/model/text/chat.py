"""Chat templates, run in Jinja's sandbox with the helpers that Hugging Face templates expect."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser

from samesay import json_text, sandbox
from samesay.errors import CheckpointError, InputError
from samesay.model.text import thinking, tools
from samesay.model.text.call_formats import CALL_FORMATS, format_in
from samesay.model.text.messages import Message, Turn, is_reasoning

_PROBE = "samesay_probe"
_GREETING = {"role": "user", "content": "Hi"}
_PROBING = {"role": "user", "content": _PROBE}
_END = "SamesayContinuesHere"  # follows a message that is to be continued, and shows where to cut
_SUPPLIED = "messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"


class ChatOptions(NamedTuple):
    """All but the messages that decides a chat's tokens. `Sampling` describes those that it has too."""

    now: datetime.datetime  # for a template that shows the date
    tools: Sequence[Any] = ()
    tool_format: str | None = None
    reply: bool = True  # the text runs up to where the assistant's next words begin
    continue_final_message: bool = False
    template_args: Mapping[str, Any] = {}
    allow_control_tokens: bool = False
    markers: Sequence[str] = ()  # around the reasoning


class Template:
    """A checkpoint's chat template. `for_tools` is one that some have for chats with tools."""

    def __init__(self, text: str, for_tools: str | None, special_tokens: Mapping[str, str], file: str) -> None:
        self.text, self.for_tools, self._special_tokens, self._file = text, for_tools, special_tokens, file
        self.source = text + (for_tools or "")

    @functools.cached_property
    def tool_format(self) -> str | None:
        """The format in which the template asks for tool calls. None if samesay does not know it."""
        return format_in(self.for_tools or self.text) if self._shows_tools or self._shows_tools_of_system else "hermes"

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        """Checked messages as text."""
        self._check_arguments(options.template_args)
        if not options.continue_final_message:
            return self._whole(messages, options)
        *earlier, last = _check_begun(messages)
        if is_reasoning(last, options.markers):
            return _with_reasoning(self._whole(earlier, options._replace(reply=True)), last, options.markers)
        # As transformers does. If the template trims the space after the mark, it would trim the message too.
        marked = {**last, "content": f"{last['content']}{_END} "}
        text, found, rest = self._whole([*earlier, marked], options._replace(reply=False)).rpartition(_END)
        if not found:
            raise InputError("continue_final_message cannot be used: the chat template leaves out the last message")
        return text if rest.startswith(" ") or not last["content"].strip() else text.rstrip()

    def _whole(self, messages: Sequence[Message], options: ChatOptions) -> str:
        plain = [{**message, "role": self._roles.get(message["role"], message["role"])} for message in messages]
        style = thinking.of_markers(options.markers)
        plain = [_as_template_has_reasoning(x, style) if "reasoning_content" in x else x for x in plain]
        has_tools = bool(options.tools) or any("tool_calls" in message for message in plain)
        if has_tools or (any(message["role"] == "tool" for message in plain) and self._alternates):
            plain = self._with_tools(plain, options)
        if options.tools and self._shows_tools and not self._shows_bare_tools:
            options = options._replace(tools=list(map(tools.described, options.tools)))
        return self._run(self.for_tools if has_tools else None, plain, options)

    def _with_tools(self, plain: tools.Messages, options: ChatOptions) -> tools.Messages:
        """Tools, calls and results that the template would pass over are written into the messages' own text."""
        form = CALL_FORMATS[options.tool_format or self.tool_format or "hermes"]
        own = CALL_FORMATS.get(self.tool_format or "", form)
        if own.linked:
            plain = tools.with_results_linked(plain)
        if own.separator is None:
            plain = tools.with_one_call_a_turn(plain)
        if not self._shows_calls:
            plain = tools.with_calls_as_text(plain, form)
        elif not self._shows_unread_arguments:
            plain = tools.with_arguments_as_objects(plain)
        if self._shows_tools:
            return tools.with_results_answered(plain) if self._wants_results_answered else plain
        if self._shows_tools_of_system:
            return tools.with_tools_in_system(plain, options.tools) if options.tools else plain
        plain = tools.with_results_as_text(plain, alternating=self._alternates)
        if options.tools:
            plain = tools.with_tools_as_text(plain, options.tools, form, has_system=self._shows_system)
        return plain

    def reads(self, variable: str) -> bool:
        return variable in self._variables[0]

    def _check_arguments(self, arguments: Mapping[str, Any]) -> None:
        for name in arguments:
            if name in _SUPPLIED or name in self._special_tokens:
                raise InputError(f"template_args cannot set {name}, which samesay gives the template itself")
            read, defined = self._variables
            if name not in read:
                others = read - defined - {*_SUPPLIED, *self._special_tokens, "dict", "loop", "namespace", "range"}
                raise InputError(
                    f"template_args has {name!r:.80}, which this model's chat template never reads; "
                    f"it takes {', '.join(sorted(others)) or 'no arguments':.300}"
                )

    @functools.cached_property
    def _variables(self) -> tuple[set[str], set[str]]:
        """The names that the template reads, and those that it defines."""
        trees = [_compile(x, self._file).environment.parse(x) for x in filter(None, [self.text, self.for_tools])]
        names = [node for tree in trees for node in tree.find_all(jinja2.nodes.Name)]
        macros = {node.name for tree in trees for node in tree.find_all(jinja2.nodes.Macro)}
        return {x.name for x in names if x.ctx == "load"}, {x.name for x in names if x.ctx != "load"} | macros

    @functools.cached_property
    def _roles(self) -> dict[str, str]:
        """The usual name for each of OpenAI's roles that the template does not test for."""
        known = {"developer": r"""['"]developer['"]""", "function": r"""role['"\]\s]*==\s*['"]function['"]"""}
        usual = {"developer": "system", "function": "tool"}
        return {role: usual[role] for role, pattern in known.items() if not re.search(pattern, self.source)}

    @functools.cached_property
    def _shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": _PROBE, "description": "", "parameters": parameters}
        return self._shows([_GREETING], [{"type": "function", "function": function}])

    @functools.cached_property
    def _shows_bare_tools(self) -> bool:
        return self._shows([_GREETING], [{"type": "function", "function": {"name": _PROBE}}])

    @functools.cached_property
    def _shows_tools_of_system(self) -> bool:
        return self._shows([{"role": "system", "content": "", "tools": _PROBE}, _GREETING])

    @functools.cached_property
    def _alternates(self) -> bool:
        """Whether it refuses two messages from the user in a row."""
        return not self._shows([_GREETING, _PROBING])

    @functools.cached_property
    def _wants_results_answered(self) -> bool:
        turn = {"role": "assistant", "content": "", "tool_calls": [tools.check_call({"name": "f"}, 1)]}
        chat = tools.with_results_linked([_GREETING, turn, {"role": "tool", "content": "1"}, _PROBING])
        return not self._shows(chat) and self._shows(tools.with_results_answered(chat))

    @functools.cached_property
    def _shows_calls(self) -> bool:
        return self._shows_call({"name": _PROBE})

    @functools.cached_property
    def _shows_unread_arguments(self) -> bool:
        return self._shows_call({"name": "f", "arguments": _PROBE})

    @functools.cached_property
    def _shows_system(self) -> bool:
        return self._shows([{"role": "system", "content": _PROBE}, _GREETING])

    def _shows_call(self, function: Mapping[str, Any]) -> bool:
        call = tools.check_call({"id": "0" * 9, **function}, 1)
        return self._shows([_GREETING, {"role": "assistant", "content": "", "tool_calls": [call]}])

    def _shows(self, messages: Sequence[Message], offered: Sequence[Any] = ()) -> bool:
        try:
            return _PROBE in self._run(
                self.for_tools, messages, ChatOptions(datetime.datetime.now(), offered, reply=False)
            )
        except InputError:
            return False

    def _run(self, text: str | None, messages: Sequence[Message], options: ChatOptions) -> str:
        compiled = _compile(text or self.text, self._file)
        given: dict[str, Any] = {"documents": None, **options.template_args, **self._special_tokens}
        given |= {"messages": messages, "tools": list(options.tools) or None, "add_generation_prompt": options.reply}
        given |= {"raise_exception": _refuse, "strftime_now": options.now.strftime}
        characters = len(repr([messages, options.tools, *options.template_args.values()]))
        try:
            return sandbox.render(compiled, given, characters=characters, items=len(messages))
        except sandbox.OverLimit as error:
            raise InputError(f"the chat template in {self._file} {error}") from None
        except Exception as error:  # a template is a program, and may fail in any way
            raise InputError(f"the chat template refused these messages: {error}") from error


def _check_begun(messages: Sequence[Message]) -> Sequence[Message]:
    """Returns a chat, unless its last message cannot be continued."""
    if not messages or messages[-1]["role"] != "assistant":
        last = f"the role {messages[-1]['role']!r:.40}" if messages else "nothing"
        raise InputError(f"continue_final_message needs a chat that ends with the assistant's message, not with {last}")
    if "tool_calls" in messages[-1]:
        raise InputError("continue_final_message cannot go on with a message that has tool_calls; add their results")
    return messages


def _as_template_has_reasoning(message: dict[str, Any], style: thinking.Thinking) -> dict[str, Any]:
    reasoning = message["reasoning_content"].strip(style.padding)
    if style.headers and "tool_calls" in message and message["content"]:  # such a turn has one place for both
        return message | {"content": "\n\n".join(filter(None, [reasoning, message["content"]]))}
    return message | {style.field: reasoning}


def _with_reasoning(prompt: str, message: Message, markers: Sequence[str]) -> str:
    """A prompt and the reasoning that its reply begins with. A template would close that, or drop it."""
    head, opened, space = prompt.rpartition(markers[0])
    is_open = bool(opened) and not space.strip()
    if Turn.of(message, markers).opening:
        return (head if is_open else prompt) + message["content"]
    return prompt + ("" if is_open else markers[0]) + message["reasoning_content"]


def check_template_args(given: Any) -> str | None:
    """A template's arguments as JSON text, or None if there are none."""
    read = json_text.loads if isinstance(given, str) else json_text.check_depth
    values = read(given, "template_args")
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
