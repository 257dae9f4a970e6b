import os
import subprocess
import sys

import pytest

from samesay import EngineError, forks

_FORK = """
import os, signal, sys
import jax

def reply():
    import samesay
    return samesay.load(sys.argv[1]).generate([[5]], samesay.Sampling(max_tokens=2, temperature=0))[0].tokens

def fork(*actions):
    '''The child acts once its parent has called what this returns.'''
    wait, go = os.pipe()
    if child := os.fork():
        return lambda: (os.write(go, b"."), os.waitpid(child, 0))
    signal.alarm(60)
    os.read(wait, 1)
    for action in actions:
        try:
            print(action(), flush=True)
        except Exception as error:
            print(type(error).__name__, "fork" in str(error) and "spawn" in str(error), flush=True)
    os._exit(0)

early = fork(reply)
jax.jit(lambda x: x + 1)(1)
early()
fork(reply)()  # samesay has not even been imported
import samesay
print(reply(), flush=True)
engine, loaded = samesay.load(sys.argv[1]), samesay.model.load(sys.argv[1])
fork(
    reply,
    lambda: samesay.model.load(sys.argv[1]),
    lambda: samesay.lab.quantize(sys.argv[1], "int8"),
    lambda: engine.generate(["a"], samesay.Sampling(regex="b+")),
    lambda: engine.score(["ab"]),
    lambda: engine.update_weights(loaded.model),
    engine.stats,
)()
"""


def test_the_process_that_started_jax_may_go_on_and_no_other(monkeypatch):
    forks.check()
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(EngineError, match=r"forked.*spawn"):
        forks.check()


@pytest.mark.slow
def test_a_child_works_if_forked_before_jax_started_and_otherwise_is_told_to_spawn(folder):
    done = subprocess.run([sys.executable, "-c", _FORK, folder], capture_output=True, text=True, timeout=300)
    early, unaware, parent, *late = done.stdout.splitlines()
    assert (early, early[0], [unaware, *late]) == (parent, "[", ["EngineError True"] * 8), done.stderr
