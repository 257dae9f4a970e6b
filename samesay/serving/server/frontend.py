"""What a call goes through, whichever transport brought it. It runs on one event loop, and never blocks that."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from samesay.decode.sampling import CHAT_SETTINGS, Sampling, is_constrained
from samesay.network import Waker, Wakeup
from samesay.serving.core import Call, Core
from samesay.serving.execution.scores import Scored, scored_prompts
from samesay.serving.inputs.processor import Request
from samesay.serving.inputs.prompts import Prompt, check_each
from samesay.serving.openai.served import Served
from samesay.serving.outputs.outlet import Outlet
from samesay.serving.outputs.replies import Chunk, Reply, joined
from samesay.serving.server.access import Access
from samesay.serving.server.admission import Admission
from samesay.serving.server.metrics import Metrics, Summary, Timings, Usage
from samesay.serving.server.record_log import RecordLog
from samesay.serving.server.settings import MAX_LOGPROBS, MAX_N, Settings, check_limit, check_limits
from samesay.serving.server.status import Refusal, Status, as_refusal

Value = TypeVar("Value")
_PLAIN = Sampling()
_TINY = 1 << 13  # bytes. Translating this little takes less time than handing it to a thread.
_LARGE = 1 << 17  # bytes. Such a request takes long enough to tokenise that it waits for a thread of its own.
_COMPILERS = 4  # a constraint can take seconds to compile, so such requests have several threads of their own


class Ticket(NamedTuple):
    """What the frontend knows of a request that it has admitted."""

    partition: str  # of the prefix cache
    size: int  # in bytes
    arrived: float  # by perf_counter


class Generation(NamedTuple):
    """Prompts that have been checked, and have not started."""

    ticket: Ticket
    requests: list[Request]
    call: Call[Outlet]
    wakeup: Wakeup


class Frontend:
    """What the transports share. Each wraps a call in `counted` and `admitted`, and awaits the method for it."""

    core: Core  # these are set before `admission` opens
    model: str
    fingerprint: str
    served: Served  # only if there is an HTTP port

    def __init__(self, settings: Settings, metrics: Metrics, log: RecordLog | None) -> None:
        self.settings, self.metrics, self._log = settings, metrics, log
        self.access, self.admission = Access(settings.tokens), Admission()
        self._waker = Waker()
        self._small, self._large = ThreadPoolExecutor(1, "samesay-small"), ThreadPoolExecutor(1, "samesay-large")
        self._compilers = ThreadPoolExecutor(_COMPILERS, "samesay-constraints")

    def close(self) -> None:
        for threads in (self._small, self._large, self._compilers):
            threads.shutdown(cancel_futures=True)

    @contextlib.contextmanager
    def counted(self, method: str, expired: Callable[[], bool]) -> Iterator[None]:
        """Counts a call by how it ends, and turns any error into a Refusal. `expired` says if its deadline passed."""
        status = None
        try:
            yield
            status = Status.OK
        except Exception as error:
            status = (error := as_refusal(error)).status  # a name that outlived this block would make a cycle
            raise error from None
        finally:
            status = status or (Status.DEADLINE_EXCEEDED if expired() else Status.CANCELLED)
            self.metrics.requests.labels(method, status.name).inc()

    def check_open(self) -> None:
        if self.admission.closed:
            raise Refusal(Status.UNAVAILABLE, self.admission.closed)

    @contextlib.contextmanager
    def admitted(
        self, partition: str, size: int, sequences: int, fingerprint: str | None, *, own: str | None = None
    ) -> Iterator[Ticket]:
        """Holds a request's place in the queue, or refuses it.

        `fingerprint` is the request's pin, and `own` is the transport's, if that covers more than the engine's.
        """
        self.check_open()
        if fingerprint not in (None, own := own or self.fingerprint):
            pin = f"the request is pinned to the fingerprint {fingerprint!r:.80}"
            raise Refusal(Status.FAILED_PRECONDITION, f"{pin}, but this server's is {own!r}")
        if sequences > MAX_N:
            sequences = 0  # it is invalid, and must not be told to retry
        with self.admission.holding(sequences, size, self.core.inputs.config.capacity + self.settings.max_queue):
            yield Ticket(partition, size, time.perf_counter())

    async def translate(self, size: int, work: Callable[[], Value]) -> Value:
        """Runs a transport's reading or writing of a message of about `size` bytes."""
        return work() if size < _TINY else await self._on_thread(size, work)

    async def prepare(
        self, ticket: Ticket, prompts: Sequence[Prompt], sampling: Sampling, *, streamed: bool
    ) -> Generation:
        """Checks the prompts and their settings, for `generate` or `stream`. Nothing starts unless all are good."""
        inputs, wakeup = self.core.inputs, Wakeup(self._waker)

        def prepare() -> Generation:
            check_limits(sampling, len(prompts), inputs.config.max_context)
            requests = check_each(lambda prompt: inputs.request(prompt, sampling), list(prompts))
            call = self.core.generation(requests, streamed=streamed, wake=wakeup, partition=ticket.partition)
            return Generation(ticket, requests, call, wakeup)

        compiles = is_constrained(sampling) or bool(sampling.tools) or sampling.thinking_budget is not None
        return await self._on_thread(ticket.size, prepare, compiles=compiles)

    async def generate(self, generation: Generation, encode: Callable[[list[Reply], Summary], Value]) -> Value:
        """The replies, in order of prompt and then of sample, as the transport's `encode` writes them."""
        with self.core.running(call := generation.call):
            while not all(outlet.replies.ready for outlet in call.results):
                await generation.wakeup.wait()
        call.check()
        replies = [reply for outlet in call.results for reply in outlet.replies.wait()]
        summary = self._finish(generation, replies)
        return await self.translate(_size(replies), lambda: encode(replies, summary))

    async def stream(
        self,
        generation: Generation,
        encode: Callable[[int, Chunk, Summary | None], Value],
        send: Callable[[Value], Awaitable[None]],
    ) -> None:
        """Encodes and sends chunks as they come, each with the number of its prompt. The last one has the summary."""
        patience, wanted = self.settings.unread_seconds, sum(x.sampling.n for x in generation.requests)
        replies: list[Reply] = []
        with self.core.running(call := generation.call):
            while len(replies) < wanted:
                await generation.wakeup.wait()
                for prompt, chunk in [(i, chunk) for i, outlet in enumerate(call.results) for chunk in _unread(outlet)]:
                    if chunk.reply:
                        call.check()
                        replies.append(chunk.reply)
                    summary = self._finish(generation, replies) if len(replies) == wanted else None
                    size, work = _size([chunk.reply or chunk]), functools.partial(encode, prompt, chunk, summary)
                    message = await self.translate(size, work)
                    try:
                        async with asyncio.timeout(patience):
                            await send(message)
                    except TimeoutError:
                        unread = f"the stream was not read for {patience} seconds"
                        raise Refusal(Status.RESOURCE_EXHAUSTED, unread) from None

    async def score(self, ticket: Ticket, prompts: Sequence[Prompt], sampling: Sampling) -> list[Scored]:
        """Scores prompts under the settings' `kv_budget`, `adapter`, `steer`, `cache_salt` and `top_logprobs`."""
        inputs = self.core.inputs

        def check() -> list[tuple[int, ...]]:
            check_limits(sampling, len(prompts), 1)
            inputs.check_settings(sampling)
            return check_each(lambda prompt: inputs.tokens_to_score(prompt, sampling.kv_budget), list(prompts))

        scored = await self._score(ticket, await self._on_thread(ticket.size, check), sampling)
        self.metrics.prompt_tokens.inc(sum(len(x.tokens) for x in scored))
        return scored

    async def score_prompts(self, generation: Generation) -> list[Scored]:
        """Scores a generation's prompts before it starts, which leaves their pages for it."""
        requests = generation.requests
        return await self._score(generation.ticket, [request.tokens for request in requests], requests[0].sampling)

    async def tokenize(
        self,
        ticket: Ticket,
        prompt: Any,
        encode: Callable[[list[int]], Value],
        sampling: Sampling = _PLAIN,
        *,
        add_start: bool = True,
    ) -> Value:
        """The tokens of a text, or of a chat under these settings, as the transport's `encode` writes them."""
        tokenizer = self.core.inputs.tokenizer

        def tokens() -> list[int]:
            if isinstance(prompt, str):
                return tokenizer.encoding(prompt, add_start=add_start).whole()
            tools, options = list(map(json.loads, sampling.tools)), {x: getattr(sampling, x) for x in CHAT_SETTINGS}
            return tokenizer.encode_chat(prompt, tools=tools, tool_format=sampling.tool_format, **options)

        return await self._on_thread(ticket.size, lambda: encode(tokens()))

    async def detokenize(self, ticket: Ticket, tokens: list[int]) -> str:
        def decode() -> str:
            self.core.inputs.check_ids(tokens)
            return self.core.inputs.tokenizer.decode(tokens)

        return await self._on_thread(ticket.size, decode)

    async def _score(self, ticket: Ticket, prompts: list[tuple[int, ...]], sampling: Sampling) -> list[Scored]:
        top, wakeup = sampling.top_logprobs, Wakeup(self._waker)
        logprobs = sampling.n * sum(map(len, prompts)) * (1 + top)
        check_limit("n x the prompts' tokens x (1 + top_logprobs)", logprobs, MAX_LOGPROBS)
        budget, salt, steer = sampling.kv_budget, sampling.cache_salt, sampling.steer
        call = self.core.scoring(
            prompts, budget, sampling.adapter, wake=wakeup, partition=ticket.partition, salt=salt, top=top, steer=steer
        )
        with self.core.running(call):
            while not all(answer.ready for answer in call.results):
                await wakeup.wait()
        return scored_prompts(prompts, call.results, call.jobs)

    async def _on_thread(self, size: int, work: Callable[[], Value], *, compiles: bool = False) -> Value:
        threads = self._large if size > _LARGE else self._compilers if compiles else self._small
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def _finish(self, generation: Generation, replies: list[Reply]) -> Summary:
        """Sums up an answered request, and enters it in the metrics and the record log."""
        ticket, requests, call, _ = generation
        first, lengths = call.jobs[0], [len(reply.tokens) for reply in replies]
        last_put, prompt_tokens = max(x.last_put for x in call.results), sum(len(x.tokens) for x in requests)
        per_token = (last_put - first.answered) / (max(lengths) - 1) if max(lengths) > 1 else 0
        summary = Summary(
            Usage(prompt_tokens, sum(lengths), sum(reply.reasoning_tokens for reply in replies)),
            Timings(first.started - ticket.arrived, first.answered - ticket.arrived, per_token),
            self.fingerprint,
        )
        self.metrics.observe(summary)
        if self._log:
            self._log.add(replies)
        return summary


def _unread(outlet: Outlet) -> list[Chunk]:
    """The chunks that came while the last ones were being sent, joined into one for each sample."""
    by_sample: dict[int, list[Chunk]] = {}
    for _ in range(outlet.chunks.qsize()):
        if chunk := outlet.chunks.get():
            by_sample.setdefault(chunk.sample, []).append(chunk)
    return [chunks[0] if len(chunks) == 1 else joined(chunks, sample) for sample, chunks in by_sample.items()]


def _size(parts: Sequence[Reply | Chunk]) -> int:
    """Roughly how many bytes these take on the wire."""
    records = [x.record for x in parts if isinstance(x, Reply)]
    steering = sum(len(steer["vector"]) for x in records for steer in x.get("sampling", {}).get("steer", ()))
    return 20 * steering + sum(
        8 * (len(getattr(x, "prompt_tokens", ())) + len(x.tokens) + sum(map(len, x.top_logprobs))) for x in parts
    )
