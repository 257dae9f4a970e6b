"""What differs between two records, and how to give the first one thing from the second."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from samesay.decode.sampling import CONSTRAINTS, Sampling
from samesay.lab.wording import quoted, visible
from samesay.model.checkpoints.fingerprints import unrounded_part
from samesay.serving.outputs import setups
from samesay.serving.outputs.records import Record

Model = Mapping[str, Any]  # as in a record
Convert = Callable[[Model, Model], str | None]  # names the first's weights in the second's formats, if it can

ROUNDING = "dtype", "quant", "recipe"  # what turns a checkpoint into the weights that a model holds
_CONTEXT = ("longrope_context",)  # it chooses RoPE's angles, and so is in the weights' name too
_WEIGHTS = "weights", "family", "tokenizer", "end_tokens"
_BACKEND = "kernels", "device", "system", "mesh"
_TOOLS = "tools", "tool_choice", "tool_format"
# A setting that means nothing without another goes with it.
_TOGETHER: tuple[tuple[str, ...], ...] = (
    ("mirostat_tau", "mirostat_eta"),
    ("beams", "length_penalty"),
    ("thinking_budget", "thinking_markers"),
)
_TOGETHER += ((*sorted(CONSTRAINTS), "leading_space"),)  # and there can be only one constraint
_APART = {"seed", "first_sample", "n", "truncate", "adapter", "processors", "guard", *_TOOLS}


class Recipe(NamedTuple):
    """All that it takes to draw a reply."""

    model: Mapping[str, Any]
    parts: tuple[tuple[int, ...], ...]  # of the prompt: a chat's opening, history and last turn, or else all of it
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, record: Record, *, in_parts: bool) -> "Recipe":
        tokens, chat = record.request.tokens, record.request.chat
        cuts = (chat.history_start, chat.turn_start) if chat and in_parts else (0, 0)
        settings = {x.name: getattr(record.request.sampling, x.name) for x in dataclasses.fields(Sampling)}
        return cls(record.origin.model, (tokens[: cuts[0]], tokens[cuts[0] : cuts[1]], tokens[cuts[1] :]), settings)

    @property
    def tokens(self) -> list[int]:
        return [token for part in self.parts for token in part]


class Change(NamedTuple):
    kind: str
    detail: str
    made: Recipe | None  # the first record's, with this from the second. None if no request can choose it.


def recipes(a: Record, b: Record) -> tuple[Recipe, Recipe]:
    in_parts = bool(a.request.chat and b.request.chat)
    return Recipe.of(a, in_parts=in_parts), Recipe.of(b, in_parts=in_parts)


def changes(a: Record, b: Record, decode: Callable[[Any], str] | None, convert: Convert) -> Iterator[Change]:
    first, second = recipes(a, b)
    groups: list[tuple[str, tuple[str, ...]]] = [("seed", ("seed", "first_sample"))]
    groups += [("settings", names) for names in _TOGETHER]
    groups += [("settings", (x,)) for x in first.settings if x not in _APART and not any(x in g for g in _TOGETHER)]
    for kind, names in groups:
        if detail := _told(names, first.settings, second.settings):
            yield Change(kind, detail, first._replace(settings=_taking(names, first.settings, second.settings)))
    callbacks = [{"processors": list(x.processors), "guard": x.guard} for x in (a, b)]
    if detail := _told(("processors", "guard"), *callbacks):
        yield Change("settings", detail, None)
    if a.origin.model.get("tokenizer") == b.origin.model.get("tokenizer"):  # or the tokens cannot be compared
        yield from _of_the_prompt(a, b, decode)
    yield from _of_the_model(first, second, convert)
    yield from _of_the_setup(a.origin.setup, b.origin.setup)


def noted(a: Record, b: Record) -> str:
    """Says how the set-ups differ in what does not decide the bits."""
    first, second = setups.noted(a.origin.setup, b.origin.setup)
    return _told(tuple(first), first, second)


def _of_the_model(first: Recipe, second: Recipe, convert: Convert) -> Iterator[Change]:
    a, b = first.model, second.model
    a_as_b, b_as_a = _exchanged(a, b, convert)

    def made(names: tuple[str, ...], weights: str | None) -> Recipe | None:
        return None if weights is None else first._replace(model=_taking(names, a, b) | {"weights": weights})

    alike = {"weights": b_as_a == a.get("weights"), "family": not (a.get("family") and b.get("family"))}
    if detail := _told(tuple(name for name in _WEIGHTS if not alike.get(name)), a, b):
        if (unrounded_part(a.get("weights")) is None) != (unrounded_part(b.get("weights")) is None):
            detail += "; samesay 0.1.0 named weights in another way, so only their model can tell if they are the same"
        if (other := made(_WEIGHTS, b_as_a)) and "tokenizer" in detail:
            other = other._replace(parts=second.parts)
        yield Change("weights", detail, other)
    described = a.get("weights") == b.get("weights") and unrounded_part(a.get("weights")) is not None
    formats = (*(name for name in ROUNDING if name != "recipe" or not described), "kv_quant")
    context = _context(a, b)
    if detail := _told(formats, a, b):
        yield Change("quantisation", detail, made(formats, convert(a, _taking(ROUNDING, a, b)) if context else a_as_b))
    if context:
        yield Change("context", context, made(_CONTEXT, convert(a, _taking(_CONTEXT, a, b))))
    if detail := _told(("adapter",), a, b):
        yield Change("adapter", detail, made(("adapter",), a.get("weights")))


def _context(a: Model, b: Model) -> str:
    return _told(_CONTEXT, a, b) if {*_CONTEXT} <= a.keys() & b.keys() else ""


def _exchanged(a: Model, b: Model, convert: Convert) -> tuple[str | None, str | None]:
    """The name of each one's weights in the other's formats, or None where that cannot be found out.

    If no checkpoint is at hand, weights with the same config and vectors are taken for one model in two formats.
    """
    first, second = a.get("weights"), b.get("weights")
    if first == second or not (_told(ROUNDING, a, b) or _context(a, b)):
        return first, second
    if (a_as_b := convert(a, b)) == second or (b_as_a := convert(b, a)) == first:
        return second, first
    alike = unrounded_part(first) is not None and unrounded_part(first) == unrounded_part(second)
    return (second, first) if alike and a_as_b is None and b_as_a is None else (a_as_b, b_as_a)


def _of_the_setup(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[Change]:
    """The differences that decide bits. Other numerics are laid to the versions, unless the backend is another."""
    first, second = setups.deciding(a), setups.deciding(b)
    backend = ["invariant", "mesh"]
    if setups.is_undefined(a) == setups.is_undefined(b) and _told(_BACKEND, a, b):
        backend.insert(0, "numerics")
    versions = [name for name in first if name in second and name not in backend]
    for kind, names in (("backend", backend), ("versions", versions)):
        if detail := _told(tuple(names), first, second):
            yield Change(kind, detail, None)


def _of_the_prompt(a: Record, b: Record, decode: Callable[[Any], str] | None) -> Iterator[Change]:
    (first, second), chats = recipes(a, b), (a.request.chat, b.request.chat)

    def with_part(index: int) -> Recipe:
        return first._replace(parts=(*first.parts[:index], second.parts[index], *first.parts[index + 1 :]))

    def told(index: int) -> str:
        return _where(first.parts[index], second.parts[index], decode)

    tools, opening_differs = _told(_TOOLS, first.settings, second.settings), first.parts[0] != second.parts[0]
    other_system = bool(opening_differs and chats[0] and chats[1] and chats[0].system != chats[1].system)
    other_tools = first.settings["tools"] != second.settings["tools"]
    if tools:
        made = with_part(0) if other_tools else first
        made = made._replace(settings=_taking(_TOOLS, first.settings, second.settings))
        yield Change("tools", tools + "; tried with the system prompt" * (other_system and other_tools), made)
    if other_system or (opening_differs and not other_tools):
        yield Change("system prompt" if other_system else "template", told(0), with_part(0))
    dropped = a.request.dropped, b.request.dropped
    for index, kind in ((1, "history"), (2, "prompt")):
        if first.parts[index] == second.parts[index]:
            continue
        # What is left after truncation is the end of the rest, but for a start token.
        shorter, longer = sorted((first.parts[index], second.parts[index]), key=len)
        if dropped[0] != dropped[1] and longer[len(longer) - len(shorter[1:]) :] == shorter[1:]:
            yield Change("truncation", f"{dropped[0]} tokens were dropped against {dropped[1]}", with_part(index))
        else:
            yield Change(kind, told(index), with_part(index))


def common_length(a: Any, b: Any) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _where(a: tuple[int, ...], b: tuple[int, ...], decode: Callable[[Any], str] | None) -> str:
    at = common_length(a, b)
    shown = f": {quoted(decode(a[at:]), 40)} against {quoted(decode(b[at:]), 40)}" if decode else ""
    return f"{len(a)} tokens against {len(b)}, apart from token {at}{shown}"


def _told(names: tuple[str, ...], a: Mapping[str, Any], b: Mapping[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        if name == "tools":
            return visible(f"[{', '.join(json.loads(tool)['function']['name'] for tool in value)}]")
        if name == "steer":
            return f"at layers {[steer.layer for steer in value]}" if value else "nowhere"
        if name in ("numerics", "weights"):  # which may differ only at their ends
            return visible(f"{json.dumps(value):.200}")
        return quoted(value, 44) if isinstance(value, str) else visible(f"{json.dumps(value):.60}")

    def one(name: str) -> str:
        first, second = shown(name, a.get(name)), shown(name, b.get(name))
        told = f"{first} against {second}" if first != second else f"{first}, with other details"
        return f"{'sample' if name == 'first_sample' else name} {told}"

    return "; ".join(one(name) for name in names if a.get(name) != b.get(name))


def _taking(names: tuple[str, ...], own: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    return {x: own[x] for x in own if x not in names} | {x: other[x] for x in names if x in other}
