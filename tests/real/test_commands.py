"""The command line on real checkpoints from the hub."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.real


def samesay(*arguments):
    return subprocess.run([sys.executable, "-m", "samesay", *arguments], capture_output=True, text=True, timeout=900)


@pytest.mark.long
def test_the_promise_holds():
    done = samesay("check", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--quant=int4", "--kv-quant=int8")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "20 of 20 cases held."), done.stdout


@pytest.mark.parametrize("form", [[], pytest.param(["--quant", "int8"], marks=pytest.mark.long)])
def test_the_default_model_knows_why_the_sky_is_blue(form):
    done = samesay("generate", "Why is the sky blue?", "--temperature", "0.7", "--seed", "7", *form)
    assert done.returncode == 0
    assert "scatter" in done.stdout
    assert "warning" not in done.stderr


@pytest.mark.parametrize(
    ("model", "message"),
    [("HuggingFaceTB/no-such-model", "HuggingFaceTB/no-such-model"), ("google-t5/t5-small", "'t5' is not supported")],
)
def test_a_model_that_cannot_run_gets_one_line(model, message):
    done = samesay("generate", "Hi", "--model", model)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
