"""Who guesses the next tokens. A guess can cost time, but it cannot change a reply."""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from samesay.cache import Span
from samesay.decode import Row
from samesay.decode.speculation import Drafts
from samesay.model import CausalLM
from samesay.serving.config import ResolvedConfig
from samesay.serving.device import programs
from samesay.serving.device.runner import Runner
from samesay.serving.execution.jobs import Job


class Ask(NamedTuple):
    job: Job
    row: Row
    room: int  # for this many tokens


class Proposal(NamedTuple):
    drafts: Drafts  # a row for each ask, padded to `max_batch`. It may be on the device.
    counts: list[int]

    @classmethod
    def of(cls, guesses: Sequence[Sequence[int]], rows: int, most: int) -> "Proposal":
        arrays: Any = np.zeros((rows, most), np.int32), np.zeros(rows, np.int32)
        for row, guess in enumerate(guesses):
            arrays[0][row, : len(guess)], arrays[1][row] = guess, len(guess)
        return cls(Drafts(*arrays), [len(guess) for guess in guesses])


class Drafter(Protocol):
    runner: Runner | None  # of its own model and cache, if it has them
    relative_cost: float  # roughly, a token of its own over one of the target's

    def propose(self, asks: Sequence[Ask], rows: int, most: int, least_chance: float) -> Proposal:
        """A drafter that can tell may stop where its drafts have less than that chance of all being right."""

    def backlog(self, job: Job) -> float:
        """What it has to read before it can draft for this job, as the target's tokens that would take as long."""

    def forget(self) -> None:
        """The pool's pages no longer hold what they did."""


class Lookup:
    """Finds the last few tokens earlier in the prompt or reply, and guesses what followed them there.

    Where a constraint leaves no choice, it has no need to guess.
    """

    runner: Runner | None = None
    relative_cost = 0.0
    _MATCHES = 12, 8, 5, 3, 2  # lengths to look for; a longer match is trusted further

    def propose(self, asks: Sequence[Ask], rows: int, most: int, least_chance: float) -> Proposal:
        return Proposal.of([job.forced()[:room] or self.guess(job.tokens, room) for job, _, room in asks], rows, most)

    def guess(self, tokens: list[int], count: int) -> list[int]:
        text = (words := array.array("I", tokens)).tobytes()
        size = words.itemsize
        for length in self._MATCHES:
            end, ending = len(text) - size, text[-length * size :]
            while (at := text.rfind(ending, 0, end)) > 0 and at % size:  # it matched across the edges of tokens
                end = at + len(ending) - 1
            if at >= 0:
                following = tokens[at // size + length :]  # if that runs out, the text is repeating itself
                return [following[index % len(following)] for index in range(min(count, 3 * length - 4))]
        return []

    def backlog(self, job: Job) -> float:
        return 0

    def forget(self) -> None:
        pass


class SmallModel:
    """A model with a pool of its own, whose pages have the same numbers as the target's and so need no allocator.

    It reads a sequence only when asked to draft for it, so while it is of no use it costs nothing. It cannot follow an
    eviction, and goes on with the sequence's first token and as many of its newest as the target kept.
    """

    def __init__(self, model: CausalLM, target: CausalLM, limits: ResolvedConfig, kv_quant: str | None) -> None:
        self.runner: Runner | None = Runner(model, limits, kv_quant)
        self._runner, self._limits, self._vocabulary = self.runner, limits, target.config.vocabulary
        self.relative_cost = _bytes(model) / _bytes(target)
        self._names: dict[int, bytes] = {}  # of what each page holds in this pool, where it is full

    def propose(self, asks: Sequence[Ask], rows: int, most: int, least_chance: float) -> Proposal:
        behind, spans = [], []
        for job, *_ in asks:
            start, known = self._unread(job), len(job.tokens)
            last = start if known - start <= 2 else known - 1
            behind += [(job, start, last)] if start < last else []
            spans.append(_span(job, last, known, outputs=1))
            named = 0 if job.evicted else job.published
            self._names.update(zip(job.pages[:named], job.names, strict=False))
            for page in job.pages[named:]:
                self._names.pop(page, None)
        self._read(behind)
        counts, program = [ask.room for ask in asks], programs.Draft(rows, most, self._vocabulary)
        drafts = self._runner.draft(program, spans, [ask.row for ask in asks], counts, least_chance)
        if least_chance:  # the drafts themselves stay on the device
            counts = np.asarray(drafts.counts)[: len(asks)].tolist()
        for ask, count in zip(asks, counts, strict=True):
            ask.job.drafted = len(ask.job.tokens) + count - 1
        return Proposal(drafts, counts)

    def backlog(self, job: Job) -> float:
        return max(0, len(job.tokens) - self._unread(job) - 2) * self.relative_cost

    def forget(self) -> None:
        self._names.clear()

    def _unread(self, job: Job) -> int:
        """The first position that this pool lacks. Another sequence may have filled a page that they share."""
        page = job.drafted // self._limits.page_size
        while not job.evicted and page < job.published and self._names.get(job.pages[page]) == job.names[page]:
            page += 1
        return min(max(job.drafted, job.evicted, page * self._limits.page_size), len(job.tokens) - 1)

    def _read(self, behind: list[tuple[Job, int, int]]) -> None:
        spans, room = [], self._limits.max_step_tokens
        for job, start, end in behind:
            while start < end:
                spans.append(span := _span(job, start, min(end, start + room), outputs=0))
                start, room = start + len(span.tokens), room - len(span.tokens)
                if not room:
                    self._runner.read_ahead(spans, self._limits.max_step_tokens)
                    spans, room = [], self._limits.max_step_tokens
        if spans:
            self._runner.read_ahead(spans, self._limits.max_step_tokens - room)


def _span(job: Job, start: int, end: int, outputs: int) -> Span:
    tokens = job.tokens[start:end]
    if start == job.evicted:
        tokens[0] = job.tokens[0]
    return Span(tokens, start, job.pages, outputs, job.evicted)


def _bytes(model: CausalLM) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(model))
