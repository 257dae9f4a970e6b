import json
import os
import socket
import subprocess
import sys

import pytest

from samesay.model import load, save
from tests import tiny
from tests.digests import weights_digest


@pytest.mark.slow
def test_two_slurm_tasks_share_out_a_nodes_gpus_and_each_reads_half_of_a_checkpoint(tmp_path):
    sizes = tiny.WIDE | {"hidden_size": 256, "intermediate_size": 4096, "vocab_size": 4096, "num_hidden_layers": 1}
    save(whole := load(tiny.write(tmp_path / "source", **sizes)), saved := tmp_path / "saved")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2", "JAX_PLATFORMS": "cpu"}
    job |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    command = [sys.executable, "-m", "tests.cli.task", saved]
    tasks = [
        subprocess.Popen(
            command, stdout=subprocess.PIPE, env=os.environ | job | {"SLURM_PROCID": x, "SLURM_LOCALID": x}
        )
        for x in "01"
    ]
    try:
        results = [json.loads(task.communicate(timeout=200)[0].partition(b"result:")[2]) for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert sorted(result["gpus"] for result in results) == ["0,1", "2,3"]
    assert [result["digest"] for result in results] == [weights_digest(whole.model)] * 2
    size = sum(path.stat().st_size for path in saved.rglob("*") if path.is_file())
    assert [result["read"] / size for result in results] == pytest.approx([0.5, 0.5], abs=0.03)
