"""Writes a new folder so that half of one is never taken for the whole: on a disk, a mounted bucket or a bucket."""

import contextlib
import errno
import glob
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from samesay.errors import CheckpointError, InputError
from samesay.model.checkpoints import slabs
from samesay.model.files import buckets
from samesay.model.files.buckets import AnyPath

logger = logging.getLogger(__name__)
_CLAIM, TRIAL = ".unfinished-", ".trial-"  # how the names of what is there only during a write begin
Writer = Callable[[AnyPath], None]  # fills an empty folder, and ends with the file that readers look for
_EPATH_ROOTS = ("gs", "s3", "az", "hf")  # epath reads /gs/name as gs://name


def locate_folder(out: str | os.PathLike[str]) -> AnyPath:
    """The path that `out` names, on this machine or in a bucket."""
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"the place to write must be a folder or a gs:// URL, but is {out!r:.80}")
    if not buckets.in_bucket(path := buckets.locate(out)):
        return path.absolute()
    if str(path).count("/") < 3:
        raise InputError(f"{path} is a whole bucket; name a folder in it, as in {path}/run")
    return path


def locate(out: str | os.PathLike[str]) -> AnyPath:
    """The path that `out` names, if Orbax can write under it."""
    if buckets.in_bucket(path := locate_folder(out)):
        return path
    if awkward := sorted(set(str(path.resolve())) & set("[]*?\\")):  # Orbax reads them as patterns, and loses files
        raise InputError(f"cannot write {path}: Orbax does not support {awkward[0]} in a path")
    if (root := "".join(path.parts[1:2])) in _EPATH_ROOTS:
        raise InputError(f"cannot write {path}: Orbax takes /{root}/ for {root}://; name it through a symbolic link")
    return path


def check(out: str | os.PathLike[str]) -> AnyPath:
    """Refuses a place that cannot be written, before the work that would be saved there."""
    check_free(path := locate(out))
    rehearse(path if buckets.in_bucket(path) else _nearest_folder(path), path)
    return path


def check_free(path: AnyPath) -> None:
    with buckets.failing_as(f"cannot write {path}", CheckpointError if buckets.in_bucket(path) else InputError):
        if isinstance(path, Path) and (path.is_mount() or path.resolve() == Path.cwd()):
            raise InputError(f"{path} is in use, and cannot be replaced whole; name a new folder inside it")
        found = buckets.entries(path) if buckets.in_bucket(path) or path.is_dir() else []
        if any(entry.name.startswith(_CLAIM) for entry in found):
            raise InputError(f"{path} holds a save that has not finished; remove it, or choose another folder")
        if found or (path.exists() and not path.is_dir()) or (isinstance(path, Path) and path.is_symlink()):
            raise InputError(f"{path} already exists; remove it, or choose another folder")
        if isinstance(path, Path):
            tempfile.TemporaryFile(dir=_nearest_folder(path)).close()


def rehearse(folder: AnyPath, out: AnyPath) -> None:
    """Saves one number in `folder`, and removes it. TensorStore has credentials and demands of its own."""
    trial, number = folder / f"{TRIAL}{secrets.token_hex(4)}", np.zeros(1, np.float32)
    with buckets.failing_as(f"cannot write {out}", InputError):
        try:
            _make(trial)
            (trial / "file").write_bytes(b"trial")
            if isinstance(trial, Path) and not _renames(trial / "file"):
                raise InputError(f"cannot write {out}: its file system cannot rename a file, which Orbax needs")
            slabs.write(trial / "weights", {"a": {"values": number}}, {"a.values": slabs.Slabs.of(number, 0, 1)})
        except BaseException:
            _discard(trial)
            raise
        _remove(trial)


def write_whole(path: AnyPath, write: Writer) -> None:
    """Writes a folder. If `path` has been taken, or fails, the model goes to another, which the error names."""
    try:
        write_there(path, write)
    except CheckpointError:
        raise
    except Exception as error:  # of as many kinds as `buckets.failing_as` takes
        failure = f"could not write {path} ({buckets.reason(error)})"
        with buckets.failing_as(f"{failure}, or a copy in {tempfile.gettempdir()}"):
            kept = _write_spare(path.name, write)
        raise CheckpointError(f"{failure}, so the model is in {kept}") from error


def write_there(path: AnyPath, write: Writer) -> None:
    """Writes a folder, and removes what it wrote if that fails."""
    if not (isinstance(path, Path) and _written_beside(path, write)):
        _write_in_place(path, write)


def write_file(folder: AnyPath, name: str, content: bytes) -> None:
    """Writes a small file, whose name may start with a folder's."""
    _make((path := folder / name).parent)
    path.write_bytes(content)


def _written_beside(path: Path, write: Writer) -> bool:
    """Writes a hidden folder, and renames it. False if the file system will not rename that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in sorted(path.parent.glob(glob.escape(prefix := f".{path.name}{_CLAIM}") + "*")):
        logger.warning("%s is from another write to %s; remove it if that one was stopped", other, path.name)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as scratch:
        (probe := Path(scratch, "probe")).mkdir()
        (probe / "file").touch()  # an empty folder may be renamed where no other is
        if not _renames(probe):
            return False
        (folder := Path(scratch, "checkpoint")).mkdir()
        write(folder)
        _sync_all(folder)
        try:
            folder.rename(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                return False  # gcsfuse renames only folders of up to so many files
            kept = folder.rename(tempfile.mkdtemp(prefix=f"{path.name}-", dir=path.parent))
            raise CheckpointError(f"could not write {path} ({error.strerror}), so the model is in {kept}") from error
    _sync(path.parent)
    return True


def _write_in_place(path: AnyPath, write: Writer) -> None:
    """Writes with no rename. Each writer leaves a claim and then looks for others, so of two, one gives way."""
    was_there, claim = path.exists(), path / f"{_CLAIM}{secrets.token_hex(4)}"
    _make(path)
    claim.write_text("This folder is being written, or its writer was stopped.\n")
    if [entry.name for entry in buckets.entries(path)] != [claim.name]:
        _discard(claim)
        raise FileExistsError("something else has been put there")
    try:
        write(path)
        if isinstance(path, Path):
            _sync_all(path)
    except BaseException:
        with contextlib.suppress(Exception):  # the claim goes last, and stays if the rest does
            for entry in sorted(buckets.entries(path), key=lambda entry: entry.name == claim.name):
                _remove(entry)
            if isinstance(path, Path) and not was_there:
                path.rmdir()
        raise
    _discard(claim)


def _write_spare(name: str, write: Writer) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
    try:
        write(folder)
    except BaseException:
        _discard(folder)
        raise
    return folder


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in path.parents if folder.exists())


def _make(folder: AnyPath) -> None:
    if isinstance(folder, Path):  # a bucket has only files
        folder.mkdir(exist_ok=True)


def _renames(path: Path) -> bool:
    try:
        path.rename(path.with_name(f"{path.name}-renamed"))
    except OSError:
        return False
    return True


def _remove(path: AnyPath) -> None:
    buckets.forget_listings(path)
    if not isinstance(path, Path):
        path.rmtree()
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _discard(path: AnyPath) -> None:
    """Removes a path if it can. A failure to do so must not hide how the write went."""
    with contextlib.suppress(Exception):
        _remove(path)


def _sync_all(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # a mount may have no such thing
            raise
    finally:
        os.close(descriptor)
