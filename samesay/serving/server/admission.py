"""Decides whether there is room for a request. It lives on the server's event loop."""

import contextlib
from collections.abc import Iterator

from samesay.serving.server.settings import MAX_HELD_BYTES
from samesay.serving.server.status import Refusal, Status


class Admission:
    def __init__(self) -> None:
        self.closed: str | None = "the server is still loading the model and warming up"  # why it takes no requests
        self.requests = self._sequences = self._bytes = 0

    @contextlib.contextmanager
    def holding(self, sequences: int, size: int, room: int) -> Iterator[None]:
        """Holds a request's place until it has been answered. One that is larger than all the `room` runs alone."""
        if sequences and self._sequences:
            if self._sequences + sequences > room:
                raise _full(f"{room} sequences")
            if self._bytes + size > MAX_HELD_BYTES:
                raise _full(f"{MAX_HELD_BYTES >> 20} MiB of requests")
        self._count(1, sequences, size)
        try:
            yield
        finally:
            self._count(-1, sequences, size)

    def _count(self, sign: int, sequences: int, size: int) -> None:
        self.requests += sign
        self._sequences += sign * sequences
        self._bytes += sign * size


def _full(limit: str) -> Refusal:
    """The refusal names only the limit, since the queue's contents would give away the size of others' requests."""
    return Refusal(Status.RESOURCE_EXHAUSTED, f"the queue is full: it holds at most {limit}; try again later")
