"""The output processor: one sample's tokens as they come, turned into text, chunks and at last a reply."""

import functools
import logging
from typing import Any, NamedTuple

from samesay.decode import Drawn
from samesay.errors import Error
from samesay.model import Tokenizer
from samesay.serving.inputs.processor import Request
from samesay.serving.outputs import records
from samesay.serving.outputs.detokenizer import Detokenizer, StopFilter
from samesay.serving.outputs.outlet import Outlet
from samesay.serving.outputs.parser import ReplyParser
from samesay.serving.outputs.replies import Chunk, Reply, ToolCall, TopLogprobs

logger = logging.getLogger(__name__)


class OutputContext(NamedTuple):
    """What a request's samples have in common."""

    request: Request
    outlet: Outlet
    tokenizer: Tokenizer
    origin: records.Origin


def top_logprobs(drawn: Drawn, row: int, count: int) -> TopLogprobs:
    return dict(zip(drawn.top_tokens[row, :count].tolist(), drawn.top_logprobs[row, :count].tolist(), strict=True))


class OutputProcessor:
    def __init__(self, context: OutputContext, sample: int) -> None:
        self.ended = False
        self._request, self._outlet, tokenizer, self._origin = context
        self._sample, self._stops = sample, self._request.stops
        self._detokenizer = Detokenizer(tokenizer, self._request.tokens)
        self._stop_filter = StopFilter(self._stops.strings) if self._stops.strings else None
        self._parser = ReplyParser(self._request.outline) if self._request.outline else None
        self._checker = self._request.rules.checker if self._request.rules else None
        self._text_error: str | None = None
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._sampling_logprobs: list[float] = []
        self._top: list[TopLogprobs] = []
        self._texts: list[str] = []  # each token's, and then what was held back
        self._reasoning: list[tuple[str, int]] = []  # each token's if there is a parser, with counts of tokens
        self._sent = 0

    def add(self, token: int, logprob: float, sampling_logprob: float, top: TopLogprobs | None) -> None:
        self._tokens.append(token)
        self._logprobs.append(logprob)
        self._sampling_logprobs.append(sampling_logprob)
        if top is not None:
            self._top.append(top)
        if token in self._stops.tokens:
            return self.end("stop")
        self._read(token)
        if self._text_error or (self._stop_filter and self._stop_filter.stopped):
            self.end("stop")
        elif len(self._tokens) == self._stops.max_tokens:
            self.end("length")
        elif self._outlet.streamed:
            self._send(None)
        return None

    def abort(self, error: str | None) -> None:
        """Ends the reply as failed, or as cancelled if there is no error. Its caller hears of it whatever happens."""
        if self.ended:
            return
        try:
            self.end("cancelled" if error is None else "error", error)
        except Exception as fault:
            logger.debug("A reply could not be put together", exc_info=True)
            if not self.ended:
                self._deliver("error", error or f"{type(fault).__name__}: {fault}", [], {})

    def end(self, reason: str, error: str | None = None) -> None:
        self._read(None)
        sampling = self._request.sampling
        salt = self._request.tokens, sampling.seed, self._sample
        calls, unread = self._parser.tool_calls(sampling, salt) if self._parser else ([], None)
        # A reply that is whole but not valid keeps its outcome, so that it replays whatever the check says.
        whole = not self._text_error and reason not in ("error", "cancelled")
        if failure := self._text_error or (unread if reason == "stop" else None):
            reason, error = "error", failure
        outcome = records.outcome(self._tokens, self._logprobs, self._sampling_logprobs, self._top) if whole else None
        record = records.Record.of(self._origin, self._request, self._sample, outcome)
        self._deliver(reason, error, calls, record.to_json())

    def _deliver(self, reason: str, error: str | None, calls: list[ToolCall], record: dict[str, Any]) -> None:
        """Ends the sample now. If there is anything to check, its reply follows from another thread."""
        if self._checker is None:
            return self._finish(reason, error, calls, record)
        is_slow = bool(calls) or (reason == "stop" and self._request.sampling.json_schema is not None)
        finish = self._check_and_finish if is_slow else self._finish
        self._checker.in_turn(functools.partial(finish, reason, error, calls, record), is_slow=is_slow)
        self.ended = True
        return None

    def _check_and_finish(self, reason: str, error: str | None, calls: list[ToolCall], record: dict[str, Any]) -> None:
        assert self._checker is not None
        try:
            if calls:
                valid, flaw = self._checker.valid_calls([(call.name, call.arguments) for call in calls])
            else:
                valid, flaw = 0, self._checker.flaw_in_answer("".join(self._texts))
        except Exception as fault:
            logger.debug("A reply could not be checked", exc_info=True)
            valid, flaw = 0, f"the reply could not be checked: {type(fault).__name__}: {fault}"
        if flaw and reason == "stop":
            reason, error = "error", flaw
        self._finish(reason, error, calls[:valid], record)

    def _read(self, token: int | None) -> None:
        """Turns a token into text, or with None, all that has been held back."""
        try:
            text = self._detokenizer.flush() if token is None else self._detokenizer.push(token)
        except Error as error:
            self._text_error, text = str(error), ""
        if self._parser:
            text, reasoning, count = self._parser.flush(text) if token is None else self._parser.push(text)
            self._reasoning.append((reasoning, count))
        if self._stop_filter and len(self._tokens) > self._stops.min_tokens:
            text = self._stop_filter.push(text) + (self._stop_filter.flush() if token is None else "")
        self._texts.append(text)

    def _finish(self, reason: str, error: str | None, calls: list[ToolCall], record: dict[str, Any]) -> None:
        self.ended, parts = True, vars(self._since(0, None))
        del parts["reply"]
        ending: dict[str, Any] = {"tool_calls": calls, "finish_reason": reason, "error": error, "record": record}
        self._send(Reply(**parts, **ending, prompt_tokens=list(self._request.tokens)))

    def _send(self, reply: Reply | None) -> None:
        sent, self._sent = self._sent, len(self._tokens)
        self._outlet.put(self._since(sent, reply))

    def _since(self, start: int, reply: Reply | None) -> Chunk:
        reasoning = self._reasoning[start:]
        return Chunk(
            text="".join(self._texts[start:]),
            reasoning="".join([text for text, _ in reasoning]) if reasoning else "",
            reasoning_tokens=sum([count for _, count in reasoning]) if reasoning else 0,
            tokens=self._tokens[start:],
            logprobs=self._logprobs[start:],
            sampling_logprobs=self._sampling_logprobs[start:],
            top_logprobs=self._top[start:],
            sample=self._sample,
            reply=reply,
        )
