"""Paths that may be in a Google Cloud Storage bucket. Those are `etils.epath`'s, as Orbax's own are."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, TypeAlias

from samesay import storage
from samesay.errors import CheckpointError, Error, InputError

if TYPE_CHECKING:
    from etils import epath

    AnyPath: TypeAlias = Path | epath.Path
else:
    AnyPath = PurePath  # which both are

_MISREAD = "[]*?#\\"  # as patterns, or as the end of a URL's path
# Wherever TensorFlow is installed, as on Colab, epath would go through it. It decides once, at its first use.
os.environ.setdefault("EPATH_USE_TF", "false")


def locate(path: str | os.PathLike[str]) -> AnyPath:
    """A `pathlib.Path` for what is on this machine, and an `epath.Path` for a gs:// URL. Other URLs are refused."""
    if (url := storage.as_url(path)) is None:
        return Path(os.path.expanduser(path))
    scheme, _, rest = url.partition("://")
    if scheme != "gs":
        raise InputError(f"cannot use {url}: only gs:// URLs are supported; mount it, or use a copy in a local folder")
    if not rest or {"", ".", ".."} & set(rest.rstrip("/").split("/")):
        raise InputError(f"a bucket's folder must be like gs://bucket/run, with no empty, . or .. part, but is {url}")
    if awkward := sorted(set(rest) & set(_MISREAD)):
        raise InputError(f"cannot use {url}: Orbax does not support {awkward[0]} in a bucket's path")
    from etils import epath  # slow to import

    return epath.Path(url)


def in_bucket(path: AnyPath) -> bool:
    return str(path).startswith("gs://")


def entries(folder: AnyPath) -> list[AnyPath]:
    """What is in a folder now. One that does not exist is empty, as every folder in a bucket is at first."""
    try:
        if not in_bucket(folder):
            return list(folder.iterdir())
        forget_listings(folder)
        if not folder.exists():  # TensorFlow, if it was chosen, would raise an error of its own
            return []
        # A folder that was made in Google's console is an object, which is listed as if it were inside itself.
        return [entry for entry in folder.iterdir() if entry.name != folder.name or entry.exists()]
    except FileNotFoundError:
        return []


def files_under(folder: AnyPath) -> Iterator[AnyPath]:
    for entry in sorted(entries(folder)):
        yield from files_under(entry) if entry.is_dir() else [entry]


def size(path: AnyPath) -> int:
    return path.stat().st_size if isinstance(path, Path) else path.stat().length


def forget_listings(path: AnyPath) -> None:
    """Clears gcsfs's listings, which it keeps for good, and so would miss what others have written since."""
    if in_bucket(path):
        from etils.epath import backend

        backend.fsspec_backend.fs(path).invalidate_cache()


@contextlib.contextmanager
def failing_as(message: str, kind: type[Error] = CheckpointError) -> Iterator[None]:
    """Turns a failed read or write into our error. gcsfs, aiohttp, Orbax and TensorStore each have their own."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise kind(f"{message}: {reason(error)}") from error


def reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, FileNotFoundError):  # gcsfs gives only the address that it asked for
        return "no such bucket or object"
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # which TensorStore names last, after several paths
        if os.strerror(code) in str(error):
            return os.strerror(code)
    return " ".join(str(error).partition(" [source locations")[0].split())[:400] or type(error).__name__
