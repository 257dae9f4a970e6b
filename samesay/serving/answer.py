"""Passes results from the engine's thread to a caller's.

Ctrl-C can strike a caller between any two bytecodes, and `Condition`, `Event` and `Future` may then keep their lock,
which would stall the engine for good. Nothing here makes the engine's thread wait for a caller.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")
Wake = Callable[[], object]  # tells an event loop that there is news. It runs on the engine's thread.


class Answer(Generic[Value]):
    """A value, or an exception, that is set once."""

    def __init__(self, wake: Wake | None = None) -> None:
        self.ready = False
        self._wake = wake
        self._value: Value | Exception
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self, value: Value | Exception) -> None:
        self._value, self.ready = value, True
        self._unset.release()
        if self._wake:
            self._wake()

    def within(self, seconds: float) -> bool:
        """Waits that long at most, and says whether it is ready."""
        deadline = time.monotonic() + seconds
        while not self.ready and (left := deadline - time.monotonic()) > 0:
            # A second at a time, in case another waiter was interrupted while it held the lock.
            if self._unset.acquire(timeout=min(left, 1)):
                self._unset.release()
        return self.ready

    def wait(self, timeout: float | None = None) -> Value:
        if not self.within(math.inf if timeout is None else timeout):
            raise TimeoutError(f"the request has not ended within {timeout} seconds, and is still running")
        if isinstance(self._value, Exception):
            raise self._value
        return self._value
