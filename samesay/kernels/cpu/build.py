"""Compiles the C++ kernels into one shared library.

The wheel's build runs this file before the package is installed, so it imports only the standard library.
"""

import errno
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("src")

# In the order of kernels_for() in ffi.cc. Of those that a processor can run, the last is the fastest.
INSTRUCTION_SETS = {
    "portable": "",
    "avx2": "-mavx2 -mfma -mf16c -mtune=skylake",
    "avx512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c -mtune=skylake-avx512",
    "neon": "",
}
_BY_MACHINE = {"x86_64": ["avx2", "avx512"], "aarch64": ["neon"], "arm64": ["neon"]}

# Contraction is off so that the source, not the compiler, says which multiply-adds are fused.
FLAGS = ["-std=c++17", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-DNDEBUG"]


class BuildError(Exception):
    """There is no C++ compiler, or it failed."""


def source_digest() -> str:
    """A hash of the sources and of this file, which changes whenever the library would."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def libraries_in(folder: Path) -> list[Path]:
    """The libraries in `folder` that were built from these sources for this kind of machine, whole or not."""
    return sorted(folder.glob(f"{_stem()}-*.so"))


def is_whole(library: Path) -> bool:
    """Whether a library still has the hash that ends its name."""
    return library.name == _name_for(library.read_bytes())


def kernel_arguments(isa: str) -> list[str]:
    """The compiler's arguments for the kernels of one instruction set."""
    defines = [f"-DSAMESAY_ISA={isa}", f"-DSAMESAY_{isa}"]
    return ["-O3", *defines, *INSTRUCTION_SETS[isa].split(), str(SOURCES / "isa.cc")]


def build(folder: Path, ffi_headers: Path) -> Path:
    """Writes the library into `folder`, whole or not at all. Raises OSError if it cannot be written there."""
    compiler = _find_compiler()
    units = [
        ["-O2", "-isystem", str(ffi_headers), str(SOURCES / "ffi.cc")],
        *(kernel_arguments(isa) for isa in ["portable", *_BY_MACHINE.get(platform.machine(), [])]),
        ["-O2", str(SOURCES / "threads.cc")],
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{scratch}/{i}.o" for i in range(len(units))]
        list(pool.map(lambda unit, out: _run([*compiler, *FLAGS, "-c", *unit, "-o", out]), units, objects))
        linked = Path(scratch, "kernels.so")
        _run([*compiler, "-shared", "-pthread", *objects, "-o", str(linked)])
        return linked.replace(folder / _name_for(linked.read_bytes()))


def _stem() -> str:
    return f"kernels-{platform.system().lower()}-{platform.machine()}-{source_digest()}"


def _name_for(content: bytes) -> str:
    return f"{_stem()}-{hashlib.sha256(content).hexdigest()[:16]}.so"


def _find_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        return chosen
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError("no C++ compiler was found")


def _run(command: list[str]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"the C++ compiler {command[0]} could not be run: {error.strerror}") from error
    if result.returncode:
        for code in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(code) in result.stderr:  # the folder is at fault, and another may do
                raise OSError(code, os.strerror(code))
        reason = next((line for line in result.stderr.splitlines() if "error" in line), f"status {result.returncode}")
        raise BuildError(f"{command[0]} failed: {reason}")
