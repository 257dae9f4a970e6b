"""Decides which tokens each step computes. Host code: it imports no JAX.

There are no prefill and decode phases. A sequence knows some tokens and has computed fewer, and a step spends its
budget on closing those gaps.

The sequences of one call are a flow. Priority goes to every flow's first sequence, oldest flow first, then to every
flow's second, and so on. A sequence may take the slot and the pages of any that come after it. Each fits the pool by
itself, so the first can always advance, and every flow in time becomes the oldest.
"""

import bisect
import heapq
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from samesay.serving.config import ResolvedConfig
from samesay.serving.scheduling.cache_manager import CacheManager, Hit
from samesay.serving.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)
# A sequence, and positions `start` to `end - 1` of it to compute, with logits for the last so many.
Work = tuple[S, int, int, int]

_MOST_PASSED = 32  # flows that cannot start, before a step stops looking for one that can
_MOST_LOOKED_UP = 1024  # pages of theirs, before it looks only at sequences that fit in a step
_MUCH_SMALLER = 16  # in pages, than a sequence that is waiting for them, for another to take some of them first


class Plan(NamedTuple, Generic[S]):
    work: list[Work[S]]
    admitted: list[S]  # those that have been given a slot since the last plan


class Scheduler(Generic[S]):
    def __init__(self, config: ResolvedConfig) -> None:
        self.config, self.cache = config, CacheManager(config)
        self.preemptions = 0
        self._running: dict[int, list[S]] = {}  # by flow
        self._waiting: dict[int, OrderedDict[S, None]] = {}
        self._queue: list[int] = []  # the flows in `_waiting`, oldest first
        self._order: list[S] | None = []
        self._slots = list(reversed(range(config.max_batch)))

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def load(self) -> int:
        """The number of sequences, running or waiting."""
        return len(self.running) + sum(map(len, self._waiting.values()))

    @property
    def running(self) -> list[S]:
        """The sequences that have a slot, in order of priority."""
        if self._order is None:
            self._order = [sequence for *_, sequence in sorted(self._ranked())]
        return self._order

    @property
    def waiting(self) -> list[S]:
        return [sequence for queue in self._waiting.values() for sequence in queue]

    def add(self, sequences: Iterable[S], flow: int, *, first: bool = False) -> None:
        """Queues sequences behind the others of their flow, or with `first`, ahead of them."""
        for sequence in reversed(list(sequences)) if first else sequences:
            if flow not in self._waiting:
                bisect.insort(self._queue, flow)
            sequence.flow, queue = flow, self._waiting.setdefault(flow, OrderedDict())
            queue[sequence] = None
            queue.move_to_end(sequence, last=not first)

    def remove(self, sequence: S) -> None:
        """Takes a sequence out, if it is here: a cancellation may come after the end, or without a start."""
        flow = sequence.flow
        if sequence.table:
            self.cache.close(sequence)
            self._slots.append(sequence.slot)
            self._running[flow].remove(sequence)
            self._order = None
            if not self._running[flow]:
                del self._running[flow]
        elif sequence in self._waiting.get(flow, ()):
            del self._waiting[flow][sequence]
            if not self._waiting[flow]:
                del self._waiting[flow], self._queue[bisect.bisect_left(self._queue, flow)]

    def plan(self) -> Plan[S]:
        """The next step's work, which counts as done from now on. The cache manager's `changes` go before it."""
        admitted = self._admit() if self._waiting else []
        gaps = self._gaps()
        shares, decodes = self._shares(gaps)
        plan: list[Work[S]] = []
        cache, tokens, outputs = self.cache, 0, 0  # what earlier prefills have left of their shares
        for sequence, gap in gaps.items():
            if (table := sequence.table) is None:  # it has just been preempted
                continue
            if gap > 1:
                tokens, outputs = tokens + shares[sequence][0], outputs + shares[sequence][1]
                most = cache.catch_up(sequence) if tokens else sequence.known
                start = table.computed
                goal = min(most, start + tokens, sequence.wanted + outputs)
            else:
                start, decodes = table.computed, decodes - 1
                goal = start + (decodes >= 0)
            if goal == start:
                continue
            while (end := cache.extend(sequence, goal)) == start and self._preempt_for(sequence):
                pass
            if end == start:
                continue
            count = 0
            if end > sequence.wanted:
                count, sequence.wanted = end - sequence.wanted, end
                sequence.pending += end == len(sequence.tokens) + sequence.pending
            if gap > 1:
                tokens, outputs = tokens - (end - start), outputs - count
            plan.append((sequence, start, end, count))
        return Plan(plan, [sequence for sequence in admitted if sequence.table])

    def _ranked(self) -> Iterator[tuple[int, int, S]]:
        return ((rank, flow, x) for flow, sequences in self._running.items() for rank, x in enumerate(sequences))

    def _gaps(self) -> dict[S, int]:
        """What each running sequence has to compute. One that is, or may be, at its end waits for its results."""
        return {
            x: len(x.tokens) + x.pending - x.table.computed
            for x in self.running
            if x.table and x.table.computed + x.unsure < x.limit
        }

    def _shares(self, gaps: dict[S, int]) -> tuple[dict[S, tuple[int, int]], int]:
        """The tokens and the rows of logits that each prefill may have, and how many decodes can run.

        Decodes leave prefills a quarter of the step. The first prefill leaves half of that to other flows, whose
        shortest go first.
        """
        tokens, prefills = self.config.max_step_tokens, [x for x, gap in gaps.items() if gap > 1]
        if not prefills:
            return {}, tokens
        first, others = prefills[0], prefills[1:]
        kept = max(tokens // 4, first is next(iter(gaps)))
        decodes = min(len(gaps) - len(prefills), tokens - min(kept, sum(gaps[x] for x in prefills)))
        tokens, outputs = tokens - decodes, self.config.max_step_outputs - decodes
        rivals = [x for x in others if x.flow != first.flow]
        spare = (
            min(sum(gaps[x] for x in rivals), tokens // 2),
            min(sum(x.known - x.wanted for x in rivals), outputs // 2),
        )
        shares = {}
        for sequence in [first, *sorted(others, key=lambda x: (x.flow == first.flow, gaps[x]))]:
            wanted = sequence.known - sequence.wanted
            rows = min(wanted, outputs - spare[1], tokens - spare[0])
            count = min(gaps[sequence] - wanted + rows, tokens - spare[0])
            shares[sequence], tokens, outputs, spare = (count, rows), tokens - count, outputs - rows, (0, 0)
        return shares, decodes

    def _admit(self) -> list[S]:
        """Starts waiting sequences in order of priority, for as long as they can have a slot, pages and a turn."""
        flows = {*self._queue[: self.config.max_batch + _MOST_PASSED], *self._running}  # no other could get a turn
        heads = [(len(self._running.get(flow, ())), flow) for flow in flows if flow in self._waiting]
        if not self._has_slot_for(min(heads)):
            return []
        heapq.heapify(heads)
        admitted: list[S] = []
        prefills = [(rank, flow, x) for rank, flow, x in self._ranked() if x.table and x.known - x.table.computed > 1]
        passed = looked_up = 0
        claims: list[float] = []  # the pages that those passed over need. They would preempt whoever had taken them.
        while heads and passed < _MOST_PASSED and self._has_slot_for(heads[0]):
            priority = rank, flow = heapq.heappop(heads)
            sequence, passed = next(iter(self._waiting[flow])), passed + 1
            if looked_up > _MOST_LOOKED_UP and sequence.known > self.config.max_step_tokens:
                continue
            hit = self.cache.find(sequence)
            need, found = self.cache.need(sequence, hit), sum(map(len, hit.pages))
            ahead = (x for *own, x in prefills if tuple(own) < priority)
            is_small = not claims or need * _MUCH_SMALLER <= claims[0]
            if (
                sequence.pending
                or self._is_crowded_out(sequence, hit, ahead)
                or not (is_small or self.cache.shortfall(sequence, hit) + sum(claims) <= 0)
                or (room := self._make_room(sequence, hit, priority)) is None
            ):
                claims.append(need)
                looked_up += found
                continue
            self.remove(sequence)
            sequence.slot, self._order, passed = self._slots.pop(), None, passed - 1
            self.cache.open(sequence, room)
            self._running.setdefault(flow, []).append(sequence)
            admitted.append(sequence)
            if sequence.known - room.tokens > 1:
                prefills.append((rank, flow, sequence))
            if flow in self._waiting:
                heapq.heappush(heads, (rank + 1, flow))
        return admitted

    def _has_slot_for(self, priority: tuple[int, int]) -> bool:
        return bool(self._slots) or any((len(own) - 1, flow) > priority for flow, own in self._running.items())

    def _is_crowded_out(self, sequence: S, hit: Hit, prefills: Iterable[S]) -> bool:
        """Whether these would leave it none of the next step. Then it would hold a slot and pages for nothing."""
        backlog, own = 0, sequence.known - hit.tokens
        for other in prefills:
            computed = other.table.computed if other.table else other.known
            if other.flow == sequence.flow or other.known - computed <= 2 * own:
                backlog += min(other.known, other.wanted + self.config.max_step_outputs) - computed
        return backlog >= self.config.max_step_tokens

    def _make_room(self, sequence: S, hit: Hit, priority: tuple[int, int]) -> Hit | None:
        """Preempts those of lower priority, if that would let the sequence start. It returns what is cached then."""
        if self._slots and self.cache.shortfall(sequence, hit) <= 0:
            return hit
        lower = [x for rank, flow, x in self._ranked() if (rank, flow) > priority]
        if not lower or self.cache.shortfall(sequence, hit, lower) > 0:
            return None
        for _ in lower:
            self._preempt(self.running[-1])
            if self.cache.shortfall(sequence, hit := self.cache.find(sequence)) <= 0:
                return hit
        return None

    def _preempt_for(self, sequence: S) -> bool:
        """Preempts the last sequence, unless that is this one, or this one may need less than it has asked for."""
        if sequence.unsure or self.running[-1] is sequence:
            return False
        self._preempt(self.running[-1])
        return True

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.add([sequence], sequence.flow, first=True)
        self.preemptions += 1
