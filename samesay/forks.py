"""Refuses work in a process that was forked after JAX had started, where it would wait for threads that are gone."""

import contextlib
import os
import time
from pathlib import Path

import jax

from samesay.errors import EngineError

_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags
_owner: int | None = None  # the process that is known to have JAX's threads


def check() -> None:
    """Starts JAX if nothing has, and raises EngineError if it was started in a process that this one is a fork of."""
    global _owner
    if _owner is None:
        jax.devices()
        _owner = os.getppid() if _left_threads_in_parent() else os.getpid()
    if _owner != os.getpid():
        raise EngineError(
            "this process was forked after JAX had started, and neither JAX nor an engine survives a fork; start it "
            "with spawn, as in multiprocessing.get_context('spawn'), and load the model there"
        )


def _left_threads_in_parent() -> bool:
    """Whether the parent's own code started JAX before the fork. JAX has no public way to ask, but Linux shows it."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    if not flags & _FORKED_WITHOUT_EXEC or not _has_xla_threads(os.getppid()):
        return False
    for _ in range(20):  # a thread that has just begun takes a moment to name itself
        if _has_xla_threads(os.getpid()):
            return False
        time.sleep(0.05)
    return True


def _has_xla_threads(process: int) -> bool:
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{process}/task").iterdir():
            with contextlib.suppress(OSError):  # it has ended
                if b"XLA" in (thread / "comm").read_bytes():
                    return True
    return False
