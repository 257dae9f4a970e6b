"""What the machine can do at most: read memory, and multiply."""

import ctypes
import functools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from samesay.kernels.cpu import build
from samesay.kernels.cpu.library import default_threads


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Bandwidth:
    """Bytes a second over 1 GiB: the better of NumPy's maximum, a part to each thread, and a product with a vector."""

    def __init__(self) -> None:
        self._matrix = np.ones((1 << 16, 1 << 12), np.float32)

    def measure(self) -> float:
        parts = np.array_split(self._matrix.view(np.int32), default_threads())
        with ThreadPoolExecutor(len(parts)) as pool:
            reads = 2 * [lambda: list(pool.map(np.max, parts))] + 3 * [lambda: self._matrix @ self._matrix[0]]
            return self._matrix.nbytes / min(map(_seconds, reads))


def arithmetic_peak(isa: str, bits: int) -> float:
    """Multiply-adds a second on every thread, of inputs by weights of so many bits."""
    run, counts, threads = _peak_function(isa), [], default_threads()
    with ThreadPoolExecutor(threads) as pool:
        seconds = _seconds(lambda: counts.extend(pool.map(lambda _: run(bits, 50_000_000, bytes(64)), range(threads))))
    return sum(counts) / seconds


@functools.cache
def _peak_function(isa: str) -> Callable[[int, int, bytes], float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = [*build.FLAGS, *build.kernel_flags(isa), "-shared", f"-I{build.SOURCES}"]
        source, made = Path(__file__).with_name("peak.cc"), f"{folder}/peak.so"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", made], check=True)
        function = ctypes.CDLL(made).multiply_adds
    function.argtypes, function.restype = [ctypes.c_int, ctypes.c_int64, ctypes.c_char_p], ctypes.c_double
    return function
