"""What sequences are for: generating a sample, or scoring a prompt. They live on the engine's thread."""

import abc
import dataclasses
import math
from collections.abc import Callable

from samesay.cache.budget import Budget
from samesay.decode import Drawn, Row, digest
from samesay.decode.stepping import score_row
from samesay.errors import EngineError, Error
from samesay.model import Tokenizer
from samesay.serving import records
from samesay.serving.handoff import Answer, Outlet
from samesay.serving.replies import Chunk, Reply, TopLogprobs
from samesay.serving.requests import Request
from samesay.serving.scheduler import Sequence
from samesay.serving.text import Detokenizer, StopFilter


class Job(Sequence, abc.ABC):
    ended = False

    @abc.abstractmethod
    def rows(self, end: int, count: int) -> list[Row]:
        """What to do with the logits of the `count` positions before `end`. Earlier results may be still to come."""

    @abc.abstractmethod
    def describe(self) -> object:
        """What it is for, in a form that prints the same in every process."""

    @abc.abstractmethod
    def accept(self, drawn: Drawn, first: int, count: int) -> None:
        """Takes those rows' results, and sets `ended` if no more are needed."""

    @abc.abstractmethod
    def abort(self, error: str | None) -> None:
        """Ends early: failed, or cancelled if there is no error."""


class Scoring(Job):
    def __init__(self, tokens: tuple[int, ...], family: bytes, kv_budget: int | None) -> None:
        super().__init__(list(tokens[:-1]), 0, family, _budget(kv_budget))
        self.answer: Answer[list[float]] = Answer()
        self._following = tokens[1:]
        self._logprobs: list[float] = []

    def rows(self, end: int, count: int) -> list[Row]:
        return [score_row(token) for token in self._following[end - count : end]]

    def describe(self) -> object:
        return self.tokens[:1], self._following, self.budget

    def accept(self, drawn: Drawn, first: int, count: int) -> None:
        self._logprobs += drawn.logprobs[first : first + count].tolist()
        if len(self._logprobs) == len(self._following):
            self.ended = True
            self.answer.set(self._logprobs)

    def abort(self, error: str | None) -> None:
        self.ended = True
        self.answer.set(EngineError(error or "the engine was closed while scoring"))


class Generation(Job):
    def __init__(
        self, request: Request, sample: int, family: bytes, outlet: Outlet, tokenizer: Tokenizer, origin: records.Origin
    ) -> None:
        super().__init__(list(request.tokens), len(request.tokens) - 1, family, _budget(request.sampling.kv_budget))
        sampling = request.sampling
        self._request, self._outlet, self._origin = request, outlet, origin
        self._row = Row(dataclasses.replace(sampling, stop=(), kv_budget=None), sample, digest(request.tokens))
        self._end_tokens = {*sampling.stop_tokens, *(() if sampling.ignore_eos else origin.model["end_tokens"])}
        self._detokenizer = Detokenizer(tokenizer.decode, request.tokens)
        self._stop_filter = StopFilter(sampling.stop)
        self._texts: list[str] = []
        self._text_error: str | None = None
        self._logprobs: list[float] = []
        self._sampling_logprobs: list[float] = []
        self._top: list[TopLogprobs] = []
        self._sent = 0

    def rows(self, end: int, count: int) -> list[Row]:
        self.expected += self._wants_token_after(end)
        return [self._row]

    def describe(self) -> object:
        return self._request, self._row.sample

    def accept(self, drawn: Drawn, first: int, count: int) -> None:
        sampling = self._request.sampling
        token, logprob = drawn.tokens.item(first), drawn.logprobs.item(first)
        if math.isnan(logprob):
            self.abort(f"the model's logits after position {len(self.tokens) - 1} are not finite")
            return
        self.expected -= self._wants_token_after(len(self.tokens))
        self.tokens.append(token)
        self._logprobs.append(logprob)
        self._sampling_logprobs.append(drawn.sampling_logprobs.item(first))
        if wanted := sampling.top_logprobs:
            ids, values = drawn.top_tokens[first, :wanted], drawn.top_logprobs[first, :wanted]
            self._top.append(dict(zip(ids.tolist(), values.tolist(), strict=True)))
        self._row = self._row._replace(digest=drawn.digest[first].tolist())

        is_end = token in self._end_tokens
        self._texts.append("" if is_end else self._text(lambda: self._detokenizer.push(token)))
        if is_end or self._text_error or self._stop_filter.stopped:
            self._end("stop")
        elif len(self._logprobs) == sampling.max_tokens:
            self._end("length")
        elif self._outlet.streamed:
            self._send(None)

    def abort(self, error: str | None) -> None:
        self._end("cancelled" if error is None else "error", error)

    def _wants_token_after(self, position: int) -> bool:
        """The reply's last token is never run through the model."""
        return position + 1 < len(self._request.tokens) + self._request.sampling.max_tokens

    def _text(self, decoded: Callable[[], str]) -> str:
        """A tokenizer that fails on this reply's tokens must not take the batch down."""
        try:
            return self._stop_filter.push(decoded())
        except Error as error:
            self._text_error = str(error)
            return ""

    def _end(self, reason: str, error: str | None = None) -> None:
        self.ended = True
        self._texts.append(self._text(self._detokenizer.flush) + self._stop_filter.flush())
        if self._text_error:
            reason, error = "error", self._text_error
        tokens, sample = self.tokens[len(self._request.tokens) :], self._row.sample
        whole = reason in ("stop", "length")
        outcome = records.outcome(tokens, self._logprobs, self._sampling_logprobs, self._top) if whole else None
        reply = Reply(
            text="".join(self._texts),
            tokens=tokens,
            logprobs=self._logprobs,
            sampling_logprobs=self._sampling_logprobs,
            top_logprobs=self._top,
            prompt_tokens=list(self._request.tokens),
            sample=sample,
            finish_reason=reason,
            error=error,
            record=records.Record(self._origin, self._request, sample, outcome).to_json(),
        )
        self._send(reply)

    def _send(self, reply: Reply | None) -> None:
        sent, self._sent = self._sent, len(self._logprobs)
        chunk = Chunk(
            text="".join(self._texts[sent:]),
            tokens=self.tokens[len(self._request.tokens) + sent :],
            logprobs=self._logprobs[sent:],
            sampling_logprobs=self._sampling_logprobs[sent:],
            top_logprobs=self._top[sent:],
            sample=self._row.sample,
            reply=reply,
        )
        self._outlet.put(chunk)


def _budget(slots: int | None) -> Budget | None:
    return None if slots is None else Budget.of(slots)
