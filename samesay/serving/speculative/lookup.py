"""Drafts that are copied from text which is already there."""

import array
import itertools
import weakref
from collections.abc import Iterable
from collections.abc import Sequence as Items
from typing import Any

import numpy as np

from samesay.decode.progress import Guesses
from samesay.serving.device.sampler import Sampler
from samesay.serving.scheduling.sequence import Sequence
from samesay.serving.speculative.drafter import Counts, Drafter, Proposal

_MATCHES = 12, 8, 5, 3, 2  # lengths to look for; a longer match is trusted further
_SURE = 8  # a match that is about as good as a draft model
_WORD = array.array("I").itemsize
_MOST_REPLIES, _MOST_KEPT, _MOST_SEARCHED = 1024, 1 << 20, 1 << 16  # the last two count tokens


class _Reply:
    """A reply, which may still be growing, after the end of its prompt."""

    def __init__(self, sequence: Sequence) -> None:
        self.tokens, self._start, self._text = sequence.tokens, max(0, sequence.prompt_length - _MATCHES[0]), b""
        self.prompt = sequence.salt, hash(tuple(sequence.tokens[: sequence.prompt_length]))

    def text(self) -> bytes:
        self._text += array.array("I", self.tokens[self._start + len(self._text) // _WORD :]).tobytes()
        return self._text


class _Siblings:
    """The latest replies. Two are siblings if they have one prompt, and may share pages."""

    def __init__(self) -> None:
        self._own: weakref.WeakKeyDictionary[Sequence, _Reply] = weakref.WeakKeyDictionary()
        self._latest: list[_Reply] = []  # the newest first

    def add(self, sequences: Iterable[Sequence]) -> None:
        if new := {x: _Reply(x) for x in sequences if x.prompt_length and x not in self._own}:
            self._own.update(new)
            self._latest = _first([*new.values(), *self._latest][:_MOST_REPLIES], _MOST_KEPT)

    def of(self, sequence: Sequence) -> list[bytes]:
        own = self._own.get(sequence)
        siblings = [x for x in self._latest if x.prompt == own.prompt and x is not own] if own else []
        return [reply.text() for reply in _first(siblings, _MOST_SEARCHED, sequence.prompt_length)]


def _first(replies: list[_Reply], tokens: int, each_less: int = 0) -> list[_Reply]:
    """The first replies that together have at most so many tokens, counting `each_less` fewer for each."""
    totals = itertools.accumulate(len(reply.tokens) - each_less for reply in replies)
    return [reply for reply, total in zip(replies, totals, strict=True) if total <= tokens]


class Lookup(Drafter):
    """Finds the last few tokens earlier in the sequence, or in a sibling's reply, and guesses what followed them.

    Where a constraint leaves no choice, it has no need to guess.
    """

    def __init__(self, shortest: int = _MATCHES[-1]) -> None:
        self._matches, self._siblings = [length for length in _MATCHES if length >= shortest], _Siblings()

    def welcome(self, sequences: Iterable[Sequence]) -> None:
        self._siblings.add(sequences)

    def propose(self, room: Counts, most: int, least_chance: float, sampler: Sampler) -> Proposal | None:
        found = {x: own for x, count in room.items() if (own := self.ahead_of(x, count))}
        return self.proposal(found, room, most, sampler) if found else None

    def ahead_of(self, sequence: Sequence, count: int) -> list[int]:
        """Guesses at the tokens that are being drawn, and at up to `count` more. Empty if it has no more."""
        known, drawing = sequence.tokens, sequence.pending - 1
        ahead = drawing + sequence.unsure  # the most tokens that the step before can add
        if len(own := sequence.forced()[: ahead + count]) <= drawing:
            others = self._siblings.of(sequence)
            own = self.guess(known, ahead, others) if ahead else []
            own += self.guess(known + own, count, others) if len(own) >= drawing else []
        return own if len(own) > drawing else []

    def proposal(self, found: dict[Sequence, list[int]], room: Counts, most: int, sampler: Sampler) -> Proposal:
        guesses: Any = np.zeros((sampler.slots, 2 * most + 3), np.int32), np.zeros((sampler.slots, 3), np.int32)
        counts = {x: min(room[x], len(own) - (x.pending - 1)) for x, own in found.items()}
        for sequence, own in found.items():
            known = sequence.tokens
            guesses[0][sequence.slot, : 2 + len(own)] = [0, *known[-2:]][-2:] + own
            guesses[1][sequence.slot] = len(known), len(known) + len(own), counts[sequence]
        return Proposal(sampler.align(Guesses(*guesses)), counts, self)

    def guess(self, tokens: list[int], count: int, others: Items[bytes] = ()) -> list[int]:
        own = array.array("I", tokens).tobytes()
        for length, text in itertools.product(self._matches, [own, *others]):
            end, ending = len(text) - _WORD, own[-length * _WORD :]
            while (at := text.rfind(ending, 0, max(0, end))) > 0 and at % _WORD:  # it matched across tokens' edges
                end = at + len(ending) - 1
            if at >= 0:
                most, start = min(count, 3 * length - 4), at + len(ending)
                following = array.array("I", text[start : start + most * _WORD]).tolist()
                return (following * most)[:most] if text is own else following  # its own text may be going round
        return []


class LookupFirst(Drafter):
    """A drafter that is spared the steps in which every sequence has a long match."""

    def __init__(self, drafter: Drafter) -> None:
        self.runner, self.relative_cost = drafter.runner, drafter.relative_cost
        self._drafter, self._lookup = drafter, Lookup(_SURE)
        self._guessed: Counts = {}  # the last proposal, if it was the lookup's

    def propose(self, room: Counts, most: int, least_chance: float, sampler: Sampler) -> Proposal | None:
        guesses = ((x, self._lookup.ahead_of(x, count)) for x, count in room.items())
        if len(found := dict(itertools.takewhile(lambda pair: pair[1], guesses))) == len(room):
            self._guessed = room
            return self._lookup.proposal(found, room, most, sampler)
        # The drafter cannot go on from guesses that are still being checked, since it has not read them.
        room, self._guessed = {x: n for x, n in room.items() if not (x.unsure and x in self._guessed)}, {}
        return self._drafter.propose(room, most, least_chance, sampler)

    def backlog(self, sequence: Sequence) -> float:
        return self._drafter.backlog(sequence)

    def welcome(self, sequences: Iterable[Sequence]) -> None:
        self._lookup.welcome(sequences)

    def forget(self) -> None:
        self._drafter.forget()
