"""Writes replies as the body of a completion or a chat completion, or as the chunks of a stream."""

from collections.abc import Sequence
from typing import Any

from samesay.serving.openai.choices import ChatChoice, Echo, TextChoice, echo_choice
from samesay.serving.openai.requests import CompletionRequest
from samesay.serving.openai.served import Served
from samesay.serving.outputs.replies import Chunk, Reply


class Response:
    """The response to one request. A reply that failed raises a RequestError with the status 422.

    `name` goes into its id, and `created` is in seconds since 1970. With `echo`, each prompt has one of `echoes`.
    """

    def __init__(
        self, served: Served, request: CompletionRequest, name: str, created: int, echoes: Sequence[Echo] = ()
    ) -> None:
        self._served, self._request, self._echoes = served, request, echoes
        self._choices: dict[int, ChatChoice | TextChoice] = {}
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self.envelope = {
            "id": f"{'chatcmpl' if request.is_chat else 'cmpl'}-{name}",
            "object": kind if request.is_chat else "text_completion",
            "created": created,
            "model": request.sampling.adapter or served.name,
            "system_fingerprint": served.fingerprint,
        }

    def whole(self, replies: Sequence[Reply]) -> dict[str, Any]:
        """The body, given the replies in order of prompt and then of sample. With max_tokens=0 there are none."""
        request, n = self._request, self._request.sampling.n
        if request.generates:
            choices = [self._choice(i, reply.prompt_tokens).whole(reply) for i, reply in enumerate(replies)]
            prompts: list[Sequence[int]] = [reply.prompt_tokens for reply in replies[::n]]
        else:
            choices = [echo_choice(request, i, self._echoes[i // n]) for i in range(n * len(self._echoes))]
            prompts = [echo.tokens for echo in self._echoes]
        counts = sum(len(x.tokens) for x in replies), sum(x.reasoning_tokens for x in replies)
        return self.envelope | {"choices": choices, "usage": usage(sum(map(len, prompts)), *counts)}

    def opening(self) -> list[dict[str, Any]]:
        """The one choice in each chunk that opens a stream. A chat's say whose turn it is."""
        empty = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **empty} for index in range(self._request.sampling.n if self._request.is_chat else 0)]

    def part(self, prompt: int, prompt_tokens: Sequence[int], chunk: Chunk) -> dict[str, Any]:
        """The one choice in a streamed chunk, whose other fields are the `envelope`."""
        sampling = self._request.sampling
        return self._choice(prompt * sampling.n + chunk.sample - sampling.first_sample, prompt_tokens).part(chunk)

    def _choice(self, index: int, prompt_tokens: Sequence[int]) -> ChatChoice | TextChoice:
        if index not in self._choices:
            served, request = self._served, self._request
            if request.is_chat:
                self._choices[index] = ChatChoice(served, request, index)
            else:
                echo = self._echoes[index // request.sampling.n] if request.echo else None
                self._choices[index] = TextChoice(served, request, index, prompt_tokens, echo)
        return self._choices[index]


def usage(prompt_tokens: int, completion_tokens: int, reasoning_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }
