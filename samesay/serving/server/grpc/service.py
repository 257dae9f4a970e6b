"""The methods of samesay.v1.Inference, each translated into a call on the frontend."""

import asyncio
import contextlib
import functools
import json
import urllib.parse
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias

import grpc

from samesay.serving.config import MOST_BIASES
from samesay.serving.server import settings
from samesay.serving.server.frontend import Frontend, Ticket
from samesay.serving.server.grpc import wire
from samesay.serving.server.status import Refusal
from samesay.v1 import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]
Context: TypeAlias = grpc.aio.ServicerContext
_OPEN = "/grpc.health.v1.Health/"  # an orchestrator's probe cannot send a token
_LONGEST_MESSAGE = 600  # characters. A status travels in a header, and a client drops one of over 8 KB.


def handler(frontend: Frontend) -> grpc.GenericRpcHandler:
    """The service's handler. It leaves requests as bytes, since gRPC would report a parser's error as UNKNOWN."""
    methods = {}
    for method in SERVICE.methods:
        kind = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
        handle = functools.partial(_handle, frontend, method.name, getattr(pb, method.input_type.name))
        methods[method.name] = kind(handle, None, getattr(pb, method.output_type.name).SerializeToString)
    return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)


@contextlib.contextmanager
def cancelled_if_left() -> Iterator[None]:
    """Cancels a handler whose client left while something was being sent, which gRPC would log as a fault."""
    try:
        yield
    except grpc.aio.BaseError as error:
        raise asyncio.CancelledError from error


class _Writer:
    """Writes a stream's messages, and never cancels the first.

    That one carries the headers. If it were cancelled, gRPC would try to send them again, and so lose the status.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.first: asyncio.Task[None] | None = None

    async def __call__(self, message: pb.GenerateChunk) -> None:
        if self.first:
            await self._write(message)
        else:
            self.first = asyncio.create_task(self._write(message))
            await asyncio.shield(self.first)

    async def _write(self, message: pb.GenerateChunk) -> None:
        with cancelled_if_left():
            await self._context.write(message)


async def _handle(frontend: Frontend, method: str, kind: Any, data: bytes, context: Context) -> Any:
    write = _Writer(context)
    try:
        with frontend.counted(method, lambda: _expired(context)):
            partition = frontend.access.partition(_authorization(context.invocation_metadata()), _host(context))
            request = wire.parse(kind, data)
            pin = wire.optional(request, "fingerprint")
            with frontend.admitted(partition, len(data), wire.sequences(request), pin) as ticket:
                return await _answer(frontend, method, request, ticket, write)
    except Refusal as refusal:
        if write.first:
            await write.first
        await _abort(refusal, data, context)


async def _answer(frontend: Frontend, method: str, request: Any, ticket: Ticket, write: _Writer) -> Any:
    values = await frontend.translate(ticket.size, lambda: wire.read_request(request))
    call: tuple[Any, ...] = method, *values
    match call:
        case "Generate", prompt, sampling:
            generation = await frontend.prepare(ticket, [prompt], sampling, streamed=False)
            return await frontend.generate(generation, wire.response)
        case "GenerateStream", prompt, sampling:
            generation = await frontend.prepare(ticket, [prompt], sampling, streamed=True)
            return await frontend.stream(generation, lambda _, *part: wire.chunk_message(*part), write)
        case "Score", prompt, sampling:
            [(tokens, logprobs, _)] = await frontend.score(ticket, [prompt], sampling)
            return pb.ScoreResponse(tokens=tokens, logprobs=logprobs, fingerprint=frontend.fingerprint)
        case "Tokenize", prompt:
            return await frontend.tokenize(ticket, prompt, lambda tokens: pb.TokenizeResponse(tokens=tokens))
        case "Detokenize", tokens:
            return pb.DetokenizeResponse(text=await frontend.detokenize(ticket, tokens))
    return _model_info(frontend)


def _model_info(frontend: Frontend) -> pb.ModelInfo:
    core = frontend.core
    limits = pb.Limits(
        max_message_bytes=settings.MAX_MESSAGE_BYTES,
        max_queue=frontend.settings.max_queue,
        max_batch=core.inputs.config.capacity,
        max_n=settings.MAX_N,
        max_stops=settings.MAX_STOPS,
        max_stop_length=settings.MAX_STOP_LENGTH,
        max_biases=MOST_BIASES,
        max_logprobs=settings.MAX_LOGPROBS,
    )
    return pb.ModelInfo(
        model=frontend.model.encode(errors="replace").decode(),
        fingerprint=frontend.fingerprint,
        identity=json.dumps(core.identity),
        vocabulary=core.inputs.vocabulary,
        max_context=core.inputs.config.max_context,
        end_tokens=core.inputs.end_tokens,
        limits=limits,
        adapters=list(core.weights.adapters),
    )


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a call that has no valid token before its message is read, whichever service it is for."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        try:
            if not details.method.startswith(_OPEN):
                self._frontend.access.partition(_authorization(details.invocation_metadata), "")
        except Refusal as refusal:
            self._frontend.metrics.requests.labels("", refusal.status.name).inc()
            return grpc.stream_stream_rpc_method_handler(functools.partial(_abort, refusal))  # which fits any method
        return await continuation(details)


async def _abort(refusal: Refusal, _: object, context: Context) -> None:
    message = str(refusal).encode(errors="replace").decode()[:_LONGEST_MESSAGE]
    with cancelled_if_left():
        try:
            await context.abort(grpc.StatusCode[refusal.status.name], message)
        except grpc.aio.AbortError as aborted:
            # gRPC raises it again and keeps it in a cycle, where these would hold the request until a full collection.
            aborted.__traceback__ = aborted.__context__ = None


def _authorization(metadata: Any) -> str:
    return dict(metadata or ()).get("authorization", "")


def _host(context: Context) -> str:
    """The peer's address without its port, from a URI such as "ipv4:10.0.0.1:5432" or "ipv6:%5B::1%5D:5432"."""
    return urllib.parse.unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")


def _expired(context: Context) -> bool:
    """A deadline reaches a handler as a cancellation, often a moment early by the server's clock."""
    return (left := context.time_remaining()) is not None and left < 0.02
