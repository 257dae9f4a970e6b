import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import samesay
from samesay.kernels import backend
from samesay.kernels.cpu import build, library
from samesay.kernels.interface import Needs
from tests import tiny


def choose():
    return backend.choose(jax.devices()[0], Needs("float32", 6, 2, 20))


def test_the_fastest_instruction_set_is_the_default():
    assert choose().name == f"cpu-{library.instruction_sets()[-1]}"


@pytest.mark.parametrize(("wanted", "name"), [("portable", "cpu-portable"), ("reference", "reference")])
def test_the_environment_can_choose(monkeypatch, wanted, name):
    monkeypatch.setenv("SAMESAY_KERNELS", wanted)
    assert choose().name == name


def test_every_instruction_set_that_the_system_lists_is_found_and_agrees_with_the_portable_one():
    needs = {"avx": "avx", "avx2": "avx2", "avx_vnni": "avx_vnni", "avx512bw": "avx512bw", "avx512": "avx512_vnni"}
    needs |= {"avx512_bf16": "avx512_bf16 AuthenticAMD", "amx": "amx_bf16 amx_int8"}
    listed = set(Path("/proc/cpuinfo").read_text().split())
    assert library.instruction_sets() == ["portable", *(x for x, own in needs.items() if listed >= set(own.split()))]
    assert all(map(library.agrees, library.instruction_sets()))


def test_kernels_that_disagree_are_passed_over_with_a_warning_or_refused_if_asked_for(monkeypatch):
    *_, second, best = library.instruction_sets()
    monkeypatch.setattr(library, "agrees", lambda isa: isa != best)
    with pytest.warns(RuntimeWarning, match=f"not using its {best} kernels"):
        assert choose().name == f"cpu-{second}"
    monkeypatch.setenv("SAMESAY_KERNELS", best)
    with pytest.raises(samesay.InputError, match="differ from those of the portable kernels"):
        choose()


def test_kernels_that_cannot_run_here_are_refused(monkeypatch):
    missing = next(name for name in build.INSTRUCTION_SETS if name not in library.instruction_sets())
    monkeypatch.setenv("SAMESAY_KERNELS", missing)
    with pytest.raises(samesay.InputError, match=f"'{missing}'.*choices here are: portable"):
        choose()


_BARE = """
import os, sys
sys.modules["jax.experimental.pallas.triton"] = None
import samesay

samesay.model.load(sys.argv[1])
assert not [name for name in sys.modules if name.startswith("jax.experimental.pallas") and sys.modules[name]]
for wanted in ("", "tpu-interpreted", "gpu-interpreted"):
    os.environ["SAMESAY_KERNELS"] = wanted
    [reply] = samesay.load(sys.argv[1]).generate([[5]], samesay.Sampling(max_tokens=2, temperature=0))
    print(reply.record["setup"]["kernels"], reply.tokens)
"""


@pytest.mark.slow
def test_with_no_compiler_and_no_triton_xla_runs_and_warns_once_and_the_tpus_kernels_run(tmp_path):
    folder, cache = tiny.write(tmp_path / "model", num_hidden_layers=1), os.environ["SAMESAY_CACHE"]
    [reply] = samesay.load(folder).generate([[5]], samesay.Sampling(max_tokens=2, temperature=0))
    changes = {
        "CXX": str(tmp_path / "absent"),
        "SAMESAY_CACHE": str(tmp_path),
        "JAX_COMPILATION_CACHE_DIR": f"{cache}/xla",
    }
    done = subprocess.run(
        [sys.executable, "-c", _BARE, folder], env=os.environ | changes, capture_output=True, text=True
    )
    assert done.stdout == f"xla {reply.tokens}\ntpu-interpreted {reply.tokens}\n", done.stderr
    assert done.stderr.count("running on its xla kernels") == 1
    assert "could not be run" in done.stderr
    assert "InputError: SAMESAY_KERNELS is 'gpu-interpreted', but Pallas's Triton backend cannot" in done.stderr


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5"])
def test_a_bad_thread_count_is_refused(monkeypatch, value):
    monkeypatch.setenv("SAMESAY_THREADS", value)
    with pytest.raises(samesay.InputError, match="SAMESAY_THREADS"):
        library.default_threads()
