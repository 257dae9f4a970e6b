"""One sample's tokens as they come, turned into text, chunks and at last a reply."""

from collections.abc import Callable
from typing import Any, NamedTuple

from samesay.decode import Drawn
from samesay.decode.sampling import ending_tokens
from samesay.errors import Error
from samesay.model import Tokenizer
from samesay.serving.inputs.processor import Request
from samesay.serving.outputs import records
from samesay.serving.outputs.detokenizer import Detokenizer, StopFilter
from samesay.serving.outputs.outlet import Outlet
from samesay.serving.outputs.parser import Parsed, ReplyParser
from samesay.serving.outputs.replies import Chunk, Reply, TopLogprobs
from samesay.serving.structured.checking import flaw_in


class OutputContext(NamedTuple):
    """What a request's samples have in common."""

    request: Request
    outlet: Outlet
    tokenizer: Tokenizer
    origin: records.Origin

    @property
    def ending_tokens(self) -> set[int]:
        return ending_tokens(self.request.sampling, self.origin.model["end_tokens"])


def top_logprobs(drawn: Drawn, row: int, count: int) -> TopLogprobs:
    if not count:
        return {}
    return dict(zip(drawn.top_tokens[row, :count].tolist(), drawn.top_logprobs[row, :count].tolist(), strict=True))


class OutputProcessor:
    def __init__(self, destination: OutputContext, sample: int) -> None:
        self.ended = False
        self._request, self._outlet, tokenizer, self._origin = destination
        self._sample, self._ending_tokens = sample, destination.ending_tokens
        self._detokenizer = Detokenizer(tokenizer.decode, self._request.tokens)
        self._stop_filter = StopFilter(self._request.sampling.stop)
        self._sorter = ReplyParser(self._request.outline) if self._request.outline else None
        self._texts: list[Parsed] = []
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
        self._texts.append(Parsed() if is_end else self._text(lambda: self._detokenizer.push(token), last=False))
        if is_end or self._text_error or self._stop_filter.stopped:
            self.end("stop")
        elif len(self._tokens) == sampling.max_tokens:
            self.end("length")
        elif self._outlet.streamed:
            self._send(None)

    def abort(self, error: str | None) -> None:
        self.end("cancelled" if error is None else "error", error)

    def end(self, reason: str, error: str | None = None) -> None:
        self.ended = True
        last = self._text(self._detokenizer.flush, last=True)
        self._texts.append(last._replace(text=last.text + self._stop_filter.flush()))
        sampling, parts = self._request.sampling, self._since(0)
        salt = self._request.tokens, sampling.seed, self._sample
        calls, unread = self._sorter.tool_calls(sampling, salt) if self._sorter else ([], None)
        if reason == "stop" and not (calls or unread):
            unread = flaw_in(sampling, parts["text"])
        if failure := self._text_error or (unread if reason == "stop" else None):
            reason, error = "error", failure
        whole = reason not in ("error", "cancelled")
        outcome = records.outcome(self._tokens, self._logprobs, self._sampling_logprobs, self._top) if whole else None
        reply = Reply(
            **parts,
            tool_calls=calls,
            prompt_tokens=list(self._request.tokens),
            finish_reason=reason,
            error=error,
            record=records.Record.of(self._origin, self._request, self._sample, outcome).to_json(),
        )
        self._send(reply)

    def _text(self, decoded: Callable[[], str], *, last: bool) -> Parsed:
        """A tokenizer that fails on this reply's tokens must not take the batch down."""
        try:
            text = decoded()
        except Error as error:
            self._text_error, text = str(error), ""
        parts = Parsed(text) if self._sorter is None else (self._sorter.flush if last else self._sorter.push)(text)
        if len(self._tokens) <= self._request.sampling.min_tokens:
            return parts
        return parts._replace(text=self._stop_filter.push(parts.text))

    def _send(self, reply: Reply | None) -> None:
        sent, self._sent = self._sent, len(self._tokens)
        self._outlet.put(Chunk(**self._since(sent), reply=reply))

    def _since(self, start: int) -> dict[str, Any]:
        texts = self._texts[start:]
        return {
            "text": "".join(x.text for x in texts),
            "reasoning": "".join(x.reasoning for x in texts),
            "reasoning_tokens": sum(x.reasoning_tokens for x in texts),
            "tokens": self._tokens[start:],
            "logprobs": self._logprobs[start:],
            "sampling_logprobs": self._sampling_logprobs[start:],
            "top_logprobs": self._top[start:],
            "sample": self._sample,
        }
