import dataclasses
import itertools

import jax.numpy as jnp
import pytest

import samesay
from samesay.kernels import backend
from samesay.kernels.cpu.bindings import Native
from samesay.lab.promise import Trial
from tests import families

SMALL = {"dtype": "bfloat16", "quant": "int4"}


@pytest.mark.parametrize(
    ("name", "family", "options", "cases"),
    [
        pytest.param("portable", "llama", {}, 18, marks=pytest.mark.long),
        pytest.param("xla", "llama", {"dtype": "bfloat16"}, 2, marks=[pytest.mark.slow, pytest.mark.fused]),
        pytest.param("xla", "mixtral", SMALL, 18, marks=pytest.mark.long),
        pytest.param("reference", "llama", SMALL, 18, marks=pytest.mark.long),
    ],
)
def test_the_slower_backends_keep_the_promise(tmp_path, monkeypatch, name, family, options, cases):
    folder = families.write(tmp_path, family, num_hidden_layers=1 if name == "xla" else 2)
    monkeypatch.setenv("SAMESAY_KERNELS", name)
    if cases < 18:  # the probe would take most of CI's time here, and tests/kernels/test_backend.py runs it
        monkeypatch.setattr("samesay.kernels.trials.xla_faults", lambda *_: {})
    trial = Trial(samesay.model.load(folder, **options), kv_quant="int8" if "quant" in options else None)
    assert len(findings := list(itertools.islice(trial.findings(), cases))) == cases
    assert [finding for finding in findings if not finding.held] == []


@dataclasses.dataclass(frozen=True)
class Variant(Native):
    """Is off by one unit in the last place when there are over 60 rows."""

    def activate(self, x, kind, live):
        return super().activate(x, kind, live) * jnp.where(live > 60, 1 + 2.0**-23, 1)


@pytest.mark.slow
def test_the_check_sees_a_kernel_that_depends_on_its_batch(folder, monkeypatch):
    monkeypatch.setattr(backend, "choose", lambda *_, **__: Variant("portable"))
    trial = Trial(samesay.model.load(folder))
    held = {finding.case: finding.held for finding in (next(trial.findings()), *trial._asked_otherwise())}
    assert not held["among 31 strangers"]
    assert not held["scored afterwards"]
    assert held["streamed"]
