"""The script that each process of a mesh runs in test_hosts.py: folder, port, rank, scenario."""

import json
import os
import random
import sys
import time

import jax
import numpy as np

import samesay
from samesay import Sampling
from samesay.lab.promise import Trial
from samesay.serving.structured.matching import Stuck
from samesay.serving.structured.state import GrammarState
from tests import tiny


def stuck(_):
    raise Stuck("its process ended")


def work(engine, rank):
    def dawdle():
        time.sleep(random.Random(os.getpid()).random() * 0.05 + 0.1 * rank)

    results = {"scores": engine.score([tiny.tokens(30)])[0]}
    if rank == 0:
        engine.stats()  # one process alone may ask
    handles = []
    for index in range(4):  # they come at other times in each process, while steps are running
        dawdle()
        handles.append(engine.submit(tiny.tokens(5 + index, index), Sampling(max_tokens=100, ignore_eos=True)))
    dawdle()
    handles[-1].cancel()
    results["replies"] = [vars(handle.result()[0]) for handle in handles]
    for _ in engine.stream([5], Sampling(seed=1, max_tokens=200, ignore_eos=True)):
        break
    engine.release_cache()
    results["replayed"] = vars(engine.replay(results["replies"][0]["record"]))
    return results


def main(folder, port, rank, scenario):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=30,
    )
    mesh = jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Auto,))
    if scenario == "replicas":  # each process has all of one, and nothing of the other
        mesh, scenario = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model")), "work"
    if scenario == "promise":
        findings = Trial(
            samesay.model.load(folder, dtype="bfloat16", quant="int4", mesh=mesh), kv_quant="int8"
        ).findings()
        return {finding.case: finding.held for finding in findings}
    with samesay.load(folder, mesh=mesh, max_batch=4 + (scenario == "settings") * rank) as engine:
        if scenario == "work":
            return work(engine, rank)
        if scenario == "stuck":
            if rank:
                GrammarState.allowed = stuck
            return engine.generate([[5]], Sampling(regex="[a-z]{9}"))[0].error
        if scenario == "raise" and rank == 0:
            raise KeyError("the user's own fault")
        if scenario in ("diverge", "raise"):
            return engine.generate([[5 + rank]])[0].error
        for count, chunk in enumerate(engine.stream([5], Sampling(n=4, max_tokens=250, ignore_eos=True))):
            if scenario == f"kill {rank}" and count == 3:
                os._exit(9)
            if chunk.reply and chunk.reply.error:
                print(chunk.reply.error, file=sys.stderr, flush=True)
                return engine.generate([[5]])
    return None


if __name__ == "__main__":
    print("result:", json.dumps(main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])), flush=True)
