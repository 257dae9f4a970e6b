"""The real cases of `samesay check --speed`, at toy size: one of each kind, since the rest differ only in arguments."""

import json
import os
import pkgutil
import subprocess
import sys

import pytest

from samesay.kernels import backend
from samesay.kernels.xla import Xla
from samesay.lab import promise
from samesay.lab.chip.cases import COPY, DECODE, SHARE, Failed, Setting, Skipped
from samesay.lab.chip.sections import SECTIONS


@pytest.mark.real
@pytest.mark.long
def test_the_script_runs_the_command_with_transformers_beside_it(tmp_path):
    command = ["scripts/accelerator-check", "--shape", "toy", "--only", "transformers"]
    environment = os.environ | {"PYTHON": sys.executable, "OUT": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    setup, ceilings, peer = json.loads((tmp_path / "accelerator-check.json").read_text())["cases"]
    assert min(ceilings["figures"][COPY], peer["figures"][DECODE]) > 0
    assert setup["figures"]["versions"] in done.stdout


def case(section, name):
    [listing] = [x.cases for x in SECTIONS if x.name == section]
    return dict(pkgutil.resolve_name(listing)(Setting(["toy"], {"platform": "cpu", COPY: 10})))[f"toy {name}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["attention, int8 cache", "row operations", "routing", "sampling", "dense grouped", "int4 down"]
)
def test_a_kernel_is_tried_against_the_reference(name):
    verdict = case("kernels", name)()
    assert verdict["invariant"]
    assert verdict["error"] <= verdict["tolerance"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("section", "name"),
    [
        pytest.param("engine", "int4", marks=pytest.mark.long),
        ("kernel-speed", "decode attention, 2 x 64, int8 cache"),
        ("kernel-speed", "a block's matmuls, int8, rows: 1"),
    ],
)
def test_a_case_is_timed_beside_the_copy(section, name):
    assert case(section, name)()[SHARE] > 0


@pytest.mark.slow
def test_giving_up_the_promise_is_timed_only_on_kernels_that_can(monkeypatch):
    with pytest.raises(Skipped, match="keep the promise on one device whatever is asked"):
        case("engine", "bfloat16, not invariant")()
    monkeypatch.setattr(backend, "choose", lambda device, needs, invariant: Xla(needs.dtype, "cpu", invariant))
    assert case("xla-engine", "bfloat16, not invariant")()["kernels"] == "xla"


@pytest.mark.slow
def test_a_trial_of_the_promise_names_what_did_not_hold(monkeypatch):
    """The trial's own cases have their tests in tests/lab and tests/cli."""
    findings = [promise.Finding("a", True, True, "")]
    monkeypatch.setattr(promise.Trial, "findings", lambda _: findings)
    assert case("promise", "bfloat16")()["held"] == 1
    findings += [promise.Finding("b", False, True, ""), promise.Finding("c", True, False, "")]
    with pytest.raises(Failed) as failure:
        case("xla-promise", "bfloat16")()
    assert (failure.value.figures["broken"], failure.value.figures["not shown"]) == (["b"], ["c"])
