"""The jobs that score continuations. A context with several is computed first, and they fork from it as beams do.

A row of logits scores one token, so each continuation runs the context's last token again, and nothing else of it.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from samesay.errors import EngineError
from samesay.serving.answer import Answer
from samesay.serving.device.sampler import Results
from samesay.serving.execution.jobs import Caching, Job, Scoring
from samesay.serving.inputs.pairs import Pair
from samesay.serving.outputs.replies import Likelihood
from samesay.serving.scheduling.scheduler import Scheduler


class _Choice(NamedTuple):
    """A continuation, and where its result goes."""

    tokens: tuple[int, ...]
    answer: Answer[Likelihood]

    def report(self, result: Scoring | EngineError) -> None:
        if isinstance(result, EngineError):
            return self.answer.set(result)
        is_likeliest = all(token in top for token, top in zip(self.tokens, result.top_logprobs, strict=True))
        is_greedy = is_likeliest and not any(map(math.isnan, result.logprobs))
        return self.answer.set(Likelihood(tokens=list(self.tokens), logprobs=result.logprobs, is_greedy=is_greedy))


def likelihood_jobs(
    pairs: Sequence[Pair], answers: Sequence[Answer[Likelihood]], new_caching: Callable[[], Caching]
) -> list[Job]:
    """The jobs to start with, in order of their contexts: those that begin alike then run while the pool has that."""
    by_context: dict[tuple[int, ...], list[_Choice]] = {}
    for (context, continuation), answer in zip(pairs, answers, strict=True):
        by_context.setdefault(context, []).append(_Choice(continuation, answer))
    jobs: list[Job] = []
    for context in sorted(by_context):
        choices, caching = by_context[context], new_caching()
        # A cache that has evicted is its sequence's own, so under a budget they share only the full pages before that.
        if len(choices) > 1 and len(context) > 1 and caching.budget is None:
            jobs.append(Stem(context, choices, caching))
        else:
            jobs += [Scoring(context + x.tokens, len(context), caching, x.report, top=1) for x in choices]
    return jobs


class Stem(Job):
    """Computes all but the last token of a context. It then feeds the scheduler branches, a batch of them at most."""

    def __init__(self, context: tuple[int, ...], choices: Sequence[_Choice], caching: Caching) -> None:
        # It asks for one row of logits that nobody reads, since only a job with results is told that a step has ended.
        super().__init__(list(context[:-1]), len(context) - 2, len(context) - 1, *caching, forks=True)
        self.context, self.caching = context, caching
        self._choices, self._unstarted = choices, deque(choices)
        self._branches: dict[Branch, None] = {}

    @property
    def done(self) -> bool:
        return all(choice.answer.ready for choice in reversed(self._choices))

    def given(self, end: int, count: int) -> Sequence[int]:
        return self.context[-1:]

    def accept(self, results: Results, first: int, last: int) -> None:
        self.ended = True

    def abort(self, error: str | None) -> None:
        for job in self.relatives():
            job.ended = True
        for choice in self._choices:
            if not choice.answer.ready:
                choice.report(EngineError(error or "the engine was closed while scoring"))

    def relatives(self) -> Sequence[Job]:
        return [self, *self._branches]

    def carry_on(self, scheduler: Scheduler[Job]) -> None:
        count = min(len(self._unstarted), scheduler.config.max_batch - len(self._branches))
        branches = [Branch(self, self._unstarted.popleft()) for _ in range(count)]
        self._branches |= dict.fromkeys(branches)
        scheduler.add(branches, self.flow, first=True)
        if not self._branches:
            scheduler.cache.discard_tail(self)

    def replace(self, branch: "Branch", scheduler: Scheduler[Job]) -> None:
        """Starts the next branch, if there is one, in place of one that has ended."""
        del self._branches[branch]
        self.carry_on(scheduler)


class Branch(Scoring):
    """Scores a continuation, from its stem's full pages and a copy of the last one."""

    def __init__(self, stem: Stem, choice: _Choice) -> None:
        super().__init__(stem.context + choice.tokens, len(stem.context), stem.caching, choice.report, top=1)
        self.forks, self.names, self.replica, self._stem = True, list(stem.names), stem.replica, stem

    @property
    def done(self) -> bool:
        return self._stem.done

    def abort(self, error: str | None) -> None:
        self._stem.abort(error)

    def relatives(self) -> Sequence[Job]:
        return self._stem.relatives()

    def carry_on(self, scheduler: Scheduler[Job]) -> None:
        scheduler.cache.discard_tail(self)
        self._stem.replace(self, scheduler)
