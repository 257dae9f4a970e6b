"""What sequences are for: generating a sample, or scoring a prompt. They live on the engine's thread."""

import abc
import collections.abc
import copy
import math

import numpy as np

from samesay.cache.budget import Budget
from samesay.decode import Drawn, Row, digest
from samesay.decode.draws import score_row
from samesay.errors import EngineError
from samesay.serving.answer import Answer
from samesay.serving.outputs.processor import OutputContext, OutputProcessor, top_logprobs
from samesay.serving.scheduling.scheduler import Scheduler
from samesay.serving.scheduling.sequence import Sequence
from samesay.serving.structured.matching import Stuck
from samesay.serving.structured.state import GrammarState
from samesay.serving.structured.vocabulary import Mask, allows


class Job(Sequence, abc.ABC):
    ended = is_steered = False
    fault: str | None = None  # why the engine ended it, if that was nothing to do with the request
    started = answered = 0.0  # when its first step was planned, and when its first results came, by perf_counter

    @abc.abstractmethod
    def rows(self, end: int, count: int) -> list[Row]:
        """What to do with the logits of the `count` positions before `end`. Earlier results may be still to come."""

    @abc.abstractmethod
    def accept(self, drawn: Drawn, first: int, count: int) -> None:
        """Takes those rows' results, and sets `ended` if no more are needed."""

    def look(self, logits: collections.abc.Callable[[], np.ndarray]) -> None:
        """Comes before `accept`, with a way to fetch its first row's logits."""

    @abc.abstractmethod
    def abort(self, error: str | None) -> None:
        """Ends early: failed, or cancelled if there is no error."""

    @property
    def draftable(self) -> int:
        """How many drafts could be of use after the token that it draws next."""
        return 0

    def masks(self, drafts: list[int]) -> dict[int, Mask]:
        """What it may draw after so many of these drafts, where that is not everything. It has all earlier results."""
        return {}

    def forced(self) -> list[int]:
        """Tokens that it is sure to draw next."""
        return []

    def relatives(self) -> collections.abc.Sequence["Job"]:
        """Those that are aborted with it, itself included."""
        return [self]

    def carry_on(self, scheduler: Scheduler["Job"]) -> None:
        """It has ended and left the scheduler, and may put others in its place."""


class Scoring(Job):
    def __init__(
        self,
        tokens: collections.abc.Sequence[int],
        family: bytes,
        adapter: int | None,
        kv_budget: int | None,
        answer: Answer[list[float]],
    ) -> None:
        super().__init__(list(tokens[:-1]), 0, family, _budget(kv_budget), adapter)
        self._answer = answer
        self._following = tokens[1:]
        self._logprobs: list[float] = []

    def rows(self, end: int, count: int) -> list[Row]:
        return [score_row(token) for token in self._following[end - count : end]]

    def accept(self, drawn: Drawn, first: int, count: int) -> None:
        self._logprobs += drawn.logprobs[first : first + count].tolist()
        if len(self._logprobs) == len(self._following):
            self.ended = True
            self._answer.set(self._logprobs)

    def abort(self, error: str | None) -> None:
        self.ended = True
        self._answer.set(EngineError(error or "the engine was closed while scoring"))


class Peek(Job):
    """Fetches the logits that follow some tokens."""

    def __init__(
        self, tokens: list[int], family: bytes, adapter: int | None, kv_budget: int | None, answer: Answer[np.ndarray]
    ) -> None:
        super().__init__(tokens, len(tokens) - 1, family, _budget(kv_budget), adapter)
        self._answer = answer

    def rows(self, end: int, count: int) -> list[Row]:
        return [score_row(0)]

    def look(self, logits: collections.abc.Callable[[], np.ndarray]) -> None:
        self._logits = logits()

    def accept(self, drawn: Drawn, first: int, count: int) -> None:
        self.ended = True
        self._answer.set(self._logits)

    def abort(self, error: str | None) -> None:
        self.ended = True
        self._answer.set(EngineError(error or "the engine was closed"))


class Generation(Job):
    def __init__(self, destination: OutputContext, sample: int, family: bytes, adapter: int | None) -> None:
        self._request = request = destination.request
        super().__init__(
            list(request.tokens), len(request.tokens) - 1, family, _budget(request.sampling.kv_budget), adapter
        )
        self._row = Row(
            request.on_device, sample, digest(request.tokens), tokens=self.tokens, prompt_length=len(self.tokens)
        )
        self._transcript = OutputProcessor(destination, sample)
        self._limit = len(request.tokens) + request.sampling.max_tokens
        self._course, self.is_steered = (
            GrammarState(request.rules) if request.rules else None,
            request.rules is not None,
        )
        self._stuck: dict[int, Stuck] = {}  # at this length, should the drafts take it there

    @property
    def draftable(self) -> int:
        """None for the first token, which a drafter reading the prompt would hold up."""
        return self._limit - len(self.tokens) - 1 if len(self.tokens) > len(self._request.tokens) else 0

    def rows(self, end: int, count: int) -> list[Row]:
        self.expected += end + 1 < self._limit  # the reply's last token is never run through the model
        return [self._row]

    def masks(self, drafts: list[int]) -> dict[int, Mask]:
        if self._course is None or self.ended:
            return {}
        masks, course, self._stuck = {}, self._course, {}
        for index, draft in enumerate([*drafts, None]):
            try:
                mask = course.allowed()
            except Stuck as error:
                self._stuck[len(self.tokens) + index] = error
                break
            if mask is not None:
                masks[index] = mask
            if draft is None or not course.goes_on_with(draft) or (mask is not None and not allows(mask, draft)):
                break
            (course := course if index else copy.copy(course)).add(draft)
        return masks

    def forced(self) -> list[int]:
        return self._course.forced() if self._course else []

    def accept(self, drawn: Drawn, first: int, count: int) -> None:
        self.expected -= len(self.tokens) + 1 < self._limit
        for row in range(first, first + count):
            logprob, sampling_logprob = drawn.logprobs.item(row), drawn.sampling_logprobs.item(row)
            if stuck := self._stuck.get(len(self.tokens)):
                self.abort(f"the constraint failed after position {len(self.tokens) - 1}: {stuck}")
            elif math.isnan(logprob):
                self.abort(f"the model's logits after position {len(self.tokens) - 1} are not finite")
            elif math.isnan(sampling_logprob):
                self.abort(f"after position {len(self.tokens) - 1}, the edited logits rule out every token or hold NaN")
            else:
                self.tokens.append(token := drawn.tokens.item(row))
                top = top_logprobs(drawn, row, self._request.sampling.top_logprobs)
                self._transcript.add(token, logprob, sampling_logprob, top)
                self.ended = self._transcript.ended
            if self.ended:
                return
            if self._course:
                self._course.add(token)
        self._row = self._row._replace(digest=drawn.digest[row].tolist(), allowance=drawn.allowance.item(row))

    def abort(self, error: str | None) -> None:
        self.ended = True
        self._transcript.abort(error)


def _budget(slots: int | None) -> Budget | None:
    return None if slots is None else Budget.of(slots)
