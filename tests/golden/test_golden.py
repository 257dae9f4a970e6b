"""Stored records give their bits on every instruction set and mesh. scripts/kernel-tests runs this on each JAX too."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from samesay.kernels.cpu import build, library
from tests.golden.cases import CASES, HERE, LONG_CASES, replay

_FEW = ["bfloat16", "int4"]  # for other instruction sets, where tests/kernels has every format
cases = pytest.mark.parametrize("case", [pytest.param(x, marks=[pytest.mark.long] * (x in LONG_CASES)) for x in CASES])


@cases
@pytest.mark.fused
@pytest.mark.slow
def test_on_this_processor_and_jax(case):
    assert replay(case)["numerics"] == "cpu-1"


@pytest.mark.parametrize("case", [pytest.param(x, marks=[pytest.mark.long] * (x not in _FEW)) for x in CASES])
@pytest.mark.slow
@pytest.mark.parametrize("isa", library.instruction_sets()[:-1])
def test_on_each_lesser_instruction_set(case, isa, monkeypatch):
    monkeypatch.setenv("SAMESAY_KERNELS", isa)
    assert replay(case)["kernels"] == f"cpu-{isa}"


def _meshes():
    """CI takes each format to one mesh, and some format to every mesh."""
    shapes = [(1, 1), (1, 2), (1, 3), (1, 4), (2, 2)]
    usual = {"float32": (1, 1), "bfloat16": (1, 3), "float16": (1, 2), "int8": (2, 2), "int4": (1, 4), "nf4": (1, 3)}
    usual |= dict.fromkeys(("delta", "sinks", "latent", "sharing", "int4 cache"), (1, 1))
    for case in CASES:
        for shape in shapes:
            mark = pytest.mark.slow if shape == usual.get(case) else pytest.mark.long
            yield pytest.param(case, shape, marks=mark, id=f"{case}-{shape[0]}x{shape[1]}")


@pytest.mark.parametrize(("case", "shape"), list(_meshes()))
def test_on_a_mesh(case, shape):
    mesh = Mesh(np.reshape(jax.devices()[: shape[0] * shape[1]], shape), ("data", "model"))
    assert replay(case, mesh)["mesh"] == shape[1]


@pytest.mark.emulated
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(_FEW, id="usual"),
        pytest.param([x for x in CASES if x not in _FEW], id="long", marks=pytest.mark.long),
    ],
)
def test_on_neon_under_qemu(tmp_path, names):
    """The engine runs here, and every call of a kernel goes to an Arm program."""
    common = [*build.FLAGS, f"-I{build.SOURCES}", build.SOURCES / "threads.cc", HERE / "remote.cc"]
    bindings = ["-O0", "-shared", "-isystem", jax.ffi.include_dir(), build.SOURCES / "ffi.cc"]
    bindings.append(build.SOURCES / "dispatch.cc")
    kernels = ["-static", *build.kernel_flags("neon_dotprod"), "-USAMESAY_BASE", build.SOURCES / "isa.cc"]
    subprocess.run(["g++", *common, *bindings, "-w", "-o", tmp_path / "remote.so"], check=True)
    subprocess.run(["aarch64-linux-gnu-g++", *common, *kernels, "-o", tmp_path / "neon"], check=True)
    program = (
        "import ctypes, sys\n"
        "from samesay.kernels.cpu import library\n"
        "from tests.golden import cases\n"
        "remote = ctypes.CDLL(sys.argv[1])\n"
        "library._open, library.agrees = lambda: remote, lambda isa: True\n"
        "for case in sys.argv[2:]: cases.replay(case)\n"
        "print(remote.remote_calls())"
    )
    environment = os.environ | {"REMOTE_KERNELS": f"qemu-aarch64 {tmp_path / 'neon'}", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", program, tmp_path / "remote.so", *names]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=900)
    assert int(done.stdout) > 1700 * len(names)
