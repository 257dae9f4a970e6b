"""Stands a guard between the engine and the caller.

It sees a reply after each `stride` tokens, however far the engine has run ahead, so where it stops one is reproducible.
"""

import dataclasses
import math
import numbers
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from samesay.decode.guard import Guard
from samesay.serving.outputs import records
from samesay.serving.outputs.detokenizer import Detokenizer
from samesay.serving.outputs.outlet import Outlet
from samesay.serving.outputs.processor import OutputContext, OutputProcessor
from samesay.serving.outputs.replies import Chunk, joined

Verdict = tuple[str, str | None]  # a finish reason, and its cause
Stop = Callable[[int], object]  # cancels the sample of this number


class Watch:
    """The guarded requests of one call, and the thread on which their guards read."""

    def __init__(self) -> None:
        self._chunks: queue.SimpleQueue[tuple[_Intake, Chunk]] = queue.SimpleQueue()
        self._samples, self._cancelled = 0, False

    def admit(self, context: OutputContext, guard: Guard, stop: Stop) -> OutputContext | None:
        """Where the engine is to put the request's replies. None if the prompt was refused, which ends them."""
        sampling, prompt = context.request.sampling, ""
        try:
            prompt = context.tokenizer.decode(context.request.tokens)
            verdict = _verdict("refused", guard.check_prompt(prompt))
        except Exception as error:
            verdict = _failure(error)
        samples = range(sampling.first_sample, sampling.first_sample + sampling.n)
        if verdict:
            for sample in samples:
                OutputProcessor(context, sample).end(*verdict)
            return None
        self._samples += sampling.n
        readers = {sample: _Reader(context, guard, prompt, stop) for sample in samples}
        return context._replace(outlet=_Intake(self._chunks, readers))

    def start(self) -> None:
        if self._samples:
            threading.Thread(target=self._read, name="samesay-guard", daemon=True).start()

    def cancel(self) -> None:
        """Stops the reading too, since the engine may be far ahead of a slow guard, or have finished."""
        self._cancelled = True

    def _read(self) -> None:
        while self._samples:
            intake, chunk = self._chunks.get()
            intake.readers[chunk.sample].read(chunk, cancelled=self._cancelled)
            self._samples -= chunk.reply is not None


class _Intake(Outlet):
    def __init__(self, chunks: "queue.SimpleQueue[tuple[_Intake, Chunk]]", readers: dict[int, "_Reader"]) -> None:
        super().__init__(len(readers), streamed=True)
        self.readers, self._watched = readers, chunks

    def put(self, chunk: Chunk) -> None:
        self._watched.put((self, chunk))


class _Reader:
    """Shows a guard one sample, whose chunks have a token each."""

    def __init__(self, context: OutputContext, guard: Guard, prompt: str, stop: Stop) -> None:
        self._outlet, self._guard, self._prompt, self._stop = context.outlet, guard, prompt, stop
        self._detokenizer = Detokenizer(context.tokenizer, context.request.tokens)
        self._ending_tokens, self._text = context.request.stops.tokens, ""
        self._held: deque[tuple[int, Chunk]] = deque()  # each with the length of the text up to its end
        self._passed: list[Chunk] = []
        self._sent = 0
        self._verdict: Verdict | None = None
        self._score: float | None = None

    def read(self, chunk: Chunk, *, cancelled: bool) -> None:
        if self._verdict is None and cancelled:
            self._verdict = "cancelled", None
        elif self._verdict is None:
            try:
                self._verdict = self._judge(chunk)
            except BaseException as error:  # nobody else is on this thread to hear of it
                self._verdict = _failure(error)
            if self._verdict and chunk.reply is None:
                self._stop(chunk.sample)
        if chunk.reply is not None:
            self._outlet.put(self._last(chunk))
        elif self._outlet.streamed and self._sent < len(self._passed):
            self._outlet.put(joined(self._passed[self._sent :], chunk.sample))
            self._sent = len(self._passed)

    def _judge(self, chunk: Chunk) -> Verdict | None:
        guard, reply = self._guard, chunk.reply
        self._text += "".join(self._detokenizer.push(x) for x in chunk.tokens if x not in self._ending_tokens)
        if reply:
            self._text += self._detokenizer.flush()
            texts = _strings([call.arguments for call in reply.tool_calls])
            self._text += "".join(f"\n{text}" for text in texts if text not in self._text)  # since they had escapes
        self._held.append((len(self._text), chunk))
        if reply is None and (len(self._passed) + len(self._held)) % guard.stride:
            return None
        if verdict := _verdict("filtered", guard.check_reply(self._prompt, self._text)):
            return verdict
        if reply and reply.finish_reason in ("stop", "length"):
            self._score = _number(guard.score(self._prompt, reply.text))
        while self._held and (reply or self._held[0][0] + guard.holdback <= len(self._text)):
            self._passed.append(self._held.popleft()[1])
        return None

    def _last(self, chunk: Chunk) -> Chunk:
        assert chunk.reply is not None
        reply = dataclasses.replace(chunk.reply, score=self._score)
        if self._verdict:
            (reason, cause), kept = self._verdict, joined(self._passed, chunk.sample)
            outcome = records.outcome(kept.tokens, kept.logprobs, kept.sampling_logprobs, kept.top_logprobs)
            record = reply.record | {"outcome": outcome if reason == "filtered" else None}
            parts = {name: value for name, value in vars(kept).items() if name != "reply"}
            reply = dataclasses.replace(reply, **parts, tool_calls=[], finish_reason=reason, error=cause, record=record)
        return dataclasses.replace(joined(self._passed[self._sent :], chunk.sample), reply=reply)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _strings(part)


def _verdict(reason: str, given: Any) -> Verdict | None:
    if given is not None and not (isinstance(given, str) and given):
        raise TypeError(f"a check returns a reason or None, not {given!r:.80}")
    return None if given is None else (reason, given)


def _number(given: Any) -> float | None:
    if given is None:
        return None
    if not (isinstance(given, numbers.Real) or getattr(given, "shape", None) == ()) or math.isnan(given):
        raise TypeError(f"a score is a number or None, not {given!r:.80}")
    return float(given)


def _failure(error: BaseException) -> Verdict:
    return "error", f"the guard failed: {type(error).__name__}: {error}"
