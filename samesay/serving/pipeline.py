"""Plan, run, record. With overlap, the host records one step and plans the next while the device runs another.

A step that is planned ahead needs the tokens that the step before it is still drawing. It names them by their rows, and
the device fills them in. A sequence that turns out to have ended costs one wasted row; its pages can be given away at
once all the same, since the device runs steps in order.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from samesay.cache import Span
from samesay.decode import Drawn, Row
from samesay.serving.jobs import Job
from samesay.serving.runner import Runner, drawn_by_row
from samesay.serving.scheduler import Scheduler


class _Flight(NamedTuple):
    """A step whose results have not been recorded."""

    rows: dict[Job, range]
    results: Callable[[], Drawn]


class Pipeline:
    def __init__(self, runner: Runner, scheduler: Scheduler[Job], *, overlap: bool) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.steps = self.overlaps = self.computed_tokens = self.evictions = 0
        self._overlap = overlap
        self._flights: list[_Flight] = []

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def advance(self) -> None:
        """If it raises, call `fail`."""
        ahead = self._launch() and self._overlap
        while len(self._flights) > (1 if ahead and self.busy else 0):
            self._land()

    def abort(self, jobs: Iterable[Job], error: str | None) -> None:
        for job in jobs:
            if self.scheduler.remove(job) and not job.ended:
                job.abort(error)

    def fail(self, error: str) -> None:
        """Those in the steps that were lost are told, and those in the queue get a fresh cache."""
        self.abort([*self.scheduler.running, *(job for flight in self._flights for job in flight.rows)], error)
        self.drop_cache()

    def close(self, error: str | None) -> None:
        self.abort([*self.scheduler.running, *self.scheduler.waiting], error)
        with contextlib.suppress(Exception):  # nobody is waiting for these, but Python must not end in mid-step
            while self._flights and not error:
                self._land()
        self.runner.release_all()

    def drop_cache(self) -> None:
        self._flights.clear()
        self.runner.release_cache()
        self.scheduler.forget_pages()

    def _launch(self) -> bool:
        """False if every sequence is waiting for its last results."""
        rows: list[Row] = []
        spans, owners = [], {}
        for job, start, end, outputs, compaction in self.scheduler.plan():
            if compaction and job.budget:
                self.runner.evict(job.tokens[:start], job.budget, *compaction)
                self.evictions += 1
            tokens = job.tokens[start:end]
            if end > len(job.tokens):
                tokens.append(drawn_by_row(self._flights[-1].rows[job][-1]))
            spans.append(Span(tokens, start, job.pages, outputs, job.evicted))
            if outputs:
                owners[job] = range(len(rows), len(rows) + outputs)
                rows += job.rows(end, outputs)
        if spans:
            self.overlaps += bool(self._flights)
            self._flights.append(_Flight(owners, self.runner.start(spans, rows)))
            self.steps += 1
            self.computed_tokens += sum(len(span.tokens) for span in spans)
        return bool(spans)

    def _land(self) -> None:
        flight = self._flights[0]
        drawn = flight.results()
        for job, rows in flight.rows.items():
            if not job.ended:
                job.accept(drawn, rows.start, len(rows))
                if job.ended:
                    self.scheduler.remove(job)
        del self._flights[0]
