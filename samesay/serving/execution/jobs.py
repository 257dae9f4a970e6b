"""What sequences are for: generating a sample, or scoring a prompt. They live on the engine's thread."""

import abc
import copy
import math
from collections.abc import Callable
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

from samesay.cache.budget import Budget
from samesay.decode import Row, Steer, digest
from samesay.decode.draws import PADDING
from samesay.errors import EngineError
from samesay.serving.answer import Answer
from samesay.serving.device.sampler import Results
from samesay.serving.outputs.processor import OutputContext, OutputProcessor, top_logprobs
from samesay.serving.scheduling.scheduler import Scheduler
from samesay.serving.scheduling.sequence import Sequence
from samesay.serving.structured.matching import Stuck
from samesay.serving.structured.state import GrammarState
from samesay.serving.structured.vocabulary import Mask, allows

Report = Callable[["Scoring | EngineError"], None]  # takes a job that has all its logprobs, or why it has not


class Caching(NamedTuple):
    """What decides a sequence's keys and values and who may share them, beside its tokens."""

    salt: bytes
    budget: Budget | None
    adapter: str | None
    steer: Items[Steer] = ()


class Job(Sequence, abc.ABC):
    """A sequence that takes each step's results, and passes them on to its caller."""

    ended = is_constrained = False
    replica = 0  # of the model
    fault: str | None = None  # why the engine ended it, if that was nothing to do with the request
    started = answered = 0.0  # when it first had a slot, and when its first results came, by perf_counter

    @property
    def done(self) -> bool:
        """Whether its caller has the result."""
        return self.ended

    def row(self) -> Row:
        """The job's state on the device, for when it takes a slot."""
        return PADDING._replace(tokens=self.tokens)

    def given(self, end: int, count: int) -> Items[int]:
        """For the logits of the `count` positions before `end`: each one's token to score, or -1 to draw one."""
        return (-1,)

    @abc.abstractmethod
    def accept(self, results: Results, first: int, last: int) -> None:
        """Takes the results from `first` to `last - 1`, and sets `ended` if no more are needed."""

    @abc.abstractmethod
    def abort(self, error: str | None) -> None:
        """Ends early: failed, or cancelled if there is no error."""

    def masks(self, drafts: list[int]) -> dict[int, Mask]:
        """What it may draw after so many of these drafts, where that is not everything. It has all earlier results."""
        return {}

    def relatives(self) -> Items["Job"]:
        """The jobs that are aborted with it, itself included."""
        return [self]

    def carry_on(self, scheduler: Scheduler["Job"]) -> None:
        """Lets a job that has ended and left the scheduler put others in its place."""


class Scoring(Job):
    """Finds the logprobs of the tokens from `start` on, and the `top` most likely tokens in each one's place.

    The tokens before `start` need no logits, so the cache can stand in for them. `report` is told once that it ended.
    """

    def __init__(self, tokens: Items[int], start: int, caching: Caching, report: Report, top: int = 0) -> None:
        super().__init__(list(tokens[:-1]), start - 1, len(tokens) - 1, *caching)
        self._report, self._start, self._scored, self._top = report, start, tokens[start:], top
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []

    def row(self) -> Row:
        return super().row()._replace(sampling=PADDING.settings._replace(top_logprobs=self._top))

    def given(self, end: int, count: int) -> Items[int]:
        last = end + 1 - self._start
        return self._scored[last - count : last]

    def accept(self, results: Results, first: int, last: int) -> None:
        self.logprobs += results.logprobs[first:last]
        if self._top:
            self.top_logprobs += [top_logprobs(results.drawn, row, self._top) for row in range(first, last)]
        if len(self.logprobs) == len(self._scored):
            self._end(self)

    def abort(self, error: str | None) -> None:
        self._end(EngineError(error or "the engine was closed while scoring"))

    def _end(self, result: Any) -> None:
        self.ended = True
        self._report(result)


class Peek(Scoring):
    """Fetches the logits that follow some tokens."""

    def __init__(self, tokens: list[int], caching: Caching, answer: Answer[Any]) -> None:
        super().__init__([*tokens, 0], len(tokens), caching, answer.set)

    def accept(self, results: Results, first: int, last: int) -> None:
        self._end(results.logits(first))


class Generation(Job):
    """Draws one sample of a request."""

    def __init__(self, context: OutputContext, sample: int, caching: Caching) -> None:
        request, prompt = context.request, len(context.request.tokens)
        # The reply's last token is never run through the model.
        super().__init__(list(request.tokens), prompt - 1, prompt + request.stops.max_tokens - 1, *caching)
        self.prompt_length, self._settings, self._sample = prompt, request.sampler, sample
        self._output = OutputProcessor(context, sample)
        self._allowance: int | None = None
        self._grammar = GrammarState(request.rules) if request.rules else None
        self.is_constrained = self._grammar is not None
        self.stuck: dict[int, Stuck] = {}  # at this length, should the drafts take it there

    def row(self) -> Row:
        tokens = self.tokens
        return Row(self._settings, self._sample, digest(tokens), -1, tokens, self.prompt_length, self._allowance)

    def masks(self, drafts: list[int]) -> dict[int, Mask]:
        if self._grammar is None:
            return {}
        masks, grammar, self.stuck = {}, self._grammar, {}
        for index, draft in enumerate([*drafts, None]):
            try:
                mask = grammar.allowed()
            except Stuck as error:
                self.stuck[len(self.tokens) + index] = error
                break
            if mask is not None:
                masks[index] = mask
            if draft is None or not grammar.goes_on_with(draft) or (mask is not None and not allows(mask, draft)):
                break
            (grammar := grammar if index else copy.copy(grammar)).add(draft)
        return masks

    def forced(self) -> list[int]:
        return self._grammar.forced() if self._grammar else []

    def accept(self, results: Results, first: int, last: int) -> None:
        self.pending -= 1
        settings, output = self._settings, self._output
        for row in range(first, last):
            logprob, sampling_logprob = results.logprobs[row], results.sampling_logprobs[row]
            if math.isnan(logprob + sampling_logprob) or len(self.tokens) in self.stuck:
                return self.abort(self._flaw(logprob))
            self.tokens.append(token := results.tokens[row])
            top = top_logprobs(results.drawn, row, settings.top_logprobs) if settings.top_logprobs else None
            output.add(token, logprob, sampling_logprob, top)
            if output.ended:
                return self._end()
            if self._grammar:
                self._grammar.add(token)
        if settings.gain:
            self._allowance = results.drawn.allowance.item(last - 1)
        return None

    def abort(self, error: str | None) -> None:
        self._end()
        self._output.abort(error)

    def _end(self) -> None:
        self.ended, self._grammar, self.stuck = True, None, {}  # a grammar state holds a process

    def _flaw(self, logprob: float) -> str:
        where = f"after position {len(self.tokens) - 1}"
        if stuck := self.stuck.get(len(self.tokens)):
            return f"the constraint failed {where}: {stuck}"
        if math.isnan(logprob):
            return f"the model's logits {where} are not finite"
        return f"{where}, the edited logits rule out every token or hold NaN"
