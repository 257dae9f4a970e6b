"""The parts of a reply: reasoning, then an answer, then tool calls. Each is optional.

Markers are found in the bytes, so it does not matter which tokens spelled them.
"""

import dataclasses
import enum
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from samesay.decode.constraints import forbids_calls
from samesay.decode.sampling import Sampling, is_constrained
from samesay.model import Tokenizer
from samesay.model.text.tools import CALL_FORMATS, CallFormat

MOST_GAP = 2  # newlines after the reasoning, which belong to no part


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
    form: CallFormat | None
    calls_after_text: bool

    @classmethod
    def of(
        cls, sampling: Sampling, prompt: Sequence[int], tokenizer: Tokenizer, end_tokens: Collection[int]
    ) -> "Outline | None":
        """A request's outline, or None if the whole reply is its answer. The settings name markers and tool format."""
        markers, form = sampling.thinking_markers or (), CALL_FORMATS.get(sampling.tool_format or "")
        if forbids_calls(sampling.tool_choice, sampling.tools):
            form = None
        if not markers and not form:
            return None
        phase = Phase.THINKING if markers and _is_open(markers, prompt, tokenizer, end_tokens) else Phase.START
        after_text = bool(form and form.after_text and not is_constrained(sampling))
        return cls(Place(phase), tuple(marker.encode() for marker in markers), form, after_text)

    def awaited(self, phase: Phase) -> dict[bytes, Phase]:
        """The markers that mean something in this phase, and what each leads to."""
        if phase is Phase.THINKING:
            return {self.thinking[1]: Phase.HEAD}
        if phase is Phase.CALLS or (phase is Phase.TEXT and not self.calls_after_text):
            return {}
        calls = {opening.encode(): Phase.CALLS for opening in self.form.openings} if self.form else {}
        return {self.thinking[0]: Phase.THINKING} | calls if phase is Phase.START and self.thinking else calls

    def read(self, place: Place, new: bytes) -> tuple[Place, Parts]:
        """Sorts one token's bytes into parts, and gives the place after them."""
        if len(new) <= place.gap and not new.strip(b"\n"):
            return place._replace(gap=place.gap - len(new)), Parts()
        phase, text, awaited = place.phase, place.held + new, self.awaited(place.phase)
        if phase in (Phase.START, Phase.HEAD):
            if any(marker.startswith(bare := text.lstrip()) and marker != bare for marker in awaited):
                return Place(phase, text), Parts()
            if not any(text.lstrip().startswith(marker) for marker in awaited):
                return self.read(Place(Phase.TEXT), text)
            text = text.lstrip()
        if found := [(at, marker) for marker in awaited if (at := text.find(marker)) >= 0]:
            at, marker = min(found)
            following = Place(awaited[marker], gap=MOST_GAP if phase is Phase.THINKING else 0)
            place, later = self.read(following, text[at + len(marker) :])
            return place, Parts(*map(bytes.__add__, _within(phase, text[:at]), later))
        cut = next((i for i in range(len(text)) if any(x.startswith(text[i:]) for x in awaited)), len(text))
        return Place(phase, text[cut:]), _within(phase, text[:cut])

    def rest(self, place: Place) -> Parts:
        """The bytes that are still held when the reply ends."""
        return _within(place.phase, place.held)


def _within(phase: Phase, data: bytes) -> Parts:
    if phase is Phase.THINKING:
        return Parts(reasoning=data)
    return Parts(calls=data) if phase is Phase.CALLS else Parts(text=data)


def _is_open(markers: Sequence[str], prompt: Sequence[int], tokenizer: Tokenizer, end_tokens: Collection[int]) -> bool:
    """Whether the prompt ends in reasoning. A marker before its last special token is an earlier message's."""
    breaks = {*tokenizer.special_tokens, *end_tokens} - set(map(tokenizer.id_of, markers))
    last = tokenizer.decode(list(itertools.takewhile(lambda token: token not in breaks, reversed(prompt)))[::-1])
    opening, closing = markers
    while (at := last.find(opening)) >= 0:
        _, closed, last = last[at + len(opening) :].partition(closing)
        if not closed:
            return True
    return False
