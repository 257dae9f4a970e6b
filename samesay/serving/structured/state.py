"""A sample's grammar state: which tokens it may draw next, as a function of its request and its tokens alone."""

import copy
import dataclasses
import functools
import json
import threading
from collections.abc import Collection, Mapping
from typing import Self

import numpy as np

from samesay.decode.constraints import allowing_null, forbids_calls, functions_of, parameters_of
from samesay.decode.sampling import Sampling, ending_tokens, is_bound, is_constrained
from samesay.errors import InputError
from samesay.model import Tokenizer
from samesay.model.text import thinking
from samesay.model.text.call_formats import CALL_FORMATS
from samesay.serving.structured import grammars
from samesay.serving.structured.calls.grammar import of_calls
from samesay.serving.structured.checking import Checker
from samesay.serving.structured.fitting import SchemaFitter
from samesay.serving.structured.matching import Grammar, Grammars, Match, Stuck
from samesay.serving.structured.outline import MOST_GAP, Outline, Phase, Place
from samesay.serving.structured.vocabulary import Mask, Vocabulary, allows

_PLAIN = Outline(Place(Phase.TEXT), ())


@dataclasses.dataclass(frozen=True)
class Rules:
    """A request's rules for structured output, which its samples share. All that is slow was done in making them."""

    vocabulary: Vocabulary
    outline: Outline
    answer: Grammar | None
    calls: Grammar | None
    binding: bool  # free text is not an answer
    budget: int | None
    endings: Mask
    plain_endings: Mask  # those that a grammar would take for text
    spellings: Mapping[bytes, Mapping[bytes, int]]  # for each marker and each start of it, the token to go on with
    spaced_openers: Mapping[bytes, int]  # for each marker, the token that starts it after a leading space
    overshooting: Mapping[bytes, Mapping[bytes, Mask]]
    newlines: Mapping[int, Mask]  # the tokens that are at most so many
    free_text: Mask | None  # what an answer with no grammar may hold, if that is not everything
    checker: Checker | None  # of finished replies, if there are schemas


class GrammarCompiler:
    """Makes rules for one model, on the threads that bring requests."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._size, self._end_tokens = tokenizer, size, end_tokens
        self._lock = threading.Lock()
        self._ready: tuple[Vocabulary, Grammars, SchemaFitter] | None = None

    def prepare(self) -> tuple[Vocabulary, Grammars, SchemaFitter]:
        with self._lock:
            if self._ready is None:
                vocabulary = Vocabulary(self._tokenizer, self._size, self._end_tokens)
                self._ready = vocabulary, (compiled := Grammars(vocabulary)), SchemaFitter(compiled)
            return self._ready

    def rules(self, sampling: Sampling, outline: Outline | None) -> Rules | None:
        constrained = is_constrained(sampling)
        if not (constrained or sampling.tools) and sampling.thinking_budget is None:
            return None
        (vocabulary, compiled, _), outline = self.prepare(), outline or _PLAIN
        endings = ending_tokens(sampling, self._end_tokens)
        barred = forbids_calls(sampling.tool_choice, sampling.tools)
        may_call = bool(sampling.tools) and not barred
        if (constrained or may_call) and not any(token < self._size for token in endings):
            raise InputError("this model has no end token with which to finish; name one in stop_tokens")
        markers = {*map(outline.edge, outline.awaited(Phase.START)), *outline.thinking}
        openings = tuple(marker.decode() for marker in outline.awaited(outline.start.phase))
        if taken := [choice for choice in sampling.choices or () if choice.lstrip().startswith(openings)]:
            raise InputError(f"the choice {taken[0]!r:.80} starts with a marker, so it cannot be told from one")
        gaps = [vocabulary.spell(b"\n" * count, special=False) for count in range(1, MOST_GAP + 1)] if markers else []
        answer, spaced = self._answer(sampling)
        if spaced:
            outline = dataclasses.replace(
                outline, spaced=True, start=Place(Phase.START) if outline is _PLAIN else outline.start
            )
        return Rules(
            vocabulary,
            outline,
            answer,
            self._calls(sampling) if may_call else None,
            is_bound(sampling),
            sampling.thinking_budget,
            vocabulary.mask(endings),
            vocabulary.mask(endings - vocabulary.special),
            {marker: _spelling(vocabulary, marker) for marker in markers},
            {x: vocabulary.spell(b" " + x, special=True)[0] for x in markers} if sampling.leading_space else {},
            {marker: vocabulary.overshooting(marker) for marker in markers},
            {most: vocabulary.mask(tokens[0] for tokens in gaps[:most]) for most in range(MOST_GAP + 1)},
            ~vocabulary.mask(_call_openers(vocabulary, sampling.tool_format or "")) if barred else None,
            Checker(sampling, compiled) if may_call or sampling.json_schema is not None else None,
        )

    def _answer(self, sampling: Sampling) -> tuple[Grammar | None, bool]:
        """The answer's grammar, and whether a space may come before it that is no part of it."""
        vocabulary, compiled, fitter = self.prepare()
        spaced = bool(sampling.leading_space)
        if (schema := sampling.json_schema) is not None:

            def write(prepare: grammars.Prepare) -> str:
                text = grammars.of_schema(prepare(allowing_null(json.loads(schema)), False))
                return grammars.after_a_space(text) if spaced else text

            return fitter.get("json_schema", write), spaced
        if (found := grammars.of_text(sampling)) is None:
            return None, False
        answer = compiled.get(*found)
        if not spaced or (answer().allowed()[0] & vocabulary.spaced).any():  # then a space is the answer's own
            return answer, False
        return compiled.get(found[0], grammars.after_a_space(found[1])), True

    def _calls(self, sampling: Sampling) -> Grammar:
        vocabulary, _, fitter = self.prepare()
        if CALL_FORMATS[sampling.tool_format or ""].notation:  # samesay takes these apart itself
            fitter.check("tools", tuple(json.dumps(parameters_of(x)) for x in functions_of(sampling.tools).values()))
        return fitter.get("tools", functools.partial(of_calls, sampling, vocabulary))


def _call_openers(vocabulary: Vocabulary, tool_format: str) -> list[int]:
    """The tokens that have no use but to open a call."""
    spelled = (vocabulary.spell(opening.encode(), special=True) for opening in CALL_FORMATS[tool_format].openings)
    shared = {name.encode() for style in thinking.KNOWN for name in style.tokens}
    return [x for x, *rest in spelled if (not rest or x in vocabulary.special) and vocabulary.bytes[x] not in shared]


def _spelling(vocabulary: Vocabulary, marker: bytes) -> dict[bytes, int]:
    """The token to go on with, for each start of a marker. One that has a token of its own is never spelled out."""
    whole = vocabulary.spell(marker, special=True)
    return {
        marker[:at]: whole[0] if len(whole) == 1 else vocabulary.spell(marker[at:], special=True)[0]
        for at in range(len(marker))
    }


class GrammarState:
    """One sample's place in its rules. Once used, it may hold a process: drop it when the sample ends."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._place, self._thought = rules, rules.outline.start, 0

    @functools.cached_property
    def _match(self) -> Match | None:
        """The match that the sample starts with. It is made late, so that a waiting sample holds no process."""
        return self._entering(self._rules.outline.start.phase)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _match=copy.copy(self._match))
        return other

    def allowed(self) -> Mask | None:
        """The tokens that may come next, or None for all of them. Raises Stuck."""
        rules, phase = self._rules, self._place.phase
        if phase is Phase.THINKING:
            return self._while_thinking()
        if phase is not Phase.CALLS and not rules.binding:
            return self._without_overshoot() if rules.calls else rules.free_text
        mask = self._of_grammar()
        if phase in (Phase.START, Phase.HEAD):
            begun = self._place.held.lstrip()
            nexts = {x: rules.spellings[x][begun] for x in rules.outline.awaited(phase) if x.startswith(begun)}
            spelled = rules.vocabulary.bytes
            openers = rules.vocabulary.mask(token for x, token in nexts.items() if x.startswith(begun + spelled[token]))
            if not self._place.held:
                openers |= rules.vocabulary.mask(rules.spaced_openers[x] for x in nexts if rules.spaced_openers)
            mask = mask | (openers | rules.newlines[self._place.gap]) & ~rules.endings
        return self._unless_empty(mask)

    def add(self, token: int) -> None:
        """Takes a token that was allowed, and that does not end the reply."""
        before, data = self._place, self._rules.vocabulary.bytes[token]
        self._place, parts = (outline := self._rules.outline).read(before, data)
        phase = self._place.phase
        self._thought += before.phase is Phase.THINKING
        if phase is not before.phase and (phase is not Phase.TEXT or before.phase is Phase.THINKING or outline.headed):
            self._match = self._entering(phase)
            if self._match and outline.bare:  # such a marker is the start of its call
                begun = self._rules.vocabulary.spell(parts.calls, special=False)
                for count, taken in enumerate(begun, 1):
                    self._match.add(taken, look_ahead=count == len(begun))
        elif self._match and not (phase is Phase.HEAD and not self._place.held):  # which is a gap's newline
            # Only at its start can an answer lose out to a marker.
            undecided = phase in (Phase.START, Phase.HEAD)
            if undecided and not self._match.takes(token):
                self._match = None
            else:
                self._match.add(token, look_ahead=not undecided)

    def forced(self) -> list[int]:
        """Tokens that are sure to come next."""
        return self._match.forced() if self._match and self._place.phase in (Phase.TEXT, Phase.CALLS) else []

    def goes_on_with(self, token: int) -> bool:
        """Whether the reply goes on after this draft, which may end it, or not be a token at all."""
        return 0 <= token < len(self._rules.vocabulary.bytes) and not allows(self._rules.endings, token)

    def _entering(self, phase: Phase) -> Match | None:
        if self._rules.outline.headed and phase in (Phase.START, Phase.HEAD):
            return None
        grammar = {Phase.THINKING: None, Phase.CALLS: self._rules.calls}.get(phase, self._rules.answer)
        return grammar() if grammar else None

    def _of_grammar(self) -> Mask:
        if self._match is None:
            return self._rules.newlines[0]
        mask, may_end = self._match.allowed()
        return mask | self._rules.endings if may_end else mask & ~self._rules.plain_endings

    def _while_thinking(self) -> Mask | None:
        rules = self._rules
        if rules.budget is not None and self._thought >= rules.budget - 1:
            closing = rules.vocabulary.mask([rules.spellings[rules.outline.thinking[1]][self._place.held]])
            if self._thought < rules.budget:  # models close on a new line, and take a marker elsewhere for noise
                closing |= rules.newlines[1] & ~rules.endings
            return self._unless_empty(closing & ~rules.endings if rules.binding else closing)
        mask = self._without_overshoot() if rules.answer or rules.calls else None
        if rules.binding:
            return ~rules.endings if mask is None else mask & ~rules.endings
        return mask

    def _unless_empty(self, mask: Mask) -> Mask:
        if not (mask & self._rules.vocabulary.everything).any():
            raise Stuck("no token can continue it")
        return mask

    def _without_overshoot(self) -> Mask | None:
        """The tokens that do not finish a marker and go on, since a grammar begins at the edge of a token."""
        (phase, held, _), outline = self._place, self._rules.outline
        markers = {outline.edge(x) for x, then in outline.awaited(phase).items() if then is not Phase.THINKING}
        masks = [mask for x in markers for start, mask in self._rules.overshooting[x].items() if held.endswith(start)]
        return ~functools.reduce(np.bitwise_or, masks) if masks else None
