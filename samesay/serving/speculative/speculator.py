"""Adds drafts to a planned step, and learns from how it went."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from samesay.decode import Row
from samesay.serving.execution.jobs import Job
from samesay.serving.scheduling.scheduler import Scheduler
from samesay.serving.speculative.drafters import Ask, Drafter, Proposal
from samesay.serving.speculative.pacing import MOST_DRAFTS, Pace


class Round(NamedTuple):
    jobs: list[Job]
    proposal: Proposal
    seconds: float  # that drafting took
    steady: bool  # nothing was read ahead in that time, so it tells what the next round will take

    def settle(self, accepted: list[int]) -> None:
        """So many of each job's drafts were right. The others are rolled back by not being counted."""
        for job, count in zip(self.jobs, accepted, strict=True):
            job.computed += count
            job.wanted += count
            job.drafted = min(job.drafted, job.computed)


class Speculator:
    def __init__(self, drafter: Drafter, length: int | None, agreed: Callable[[list[float]], list[float]]) -> None:
        """A `length` of None adapts. `agreed` gives every process of a mesh the same timings, so the same plans."""
        self.drafter = drafter
        self.drafted = self.accepted = 0
        self.most = length or MOST_DRAFTS
        self._length, self._agreed, self._pace = length, agreed, Pace(drafter.relative_cost)

    def wants(self, jobs: Sequence[Job]) -> bool:
        """Whether these would probably get drafts, once their last tokens are known."""
        jobs = [job for job in jobs if job.draftable > 1]
        return bool(jobs) and self._length_for(jobs, len(jobs)) > 0

    def propose(self, scheduler: Scheduler[Job], rows: dict[Job, Row], tokens: int) -> Round | None:
        """For the jobs that draw a token in a step of `tokens`."""
        jobs = [job for job in rows if job.draftable]
        if self._length is None:
            jobs = [job for job in jobs if self._pace.repays(self.drafter.backlog(job), len(jobs), job.draftable)]
        room = scheduler.limits.max_step_tokens - tokens
        if not jobs or not (length := self._length_for(jobs, tokens)):
            return None
        asks, length = [], min(length, max(1, room // len(jobs)))
        for job in jobs:
            if count := _reserve(scheduler, job, min(length, job.draftable, room)):
                asks.append(Ask(job, rows[job], count))
                room -= count
        if not asks:
            return None
        start, steady = time.perf_counter(), not any(self.drafter.backlog(ask.job) for ask in asks)
        least_chance = 0 if self._length else self._pace.least_chance(len(asks), length)
        proposal = self.drafter.propose(asks, scheduler.limits.max_batch, self.most, least_chance)
        if self._length is None:
            jax.block_until_ready(proposal.drafts)  # to time it
        drafting = Round([ask.job for ask in asks], proposal, time.perf_counter() - start, steady)
        return drafting if any(proposal.counts) else None

    def note(self, tokens: int, seconds: float | None, drafting: Round | None, accepted: list[int]) -> None:
        """A step of `tokens`, drafts included, has ended. Its `seconds` are None if they include compiling."""
        counts = drafting.proposal.counts if drafting else []
        self.drafted += sum(counts)
        self.accepted += sum(accepted)
        if self._length is not None or seconds is None:
            return
        seconds, drafting_seconds = self._agreed([seconds, drafting.seconds if drafting else 0])
        self._pace.steps.note(tokens, seconds)
        if drafting is None:
            self._pace.note_plain(seconds)
            return
        if drafting.steady:
            self._pace.drafting.note(len(counts), drafting_seconds / max(counts))
        self._pace.note_drafts(counts, accepted, seconds + drafting_seconds)

    def _length_for(self, jobs: Sequence[Job], tokens: int) -> int:
        return self._length or self._pace.length(len(jobs), tokens, sum(map(self.drafter.backlog, jobs)))


def _reserve(scheduler: Scheduler[Job], job: Job, drafts: int) -> int:
    """Makes room after a planned job's last token for as many `drafts` as it can, preempting nobody."""
    held, pool, limits = job.computed - job.evicted, scheduler.pool, scheduler.limits
    slots = (len(job.pages) + pool.free + pool.evictable) * limits.page_size
    drafts = min(drafts, min(slots, job.budget.slots if job.budget else slots) - held)
    job.pages += pool.acquire(max(0, limits.pages_for(held + drafts) - len(job.pages))) or []
    return drafts
