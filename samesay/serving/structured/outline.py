"""The parts of a reply: reasoning, then an answer, then tool calls. Each is optional.

Markers are found in the bytes, so it does not matter which tokens spelled them.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from samesay.decode.constraints import forbids_calls, functions_of
from samesay.decode.sampling import Sampling, is_bound, is_constrained
from samesay.model import Tokenizer
from samesay.model.text import thinking
from samesay.model.text.call_formats import CALL_FORMATS, CallFormat

MOST_GAP = 2  # newlines after the reasoning, which belong to no part
_EDGE = 12


class Phase(enum.Enum):
    START = enum.auto()  # it may yet open its reasoning
    THINKING = enum.auto()
    HEAD = enum.auto()  # after the reasoning, with no answer so far
    TEXT = enum.auto()
    CALLS = enum.auto()


class Place(NamedTuple):
    phase: Phase
    held: bytes = b""  # what may be the start of a marker
    gap: int = 0  # newlines that may still be passed over


class Parts(NamedTuple):
    reasoning: bytes = b""
    text: bytes = b""
    calls: bytes = b""


@dataclasses.dataclass(frozen=True)
class Outline:
    start: Place
    thinking: tuple[bytes, ...]  # its two markers, or none
    openings: tuple[bytes, ...] = ()  # of calls
    calls_after_text: bool = False
    bare: tuple[bytes, ...] = ()  # the starts of a call that has no opening
    headed: bool = False  # each part is a message with a header, and the reasoning's closing marker parts them
    headers: tuple[bytes, ...] = ()  # those that text may follow
    bound: bool = False  # free text is not an answer
    spaced: bool = False  # a space that starts the answer is no part of it

    @classmethod
    def of(
        cls, sampling: Sampling, prompt: Sequence[int], tokenizer: Tokenizer, end_tokens: Collection[int]
    ) -> "Outline | None":
        """A request's outline, or None if the whole reply is its answer. The settings name markers and tool format."""
        style, form = thinking.of_markers(sampling.thinking_markers or ()), CALL_FORMATS.get(sampling.tool_format or "")
        if forbids_calls(sampling.tool_choice, sampling.tools):
            form = None
        if not style.markers and not form:
            return None
        bound, constrained = is_bound(sampling), is_constrained(sampling)
        return cls(
            Place(_phase_after(style, prompt, tokenizer, end_tokens) if style.markers else Phase.START),
            _encoded(style.markers),
            _encoded(form.openings + form.other_openings * (not bound) if form else ()),
            bool(form and form.after_text and not constrained),
            _encoded(_bare_starts(form, sampling) if form and form.bare else ()),
            bool(style.headers),
            _encoded(style.headers * constrained if bound else style.headers + style.asides),
            bound,
        )

    def awaited(self, phase: Phase) -> Mapping[bytes, Phase]:
        """The markers that mean something in this phase, and what each leads to."""
        return self._awaited[phase]

    def edge(self, marker: bytes) -> bytes:
        """As much of a marker's end as tells whether a token goes past it. Bare calls, which are many, share theirs."""
        return marker[-_EDGE:] if marker in self.bare else marker

    @functools.cached_property
    def _awaited(self) -> dict[Phase, dict[bytes, Phase]]:
        calls = dict.fromkeys(self.openings, Phase.CALLS)
        opening, closing = (
            dict.fromkeys(self.thinking[:1], Phase.THINKING),
            dict.fromkeys(self.thinking[1:], Phase.HEAD),
        )
        first = calls | dict.fromkeys(self.bare, Phase.CALLS) | dict.fromkeys(self.headers, Phase.TEXT)
        goes_round = self.headed and not self.bound
        return {
            Phase.START: opening | first,
            Phase.THINKING: closing,
            Phase.HEAD: opening | first if goes_round else first,
            Phase.TEXT: (calls if self.calls_after_text else {}) | (closing if goes_round else {}),
            Phase.CALLS: {},
        }

    def read(self, place: Place, new: bytes) -> tuple[Place, Parts]:
        """Sorts one token's bytes into parts, and gives the place after them."""
        if len(new) <= place.gap and not new.strip(b"\n"):
            return place._replace(gap=place.gap - len(new)), Parts()
        phase, text, awaited = place.phase, place.held + new, self.awaited(place.phase)
        if phase in (Phase.START, Phase.HEAD):
            if any(marker.startswith(bare := text.lstrip()) and marker != bare for marker in awaited):
                return Place(phase, text), Parts()
            if not any(text.lstrip().startswith(marker) for marker in awaited):
                return self.read(Place(Phase.TEXT), self._answer(text))
            text = text.lstrip()
        if found := [(at, marker) for marker in awaited if (at := text.find(marker)) >= 0]:
            at, marker = min(found)
            following = Place(awaited[marker], gap=MOST_GAP if phase is Phase.THINKING and not self.headed else 0)
            place, later = self.read(following, text[at if marker in self.bare else at + len(marker) :])
            return place, Parts(*map(bytes.__add__, _within(phase, text[:at]), later))
        cut = next((i for i in range(len(text)) if any(x.startswith(text[i:]) for x in awaited)), len(text))
        return Place(phase, text[cut:]), _within(phase, text[:cut])

    def rest(self, place: Place) -> Parts:
        """The bytes that are still held when the reply ends."""
        undecided = place.phase in (Phase.START, Phase.HEAD)
        if self.headed and (undecided or b">" in place.held):  # a header that was cut short
            return Parts()
        return _within(place.phase, self._answer(place.held) if undecided else place.held)

    def _answer(self, start: bytes) -> bytes:
        return start.removeprefix(b" ") if self.spaced else start


def _within(phase: Phase, data: bytes) -> Parts:
    if phase is Phase.THINKING:
        return Parts(reasoning=data)
    return Parts(calls=data) if phase is Phase.CALLS else Parts(text=data)


def _encoded(markers: Iterable[str]) -> tuple[bytes, ...]:
    return tuple(marker.encode() for marker in markers)


def _bare_starts(form: CallFormat, sampling: Sampling) -> list[str]:
    """Where the model may answer, a call is told from other JSON only by all that comes before its arguments."""
    if is_bound(sampling):
        return [form.bare]
    parts = itertools.product(form.heads, functions_of(sampling.tools), form.middles)
    return ["".join(part).rstrip() for part in parts]


def _phase_after(
    style: thinking.Thinking, prompt: Sequence[int], tokenizer: Tokenizer, end_tokens: Collection[int]
) -> Phase:
    """The phase that the prompt ends in. A marker before its last special token is an earlier message's."""
    breaks = {*tokenizer.special_tokens, *end_tokens} - set(map(tokenizer.id_of, [*style.markers, *style.tokens]))
    last = tokenizer.decode(list(itertools.takewhile(lambda token: token not in breaks, reversed(prompt)))[::-1])
    opening, closing = style.markers
    if style.headers and any(map(last.rpartition(closing)[2].startswith, style.headers)):
        return Phase.TEXT
    while (at := last.find(opening)) >= 0:
        _, closed, last = last[at + len(opening) :].partition(closing)
        if not closed:
            return Phase.THINKING
    return Phase.START
