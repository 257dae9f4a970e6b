"""What any server needs: addresses, certificates, and an event loop that other threads can reach."""

import asyncio
import contextlib
import resource
import socket
import ssl
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from samesay.errors import InputError

_MANY_FILES = 1 << 16


def address(host: str, port: int) -> str:
    """A host and a port as one string, with an IPv6 address in brackets."""
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listening_socket(host: str, port: int) -> socket.socket:
    """A socket that listens on the host's first address. Raises an OSError that names the cause if it cannot."""
    family, *_, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(
        place[:2], family=family, dualstack_ipv6=place[0] == "::" and socket.has_dualstack_ipv6()
    )


def allow_many_connections() -> None:
    """Raises this process's limit on open files, which is often 1,024: less than a server's queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MANY_FILES if hard == resource.RLIM_INFINITY else min(hard, _MANY_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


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


class Waker:
    """Sets an event loop's events from any thread. The many that one step sets cost one system call between them."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._called = False

    def set(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._called:
            self._called = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._called = False
        while self._due:
            self._due.popleft().set()


class Wakeup:
    """Lets any thread wake a coroutine. Wake-ups that come while it is busy count as one."""

    def __init__(self, waker: Waker) -> None:
        self._loop, self._event, self._pending = asyncio.get_running_loop(), asyncio.Event(), False
        self._waker = waker

    def __call__(self) -> None:
        if not self._pending:
            self._pending = True
            self._waker.set(self._loop, self._event)

    async def wait(self) -> None:
        await self._event.wait()
        self._event.clear()
        self._pending = False
