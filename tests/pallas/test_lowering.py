"""Programs of real shapes, lowered for chips that are not there."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from samesay.cache import Span, make_batch
from samesay.kernels.gpu import Gpu
from samesay.kernels.quantised import IMPORTED
from samesay.kernels.tpu import Tpu
from samesay.lab import Gptq
from samesay.lab.calibration.solving import aim_and_moments, by_halves
from samesay.lab.chip.cases import MODELS
from samesay.model import Adapter, adapt, score
from samesay.model.parallel.sharding import on_mesh
from samesay.model.parameters import is_matrix
from samesay.quant import gptq
from tests.pallas.abstract import (
    A4B,
    DEEPSEEK,
    E2B,
    GPT_OSS,
    HYBRIDS,
    abstract_model,
    shaped,
    traced_products,
    traced_step,
)

pytestmark = [pytest.mark.pallas, pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")]
CONFIG = MODELS["8B"] | {"num_hidden_layers": 2}


@dataclasses.dataclass(frozen=True)
class Chip:
    kind: type
    device_kind: str
    num_cores: int | None
    platform: str
    target: str
    call: str

    def mesh(self, devices):
        device = AbstractDevice(**{x.name: getattr(self, x.name) for x in dataclasses.fields(AbstractDevice)})
        return AbstractMesh((devices,), ("model",), (jax.sharding.AxisType.Auto,), abstract_device=device)

    def lowered(self, traced):
        return traced.lower(lowering_platforms=(self.target,)).as_text()


chips = pytest.mark.parametrize(
    "chip",
    [
        Chip(Gpu, "NVIDIA H100", None, "gpu", "cuda", "triton"),
        Chip(Tpu, "TPU v6 lite", 1, "tpu", "tpu", "tpu_custom_call"),
    ],
    ids=["gpu", "tpu"],
)


@chips
@pytest.mark.parametrize(
    ("program", "quant", "kv_quant", "tokens"),
    [
        pytest.param("step", None, None, 1, marks=pytest.mark.long),
        ("step", "int4", "int8", 512),
        ("draft", "nf4", None, 64),
        pytest.param("verify", "int8", None, 32, marks=pytest.mark.long),
    ],
)
def test_the_engines_programs_lower(monkeypatch, chip, program, quant, kv_quant, tokens):
    model = abstract_model(monkeypatch, CONFIG, chip.kind("bfloat16"), mesh := chip.mesh(4), quant)
    with jax.sharding.use_abstract_mesh(mesh):
        assert chip.lowered(traced_step(model, tokens, kv_quant, program)[0]).count(chip.call) >= 9


@chips
@pytest.mark.long
@pytest.mark.parametrize(
    ("program", "kv_quant", "tokens"),
    [("step", "int4", 1), ("step", "int3", 512), ("evict", "int3", 8), ("balance", "int4", 8)],
)
def test_the_programs_of_a_packed_cache_lower(monkeypatch, chip, program, kv_quant, tokens):
    model = abstract_model(
        monkeypatch, CONFIG | {"num_hidden_layers": 1}, chip.kind("bfloat16"), mesh := chip.mesh(2), None
    )
    with jax.sharding.use_abstract_mesh(mesh):
        text = chip.lowered(traced_step(model, tokens, kv_quant, program)[0])
    assert chip.call in text


@chips
@pytest.mark.parametrize(
    ("name", "program", "devices", "tokens"),
    [
        ("Qwen3-Next", "step", 1, 512),
        pytest.param("Qwen3.5-0.8B", "step", 1, 1, marks=pytest.mark.long),
        pytest.param("Qwen3-Next", "verify", 4, 32, marks=pytest.mark.long),
    ],
)
def test_a_step_with_recurrent_layers_lowers(monkeypatch, chip, name, program, devices, tokens):
    model = abstract_model(monkeypatch, HYBRIDS[name], chip.kind("bfloat16"), mesh := chip.mesh(devices), None)
    with jax.sharding.use_abstract_mesh(mesh):
        text = chip.lowered(traced_step(model, tokens, None, program)[0])
    assert any(chip.call in line and '"delta_rule"' in line for line in text.splitlines())


@chips
@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "devices", "quant", "kv_quant", "tokens"),
    [(E2B, 1, "int4", "int8", 512), (A4B, 4, None, None, 1)],
    ids=["shared keys", "experts"],
)
def test_gemma_4s_step_lowers_with_heads_of_256_and_512(monkeypatch, chip, config, devices, quant, kv_quant, tokens):
    model = abstract_model(monkeypatch, config, chip.kind("bfloat16"), mesh := chip.mesh(devices), quant)
    assert [sizes.width for sizes in model.config.head_sizes] == [256, 512]
    with jax.sharding.use_abstract_mesh(mesh):
        assert chip.lowered(traced_step(model, tokens, kv_quant)[0]).count(chip.call) >= 18


@chips
@pytest.mark.long
@pytest.mark.parametrize(("devices", "quant", "kv_quant", "tokens"), [(1, None, None, 1), (4, "int8", "int8", 512)])
def test_gpt_oss_20bs_step_lowers_with_its_experts_in_mxfp4(monkeypatch, chip, devices, quant, kv_quant, tokens):
    model = abstract_model(monkeypatch, GPT_OSS, chip.kind("bfloat16"), mesh := chip.mesh(devices), quant, mxfp4=True)
    with jax.sharding.use_abstract_mesh(mesh):
        text = chip.lowered(traced_step(model, tokens, kv_quant)[0])
    assert text.count(chip.call) >= 18
    assert "matmul_mxfp4" in text


@chips
@pytest.mark.long
def test_a_step_lowers_at_deepseek_v3s_sizes(monkeypatch, chip):
    model = abstract_model(monkeypatch, DEEPSEEK, chip.kind("bfloat16"), mesh := chip.mesh(4), "int8")
    with jax.sharding.use_abstract_mesh(mesh):
        assert chip.lowered(traced_step(model, 64, None, "step")[0]).count(chip.call) >= 20


@chips
@pytest.mark.long
@pytest.mark.parametrize("form", sorted(IMPORTED))
def test_products_with_the_imported_formats_lower(chip, form):
    with jax.sharding.use_abstract_mesh(mesh := chip.mesh(1)):
        assert chip.lowered(traced_products(chip.kind("bfloat16"), form, mesh, 16)).count(chip.call) >= 2


@chips
@pytest.mark.parametrize(
    "quant",
    [pytest.param(None, marks=pytest.mark.long), "nf4"],
    ids=["every weight", "an adapter on quantised experts"],
)
def test_the_backward_pass_lowers(monkeypatch, chip, quant):
    experts = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2} if quant else {}
    model = abstract_model(monkeypatch, CONFIG | experts, chip.kind("bfloat16"), mesh := chip.mesh(2), quant)
    targets = ["q_proj", "experts"]
    learned = jax.eval_shape(lambda: Adapter.new(model, jax.random.key(0), targets=targets)) if quant else model

    def loss(learned, model, tokens):
        return score(adapt(model, learned) if quant else learned, tokens).mean()

    with jax.sharding.use_abstract_mesh(mesh):
        text = chip.lowered(jax.jit(jax.grad(loss)).trace(learned, model, shaped((2, 1024), np.int32, mesh)))
    assert text.count(chip.call) >= 9
    assert "dot_general" in text  # only the gradient has products of XLA's own


@chips
def test_gptqs_calibration_lowers(monkeypatch, chip):
    """One block over all the windows. It runs an operation at a time, and here those are traced together."""
    model = abstract_model(monkeypatch, CONFIG, chip.kind("bfloat16"), mesh := chip.mesh(1), None)
    width = Gptq.window // 16
    batch = make_batch([Span([0] * Gptq.window, 0, range(i * width, (i + 1) * width), 0) for i in range(Gptq.windows)])

    def calibrate(model, _, batch):
        def pending(matrix):
            def multiply(kernels, x, _, residual=None):
                aimed = aim_and_moments(jnp.zeros(matrix.shape, jnp.float32), x, residual, Gptq.window, True)
                solved, _ = gptq.solve(*aimed, bits=4, damping=Gptq.damping, act_order=True)
                return by_halves(kernels, (solved.laid_out(kernels.layout), matrix), x, residual)

            return types.SimpleNamespace(multiply=multiply) if is_matrix(matrix) else matrix

        step, shapes = model.step_of(batch), model.page_shapes(model.specs[0], Gptq.windows * width, 16, None)
        pages = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        block = jax.tree.map(pending, model.blocks[0], is_leaf=is_matrix)
        return block(model.embed(batch.tokens, step), pages, step)[0], None

    with jax.sharding.use_abstract_mesh(mesh):
        text = chip.lowered(jax.jit(lambda model, batch: on_mesh(calibrate, model, None, batch)).trace(model, batch))
    assert text.count(chip.call) >= 9
