"""One of the two Slurm tasks of test_cluster.py. It has four GPUs in name only, and loads a saved model."""

import argparse
import json
import sys

import jax
import tensorstore

from samesay.cli import gpus, processes
from samesay.model import load
from samesay.model.checkpoints import stored
from tests.digests import weights_digest


def main(folder):
    gpus._to_choose_from = lambda: [f"{folder} {number}" for number in range(4)]
    processes.join(argparse.Namespace(distributed=True, coordinator=None, process=None))
    hashed, digest = [], stored._file_digest
    stored._file_digest = lambda path: hashed.append(path.stat().st_size) or digest(path)
    model = load(folder, mesh=processes.mesh_of(processes.MeshShape(1, 2))).model
    [metric] = tensorstore.experimental_collect_matching_metrics("/tensorstore/kvstore/file/bytes_read")
    read = sum(hashed) + metric["values"][0]["value"]
    return {"gpus": jax.config.values["jax_cuda_visible_devices"], "read": read, "digest": weights_digest(model)}


if __name__ == "__main__":
    print("result:", json.dumps(main(sys.argv[1])), flush=True)
