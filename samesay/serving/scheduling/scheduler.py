"""Decides which tokens each step computes. Host code: it imports no JAX.

There are no prefill and decode phases. A sequence knows some tokens and has computed fewer, and a step spends its
budget on closing those gaps, oldest sequence first.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from samesay.cache.pool import PagePool
from samesay.serving.config import ResolvedConfig
from samesay.serving.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)


class Compaction(NamedTuple):
    """Evict from a full cache, moving what stays from the source pages to the target pages."""

    source: list[int]
    target: list[int]


class Work(NamedTuple, Generic[S]):
    """Compute positions `start` to `end - 1` of a sequence, with logits for the last `outputs` of them."""

    sequence: S
    start: int
    end: int
    outputs: int
    compaction: Compaction | None = None  # to carry out before the step, in the order of the plan
    copy: tuple[int, int] | None = None  # from one page to another, after all the compactions


class Scheduler(Generic[S]):
    """Every sequence must fit the pool by itself. Then the oldest can always advance, so all of them finish."""

    def __init__(self, limits: ResolvedConfig) -> None:
        self.limits = limits
        self.pool = PagePool(limits.num_pages)
        self.running: list[S] = []
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = 0
        self.cached_tokens = 0

    def add(self, *sequences: S) -> None:
        self.waiting.update(dict.fromkeys(sequences))

    def resume(self, sequences: Iterable[S]) -> None:
        """Adds the next sequences of something that is under way, at the front of the queue."""
        for sequence in reversed(list(sequences)):
            self.waiting[sequence] = None
            self.waiting.move_to_end(sequence, last=False)

    def remove(self, sequence: S) -> bool:
        """Returns whether it was here: a cancellation may come after the end, or without a start."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        else:
            return False
        return True

    def forget_pages(self) -> None:
        """For when the cache's contents are gone. No sequence may be running."""
        self.pool = PagePool(self.limits.num_pages)

    def plan(self) -> list[Work[S]]:
        """The next step's work, which counts as done from now on."""
        plan: list[Work[S]] = []
        seen, page_size = 0, self.limits.page_size
        tokens, outputs = self.limits.max_step_tokens, self.limits.max_step_outputs
        while tokens and outputs:
            if seen == len(self.running) and not self._admit():
                break
            sequence, seen = self.running[seen], seen + 1
            if sequence.computed == sequence.known:  # it is waiting for its last results
                continue
            if copy := sequence.inherit(self.pool, page_size):
                self.cached_tokens += sequence.computed % page_size
            source = sequence.evict(self.pool, self.limits)
            if not self._make_room(sequence):
                break
            work = self._advance(sequence, tokens, outputs)
            if copy:
                work = work._replace(copy=copy)
            if source:
                target = sequence.pages[: self.limits.pages_for(work.start - sequence.evicted)]
                work = work._replace(compaction=Compaction(source, target))
            plan.append(work)
            tokens -= work.end - work.start
            outputs -= work.outputs
        return plan

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.limits.max_batch:
            return False
        sequence = next(iter(self.waiting))
        page_size = self.limits.page_size
        # Short of its reach, so that it cannot evict from pages that this same step has yet to fill.
        reusable = min(sequence.wanted, sequence.reach - 1) // page_size
        shared = self.pool.find(sequence.name(index, page_size) for index in range(reusable))
        pages = self.pool.acquire(self.limits.pages_for(sequence.reach) - len(shared), shared)
        if pages is None:
            return False
        sequence.pages, sequence.computed, sequence.published = pages, len(shared) * page_size, len(shared)
        self.cached_tokens += sequence.computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _make_room(self, sequence: S) -> bool:
        """Preempts the youngest sequences until this one has its pages, or is the youngest itself."""
        while (missing := self.limits.pages_for(sequence.reach - sequence.evicted) - len(sequence.pages)) > 0:
            if pages := self.pool.acquire(missing):
                sequence.pages += pages
                break
            youngest = self.running.pop()
            self._release(youngest)
            self.resume([youngest])
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _advance(self, sequence: S, tokens: int, outputs: int) -> Work[S]:
        start = sequence.computed
        end = min(sequence.reach, start + tokens, sequence.wanted + outputs)
        work = Work(sequence, start, end, max(0, end - sequence.wanted))
        sequence.computed, sequence.wanted = end, max(end, sequence.wanted)
        # A step writes all its keys before it reads any, so later sequences of this same step can share these pages.
        # That is how a request's samples come to share its prompt.
        sequence.publish(self.pool, self.limits.page_size)
        return work

    def _release(self, sequence: S) -> None:
        sequence.release(self.pool, self.limits.page_size, keep=self.limits.prefix_cache)
