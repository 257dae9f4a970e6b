"""The reasoning and tool parser, which sorts one sample's text into its parts as it comes."""

import hashlib
import json
from collections import deque
from typing import NamedTuple

from samesay.decode.constraints import functions_of
from samesay.decode.sampling import Sampling
from samesay.model.text.call_formats import CALL_FORMATS
from samesay.serving.outputs.replies import ToolCall
from samesay.serving.structured.calls.reading import read_calls
from samesay.serving.structured.checking import strict_decoder
from samesay.serving.structured.outline import Outline, Parts, Phase


class Parsed(NamedTuple):
    text: str = ""
    reasoning: str = ""
    reasoning_tokens: int = 0


class ReplyParser:
    def __init__(self, outline: Outline) -> None:
        self._outline, self._place, self._calls = outline, outline.start, bytearray()
        # A token counts as reasoning once all of it has turned out not to be the closing marker.
        self._read = self._reasoned = 0
        self._token_ends: deque[int] = deque()

    def push(self, text: str) -> Parsed:
        """Takes one token's text."""
        data, was_thinking = text.encode(), self._place.phase is Phase.THINKING
        self._place, parts = self._outline.read(self._place, data)
        if was_thinking:
            self._read += len(data)
            self._token_ends.append(self._read)
        elif self._place.phase is Phase.THINKING:
            self._token_ends.clear()
            self._read = self._reasoned + len(parts.reasoning + self._place.held)
        return self._sorted(parts)

    def flush(self, text: str) -> Parsed:
        """Takes what is left of a character that was cut short."""
        return self._sorted(self._outline.rest(self._place._replace(held=self._place.held + text.encode())))

    def tool_calls(self, sampling: Sampling, salt: object) -> tuple[list[ToolCall], str | None]:
        """The calls that are whole, and why the next could not be read. Their ids come from `salt`."""
        calls: list[ToolCall] = []
        form, text = CALL_FORMATS.get(sampling.tool_format or ""), self._calls.decode()
        if not form or not text:
            return calls, None
        try:
            for name, arguments in read_calls(form, text, functions_of(sampling.tools), strict_decoder(sampling, text)):
                # Mistral's templates take only nine letters or digits. An id that a model wrote may not be unique.
                own = hashlib.sha256(json.dumps([salt, len(calls), name, arguments]).encode()).hexdigest()[:9]
                calls.append(ToolCall(id=own, name=name, arguments=arguments))
        except (ValueError, RecursionError) as error:
            return calls, f"a tool call cannot be read: {error}"
        return calls, None

    def _sorted(self, parts: Parts) -> Parsed:
        self._calls += parts.calls
        self._reasoned += len(parts.reasoning)
        count = 0
        while self._token_ends and self._token_ends[0] <= self._reasoned:
            self._token_ends.popleft()
            count += 1
        return Parsed(parts.text.decode(), parts.reasoning.decode(), count)
