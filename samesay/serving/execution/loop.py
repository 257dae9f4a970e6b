"""Plan, run, record. With overlap, the host records one step and plans the next while the device runs another.

A step that is planned ahead needs the tokens that the step before it is still drawing. It names them by their rows, and
the device fills them in. A sequence that turns out to have ended costs one wasted row; its pages can be given away at
once all the same, since the device runs steps in order.

A step with drafts is never overlapped: it needs the tokens before it, and nobody knows how far it will get. A
steered sequence needs its last token only for the sampler, so the step before is recorded while the model runs.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from samesay.cache import Span
from samesay.decode import Row
from samesay.serving.device.programs import drawn_by_row
from samesay.serving.device.runner import Results, Runner
from samesay.serving.execution.jobs import Job
from samesay.serving.execution.weights import WeightsVersion
from samesay.serving.scheduling.scheduler import Scheduler, Work
from samesay.serving.speculative.speculator import Round, Speculator
from samesay.serving.structured.vocabulary import Mask


class _Flight(NamedTuple):
    """A step whose results have not been recorded."""

    rows: dict[Job, range]
    results: Callable[[], Results]
    tokens: int
    drafting: Round | None
    started: float | None  # None if something was compiled for it


class StepLoop:
    def __init__(
        self, runner: Runner, scheduler: Scheduler[Job], speculator: Speculator | None, *, overlap: bool
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator
        self.runners = [runner, *([speculator.drafter.runner] if speculator and speculator.drafter.runner else [])]
        self.steps = self.overlaps = self.computed_tokens = self.generated_tokens = self.evictions = 0
        self.failure: str | None = None  # of the last step
        self._overlap = overlap
        self._flights: list[_Flight] = []
        self._landed = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def compilations(self) -> int:
        return sum(runner.compilations for runner in self.runners)

    def advance(self) -> None:
        """If it raises, call `fail`."""
        if self._flights and self.speculator and self.speculator.wants(self.scheduler.running):
            self._land()
        ahead = self._launch() and self._overlap and not self._flights[-1].drafting
        while len(self._flights) > (1 if ahead and self.busy else 0):
            self._land()

    def abort(self, jobs: Iterable[Job], error: str | None) -> None:
        for job in [relative for given in jobs for relative in given.relatives()]:
            if self.scheduler.remove(job) and not job.ended:
                job.fault = error or "the request was cancelled, or the engine was closed"
                job.abort(error)

    def fail(self, error: str) -> None:
        """Those in the steps that were lost are told, and those in the queue get a fresh cache."""
        self.failure = error
        self.abort([*self.scheduler.running, *(job for flight in self._flights for job in flight.rows)], error)
        self.drop_cache()

    def close(self, error: str | None) -> None:
        self.abort([*self.scheduler.running, *self.scheduler.waiting], error)
        with contextlib.suppress(Exception):  # nobody is waiting for these, but Python must not end in mid-step
            while self._flights and not error:
                self._land()
        for runner in self.runners:
            runner.release_all()

    def install(self, weights: WeightsVersion) -> None:
        """Nothing may be running. Pages are named after their adapter, so only new weights make them stale."""
        if self.runner.install(weights.pretrained.model, weights.loras):
            self.forget_pages()

    def drop_cache(self) -> None:
        self._flights.clear()
        for runner in self.runners:
            runner.release_cache()
        self.forget_pages()

    def forget_pages(self) -> None:
        self.scheduler.forget_pages()
        if self.speculator:
            self.speculator.drafter.forget()

    def _launch(self) -> bool:
        """False if every sequence is waiting for its last results."""
        if not (plan := self.scheduler.plan()):
            return False
        compilations = self.compilations
        self._move_pages(plan)
        spans, rows, owners = self._laid_out(plan)
        tokens, drafting = sum(len(span.tokens) for span in spans), None
        if self.speculator and not self._flights:
            drafting = self.speculator.propose(
                self.scheduler, {job: rows[own[0]] for job, own in owners.items()}, tokens
            )
        started, masks = time.perf_counter(), functools.partial(self._masks, owners, drafting)
        self.overlaps += bool(self._flights)
        if drafting:
            places, tokens = [-1] * len(rows), tokens + sum(drafting.proposal.counts)
            for place, job in enumerate(drafting.jobs):
                places[owners[job][0]] = place
            results = self.runner.start_verifying(spans, rows, tokens, drafting.proposal.drafts, places, masks)
        else:
            results = self.runner.start(spans, rows, tokens, masks)
        self.steps += 1
        self.computed_tokens += tokens
        timed = self.compilations == compilations and not any(work.compaction for work in plan)
        self._flights.append(_Flight(owners, results, tokens, drafting, started if timed else None))
        return True

    def _masks(self, owners: dict[Job, range], drafting: Round | None) -> dict[int, Mask]:
        if not any(job.is_steered for job in owners):
            return {}
        while self._flights:
            self._land()
        drafts: dict[Job, list[int]] = {}
        if drafting:
            tokens, counts = map(np.asarray, drafting.proposal.drafts)
            drafts = {job: tokens[place, : counts[place]].tolist() for place, job in enumerate(drafting.jobs)}
        masks: dict[int, Mask] = {}
        earlier = 0  # drafts, each of which has a row of logits
        for job, rows in owners.items():
            masks |= {rows[0] + earlier + index: mask for index, mask in job.masks(drafts.get(job, [])).items()}
            earlier += len(drafts.get(job, []))
        return masks

    def _move_pages(self, plan: list[Work[Job]]) -> None:
        for work in plan:
            if work.compaction and (job := work.sequence).budget:
                self.runner.evict(job.tokens[: work.start], job.budget, *work.compaction, job.adapter)
                self.evictions += 1
        if copies := [work.copy for work in plan if work.copy]:
            self.runner.copy_pages(copies)

    def _laid_out(self, plan: list[Work[Job]]) -> tuple[list[Span], list[Row], dict[Job, range]]:
        rows: list[Row] = []
        spans, owners = [], {}
        # Neighbours that share an adapter read it once.
        plan = sorted(plan, key=lambda work: -1 if work.sequence.adapter is None else work.sequence.adapter)
        for job, start, end, outputs, *_ in plan:
            job.started = job.started or time.perf_counter()
            tokens = job.tokens[start:end]
            if end > len(job.tokens):
                tokens.append(drawn_by_row(self._flights[-1].rows[job][-1]))
            spans.append(Span(tokens, start, job.pages, outputs, job.evicted, job.adapter))
            if outputs:
                owners[job] = range(len(rows), len(rows) + outputs)
                rows += job.rows(end, outputs)
        return spans, rows, owners

    def _land(self) -> None:
        flight = self._flights[0]
        drawn, bounds, logits = flight.results()
        self.failure = None
        owned = {job: range(bounds[rows.start], bounds[rows.stop]) for job, rows in flight.rows.items()}
        accepted = [len(owned[job]) - 1 for job in flight.drafting.jobs] if flight.drafting else []
        before, self._landed = self._landed, time.perf_counter()
        if self.speculator and self.busy:  # before any reply ends, since it may exchange with other processes
            seconds = flight.started and self._landed - max(flight.started, before)
            self.speculator.note(flight.tokens, seconds, flight.drafting, accepted)
        if flight.drafting:
            flight.drafting.settle(accepted)
        for job, own in owned.items():
            if not job.ended:
                job.answered, known = job.answered or self._landed, len(job.tokens)
                job.look(functools.partial(logits, flight.rows[job].start))
                job.accept(drawn, own.start, len(own))
                self.generated_tokens += len(job.tokens) - known
                if job.ended:
                    self.scheduler.remove(job)
                    job.carry_on(self.scheduler)
        del self._flights[0]
