"""A caller's hold on a request that is under way."""

from collections.abc import Callable, Iterator

from samesay.serving.outputs.outlet import Outlet
from samesay.serving.outputs.replies import Chunk, Reply


class Handle:
    """What `Engine.submit` returns. The request runs on until it ends or is cancelled, whatever happens to this."""

    def __init__(self, outlet: Outlet, cancel: Callable[[], None]) -> None:
        self._outlet = outlet
        self._cancel = cancel

    def done(self) -> bool:
        return self._outlet.replies.ready

    def result(self, timeout: float | None = None) -> list[Reply]:
        """Waits for the replies, one for each sample. Raises TimeoutError if `timeout` seconds pass first."""
        return list(self._outlet.replies.wait(timeout))

    def stream(self) -> Iterator[Chunk]:
        """The chunks not yet read, as they come. Those of different samples are interleaved."""
        chunks = self._outlet.chunks
        while not (self.done() and chunks.empty()):
            if (chunk := chunks.get()) is None:
                chunks.put(None)  # for any other reader
                return
            yield chunk

    def cancel(self) -> None:
        """Ends the request after the current step. Its replies keep what they have, and say "cancelled"."""
        self._cancel()

    def __iter__(self) -> Iterator[Chunk]:
        return self.stream()
