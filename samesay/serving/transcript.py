"""One sample's tokens as they come, turned into text, chunks and at last a reply."""

from collections.abc import Callable
from typing import NamedTuple

from samesay.decode import Drawn
from samesay.errors import Error
from samesay.model import Tokenizer
from samesay.serving import records
from samesay.serving.handoff import Outlet
from samesay.serving.replies import Chunk, Reply, TopLogprobs
from samesay.serving.requests import Request
from samesay.serving.text import Detokenizer, StopFilter


class Destination(NamedTuple):
    """What a request's samples have in common."""

    request: Request
    outlet: Outlet
    tokenizer: Tokenizer
    origin: records.Origin

    @property
    def ending_tokens(self) -> set[int]:
        return self.request.sampling.ending_tokens(self.origin.model["end_tokens"])


def top_logprobs(drawn: Drawn, row: int, count: int) -> TopLogprobs:
    if not count:
        return {}
    return dict(zip(drawn.top_tokens[row, :count].tolist(), drawn.top_logprobs[row, :count].tolist(), strict=True))


class Transcript:
    def __init__(self, destination: Destination, sample: int) -> None:
        self.ended = False
        self._request, self._outlet, tokenizer, self._origin = destination
        self._sample, self._ending_tokens = sample, destination.ending_tokens
        self._detokenizer = Detokenizer(tokenizer.decode, self._request.tokens)
        self._stop_filter = StopFilter(self._request.sampling.stop)
        self._texts: list[str] = []
        self._text_error: str | None = None
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._sampling_logprobs: list[float] = []
        self._top: list[TopLogprobs] = []
        self._sent = 0

    def add(self, token: int, logprob: float, sampling_logprob: float, top: TopLogprobs) -> None:
        sampling = self._request.sampling
        self._tokens.append(token)
        self._logprobs.append(logprob)
        self._sampling_logprobs.append(sampling_logprob)
        if sampling.top_logprobs:
            self._top.append(top)
        is_end = token in self._ending_tokens
        self._texts.append("" if is_end else self._text(lambda: self._detokenizer.push(token)))
        if is_end or self._text_error or self._stop_filter.stopped:
            self._end("stop")
        elif len(self._tokens) == sampling.max_tokens:
            self._end("length")
        elif self._outlet.streamed:
            self._send(None)

    def abort(self, error: str | None) -> None:
        self._end("cancelled" if error is None else "error", error)

    def _text(self, decoded: Callable[[], str]) -> str:
        """A tokenizer that fails on this reply's tokens must not take the batch down."""
        try:
            text = decoded()
        except Error as error:
            self._text_error = str(error)
            return ""
        return text if len(self._tokens) <= self._request.sampling.min_tokens else self._stop_filter.push(text)

    def _end(self, reason: str, error: str | None = None) -> None:
        self.ended = True
        self._texts.append(self._text(self._detokenizer.flush) + self._stop_filter.flush())
        if self._text_error:
            reason, error = "error", self._text_error
        whole = reason in ("stop", "length")
        outcome = records.outcome(self._tokens, self._logprobs, self._sampling_logprobs, self._top) if whole else None
        reply = Reply(
            text="".join(self._texts),
            tokens=self._tokens,
            logprobs=self._logprobs,
            sampling_logprobs=self._sampling_logprobs,
            top_logprobs=self._top,
            prompt_tokens=list(self._request.tokens),
            sample=self._sample,
            finish_reason=reason,
            error=error,
            record=records.Record.of(self._origin, self._request, self._sample, outcome).to_json(),
        )
        self._send(reply)

    def _send(self, reply: Reply | None) -> None:
        sent, self._sent = self._sent, len(self._tokens)
        chunk = Chunk(
            text="".join(self._texts[sent:]),
            tokens=self._tokens[sent:],
            logprobs=self._logprobs[sent:],
            sampling_logprobs=self._sampling_logprobs[sent:],
            top_logprobs=self._top[sent:],
            sample=self._sample,
            reply=reply,
        )
        self._outlet.put(chunk)
