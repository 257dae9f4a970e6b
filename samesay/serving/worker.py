"""The engine's thread. It alone touches the scheduler and the cache; others send it commands."""

import contextlib
import dataclasses
import logging
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from samesay.errors import EngineError
from samesay.serving.handoff import Answer
from samesay.serving.hosts import Hosts
from samesay.serving.jobs import Job
from samesay.serving.pipeline import Pipeline

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """An engine's state now, and its counts since it was loaded.

    Attributes:
        total_pages: The pool's size: the sum of the next three.
        used_pages: Held by running sequences.
        cached_pages: Holding a prefix for reuse, until their room is needed.
        free_pages: Holding nothing.
        cache_bytes: Device memory under the pool, and a drafter's; 0 after `release_cache`.
        running: Sequences that hold pages. Each sample is a sequence.
        waiting: Sequences in the queue.
        steps: Steps run.
        overlaps: Steps that were planned while the one before was still on the device.
        computed_tokens: Tokens run through the model.
        cached_tokens: Tokens that prefix reuse made it needless to run.
        preemptions: Times that a sequence gave up its pages for an older one.
        evictions: Times that a sequence with a `kv_budget` compacted its cache.
        drafted_tokens: Tokens that a drafter guessed.
        accepted_tokens: Those of them that were right, each of which saved its sequence a step.
        compilations: Shapes of step that were compiled, or fetched from a compilation cache.
    """

    total_pages: int
    used_pages: int
    cached_pages: int
    free_pages: int
    cache_bytes: int
    running: int
    waiting: int
    steps: int
    overlaps: int
    computed_tokens: int
    cached_tokens: int
    preemptions: int
    evictions: int
    drafted_tokens: int
    accepted_tokens: int
    compilations: int


class _Command(NamedTuple):
    run: Callable[[], object]
    # What the other processes of a mesh must be asking for too. None if it concerns this one alone.
    describe: Callable[[], object] | None


_CLOSE = _Command(lambda: None, lambda: "close")
# A finaliser runs at a time of its own in each process. An idle engine then ends without a word to the others.
_LEAVE = _Command(lambda: None, lambda: "close")


class Worker:
    def __init__(self, pipeline: Pipeline, hosts: Hosts | None) -> None:
        self._pipeline = pipeline
        self._hosts = hosts
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._received: deque[_Command] = deque()
        self._door = threading.RLock()  # so that no command slips in behind the last; a finaliser may re-enter it
        self._refusal: str | None = None  # why no more commands are taken
        self._process = os.getpid()
        self._ended: Answer[None] = Answer()
        self._releases: list[Answer[None]] = []
        self._thread = threading.Thread(target=self._serve, name="samesay-engine", daemon=True)
        self._thread.start()

    def add(self, jobs: Sequence[Job]) -> None:
        self._send(lambda: self._pipeline.scheduler.add(*jobs), lambda: ("add", [job.describe() for job in jobs]))

    def cancel(self, jobs: Sequence[Job]) -> None:
        if self._refusal:  # as when a stream is finalised while Python shuts down
            return
        with contextlib.suppress(EngineError):
            self._send(lambda: self._pipeline.abort(jobs, None), lambda: ("cancel", [job.describe() for job in jobs]))
            if self._hosts and threading.current_thread() is not self._thread:
                self.stats()  # or the caller's next collective could overtake the engine's on some processes only

    def stats(self) -> Stats:
        answer: Answer[Stats] = Answer()
        self._send(lambda: answer.set(self._stats()), None)
        return answer.wait()

    def release_cache(self) -> None:
        answer: Answer[None] = Answer()
        self._send(lambda: self._releases.append(answer), lambda: "release_cache")
        answer.wait()

    def close(self, how: _Command = _CLOSE) -> None:
        if os.getpid() != self._process:
            return
        self._shut("the engine is closed", how)
        if threading.current_thread() is not self._thread:
            self._ended.wait()  # not Thread.join, which takes a live thread for ended once Ctrl-C has interrupted it

    def close_whatever_happens(self) -> None:
        """For the end of the program: shutting Python down in the middle of a step would abort the process."""
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                return self.close(_LEAVE)

    def _shut(self, reason: str, how: _Command = _LEAVE) -> None:
        with self._door:
            self._refusal = self._refusal or reason
            self._commands.put(how)

    def _send(self, run: Callable[[], object], describe: Callable[[], object] | None) -> None:
        if os.getpid() != self._process:
            raise EngineError("an engine does not survive a fork; start the process with 'spawn', and load one there")
        with self._door:
            if self._refusal:
                raise EngineError(self._refusal)
            self._commands.put(_Command(run, describe))

    def _serve(self) -> None:
        failure, pipeline = None, self._pipeline
        try:
            while self._obey():
                self._step()
                if not pipeline.busy:
                    self._grant_releases()
        except BaseException as error:  # a fault of ours or of another process, but nobody may be left waiting
            logger.exception("The engine has failed")
            self._shut(failure := f"the engine has failed: {type(error).__name__}: {error}")
        finally:
            try:
                self._receive(wait=False)
                for command in self._received:
                    command.run()
                pipeline.close(failure)
                self._grant_releases()
            finally:
                self._ended.set(None)

    def _receive(self, *, wait: bool) -> None:
        self._received.extend(self._commands.get() for _ in range(self._commands.qsize() or int(wait)))

    def _obey(self) -> bool:
        """Carries out the commands that have come, waiting for one if idle. False means that it is time to end."""
        received, busy = self._received, self._pipeline.busy
        self._receive(wait=not busy and not received)
        while received and not received[0].describe:
            received.popleft().run()
        if not busy and (not received or received[0] is _LEAVE):
            return not received
        shared = [command.describe for command in received if command.describe]
        allowed = self._hosts.agree(shared, busy=busy) if self._hosts else len(shared)
        while received and (allowed or not received[0].describe):
            if (command := received.popleft()) in (_CLOSE, _LEAVE):
                return False
            allowed -= command.describe is not None
            command.run()
        return True

    def _step(self) -> None:
        try:
            self._pipeline.advance()
        except Exception as error:
            # No request can cause this, since all were checked at the door: the device has failed, or run out of
            # memory. One process can carry on, but several could no longer tell where the others stand.
            if self._hosts:
                raise
            logger.debug("A step failed", exc_info=True)
            self._pipeline.fail(f"a step failed: {type(error).__name__}: {error}")

    def _grant_releases(self) -> None:
        while self._releases:
            self._pipeline.drop_cache()
            self._releases.pop().set(None)

    def _stats(self) -> Stats:
        pipeline, scheduler, pool = self._pipeline, self._pipeline.scheduler, self._pipeline.scheduler.pool
        return Stats(
            total_pages=pool.num_pages,
            used_pages=pool.num_pages - pool.free - pool.evictable,
            cached_pages=pool.evictable,
            free_pages=pool.free,
            cache_bytes=sum(runner.cache_bytes for runner in pipeline.runners),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            steps=pipeline.steps,
            overlaps=pipeline.overlaps,
            computed_tokens=pipeline.computed_tokens,
            cached_tokens=scheduler.cached_tokens,
            preemptions=scheduler.preemptions,
            evictions=pipeline.evictions,
            drafted_tokens=pipeline.speculator.drafted if pipeline.speculator else 0,
            accepted_tokens=pipeline.speculator.accepted if pipeline.speculator else 0,
            compilations=pipeline.compilations,
        )
