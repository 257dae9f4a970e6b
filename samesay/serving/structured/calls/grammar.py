"""The grammar of tool calls in a format. Records depend on how it is written."""

import copy
import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

from samesay.decode.constraints import AUTO, REQUIRED, functions_of, parameters_of
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.model.text.call_formats import CALL_FORMATS, ID, ID_PATTERN, WORDS, Notation
from samesay.serving.structured.calls.kinds import Kind, Parameters, is_of, unlisted
from samesay.serving.structured.grammars import Prepare, lark, quoted
from samesay.serving.structured.schemas import patterns
from samesay.serving.structured.schemas.dialects import Schema
from samesay.serving.structured.vocabulary import Vocabulary

_MOST_TRACKED = 64  # properties, which is how many bits a rule's parameter has
_ANY = "/(?s:.*)/"
_KEY = r"/[\w$@#.\-\/]([\w$@#.\-\/ ]*)/"  # of a property that the schema does not list
_DATE = "[0-9]{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|3[01])"
_TIME = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"
_SHAPES = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}
_SHAPES["uuid"] = "-".join(f"[0-9a-fA-F]{{{count}}}" for count in (8, 4, 4, 4, 12))


def of_calls(sampling: Sampling, vocabulary: Vocabulary, prepare: Prepare) -> str:
    """The grammar of tool calls, from just after the marker that opens them."""
    form, functions = CALL_FORMATS[sampling.tool_format or ""], functions_of(sampling.tools)
    named, literal = sampling.tool_choice not in (AUTO, REQUIRED), functools.cache(lambda x: _literal(vocabulary, x))
    rules: list[str] = []
    # Even a grammar that allows the same texts may have other limits, so a lone head stays joined to each name.
    heads, joined = (form.heads, "") if len(form.heads) > 1 else (("",), form.heads[0])

    def either(spellings: Iterable[str]) -> str:
        options = [f" /{ID_PATTERN}/ ".join(map(literal, spelling.split(ID))) for spelling in spellings]
        return f"({' | '.join(options)})" if any(options) else ""

    def call(name: str) -> str:
        start, schema = either(joined + name + middle for middle in form.middles), parameters_of(functions[name])
        if form.notation is None:
            return f"{start} %json {json.dumps(prepare(schema, True))}"
        prepare(copy.deepcopy(schema), True)  # for its limits, and so that the parser gets room for its properties
        try:
            return f"{start} {_Arguments(form.notation, Parameters(schema), literal, prepare, rules).whole()}"
        except RecursionError:
            raise InputError(f"the tool {name} cannot be used: its parts are nested too deeply") from None
        except InputError as error:
            raise InputError(f"the tool {name} cannot be used in {sampling.tool_format}'s format: {error}") from None

    more = "" if named or form.separator is None else f"({literal(form.separator)} call)*"
    calls = " | ".join(map(call, [sampling.tool_choice] if named else functions))
    start = f"start: {either(form.leads)} call {more} {literal(form.ending)}"
    return lark("\n".join([start, f"call: {either(heads)} ({calls}) {either(form.tails)}", *rules]))


def _literal(vocabulary: Vocabulary, text: str) -> str:
    """A format's own text, in which the name of a special token is that token."""
    parts, plain = [], b""
    for token in vocabulary.spell(text.encode(), special=True):
        if token in vocabulary.special:
            parts += [quoted(plain.decode()), f"<[{token}]>"]
        plain = b"" if token in vocabulary.special else plain + vocabulary.bytes[token]
    return " ".join(part for part in [*parts, quoted(plain.decode())] if part != '""')


class _Arguments:
    """Writes the rules for one tool's arguments in a notation, and adds them to `rules`."""

    def __init__(
        self,
        notation: Notation,
        parameters: Parameters,
        literal: Callable[[str], str],
        prepare: Prepare,
        rules: list[str],
    ) -> None:
        self._notation, self._parameters, self._literal = notation, parameters, literal
        self._prepare, self._rules = prepare, rules
        self._values: dict[str, str] = {}  # the name of each schema's rule

    def whole(self) -> str:
        return self._one_of(self._object(kind, is_top=True) for kind in self._parameters.objects)

    def _one_of(self, options: Iterable[str]) -> str:
        if not (usable := list(dict.fromkeys(filter(None, options)))):
            raise InputError("it has a part that nothing fits")
        return f"({' | '.join(usable)})"

    def _rule(self, prefix: str, body: Callable[[str], str]) -> str:
        """Adds a rule, or with a prefix in capitals a terminal. `body` is given its name, and gives what follows."""
        self._rules.append("")
        name = f"{prefix}{(at := len(self._rules) - 1)}"
        self._rules[at] = name + body(name)
        return name

    def _object(self, kind: Kind, *, is_top: bool = False) -> str:
        """Properties come in any order, since these models do not keep to the schema's. Each comes once."""
        notation, listed, required = self._notation, kind.get("properties", {}), kind.get("required", [])
        schemas = {name: listed.get(name, unlisted(kind)) for name in [*required, *listed]}
        if not all(self._parameters.kinds(schemas[name]) for name in required):
            return ""
        pairs = [f"{self._key(name)} {self._value(x)}" for name, x in schemas.items() if self._parameters.kinds(x)]
        tracked, needed = min(len(pairs), _MOST_TRACKED), min(len(required), _MOST_TRACKED)
        says_more = not kind.keys().isdisjoint(("additionalProperties", "patternProperties"))
        is_closed = (listed or (is_top and "properties" in kind)) and not says_more
        if not is_closed and self._parameters.kinds(unlisted(kind)):
            pairs.append(f"{self._other_key(schemas)} {self._value(unlisted(kind))}")
        start, between, end = map(self._literal, (notation.start, notation.between, notation.end))
        if not pairs:
            return f"{start} {end}"

        def rest(gap: str, then: str) -> str:
            """The pairs that are left, after those whose bits are set."""
            options = [f'""{f" %if is_ones([0:{needed}])" * bool(needed)}']
            options += [f"{gap} {x} {then}::set_bit({at}) %if bit_clear({at})" for at, x in enumerate(pairs[:tracked])]
            return "::_ : " + " | ".join(options + [f"{gap} {x} {then}::_" for x in pairs[tracked:]])

        if not tracked:
            return f"{start} ({pairs[0]} ({between} {pairs[0]})*)? {end}"
        later = self._rule("later", lambda name: rest(between, name))
        return f"{start} {self._rule('first', lambda _: rest('', later)) if between else later}::0 {end}"

    def _key(self, name: str) -> str:
        notation = self._notation
        if notation.after_key in name or (notation.before_key + name).startswith(
            (notation.end, notation.between or "\0")
        ):
            raise InputError(f"its property {name!r:.80} cannot be written there; rename it")
        return quoted(notation.before_key + name + notation.after_key)

    def _other_key(self, names: Iterable[str]) -> str:
        before, after = quoted(self._notation.before_key), quoted(self._notation.after_key)
        others = f" & ~({taken})" if (taken := " | ".join(map(quoted, names))) else ""
        return self._rule("KEY", lambda _: f": {before} ({_KEY}{others}) {after}")

    def _value(self, node: Schema) -> str:
        """The name of the rule for a value, and for what follows it in the notation."""
        if (text := self._parameters.text(node)) not in self._values:

            def body(name: str) -> str:
                self._values[text] = name  # before its parts, which may refer back to it
                return f": {self._one_of(self._spellings(node))}"

            self._rule("value", body)
        return self._values[text]

    def _spellings(self, node: Schema) -> list[str]:
        notation, kinds = self._notation, self._parameters.kinds(node)
        strings = [kind for kind in kinds if kind["type"] == "string" and notation.quote is not None]
        if notation.quote == "" and any(not self._limits(kind) for kind in strings):
            kinds = strings  # any text will do, and the reader tells the types apart
        others = [kind for kind in kinds if kind["type"] != "string" or not strings]
        plain = list(map(self._nested, others)) if notation.nests or strings else [self._json(node)]
        for word, value in WORDS.items():
            plain += [quoted(word)] * any(is_of(value, x["type"]) and value in x.get("enum", [value]) for x in others)
        after = self._literal(notation.after_value)
        return [*map(self._string, strings), *(f"{spelling} {after}" for spelling in plain if spelling)]

    def _json(self, node: Schema) -> str:
        return f"%json {json.dumps(self._prepare(self._parameters.alone(node), False))}"

    def _nested(self, kind: Kind) -> str:
        if not self._notation.nests or kind["type"] not in ("array", "object"):
            return self._json(kind)
        if "enum" in kind:
            return self._one_of(self._nested(_only(value)) for value in kind["enum"])
        return self._array(kind) if kind["type"] == "array" else self._object(kind)

    def _array(self, kind: Kind) -> str:
        first, item, comma = kind.get("prefixItems", []), kind.get("items", True), quoted(self._notation.between)
        least, most = int(kind.get("minItems", 0)), kind.get("maxItems")
        first = first or [item]
        for at, node in enumerate([*first, item]):
            if not self._parameters.kinds(node):
                most = at if most is None else min(at, most)
        if most is not None and least > most:
            return ""
        first, rest = first[: most if most is None else int(most)], ""
        if most is None or most > len(first):
            limit = "" if most is None else int(most) - len(first)
            rest = f"({comma} {self._value(item)}){{{max(0, least - len(first))},{limit}}}"
        for at, node in reversed(list(enumerate(first))):
            items = f"({comma * bool(at)} {self._value(node)} {rest}){'?' * (at >= least)}"
            rest = self._rule("items", lambda _, items=items: f": {items}")  # type: ignore[misc]
        return f'"[" {rest} "]"'

    def _limits(self, kind: Kind) -> list[str]:
        """The patterns that a string has to match."""
        import llguidance

        if "enum" in kind:
            return [f"({' | '.join(map(quoted, kind['enum']))})"]
        own: Kind = {x: kind[x] for x in ("type", "pattern", "minLength", "maxLength") if x in kind}
        usable = self._prepare(own, False) if len(own) > 1 else own
        found = [
            patterns.anchored(usable["pattern"]) if "pattern" in usable else None,
            _SHAPES.get(kind.get("format", "")),
        ]
        if usable.keys() & ("minLength", "maxLength"):
            most = int(usable["maxLength"]) if "maxLength" in usable else ""
            found.append(f"(?s:.{{{int(usable.get('minLength', 0))},{most}}})")
        return [f"/{llguidance.regex_to_lark(pattern, 'dw')}/" for pattern in found if pattern]

    def _string(self, kind: Kind) -> str:
        """A string with no escapes. It is one terminal with any text that ends it, since a lexer never goes back."""
        notation, limits = self._notation, self._limits(kind)
        text = f"({' & '.join(limits or [_ANY])} & ~({_ANY} {quoted(notation.string_end)} {_ANY}))"
        if not notation.quote:
            before, mark, rest = notation.after_value.partition(notation.string_end)
            return self._rule("TEXT", lambda _: f": {text} {quoted(before)}{'?' * (not limits)} {quoted(mark + rest)}")
        if (quote := self._literal(notation.quote)) == quoted(notation.quote):
            return self._rule("TEXT", lambda _: f": {quote} {text} {quote}")
        return f"{quote} {self._rule('TEXT', lambda _: f': {text}')} {quote}"


def _only(value: Any) -> Kind:
    """The kind of one list or object."""
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [{"const": x} for x in value], "items": False, "minItems": len(value)}
    properties = {name: {"const": x} for name, x in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
