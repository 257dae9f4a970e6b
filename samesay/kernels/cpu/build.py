"""Compiles the C++ kernels into one shared library.

The wheel's build runs this file before the package is installed, so it imports only the standard library.
"""

import errno
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).with_name("src")


class InstructionSet(NamedTuple):
    flags: str
    machines: tuple[str, ...] | None = None  # as `platform.machine` names them; None for all
    base: str | None = None  # the set that it extends, whose flags it has too
    sample: str = ""  # one of the instructions that it adds


_X86, _ARM = ("x86_64",), ("aarch64", "arm64")
# In the order of dispatch.cc's places. Of those that a processor can run, the last is the fastest.
INSTRUCTION_SETS = {
    "portable": InstructionSet(""),
    "avx": InstructionSet("-mavx -mtune=sandybridge", _X86),
    "avx2": InstructionSet("-mavx2 -mfma -mf16c -mtune=skylake", _X86),
    "avx_vnni": InstructionSet("-mavxvnni", _X86, "avx2", "{vex} vpdpbusd %ymm0, %ymm0, %ymm0"),
    "avx512bw": InstructionSet("-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=skylake-avx512", _X86),
    "avx512": InstructionSet("-mavx512vnni", _X86, "avx512bw", "vpdpbusd %zmm0, %zmm0, %zmm0"),
    "avx512_bf16": InstructionSet("-mavx512bf16", _X86, "avx512", "vdpbf16ps %zmm0, %zmm0, %zmm0"),
    "amx": InstructionSet("-mamx-tile -mamx-bf16 -mamx-int8", _X86, "avx512", "tilerelease"),
    "neon": InstructionSet("", _ARM),
    "neon_dotprod": InstructionSet("-march=armv8.2-a+dotprod", _ARM, "neon", "sdot v0.4s, v0.16b, v0.16b"),
}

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


def lineage(isa: str) -> list[str]:
    """An instruction set, after those that it extends."""
    return [*(lineage(base) if (base := INSTRUCTION_SETS[isa].base) else []), isa]


def kernel_flags(isa: str) -> list[str]:
    """The compiler's flags for the kernels of one instruction set."""
    flags = [flag for name in lineage(isa) for flag in (f"-DSAMESAY_{name}", *INSTRUCTION_SETS[name].flags.split())]
    base = [f"-DSAMESAY_BASE={name}" for name in lineage(isa)[-2:-1]]
    return ["-O3", f"-DSAMESAY_ISA={isa}", *base, *flags]


def build(folder: Path, ffi_headers: Path) -> Path:
    """Writes the library into `folder`, whole or not at all. Raises OSError if it cannot be written there."""
    compiler, machine = _find_compiler(), platform.machine()
    wanted = [isa for isa, own in INSTRUCTION_SETS.items() if own.machines is None or machine in own.machines]
    sets = [isa for isa in wanted if INSTRUCTION_SETS[isa].base is None or _knows(compiler, isa)]
    units = [
        *([*kernel_flags(isa), str(SOURCES / "isa.cc")] for isa in sorted(sets, key=lambda x: len(lineage(x)))),
        ["-O2", "-isystem", str(ffi_headers), str(SOURCES / "ffi.cc")],
        ["-O2", *(f"-DSAMESAY_HAS_{isa}" for isa in sets), str(SOURCES / "dispatch.cc")],
        ["-O2", str(SOURCES / "threads.cc")],
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{scratch}/{i}.o" for i in range(len(units))]
        list(pool.map(lambda unit, out: _run([*compiler, *FLAGS, "-c", *unit, "-o", out]), units, objects))
        linked = Path(scratch, "kernels.so")
        _run([*compiler, "-shared", "-pthread", *objects, "-o", str(linked)])
        return linked.replace(folder / _name_for(linked.read_bytes()))


def _knows(compiler: list[str], isa: str) -> bool:
    """Whether the compiler and its assembler have an instruction set. GCC 11, binutils 2.36 and clang 12 have all."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            (source := Path(scratch, "one.cc")).write_text(f'void one() {{ asm("{INSTRUCTION_SETS[isa].sample}"); }}')
            _run([*compiler, *kernel_flags(isa), "-c", str(source), "-o", f"{scratch}/one.o"])
    except BuildError as error:
        logging.getLogger(__name__).warning("The %s kernels are left out, because %s.", isa, error)
        return False
    return True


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
