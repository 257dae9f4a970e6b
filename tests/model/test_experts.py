"""What a family can make of `Experts`, and experts that a checkpoint has in one tensor."""

import collections
import math
import tracemalloc

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from safetensors.numpy import load_file

from samesay import CheckpointError, InputError
from samesay.model import activations, adapt, export, load, save, score
from samesay.model import families as registry
from samesay.model.checkpoints.loading import Source
from samesay.model.files.folder import Files
from samesay.model.layers import MLP, Experts, Fused, Router, Routing, SharedExpert
from tests import families, tiny
from tests.kernels.test_definition import audit

MIXTURE, TOKENS = "model.layers.1.mlp", np.array([tiny.tokens(12)])


class Composed(registry.qwen.Qwen3Moe):
    """A family with every option at once."""

    @staticmethod
    def mlp(config, layer, block):
        name, routing = f"{block}.mlp", Routing(config.experts_used, normalised=True, sigmoid=True)
        if layer in config.dense_layers:
            return MLP.named(config, name)
        return Experts(
            config,
            name,
            router=Router(config, f"{name}.router", routing, bias=True, selection_bias=f"{name}.merits", scale=2.5),
            activation="glu",
            bias=True,
            shared=SharedExpert(config, MLP.named(config, f"{name}.shared", width=21), f"{name}.shared_gate"),
            fused=Fused(transposed=True, interleaved=True),
        )


@pytest.fixture
def composed(tmp_path, monkeypatch):
    monkeypatch.setitem(registry._FAMILIES, "qwen3_moe", Composed)
    return families.write(tmp_path / "model", "qwen3_moe")


def mixture_in_numpy(tensors, x):
    def of(name):
        return np.float64(tensors[f"{MIXTURE}.{name}"])

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    gate, up = (of(f"shared.{part}_proj.weight") @ x for part in ("gate", "up"))
    y = sigmoid(of("shared_gate.weight") @ x) * (of("shared.down_proj.weight") @ (gate * sigmoid(gate) * up))
    scores = sigmoid(of("router.weight") @ x + of("router.bias"))
    for expert in (chosen := np.argsort(-scores - of("merits"))[:3]):
        wide = x @ of("experts.gate_up_proj")[expert] + of("experts.gate_up_proj_bias")[expert]
        own = (sigmoid(wide[0::2]) * wide[1::2]) @ of("experts.down_proj")[expert]
        y += 2.5 * scores[expert] / scores[chosen].sum() * (own + of("experts.down_proj_bias")[expert])
    return y


@pytest.mark.slow
def test_a_mixture_with_every_option_computes_what_they_say(composed):
    found, tensors = jax.jit(activations)(load(composed).model, TOKENS), load_file(composed / "model.safetensors")
    stream = np.float64(found.residual[1][0] + found.attention[1][0])
    normed = stream / np.sqrt((stream**2).mean(axis=1, keepdims=True) + tiny.CONFIG["rms_norm_eps"])
    expected = [
        mixture_in_numpy(tensors, x) for x in normed * tensors["model.layers.1.post_attention_layernorm.weight"]
    ]
    np.testing.assert_allclose(found.mlp[1][0], expected, atol=2e-5)


def operations(jaxpr):
    for step in jaxpr.eqns:
        inner = list(jaxprs_in_params(step.params))
        yield from (x for own in inner for x in operations(own)) if inner else [step]


@pytest.mark.slow
def test_xla_is_left_no_product_in_a_sum_and_no_work_on_every_experts_parameters(composed):
    families.write(composed, "qwen3_moe", num_experts=101)
    jaxpr = jax.make_jaxpr(activations)(load(composed).model, TOKENS[:, :2]).jaxpr
    audit(jaxpr, [False] * len(jaxpr.invars), found := collections.Counter())
    assert (found["mul"] > 0, found["a product in a sum"]) == (True, 0)
    least = 101 * tiny.CONFIG["hidden_size"]  # values in the smallest parameter that every expert has a part of
    sizes = {step: [math.prod(x.aval.shape) for x in step.outvars] for step in operations(jaxpr)}
    large = {step.primitive.name for step, own in sizes.items() if any(x >= least and x % 101 == 0 for x in own)}
    assert "reshape" in large
    assert large <= {"reshape", "stop_gradient"}  # which move nothing


@pytest.mark.long
@pytest.mark.parametrize(("devices", "quant", "invariant"), [(3, "int4", True), (2, None, False)])
def test_it_has_the_scores_of_one_device_on_a_mesh(composed, devices, quant, invariant):
    sharded = load(composed, quant=quant, mesh=jax.make_mesh((devices,), ("model",)), invariant=invariant)
    found, expected = (jax.jit(score)(x.model, TOKENS) for x in (sharded, load(composed, quant=quant)))
    np.testing.assert_allclose(found, expected, rtol=0, atol=0 if invariant else 1e-4)


@pytest.mark.long
def test_it_is_exported_as_it_was_stored_and_keeps_its_fingerprint(composed, tmp_path):
    export(load(composed), tmp_path / "plain")
    np.testing.assert_equal(*(load_file(x / "model.safetensors") for x in (tmp_path / "plain", composed)))
    export(rounded := load(composed, quant="int4"), tmp_path / "widened", layout="widened")
    save(rounded, tmp_path / "saved")
    assert {load(tmp_path / name).fingerprint for name in ("widened", "saved")} == {rounded.fingerprint}
    with pytest.raises(InputError, match="export it widened"):
        export(rounded, tmp_path / "packed", layout="gptq")


def fuse(tensors, count=7):
    """Replaces the tensors of each expert with the two that transformers holds in memory."""
    for stack, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        experts = [[tensors.pop(f"{MIXTURE}.experts.{i}.{part}.weight") for part in parts] for i in range(count)]
        tensors[f"{MIXTURE}.experts.{stack}"] = np.stack([np.concatenate(own) for own in experts])
    return tensors


def weights_in(folder, tensors=None):
    if tensors:
        tiny.save_file(tensors, folder / "model.safetensors")
    return Source(Files(folder, None)).weights(None, None)


def test_fused_experts_are_read_as_separate_ones_are_and_in_no_more_memory(tmp_path, recwarn):
    def read(weights):
        tracemalloc.start()
        mlp = weights.empty.blocks[1].mlp
        values, peak = [weights.read(x.matrix) for x in (mlp.gate_up, mlp.down)], tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return values, peak

    expected, most = read(weights_in(folder := families.write(tmp_path, "qwen3_moe")))
    found, peak = read(weights_in(folder, fuse(load_file(folder / "model.safetensors"))))
    np.testing.assert_equal(found, expected)
    assert (peak < 1.05 * most, list(recwarn)) == (True, [])


def test_fused_experts_that_do_not_fit_are_refused(tmp_path):
    apart = load_file(families.write(tmp_path, "qwen3_moe") / "model.safetensors")
    fused, down = fuse(dict(apart)), f"{MIXTURE}.experts.down_proj"
    for changes, cause in (
        ({down: fused[down][:6]}, r"down_proj has shape \(6, 72, 150\), but the config has 7 experts"),
        ({down: fused[down].swapaxes(1, 2).copy()}, r"has shape \(150, 72\), but the config implies \(72, 150\)"),
        (apart, r"experts\.0\.down_proj\.weight twice"),
    ):
        with pytest.raises(CheckpointError, match=cause):
            weights_in(tmp_path, fused | changes)


@pytest.mark.long
@pytest.mark.parametrize(("family", "devices"), [("qwen3_next", 2), ("qwen3_5_moe_text", 4)])
def test_a_hybrid_with_an_adapter_on_everything_has_one_devices_bits_on_a_mesh(tmp_path, family, devices):
    folder, mesh = families.write(tmp_path, family), jax.make_mesh((devices,), ("model",))
    models = [load(folder, quant="int4", mesh=own).model for own in (None, mesh)]
    usual = families.random_adapter(models[0], rank=2).weights
    adapter = families.random_adapter(models[0], rank=2, targets=[*usual, "experts", "gate"])
    assert f"{MIXTURE}.shared_expert_gate" in usual
    alone, sharded = (jax.jit(lambda x, y: score(adapt(x, y), TOKENS))(model, adapter) for model in models)
    assert alone.tolist() == sharded.tolist()
