import dataclasses
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

import samesay
from samesay import Sampling
from samesay.kernels import accelerated, backend
from samesay.kernels.gpu import Gpu
from samesay.kernels.interface import Needs
from samesay.kernels.tpu import Tpu
from samesay.lab.chip.cases import MODELS
from samesay.serving.engine import Engine
from samesay.serving.limits import Wishes
from tests import families, oracle, tiny
from tests.pallas.abstract import abstract_model, traced_step

SAMPLING = Sampling(temperature=0.9, top_p=0.9, seed=3, max_tokens=6, ignore_eos=True, top_logprobs=2)
CONFIG = tiny.CONFIG | tiny.WIDE


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("wide"), **tiny.WIDE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices", "dtype", "most"),
    [("gpu-interpreted", 2, "float32", 1e-4), ("tpu-interpreted", None, "bfloat16", 0.1)],
)
def test_a_model_generates_through_the_kernels_and_keeps_its_bits(wide, monkeypatch, name, devices, dtype, most):
    native = samesay.load(wide, dtype=dtype)
    monkeypatch.setenv("SAMESAY_KERNELS", name)
    mesh = devices and Mesh(jax.devices()[:devices], ("model",))
    pretrained, prompt = samesay.model.load(wide, dtype=dtype, mesh=mesh), tiny.tokens(70)
    with Engine(pretrained, Wishes(num_pages=16, max_step_tokens=256, overlap=True)) as engine:
        [reply] = engine.generate([prompt], SAMPLING)
        assert reply.record["setup"]["kernels"] == name
        scored, _ = engine.score([prompt + reply.tokens, tiny.tokens(30, 1)])
        assert scored[69:] == reply.logprobs
        [evicting] = engine.generate([prompt], dataclasses.replace(SAMPLING, kv_budget=72))
        assert (evicting.logprobs[:3], engine.stats().evictions) == (reply.logprobs[:3], 1)
        assert evicting.finish_reason == "length"
    np.testing.assert_allclose(scored, native.score([prompt + reply.tokens])[0], atol=most)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpu-interpreted", "tpu-interpreted"])
def test_experts_and_an_adapter_go_through_the_kernels_and_have_gradients(tmp_path, monkeypatch, name):
    folder = families.write(tmp_path, "qwen3_moe", head_dim=64, num_hidden_layers=1, mlp_only_layers=[])
    native, tokens = samesay.model.load(folder).model, np.array([tiny.tokens(20)])
    monkeypatch.setenv("SAMESAY_KERNELS", name)
    adapter = families.random_adapter(native, rank=2)
    both = jax.jit(
        jax.value_and_grad(
            lambda adapter, model: samesay.model.score(samesay.model.adapt(model, adapter), tokens).mean()
        )
    )
    chex.assert_trees_all_close(both(adapter, samesay.model.load(folder).model), both(adapter, native), atol=1e-4)


@pytest.mark.slow
def test_the_record_says_when_the_promise_was_given_up(wide, monkeypatch):
    assert "invariant" not in samesay.load(wide, invariant=False).generate([[5]], SAMPLING)[0].record["setup"]
    monkeypatch.setenv("SAMESAY_KERNELS", "gpu-interpreted")
    engine = samesay.load(wide, invariant=False, mesh=Mesh(jax.devices()[:2], ("model",)))
    [reply] = engine.generate([[5]], SAMPLING)
    assert reply.record["setup"]["invariant"] is False
    np.testing.assert_allclose(
        reply.logprobs, oracle.scores(tiny.weights(**tiny.WIDE), CONFIG, [5, *reply.tokens]), atol=1e-4
    )
    with pytest.raises(samesay.ReplayError, match="with invariant=False, they depend on the batch"):
        engine.replay(reply.record | {"outcome": "0" * 32})


@pytest.mark.pallas
@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize(("quant", "kv_quant", "tokens"), [(None, None, 1), ("int4", "int8", 512), ("nf4", None, 64)])
@pytest.mark.parametrize(
    ("kind", "chip", "target", "call"),
    [
        (Gpu, {"device_kind": "NVIDIA H100", "num_cores": None, "platform": "gpu"}, "cuda", "triton"),
        (Tpu, {"device_kind": "TPU v6 lite", "num_cores": 1, "platform": "tpu"}, "tpu", "tpu_custom_call"),
    ],
    ids=["gpu", "tpu"],
)
def test_the_whole_step_lowers_for_a_chip(monkeypatch, kind, chip, target, call, quant, kv_quant, tokens):
    device = AbstractDevice(**{field.name: chip[field.name] for field in dataclasses.fields(AbstractDevice)})
    mesh = AbstractMesh((4,), ("model",), (jax.sharding.AxisType.Auto,), abstract_device=device)
    model = abstract_model(monkeypatch, MODELS["8B"] | {"num_hidden_layers": 2}, kind("bfloat16"), mesh, quant)
    with jax.sharding.use_abstract_mesh(mesh):
        text = traced_step(model, tokens, kv_quant)[0].lower(lowering_platforms=(target,)).as_text()
    assert text.count(call) >= 9


@pytest.mark.parametrize(
    ("platform", "kind", "capability", "expected"),
    [
        ("gpu", "NVIDIA H100 80GB HBM3", "9.0", Gpu("bfloat16", shared_bytes=227 << 10)),
        ("gpu", "NVIDIA L4", "8.9", Gpu("bfloat16")),
        ("tpu", "TPU v5 lite", None, Tpu("bfloat16")),
        ("tpu", "TPU7x", None, Tpu("bfloat16")),
        ("gpu", "Tesla T4", "7.5", None),
        ("gpu", "AMD Instinct MI300X", "gfx942", None),
        ("tpu", "TPU v4", None, None),
        ("METAL", "Apple M2", None, None),
    ],
)
def test_the_backend_is_chosen_from_the_device(monkeypatch, platform, kind, capability, expected):
    device = types.SimpleNamespace(platform=platform, device_kind=kind, compute_capability=capability)
    monkeypatch.setattr(accelerated, "faults", lambda *_: {})
    if expected:
        assert backend.choose(device, Needs("bfloat16", 32, 8, 128)) == accelerated.Accelerated(expected)
    else:
        with pytest.warns(RuntimeWarning, match=f"running on its reference kernels.*and this is {kind}"):
            assert backend.choose(device, Needs("bfloat16", 32, 8, 128)).name == "reference"


@pytest.mark.slow
def test_a_shape_that_is_not_covered_takes_the_reference_and_says_so(folder, monkeypatch):
    monkeypatch.setenv("SAMESAY_KERNELS", "tpu-interpreted")
    with pytest.warns(RuntimeWarning) as caught:
        engine = samesay.load(folder, dtype="float16", quant="int8")
    assert "reference for attention and row operations and dense matmul" in str(caught[0].message)
    [reply] = engine.generate([[5]], SAMPLING)
    assert reply.record["setup"]["kernels"] == "tpu-interpreted (reference attention, dense matmul, row operations)"
    np.testing.assert_allclose(reply.logprobs, oracle.scores(tiny.weights(), tiny.CONFIG, [5, *reply.tokens]), atol=0.2)


@dataclasses.dataclass(frozen=True)
class Faulty(Gpu):
    """One kernel does not compile, one is wrong, one gives NaN, and one depends on its batch."""

    def matmul(self, x, weights, live, residual=None):
        if weights.form == "nf4":
            raise ValueError("out of shared memory")
        off = {"dense": 1, "int8": 1.02, "int4": jnp.nan}[weights.form]
        return super().matmul(x, weights, live, residual) * off

    def rotate(self, x, *others):
        return super().rotate(x, *others) * (1 + 2.0**-23 * (len(x) > 1))


@pytest.mark.slow
def test_a_kernel_that_fails_its_probe_is_replaced_and_the_others_stay(monkeypatch):
    monkeypatch.setattr(accelerated, "for_chip", lambda _, dtype: Faulty(dtype, interpret=True))
    real = accelerated.faults
    monkeypatch.setattr(accelerated, "faults", lambda fast, needs, _: real(fast, needs, jax.devices()[0]))
    with pytest.warns(RuntimeWarning) as caught:
        kernels = backend.choose(types.SimpleNamespace(platform="gpu"), Needs("bfloat16", 4, 2, 64))
    assert kernels.replaced == ("int4 matmul", "int8 matmul", "nf4 matmul", "row operations")
    causes = [
        "reference is 0.02",
        "reference is nan",
        "ValueError: out of shared memory",
        "depend on the rows beside it",
    ]
    assert [cause in str(warning.message) for cause, warning in zip(causes, caught, strict=True)] == [True] * 4
