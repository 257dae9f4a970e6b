"""Latent attention in a model. tests/real/test_families.py compares it with transformers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import samesay
from samesay import InputError, Sampling
from samesay.kernels import backend, probe, trials
from samesay.lab import Gptq, quantize
from samesay.model import adapt, load, score
from samesay.model.checkpoints.checkpoint import Checkpoint, Target
from samesay.model.files.folder import Files
from samesay.model.files.writing import Header, write_file
from samesay.model.parameters import linears
from tests import families, tiny

TOKENS = np.array([tiny.tokens(70)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.write(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")


def empty(folder, mesh=None):
    return Checkpoint(Files(folder, None), Target(mesh)).empty("bfloat16", tied=False)


@pytest.mark.parametrize("chosen", ["", "reference", "gpu-interpreted"])
def test_the_cache_takes_the_bytes_of_the_latent_once(folder, monkeypatch, chosen):
    monkeypatch.setenv("SAMESAY_KERNELS", chosen)
    assert empty(folder).cache_bytes_per_token() == 2 * (22 + 6) * 2
    assert empty(folder, jax.make_mesh((2,), ("model",))).cache_bytes_per_token() == 2 * 2 * (22 + 6) * 2


def test_a_quantised_cache_is_refused_by_name(folder):
    model = empty(folder)
    for call in (lambda: model.empty_cache(4, kv_quant="int8"), lambda: score(model, TOKENS, kv_quant="int8")):
        with pytest.raises(InputError, match="kv_quant is 'int8', but this model has latent attention"):
            call()


def test_it_is_refused_before_the_weights_are_downloaded(folder, hub):
    hub.publish("some/latent", folder)
    with pytest.raises(InputError, match="this model has latent attention"):
        samesay.load("some/latent", kv_quant="int8")
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_the_probe_is_given_this_devices_heads_and_the_latent(folder, monkeypatch):
    monkeypatch.setattr(backend, "choose", lambda _, needs, **__: needs)
    needs = empty(folder, jax.make_mesh((2,), ("model",))).kernels
    tried = [trial.arguments for trial in trials._trials(needs, (1,)) if trial.run is probe.attention]
    assert tried == [("bfloat16", "bfloat16", 3, 1, 6, probe.LENGTH, False, 22)]


def test_kimis_config_differs_only_in_name(folder, tmp_path):
    tiny.write(tmp_path, {})
    names = {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}
    tiny.write_json(tmp_path / "config.json", families.CONFIGS["deepseek_v3"] | names)
    assert empty(tmp_path).config.identity() == empty(folder).config.identity() | {"family": "kimi_k2"}


@pytest.mark.slow
def test_the_published_layout_loads_with_its_fp8_blocks_and_without_its_extra_layer(tmp_path, recwarn):
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    plain = families.write(tmp_path / "plain", "deepseek_v3")
    published = families.write(tmp_path / "fp8", "deepseek_v3", quantization_config=settings)
    floats, rng = load_file(plain / "model.safetensors"), np.random.default_rng(0)
    stored = floats | {"model.layers.2.eh_proj.weight": np.ones((3, 3), "f")}
    for name in [name for name in floats if "_proj" in name]:
        rows, columns = floats[name].shape
        scales = rng.uniform(0.004, 0.008, (-(-rows // 16), -(-columns // 16))).astype("f")
        spread = scales.repeat(16, 0).repeat(16, 1)[:rows, :columns]
        stored[name], stored[f"{name}_scale_inv"] = (floats[name] / spread).astype(jnp.float8_e4m3fn), scales
        floats[name] = stored[name].astype("f") * spread
    assert stored["model.layers.0.self_attn.kv_b_proj.weight"].itemsize == 1
    tiny.save_file(floats, plain / "model.safetensors")
    stored = dict(sorted(stored.items(), key=lambda item: -item[1].itemsize))
    headers = [Header(name, x.dtype.name, x.shape) for name, x in stored.items()]
    write_file(published / "model.safetensors", headers, iter(stored.values()))
    assert load(published).fingerprint == load(plain).fingerprint
    assert not [warning for warning in recwarn if "no use for" in str(warning.message)]


@pytest.mark.long
def test_a_mesh_changes_no_bit_with_adapters_or_eviction(folder):
    """Five heads on two devices, so one is filling."""
    sampling, found = Sampling(seed=1, max_tokens=12, ignore_eos=True), []
    changes = [{}, {"adapter": "a"}, {"adapter": "b"}, {"kv_budget": 32}]
    for mesh in (None, jax.make_mesh((2,), ("model",))):
        with samesay.load(folder, quant="int8", mesh=mesh, num_pages=32, max_step_tokens=16) as engine:
            model = engine._core.weights.pretrained.model
            adapter = families.random_adapter(model, rank=3)
            engine.load_adapter("a", adapter)
            engine.load_adapter("b", families.random_adapter(model, 1, rank=5, targets=["kv_b_proj"]))
            replies = engine.generate([TOKENS[0].tolist()] * 4, [dataclasses.replace(sampling, **x) for x in changes])
            assert engine.stats().evictions > 0
        found.append([reply.logprobs for reply in replies])
    assert found[0] == found[1]
    assert len(set(map(tuple, found[0]))) == 4
    tokens = np.array([replies[1].prompt_tokens + replies[1].tokens])
    assert jax.jit(score)(adapt(model, adapter), tokens)[0, -12:].tolist() == replies[1].logprobs


@pytest.mark.long
@pytest.mark.parametrize("chosen", ["xla", "gpu-interpreted", "tpu-interpreted"])
def test_the_other_kernels_agree_and_score_as_they_decode(folder, monkeypatch, chosen):
    plain, prompt = load(folder).model, TOKENS[0, :12].tolist()
    adapter = families.random_adapter(plain, rank=3, targets=["kv_b_proj"])
    monkeypatch.setenv("SAMESAY_KERNELS", chosen)
    with samesay.load(folder, num_pages=8, max_step_tokens=16) as engine:
        engine.load_adapter("a", adapter)
        [reply] = engine.generate([prompt], Sampling(seed=1, max_tokens=4, ignore_eos=True, adapter="a"))
        assert engine.score([prompt + reply.tokens], adapter="a")[0][-4:] == reply.logprobs
    assert reply.record["setup"]["kernels"] == chosen
    expected = jax.jit(score)(adapt(plain, adapter), np.array([prompt + reply.tokens]))
    np.testing.assert_allclose(reply.logprobs, expected[0, -4:], atol=1e-4)


@pytest.mark.long
def test_it_can_be_calibrated_and_saved_and_the_expansion_stays_dense(folder, tmp_path, pytestconfig):
    text = (pytestconfig.rootpath / "LICENSE").read_text()
    calibrated = quantize(folder, gptq=Gptq(text=text, window=64, windows=4))
    attention = calibrated.model.blocks[0].attention
    assert [layer.matrix.form for layer in linears(attention)] == ["int4", "dense", "int4", "int4"]
    samesay.model.save(calibrated, tmp_path / "saved")
    assert (jax.jit(score)(load(tmp_path / "saved").model, TOKENS) == jax.jit(score)(calibrated.model, TOKENS)).all()
