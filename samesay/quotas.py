"""The limits that Linux control groups put on this process, as containers, systemd and Slurm set them."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
_UNLIMITED = OSError, ValueError, KeyError  # no such file, as in the other version of control groups, or "max"


def cores() -> float:
    """How many cores' worth of time this process may use."""
    shares = [math.inf]
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(*_UNLIMITED):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                shares.append(quota / period if quota > 0 else math.inf)
    return min(shares)


def free_bytes() -> float:
    """How much more memory this process may take. Cached files count as free, except in tmpfs, which keeps them."""
    rooms = [math.inf]
    for group in _groups("memory"):
        for limit, own, shared in (
            ("memory.max", "anon", "shmem"),
            ("memory.limit_in_bytes", "total_rss", "total_shmem"),
        ):
            with contextlib.suppress(*_UNLIMITED):
                uses = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                rooms.append(int((group / limit).read_text()) - int(uses[own]) - int(uses.get(shared, 0)))
    return max(0, min(rooms))


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and all above it, whose limits hold too. In a container only the topmost may exist."""
    try:
        lines = (_ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            mount, own = _ROOT / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))
