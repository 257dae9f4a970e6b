"""Decides which tokens each step computes. Host code: it imports no JAX.

There are no prefill and decode phases. A sequence knows some tokens and has computed fewer, and a step spends its
budget on closing those gaps, oldest sequence first.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from samesay.cache.budget import Budget
from samesay.cache.pool import PagePool, page_name
from samesay.serving.limits import Limits


@dataclasses.dataclass(eq=False)
class Sequence:
    tokens: list[int]
    wanted: int  # logits are still wanted from this position on, so the cache cannot stand in for it
    family: bytes  # only sequences of one family share pages
    budget: Budget | None = None
    adapter: int | None = None
    expected: int = 0  # tokens that are being drawn, and will follow `tokens` by the time that a step reads them
    computed: int = 0
    published: int = 0  # pages
    drafted: int = 0  # positions that a drafter's pool holds, in the pages of the same numbers
    forks: bool = False  # others go on from its end, so even its last, part-full page stays to be found
    tail: bytes | None = None  # that page's name, once it has left it
    evicted: int = 0  # of the computed tokens, how many have left the cache
    pages: list[int] = dataclasses.field(default_factory=list)
    names: list[bytes] = dataclasses.field(default_factory=list)

    @property
    def known(self) -> int:
        return len(self.tokens) + self.expected

    @property
    def reach(self) -> int:
        """The position up to which it can compute before it has to evict."""
        return self.known if self.budget is None else min(self.known, self.evicted + self.budget.slots)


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

    def __init__(self, limits: Limits) -> None:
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
        seen = 0
        tokens, outputs = self.limits.max_step_tokens, self.limits.max_step_outputs
        while tokens and outputs:
            if seen == len(self.running) and not self._admit():
                break
            sequence, seen = self.running[seen], seen + 1
            if sequence.computed == sequence.known:  # it is waiting for its last results
                continue
            copy, source = self._inherit(sequence), self._evict(sequence)
            if not self._make_room(sequence):
                break
            work = self._advance(sequence, tokens, outputs)._replace(copy=copy)
            if source:
                target = sequence.pages[: self.limits.pages_for(work.start - sequence.evicted)]
                work = work._replace(compaction=Compaction(source, target))
            plan.append(work)
            tokens -= work.end - work.start
            outputs -= work.outputs
        return plan

    def reserve(self, sequence: S, drafts: int) -> int:
        """Makes room after a planned sequence's last token for as many `drafts` as it can, preempting nobody."""
        held, pool = sequence.computed - sequence.evicted, self.pool
        slots = (len(sequence.pages) + pool.free + pool.evictable) * self.limits.page_size
        drafts = min(drafts, min(slots, sequence.budget.slots if sequence.budget else slots) - held)
        sequence.pages += pool.acquire(max(0, self.limits.pages_for(held + drafts) - len(sequence.pages))) or []
        return drafts

    def settle(self, sequence: S, accepted: int) -> None:
        """This many of its drafts were right. The others are rolled back by not being counted."""
        sequence.computed += accepted
        sequence.wanted += accepted
        sequence.drafted = min(sequence.drafted, sequence.computed)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.limits.max_batch:
            return False
        sequence = next(iter(self.waiting))
        page_size = self.limits.page_size
        # Short of its reach, so that it cannot evict from pages that this same step has yet to fill.
        reusable = min(sequence.wanted, sequence.reach - 1) // page_size
        shared = self.pool.find(self._name(sequence, index) for index in range(reusable))
        pages = self.pool.acquire(self.limits.pages_for(sequence.reach) - len(shared), shared)
        if pages is None:
            return False
        sequence.pages, sequence.computed, sequence.published = pages, len(shared) * page_size, len(shared)
        self.cached_tokens += sequence.computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _inherit(self, sequence: S) -> tuple[int, int] | None:
        """If it lacks only the part-full page that its parent left, it copies that instead of computing it."""
        missing = min(sequence.wanted, len(sequence.tokens) - 1) - sequence.computed
        if not sequence.forks or sequence.computed % self.limits.page_size or not 0 < missing < self.limits.page_size:
            return None
        if not (found := self.pool.find([self._tail_name(sequence, sequence.computed + missing)])):
            return None
        sequence.computed += missing
        self.cached_tokens += missing
        return found[0], sequence.pages[sequence.computed // self.limits.page_size]

    def _tail_name(self, sequence: S, length: int) -> bytes:
        full = length // self.limits.page_size
        parent = self._name(sequence, full - 1) if full else sequence.family
        return page_name(parent, sequence.tokens[full * self.limits.page_size : length])

    def _evict(self, sequence: S) -> list[int]:
        """If its cache is full, lets go of all its pages and returns them.

        It then gets new ones as any sequence does, so a page that others hold or can find is never rewritten. The old
        ones stay readable: whoever is given them next writes after this sequence's compaction.
        """
        if sequence.budget is None or sequence.computed < sequence.reach:
            return []
        self._publish(sequence)
        source, sequence.pages = sequence.pages, []
        self.pool.release(source, keep=self.limits.prefix_cache)
        sequence.drafted = 0
        sequence.evicted += sequence.budget.slots - sequence.budget.kept
        return source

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
        self._publish(sequence)
        return work

    def _publish(self, sequence: S) -> None:
        """A page that ends in an expected token has no name yet, and waits for the next call."""
        full = min(sequence.computed, len(sequence.tokens)) // self.limits.page_size
        while sequence.published < full and not sequence.evicted:
            self.pool.publish(sequence.pages[sequence.published], self._name(sequence, sequence.published))
            sequence.published += 1

    def _name(self, sequence: S, index: int) -> bytes:
        names, size = sequence.names, self.limits.page_size
        while len(names) <= index:
            start = len(names) * size
            names.append(page_name(names[-1] if names else sequence.family, sequence.tokens[start : start + size]))
        return names[index]

    def _release(self, sequence: S) -> None:
        self._publish(sequence)
        if sequence.forks and sequence.computed == len(sequence.tokens) and sequence.computed % self.limits.page_size:
            sequence.tail = self._tail_name(sequence, sequence.computed)
            self.pool.publish(sequence.pages[-1], sequence.tail)
        self.pool.release(sequence.pages, keep=self.limits.prefix_cache or sequence.forks)
        sequence.pages, sequence.computed, sequence.evicted, sequence.drafted = [], 0, 0, 0
