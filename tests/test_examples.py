import os
import re
import subprocess
import sys
import tempfile

import pyarrow.parquet as pq
import pytest

from samesay import lab
from samesay.cli.main import main
from tests.buckets.test_isolated import KEPT
from tests.cli.test_batch_tables import write_tickets


def run(name, argument, pytestconfig):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, pytestconfig.rootpath / "examples" / name, argument]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


@pytest.mark.long
def test_each_device_samples_a_reply_of_its_own(folder, pytestconfig):
    assert len(set(run("pmap_sampling.py", folder, pytestconfig))) == 2


@pytest.mark.slow
def test_grpo_raises_its_reward(folder, pytestconfig):
    rewards = [float(line.split()[3].rstrip(",")) for line in run("grpo.py", folder, pytestconfig)]
    assert sum(rewards[-3:]) > 2 * sum(rewards[:3])


@pytest.mark.long
def test_the_ray_job_gives_the_rows_of_a_batch_job(folder, tmp_path, pytestconfig):
    """Ray looks for a cloud's metadata server, so it runs where there is only loopback."""
    source, root = write_tickets(tmp_path / "in.parquet", 200), pytestconfig.rootpath
    flags = [f"--model={folder}", "--prompt-column=body", "--seed=3", "--max-tokens=6", "--num-pages=64"]
    assert main(["batch", str(source), str(tmp_path / "out.parquet"), "--chat", *flags]) == 3
    isolated = "unshare", "--map-root-user", "--net", sys.executable, root / "tests" / "isolated.py"
    command = [*isolated, root / "examples" / "ray_data.py", source, tmp_path / "ray", "--batch-size=20", *flags]
    with tempfile.TemporaryDirectory() as scratch:  # with a short name, for the sockets in it
        environment = {name: os.environ[name] for name in (*KEPT, "XLA_FLAGS", "PYTHONPATH") if name in os.environ}
        environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": scratch, "HOME": scratch, "JAX_PLATFORMS": "cpu"}
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    spread = pq.read_table(tmp_path / "ray").sort_by("id")
    alone = pq.read_table(tmp_path / "out.parquet").select(spread.column_names)
    assert spread.drop_columns("error").to_pylist() == alone.drop_columns("error").to_pylist()
    assert spread["error"].is_null().to_pylist() == alone["error"].is_null().to_pylist()
    assert {"id", "body", "text", "tokens", "logprobs", "record"} < set(spread.column_names)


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
