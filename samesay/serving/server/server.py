"""A server's life cycle: listening, serving, failing and draining. Its event loop has a thread of its own."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, Self, TypeVar

from samesay import network
from samesay.errors import EngineError
from samesay.serving.core import Core
from samesay.serving.openai.served import Served
from samesay.serving.server.frontend import Frontend
from samesay.serving.server.metrics import Metrics
from samesay.serving.server.record_log import RecordLog
from samesay.serving.server.settings import Settings

logger = logging.getLogger(__name__)

Value = TypeVar("Value")
_WATCH, _RETRY = 0.1, 1.0  # seconds between looks at the engine, and between trials of a device that has failed


class Transport(Protocol):
    """Takes calls on a port, and translates them for the frontend."""

    port: int

    async def set_serving(self, serving: bool) -> None:
        """Sets what the health check says."""

    async def stop(self, grace: float) -> None:
        """Stops listening, and ends the calls that are still open after `grace` seconds."""


class Server:
    """A server, which listens from the start, so that a health check can say that it is not ready yet."""

    def __init__(self, settings: Settings, *listeners: Callable[[Frontend], Coroutine[Any, Any, Transport]]) -> None:
        self.failure: str | None = None
        self.transports: list[Transport] = []
        self._watcher: asyncio.Task[None] | None = None
        with contextlib.ExitStack() as stack:
            metrics, log = Metrics(), None
            if settings.record_log is not None:
                stack.callback((log := RecordLog(settings.record_log, metrics.lost_records.inc)).close)
            self.frontend = stack.enter_context(contextlib.closing(Frontend(settings, metrics, log)))
            port = settings.metrics_port
            self.metrics_port = None if port is None else stack.enter_context(metrics.published(settings.host, port))
            self._loop = stack.enter_context(network.event_loop_thread("samesay-server"))
            stack.callback(lambda: self._on_loop(self._stop()))
            for listen in listeners:
                self.transports.append(self._on_loop(listen(self.frontend)))
            self._cleanup = stack.pop_all()
        if settings.exposure:
            logger.warning("%s", settings.exposure)

    def serve(self, core: Core, model: str) -> None:
        frontend = self.frontend
        frontend.core, frontend.model, frontend.fingerprint = core, model, core.fingerprint
        if frontend.settings.http_port is not None:
            frontend.served = Served.of(core, model).ready()
        frontend.metrics.executor = core.executor
        self._on_loop(self._open(core))

    def drain(self) -> int:
        """Takes no more requests, and waits for those under way. Returns how many outlasted `drain_seconds`."""
        return self._on_loop(self._drain(self.frontend.settings.drain_seconds))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _on_loop(self, work: Coroutine[Any, Any, Value]) -> Value:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _take_requests(self, why_not: str | None) -> None:
        self.frontend.admission.closed = why_not
        self.frontend.metrics.serving.set(why_not is None)
        for transport in self.transports:
            await transport.set_serving(why_not is None)

    async def _open(self, core: Core) -> None:
        await self._take_requests(None)
        self._watcher = asyncio.create_task(self._watch(core))

    async def _watch(self, core: Core) -> None:
        """A step that fails may be an accident, or the device may be gone for good. Only another step can tell."""
        executor, trial, tried = core.executor, core.scoring([]), 0.0
        while not executor.refusal:
            if executor.failure != self.failure:
                await self._fail(executor.failure)
            if executor.failure and trial.ended and self._loop.time() > tried + _RETRY:
                with contextlib.suppress(EngineError):
                    core.start(trial := core.scoring([(0, 0)]))
                tried = self._loop.time()
            await asyncio.sleep(_WATCH)
        await self._fail(executor.refusal)

    async def _fail(self, failure: str | None) -> None:
        self.failure = failure
        if failure:
            logger.error("not serving, because %s", failure)
        await self._take_requests(failure)

    async def _drain(self, seconds: float) -> int:
        if self._watcher:
            self._watcher.cancel()
        await self._take_requests("the server is shutting down")
        admission, deadline = self.frontend.admission, self._loop.time() + seconds
        while admission.requests and self._loop.time() < deadline:
            await asyncio.sleep(_WATCH)
        cut = admission.requests
        await self._stop(max(0, deadline - self._loop.time()))  # a large reply may still be on its way
        return cut

    async def _stop(self, grace: float = 0) -> None:
        if self._watcher:
            self._watcher.cancel()
        await asyncio.gather(*(transport.stop(grace) for transport in self.transports))
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=_RETRY)
