"""Kernels that an AVX2 machine cannot run must give the bits of its own, which are tested against the reference."""

import subprocess
from pathlib import Path

import pytest

from samesay.kernels.cpu import build, library

pytestmark = pytest.mark.emulated
HERE = Path(__file__).parent


def probe(folder, isa, compiler="g++", runner=(), flags=()):
    program = folder / "probe"
    sources = [*build.kernel_arguments(isa), build.SOURCES / "threads.cc", HERE / "probe.cc"]
    subprocess.run([compiler, *build.FLAGS, f"-I{build.SOURCES}", *sources, *flags, "-o", program], check=True)
    return subprocess.run([*runner, program], check=True, capture_output=True, text=True).stdout.splitlines()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    lines = probe(tmp_path_factory.mktemp("avx2"), "avx2")
    assert len(set(lines)) == len(lines) == 146
    return lines


@pytest.mark.parametrize("version", ["armv8-a", pytest.param("armv8.2-a+dotprod", marks=pytest.mark.long)])
def test_neon_under_qemu(tmp_path, expected, version):
    assert (
        probe(tmp_path, "neon", "aarch64-linux-gnu-g++", ["qemu-aarch64"], ["-static", f"-march={version}"]) == expected
    )


@pytest.mark.parametrize(
    "isa", [pytest.param("avx512", marks=[pytest.mark.long] * ("avx512" in library.instruction_sets()))]
)
def test_through_simde(tmp_path, expected, isa):
    """Where the processor has these instructions itself, the other tests run them."""
    flags = ["-mavx2", "-mno-avx512f", "-O1", "-w", "-Wno-psabi", "-include", HERE / "emulated_avx512.h"]
    assert probe(tmp_path, isa, flags=flags) == expected


@pytest.mark.long
def test_clang_gives_the_bits_of_gcc(tmp_path, expected):
    assert probe(tmp_path, "avx2", "clang++") == expected


def test_no_kernel_reaches_outside_its_memory(tmp_path, expected):
    assert (
        probe(tmp_path, "avx2", flags=["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]) == expected
    )


@pytest.mark.long
def test_the_portable_kernels_run_on_a_processor_without_avx(tmp_path, expected):
    assert probe(tmp_path, "portable", runner=["qemu-x86_64", "-cpu", "core2duo"]) == expected


@pytest.mark.long
def test_the_portable_kernels_on_a_processor_that_fuses(tmp_path, expected):
    assert probe(tmp_path, "portable", "aarch64-linux-gnu-g++", ["qemu-aarch64"], ["-static"]) == expected


def test_avx512_code_cannot_be_linked_into_other_kernels(tmp_path):
    unit = tmp_path / "avx512.o"
    subprocess.run(["g++", *build.FLAGS, "-c", *build.kernel_arguments("avx512"), "-o", unit], check=True)
    symbols = subprocess.run(["nm", "-gC", "--defined-only", unit], check=True, capture_output=True, text=True).stdout
    assert [line.split()[-1] for line in symbols.splitlines() if "gxx_personality" not in line] == ["samesay::avx512"]
