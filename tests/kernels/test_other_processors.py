"""Kernels that an AVX2 machine cannot run must give the bits of its own, which are tested against the reference."""

import subprocess
from pathlib import Path

import pytest

from samesay.kernels.cpu import build, library

pytestmark = pytest.mark.emulated
HERE, ARM = Path(__file__).parent, "aarch64-linux-gnu-g++"
SIMDE = ["-mavx2", "-mno-avx512f", "-mno-avxvnni", "-O1", "-w", "-Wno-psabi", "-include", HERE / "emulated_avx512.h"]


def unit(folder, isa, compiler="g++", flags=()):
    path, source = folder / f"{isa}.o", build.SOURCES / "isa.cc"
    subprocess.run([compiler, *build.FLAGS, *build.kernel_flags(isa), *flags, "-c", source, "-o", path], check=True)
    return path


def probe(units, compiler="g++", runner=(), flags=()):
    """The hashes that the last of these instruction sets gives."""
    program, named = units[-1].with_suffix(""), f"-DSAMESAY_ISA={units[-1].stem}"
    sources = [f"-I{build.SOURCES}", build.SOURCES / "threads.cc", HERE / "probe.cc"]
    subprocess.run([compiler, *build.FLAGS, named, *sources, *units, *flags, "-o", program], check=True)
    return subprocess.run([*runner, program], check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()


@pytest.fixture(scope="module")
def avx2(tmp_path_factory):
    return unit(tmp_path_factory.mktemp("avx2"), "avx2")


@pytest.fixture(scope="module")
def expected(avx2):
    lines = probe([avx2])
    assert len(set(lines)) == len(lines) == 146
    return lines


def test_neon_under_qemu_with_and_without_dot_products(tmp_path, expected):
    plain, dotting = (unit(tmp_path, isa, ARM) for isa in ("neon", "neon_dotprod"))
    assert probe([plain], ARM, ["qemu-aarch64", "-cpu", "cortex-a53"], ["-static"]) == expected
    assert probe([plain, dotting], ARM, ["qemu-aarch64"], ["-static"]) == expected


@pytest.mark.parametrize(
    "isa",
    [
        pytest.param(isa, marks=[pytest.mark.long] * (isa in library.instruction_sets() or isa != "avx512"))
        for isa in ("avx_vnni", "avx512", "avx512_bf16")
    ],
)
def test_through_simde(tmp_path, avx2, expected, isa):
    """Where the processor has these instructions itself, the other tests run them."""
    base = [] if isa == "avx512" else ["-DSAMESAY_BASE=avx2"]  # that one has all the kernels, in AVX-512
    assert probe([avx2, unit(tmp_path, isa, flags=[*SIMDE, "-USAMESAY_BASE", *base])]) == expected


def test_amx_on_a_software_model(tmp_path, avx2, expected):
    flags = [*SIMDE, "-include", HERE / "emulated_amx.h", "-USAMESAY_BASE", "-DSAMESAY_BASE=avx2", "-fsanitize=address"]
    lines = probe([avx2, unit(tmp_path, "amx", flags=flags)], flags=["-fsanitize=address"])
    assert lines == [*expected, "tiles multiplied"]


def test_the_check_at_load_notices_one_wrong_bit_in_any_format(tmp_path, avx2):
    sources = [build.SOURCES / "threads.cc", build.SOURCES / "dispatch.cc", HERE / "disagreeing.cc", avx2]
    subprocess.run(["g++", *build.FLAGS, f"-I{build.SOURCES}", *sources, "-o", tmp_path / "check"], check=True)
    assert subprocess.run([tmp_path / "check"], check=True, capture_output=True).stdout == b"1 " + b"0 " * 10


@pytest.mark.long
@pytest.mark.parametrize("isa", library.instruction_sets())
def test_clang_gives_the_bits_of_gcc(tmp_path, expected, isa):
    assert probe([unit(tmp_path, name, "clang++") for name in build.lineage(isa)], "clang++") == expected


@pytest.mark.parametrize("isa", build.INSTRUCTION_SETS)
def test_clang_accepts_the_source(isa):
    target = (build.INSTRUCTION_SETS[isa].machines or ["x86_64"])[0]
    flags = [*build.FLAGS, *build.kernel_flags(isa), f"--target={target}-linux-gnu", "-fsyntax-only"]
    subprocess.run(["clang++", *flags, build.SOURCES / "isa.cc"], check=True)


def test_no_kernel_reaches_outside_its_memory(tmp_path, expected):
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    assert probe([unit(tmp_path, "avx2", flags=flags)], flags=flags) == expected


@pytest.mark.long
@pytest.mark.parametrize(("isa", "processor"), [("portable", "core2duo"), ("avx", "SandyBridge")])
def test_kernels_run_on_the_oldest_processor_that_gets_them(tmp_path, expected, isa, processor):
    assert probe([unit(tmp_path, isa)], runner=["qemu-x86_64", "-cpu", processor]) == expected


@pytest.mark.long
def test_the_portable_kernels_on_a_processor_that_fuses(tmp_path, expected):
    assert probe([unit(tmp_path, "portable", ARM)], ARM, ["qemu-aarch64"], ["-static"]) == expected


@pytest.mark.parametrize("isa", ["amx", pytest.param("avx512bw", marks=pytest.mark.long)])
def test_avx512_code_cannot_be_linked_into_other_kernels_or_run_as_the_library_loads(tmp_path, isa):
    listed = subprocess.run(["nm", "-C", "--defined-only", unit(tmp_path, isa)], check=True, capture_output=True)
    symbols = [line.split(maxsplit=2)[1:] for line in listed.stdout.decode().splitlines() if "personality" not in line]
    assert [name for kind, name in symbols if not kind.islower() or kind == "u"] == [f"samesay::{isa}"]
    assert not [name for _, name in symbols if "_GLOBAL__sub_I" in name]
