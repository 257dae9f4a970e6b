"""Chat templates, run in Jinja's sandbox with the helpers that Hugging Face templates expect."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from samesay.errors import CheckpointError, InputError

Message = Mapping[str, Any]


def render(
    template: str,
    messages: Sequence[Message],
    special_tokens: Mapping[str, str],
    now: datetime.datetime | None,
    *,
    reply: bool,
) -> str:
    """The conversation as text. If a `reply` is to follow, it runs up to where that begins."""
    plain = [check_message(message, number) for number, message in enumerate(messages)]
    compiled = _compile(template)
    try:
        given = {"tools": None, "documents": None, "strftime_now": (now or datetime.datetime.now()).strftime}
        return compiled.render(messages=plain, add_generation_prompt=reply, **given, **special_tokens)
    except Exception as error:  # a template is a program, and may fail in any way
        raise InputError(f"the chat template refused these messages: {error}") from error


def check_message(message: object, number: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise InputError(f"message {number} must be like {{'role': 'user', 'content': 'Hi'}}, but is {message!r:.80}")
    if not isinstance(message.get("content"), str):
        raise InputError(f"the content of message {number} must be a string, but is {message.get('content')!r:.80}")
    return dict(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for trainers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    environment.globals["raise_exception"] = _refuse
    try:
        return environment.from_string(template)
    except jinja2.TemplateError as error:
        raise CheckpointError(f"the model's chat template is not valid: {error}") from error
