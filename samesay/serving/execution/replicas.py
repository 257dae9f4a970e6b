"""Data parallelism: a step loop for each copy of the model. Without a mesh's axis "data" there is one."""

from collections.abc import Iterable, Iterator, Sequence

from samesay.serving.execution.jobs import Job
from samesay.serving.execution.loop import StepLoop
from samesay.serving.execution.warming import warm_up
from samesay.serving.execution.weights import WeightsVersion
from samesay.serving.scheduling.router import Router


class Replicas:
    """The loops take turns on one thread. Each has started a step before it waits for the last, so all keep busy."""

    def __init__(self, loops: list[StepLoop]) -> None:
        self.loops, self.explain = loops, loops[0].explain
        self._router = Router(loops[0].runner.config)

    @property
    def busy(self) -> bool:
        return any(loop.busy for loop in self.loops)

    @property
    def failure(self) -> str | None:
        """The error that the last step to end raised, if any."""
        return max(self.loops, key=lambda loop: loop.ended_at).failure

    def holds(self, weights: WeightsVersion) -> bool:
        """Whether it has these weights, whatever their adapters."""
        return all(loop.runner.model is weights.pretrained.model for loop in self.loops)

    def install(self, weights: WeightsVersion, jobs: Sequence[Job] = ()) -> None:
        for loop in self.loops:
            loop.install(weights.pretrained.model, weights.stack, jobs)

    def add(self, jobs: Sequence[Job], flow: int) -> None:
        if len(self.loops) > 1:
            replicas = self._router.route(jobs, [loop.scheduler.load for loop in self.loops])
            for job, replica in zip(jobs, replicas, strict=True):
                job.replica = replica
        for replica, loop in enumerate(self.loops):
            loop.scheduler.add([job for job in jobs if job.replica == replica], flow)

    def advance(self) -> None:
        for loop in self.loops:
            loop.advance()

    def abort(self, jobs: Iterable[Job], error: str | None) -> None:
        for job in jobs:
            self.loops[job.replica].abort([job], error)

    def warm_up(self) -> Iterator[object]:
        for loop in self.loops:
            yield from warm_up(loop)

    def drop_cache(self) -> None:
        for loop in self.loops:
            loop.drop_cache()

    def close(self, error: str | None) -> None:
        for loop in self.loops:
            loop.close(error)
