"""gpt-oss with its experts in MXFP4, as it is published. tests/real compares it with transformers."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import samesay
from samesay import CheckpointError, InputError, Sampling
from samesay.lab import Gptq, Training, finetune, quantize
from samesay.lab.needs import needs
from samesay.lab.promise import Trial
from samesay.model import adapt, export, load, save, score, with_weights
from samesay.model.checkpoints.loading import Source
from samesay.model.files.folder import Files
from samesay.model.parameters import linears, parameters
from tests import families, tiny
from tests.kernels.helpers import assert_same_bits
from tests.model.test_export import assert_loads_as, assert_same_tensors, tensors_in
from tests.model.test_imported_formats import FIXTURES
from tests.model.test_sharding import mesh

SIZES = {"hidden_size": 96, "intermediate_size": 160}  # whole blocks, and no multiple of 64
SKIPPED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
SETTINGS = {"quant_method": "mxfp4", "modules_to_not_convert": SKIPPED}
DOWN, TOKENS = "model.layers.1.mlp.experts.down_proj", np.array([tiny.tokens(40)])
scores = jax.jit(score)


def pack(folder):
    """Gives a checkpoint's experts random codes and scales, and returns the tensors that those stand for."""
    rng, meant, tensors = np.random.default_rng(0), {}, load_file(folder / "model.safetensors")
    for name in sorted(name for name in tensors if name.endswith("_proj")):
        experts, inputs, outputs = tensors.pop(name).shape
        codes = rng.integers(0, 16, (experts, outputs, inputs // 32, 32), np.uint8)
        scales = rng.integers(120, 124, codes.shape[:3], np.uint8)
        tensors |= {f"{name}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
        levels, powers = codes.view(ml_dtypes.float4_e2m1fn), scales.view(ml_dtypes.float8_e8m0fnu)[..., None]
        meant[name] = (np.float32(levels) * np.float32(powers)).reshape(experts, outputs, inputs).swapaxes(1, 2).copy()
    tiny.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    configure(folder, SETTINGS)
    return meant


def configure(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    tiny.write_json(folder / "config.json", config | {"quantization_config": settings})


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A checkpoint in MXFP4, and one of the same weights in floats."""
    packed, plain = (families.write(tmp_path_factory.mktemp(name), "gpt_oss", **SIZES) for name in ("mxfp4", "floats"))
    tiny.save_file(tensors_in(plain) | pack(packed), plain / "model.safetensors")
    return packed, plain


def weights_in(folder):
    return Source(Files(folder, None)).weights(None, None)


def forms_of(model):
    block = model.blocks[0]
    return [x.matrix.form for x in (block.mlp.gate_up, block.mlp.down, block.mlp.router, block.attention.qkv)]


def test_every_weight_is_the_one_that_its_code_stands_for(twins, recwarn):
    packed, plain = ([x.read(slot) for _, slot in parameters(x.empty)] for x in map(weights_in, twins))
    assert_same_bits(packed, plain)
    assert not list(recwarn)


def test_info_counts_the_experts_at_four_and_a_quarter_bits_whatever_the_quant(twins, tmp_path):
    packed, plain = (needs(folder, dtype="bfloat16") for folder in twins)
    experts = 2 * 5 * 3 * 96 * 160
    saved = {"stored": 16, "int8": 8.25, "int4": 4.75, "nf4": 4.25}
    assert {x: plain.weights[x] - size for x, size in packed.weights.items()} == {
        x: experts * (bits - 4.25) / 8 for x, bits in saved.items()
    }
    assert packed.recipe == {"format": None, "bits": 4, "group": 32, "method": "imported", "layout": "mxfp4"}
    configure(families.write(tmp_path, "gpt_oss", **SIZES), SETTINGS | {"modules_to_not_convert": ["*.1.mlp"]})
    assert needs(tmp_path, dtype="bfloat16").weights["stored"] == packed.weights["stored"] + experts * 11.75 / 16


def test_info_gives_the_size_of_gpt_oss_20b_from_its_config(tmp_path):
    config = {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880}
    config |= {"num_hidden_layers": 24, "num_attention_heads": 64, "num_local_experts": 32}
    tiny.write_json(tiny.write(tmp_path, {}) / "config.json", config | {"quantization_config": SETTINGS})
    found = needs(tmp_path)
    sizes = [round(found.weights[name] / 1e9, 1) for name in ("stored", "int8")]
    assert (found.parameters, sizes, found.context) == (20_914_757_184, [13.8, 12.0], 131072)


def test_what_cannot_be_held_or_does_not_fit_is_refused_by_name(tmp_path):
    pack(families.write(tmp_path, "gpt_oss", **SIZES))
    whole = load_file(tmp_path / "model.safetensors")
    blocks, scales = f"{DOWN}_blocks", f"{DOWN}_scales"
    for changes, cause in (
        ({scales: np.full_like(whole[scales], 253)}, "down_proj_scales has the scale 253, but only those up to 252"),
        ({scales: whole[scales].astype(np.float32)}, "is F32, not one of U8"),
        ({blocks: whole[blocks][..., :8].copy()}, r"has shape \(96, 5, 8\), but the config implies \(96, 5, 16\)"),
        ({scales: None}, r"lacks the tensor .*down_proj\.scales"),
    ):
        tiny.save_file(
            {name: x for name, x in (whole | changes).items() if x is not None}, tmp_path / "model.safetensors"
        )
        with pytest.raises(CheckpointError, match=cause):
            (weights := weights_in(tmp_path)).read(weights.empty.blocks[1].mlp.down.matrix)
    with pytest.raises(CheckpointError, match="mxfp4 is supported only for experts"):
        weights_in(tiny.write(tmp_path, {}, quantization_config=SETTINGS))


@pytest.mark.slow
def test_its_codes_are_kept_beside_a_quant_and_come_back_from_a_checkpoint_and_an_export(twins, tmp_path):
    loaded = load(twins[0], quant="int8")
    assert (forms_of(loaded.model), loaded.recipe["source"]["layout"]) == (["mxfp4", "mxfp4", "dense", "int8"], "mxfp4")
    save(loaded, tmp_path / "saved")
    export(loaded, tmp_path / "exported", layout="widened")
    for name in ("saved", "exported"):
        assert_loads_as(tmp_path / name, loaded)
    assert_same_bits(*(tensors_in(folder)[DOWN] for folder in (tmp_path / "exported", twins[1])))


@pytest.mark.long
def test_as_stored_it_is_exported_as_its_floats_and_every_way_to_quantise_spares_its_experts(twins, tmp_path):
    loaded = load(twins[0])
    assert (forms_of(loaded.model), loaded.quant) == (["mxfp4", "mxfp4", "dense", "dense"], None)
    export(loaded, tmp_path / "exported", layout="widened")
    assert_same_tensors(tensors_in(tmp_path / "exported"), tensors_in(twins[1]))
    save(loaded, tmp_path / "saved")
    rounded = load(twins[0], quant="nf4")
    for name in ("exported", "saved"):
        assert_loads_as(tmp_path / name, loaded)
        assert load(tmp_path / name, quant="nf4").fingerprint == rounded.fingerprint
    assert_same_bits(jax.tree.leaves(samesay.model.quantize(loaded.model, "nf4")), jax.tree.leaves(rounded.model))
    assert with_weights(rounded, loaded.model).fingerprint == rounded.fingerprint
    with pytest.raises(InputError, match="mxfp4 of its checkpoint"):
        with_weights(loaded, load(twins[1]).model)


@pytest.mark.long
def test_gptq_spares_them_too(twins, pytestconfig):
    text = (pytestconfig.rootpath / "LICENSE").read_text()
    solved = quantize(twins[0], gptq=Gptq(text=text, window=32, windows=8))
    assert (forms_of(solved.model), solved.recipe["method"]) == (["mxfp4", "mxfp4", "dense", "int4"], "gptq")


@pytest.mark.slow
@pytest.mark.parametrize("devices", [pytest.param(2, marks=pytest.mark.long), 4])
def test_a_mesh_gives_the_bits_of_one_device(twins, devices):
    one, spread = load(twins[0]), load(twins[0], mesh=mesh(devices))
    assert (spread.fingerprint, forms_of(spread.model)) == (one.fingerprint, forms_of(one.model))
    assert_same_bits(scores(spread.model, TOKENS), scores(one.model, TOKENS))


@pytest.mark.long
def test_without_invariance_a_mesh_cuts_the_experts_between_blocks(twins):
    spread = load(twins[0], mesh=mesh(2), invariant=False).model
    assert {x.matrix.share.kind for x in linears(spread) if x.matrix.form == "mxfp4"} == {"inputs", "outputs"}
    assert np.median(np.abs(scores(spread, TOKENS) - scores(load(twins[0]).model, TOKENS))) < 1e-3


@pytest.mark.long
def test_kernels_that_round_no_input_give_the_scores_and_gradients_of_its_floats(twins, monkeypatch):
    monkeypatch.setenv("SAMESAY_KERNELS", "reference")
    packed, plain = (load(folder).model for folder in twins)
    adapter = families.random_adapter(plain, rank=2, targets=["o_proj", "experts", "router"])
    both = jax.jit(jax.value_and_grad(lambda adapter, model: score(adapt(model, adapter), TOKENS).mean()))
    for found, expected in zip(*(jax.tree.leaves(both(adapter, x)) for x in (packed, plain)), strict=True):
        assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.long
@pytest.mark.parametrize(("options", "kv_quant"), [({}, None), ({"dtype": "bfloat16", "quant": "int8"}, "int8")])
def test_the_promises_cases_hold(twins, options, kv_quant):
    findings = list(Trial(load(twins[0], **options), kv_quant=kv_quant).findings())
    assert (len(findings), [finding for finding in findings if not finding.held]) == (18, [])


@pytest.mark.long
def test_an_adapter_that_is_trained_over_it_lowers_the_loss_and_is_served(twins, tmp_path):
    data = FIXTURES / "run-v2-padded" / "data.jsonl"
    training = Training(rank=2, steps=8, learning_rate=0.03, targets=("q_proj", "experts"))
    trained = finetune(twins[0], data, tmp_path / "run", training, held_out=data)
    assert trained.loss_after < trained.loss_before
    with samesay.load(twins[0], num_pages=16, max_step_tokens=4) as engine:
        engine.load_adapter("tuned", trained.adapter)
        plain, tuned = (Sampling(seed=1, max_tokens=4, ignore_eos=True, adapter=name) for name in (None, "tuned"))
        together = engine.generate([[5, 6, 7]] * 2, [plain, tuned])
        assert together == [engine.generate([[5, 6, 7]], sampling)[0] for sampling in (plain, tuned)]
        assert together[0].logprobs != together[1].logprobs
