"""The queue through which a request's chunks and replies reach its caller."""

import queue
import time

from samesay.serving.answer import Answer, Wake
from samesay.serving.outputs.replies import Chunk, Reply


class Outlet:
    """Where one request's samples put their chunks. None marks the end of them."""

    def __init__(self, samples: int, *, streamed: bool, wake: Wake | None = None) -> None:
        self.streamed = streamed
        self.last_put = 0.0  # by perf_counter
        self.chunks: queue.SimpleQueue[Chunk | None] = queue.SimpleQueue()
        self.replies: Answer[list[Reply]] = Answer()
        self._samples, self._wake = samples, wake
        self._ended: list[Reply] = []

    def put(self, chunk: Chunk) -> None:
        self.last_put = time.perf_counter()
        self.chunks.put(chunk)
        if chunk.reply is not None:
            self._ended.append(chunk.reply)
            if len(self._ended) == self._samples:
                self.replies.set(sorted(self._ended, key=lambda reply: reply.sample))
                self.chunks.put(None)
        if self._wake and (self.streamed or self.replies.ready):
            self._wake()
