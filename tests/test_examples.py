import os
import re
import subprocess
import sys

import pytest

from samesay import lab


def run(name, argument, pytestconfig):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, pytestconfig.rootpath / "examples" / name, argument]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


@pytest.mark.slow
def test_each_device_samples_a_reply_of_its_own(folder, pytestconfig):
    assert len(set(run("pmap_sampling.py", folder, pytestconfig))) == 2


@pytest.mark.slow
def test_the_policy_gradient_loop_raises_its_reward(folder, pytestconfig):
    rewards = [float(line.split()[3].rstrip(",")) for line in run("policy_gradient.py", folder, pytestconfig)]
    assert sum(rewards[-3:]) > sum(rewards[:3])


def test_the_sums_are_seeded_right_and_readable_as_a_task(tmp_path, pytestconfig):
    lines = run("arithmetic.py", "44", pytestconfig)
    assert run("arithmetic.py", "9", pytestconfig) == lines[:9]
    (tmp_path / "sums.jsonl").write_text("\n".join(lines))
    workings = {
        r"What is (\d+) \+ (\d+) - (\d+)\?": lambda a, b, c: a + b - c,
        r"What is (\d+) \* (\d+) \+ (\d+)\?": lambda a, b, c: a * b + c,
        r"A shelf holds (\d+) books\. (\d+) are lent out, and (\d+) new": lambda held, lent, new: held - lent + new,
        r"There are (\d+) boxes with (\d+) eggs in each, and (\d+) loose": lambda n, each, loose: n * each + loose,
    }
    questions, asked = lab.read_questions(tmp_path / "sums.jsonl"), set()
    for question in questions:
        [found] = filter(None, (re.match(pattern, question.question) for pattern in workings))
        assert question.answer == str(workings[found.re.pattern](*map(int, found.groups())))
        asked.add(found.re.pattern)
    assert (len(questions), asked) == (44, workings.keys())
