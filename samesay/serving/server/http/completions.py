"""Answers a request for a completion or a chat completion, whole or streamed."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response as HttpResponse

from samesay.serving.execution.scores import Scored
from samesay.serving.openai.choices import Echo
from samesay.serving.openai.requests import CompletionRequest
from samesay.serving.openai.responses import Response, usage
from samesay.serving.outputs.replies import Chunk
from samesay.serving.server.frontend import Frontend, Generation, Ticket
from samesay.serving.server.http.exchange import JSON, Exchange, to_json
from samesay.serving.server.metrics import Summary


async def complete(
    frontend: Frontend, ticket: Ticket, request: CompletionRequest, exchange: Exchange
) -> HttpResponse | None:
    """The whole response, or None once it has been streamed."""
    generation = None
    if request.generates:
        generation = await frontend.prepare(ticket, request.prompts, request.sampling, streamed=request.stream)
    echoes = await _echoes(frontend, ticket, request, generation) if request.echo else []
    response = Response(frontend.served, request, secrets.token_hex(16), int(time.time()), echoes)
    if generation is None:
        size = _bytes_of(request, [echo.tokens for echo in echoes])
        if not request.stream:
            return HttpResponse(await frontend.translate(size, lambda: to_json(response.whole([]))), media_type=JSON)
        await exchange.send_events(await frontend.translate(size, _Events(request, response).echoed))
    elif request.stream:
        events, prompts = _Events(request, response), [x.tokens for x in generation.requests]
        await exchange.send_events(events.opening())
        await frontend.stream(generation, lambda i, *part: events.part(i, prompts[i], *part), exchange.send_events)
    else:
        body = await frontend.generate(generation, lambda replies, _: to_json(response.whole(replies)))
        return HttpResponse(body, media_type=JSON)
    return None


async def _echoes(
    frontend: Frontend, ticket: Ticket, request: CompletionRequest, generation: Generation | None
) -> list[Echo]:
    if generation is None:
        scored = await frontend.score(ticket, request.prompts, request.sampling)
    elif request.logprobs:
        scored = await frontend.score_prompts(generation)
    else:
        scored = [Scored(x.tokens, [], []) for x in generation.requests]

    def echoes() -> list[Echo]:
        return [
            Echo(frontend.served, prompt, tokens, logprobs if request.logprobs else None, top)
            for prompt, (tokens, logprobs, top) in zip(request.prompts, scored, strict=True)
        ]

    return await frontend.translate(_bytes_of(request, [x.tokens for x in scored]), echoes)


def _bytes_of(request: CompletionRequest, prompts: list[Sequence[int]]) -> int:
    """Roughly what the echoes of these prompts take in a response."""
    return 32 * request.sampling.n * sum(map(len, prompts)) * (1 + request.sampling.top_logprobs)


class _Events:
    """Writes a stream's events. What they have in common is encoded once."""

    def __init__(self, request: CompletionRequest, response: Response) -> None:
        self._response, self._with_usage = response, request.include_usage
        self._head = f'data: {to_json(response.envelope)[:-1]},"choices":['
        self._tail = '],"usage":null}\n\n' if request.include_usage else "]}\n\n"

    def opening(self) -> str:
        return "".join(map(self._event, self._response.opening()))

    def part(self, prompt: int, prompt_tokens: Sequence[int], chunk: Chunk, summary: Summary | None) -> str:
        event = self._event(self._response.part(prompt, prompt_tokens, chunk))
        return event + self._usage(usage(*summary.usage)) if summary else event

    def echoed(self) -> str:
        """All the events for max_tokens=0."""
        whole = self._response.whole([])
        return "".join(map(self._event, whole["choices"])) + self._usage(whole["usage"])

    def _event(self, choice: dict[str, Any]) -> str:
        return self._head + to_json(choice) + self._tail

    def _usage(self, counts: dict[str, Any]) -> str:
        return f'{self._head}],"usage":{to_json(counts)}}}\n\n' if self._with_usage else ""
