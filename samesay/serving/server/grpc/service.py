"""The handlers of samesay.v1.Inference. They run on one event loop, and nothing in them blocks it."""

import asyncio
import contextlib
import functools
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import grpc
from grpc import StatusCode

from samesay.decode.sampling import CONSTRAINTS, check_kv_budget
from samesay.errors import EngineError, Error, InputError
from samesay.serving.config import MOST_BIASES
from samesay.serving.core import Call, Core
from samesay.serving.inputs.processor import PoolTooSmall
from samesay.serving.outputs.outlet import Outlet
from samesay.serving.outputs.replies import Chunk, Reply
from samesay.serving.server import settings
from samesay.serving.server.admission import Admission, Refusal
from samesay.serving.server.grpc import wire
from samesay.serving.server.metrics import Metrics
from samesay.serving.server.record_log import RecordLog
from samesay.v1 import inference_pb2 as pb

logger = logging.getLogger(__name__)

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]
Value = TypeVar("Value")
Context: TypeAlias = grpc.aio.ServicerContext
_LARGE = 1 << 17  # bytes. Such a request takes long enough to tokenise that it waits in a line of its own.
_COMPILERS = 4  # a constraint can take seconds to compile, so such requests have a wider line of their own
_LONGEST_MESSAGE = 600  # characters. A status travels in a header, and a client drops one of over 8 KB.


class _News:
    """Lets the engine's thread wake a handler."""

    def __init__(self) -> None:
        self._loop, self._event, self._told = asyncio.get_running_loop(), asyncio.Event(), False

    def tell(self) -> None:
        if not self._told:
            self._told = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self) -> None:
        await self._event.wait()
        self._event.clear()
        self._told = False


class Service:
    core: Core  # these are set before `admission` opens
    info: pb.ModelInfo

    def __init__(self, options: settings.Settings, metrics: Metrics, log: RecordLog | None) -> None:
        self.admission = Admission()
        self._options, self._metrics, self._log = options, metrics, log
        self._lines = [ThreadPoolExecutor(1, "samesay-inputs") for _ in ("small", "large")]
        self._lines.append(ThreadPoolExecutor(_COMPILERS, "samesay-steered"))

    def handler(self) -> grpc.GenericRpcHandler:
        """As the generated stubs would register it, but with `wire.parse` to read requests."""
        methods = {}
        for method in SERVICE.methods:
            kind = (
                grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
            )
            request, response = getattr(pb, method.input_type.name), getattr(pb, method.output_type.name)
            parse = functools.partial(wire.parse, request)
            methods[method.name] = kind(getattr(self, method.name), parse, response.SerializeToString)
        return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)

    def attach(self, core: Core, model: str) -> None:
        limits = pb.Limits(
            max_message_bytes=settings.MAX_MESSAGE_BYTES,
            max_queue=self._options.max_queue,
            max_batch=core.inputs.config.max_batch,
            max_n=settings.MAX_N,
            max_stops=settings.MAX_STOPS,
            max_stop_length=settings.MAX_STOP_LENGTH,
            max_biases=MOST_BIASES,
            max_logprobs=settings.MAX_LOGPROBS,
        )
        self.core, inputs = core, core.inputs
        self.info = pb.ModelInfo(
            model=model.encode(errors="replace").decode(),
            fingerprint=core.fingerprint,
            identity=json.dumps(core.identity),
            vocabulary=inputs.vocabulary,
            max_context=inputs.config.max_context,
            end_tokens=inputs.end_tokens,
            limits=limits,
            adapters=list(core.weights.adapters),
        )

    def close(self) -> None:
        for line in self._lines:
            line.shutdown(cancel_futures=True)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        arrived, news = time.perf_counter(), _News()
        async with self._handling("Generate", request, context):
            with self.core.running(call := await self._generation(request, news, streamed=False)):
                await news.wait()
            call.check()
            replies = call.results[0].replies.wait()
            summary = self._finish(call, replies, arrived)
            completions = await self._in_line(_size(replies), lambda: list(map(wire.completion, replies)))
            return pb.GenerateResponse(completions=completions, **summary)

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        arrived, news = time.perf_counter(), _News()
        async with self._handling("GenerateStream", request, context):
            with self.core.running(call := await self._generation(request, news, streamed=True)):
                replies: list[Reply] = []
                samples = request.sampling.n or 1
                while len(replies) < samples:
                    await news.wait()
                    # Whatever came while the last write was waiting goes as one message for each sample.
                    for chunks in _unread(call.results[0]):
                        if reply := chunks[-1].reply:
                            call.check()
                            replies.append(reply)
                        size, build = _size([reply] if reply else chunks), functools.partial(wire.chunk_message, chunks)
                        message = build() if size < _LARGE else await self._in_line(size, build)
                        if len(replies) == samples:
                            message.MergeFrom(pb.GenerateChunk(**self._finish(call, replies, arrived)))
                        await self._write(context, message)

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        async with self._handling("Score", request, context):
            news, budget = _News(), check_kv_budget(request.kv_budget if request.HasField("kv_budget") else None)
            adapter = request.adapter if request.HasField("adapter") else None
            tokens = await self._checked(
                request, lambda: self.core.inputs.tokens_to_score(wire.read_prompt(request), budget)
            )
            with self.core.running(call := self.core.scoring([tokens], budget, adapter, news.tell)):
                await news.wait()
            self._metrics.prompt_tokens.inc(len(tokens))
            return pb.ScoreResponse(tokens=tokens, logprobs=call.results[0].wait(), fingerprint=self.info.fingerprint)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        def tokenize() -> pb.TokenizeResponse:
            prompt, tokenizer = wire.read_prompt(request, ("text", "messages")), self.core.inputs.tokenizer
            return pb.TokenizeResponse(
                tokens=(tokenizer.encode if isinstance(prompt, str) else tokenizer.encode_chat)(prompt)
            )

        async with self._handling("Tokenize", request, context):
            return await self._checked(request, tokenize)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        def detokenize() -> pb.DetokenizeResponse:
            self.core.inputs.check_ids(tokens := list(request.tokens))
            return pb.DetokenizeResponse(text=self.core.inputs.tokenizer.decode(tokens))

        async with self._handling("Detokenize", request, context):
            return await self._checked(request, detokenize)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.ModelInfo:
        async with self._handling("GetModelInfo", request, context):
            wire.refuse_unknown_fields(request)
            return self.info

    @contextlib.asynccontextmanager
    async def _handling(self, method: str, request: Any, context: Context) -> AsyncIterator[None]:
        """Admits a request, counts it, and turns an error into its status."""
        code = StatusCode.CANCELLED
        try:
            if isinstance(request, InputError):
                raise request
            self.admission.check_open()
            with self.admission.holding(*self._needs(request)):
                yield
            code = StatusCode.OK
        except Exception as error:
            code, message = _status(error)
            await context.abort(code, message.encode(errors="replace").decode()[:_LONGEST_MESSAGE])
        finally:
            # A deadline reaches a handler as a cancellation, often a moment early by the server's clock.
            if code is StatusCode.CANCELLED and (left := context.time_remaining()) is not None and left < 0.02:
                code = StatusCode.DEADLINE_EXCEEDED
            self._metrics.requests.labels(method, code.name).inc()

    def _needs(self, request: Any) -> tuple[int, int, int]:
        if (
            hasattr(request, "fingerprint")
            and request.HasField("fingerprint")
            and request.fingerprint != self.info.fingerprint
        ):
            pinned, own = request.fingerprint, self.info.fingerprint
            raise Refusal(
                StatusCode.FAILED_PRECONDITION,
                f"the request is pinned to the fingerprint {pinned!r:.80}, but this server's is {own!r}; "
                "GetModelInfo shows what it runs",
            )
        if (sequences := wire.sequences(request)) > settings.MAX_N:
            sequences = 0  # it is invalid, and must not be told to retry
        return sequences, request.ByteSize(), self.core.inputs.config.max_batch + self._options.max_queue

    async def _generation(self, request: pb.GenerateRequest, news: _News, *, streamed: bool) -> Call[Outlet]:
        def prepare() -> Call[Outlet]:
            inputs, sampling = self.core.inputs, wire.read_sampling(request.sampling)
            settings.check_limits(sampling, inputs.config.max_context)
            checked = inputs.request(wire.read_prompt(request), sampling)
            return self.core.generation([checked], streamed=streamed, wake=news.tell)

        steered = any(getattr(request.sampling, name) for name in (*CONSTRAINTS, "tools"))
        return await self._checked(request, prepare, steered=steered or request.sampling.HasField("thinking_budget"))

    async def _checked(self, request: Any, work: Callable[[], Value], *, steered: bool = False) -> Value:
        def both() -> Value:
            wire.refuse_unknown_fields(request)
            return work()

        return await self._in_line(request.ByteSize(), both, steered=steered)

    async def _in_line(self, size: int, work: Callable[[], Value], *, steered: bool = False) -> Value:
        line = self._lines[1 if size > _LARGE else 2 if steered else 0]
        return await asyncio.get_running_loop().run_in_executor(line, work)

    async def _write(self, context: Context, message: pb.GenerateChunk) -> None:
        try:
            async with asyncio.timeout(patience := self._options.unread_seconds):
                await context.write(message)
        except TimeoutError:
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"the stream was not read for {patience} seconds") from None
        except grpc.aio.BaseError as error:  # the client left in the middle of it
            raise asyncio.CancelledError from error

    def _finish(self, call: Call[Outlet], replies: list[Reply], arrived: float) -> dict[str, Any]:
        first, later = call.jobs[0], max(len(reply.tokens) for reply in replies) - 1
        timings = pb.Timings(
            queue_seconds=first.started - arrived,
            first_token_seconds=first.answered - arrived,
            per_token_seconds=(call.results[0].last_put - first.answered) / later if later > 0 else 0,
        )
        usage = pb.Usage(
            prompt_tokens=len(replies[0].prompt_tokens),
            completion_tokens=sum(len(reply.tokens) for reply in replies),
            reasoning_tokens=sum(reply.reasoning_tokens for reply in replies),
        )
        self._metrics.observe(usage, timings)
        if self._log:
            self._log.add(replies)
        return {"usage": usage, "timings": timings, "fingerprint": self.info.fingerprint}


def _unread(outlet: Outlet) -> list[list[Chunk]]:
    by_sample: dict[int, list[Chunk]] = {}
    for _ in range(outlet.chunks.qsize()):
        if chunk := outlet.chunks.get():
            by_sample.setdefault(chunk.sample, []).append(chunk)
    return list(by_sample.values())


def _size(parts: Sequence[Reply | Chunk]) -> int:
    """Roughly, on the wire."""
    return sum(
        8 * (len(getattr(x, "prompt_tokens", ())) + len(x.tokens) + sum(map(len, x.top_logprobs))) for x in parts
    )


def _status(error: Exception) -> tuple[StatusCode, str]:
    if isinstance(error, Refusal):
        return error.code, str(error)
    if isinstance(error, PoolTooSmall):
        return StatusCode.RESOURCE_EXHAUSTED, str(error)
    if isinstance(error, InputError | EngineError):
        return StatusCode.INVALID_ARGUMENT if isinstance(error, InputError) else StatusCode.UNAVAILABLE, str(error)
    if not isinstance(error, Error):
        logger.error("A request failed: %r", error, exc_info=error)
    return StatusCode.INTERNAL, f"{type(error).__name__}: {error}"
