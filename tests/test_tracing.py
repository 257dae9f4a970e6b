"""What loads, writes or swaps weights runs at once, even if its caller is inside a jit."""

import jax
import numpy as np
import pytest

import samesay
from samesay import InputError, Sampling
from samesay.model import Adapter, export, load, save, with_weights
from tests.digests import weights_digest

PROMPT, SAMPLING = [5, 6, 7], Sampling(seed=1, max_tokens=3)


def while_tracing(function, *args, **options):
    results = []
    jax.eval_shape(lambda: results.append(function(*args, **options)))
    return results[0]


@pytest.mark.parametrize("quant", [None, "int8"])
def test_a_model_loads_with_its_own_weights(folder, pretrained, quant):
    loaded, usual = while_tracing(load, folder, quant=quant), pretrained(quant=quant)
    assert (loaded.fingerprint, weights_digest(loaded.model)) == (usual.fingerprint, weights_digest(usual.model))


def test_weights_are_rounded_alike(folder, pretrained):
    usual = pretrained(quant="int8")
    assert while_tracing(samesay.lab.quantize, folder, "int8").fingerprint == usual.fingerprint
    assert while_tracing(with_weights, usual, pretrained().model).fingerprint == usual.fingerprint


@pytest.mark.parametrize("write", [save, export])
def test_a_model_is_written_whole(pretrained, tmp_path, write):
    while_tracing(write, pretrained(), tmp_path / "out")
    assert weights_digest(load(tmp_path / "out").model) == weights_digest(pretrained().model)


def test_an_engine_loads_and_gives_the_usual_reply(folder, engine):
    with while_tracing(samesay.load, folder, num_pages=64) as loaded:
        assert loaded.generate([PROMPT], SAMPLING) == engine.generate([PROMPT], SAMPLING)


def test_no_tracer_reaches_the_engines_thread(engine, pretrained):
    model, before = pretrained().model, engine.score([PROMPT])
    adapter = jax.tree.map(np.ones_like, Adapter.new(model, jax.random.key(0), rank=2))
    while_tracing(engine.load_adapter, "inside", adapter)
    inside = engine.score([PROMPT], adapter="inside")
    while_tracing(engine.update_weights, model)
    with pytest.raises(InputError, match="outside any jit"):
        jax.eval_shape(engine.update_weights, model)
    with pytest.raises(jax.errors.TracerArrayConversionError):
        jax.eval_shape(lambda traced: engine.load_adapter("traced", traced), adapter)
    engine.load_adapter("outside", adapter)
    assert inside == engine.score([PROMPT], adapter="outside") != before == engine.score([PROMPT])
