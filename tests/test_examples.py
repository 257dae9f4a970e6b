import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def run(name, model, pytestconfig):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, pytestconfig.rootpath / "examples" / name, model]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def test_each_device_samples_a_reply_of_its_own(folder, pytestconfig):
    assert len(set(run("pmap_sampling.py", folder, pytestconfig))) == 2


def test_the_policy_gradient_loop_raises_its_reward(folder, pytestconfig):
    rewards = [float(line.split()[3].rstrip(",")) for line in run("policy_gradient.py", folder, pytestconfig)]
    assert sum(rewards[-3:]) > sum(rewards[:3])
