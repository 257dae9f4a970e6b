"""One choice of a response, whole or a part at a time."""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from samesay.serving.openai.errors import reply_failed
from samesay.serving.openai.logprobs import chat_logprobs, completion_logprobs
from samesay.serving.openai.requests import CompletionRequest
from samesay.serving.openai.served import Served
from samesay.serving.outputs.detokenizer import Detokenizer
from samesay.serving.outputs.replies import Chunk, Reply, TopLogprobs

_REASONS = {"stop": "stop", "length": "length", "refused": "content_filter", "filtered": "content_filter"}


class Echo:
    """A prompt as the start of its completions. `logprobs` and `top_logprobs` are of each token after the first."""

    def __init__(
        self,
        served: Served,
        prompt: object,
        tokens: Sequence[int],
        logprobs: Sequence[float] | None = None,
        top_logprobs: Sequence[TopLogprobs] = (),
    ) -> None:
        if any(map(math.isnan, logprobs or ())):
            raise reply_failed("the model's logits are not finite")
        start = served.tokenizer.decode(tokens[:1]) if tokens[0] == served.tokenizer.start_token else ""
        added = int(isinstance(prompt, str) and not prompt.startswith(start))  # a start token that the text lacks
        detokenizer = Detokenizer(served.tokenizer, ())
        texts = [""] * added + list(map(detokenizer.push, tokens[added:]))
        self.tokens, self.text, self.logprobs = tokens, "".join(texts) + detokenizer.flush(), None
        if logprobs is not None:
            tops = [{}, *top_logprobs] if top_logprobs else []
            self.logprobs = completion_logprobs(served, tokens, [None, *logprobs], tops, _offsets(0, texts)[:-1])


class ChatChoice:
    def __init__(self, served: Served, request: CompletionRequest, index: int) -> None:
        self._served, self._request, self._index = served, request, index

    def whole(self, reply: Reply) -> dict[str, Any]:
        calls = self._calls(reply)
        message: dict[str, Any] = {
            "role": "assistant",
            "content": reply.text or (None if calls else ""),
            "refusal": None,
        }
        message |= _present(reasoning_content=reply.reasoning, tool_calls=calls)
        return self._choice(reply, reply) | {"message": message}

    def part(self, chunk: Chunk) -> dict[str, Any]:
        """A call is sent whole, with the reply's end, since only then is it known to fit its tool."""
        calls = [{"index": i, **call} for i, call in enumerate(self._calls(chunk.reply))] if chunk.reply else []
        delta = _present(content=chunk.text, reasoning_content=chunk.reasoning, tool_calls=calls)
        return self._choice(chunk, chunk.reply) | {"delta": delta}

    def _choice(self, part: Reply | Chunk, ended: Reply | None) -> dict[str, Any]:
        choice = _common(self._request, self._index, part.tokens, ended)
        if ended and ended.tool_calls and ended.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice | {"logprobs": chat_logprobs(self._served, part) if self._request.logprobs else None}

    def _calls(self, reply: Reply) -> list[dict[str, Any]]:
        calls = reply.tool_calls if self._request.parallel_tool_calls else reply.tool_calls[:1]
        functions = [{"name": x.name, "arguments": json.dumps(x.arguments, ensure_ascii=False)} for x in calls]
        return [{"id": x.id, "type": "function", "function": f} for x, f in zip(calls, functions, strict=True)]


class TextChoice:
    def __init__(
        self, served: Served, request: CompletionRequest, index: int, prompt_tokens: Sequence[int], echo: Echo | None
    ) -> None:
        self._served, self._request, self._index, self._echo = served, request, index, echo
        self._detokenizer = Detokenizer(served.tokenizer, prompt_tokens) if request.logprobs else None
        self._offset = len(echo.text) if echo else 0

    def whole(self, reply: Reply) -> dict[str, Any]:
        return self._choice(reply, reply)

    def part(self, chunk: Chunk) -> dict[str, Any]:
        return self._choice(chunk, chunk.reply)

    def _choice(self, part: Reply | Chunk, ended: Reply | None) -> dict[str, Any]:
        text, logprobs = part.text, None
        if self._detokenizer:
            *offsets, self._offset = _offsets(self._offset, list(map(self._detokenizer.push, part.tokens)))
            logprobs = completion_logprobs(self._served, part.tokens, part.logprobs, part.top_logprobs, offsets)
        if echo := self._echo:
            text, self._echo = echo.text + text, None
            if logprobs and echo.logprobs:
                logprobs = {name: echo.logprobs[name] + column for name, column in logprobs.items()}
        choice = _common(self._request, self._index, part.tokens, ended) | {"text": text, "logprobs": logprobs}
        return choice | _present(reasoning_content=part.reasoning)


def echo_choice(request: CompletionRequest, index: int, echo: Echo) -> dict[str, Any]:
    """The choice for max_tokens=0."""
    choice = {"index": index, "finish_reason": "length", "text": echo.text, "logprobs": echo.logprobs}
    return choice | ({"token_ids": [], "prompt_token_ids": list(echo.tokens)} if request.return_token_ids else {})


def _common(request: CompletionRequest, index: int, tokens: list[int], ended: Reply | None) -> dict[str, Any]:
    if ended and ended.finish_reason not in _REASONS:
        raise reply_failed(ended.error or "it was cancelled")
    choice: dict[str, Any] = {"index": index, "finish_reason": ended and _REASONS[ended.finish_reason]}
    if request.return_token_ids:
        choice |= {"token_ids": tokens} | ({"prompt_token_ids": ended.prompt_tokens} if ended else {})
    if request.return_record and ended:
        choice["record"] = ended.record
    return choice


def _offsets(start: int, texts: list[str]) -> list[int]:
    """Where each text begins, and where the last one ends."""
    return list(itertools.accumulate(map(len, texts), initial=start))


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
