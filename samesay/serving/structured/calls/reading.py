"""Reads the calls that a grammar has let a model write."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from samesay import json_text
from samesay.decode.constraints import parameters_of
from samesay.model.text.call_formats import ID, ID_PATTERN, NAME, WORDS, CallFormat, Notation
from samesay.serving.structured.calls.kinds import Kind, Parameters, is_of

_WORD = re.compile("|".join(WORDS))


def read_calls(
    form: CallFormat, text: str, functions: Mapping[str, Any], decoder: json.JSONDecoder
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The whole calls in what follows an opening. Raises ValueError at one that is cut short."""
    start = re.escape(form.notation.start) if form.notation else r"\{"
    named, at = re.compile(f"{_any_of(form.heads)}({NAME}){_any_of(form.middles)}(?={start})"), 0
    parameters = functools.cache(lambda name: Parameters(parameters_of(functions[name])))
    while found := named.search(text, at):
        if form.notation is None:
            arguments, at = json_text.raw_decode(text, found.end(), "the call", decoder)
        else:
            reader = _Reader(form.notation, text, found.end(), decoder)
            arguments = reader.object(lambda key, name=found[1]: parameters(name).of_property(key))  # type: ignore[misc]
            at = reader.at
        yield found[1], json_text.check_depth(arguments, "the call")


def _any_of(spellings: Iterable[str]) -> str:
    return f"(?:{'|'.join(ID_PATTERN.join(map(re.escape, x.split(ID))) for x in spellings)})"


class _Reader:
    """Reads arguments in a notation, and moves `at` past them."""

    def __init__(self, notation: Notation, text: str, at: int, decoder: json.JSONDecoder) -> None:
        self._notation, self._text, self.at, self._decoder = notation, text, at, decoder

    def object(self, kinds_of: Callable[[str], list[Kind]]) -> dict[str, Any]:
        notation, fields = self._notation, {}
        self._skip(notation.start)
        while not self._skip(notation.end):
            self._skip(notation.between)
            self._skip(notation.before_key)
            key = self._until(notation.after_key)
            fields[key] = self._unquoted(kinds_of(key)) if notation.quote == "" else self._value()
        return fields

    def _value(self) -> Any:
        notation = self._notation
        if notation.quote and self._skip(notation.quote):
            return self._until(notation.quote)
        if notation.nests and self._text.startswith(notation.start, self.at):
            return self.object(lambda _: [])
        if notation.nests and self._skip("["):
            items = []
            while not self._skip("]"):
                self._skip(notation.between)
                items.append(self._value())
            return items
        if word := _WORD.match(self._text, self.at):
            self.at = word.end()
            return WORDS[word[0]]
        value, self.at = json_text.raw_decode(self._text, self.at, "the call", self._decoder)
        return value

    def _unquoted(self, kinds: list[Kind]) -> Any:
        """A value that only its schema can tell from a string. Where both would fit, it is not the string."""
        start, after = self.at, self._notation.after_value
        strings, others = ([x for x in kinds if (x["type"] == "string") == wanted] for wanted in (True, False))
        with contextlib.suppress(*[ValueError] * bool(strings)):
            value = self._value() if others else None
            is_listed = any(self._text[start : self.at] in kind.get("enum", ()) for kind in strings)
            fits = any(is_of(value, x["type"]) and value in x.get("enum", [value]) for x in others)
            if (not strings or (fits and not is_listed)) and self._skip(after):
                return value
        self.at = start
        before, mark, rest = after.partition(self._notation.string_end)
        return self._until(mark + rest).removesuffix(before)

    def _skip(self, expected: str) -> bool:
        if found := self._text.startswith(expected, self.at):
            self.at += len(expected)
        return found

    def _until(self, mark: str) -> str:
        if (end := self._text.find(mark, start := self.at)) < 0:
            raise ValueError("the call is cut short")
        self.at = end + len(mark)
        return self._text[start:end]
