"""Beam search, with transformers' scores and its default rule for stopping.

Each beam of each round is a job of its own that wants one row of logits. It finds its parent's pages as it would any
prefix, and copies the last one if that is not full. So the scheduler knows nothing of searches, a search may be wider
than a batch, and a page that has been lost is computed again.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from samesay.cache.pool import PagePool, page_name
from samesay.decode import Drawn, Row, Sampling
from samesay.serving.execution.jobs import Job
from samesay.serving.outputs.processor import OutputContext, OutputProcessor, top_logprobs
from samesay.serving.outputs.replies import TopLogprobs
from samesay.serving.scheduling.scheduler import Scheduler


class _Path(NamedTuple):
    logprob: float
    steps: tuple[tuple[int, TopLogprobs], ...]  # each token, and the choices that it was among


class Search:
    def __init__(self, destination: OutputContext, family: bytes, adapter: int | None) -> None:
        self.adapter = adapter
        self._destination, self._sampling = destination, destination.request.sampling
        self._width, self._ending_tokens = self._sampling.beams or 1, destination.ending_tokens
        # Enough for a full set of beams to go on from any one, even if every ending token is among its best.
        self.choices = max(self._width + len(self._ending_tokens), self._sampling.top_logprobs)
        self.row = Row(Sampling(temperature=0, seed=0, top_logprobs=self.choices), 0, (0, 0))
        self.beams = [Beam(self, _Path(0, ()), list(destination.request.tokens), family, [])]
        self._finished: list[_Path] = []
        self._stale: list[bytes] = []  # the names of the pages that the round before left part full

    def carry_on(self, scheduler: Scheduler[Job]) -> None:
        if not all(beam.ended for beam in self.beams):
            return
        scheduler.pool.discard(self._stale)
        self._stale = [beam.tail for beam in self.beams if beam.tail]
        if any(not beam.choices for beam in self.beams):
            self.abort(f"the model's logits after position {len(self.beams[0].tokens) - 1} are not finite")
        elif beams := self._next_round():
            self.beams = beams
            scheduler.resume(beams)
        else:
            scheduler.pool.discard(self._stale)
            self._deliver(self._finished)

    def abort(self, error: str | None) -> None:
        """The replies are empty, since no beam is the answer until the search ends."""
        for beam in self.beams:
            beam.ended = True
        for sample in self._samples:
            OutputProcessor(self._destination, sample).abort(error)

    def _next_round(self) -> list["Beam"]:
        sampling, length = self._sampling, len(self.beams[0].path.steps) + 1
        options = [
            (beam.path.logprob + logprob, beam, token)
            for beam in self.beams
            for token, logprob in beam.choices.items()
            if length > sampling.min_tokens or token not in self._ending_tokens
        ]
        beams: list[Beam] = []
        for rank, (logprob, parent, token) in enumerate(sorted(options, key=lambda option: -option[0])):
            path = _Path(logprob, (*parent.path.steps, (token, parent.choices)))
            if token not in self._ending_tokens and length < sampling.max_tokens:
                beams.append(Beam(self, path, [*parent.tokens, token], parent.family, list(parent.names)))
            elif rank < self._width:
                self._finished.append(path)
            if rank + 1 >= self._width and (len(beams) == self._width or length == sampling.max_tokens):
                break
        self._finished = heapq.nlargest(self._width, self._finished, key=self._score)
        full = len(self._finished) == self._width
        return [] if beams and full and self._score(beams[0].path) <= self._score(self._finished[-1]) else beams

    def _score(self, path: _Path) -> float:
        """Only the reply's tokens count towards its length."""
        return path.logprob / len(path.steps) ** self._sampling.length_penalty

    @property
    def _samples(self) -> range:
        return range(self._sampling.first_sample, self._sampling.first_sample + self._sampling.n)

    def _deliver(self, best: Sequence[_Path]) -> None:
        for sample in self._samples:
            transcript = OutputProcessor(self._destination, sample)
            for token, choices in best[sample].steps:
                if not transcript.ended:
                    transcript.add(
                        token, choices[token], 0.0, dict(list(choices.items())[: self._sampling.top_logprobs])
                    )


class Beam(Job):
    def __init__(self, search: Search, path: _Path, tokens: list[int], family: bytes, names: list[bytes]) -> None:
        super().__init__(tokens, len(tokens) - 1, family, adapter=search.adapter, names=names)
        self.path, self._search = path, search
        self.choices: TopLogprobs = {}
        self.tail: bytes | None = None  # the name of the part-full page that it has left for its children

    def inherit(self, pool: PagePool, page_size: int) -> tuple[int, int] | None:
        """If it lacks only its parent's tail, it copies that instead of computing it."""
        missing = min(self.wanted, len(self.tokens) - 1) - self.computed
        if self.computed % page_size or not 0 < missing < page_size:
            return None
        if not (found := pool.find([self._tail_name(self.computed + missing, page_size)])):
            return None
        self.computed += missing
        return found[0], self.pages[self.computed // page_size]

    def release(self, pool: PagePool, page_size: int, *, keep: bool) -> None:
        """Its children go on from its end, so all its pages stay to be found, even with no prefix cache."""
        if self.computed == len(self.tokens) and self.computed % page_size:
            self.tail = self._tail_name(self.computed, page_size)
            pool.publish(self.pages[-1], self.tail)
        super().release(pool, page_size, keep=True)

    def rows(self, end: int, count: int) -> list[Row]:
        return [self._search.row]

    def accept(self, drawn: Drawn, first: int, count: int) -> None:
        self.ended = True
        if not math.isnan(drawn.logprobs.item(first)):
            self.choices = top_logprobs(drawn, first, self._search.choices)

    def abort(self, error: str | None) -> None:
        self._search.abort(error)

    def relatives(self) -> Sequence[Job]:
        return self._search.beams

    def carry_on(self, scheduler: Scheduler[Job]) -> None:
        self._search.carry_on(scheduler)

    def _tail_name(self, length: int, page_size: int) -> bytes:
        full = length // page_size
        return page_name(
            self.name(full - 1, page_size) if full else self.family, self.tokens[full * page_size : length]
        )
