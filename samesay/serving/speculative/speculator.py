"""Adds drafts to a planned step, and learns from how it went."""

import time
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

from samesay.decode.speculation import Drafts
from samesay.serving.device.sampler import Sampler
from samesay.serving.scheduling.cache_manager import CacheManager
from samesay.serving.scheduling.sequence import Sequence
from samesay.serving.speculative.drafter import Counts, Drafter
from samesay.serving.speculative.pacing import MOST_DRAFTS, Pace


class Round(NamedTuple):
    """A step's drafts. Those that the host did not wait for may turn out fewer than their `counts`."""

    drafts: Drafts
    counts: Counts
    offered: int  # the sequences that had room for drafts
    author: Drafter
    seconds: float | None  # that drafting took, if the host waited for it
    steady: bool  # the drafter did its usual work in that time, so it tells what the next round will take

    def fetch(self, sampler: Sampler) -> dict[int, list[int]]:
        """The drafts themselves, by slot."""
        tokens, counts = map(sampler.read, self.drafts)
        return {x.slot: tokens[x.slot, : counts[x.slot]].tolist() for x in self.counts}


class Speculator:
    def __init__(self, drafter: Drafter, length: int | None, agreed: Callable[[list[float]], list[float]]) -> None:
        """A `length` of None adapts. `agreed` gives every process of a mesh the same timings, so the same plans."""
        self.drafter, self.most = drafter, length or MOST_DRAFTS
        self.drafted = self.accepted = 0
        self._length, self._agreed, self._pace = length, agreed, Pace(drafter.relative_cost)

    def propose(
        self, drawing: Items[Sequence], tokens: int, cache: CacheManager, sampler: Sampler, *, ahead: bool
    ) -> Round | None:
        """Drafts in what is left of a step of `tokens`, preempting nobody. `ahead` means that a step is running."""
        useful = {x: left for x in drawing if (left := x.limit - x.computed - x.unsure) > 0}
        length, backlogs, pace = self._length, {}, self._pace
        if length is None and useful and pace.length(len(useful), tokens):
            backlogs = {x: self.drafter.backlog(x) for x in useful}
            useful = {x: left for x, left in useful.items() if pace.repays(backlogs[x], len(backlogs), left)}
            length = len(useful) and pace.length(len(useful), tokens, sum(backlogs[x] for x in useful))
        if not useful or not length:
            return None
        left, room = cache.config.max_step_tokens - tokens, {}
        length = min(length, max(1, left // len(useful)))
        for sequence, most in useful.items():
            end = sequence.computed + sequence.unsure
            if (count := cache.reserve(sequence, end + min(length, most, left)) - end) > 0:
                room[sequence], left = count, left - count
        if not room:
            return None
        start, least_chance = time.perf_counter(), 0 if self._length else pace.least_chance(len(room), length)
        if not (proposal := self.drafter.propose(room, self.most, least_chance, sampler)):
            return None
        (drafts, counts, author), seconds = proposal, None
        if self._length is None and not ahead:
            real = sampler.read(drafts.counts)
            counts, seconds = {x: real.item(x.slot) for x in counts}, time.perf_counter() - start
        for sequence, count in counts.items():
            sequence.unsure += count
        steady = author.runner is self.drafter.runner and not any(map(backlogs.get, room))
        return Round(drafts, counts, len(room), author, seconds, steady)

    def note(
        self,
        tokens: int,
        seconds: float | None,
        drafting: Round | None,
        outcome: Mapping[Any, tuple[int, int]],
        cache: CacheManager,
    ) -> None:
        """Takes in a step of `tokens`, drafts included: each sequence's drafts, and how many of those were right."""
        counts, accepted = ([own[index] for own in outcome.values()] for index in (0, 1))
        self.drafted += sum(counts)
        self.accepted += sum(accepted)
        for sequence, most in drafting.counts.items() if drafting else ():
            cache.confirm(sequence, most, outcome[sequence][1])
        if self._length is not None or seconds is None:
            return
        pace, (seconds, waited) = self._pace, self._agreed([seconds, (drafting and drafting.seconds) or 0])
        if drafting is None:
            pace.steps.note(tokens, seconds)
            pace.note_plain(seconds)
            return
        longest = max(1, *counts)
        if drafting.seconds and drafting.steady:
            pace.drafting.note(len(counts), waited / longest)
        # Nobody sees where overlapped drafting ends, so its share of the time is an estimate.
        pace.steps.note(tokens, max(seconds / 8, seconds - (waited or longest * pace.draft_seconds(len(counts)))))
        pace.note_drafts(drafting.offered, counts, accepted, seconds)
