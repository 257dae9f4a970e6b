"""What a call goes through, whichever transport brought it. It runs on one event loop, and never blocks that."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from samesay.decode.sampling import Sampling, is_constrained
from samesay.network import Wakeup
from samesay.serving.core import Call, Core
from samesay.serving.inputs.prompts import Prompt
from samesay.serving.outputs.outlet import Outlet
from samesay.serving.outputs.replies import Chunk, Reply, joined
from samesay.serving.server.access import Access
from samesay.serving.server.admission import Admission
from samesay.serving.server.metrics import Metrics, Summary, Timings, Usage
from samesay.serving.server.record_log import RecordLog
from samesay.serving.server.settings import MAX_N, Settings, check_limits
from samesay.serving.server.status import Refusal, Status, as_refusal

Value = TypeVar("Value")
_TINY = 1 << 13  # bytes. Translating this little takes less time than handing it to a thread.
_LARGE = 1 << 17  # bytes. Such a request takes long enough to tokenise that it waits for a thread of its own.
_COMPILERS = 4  # a constraint can take seconds to compile, so such requests have several threads of their own


class Ticket(NamedTuple):
    """What the frontend knows of a request that it has admitted."""

    partition: str  # of the prefix cache
    size: int  # in bytes
    arrived: float  # by perf_counter


class Frontend:
    """What the transports share. Each wraps a call in `counted` and `admitted`, and awaits the method for it."""

    core: Core  # these are set before `admission` opens
    model: str
    fingerprint: str

    def __init__(self, settings: Settings, metrics: Metrics, log: RecordLog | None) -> None:
        self.settings, self.metrics, self._log = settings, metrics, log
        self.access, self.admission = Access(settings.tokens), Admission()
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

    @contextlib.contextmanager
    def admitted(self, partition: str, size: int, sequences: int, fingerprint: str | None) -> Iterator[Ticket]:
        """Holds a request's place in the queue, or refuses it. `fingerprint` is the one that it is pinned to."""
        if self.admission.closed:
            raise Refusal(Status.UNAVAILABLE, self.admission.closed)
        if fingerprint not in (None, self.fingerprint):
            pin = f"the request is pinned to the fingerprint {fingerprint!r:.80}"
            raise Refusal(Status.FAILED_PRECONDITION, f"{pin}, but this server's is {self.fingerprint!r}")
        if sequences > MAX_N:
            sequences = 0  # it is invalid, and must not be told to retry
        with self.admission.holding(sequences, size, self.core.inputs.config.capacity + self.settings.max_queue):
            yield Ticket(partition, size, time.perf_counter())

    async def translate(self, size: int, work: Callable[[], Value]) -> Value:
        """Runs a transport's reading or writing of a message of about `size` bytes."""
        return work() if size < _TINY else await self._on_thread(size, work)

    async def generate(
        self, ticket: Ticket, prompt: Prompt, sampling: Sampling, encode: Callable[[list[Reply], Summary], Value]
    ) -> Value:
        """The whole reply, as the transport's `encode` writes it."""
        wakeup = Wakeup()
        with self.core.running(call := await self._generation(ticket, prompt, sampling, wakeup, streamed=False)):
            await wakeup.wait()
        call.check()
        summary = self._finish(ticket, call, replies := call.results[0].replies.wait())
        return await self.translate(_size(replies), lambda: encode(replies, summary))

    async def stream(
        self,
        ticket: Ticket,
        prompt: Prompt,
        sampling: Sampling,
        encode: Callable[[Chunk, Summary | None], Value],
        send: Callable[[Value], Awaitable[None]],
    ) -> None:
        """Encodes and sends the reply's chunks as they come. The last one has the summary."""
        wakeup, patience = Wakeup(), self.settings.unread_seconds
        replies: list[Reply] = []
        with self.core.running(call := await self._generation(ticket, prompt, sampling, wakeup, streamed=True)):
            while len(replies) < sampling.n:
                await wakeup.wait()
                for chunk in _unread(call.results[0]):
                    if chunk.reply:
                        call.check()
                        replies.append(chunk.reply)
                    summary = self._finish(ticket, call, replies) if len(replies) == sampling.n else None
                    size, work = _size([chunk.reply or chunk]), functools.partial(encode, chunk, summary)
                    message = await self.translate(size, work)
                    try:
                        async with asyncio.timeout(patience):
                            await send(message)
                    except TimeoutError:
                        unread = f"the stream was not read for {patience} seconds"
                        raise Refusal(Status.RESOURCE_EXHAUSTED, unread) from None

    async def score(
        self, ticket: Ticket, prompt: Prompt, kv_budget: int | None, adapter: str | None
    ) -> tuple[Sequence[int], list[float]]:
        """The prompt's tokens, and the logprob of each after the first."""
        tokens = await self._on_thread(ticket.size, lambda: self.core.inputs.tokens_to_score(prompt, kv_budget))
        call = self.core.scoring([tokens], kv_budget, adapter, wakeup := Wakeup(), partition=ticket.partition)
        with self.core.running(call):
            await wakeup.wait()
        self.metrics.prompt_tokens.inc(len(tokens))
        return tokens, call.results[0].wait()

    async def tokenize(self, ticket: Ticket, prompt: Any, encode: Callable[[list[int]], Value]) -> Value:
        """The tokens of a text or a chat, as the transport's `encode` writes them."""
        tokenizer = self.core.inputs.tokenizer
        tokenize = tokenizer.encode if isinstance(prompt, str) else tokenizer.encode_chat
        return await self._on_thread(ticket.size, lambda: encode(tokenize(prompt)))

    async def detokenize(self, ticket: Ticket, tokens: list[int]) -> str:
        def decode() -> str:
            self.core.inputs.check_ids(tokens)
            return self.core.inputs.tokenizer.decode(tokens)

        return await self._on_thread(ticket.size, decode)

    async def _generation(
        self, ticket: Ticket, prompt: Prompt, sampling: Sampling, wakeup: Wakeup, *, streamed: bool
    ) -> Call[Outlet]:
        def prepare() -> Call[Outlet]:
            check_limits(sampling, self.core.inputs.config.max_context)
            request = self.core.inputs.request(prompt, sampling)
            return self.core.generation([request], streamed=streamed, wake=wakeup, partition=ticket.partition)

        compiles = is_constrained(sampling) or bool(sampling.tools) or sampling.thinking_budget is not None
        return await self._on_thread(ticket.size, prepare, compiles=compiles)

    async def _on_thread(self, size: int, work: Callable[[], Value], *, compiles: bool = False) -> Value:
        threads = self._large if size > _LARGE else self._compilers if compiles else self._small
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def _finish(self, ticket: Ticket, call: Call[Outlet], replies: list[Reply]) -> Summary:
        """Sums up an answered request, and enters it in the metrics and the record log."""
        first, lengths = call.jobs[0], [len(reply.tokens) for reply in replies]
        per_token = (call.results[0].last_put - first.answered) / (max(lengths) - 1) if max(lengths) > 1 else 0
        summary = Summary(
            Usage(len(replies[0].prompt_tokens), sum(lengths), sum(reply.reasoning_tokens for reply in replies)),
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
    return [joined(chunks, sample) for sample, chunks in by_sample.items()]


def _size(parts: Sequence[Reply | Chunk]) -> int:
    """Roughly how many bytes these take on the wire."""
    return sum(
        8 * (len(getattr(x, "prompt_tokens", ())) + len(x.tokens) + sum(map(len, x.top_logprobs))) for x in parts
    )
