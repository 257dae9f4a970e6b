"""Drives the scheduler against a pretend cache whose slots remember the whole prefix that they were computed from."""

import random
from collections import Counter

import pytest

from samesay.cache.budget import Budget
from samesay.serving.config import ResolvedConfig
from samesay.serving.scheduling.scheduler import Scheduler
from samesay.serving.scheduling.sequence import Sequence


def limits(**changes):
    defaults = {"page_size": 4, "num_pages": 20, "max_batch": 8, "max_step_tokens": 16, "max_context": 999}
    return ResolvedConfig(**defaults | {"prefix_cache": True} | changes)


def generation(tokens, family=b""):
    return Sequence(list(tokens), len(tokens) - 1, family)


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.limits = limits(
            page_size=rng.choice([1, 2, 5, 16]),
            num_pages=rng.randint(2, 40),
            max_batch=rng.choice([1, 3, 8]),
            max_step_tokens=rng.choice([1, 3, 16, 200]),
            prefix_cache=rng.random() < 0.8,
        )
        self.scheduler, self.slots, self.evictions = Scheduler(self.limits), {}, 0
        self.owed = {}  # for each sequence, the positions whose logits it has yet to get
        # Planning ahead, a step's results come only once the next is planned. The pretend device knows them at once.
        self.ahead, self.late, self.truth = seed % 2, [], {}

    def arrive(self):
        room, budget = min(150, self.limits.num_pages * self.limits.page_size), None
        if room >= 16 and self.rng.random() < 0.3:  # with a budget, a sequence may be longer than the pool
            room, budget = min(150, 2 * room), Budget.of(self.rng.choice([16, self.rng.randint(16, room)]))
        tokens = [int(self.rng.random() < 0.05) for _ in range(self.rng.randint(1, room))]
        family = self.rng.choice([b"a", b"a", b"b"])
        if self.rng.random() < 0.2:
            sequence, last = Sequence(tokens, 0, family), len(tokens)
        else:
            sequence, last = generation(tokens, family), self.rng.randint(len(tokens), room)
        sequence.budget = budget
        self.truth[sequence] = list(tokens)
        self.owed[sequence] = list(range(sequence.wanted, last))
        self.scheduler.add(sequence)

    def end(self, sequence):
        assert self.scheduler.remove(sequence)
        del self.owed[sequence]

    def slot(self, pages, index):
        return pages[index // self.limits.page_size], index % self.limits.page_size

    def compact(self, sequence, compaction):
        """The pretend cache keeps the newest slots."""
        others = {page for other in self.scheduler.running if other is not sequence for page in other.pages}
        assert others.isdisjoint(compaction.target), "a shared page would be rewritten"
        full, kept = sequence.budget.slots, sequence.budget.kept
        moved = [self.slots[self.slot(compaction.source, index)] for index in range(full - kept, full)]
        self.slots.update((self.slot(compaction.target, index), value) for index, value in enumerate(moved))
        self.evictions += 1

    def content(self, sequence, position):
        """Once a sequence has evicted, what it computes depends on its budget too."""
        budget = sequence.budget if sequence.budget and position >= sequence.budget.slots else None
        return sequence.family, budget, self.truth[sequence][: position + 1]

    def step(self):
        plan = self.scheduler.plan()
        assert plan or self.late, "the scheduler is stuck"
        assert sum(work.end - work.start for work in plan) <= self.limits.max_step_tokens
        assert sum(work.outputs for work in plan) <= self.limits.max_step_outputs
        assert len(plan) <= len(self.scheduler.running) <= self.limits.max_batch
        for work in plan:
            if work.compaction:
                self.compact(work.sequence, work.compaction)
        writes = [
            (self.slot(s.pages, p - s.evicted), self.content(s, p))
            for s, start, end, *_ in plan
            for p in range(start, end)
        ]
        assert len(dict(writes)) == len(writes)
        self.slots.update(writes)
        results = []
        for sequence, start, end, outputs, *_ in plan:
            assert start < end
            assert not sequence.budget or len(sequence.pages) <= self.limits.pages_for(sequence.budget.slots)
            for position in range(sequence.evicted, end):
                assert self.slots[self.slot(sequence.pages, position - sequence.evicted)] == self.content(
                    sequence, position
                )
            for position in range(end - outputs, end):
                assert self.owed[sequence].pop(0) == position
            if outputs:
                drawn = int(self.rng.random() < 0.05) if self.owed[sequence] and end == sequence.known else None
                results.append((sequence, drawn, not self.owed[sequence]))
                if drawn is not None:
                    self.truth[sequence].append(drawn)
                    sequence.expected += 1
        if self.ahead:
            results, self.late = self.late, results
        for sequence, drawn, last in results:
            if sequence in self.owed and last:
                self.end(sequence)
            elif sequence in self.owed and drawn is not None:
                sequence.tokens.append(drawn)
                sequence.expected -= 1
        self.scheduler.pool.verify(sequence.pages for sequence in self.scheduler.running)


@pytest.mark.parametrize("batch", range(4))
def test_every_sequence_reads_its_own_history_and_gets_each_output_once(batch):
    events = Counter()
    for seed in range(40 * batch, 40 * batch + 40):
        world = Simulation(seed)
        for _ in range(25):
            world.arrive()
            while world.owed and world.rng.random() < 0.8:
                world.step()
            if world.owed and world.rng.random() < 0.2:
                world.end(world.rng.choice(list(world.owed)))
                events["cancelled"] += 1
        while world.owed:
            world.step()
        world.scheduler.pool.verify([])
        events.update(
            preempted=world.scheduler.preemptions, reused=world.scheduler.cached_tokens, evicted=world.evictions
        )
    assert min(events[name] for name in ("cancelled", "preempted", "reused", "evicted")) > 20


def test_decoding_goes_on_beside_a_long_prefill():
    scheduler, short, long = Scheduler(limits()), generation([1]), generation(range(40))
    scheduler.add(short)
    scheduler.add(long)
    for start, end, outputs in [(0, 15, 0), (15, 30, 0), (30, 40, 1)]:
        first, second = scheduler.plan()
        assert (first.sequence, first.outputs, second) == (short, 1, (long, start, end, outputs, None, None))
        short.tokens.append(1)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_samples_share_their_prompts_pages_from_the_first_step(prefix_cache):
    scheduler = Scheduler(limits(prefix_cache=prefix_cache))
    for _ in range(3):
        scheduler.add(generation(range(10)))
    assert [(work.start, work.end) for work in scheduler.plan()] == [(0, 10), (8, 10), (8, 10)]
    assert scheduler.pool.free == 20 - 2 - 3
