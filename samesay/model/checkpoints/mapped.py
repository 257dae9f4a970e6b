"""Keeps a model's weights in the cache folder, rounded and laid out for a CPU, and maps them at later starts.

A file is a hash of all that follows it, the length of a JSON header, that header, and the arrays, each aligned. Its
name is a hash of everything that the weights were made from, this package's code too, so no other version opens it.
"""

import contextlib
import fcntl
import json
import logging
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from samesay import storage
from samesay.kernels.panels import Panels
from samesay.model.causal import CausalLM
from samesay.model.checkpoints.checkpoint import Provenance
from samesay.model.files.buckets import AnyPath, in_bucket
from samesay.quant import Matrix

logger = logging.getLogger(__name__)

_SUFFIX = ".samesay-weights"  # no other file in the folder is ever removed
_LEAST_BYTES = 32 << 20  # a smaller model loads as quickly without
_HASH, _LENGTH, _ALIGNMENT = 16, 8, 64  # in bytes. XLA uses memory that is so aligned without copying it.
_MAKERS = (Path(storage.__file__).with_name(package).rglob("*.py") for package in ("kernels", "model", "quant"))
# Read on import, since a process may outlive an upgrade.
_CODE = xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for paths in _MAKERS for path in sorted(paths)))


class Kept:
    """The place in the cache of what this `empty` model gets from these files, with these settings."""

    def __init__(self, empty: CausalLM, sources: Sequence[AnyPath], settings: Any) -> None:
        self._empty, self._folder, self._limit = empty, storage.cache_folder() / "weights", storage.cache_limits()[1]
        self._path, self._sources = None, sources
        if empty.mesh is None and isinstance(empty.kernels.layout, Panels) and not any(map(in_bucket, sources)):
            self._stamps = _stamps(sources)
            family, slots = type(empty), jax.tree.leaves(empty)
            made = family.__module__, family.__qualname__, empty.config.identity(), empty.dtype, slots, settings
            key = repr([_CODE, self._stamps, made])
            self._path = self._folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}{_SUFFIX}"

    def open(self) -> tuple[CausalLM, Provenance] | None:
        """The model, if it has been kept and is whole."""
        self._trim()
        if self._path is None or (data := _mapped(self._path)) is None:
            return None
        if xxhash.xxh3_128_digest(data[_HASH:]) != data[:_HASH]:
            logger.warning("The cached weights are damaged, and will be replaced: %s", self._path)
            return None
        at = _HASH + _LENGTH + int.from_bytes(data[_HASH : _HASH + _LENGTH], "little")
        header, arrays = json.loads(bytes(data[_HASH + _LENGTH : at])), []
        for dtype, shape in header["arrays"]:
            arrays.append(np.ndarray(shape, dtype, data, at := at + -at % _ALIGNMENT))
            at += arrays[-1].nbytes
        (slots, structure), placed = jax.tree.flatten(self._empty), iter(jax.device_put(arrays))
        values = [self._value(slot, form, placed) for slot, form in zip(slots, header["forms"], strict=True)]
        fingerprint, recipe, former_names = header["provenance"]
        return jax.tree.unflatten(structure, values), Provenance(fingerprint, recipe, tuple(former_names))

    def keep(self, model: CausalLM, provenance: Provenance) -> bool:
        """Writes the file, if there is room for it, and the sources did not change while they were read."""
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
        if self._path is None or not _LEAST_BYTES <= size <= self._limit:
            return False
        try:
            if _stamps(self._sources) != self._stamps:
                return False
            self._folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free <= 2 * size or not self._trim(size):
                return False
            _write(self._path, _pieces(model, provenance))
        except OSError as error:
            logger.warning(
                "The weights cannot be cached (%s). Set SAMESAY_CACHE to a local folder you can write.", error
            )
            return False
        return True

    def _value(self, slot: Any, form: list[Any] | None, arrays: Iterator[jax.Array]) -> Any:
        if form is None:
            return next(arrays)
        name, shape, widths, count, is_ordered = form
        own, order = tuple(next(arrays) for _ in range(count)), next(arrays) if is_ordered else None
        return Matrix(own, order, name, tuple(shape), tuple(widths), slot.split.layout(self._empty.kernels), slot.stack)

    def _trim(self, room: int = 0) -> bool:
        """Removes the files that were used longest ago, but none in use, and none if that cannot make this `room`."""
        files = {}
        with contextlib.suppress(OSError):  # there is no folder yet, or another process is trimming it
            files = {path: path.stat() for path in self._folder.glob(f"*{_SUFFIX}")}
        excess = sum(status.st_size for status in files.values()) + room - self._limit
        with contextlib.ExitStack() as locks:
            spare = _lock_spare(files, excess, locks)
            if not (fits := sum(files[path].st_size for path in spare) >= excess) and room:
                return False
            for path in spare:
                with contextlib.suppress(OSError):
                    path.unlink()
        return fits


def _lock_spare(files: dict[Path, os.stat_result], wanted: float, locks: contextlib.ExitStack) -> list[Path]:
    """Locks files that are not in use, oldest first, until they come to `wanted` bytes or there are no more."""
    spare = []
    for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
        if wanted <= 0:
            break
        with contextlib.suppress(OSError):
            fcntl.flock(locks.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            spare.append(path)
            wanted -= files[path].st_size
    return spare


def _stamps(paths: Sequence[AnyPath]) -> list[Any]:
    found = ((os.path.realpath(path), os.stat(path)) for path in paths)
    return [(path, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in found]


def _mapped(path: Path) -> memoryview | None:
    """A file, locked for as long as it is mapped: on a network's disk, removing it would kill this process."""
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        with contextlib.suppress(OSError):
            os.utime(path)
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return None


def _pieces(model: CausalLM, provenance: Provenance) -> Iterator[Any]:
    values, arrays = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, Matrix)), jax.tree.leaves(model)
    forms = [
        (x.form, x.shape, x.widths, len(x.arrays), x.order is not None) if isinstance(x, Matrix) else None
        for x in values
    ]
    described = {"forms": forms, "arrays": [(x.dtype.name, x.shape) for x in arrays], "provenance": provenance}
    header = json.dumps(described).encode()
    yield len(header).to_bytes(_LENGTH, "little") + header
    at = _HASH + _LENGTH + len(header)
    for array in arrays:
        yield bytes(gap := -at % _ALIGNMENT)
        yield np.asarray(array).reshape(-1).view(np.uint8).data
        at += gap + array.nbytes


def _write(path: Path, pieces: Iterator[Any]) -> None:
    """The file appears whole or not at all, and only its owner may read it."""
    digest = xxhash.xxh3_128()
    with tempfile.NamedTemporaryFile(suffix=_SUFFIX, dir=path.parent, delete=False) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH)
            file.seek(_HASH)
            for piece in pieces:
                file.write(piece)
                digest.update(piece)
            file.seek(0)
            file.write(digest.digest())
            file.flush()
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)
