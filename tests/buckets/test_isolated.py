"""Runs cases.py where Google's libraries can reach nothing but the mock: in a network that has only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

KEPT = "PATH", "SAMESAY_CACHE", "LD_LIBRARY_PATH"  # so no proxy, and none of the user's credentials


@pytest.mark.slow
def test_buckets_on_a_mock(tmp_path):
    tests = ["-m", "pytest", "-q", f"--basetemp={tmp_path / 'tests'}", Path(__file__).with_name("cases.py")]
    environment = {name: os.environ[name] for name in KEPT if name in os.environ} | {"HOME": str(tmp_path)}
    (tensorflow := tmp_path / "installed" / "tensorflow").mkdir(parents=True)  # which epath would prefer
    (tensorflow / "__init__.py").write_text("raise ImportError('TensorFlow was used')")
    environment["PYTHONPATH"] = os.pathsep.join([str(tensorflow.parent), *sys.path])
    command = ["unshare", "--map-root-user", "--net", sys.executable, *tests]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
