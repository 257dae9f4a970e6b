"""Checkpoints on a full disk, and damaged ones."""

import contextlib
import os
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest

from samesay import CheckpointError
from samesay.lab.runs import Run
from tests.lab.test_finetuning import ROWS
from tests.lab.training_data import write_rows

_LIMITED = """
import resource, sys
from samesay.cli.main import main

resource.setrlimit(resource.RLIMIT_FSIZE, (6000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
sys.exit(main(sys.argv[1:]))
"""


def state(step):
    return {"x": np.random.default_rng(step).integers(0, 256, 20_000, np.uint8)}


def resumed(out, steps=()):
    """The step that the run goes on from, once its state has been checked."""
    with contextlib.closing(Run(out, {})) as run:
        done, found = run.begin({"settings": {}, "model": {}, "data": {}}, state(0))
        np.testing.assert_array_equal(found["x"], state(done)["x"])
        for step in steps:
            run.save(step, state(step))
    return done


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    resumed(out := tmp_path_factory.mktemp("run"), [5, 10])
    return out


@pytest.fixture
def out(two_steps, tmp_path):
    return shutil.copytree(two_steps, tmp_path / "run")


@pytest.mark.parametrize(
    "damage", [lambda x: x[:9000], lambda x: x[:9000] + bytes([x[9000] ^ 1]) + x[9001:]], ids=["cut short", "one bit"]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(out, damage):
    values = max((out / "checkpoints/10").rglob("d/*"), key=os.path.getsize)
    values.write_bytes(damage(values.read_bytes()))
    with pytest.raises(CheckpointError, match=r"checkpoints/10 is damaged; delete it to go on from step 5: .+\Z"):
        resumed(out)
    shutil.rmtree(out / "checkpoints/10")
    assert resumed(out) == 5


def test_a_checkpoint_that_does_not_fit_is_removed_and_the_earlier_ones_stay(out):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"could not write \S+/checkpoints/15: File too large\. The same"):
            resumed(out, [15])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (sorted(os.listdir(out / "checkpoints")), resumed(out)) == (["10", "5"], 10)


_MANY_ARRAYS = """
import contextlib, os, pathlib, resource, sys, time
import numpy as np
from samesay import CheckpointError
from samesay.cli import terminal
from samesay.lab.runs import Run

out, sections = pathlib.Path(sys.argv[1]), {"settings": {}, "model": {}, "data": {}}
state = {str(i): np.random.default_rng(i).random(2000) for i in range(200)}
with terminal.messages(), contextlib.closing(Run(out, {})) as run:
    run.begin(sections, state)
    run.save(1, state)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    try:
        run.save(2, state)
    except CheckpointError:
        print("full")
for values in out.rglob("ocdbt.process_0/d/*"):
    if values.stat().st_size > 30_000:
        os.truncate(values, 20_000)
with terminal.messages(), contextlib.closing(Run(out, {})) as run:
    try:
        run.begin(sections, state)
    except CheckpointError:
        print("damaged")
time.sleep(0.5)  # for any write or read that was left running
"""


@pytest.mark.slow
def test_a_failure_among_many_arrays_leaves_none_running_to_print_a_traceback(tmp_path):
    command = [sys.executable, "-B", "-c", _MANY_ARRAYS, tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.stderr) == ("full\ndamaged\n", "")
    assert os.listdir(tmp_path / "run" / "checkpoints") == ["1"]


@pytest.mark.slow
@pytest.mark.parametrize("command", [pytest.param("finetune", marks=pytest.mark.long), "quantize"])
def test_a_command_that_runs_out_of_room_ends_in_one_line(folder, tmp_path, command):
    data, out = write_rows(tmp_path / "data.jsonl", ROWS), tmp_path / "out"
    arguments = [data, out, f"--model={folder}", "--steps=1"] if command == "finetune" else [folder, out, "--no-gptq"]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "SAMESAY_KERNELS": "reference"}
    done = subprocess.run(
        [sys.executable, "-B", "-c", _LIMITED, command, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    [line] = [line for line in done.stderr.splitlines() if line and not line.startswith("Training")]
    assert (done.returncode, line.startswith("samesay: error: could not write"), "File too large" in line) == (
        1,
        True,
        True,
    )
