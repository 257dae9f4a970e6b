"""Keeps compiled programs on disk between runs, in JAX's persistent compilation cache, and looks after its folder.

JAX writes an entry in place and never replaces one, so an entry that was cut short would stay so for good. It has a
size limit of its own, which is not used: under it every write reads a file for each entry while holding a lock, and
one process that is killed between an entry and that file makes all later writes fail.

Nothing here takes a lock. At worst, an entry that another process is writing is removed, and compiled again.
"""

import atexit
import contextlib
import importlib
import itertools
import logging
import os
import zlib
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from samesay.storage import cache_folder, cache_limits

logger = logging.getLogger(__name__)

_WRITES_BETWEEN_TRIMS = 100
_ENTRY, _LAST_USE = "-cache", "-atime"  # how JAX's file names end; it keeps the second kind only under its own limit
_SOUND = "sound-entries.txt"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def keep_compilations() -> None:
    """Turns on JAX's persistent cache, which is process-wide, unless the user has set it up or turned it off."""
    limit, settings = cache_limits()[0], jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    folder = cache_folder() / "xla"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        logger.warning("Compiled programs cannot be cached in %s. Set SAMESAY_CACHE to a folder you can write.", folder)
        return
    if _is_set("jax_compilation_cache_max_size", -1):
        _prepare_for_jax_to_trim(folder)
    else:
        _keep_trimmed(folder, limit)
    remove_damaged(folder)
    compilation_cache.set_cache_dir(str(folder))
    if not _is_set("jax_persistent_cache_min_compile_time_secs", 1):
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)  # a step can take under JAX's 1 s
    compilation_cache.reset_cache()  # JAX may have already decided that there is none


def trim(folder: Path, limit: float) -> None:
    """Removes the entries that were used longest ago, until the rest take at most `limit` bytes."""
    entries, total = _entries(folder), 0
    for name in sorted(entries, key=lambda name: max(entries[name].st_atime, entries[name].st_mtime), reverse=True):
        if (total := total + entries[name].st_size) > limit:
            _remove(folder / name)


def remove_damaged(folder: Path) -> None:
    """Removes the entries that cannot be unpacked. A list of the sound ones saves reading them until they change."""
    known: set[str] = set()
    with contextlib.suppress(OSError):
        known = set((folder / _SOUND).read_text(errors="replace").splitlines())
    sound = set()
    for name, status in _entries(folder).items():
        if (stamp := f"{name} {status.st_size} {status.st_ctime_ns}") in known or _unpacks(folder / name):
            sound.add(stamp)
        else:
            _remove(folder / name)
    if sound != known:
        with contextlib.suppress(OSError):  # a line that is lost or garbled only has its entry read again
            (folder / _SOUND).write_text("\n".join(sound), errors="replace")


def _is_set(option: str, default: float) -> bool:
    """Whether the user has set one of JAX's options, in code or in the environment."""
    return jax.config.values[option] != default or option.upper() in os.environ


def _keep_trimmed(folder: Path, limit: float) -> None:
    """Trims the folder now, now and then as this process adds to it, and at exit."""
    writes = itertools.count(1)

    def on_event(event: str, **_: object) -> None:
        if event == "/jax/compilation_cache/cache_misses" and next(writes) % _WRITES_BETWEEN_TRIMS == 0:
            trim(folder, limit)

    trim(folder, limit)
    jax.monitoring.register_event_listener(on_event)
    atexit.register(trim, folder, limit)


def _prepare_for_jax_to_trim(folder: Path) -> None:
    """Gives each entry the file that JAX's own limit demands. An empty one stands for the distant past."""
    for name in _entries(folder):
        with contextlib.suppress(OSError):
            _last_use(folder / name).touch(exist_ok=False)


def _entries(folder: Path) -> dict[str, os.stat_result]:
    """The status of each entry, by its file's name. Another process may remove one, or the folder, meanwhile."""
    entries = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            with contextlib.suppress(OSError):
                if name.endswith(_ENTRY):
                    entries[name] = os.stat(os.path.join(folder, name))
    return entries


def _unpacks(entry: Path) -> bool:
    """Whether an entry decompresses. JAX uses zstd where that is installed, and otherwise zlib."""
    try:
        data = entry.read_bytes()
        if not data.startswith(_ZSTD_MAGIC):
            return bool(zlib.decompress(data))
        for library in ("compression.zstd", "zstandard"):
            with contextlib.suppress(ImportError):
                return bool(importlib.import_module(library).decompress(data))
    except Exception:  # each library has an error of its own
        return False
    return True  # it is another environment's, and JAX will not look for it here


def _remove(entry: Path) -> None:
    with contextlib.suppress(OSError):
        entry.unlink()
        _last_use(entry).unlink()


def _last_use(entry: Path) -> Path:
    return entry.with_name(entry.name.removesuffix(_ENTRY) + _LAST_USE)
