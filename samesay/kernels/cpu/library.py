"""Finds or builds the shared library, and registers it with XLA."""

import contextlib
import ctypes
import functools
import logging
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from samesay import quotas
from samesay.errors import InputError
from samesay.kernels.cpu import build
from samesay.storage import cache_folder

logger = logging.getLogger(__name__)

_KERNELS = (
    "matmul grouped_matmul attention packed_attention delta_rule rms_norm rotate pointwise maths route draw logprobs"
)


def instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, fastest last. Raises BuildError if there is no library."""
    return [name for number, name in enumerate(build.INSTRUCTION_SETS) if _library().samesay_supports(number)]


@functools.cache
def agrees(isa: str) -> bool:
    """Whether an instruction set's products have the bits of the portable ones on this processor."""
    return bool(_library().samesay_agrees(list(build.INSTRUCTION_SETS).index(isa)))


def set_threads(count: int) -> None:
    _library().samesay_set_threads(count)


def default_threads() -> int:
    """The number of threads: SAMESAY_THREADS, or as many as the process's affinity and CPU quota allow."""
    if chosen := os.environ.get("SAMESAY_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise InputError(f"SAMESAY_THREADS must be a whole number from 1 to 1024, but is {chosen!r}")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, quotas.cores()))


@functools.cache
def _library() -> ctypes.CDLL:
    threads = default_threads()
    library = _open()
    for name in _KERNELS.split():
        jax.ffi.register_ffi_target(f"samesay_{name}", jax.ffi.pycapsule(library[f"samesay_{name}"]), platform="cpu")
    library.samesay_set_threads(threads)
    return library


def _open() -> ctypes.CDLL:
    """Opens the library. A wheel brings one; a checkout, or an install made without a compiler, builds it once."""
    for path in _built():
        with contextlib.suppress(OSError):  # it is linked for another system
            return ctypes.CDLL(str(path))
    headers = Path(jax.ffi.include_dir())
    logger.info("Building the CPU kernels (once)")
    try:
        return ctypes.CDLL(str(build.build(cache_folder(), headers)))
    except OSError as error:
        logger.warning("The CPU kernels cannot be cached (%s). Set SAMESAY_CACHE to a folder you can write.", error)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return ctypes.CDLL(str(build.build(Path(scratch), headers)))
    except OSError as error:
        raise build.BuildError(f"they could not be written or loaded: {error}") from error


def _built() -> Iterator[Path]:
    """The libraries that are safe to open. One that is damaged would crash the process, and not raise an error."""
    yield from build.libraries_in(Path(__file__).parent)  # unchecked, since a packager may have stripped or signed it
    for path in build.libraries_in(cache_folder()):
        with contextlib.suppress(OSError):  # another process has removed it, or it is another user's
            if build.is_whole(path):
                yield path
            else:
                logger.warning("The cached CPU kernels are damaged, and will be replaced: %s", path)
                path.unlink()
