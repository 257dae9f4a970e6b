"""Where samesay keeps what it can build again, and how it keeps a second writer out of its outputs."""

import fcntl
import logging
import os
from pathlib import Path

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    if chosen := os.environ.get("SAMESAY_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "samesay")


def lock(descriptor: int, path: Path) -> bool:
    """False if another holds it. Where the file system has no locks, it warns and goes on."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        logger.warning("%s cannot be locked (%s), so take care that nothing else writes it", path, error)
    return True
