"""Where samesay keeps what it can build again, which paths are local, and how it keeps a second writer out."""

import contextlib
import fcntl
import logging
import os
import re
from pathlib import Path

from samesay.errors import InputError

logger = logging.getLogger(__name__)
_DEFAULT_MB, _PROGRAMS_SHARE = 8000, 0.25
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):(//?)(.*)", re.DOTALL)


def as_url(path: str | os.PathLike[str]) -> str | None:
    """The URL that a path spells, if any. `pathlib` turns gs://bucket into gs:/bucket, so that is one too."""
    if not (found := _URL.fullmatch(os.fspath(path))):
        return None
    scheme, slashes, rest = found.groups()
    is_folder = slashes == "/" and scheme != "gs" and os.path.isdir(f"{scheme}:")
    return None if is_folder else f"{scheme.lower()}://{rest}"


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """Refuses a URL, which the system would take for a folder with a colon in its name."""
    if url := as_url(path):
        raise InputError(f"{what} must be a path on this machine, but is the URL {url}; use a local copy, or a mount")
    return Path(path)


def cache_folder() -> Path:
    if chosen := os.environ.get("SAMESAY_CACHE"):
        return local_path(chosen, "SAMESAY_CACHE")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "samesay")


def cache_limits() -> tuple[float, float]:
    """The most bytes that compiled programs may take in the cache folder, and the most that weights may."""
    given = os.environ.get("SAMESAY_CACHE_MB") or str(_DEFAULT_MB)
    with contextlib.suppress(ValueError):
        if (total := float(given) * 1e6) > 0:
            return total * _PROGRAMS_SHARE, total * (1 - _PROGRAMS_SHARE)
    raise InputError(f"SAMESAY_CACHE_MB must be a number of megabytes above 0, as in 500, but is {given!r:.80}")


def lock(descriptor: int, path: Path) -> bool:
    """Locks a file, or gives False if another holds it. Where the file system has no locks, it warns and goes on."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        logger.warning("%s cannot be locked (%s), so take care that nothing else writes it", path, error)
    return True
