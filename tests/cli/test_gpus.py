import contextlib
import ctypes
import importlib.metadata
import subprocess
import types
import uuid

import jax
import pytest

from samesay.cli import gpus, models

VISIBLE = "jax_cuda_visible_devices"
DRIVER = """
extern "C" int cuInit(unsigned flags) { return flags; }
extern "C" int cuDeviceGetCount(int* count) { return *count = 2, 0; }
extern "C" int cuDeviceGet(int* device, int ordinal) { return *device = 7 + ordinal, 0; }
extern "C" int cuDeviceGetUuid_v2(char* uuid, int device) { return uuid[15] = device, 0; }
"""


@pytest.fixture(autouse=True)
def chosen():
    """Gives what JAX has been told, and forgets it, as the next process would not know it."""

    def chosen():
        told = jax.config.values[VISIBLE]
        jax.config.update(VISIBLE, "all")
        return told

    yield chosen
    chosen()


@pytest.fixture
def four(monkeypatch):
    names = [uuid.uuid4().hex for _ in range(4)]
    monkeypatch.setattr(gpus, "_to_choose_from", lambda: names)
    return names


def test_every_gpu_goes_to_one_process_and_no_process_goes_without():
    for count in range(1, 10):
        for processes in range(1, 20):
            shares = [list(gpus.share(count, processes, place)) for place in range(processes)]
            users = [sum(gpu in own for own in shares) for gpu in range(count)]
            assert (min(users), sum(users)) == (max(1, processes // count), max(count, processes))
            assert max(map(len, shares)) - 1 <= min(map(len, shares)) > 0


def test_a_task_that_is_alone_on_its_node_has_every_gpu(four, chosen):
    with gpus.shared_out(None):
        jax.config.update(VISIBLE, "0")  # as jax.distributed does under Slurm
    assert chosen() == "0,1,2,3"


def test_other_jobs_and_tasks_with_gpus_of_their_own_are_not_counted(four, chosen):
    with gpus.shared_out("127.0.0.1:1"):
        with gpus.shared_out("127.0.0.1:2"):
            pass
        assert chosen() == "0,1,2,3"
        with gpus.shared_out("127.0.0.1:1"):
            pass
        assert chosen() == "2,3"
        four[:] = [uuid.uuid4().hex for _ in four]
        with gpus.shared_out("127.0.0.1:1"):
            pass
        assert chosen() == "0,1,2,3"


def test_the_users_own_choice_stands(four, chosen, monkeypatch):
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", "3")
    with gpus.shared_out(None):
        jax.config.update(VISIBLE, "3")
    assert chosen() == "3"


def test_jobs_that_run_apart_take_free_gpus_and_say_when_there_are_none(four, chosen, caplog):
    with contextlib.ExitStack() as running:
        for count, expected in [(1, "0"), (2, "1,2")]:
            running.enter_context(gpus.claimed(count))
            assert (chosen(), caplog.text) == (expected, "")
        with gpus.claimed(2):
            assert (chosen(), "too few GPUs free" in caplog.text) == ("0,3", True)
        with gpus.claimed(1):
            assert chosen() == "3"


def test_a_batch_job_holds_its_gpu_while_it_runs(run, four, chosen, tmp_path, monkeypatch):
    def load_core(*_):
        told = [chosen()]
        with gpus.claimed(1):
            raise LookupError(*told, chosen())

    (source := tmp_path / "in.txt").write_text("a\n")
    monkeypatch.setattr(models, "load_core", load_core)
    with gpus.claimed(1), pytest.raises(LookupError) as raised:
        run("batch", source, tmp_path / "out", "--shard=1/2", "--seed=1")
    assert raised.value.args == ("1", "2")


def test_the_driver_is_asked_only_if_jax_will_use_it(tmp_path, monkeypatch):
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "cuda"], input=DRIVER.encode(), check=True
    )
    driver, plugins = ctypes.CDLL(tmp_path / "cuda"), types.SimpleNamespace(names={"xla_cuda13"})
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.__getitem__)
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: plugins)
    assert gpus._to_choose_from() == []
    jax.config.update("jax_platforms", None)
    try:
        assert gpus._to_choose_from() == ["00" * 15 + "07", "00" * 15 + "08"]
        plugins.names = set()
        assert gpus._to_choose_from() == []
    finally:
        jax.config.update("jax_platforms", "cpu")
