"""The engine's thread. It alone touches the scheduler and the cache; others send it commands."""

import contextlib
import dataclasses
import logging
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from samesay.errors import EngineError
from samesay.serving.answer import Answer
from samesay.serving.execution.hosts import Description, Peers
from samesay.serving.execution.jobs import Job
from samesay.serving.execution.loop import StepLoop
from samesay.serving.execution.warming import warm_up
from samesay.serving.execution.weights import WeightsVersion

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
        generated_tokens: Tokens drawn for replies, other than by beam search.
        cached_tokens: Tokens that prefix reuse made it needless to run.
        preemptions: Times that a sequence gave up its pages for an older one.
        evictions: Times that a sequence with a `kv_budget` compacted its cache.
        drafted_tokens: Tokens that a drafter guessed.
        accepted_tokens: Those of them that were right, each of which saved its sequence a step.
        compilations: Programs that were compiled, or fetched from a compilation cache.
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
    generated_tokens: int
    cached_tokens: int
    preemptions: int
    evictions: int
    drafted_tokens: int
    accepted_tokens: int
    compilations: int


class _Command(NamedTuple):
    run: Callable[[], object]
    # What the other processes of a mesh must be asking for too. None if it concerns this one alone.
    describe: Description | None


_CLOSE = _Command(lambda: None, lambda: ["close"])
# A finaliser runs at a time of its own in each process. An idle engine then ends without a word to the others.
_LEAVE = _Command(lambda: None, lambda: ["close"])


class _Chore(NamedTuple):
    """Work for when the requests before it have ended. An engine that is closing may stop between its parts."""

    parts: Callable[[], Iterable[object] | None]
    done: Answer[None]
    behind: dict[Job, None]  # what has come since, and waits for it


class Executor:
    def __init__(self, pipeline: StepLoop, weights: WeightsVersion, peers: Peers | None) -> None:
        self.refusal: str | None = None  # why no more commands are taken
        self.ended: Answer[str | None] = Answer()  # with the failure, if there was one
        self._pipeline = pipeline
        self._peers = peers
        self._latest: WeightsVersion | None = weights  # that will be in place after the chores
        pipeline.install(weights)
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._received: deque[_Command] = deque()
        self._lock = threading.RLock()  # so that no command slips in behind the last; a finaliser may re-enter it
        self._process = os.getpid()
        self._chores: deque[_Chore] = deque()
        self._thread = threading.Thread(target=self._serve, name="samesay-engine", daemon=True)

    @property
    def failure(self) -> str | None:
        """Of the last step."""
        return self._pipeline.failure

    def start(self) -> None:
        self._thread.start()

    def add(self, jobs: Sequence[Job], weights: WeightsVersion, describe: Description) -> None:
        def run() -> None:
            if weights is not self._latest:
                self._latest = weights
                self._chores.append(_Chore(lambda: self._pipeline.install(weights), Answer(), {}))
            if self._chores:
                self._chores[-1].behind.update(dict.fromkeys(jobs))
            else:
                self._pipeline.scheduler.add(*jobs)

        self._send(run, describe)

    def cancel(self, jobs: Sequence[Job], describe: Description) -> None:
        if self.refusal:  # as when a stream is finalised while Python shuts down
            return
        with contextlib.suppress(EngineError):
            self._send(lambda: self._abort(jobs), describe)
            if self._peers and self._peers.patience is None and threading.current_thread() is not self._thread:
                self.stats().wait()  # or on some processes the caller's next collective could overtake the engine's

    def stats(self) -> Answer[Stats]:
        answer: Answer[Stats] = Answer()
        self._send(lambda: answer.set(self._stats()), None)
        return answer

    def release_cache(self) -> Answer[None]:
        return self._when_idle(self._pipeline.drop_cache, "release_cache")

    def settle(self, weights: WeightsVersion) -> Answer[None]:
        """Puts it in place now, rather than for the first request that needs it."""
        self.add([], weights, lambda: ["install", weights.origin.model])
        return self._when_idle(lambda: None, "settle")

    def warm_up(self) -> Answer[None]:
        return self._when_idle(lambda: warm_up(self._pipeline), "warm_up")

    def close(self, how: _Command = _CLOSE) -> None:
        if os.getpid() != self._process:
            return
        self._shut("the engine is closed", how)
        if threading.current_thread() is not self._thread:
            self.ended.wait()  # not Thread.join, which takes a live thread for ended once Ctrl-C has interrupted it

    def close_whatever_happens(self) -> None:
        """For the end of the program: shutting Python down in the middle of a step would abort the process."""
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                return self.close(_LEAVE)

    def _shut(self, reason: str, how: _Command = _LEAVE) -> None:
        with self._lock:
            self.refusal = self.refusal or reason
            self._commands.put(how)

    def _when_idle(self, parts: Callable[[], Iterable[object] | None], name: str) -> Answer[None]:
        chore = _Chore(parts, Answer(), {})
        self._send(lambda: self._chores.append(chore), lambda: [name])
        return chore.done

    def _send(self, run: Callable[[], object], describe: Description | None) -> None:
        if os.getpid() != self._process:
            raise EngineError("an engine does not survive a fork; start the process with 'spawn', and load one there")
        with self._lock:
            if self.refusal:
                raise EngineError(self.refusal)
            self._commands.put(_Command(run, describe))

    def _serve(self) -> None:
        failure, pipeline = None, self._pipeline
        try:
            while self._obey():
                self._step()
                while self._chores and not pipeline.busy:
                    self._do_chore()
        except BaseException as error:  # a fault of ours or of another process, but nobody may be left waiting
            logger.exception("The engine has failed")
            self._shut(failure := f"the engine has failed: {type(error).__name__}: {error}")
        finally:
            try:
                self._receive(0)
                for command in self._received:
                    command.run()
                pipeline.scheduler.add(*(job for chore in self._chores for job in chore.behind))
                pipeline.close(failure)
            finally:
                for chore in self._chores:
                    chore.done.set(EngineError(failure) if failure else None)
                self._chores.clear()
                self._received.clear()
                self._latest = None
                self.ended.set(failure)

    def _receive(self, patience: float | None) -> None:
        """Waits that many seconds for a command, or for ever."""
        with contextlib.suppress(queue.Empty):
            self._received.append(self._commands.get(timeout=patience))
        self._received.extend(self._commands.get() for _ in range(self._commands.qsize()))

    def _obey(self) -> bool:
        """Carries out the commands that have come, waiting for one if idle. False means that it is time to end."""
        received, busy, patience = self._received, self._pipeline.busy, self._peers.patience if self._peers else None
        self._receive(0 if busy or received else patience)
        while received and not received[0].describe:
            received.popleft().run()
        if patience is None and not busy and (not received or received[0] is _LEAVE):
            return not received
        shared = [command.describe for command in received if command.describe]
        allowed = len(shared)
        if self._peers:
            allowed = self._peers.agree(shared, busy=busy)
            self._receive(0)  # a follower's commands come from the agreement itself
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
            if self._peers:
                raise
            logger.debug("A step failed", exc_info=True)
            self._pipeline.fail(f"a step failed: {type(error).__name__}: {error}")

    def _do_chore(self) -> None:
        for _ in self._chores[0].parts() or ():
            if self.refusal and not self._peers:
                break
        chore = self._chores.popleft()
        self._pipeline.scheduler.add(*chore.behind)
        chore.done.set(None)

    def _abort(self, jobs: Sequence[Job]) -> None:
        for chore in self._chores:
            for job in filter(chore.behind.__contains__, jobs):
                del chore.behind[job]
                self._pipeline.scheduler.add(job)  # which is where an abort looks for it
        self._pipeline.abort(jobs, None)

    def _stats(self) -> Stats:
        pipeline, scheduler, pool = self._pipeline, self._pipeline.scheduler, self._pipeline.scheduler.pool
        return Stats(
            total_pages=pool.num_pages,
            used_pages=pool.num_pages - pool.free - pool.evictable,
            cached_pages=pool.evictable,
            free_pages=pool.free,
            cache_bytes=sum(runner.cache_bytes for runner in pipeline.runners),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + sum(len(chore.behind) for chore in self._chores),
            steps=pipeline.steps,
            overlaps=pipeline.overlaps,
            computed_tokens=pipeline.computed_tokens,
            generated_tokens=pipeline.generated_tokens,
            cached_tokens=scheduler.cached_tokens,
            preemptions=scheduler.preemptions,
            evictions=pipeline.evictions,
            drafted_tokens=pipeline.speculator.drafted if pipeline.speculator else 0,
            accepted_tokens=pipeline.speculator.accepted if pipeline.speculator else 0,
            compilations=pipeline.compilations,
        )
