"""A server's life: listening, serving, failing and draining. Its event loop has a thread of its own."""

import asyncio
import contextlib
import logging
import socket
import threading
import weakref
from collections.abc import Coroutine
from typing import Any, Self, TypeVar

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from samesay.errors import EngineError, InputError
from samesay.serving.core import Core
from samesay.serving.server import access
from samesay.serving.server.grpc.service import SERVICE, Service
from samesay.serving.server.metrics import Metrics
from samesay.serving.server.record_log import RecordLog
from samesay.serving.server.settings import MAX_MESSAGE_BYTES, Settings

logger = logging.getLogger(__name__)

Value = TypeVar("Value")
_WATCH, _RETRY = 0.1, 1.0  # seconds between looks at the engine, and between trials of a device that has failed
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.so_reuseport": 0,  # or a second server on the port would quietly take half of the requests
    # So that the requests of a client that vanished without a word are cancelled.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
    # A client may ping while it waits for a long reply.
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    "grpc.keepalive_permit_without_calls": 1,
}


class _Health(health.aio.HealthServicer):
    """Keeps track of its endless streams, which would hold up a drain."""

    def __init__(self) -> None:
        super().__init__()
        self.watches: weakref.WeakSet[Any] = weakref.WeakSet()

    async def Watch(self, request: Any, context: Any) -> None:
        self.watches.add(watch := asyncio.create_task(super().Watch(request, context)))
        try:
            await asyncio.wait([watch])  # so that cancelling that one ends the stream with a status
        finally:
            watch.cancel()


class Server:
    """It listens from the start, so that a health check can say that it is not ready yet."""

    def __init__(self, settings: Settings) -> None:
        self.failure: str | None = None
        self.metrics_port: int | None = None
        self._settings, self._metrics = settings, Metrics()
        self._watcher: asyncio.Task[None] | None = None
        with contextlib.ExitStack() as stack:
            log = None
            if settings.record_log is not None:
                stack.callback((log := RecordLog(settings.record_log, self._metrics.lost_records.inc)).close)
            self._service = Service(settings, self._metrics, log)
            stack.callback(self._service.close)
            if settings.metrics_port is not None:
                self._serve_metrics(settings.metrics_port, stack)
            self._start_loop(stack)
            self.port = self._on_loop(self._listen())
            stack.callback(lambda: self._on_loop(self._stop()))
            self._cleanup = stack.pop_all()
        if settings.exposure:
            logger.warning("%s", settings.exposure)

    def serve(self, core: Core, model: str) -> None:
        self._service.attach(core, model)
        self._metrics.executor = core.executor
        self._on_loop(self._open(core))

    def drain(self) -> int:
        """Takes no more requests, and waits for those under way. Returns how many outlasted `drain_seconds`."""
        return self._on_loop(self._drain())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _start_loop(self, stack: contextlib.ExitStack) -> None:
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="samesay-grpc", daemon=True)
        thread.start()
        stack.callback(self._loop.close)
        stack.callback(thread.join)
        stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)

    def _on_loop(self, work: Coroutine[Any, Any, Value]) -> Value:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _serve_metrics(self, port: int, stack: contextlib.ExitStack) -> None:
        try:
            server, _ = prometheus_client.start_http_server(
                port, self._settings.host.strip("[]"), self._metrics.registry
            )
        except OSError as error:
            raise InputError(f"cannot serve metrics on {self._settings.address(port)}: {error.strerror}") from error
        self.metrics_port = server.server_port
        stack.callback(server.server_close)
        stack.callback(server.shutdown)

    async def _listen(self) -> int:
        settings, address = self._settings, self._settings.address(self._settings.port)
        refused = self._metrics.requests.labels("", "UNAUTHENTICATED").inc
        checks = [] if settings.token is None else [access.TokenCheck(settings.token, refused)]
        self._grpc = server = grpc.aio.server(interceptors=checks, options=list(_OPTIONS.items()))
        self._health = _Health()
        await self._take_requests(self._service.admission.closed)
        server.add_generic_rpc_handlers([self._service.handler()])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        try:
            # gRPC does not say why it could not bind, and is content with one of a name's addresses.
            for family, _, _, _, place in socket.getaddrinfo(
                settings.host.strip("[]"), settings.port, type=socket.SOCK_STREAM
            )[:1]:
                socket.create_server(place[:2], family=family).close()
            if settings.tls_cert and settings.tls_key:
                port = server.add_secure_port(address, access.credentials(settings.tls_cert, settings.tls_key))
            else:
                port = server.add_insecure_port(address)
        except (OSError, RuntimeError, UnicodeError) as error:
            raise InputError(f"cannot listen on {address}: {error}") from error
        await server.start()
        return port

    async def _take_requests(self, why_not: str | None) -> None:
        self._service.admission.closed = why_not
        self._metrics.serving.set(why_not is None)
        statuses = health_pb2.HealthCheckResponse
        for name in ("", SERVICE.full_name):
            await self._health.set(name, statuses.NOT_SERVING if why_not else statuses.SERVING)

    async def _open(self, core: Core) -> None:
        await self._take_requests(None)
        self._watcher = asyncio.create_task(self._watch(core))

    async def _watch(self, core: Core) -> None:
        """A step that fails may be an accident, or the device may be gone for good. Only another step can tell."""
        worker, trial, tried = core.executor, core.scoring([]), 0.0
        while not worker.refusal:
            if worker.failure != self.failure:
                await self._fail(worker.failure)
            if worker.failure and trial.ended and self._loop.time() > tried + _RETRY:
                with contextlib.suppress(EngineError):
                    core.start(trial := core.scoring([(0, 0)]))
                tried = self._loop.time()
            await asyncio.sleep(_WATCH)
        await self._fail(worker.refusal)

    async def _fail(self, failure: str | None) -> None:
        self.failure = failure
        if failure:
            logger.error("not serving, because %s", failure)
        await self._take_requests(failure)

    async def _drain(self) -> int:
        if self._watcher:
            self._watcher.cancel()
        await self._take_requests("the server is shutting down")
        admission, deadline = self._service.admission, self._loop.time() + self._settings.drain_seconds
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(admission.idle.wait(), self._settings.drain_seconds)
        cut = admission.requests
        await self._stop(max(0, deadline - self._loop.time()))  # a large reply may still be on its way
        return cut

    async def _stop(self, grace: float = 0) -> None:
        for task in filter(None, [self._watcher, *self._health.watches]):
            task.cancel()
        await self._grpc.stop(grace)
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=_RETRY)
