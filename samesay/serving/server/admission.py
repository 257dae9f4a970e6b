"""Decides whether there is room for a request. It lives on the server's event loop."""

import asyncio
import contextlib
from collections.abc import Iterator

from grpc import StatusCode

from samesay.serving.server.settings import MAX_HELD_BYTES


class Refusal(Exception):
    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class Admission:
    def __init__(self) -> None:
        self.closed: str | None = "the server is still loading the model and warming up"  # why it takes no requests
        self.requests = self._sequences = self._bytes = 0
        self.idle = asyncio.Event()
        self.idle.set()

    def check_open(self) -> None:
        if self.closed:
            raise Refusal(StatusCode.UNAVAILABLE, self.closed)

    @contextlib.contextmanager
    def holding(self, sequences: int, size: int, room: int) -> Iterator[None]:
        """A request holds its place until it has been answered. One that is larger than all the `room` runs alone."""
        if (
            sequences
            and self._sequences
            and (self._sequences + sequences > room or self._bytes + size > MAX_HELD_BYTES)
        ):
            held = f"{self._sequences} of {room} sequences, and {self._bytes >> 20} of {MAX_HELD_BYTES >> 20} MiB"
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"the queue is full: it holds {held}; try again later")
        self._count(1, sequences, size)
        try:
            yield
        finally:
            self._count(-1, sequences, size)

    def _count(self, sign: int, sequences: int, size: int) -> None:
        self.requests += sign
        self._sequences += sign * sequences
        self._bytes += sign * size
        if self.requests:
            self.idle.clear()
        else:
            self.idle.set()
