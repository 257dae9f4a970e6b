"""What any server needs: addresses, certificates, and an event loop that other threads can reach."""

import asyncio
import contextlib
import socket
import ssl
import threading
from collections.abc import Iterator
from pathlib import Path

from samesay.errors import InputError


def address(host: str, port: int) -> str:
    """A host and a port as one string, with an IPv6 address in brackets."""
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def try_port(host: str, port: int) -> None:
    """Raises an OSError that names the cause if nothing could listen on the host's first address."""
    family, *_, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    socket.create_server(place[:2], family=family).close()


def read_key_pair(cert: Path, key: Path) -> tuple[bytes, bytes]:
    """The private key and the certificate chain, checked to belong together."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
        return key.read_bytes(), cert.read_bytes()
    except OSError as error:
        raise InputError(f"{cert} and {key} must be a certificate and its unencrypted key, in PEM: {error}") from error


@contextlib.contextmanager
def event_loop_thread(name: str) -> Iterator[asyncio.AbstractEventLoop]:
    """Runs a new event loop on a thread of its own."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        thread = threading.Thread(target=loop.run_forever, name=name, daemon=True)
        thread.start()
        try:
            yield loop
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


class Wakeup:
    """Lets any thread wake a coroutine. Wake-ups that come while it is busy count as one."""

    def __init__(self) -> None:
        self._loop, self._event, self._pending = asyncio.get_running_loop(), asyncio.Event(), False

    def __call__(self) -> None:
        if not self._pending:
            self._pending = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self) -> None:
        await self._event.wait()
        self._event.clear()
        self._pending = False
