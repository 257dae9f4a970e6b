"""Which of an adapter's tensors apply, and adapters on experts, beside PEFT."""

import dataclasses
import json
import random
import re
import warnings

import jax
import numpy as np
import pytest

from samesay import CheckpointError
from samesay.model import Adapter, adapt, export, load, logits, merge, score
from samesay.model.files.fields import Fields
from samesay.model.lora import settings
from tests import families, tiny
from tests.model.lora import files
from tests.real.test_export import opened
from tests.real.test_families import TOKENS, saved, their_logits

pytestmark = pytest.mark.real
long = pytest.mark.long
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
REFUSED = """alora_invocation_tokens arrow_config kasa_config layer_replication lora_bias modules_to_save
    monteclora_config trainable_token_indices use_bdlora use_dora use_qalora velora_config"""
forward = jax.jit(logits)


def by_peft(folder, case, adapter):
    import peft

    return their_logits(peft.PeftModel.from_pretrained(saved(folder, case), adapter)).detach().numpy()


def made_by_peft(folder, case, **options):
    import peft

    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    (theirs := peft.get_peft_model(saved(folder, case), config).eval()).save_pretrained(folder / "adapter")
    return theirs


def assert_gives(folder, case, expected):
    """The adapter in `folder` gives these logits: beside the weights, merged, and in PEFT once it is saved again."""
    model, adapter = load(folder).model, Adapter.load(folder / "adapter")
    assert np.abs(their_logits(saved(folder, case)).detach().numpy() - expected).max() > 0.01
    for changed in (adapt(model, adapter), merge(model, adapter)):
        print(f"{case}: {(error := np.abs(forward(changed, TOKENS) - expected).max()):.1e}")
        assert error < 1e-4
    adapter.save(folder / "ours")
    np.testing.assert_allclose(by_peft(folder, case, folder / "ours"), expected, atol=1e-4)


def test_every_field_of_its_config_is_read_or_harmless_or_refused():
    import peft

    names = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert names - settings.READ - settings.HARMLESS == set(REFUSED.split())
    for name in REFUSED.split():
        with pytest.raises(CheckpointError, match=f"{name} is"):
            settings.Settings(Fields({name: [1]}, "config"))


@pytest.mark.parametrize("cases", [25, pytest.param(300, marks=long)])
def test_targets_are_the_modules_that_it_finds(cases):
    import peft
    from peft.tuners.tuners_utils import check_target_module_exists

    rng, ends = random.Random(0), ["attn.q_proj", "attn.kq_proj", "mlp.experts.1.w1", "mlp.experts.12.w1"]
    names = [f"{top}.{i}.{end}" for top in ("model.layers", "layers", "a.tower.h") for i in (0, 1, 12) for end in ends]
    words = ["q_proj", "w1", "1.w1", "2.attn.q_proj", "proj", "attn", "", *rng.sample(names, 4)]
    patterns = [".*q_proj", "q_proj", r".*\.1\..*", r"(?i).*W1", r"^(?!.*tower).*", r"layers.*|.*\.12\.w1", ""]
    for _ in range(cases):
        options = {"target_modules": rng.choice([rng.sample(words, 3)] * 2 + [rng.choice(patterns)])}
        options["exclude_modules"] = rng.choice([None, rng.sample(words, 1), rng.choice(patterns)])
        if isinstance(options["target_modules"], list):
            options["layers_to_transform"] = rng.choice([[], 0, 1, [1, 12]])
            options["layers_pattern"] = rng.choice([None, [], "", "layers", "experts", ["h", "exp.*s"], "h|layers"])
        config = peft.LoraConfig(**options)
        expected = {name for name in names if check_target_module_exists(config, name)}
        assert settings.Settings(Fields(options, "config")).modules(names) == expected, options


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("qwen3_moe", {"target_modules": "all-linear", "use_rslora": True}),
        pytest.param("mixtral", {"target_modules": ["w1", "w2", "w3", "gate", "q_proj"]}, marks=long),
        pytest.param("gpt_oss", {"target_modules": "all-linear", "target_parameters": STACKS}, marks=long),
        pytest.param("gpt_oss", {"target_parameters": ["router.weight", STACKS[0]]}, marks=long),
        pytest.param("mixtral", {"target_modules": [], "target_parameters": STACKS[:1]}, marks=long),
        pytest.param("qwen3_moe", {"target_parameters": [STACKS[1], "gate.weight", "o_proj.weight"]}, marks=long),
        pytest.param(
            "mixtral",
            {"target_parameters": [f"1.mlp.{STACKS[0]}", STACKS[1]], "rank_pattern": {f"0.mlp.{STACKS[1]}": 7}},
            marks=long,
        ),
    ],
    ids=str,
)
def test_an_adapter_on_stacks_of_experts_gives_its_logits(tmp_path, case, options):
    assert_gives(tmp_path, case, their_logits(made_by_peft(tmp_path, case, **options)).detach().numpy())


def of_each_expert(case):
    """Pairs for a case's experts and routers, as PEFT made them on transformers 4."""
    if case == "qwen3_moe":
        return files.pairs(files.of_each_expert("model.layers.1.mlp", 7, 72, 150))
    layers = (files.of_each_expert(f"model.layers.{i}.block_sparse_moe", 4, 72, 100) for i in range(2))
    return files.pairs({name: shape for shapes in layers for name, shape in shapes.items()})


@long
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
        ("mixtral", {"target_parameters": [*STACKS, "gate.weight"], "rank_pattern": {"gate_up_proj": 4}}),
    ],
    ids=str,
)
def test_an_adapter_with_a_pair_for_each_expert_gives_its_logits(tmp_path, case, options):
    folder = files.write(tmp_path / "adapter", of_each_expert(case), **options)
    assert_gives(tmp_path, case, by_peft(tmp_path, case, folder))


@long
@pytest.mark.parametrize(("target", "is_whole"), [(r".*\.w[13]", True), (r".*\.[02]\.w[12]|.*gate", False)])
def test_pairs_that_it_cannot_convert_keep_the_meaning_that_they_were_trained_with(tmp_path, target, is_whole):
    from safetensors.numpy import load_file

    saved(tmp_path / "source", "mixtral"), saved(tmp_path / "added", "mixtral")
    pairs = {name: x for name, x in of_each_expert("mixtral").items() if re.fullmatch(target, name)}
    tensors = load_file(path := tmp_path / "added" / "model.safetensors")
    for name, (a, b) in pairs.items():
        tensors[f"{name}.weight"] += (3 if name.endswith("w1") else 8) / 2**0.5 * b @ a
    tiny.save_file(tensors, path, {"format": "pt"})
    expected = their_logits(opened(tmp_path / "added")).detach().numpy()

    options = {"target_modules": target, "use_rslora": True, "alpha_pattern": {"w1": 3}}
    loaded, adapter = load(tmp_path / "source"), Adapter.load(files.write(tmp_path / "adapter", pairs, **options))
    np.testing.assert_allclose(forward(adapt(loaded.model, adapter), TOKENS), expected, atol=1e-4)
    for merged in (True, False):
        export(loaded, out := tmp_path / str(merged), adapter=adapter, merge=merged)
        np.testing.assert_allclose(their_logits(opened(out)).detach(), expected, atol=1e-4)
    if is_whole:
        adapter.save(tmp_path / "ours")
        np.testing.assert_allclose(by_peft(tmp_path / "source", "mixtral", tmp_path / "ours"), expected, atol=1e-4)


@long
@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe"])
def test_a_new_adapter_on_experts_has_its_logits_and_its_gradients(tmp_path, case):
    import peft
    import torch

    base, model = saved(tmp_path, case), load(tmp_path).model
    adapter = families.random_adapter(model, rank=2, targets=["experts", "gate", "k_proj"])
    adapter.save(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).eval()
    expected = their_logits(theirs)[0, :-1].log_softmax(-1).gather(1, torch.tensor(TOKENS[0, 1:, None])).mean()
    expected.backward()
    for value in theirs.parameters():
        value.data = value.data if value.grad is None else value.grad
    theirs.save_pretrained(tmp_path / "gradients")
    found, ours = jax.jit(jax.value_and_grad(lambda x, model: score(adapt(model, x), TOKENS).mean()))(adapter, model)
    assert abs(found - expected.item()) < 1e-5
    wanted = Adapter.load(tmp_path / "gradients").weights
    for actual, wanted_one in zip(jax.tree.leaves(ours.weights), jax.tree.leaves(wanted), strict=True):
        assert np.abs(wanted_one).max() > 1e-4
        np.testing.assert_allclose(actual, wanted_one, atol=1e-4 * np.abs(wanted_one).max())


@long
@pytest.mark.parametrize(
    ("case", "narrower"),
    [
        ("llama", {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1], "layers_pattern": "layers"}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": STACKS[1:]}),
    ],
    ids=str,
)
def test_a_config_that_is_narrower_than_its_tensors_gives_its_logits(tmp_path, case, narrower):
    made_by_peft(tmp_path, case, target_modules="all-linear")
    path = tmp_path / "adapter" / "adapter_config.json"
    tiny.write_json(path, json.loads(path.read_text()) | narrower | {"runtime_config": {"ephemeral_gpu_offload": True}})
    with pytest.warns(UserWarning, match="whose tensors are left out"):
        assert_gives(tmp_path, case, by_peft(tmp_path, case, path.parent))


@long
@pytest.mark.parametrize(
    "case", ["phi3", "gpt_neox", "olmo2", "granitemoehybrid", "mistral3", "llava", "idefics3", "qwen2_5_vl"]
)
def test_fused_projections_and_text_models_beside_images_take_its_adapters(tmp_path, case):
    theirs = made_by_peft(tmp_path, case, target_modules="all-linear")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*left out")
        assert_gives(tmp_path, case, their_logits(theirs).detach().numpy())
    model = load(tmp_path).model
    new = jax.eval_shape(lambda: Adapter.new(model, jax.random.key(0)))
    assert new.weights.keys() <= Adapter.load(tmp_path / "adapter").weights.keys()
