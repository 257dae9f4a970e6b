"""Drives the scheduler and the cache manager against a pretend device, with no JAX.

Each slot of the pretend cache remembers the whole prefix that it was computed from, so a read of a wrong, stale or
unwritten page is caught. `python -m tests.serving.scheduling.simulation 100000` runs that many requests.
"""

import dataclasses
import functools
import random
import sys
from collections import Counter

from samesay.cache.budget import Budget
from samesay.cache.spec import NOWHERE, Spec, pools_of
from samesay.serving.config import ResolvedConfig
from samesay.serving.scheduling.cache_manager import Compaction
from samesay.serving.scheduling.scheduler import Scheduler
from samesay.serving.scheduling.sequence import Sequence

REQUESTS_A_WORLD = 50
KINDS = "one", "one", "one", "samples", "score", "beams"  # of request. There are "choices" too.
STATE, NARROW = Spec(1, "states", recurrent=True), Spec(6, "narrow")
SPECS = [(Spec(),), (Spec(),), (Spec(5),), (Spec(7), Spec(), Spec(7)), (STATE, Spec()), (STATE, Spec(9))]
SPECS += [(Spec(), STATE, STATE), (STATE,), (NARROW, NARROW, Spec())]
BLOCKED = [(Spec(), Spec(page="recent", block=8)), (Spec(9), STATE, Spec(page="recent", block=4))]
MOST_IDLE = 1  # plans in a row in which the oldest flow has no work: it may be waiting for its last results


@dataclasses.dataclass(eq=False)
class Job(Sequence):
    scores: bool = False
    search: "list[Job] | None" = None  # the beams of its round
    parents: "list[Job]" = dataclasses.field(default_factory=list)
    rounds: int = 0  # that its search has left
    ended: bool = False

    def __post_init__(self):
        self.truth, self.hashes = list(self.tokens), [hash(self.salt)]  # the device knows tokens before the host does
        self.owed = self.wanted  # the next position whose logits it must get

    def content(self, group, position):
        """What a slot must hold. Once a sequence has evicted, that depends on its budget too."""
        while len(self.hashes) <= position + 1:
            self.hashes.append(hash((self.hashes[-1], self.truth[len(self.hashes) - 1])))
        return (
            group,
            self.budget.slots if self.budget and position >= self.budget.slots else 0,
            self.hashes[position + 1],
        )


class World:
    def __init__(self, seed, kinds):
        self.rng = rng = random.Random(seed)
        self.kinds = kinds
        specs = rng.choice(SPECS + BLOCKED)
        self.config = ResolvedConfig(
            page_size=rng.choice([1, 2, 4] if specs in BLOCKED else [1, 2, 5, 16]),
            num_pages=rng.randint(2, 30),
            max_batch=rng.choice([1, 3, 8]),
            max_step_tokens=rng.choice([1, 3, 16, 200]),
            max_context=60,
            prefix_cache=rng.random() < 0.8,
            specs=specs,
            seats=rng.choice([1, 2, None]),
            snapshot_tokens=rng.choice([4, 10, 64]),
        )
        self.scheduler, self.events = Scheduler(self.config), Counter()
        self.cache, self.ahead, self.drafts = self.scheduler.cache, rng.random() < 0.5, rng.choice([0, 0, 1, 4])
        self.jobs, self.flights, self.flows, self.idle = {}, [], 0, []
        self.wipe()

    def wipe(self):
        self.memory, self.tables, self.final = {}, {}, {}  # the last has each page's slots that must not change
        self.homes = pools_of(self.config.specs)  # a page is known by its pool and its number

        def taken(number, take):
            self.final.pop((number, page := take()), None)
            return page

        for number, pool in enumerate(self.cache.pools):
            pool.take = functools.partial(taken, number, pool.take)

    def token(self):
        return int(self.rng.random() < 0.05)

    def arrive(self):
        rng, kind = self.rng, self.rng.choice(self.kinds)
        while True:
            budget = Budget.of(rng.randint(16, 24)) if kind not in ("beams", "choices") and rng.random() < 0.2 else None
            limit = rng.randint(1, self.config.max_context)
            if self.config.fits(limit, budget and budget.slots):
                break
        tokens = [self.token() for _ in range(limit if kind == "score" else rng.randint(max(1, limit - 20), limit))]
        salt = rng.choice([b"a", b"a", b"b"]) if self.config.prefix_cache else b"%d" % self.flows
        if kind == "score":
            jobs = [Job(tokens, 0, limit, salt, budget, scores=True)]
        elif kind == "beams":
            jobs = self.beams([tokens], salt, min(4, limit - len(tokens)), [])
        elif kind == "choices":  # a context, from whose end continuations of up to `rounds` tokens are scored
            [stem] = jobs = self.beams([tokens], salt, limit - len(tokens), [])
            stem.scores = True
        else:
            count = 1 if kind == "one" else rng.randint(2, 5)
            jobs = [Job(list(tokens), len(tokens) - 1, limit, salt, budget) for _ in range(count)]
        self.add(jobs, self.flows)
        self.flows += 1
        self.events.update(["requests", kind])

    def beams(self, texts, salt, rounds, parents):
        search = []
        search += [
            Job(x, len(x) - 1, len(x), salt, forks=True, search=search, parents=parents, rounds=rounds) for x in texts
        ]
        return search

    def add(self, jobs, flow, first=False):
        self.jobs.update(dict.fromkeys(jobs))
        self.scheduler.add(jobs, flow, first=first)

    def end(self, job):
        job.ended = True
        self.scheduler.remove(job)
        self.jobs.pop(job, None)

    def abort(self, job, why):
        self.events[why] += not job.ended
        for relative in job.search or [job]:
            self.end(relative)

    def fail(self):
        """Loses the device's memory, as a step that raises does."""
        for job in [*self.scheduler.running, *(job for flight in self.flights for job, *_ in flight)]:
            self.abort(job, "lost with the device")
        self.flights.clear()
        self.cache.verify([])
        self.cache.forget()
        self.wipe()

    def step(self):
        oldest = min((job.flow for job in self.jobs), default=None)
        work, _ = self.scheduler.plan()
        assert work or self.flights, "the scheduler is stuck"
        self.idle = [] if oldest is None or any(job.flow == oldest for job, *_ in work) else [*self.idle, oldest]
        assert self.idle.count(oldest) <= MOST_IDLE, "the oldest flow is starved"
        assert sum(outputs for *_, outputs in work) <= self.config.max_step_outputs
        assert len(work) <= len({job.slot for job in self.scheduler.running}) == len(self.scheduler.running)
        left, drafts = self.config.max_step_tokens - sum(end - start for _, start, end, _ in work), {}
        assert left >= 0
        for job, _, end, outputs in work:
            if outputs and not job.scores and (most := min(self.drafts, left, job.limit - end - job.unsure)) > 0:
                drafts[job] = self.cache.reserve(job, end + job.unsure + most) - end - job.unsure
                left, job.unsure = left - drafts[job], job.unsure + drafts[job]
        self.apply(self.cache.changes())
        if work:
            self.flights.append(self.run(work, drafts))
        while len(self.flights) > (self.ahead and bool(work) and self.scheduler.busy):
            self.land(self.flights.pop(0))
        self.cache.verify(self.scheduler.running)

    def apply(self, changes):
        size = self.config.page_size
        for move in changes.moves:
            if isinstance(move, Compaction):  # the pretend cache keeps the newest slots
                assert move.length <= len(move.sequence.tokens)
                for group, spec in enumerate(self.config.specs):
                    source, target = ([(self.homes[group], page) for page in x[group]] for x in move[-2:])
                    if spec.recurrent:
                        start = move.length - move.budget.window
                        self.check_state(
                            move.sequence, group, start, dict(enumerate(source, max(0, start // size - 1)))
                        )
                        continue
                    housed = [page for page in target if page[1] != NOWHERE]
                    assert all(self.cache.pools[x[0]].holders[x[1]] <= 1 or x not in self.final for x in housed)
                    slots = range(move.budget.slots - move.budget.kept, move.budget.slots)
                    if spec.block:  # which is filled from the first group's, and must still have had its first slot
                        assert self.memory[source[0], 0] == move.sequence.content(group, move.length - slots.stop)
                        kept = [move.sequence.content(group, move.length - slots.stop + at) for at in slots]
                    else:
                        kept = [self.memory[source[at // size], at % size] for at in slots]
                    self.memory |= {(target[at // size], at % size): value for at, value in enumerate(kept)}
                    for page in target:
                        self.final.pop(page, None)
            else:
                self.memory |= {
                    (to, at): self.memory.get(((to[0], page), at))
                    for to, page in move.items()
                    for at in [*range(size), "snapshot"]
                }
                self.events["copied"] += len(move)
        self.tables |= changes.entries

    def slot(self, job, group, position):
        evicted = 0 if self.config.specs[group].recurrent else job.table.evicted
        place, offset = divmod(position - evicted, self.config.page_size)
        return (self.homes[group], self.tables[group, job.slot, place]), offset

    def check_state(self, job, group, start, pages):
        """A recurrent layer reads the last snapshot, and the tokens since."""
        place, logged = divmod(start, self.config.page_size)
        first = start - logged
        assert not place or self.memory[pages[place - 1], "snapshot"] == job.content(group, first - 1), "a bad snapshot"
        for offset in range(logged):
            assert self.memory[pages[place], offset] == job.content(group, first + offset), "a bad read"

    def run(self, work, drafts):
        """Runs a step, which writes all its keys before it reads any."""
        groups, spans, results, written = range(len(self.config.specs)), [], [], set()
        size = self.config.page_size
        for job, start, end, outputs in work:
            assert start < end
            if start >= len(job.tokens):  # the device goes by its own count
                start, end = len(job.truth) - 1, len(job.truth)
            spans.append([job, start, end, outputs])
            for group in (
                x for x in groups if self.config.specs[x].recurrent
            ):  # which reads before anything is written
                places = {max(0, start // size - 1), start // size}
                self.check_state(job, group, start, {x: self.slot(job, group, x * size)[0] for x in places})
        for span in spans:
            job, start, end, outputs = span
            if outputs:
                assert job.owed == end - outputs, "logits were skipped or given twice"
            accepted = self.rng.randint(0, count := drafts.get(job, 0))
            drawn = [self.token() for _ in range(accepted + 1)] if outputs and not job.scores else []
            job.truth += drawn
            job.owed += outputs + accepted
            assert end + count <= job.limit
            for group in groups:
                for position in range(start, end + count):
                    page, offset = slot = self.slot(job, group, position)
                    if page[1] < 0 and self.config.specs[group].recurrent:
                        self.events["skipped"] += 1
                        continue
                    final = self.final.setdefault(page, set())
                    assert slot not in written, "two writes to one slot"
                    assert self.cache.pools[page[0]].is_private(page[1]) or offset not in final, (
                        "a shared page was written"
                    )
                    written.add(slot)
                    self.memory[slot] = job.content(group, position) if position < end + accepted else "wrong"
                    final.update([offset] * (position < end + accepted))
                    if offset == size - 1:
                        self.memory[page, "snapshot"] = self.memory[slot]
            span[2] += accepted
            results.append((job, outputs, drawn, count, job.owed))
        for job, start, end, _ in spans:
            for group, spec in enumerate(self.config.specs):
                first = job.table.evicted
                oldest = first + spec.oldest(start - first) if spec.block else max(first, spec.oldest(start))
                for position in [*[first] * bool(spec.block), *range(oldest, 0 if spec.recurrent else end)]:
                    assert self.memory[self.slot(job, group, position)] == job.content(group, position), "a bad read"
            self.events["slid"] += any(0 not in pages for pages in job.table.pages)
        return results

    def land(self, results):
        for job, outputs, drawn, drafts, owed in results:
            if drafts:
                self.cache.confirm(job, drafts, len(drawn) - 1)
                self.events.update(accepted=len(drawn) - 1, rejected=drafts + 1 - len(drawn))
            if job.ended or not outputs:
                continue
            if self.rng.random() < 0.003:
                self.abort(job, "faulted")
                continue
            stops = bool(drawn) and not job.search and self.rng.random() < 0.03
            if drawn and not job.search:
                job.pending -= 1
                job.tokens += drawn[: self.rng.randint(1, len(drawn))] if stops else drawn
            if stops or owed == job.limit:
                self.end(job)
            if job.search and all(beam.ended for beam in job.search):
                self.next_round(job)

    def next_round(self, job):
        for beam in job.parents + job.search * (not job.rounds):
            self.cache.discard_tail(beam)
        if job.rounds and job.scores:
            counts = [self.rng.randint(1, job.rounds) for _ in range(self.rng.randint(2, 4))]
            branches = self.beams([job.tokens + [self.token() for _ in range(x)] for x in counts], job.salt, 0, [job])
            for branch in branches:
                branch.scores, branch.wanted, branch.owed = True, len(job.tokens), len(job.tokens)
            self.add(branches, job.flow, first=True)
            self.events["branches"] += len(branches)
        elif job.rounds:
            texts = [[*self.rng.choice(job.search).tokens, token] for token in range(self.rng.randint(1, 4))]
            self.add(self.beams(texts, job.salt, job.rounds - 1, job.search), job.flow, first=True)

    def play(self):
        rng, pause = self.rng, self.rng.choice([0.5, 0.9, 0.97])
        for _ in range(REQUESTS_A_WORLD):
            self.arrive()
            while self.jobs and rng.random() < pause:
                self.step()
            if self.jobs and rng.random() < 0.15:
                self.abort(rng.choice(list(self.jobs)), "cancelled")
            if rng.random() < 0.01:
                self.fail()
        while self.jobs:
            self.step()
        self.cache.verify([])
        counts = {"preempted": self.scheduler.preemptions, "reused": self.cache.cached_tokens}
        return self.events + Counter(counts, evicted=self.cache.evictions)


def simulate(requests, first_seed=0, kinds=KINDS):
    """How often each thing happened."""
    events = Counter()
    for seed in range(first_seed, first_seed + requests // REQUESTS_A_WORLD):
        try:
            events += World(seed, kinds).play()
        except Exception as error:
            error.add_note(f"in World({seed})")
            raise
    return events


if __name__ == "__main__":
    print(dict(simulate(int(sys.argv[1]), kinds=(*KINDS, "choices"))))
    assert "jax" not in sys.modules
