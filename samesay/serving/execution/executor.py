"""The engine's thread. It alone touches the scheduler and the cache; others send it commands."""

import contextlib
import logging
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from samesay.errors import EngineError
from samesay.serving.answer import Answer
from samesay.serving.execution.hosts import Description, Hosts
from samesay.serving.execution.jobs import Job
from samesay.serving.execution.replicas import Replicas
from samesay.serving.execution.stats import Stats
from samesay.serving.execution.weights import WeightsVersion

logger = logging.getLogger(__name__)


class _Submit(NamedTuple):
    jobs: Sequence[Job]
    weights: WeightsVersion
    continues: bool  # the flow of the jobs before
    describe: Description  # what the other processes of a mesh must be asking for too


class _Cancel(NamedTuple):
    jobs: Sequence[Job]
    describe: Description


class _Barrier(NamedTuple):
    """Work for when the requests before it have ended. An engine that is closing may stop between its parts."""

    parts: Callable[[], Iterable[object] | None]
    done: Answer[None]
    describe: Description


class _Close(NamedTuple):
    # A finaliser runs at a time of its own in each process, so an idle engine then ends without a word to the others.
    quietly: bool
    describe: Description = lambda: ["close"]


class _Report(NamedTuple):
    stats: Answer[Stats]  # which concern this process alone


_Command = _Submit | _Cancel | _Barrier | _Close | _Report


class Executor:
    def __init__(self, replicas: Replicas, weights: WeightsVersion, hosts: Hosts | None) -> None:
        self.refusal: str | None = None  # why no more commands are taken
        self.ended: Answer[str | None] = Answer()  # with the failure, if there was one
        self._replicas, self._hosts, self._flow = replicas, hosts, 0
        replicas.install(weights)
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._received: deque[_Command] = deque()
        self._held: deque[_Submit | _Barrier] = deque()  # the first of them waits for every loop to be idle
        self._lock = threading.RLock()  # so that no command slips in behind the last; a finaliser may re-enter it
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="samesay-engine", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> str | None:
        """The error that the last step raised, if any."""
        return self._replicas.failure

    def add(self, jobs: Sequence[Job], weights: WeightsVersion, describe: Description, *, continues: bool) -> None:
        self._send(_Submit(jobs, weights, continues, describe))

    def cancel(self, jobs: Sequence[Job], describe: Description) -> None:
        if self.refusal:  # as when a stream is finalised while Python shuts down
            return
        with contextlib.suppress(EngineError):
            self._send(_Cancel(jobs, describe))
            if self._hosts and not self._hosts.is_led and threading.current_thread() is not self._thread:
                self.stats().wait()  # or on some processes the caller's next collective could overtake the engine's

    def stats(self) -> Answer[Stats]:
        self._send(report := _Report(Answer()))
        return report.stats

    def release_cache(self) -> Answer[None]:
        return self._when_idle(self._replicas.drop_cache, "release_cache")

    def install(self, weights: WeightsVersion) -> Answer[None]:
        """Puts a version in place now, rather than for the first request that needs it."""
        return self._when_idle(
            lambda: self._replicas.install(weights), "install", weights.origin.model, weights.adapters
        )

    def warm_up(self) -> Answer[None]:
        return self._when_idle(self._replicas.warm_up, "warm_up")

    def close(self, *, quietly: bool = False) -> None:
        if os.getpid() != self._process:
            return
        self._shut("the engine is closed", quietly=quietly)
        if threading.current_thread() is not self._thread:
            self.ended.wait()  # not Thread.join, which takes a live thread for ended once Ctrl-C has interrupted it

    def close_whatever_happens(self) -> None:
        """Closes at the end of the program: shutting Python down in the middle of a step would abort the process."""
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                return self.close(quietly=True)

    def _shut(self, reason: str, *, quietly: bool) -> None:
        with self._lock:
            self.refusal = self.refusal or reason
            self._commands.put(_Close(quietly))

    def _when_idle(self, parts: Callable[[], Iterable[object] | None], *description: object) -> Answer[None]:
        self._send(barrier := _Barrier(parts, Answer(), lambda: list(description)))
        return barrier.done

    def _send(self, command: _Command) -> None:
        if os.getpid() != self._process:
            raise EngineError("an engine does not survive a fork; start the process with 'spawn', and load one there")
        with self._lock:
            if self.refusal:
                raise EngineError(self.refusal)
            self._commands.put(command)

    def _serve(self) -> None:
        failure = None
        try:
            while self._obey():
                self._release()
                self._replicas.advance()
                self._release()
        except BaseException as error:  # a fault of ours or of another process, but nobody may be left waiting
            logger.exception("The engine has failed")
            self._shut(failure := f"the engine has failed: {type(error).__name__}: {error}", quietly=True)
        try:
            self._receive(0)
            while self._received:
                self._carry_out(self._received.popleft())
            self._replicas.abort([job for x in self._held if isinstance(x, _Submit) for job in x.jobs], failure)
            self._replicas.close(failure)
        finally:
            while self._held:
                if isinstance(command := self._held.pop(), _Barrier):
                    command.done.set(EngineError(failure) if failure else None)
            command = None  # type: ignore[assignment]
            self.ended.set(failure)

    def _receive(self, patience: float | None) -> None:
        """Waits that many seconds for a command, or for ever."""
        with contextlib.suppress(queue.Empty):
            self._received.append(self._commands.get(timeout=patience))
        self._received.extend(self._commands.get() for _ in range(self._commands.qsize()))

    def _obey(self) -> bool:
        """Carries out the commands that have come, waiting for one if idle. False means that it is time to end."""
        received, busy, patience = self._received, self._replicas.busy, self._hosts.patience if self._hosts else None
        self._receive(0 if busy or received else patience)
        while received and isinstance(received[0], _Report):
            self._carry_out(received.popleft())
        if (
            patience is None
            and not busy
            and (not received or (isinstance(received[0], _Close) and received[0].quietly))
        ):
            return not received
        allowed = len(shared := [command.describe for command in received if not isinstance(command, _Report)])
        if self._hosts:
            allowed = self._hosts.agree(shared, busy=busy)
            self._receive(0)  # a follower's commands come from the agreement itself
        while received and (allowed or isinstance(received[0], _Report)):
            if isinstance(command := received.popleft(), _Close):
                return False
            allowed -= not isinstance(command, _Report)
            self._carry_out(command)
        return True

    def _carry_out(self, command: _Command) -> None:
        match command:
            case _Submit() | _Barrier():
                self._held.append(command)
            case _Cancel(jobs):
                self._replicas.abort(jobs, None)
            case _Report(stats):
                held = sum(not job.ended for x in self._held if isinstance(x, _Submit) for job in x.jobs)
                stats.set(Stats.of(self._replicas.loops, held))

    def _release(self) -> None:
        """Starts what is no longer held up. Only a barrier, or a request for other weights, holds anything up."""
        replicas = self._replicas
        while self._held:
            command = self._held[0]
            if replicas.busy and (isinstance(command, _Barrier) or not replicas.holds(command.weights)):
                return
            if isinstance(command, _Barrier):
                command.done.set(self._pass(command))
            elif jobs := [job for job in command.jobs if not job.ended]:
                try:
                    replicas.install(command.weights, jobs)
                    self._flow += not command.continues
                    replicas.add(jobs, self._flow)
                except Exception as error:
                    replicas.abort(jobs, replicas.explain("installing the weights", error))
            self._held.popleft()

    def _pass(self, barrier: _Barrier) -> EngineError | None:
        try:
            for _ in barrier.parts() or ():
                if self.refusal and not self._hosts:
                    break
        except Exception as error:
            failure = EngineError(self._replicas.explain(barrier.describe()[0], error))
            self._replicas.drop_cache()
            return failure
        return None
