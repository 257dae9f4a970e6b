"""Plan, run, record. With overlap, the host records one step and plans the next while the device runs another.

A step that is planned ahead starts from each sequence's newest token and length on the device, which the host has yet
to learn. A sequence that turns out to have ended costs one wasted row. A constrained sequence needs its last token only
for the sampler, so the step before is recorded while the model runs.
"""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from samesay.model import CausalLM
from samesay.model.lora.adapting import Stack
from samesay.serving.device.runner import Runner
from samesay.serving.device.sampler import Results, Sampler
from samesay.serving.execution.hosts import Hosts
from samesay.serving.execution.jobs import Generation, Job
from samesay.serving.scheduling.scheduler import Scheduler, Work
from samesay.serving.speculative.speculator import Round, Speculator
from samesay.serving.structured.vocabulary import Mask

logger = logging.getLogger(__name__)


class _Flight(NamedTuple):
    """A step whose results have not been recorded."""

    work: list[Work[Job]]
    results: Callable[[], Results]
    tokens: int
    drafting: Round | None
    started: float | None  # None if its time tells nothing, as when something was compiled for it


class StepLoop:
    """Runs the steps. With other `hosts`, every fault is raised, since they may not have met it."""

    def __init__(self, runner: Runner, speculator: Speculator | None, hosts: Hosts | None, *, overlap: int) -> None:
        """The step after one of up to `overlap` tokens is planned ahead."""
        self.runner, self.speculator, self.scheduler = runner, speculator, Scheduler[Job](runner.config)
        self.sampler = Sampler(runner.launcher, runner.config, runner.model.config.vocabulary)
        self.runners = [runner, *([speculator.drafter.runner] if speculator and speculator.drafter.runner else [])]
        self.steps = self.overlaps = self.computed_tokens = self.generated_tokens = 0
        self.failure: str | None = None  # what the last step raised
        self.ended_at = 0.0  # when that step ended, by perf_counter
        self._overlap, self._hosts = overlap, hosts
        self._flights: list[_Flight] = []

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or bool(self._flights)

    @property
    def compilations(self) -> int:
        return sum(runner.launcher.compilations for runner in self.runners)

    def install(self, model: CausalLM, stack: Stack, jobs: Iterable[Job]) -> None:
        """Makes ready for new jobs, while those under way keep their adapters. Other weights need an idle loop."""
        if model is not self.runner.model:
            self.forget()  # a page's name says which adapter it is of, but not which weights
        elif stack is (installed := self.runner.stack):
            return
        elif lost := {x.adapter for x in self.scheduler.running + self.scheduler.waiting} - {None, *stack.adapters}:
            if all(job.adapter in (None, *installed.adapters) for job in jobs):
                return
            stack = Stack.of(model, {**stack.adapters, **{x: y for x, y in installed.adapters.items() if x in lost}})
        self.runner.install(model, stack)

    def advance(self) -> None:
        try:
            ahead = self.scheduler.busy and self._launch() and self._flights[-1].tokens <= self._overlap
            while len(self._flights) > (1 if ahead and self.scheduler.busy else 0):
                self._land()
        except Exception as error:  # no request can cause this: the device has failed, or run out of memory
            self.failure, self.ended_at = self.explain("a step", error), time.perf_counter()
            lost = [job for flight in self._flights for job, *_ in flight.work]
            self.abort([*self.scheduler.running, *lost], self.failure)
            self.drop_cache()  # the jobs in the queue get a fresh one

    def explain(self, what: str, error: Exception) -> str:
        """The message for a fault that the engine will outlive."""
        if self._hosts:
            raise error
        logger.debug("%s failed", what, exc_info=error)
        return f"{what} failed: {type(error).__name__}: {error}"

    def abort(self, jobs: Iterable[Job], error: str | None) -> None:
        for job in jobs:
            for relative in job.relatives():
                self.scheduler.remove(relative)
            if not job.done:
                job.relatives()[0].fault = error or "the request was cancelled, or the engine was closed"
                with contextlib.suppress(Exception):  # only waking its caller can raise, and the result is there
                    job.abort(error)

    def close(self, error: str | None) -> None:
        self.abort([*self.scheduler.running, *self.scheduler.waiting], error)
        with contextlib.suppress(Exception):  # nobody is waiting for these, but Python must not end in mid-step
            while self._flights and not error:
                self._land()
        for runner in self.runners:
            runner.release_all()

    def drop_cache(self) -> None:
        self._flights.clear()
        for runner in self.runners:
            runner.release_cache()
        self.forget()

    def forget(self) -> None:
        """Forgets what the pages and the slots hold. Nothing may be running."""
        self.scheduler.cache.forget()
        self.sampler.reset()
        if self.speculator:
            self.speculator.drafter.forget()

    def _launch(self) -> bool:
        """Starts a step. False means that every sequence is waiting for its last results."""
        scheduler, runner, sampler = self.scheduler, self.runner, self.sampler
        before, now = (self.compilations, scheduler.cache.evictions), time.perf_counter()
        work, admitted = scheduler.plan()
        for job in admitted:
            job.started = job.started or now
        sampler.seat({job.slot: job.row() for job in admitted}, (job.slot for job in scheduler.running))
        if runner.stack.adapters:  # neighbours that share an adapter read it once
            work.sort(key=lambda own: own[0].adapter or "")
        tokens, given = 0, list[int]()
        for job, start, end, outputs in work:
            tokens += end - start
            if outputs:
                given += job.given(end, outputs)
        drafting, started = None, time.perf_counter()
        if self.speculator:
            self.speculator.drafter.welcome(admitted)
            # None for a first token, which a drafter that is reading the prompt would hold up. And a head could not
            # yet read what this step computes or shares.
            decoding = (job for job, start, end, n in work if n and end == start + 1 and 0 < job.prompt_length < end)
            jobs = [job for job in decoding if job not in admitted]
            drafting = self.speculator.propose(jobs, tokens, scheduler.cache, sampler, ahead=bool(self._flights))
        runner.apply(scheduler.cache.changes())
        if not work:
            return False
        tokens += sum(drafting.counts.values()) if drafting else 0
        self.overlaps += bool(self._flights)
        values, rows = runner.start(work, given, tokens, sampler.latest, drafting.drafts if drafting else None)
        results = sampler.start(values, rows, self._masks(work, drafting))
        self.steps += 1
        self.computed_tokens += tokens
        timed = before == (self.compilations, scheduler.cache.evictions)
        self._flights.append(_Flight(work, results, tokens, drafting, started if timed else None))
        return True

    def _masks(self, work: list[Work[Job]], drafting: Round | None) -> dict[int, Mask]:
        """The masks of constrained jobs, by row of logits. Each draft has a row too."""
        if not any([own[0].is_constrained for own in work]):  # noqa: C419 - a list is the faster
            return {}
        while self._flights:
            self._land()
        masks, row, by_slot = dict[int, Mask](), 0, drafting.fetch(self.sampler) if drafting else {}
        for job, _, _, outputs in work:
            drafts = by_slot.get(job.slot, [])
            try:
                masks |= {row + at: mask for at, mask in job.masks(drafts).items()} if outputs and job.table else {}
            except Exception as error:
                self.abort([job], self.explain("working out the constraint", error))
            row += outputs + len(drafts)
        if self._hosts:  # a limit on time or memory may be passed on one host alone
            self._hosts.expect_same(
                [list(job.stuck) for job, *_ in work if isinstance(job, Generation)], "a constraint's failure"
            )
        return masks

    def _land(self) -> None:
        """Waits for the oldest step, and records its results."""
        work, fetch, tokens, drafting, started = self._flights[0]
        results, row, scheduler = fetch(), 0, self.scheduler
        if self._hosts:
            self._hosts.check_expected()
        bounds, self.failure = results.bounds, None
        before, self.ended_at = self.ended_at, time.perf_counter()
        if self.speculator and scheduler.busy:  # before any reply ends, since it may exchange with other processes
            rows = itertools.accumulate((outputs for *_, outputs in work), initial=0)
            asked = {x: at for (x, *_), at in zip(work, rows, strict=False) if drafting and x in drafting.counts}
            outcome = {x: (results.drafted[at], bounds[at + 1] - bounds[at] - 1) for x, at in asked.items()}
            seconds = started and self.ended_at - max(started, before)
            self.speculator.note(tokens, seconds, drafting, outcome, scheduler.cache)
        for job, _, _, outputs in work:
            row += outputs
            if not outputs or job.ended:
                continue
            job.answered, known = job.answered or self.ended_at, len(job.tokens)
            try:
                job.accept(results, bounds[row - outputs], bounds[row])
                self.generated_tokens += len(job.tokens) - known
                if job.ended:
                    scheduler.remove(job)
                    job.carry_on(scheduler)
            except Exception as error:
                self.abort([job], self.explain("recording the results", error))
        if drafting:
            drafting.author.settle(drafting.counts)
        del self._flights[0]
