import dataclasses

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import samesay
from samesay import Sampling
from samesay.cache import Span, make_batch
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from tests import families, oracle, tiny
from tests.kernels.helpers import assert_same_bits, normal, packed

SAMPLING = Sampling(temperature=0.9, top_p=0.9, seed=3, max_tokens=6, ignore_eos=True, top_logprobs=2)
WIDE = tiny.WIDE | {"num_hidden_layers": 1, "head_dim": 80}
CONFIG = tiny.CONFIG | WIDE


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.mark.parametrize(
    ("name", "devices", "dtype", "quant", "most"),
    [
        pytest.param("gpu-interpreted", 2, "bfloat16", "int8", 0.1, marks=pytest.mark.slow),
        pytest.param("tpu-interpreted", None, "bfloat16", "nf4", 0.1, marks=pytest.mark.slow),
        pytest.param("gpu-interpreted", 2, "float32", None, 1e-4, marks=pytest.mark.long),
        pytest.param("tpu-interpreted", None, "bfloat16", None, 0.1, marks=pytest.mark.long),
    ],
)
def test_a_model_generates_through_the_kernels_and_keeps_its_bits(wide, monkeypatch, name, devices, dtype, quant, most):
    native = samesay.load(wide, dtype=dtype, quant=quant)
    monkeypatch.setenv("SAMESAY_KERNELS", name)
    mesh = devices and Mesh(jax.devices()[:devices], ("model",))
    pretrained, prompt = samesay.model.load(wide, dtype=dtype, quant=quant, mesh=mesh), tiny.tokens(70)
    in_rows = pretrained.model.embedding.matrix.layout != pretrained.model.kernels.layout
    assert in_rows or not (quant and name == "tpu-interpreted")
    with Engine(pretrained, EngineConfig(num_pages=16, max_step_tokens=256, overlap=True)) as engine:
        [reply] = engine.generate([prompt], SAMPLING)
        assert reply.record["setup"]["kernels"] == name
        scored, _ = engine.score([prompt + reply.tokens, tiny.tokens(30, 1)])
        assert scored[69:] == reply.logprobs
        [evicting] = engine.generate([prompt], dataclasses.replace(SAMPLING, kv_budget=72))
        assert (evicting.logprobs[:3], engine.stats().evictions) == (reply.logprobs[:3], 1)
        assert evicting.finish_reason == "length"
    np.testing.assert_allclose(scored, native.score([prompt + reply.tokens])[0], atol=most)


@pytest.mark.parametrize(
    ("name", "family", "quant"),
    [
        pytest.param("gpu-interpreted", "llama", None, marks=pytest.mark.long),
        pytest.param("tpu-interpreted", "llama", "int4", marks=pytest.mark.long),
        pytest.param("gpu-interpreted", "qwen3_moe", "int4", marks=pytest.mark.long),
        pytest.param("tpu-interpreted", "qwen3_moe", None, marks=pytest.mark.long),
    ],
)
def test_two_and_four_devices_give_one_devices_bits(tmp_path, monkeypatch, name, family, quant):
    """The GPU cuts a depth of 1,024 in two."""
    sizes = WIDE | {"intermediate_size": 1024, "moe_intermediate_size": 1024, "mlp_only_layers": [], "head_dim": 64}
    folder, batch = families.write(tmp_path, family, **sizes), make_batch([Span(tiny.tokens(9), 0, [0], outputs=9)])
    monkeypatch.setenv("SAMESAY_KERNELS", name)
    results = []
    for mesh in (None, *(Mesh(jax.devices()[:devices], ("model",)) for devices in (2, 4))):
        model = samesay.model.load(folder, dtype="bfloat16", quant=quant, mesh=mesh).model
        results.append(np.asarray(jax.jit(samesay.model.forward)(model, model.empty_cache(1), batch)[0]))
    assert np.isfinite(results[0]).all()
    assert_same_bits(results[1:], results[:1] * 2)


@pytest.mark.long
def test_the_gpu_cuts_a_sum_where_the_whole_matrix_says():
    """A quarter of these outputs would be too few to fill the chip, and by themselves would have their depth cut."""
    from samesay.kernels.gpu import Gpu

    kernels, values, x = Gpu("bfloat16", interpret=True), normal(16384, 1024).astype("bfloat16"), normal(1, 1024)
    whole, alone = (packed(part, None, layout=kernels.layout) for part in (values, values[:4096]))
    share = dataclasses.replace(alone, whole_outputs=len(values))
    products = [np.asarray(matrix.multiply(kernels, x, np.int32(1)))[:, :4096] for matrix in (whole, share, alone)]
    assert [(product == products[0]).all() for product in products] == [True, True, False]


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpu-interpreted", "tpu-interpreted"])
def test_experts_and_an_adapter_go_through_the_kernels_and_have_gradients(tmp_path, monkeypatch, name):
    folder = families.write(tmp_path, "qwen3_moe", head_dim=64, num_hidden_layers=1, mlp_only_layers=[])
    native, tokens = samesay.model.load(folder).model, np.array([tiny.tokens(20)])
    monkeypatch.setenv("SAMESAY_KERNELS", name)
    adapter = families.random_adapter(native, rank=2, targets=["q_proj", "experts"])
    both = jax.jit(
        jax.value_and_grad(
            lambda adapter, model: samesay.model.score(samesay.model.adapt(model, adapter), tokens).mean()
        )
    )
    chex.assert_trees_all_close(both(adapter, samesay.model.load(folder).model), both(adapter, native), atol=1e-4)


@pytest.mark.slow
def test_the_record_says_when_the_promise_was_given_up(wide, monkeypatch):
    monkeypatch.setenv("SAMESAY_KERNELS", "gpu-interpreted")
    engine = samesay.load(wide, invariant=False, mesh=Mesh(jax.devices()[:2], ("model",)))
    [reply] = engine.generate([[5]], SAMPLING)
    assert reply.record["setup"]["invariant"] is False
    np.testing.assert_allclose(
        reply.logprobs, oracle.scores(tiny.weights(**WIDE), CONFIG, [5, *reply.tokens]), atol=1e-4
    )
    with pytest.raises(samesay.ReplayError, match="with invariant=False, they depend on the batch"):
        engine.replay(reply.record | {"outcome": "0" * 32})


@pytest.mark.long
def test_a_type_that_is_not_covered_takes_xla_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESAY_KERNELS", "tpu-interpreted")
    one = {"num_hidden_layers": 1}
    with pytest.warns(RuntimeWarning, match="xla for dense matmul and attention and row operations.*no float16"):
        engine = samesay.load(tiny.write(tmp_path, **one), dtype="float16", quant="int8")
    [reply] = engine.generate([[5]], SAMPLING)
    assert reply.record["setup"]["kernels"] == "tpu-interpreted (xla attention, xla dense matmul, xla row operations)"
    expected = oracle.scores(tiny.weights(**one), tiny.CONFIG | one, [5, *reply.tokens])
    np.testing.assert_allclose(reply.logprobs, expected, atol=0.2)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpu-interpreted", "tpu-interpreted", pytest.param("xla", marks=pytest.mark.fused)])
def test_recurrent_layers_keep_their_bits_in_an_engine_and_in_a_whole_pass(tmp_path, monkeypatch, name):
    folder, prompt = families.write(tmp_path, "qwen3_5_text"), tiny.tokens(44)
    native = samesay.model.load(folder).model
    monkeypatch.setenv("SAMESAY_KERNELS", name)
    pretrained = samesay.model.load(folder)
    with Engine(pretrained, EngineConfig(num_pages=16, max_step_tokens=16)) as engine:
        [reply] = engine.generate([prompt], SAMPLING)
        [_, again] = engine.generate([tiny.tokens(9, 1), prompt], SAMPLING)
        assert (again.logprobs, engine.stats().cached_tokens) == (reply.logprobs, 32)
    tokens = np.array([prompt + reply.tokens])
    scored, expected = (np.asarray(samesay.model.score(model, tokens))[0] for model in (pretrained.model, native))
    assert scored[-6:].tolist() == reply.logprobs
    np.testing.assert_allclose(scored, expected, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "devices", "kv_quant"),
    [
        ("gpu-interpreted", 2, "int3"),
        ("tpu-interpreted", None, "int4"),
        pytest.param("xla", None, "int3", marks=pytest.mark.fused),
    ],
)
def test_a_packed_cache_keeps_its_bits_in_an_engine_and_in_a_whole_pass(wide, monkeypatch, name, devices, kv_quant):
    """The reply crosses the edge of a block."""
    native, prompt = samesay.model.load(wide).model, tiny.tokens(125)
    monkeypatch.setenv("SAMESAY_KERNELS", name)
    pretrained = samesay.model.load(wide, mesh=devices and Mesh(jax.devices()[:devices], ("model",)))
    with Engine(pretrained, EngineConfig(num_pages=32, max_step_tokens=64), kv_quant) as engine:
        [reply] = engine.generate([prompt], SAMPLING)
        [again] = engine.generate([prompt], SAMPLING)
        assert again.logprobs == reply.logprobs
        assert engine.stats().cached_tokens >= 64
    tokens = np.array([prompt + reply.tokens])
    scored = np.asarray(samesay.model.score(pretrained.model, tokens, kv_quant=kv_quant))[0]
    assert scored[-6:].tolist() == reply.logprobs
    rounded, exact = (np.asarray(samesay.model.score(native, tokens, kv_quant=x))[0] for x in (kv_quant, None))
    assert np.linalg.norm(scored - rounded) < np.linalg.norm(exact - rounded) / 2
