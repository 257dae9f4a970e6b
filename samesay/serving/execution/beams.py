"""Beam search, with transformers' scores and its default rule for stopping.

Each beam of each round is a job of its own that wants one row of logits. It finds its parent's pages as it would any
prefix. So the scheduler knows nothing of searches, a search may be wider than a batch, and a page that has been lost is
computed again.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from samesay import decimals
from samesay.decode import Row
from samesay.decode.lowering import SamplerSettings
from samesay.serving.device.sampler import Results
from samesay.serving.execution.jobs import Caching, Job
from samesay.serving.outputs.processor import OutputContext, OutputProcessor, top_logprobs
from samesay.serving.outputs.replies import TopLogprobs
from samesay.serving.scheduling.scheduler import Scheduler


class _Path(NamedTuple):
    logprob: float
    steps: tuple[tuple[int, TopLogprobs], ...]  # each token, and the choices that it was among


class Search:
    def __init__(self, context: OutputContext, caching: Caching) -> None:
        self._sampling = sampling = context.request.sampling
        self._width, self._stops, self.caching = sampling.beams or 1, context.request.stops, caching
        samples = range(sampling.first_sample, sampling.first_sample + sampling.n)
        self.outputs = {sample: OutputProcessor(context, sample) for sample in samples}
        # Enough for a full set of beams to go on from any one, even if every ending token is among its best.
        self.choices = max(self._width + len(self._stops.tokens), sampling.top_logprobs)
        self.beams = [Beam(self, _Path(0, ()), list(context.request.tokens), [])]
        self._parents: list[Beam] = []
        self._finished: list[_Path] = []

    def carry_on(self, scheduler: Scheduler[Job]) -> None:
        if not all(beam.ended for beam in self.beams):
            return
        spent, self._parents = self._parents, self.beams
        if any(not beam.choices for beam in self.beams):
            self.abort(f"the model's logits after position {len(self.beams[0].tokens) - 1} are not finite")
        elif beams := self._next_round():
            scheduler.add(beams, self.beams[0].flow, first=True)
            self.beams = beams
        else:
            self._deliver()
        for beam in spent + self._parents * (self.beams is self._parents):
            scheduler.cache.discard_tail(beam)

    def abort(self, error: str | None) -> None:
        """Ends with empty replies, since no beam is the answer until the search ends."""
        for beam in self.beams:
            beam.ended = True
        for output in self.outputs.values():
            output.abort(error)

    def _next_round(self) -> list["Beam"]:
        stops, length = self._stops, len(self.beams[0].path.steps) + 1
        options = [
            (beam.path.logprob + logprob, beam, token)
            for beam in self.beams
            for token, logprob in beam.choices.items()
            if length > stops.min_tokens or token not in stops.tokens
        ]
        beams: list[Beam] = []
        for rank, (logprob, parent, token) in enumerate(sorted(options, key=lambda option: -option[0])):
            path = _Path(logprob, (*parent.path.steps, (token, parent.choices)))
            if token not in stops.tokens and length < stops.max_tokens:
                beams.append(Beam(self, path, [*parent.tokens, token], list(parent.names)))
            elif rank < self._width:
                self._finished.append(path)
            if rank + 1 >= self._width and (len(beams) == self._width or length == stops.max_tokens):
                break
        self._finished = heapq.nlargest(self._width, self._finished, key=self._score)
        full = len(self._finished) == self._width
        return [] if beams and full and self._score(beams[0].path) <= self._score(self._finished[-1]) else beams

    def _score(self, path: _Path) -> float:
        """A path's score. Only the reply's tokens count towards its length."""
        return path.logprob / decimals.power(len(path.steps), self._sampling.length_penalty)

    def _deliver(self) -> None:
        top = self._sampling.top_logprobs
        for sample, output in self.outputs.items():
            for token, choices in self._finished[sample].steps:
                if not output.ended:
                    output.add(token, choices[token], 0.0, dict(list(choices.items())[:top]) if top else None)


class Beam(Job):
    def __init__(self, search: Search, path: _Path, tokens: list[int], names: list[bytes]) -> None:
        super().__init__(tokens, len(tokens) - 1, len(tokens), *search.caching, forks=True, names=names)
        self.path, self._search = path, search
        self.choices: TopLogprobs = {}

    @property
    def done(self) -> bool:
        return all(output.ended for output in self._search.outputs.values())

    def row(self) -> Row:
        return Row(SamplerSettings(top_logprobs=self._search.choices), 0, (0, 0), tokens=self.tokens)

    def accept(self, results: Results, first: int, last: int) -> None:
        self.ended = True
        if not math.isnan(results.logprobs[first]):
            self.choices = top_logprobs(results.drawn, first, self._search.choices)

    def abort(self, error: str | None) -> None:
        self._search.abort(error)

    def relatives(self) -> Sequence[Job]:
        return self._search.beams

    def carry_on(self, scheduler: Scheduler[Job]) -> None:
        self._search.carry_on(scheduler)
