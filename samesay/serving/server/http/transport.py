"""Listens for HTTP requests, with uvicorn on the server's own event loop."""

import asyncio
import functools
import socket
import time
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from samesay import network
from samesay.errors import InputError
from samesay.serving.server.frontend import Frontend
from samesay.serving.server.http.app import application

_KEEP_ALIVE = 60  # seconds. It is longer than clients keep a connection, so they do not send into one that is closing.
_BACKLOG = 4096


class _Connection(H11Protocol):
    """A connection that is dropped once it has been stuck for a while, sending no request or reading no response."""

    def __init__(self, patience: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._patience = patience
        self._last_seen: tuple[bool, int] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # A TLS transport does not count the bytes that it has passed down, and cannot abort once closed twice.
        tls = getattr(transport, "_ssl_protocol", None)
        self._wire: asyncio.Transport = tls._transport if tls else transport
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._last_seen = None
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._last_seen = None
        super().on_response_complete()

    @property
    def lingers(self) -> bool:
        """Whether it waits only for the client to close TLS too, which an idle one never does."""
        return self.transport.is_closing() and not self._wire.get_write_buffer_size()

    def abort(self) -> None:
        """Drops the connection, which cancels its request."""
        self._wire.abort()

    def _look(self) -> None:
        idle, unsent = self.cycle is None or self.cycle.response_complete, self._wire.get_write_buffer_size()
        if (idle or unsent) and self._last_seen == (idle, unsent):
            self.abort()
        self._last_seen, self._timer = (idle, unsent), self.loop.call_later(self._patience, self._look)


class HttpTransport:
    def __init__(self, server: uvicorn.Server, listener: socket.socket) -> None:
        self._server, self.port = server, listener.getsockname()[1]
        self._serving = asyncio.create_task(server.serve([listener]))

    async def set_serving(self, serving: bool) -> None:
        """Nothing is kept: /health asks the frontend each time."""

    async def stop(self, grace: float) -> None:
        self._server.should_exit, deadline = True, time.monotonic() + grace
        while not self._serving.done():
            for connection in cast(list[_Connection], list(self._server.server_state.connections)):
                if connection.lingers or time.monotonic() >= deadline:
                    connection.abort()
            await asyncio.wait([self._serving], timeout=0.1)
        self._serving.result()


async def listen(frontend: Frontend) -> HttpTransport:
    settings, port = frontend.settings, frontend.settings.http_port or 0
    if settings.tls_cert and settings.tls_key:
        # Read only for its error, and so that no password is asked for.
        network.read_key_pair(settings.tls_cert, settings.tls_key)
    protocol: Any = functools.partial(_Connection, settings.unread_seconds)
    config = uvicorn.Config(
        application(frontend),
        http=protocol,
        ws="none",
        lifespan="off",
        workers=1,
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,  # or a caller could choose its address, and with it another's cached prefixes
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    config.load()
    try:
        listener = network.listening_socket(settings.host, port)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen for HTTP on {network.address(settings.host, port)}: {error}") from error
    # Connections inherit these: an event goes out at once, and a client that vanished without a word is noticed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEP_ALIVE)
    return HttpTransport(uvicorn.Server(config), listener)
