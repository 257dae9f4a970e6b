import os
import subprocess
import sys

import jax
import pytest

import samesay
from samesay.kernels import backend
from samesay.kernels.cpu import build, library
from samesay.kernels.interface import Needs


def choose():
    return backend.choose(jax.devices()[0], Needs("float32", 6, 2, 20))


def test_the_fastest_instruction_set_is_the_default():
    assert choose().name == f"cpu-{library.instruction_sets()[-1]}"


@pytest.mark.parametrize(("wanted", "name"), [("portable", "cpu-portable"), ("reference", "reference")])
def test_the_environment_can_choose(monkeypatch, wanted, name):
    monkeypatch.setenv("SAMESAY_KERNELS", wanted)
    assert choose().name == name


def test_kernels_that_cannot_run_here_are_refused(monkeypatch):
    missing = next(name for name in build.INSTRUCTION_SETS if name not in library.instruction_sets())
    monkeypatch.setenv("SAMESAY_KERNELS", missing)
    with pytest.raises(samesay.InputError, match=f"'{missing}'.*choices here are: portable"):
        choose()


def test_without_a_compiler_the_reference_runs_and_warns_once(folder, tmp_path):
    program = (
        "import samesay, sys\n"
        "samesay.model.load(sys.argv[1])\n"
        "print(samesay.load(sys.argv[1]).generate([[5]], samesay.Sampling(max_tokens=2))[0].record['setup']['kernels'])"
    )
    environment = os.environ | {"CXX": str(tmp_path / "absent"), "SAMESAY_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program, folder], env=environment, capture_output=True, text=True)
    assert done.stdout == "reference\n"
    assert done.stderr.count("running on its reference kernels") == 1
    assert "could not be run" in done.stderr
    assert "times slower" in done.stderr


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5"])
def test_a_bad_thread_count_is_refused(monkeypatch, value):
    monkeypatch.setenv("SAMESAY_THREADS", value)
    with pytest.raises(samesay.InputError, match="SAMESAY_THREADS"):
        library.default_threads()
