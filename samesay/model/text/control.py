"""Control tokens, and how their names stay text in what a caller puts into a chat.

A template is a program, so its output does not say who wrote what. The caller's strings therefore go through it with
stand-ins for the characters that begin and end a name, and a name that comes out whole is the template's own.
"""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from samesay.errors import InputError
from samesay.model.text.chat import ChatOptions, Template
from samesay.model.text.messages import Message, Turn

_BARRED = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].+[|\N{FULLWIDTH VERTICAL LINE}]>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")
# Rare ideographs, which no change of case, trimming or repr alters. JSON may escape one.
_STAND_INS = range(0x20000, 0x2A6D7)
_STAND_IN = re.compile(r"[\U00020000-\U0002A6D6]|\\ud8[4-6][0-9a-f]\\{1,2}ud[c-f][0-9a-f]{2}")
# An alias is two of Unicode's noncharacters, which it sets aside for such use, and then a private one.
_ALIAS, _FIRST_ALIAS = "\ufdd0\ufdd1", 0xF0000


class AddedToken(NamedTuple):
    id: int
    special: bool


class Rendered(NamedTuple):
    """A chat's text, in which the caller's characters may be stand-ins."""

    text: str
    originals: Mapping[str, str]  # by stand-in

    @property
    def plain(self) -> str:
        return _replaced(self.text, self.originals)


class ControlTokens:
    """The added tokens that structure a chat: the special ones, and others that look and are used like them.

    Those left are ordinary words that were added to the vocabulary, such as runs of spaces or HTML's tags.
    """

    def __init__(self, added: Mapping[str, AddedToken], template: Template, markers: Collection[str]) -> None:
        def controls(name: str) -> bool:
            used = _BRACKETED.fullmatch(name) and (name in markers or name in template.source)
            return bool(name.strip() and (added[name].special or used or _BARRED.fullmatch(name)))

        names = sorted(filter(controls, added))
        self.ids = frozenset(added[name].id for name in names)
        self.aliases = {name: _ALIAS + chr(_FIRST_ALIAS + index) for index, name in enumerate(names)}
        self._template, self._names = template, re.compile(_any_of(names) if names else "(?!)")
        self._edges = sorted({edge for name in names for edge in _edges(name.strip())})

    def count(self, text: str) -> int:
        """How many names are in a text."""
        return sum(1 for _ in self._names.finditer(text))

    def aliased(self, rendered: Rendered) -> str:
        """The text for a tokenizer that knows control tokens only by their aliases."""
        if _ALIAS in rendered.text:
            raise InputError(
                "a chat that names a control token cannot also hold the noncharacters U+FDD0 U+FDD1; remove them"
            )
        return _replaced(self._names.sub(lambda found: self.aliases[found[0]], rendered.text), rendered.originals)

    def render(self, messages: Sequence[Message], options: ChatOptions) -> Rendered:
        """The chat's text, in which only the template's names are whole."""
        given = repr([messages, options.tools, options.template_args, self._template.source])
        stand_ins = dict(zip(self._edges, _unused(given, len(self._edges)), strict=True))
        originals = {stand_in: edge for edge, stand_in in stand_ins.items()}
        hide = functools.partial(_replaced, changes=stand_ins)
        named = _changed(messages, options, lambda text: hide(text) if self._names.search(text) else text)
        try:
            rendered = self._run(*named, originals)
        except InputError as error:
            raise InputError(_replaced(str(error), originals)) from error.__cause__
        # A name may also form as the template joins or edits strings, so all edges are hidden if it does not mind.
        if (every := _changed(messages, options, hide)) != named:
            with contextlib.suppress(InputError):
                if (thorough := self._run(*every, originals)).plain == rendered.plain:
                    return thorough
        return rendered

    def _run(self, messages: Sequence[Message], options: ChatOptions, originals: Mapping[str, str]) -> Rendered:
        text = self._template.render(messages, options)
        if "ensure_ascii" in self._template.source:
            escapes = {_escaped(x): x if _escaped(edge) == edge else _escaped(edge) for x, edge in originals.items()}
            text = _replaced(text, escapes)
        return Rendered(text, originals)


def _changed(
    messages: Sequence[Message], options: ChatOptions, change: Callable[[str], str]
) -> tuple[list[Message], ChatOptions]:
    """A chat with each of the caller's strings changed. The markers around an assistant's reasoning are not its."""

    def walked(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {walked(key): walked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(walked, value))
        return change(value) if isinstance(value, str) else value

    def content(message: Message) -> str:
        turn = Turn.of(message, options.markers)
        return "".join(turn._replace(reasoning=change(turn.reasoning), answer=change(turn.answer)))

    arguments = {name: walked(value) for name, value in options.template_args.items()}
    changed: list[Message] = [walked({**x, "content": ""}) | {"content": content(x)} for x in messages]
    return changed, options._replace(tools=walked(options.tools), template_args=arguments)


def _edges(name: str) -> list[str]:
    """The characters by which a name is hidden: not letters if it can be helped, since templates look at words."""
    return [edge for edge in (name[0], name[-1]) if not edge.isalnum()] or [name[0]]


def _unused(text: str, count: int) -> list[str]:
    """Stand-ins that are not in the repr of some strings, as they are or escaped."""
    taken = {found[0].replace("\\\\", "\\") for found in _STAND_IN.finditer(text)}
    free = (x for x in map(chr, _STAND_INS) if x not in taken and _escaped(x) not in taken)
    if len(chosen := list(itertools.islice(free, count))) < count:
        raise InputError("the chat has nearly every ideograph from U+20000 to U+2A6D6, and samesay needs a few unused")
    return chosen


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]


def _replaced(text: str, changes: Mapping[str, str]) -> str:
    for old, new in changes.items():
        text = text.replace(old, new)
    return text


def _any_of(names: Iterable[str]) -> str:
    """A pattern for the longest of some sorted names. It is a trie, so a match costs the same however many they are."""
    branches, may_end = [], False
    for first, group in itertools.groupby(names, lambda name: name[:1]):
        if not first:
            may_end = True
            continue
        shared = os.path.commonprefix(alike := list(group))  # noqa: RUF071
        branches.append(re.escape(shared) + _any_of(name[len(shared) :] for name in alike))
    return f"(?:{'|'.join(branches)}){'?' * may_end}" if branches else ""
