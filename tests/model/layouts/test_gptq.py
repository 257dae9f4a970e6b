"""Checkpoints are written here bit by bit as GPTQModel's packer lays them out, and must load as what they stand for."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import samesay
from samesay import CheckpointError
from samesay.model import load
from tests import oracle, tiny

SIZES = {"intermediate_size": 160, "head_dim": 24}
Q, K = (f"model.layers.0.self_attn.{name}_proj" for name in "qk")


def words(codes):
    """Eight neighbours along the last axis to a word, the first in the lowest bits."""
    return sum(codes[..., j::8].astype(np.int64) << 4 * j for j in range(8))


def gptq_checkpoint(group=32, act_order=False, version="gptq", lowest_zero=0):
    """The tensors, the weights that they stand for, and the config."""
    tensors, meant = {}, tiny.weights(**SIZES)
    for name, weight in meant.items():
        if "_proj" not in name:
            tensors[name] = weight
            continue
        outputs, inputs = weight.shape
        rng, module = np.random.default_rng(len(tensors)), name.removesuffix(".weight")
        g_idx = np.arange(inputs) // (inputs if group == -1 else group)
        g_idx = np.random.default_rng(inputs).permutation(g_idx) if act_order else g_idx
        codes, zeros = rng.integers(0, 16, (outputs, inputs)), rng.integers(lowest_zero, 16, (g_idx.max() + 1, outputs))
        scales = rng.uniform(0.005, 0.02, zeros.shape).astype(np.float16)
        meant[name] = (scales[g_idx].astype(np.float32) * (codes.T - zeros[g_idx])).T.astype(np.float32)
        tensors[f"{module}.qweight"] = words(codes).T.astype(np.int32, order="C")
        tensors[f"{module}.qzeros"] = (words(zeros) - 0x11111111 * (version == "gptq")).astype(np.int32)
        tensors[f"{module}.scales"], tensors[f"{module}.g_idx"] = scales, g_idx.astype(np.int32)
        tensors[f"{module}.bias"] = np.zeros(outputs, np.float16)
    settings = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": group,
        "desc_act": act_order,
        "checkpoint_format": version,
        "meta": {"quantizer": ["gptqmodel:5.0"]},
    }
    return tensors, meant, settings


def write(folder, tensors, settings):
    return tiny.write(folder, tensors, **SIZES, quantization_config=settings)


@pytest.mark.parametrize(
    ("group", "act_order", "version"),
    [
        pytest.param(32, False, "gptq_v2", marks=pytest.mark.long),
        pytest.param(128, True, "gptq", marks=pytest.mark.slow),
        pytest.param(-1, False, "gptq", marks=pytest.mark.long),
    ],
)
def test_the_weights_are_exactly_those_that_the_checkpoint_stands_for(tmp_path, group, act_order, version):
    tensors, meant, settings = gptq_checkpoint(group, act_order, version)
    loaded = load(write(tmp_path, tensors, settings))
    assert (loaded.quant, loaded.recipe["method"]) == ("int4", "imported")
    block = loaded.model.blocks[1]
    for matrix, names in [
        (block.attention.qkv.matrix, ["self_attn.q", "self_attn.k", "self_attn.v"]),
        (block.mlp.down.matrix, ["mlp.down"]),
    ]:
        expected = np.concatenate([meant[f"model.layers.1.{name}_proj.weight"] for name in names])
        assert (matrix.form, (matrix.take(jnp.arange(len(expected))) == expected).all()) == ("int4", True)


@pytest.mark.slow
def test_an_import_with_activation_order_computes_its_model_and_can_be_saved(tmp_path, monkeypatch):
    tensors, meant, settings = gptq_checkpoint(64, act_order=True)
    folder, tokens = write(tmp_path / "hub", tensors, settings), tiny.tokens(16)
    samesay.model.save(load(folder), tmp_path / "saved")
    assert samesay.load(tmp_path / "saved").score([tokens]) == samesay.load(folder).score([tokens])
    monkeypatch.setenv("SAMESAY_KERNELS", "reference")  # these do not round the activations
    np.testing.assert_allclose(
        samesay.load(folder).score([tokens])[0], oracle.scores(meant, tiny.CONFIG | SIZES, tokens), atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group", "act_order"),
    [
        (32, False),
        pytest.param(128, False, marks=pytest.mark.long),
        (64, True),
        pytest.param(-1, False, marks=pytest.mark.long),
    ],
)
def test_an_import_computes_its_model_on_a_mesh(tmp_path, monkeypatch, group, act_order):
    monkeypatch.setenv("SAMESAY_KERNELS", "reference")
    tensors, meant, settings = gptq_checkpoint(group, act_order)
    folder, tokens, mesh = write(tmp_path, tensors, settings), tiny.tokens(4), Mesh(jax.devices()[:2], ("model",))
    expected = oracle.scores(meant, tiny.CONFIG | SIZES, tokens)
    np.testing.assert_allclose(samesay.load(folder, mesh=mesh).score([tokens])[0], expected, atol=1e-4)
    assert load(folder, mesh=mesh).recipe == load(folder).recipe


def test_an_old_autogptq_checkpoint_has_its_own_file_names_and_no_g_idx(tmp_path):
    tensors, meant, _ = gptq_checkpoint(lowest_zero=1)
    write(tmp_path, {name: x for name, x in tensors.items() if "g_idx" not in name}, None)
    tiny.write_json(tmp_path / "quantize_config.json", {"bits": 4, "group_size": 32})
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    matrix = load(tmp_path).model.blocks[0].mlp.down.matrix
    assert (matrix.take(jnp.arange(72)) == meant["model.layers.0.mlp.down_proj.weight"]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_method": "hqq"}, "quantised with 'hqq'"),
        ({"quant_method": None, "desc_act": None}, "quantised with 'an unnamed method'"),
        ({"rotation": "hadamard"}, "rotation is 'hadamard'"),
        ({"meta": None}, "has a zero point of 0"),
        ({"bits": 8}, "bits is 8"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ({"dynamic": {"+:.*": {"bits": 8}}}, "dynamic is"),
        ({"group_size": 64}, "qzeros has shape"),
    ],
)
def test_other_layouts_are_refused_by_name(tmp_path, changes, message):
    tensors, _, settings = gptq_checkpoint()
    with pytest.raises(CheckpointError, match=re.escape(message)):
        load(write(tmp_path, tensors, settings | changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{K}.scales"), f"lacks the tensor {K}.scales"),
        (lambda t: t[f"{Q}.g_idx"].fill(0), f"{Q}.g_idx does not give each group 32 inputs"),
    ],
)
def test_bad_tensors_are_named(tmp_path, change, message):
    tensors, _, settings = gptq_checkpoint()
    change(tensors)
    with pytest.raises(CheckpointError, match=re.escape(message)):
        load(write(tmp_path, tensors, settings))


def test_the_two_files_of_settings_are_both_read_and_must_agree(tmp_path):
    tensors, _, settings = gptq_checkpoint(version="gptq_v2")
    write(tmp_path, tensors, settings | {"checkpoint_format": None})
    tiny.write_json(tmp_path / "quantize_config.json", settings)
    assert load(tmp_path).recipe["layout"] == "gptq_v2"
    write(tmp_path, tensors, settings | {"checkpoint_format": "gptq"})
    with pytest.raises(CheckpointError, match="disagree on checkpoint_format"):
        load(tmp_path)
