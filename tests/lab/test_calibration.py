import dataclasses

import jax
import numpy as np
import pytest

import samesay
from samesay.lab import Gptq, quantize
from samesay.lab.calibration import prompts, solving, writing
from samesay.model.layers.slots import Slot, Split
from samesay.model.parameters import is_matrix, parameters
from tests import families, tiny
from tests.kernels.helpers import normal
from tests.lab.test_quantizing import SETTINGS, divergence

OWN_TEXT = Gptq(window=64, windows=16)


def in_int8(model):
    return [name for name, x in parameters(model) if name.startswith("blocks") and is_matrix(x) and x.form == "int8"]


def test_the_first_prompts_are_of_every_kind_and_all_are_used_by_default():
    assert all(set(prompts.varied(8)) & set(kind) for kind in prompts._KINDS.values())
    assert set(prompts.varied(Gptq.windows)) == {prompt for kind in prompts._KINDS.values() for prompt in kind}


def test_a_chat_prompt_goes_through_the_template_or_is_plain_text_for_a_base_model(pretrained, tmp_path):
    base = tiny.write(tmp_path)
    (base / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    tokenizers = pretrained().tokenizer, samesay.model.load(base).tokenizer
    texts = [x.decode(writing._tokens(x, prompts.Prompt("Why?", is_chat=True))) for x in tokenizers]
    assert texts == ["<s>[user]Why?</s>[assistant]", "<s>Question: Why?\n\nAnswer:"]


@pytest.mark.long
def test_a_window_depends_on_its_number_and_the_seed_alone(pretrained):
    few, many, other = (writing.write_windows(pretrained(), 20, *x) for x in [(3, 0), (70, 0), (3, 1)])
    assert (many.shape, len(np.unique(many, axis=0))) == ((70, 20), 70)  # though prompts repeat
    assert (few == many[:3]).all()
    assert (few[:, :10] == other[:, :10]).all()
    assert (few != other).any(axis=1).all()
    assert pretrained().tokenizer.decode(few[0]).startswith("<s>The siege")


@pytest.mark.long
def test_a_model_calibrates_on_its_own_text_and_its_recipe_says_so(folder, pretrained, capsys):
    solved = quantize(folder, gptq=OWN_TEXT)
    assert all(f"{stage}: 100%" in shown for shown in [capsys.readouterr().err] for stage in ("Writing", "GPTQ"))
    assert solved.recipe["calibration"]["written"] == {"by": "int4", "prompts": 1, "seed": 0, "temperature": 1.0}
    assert divergence(pretrained(), solved) < divergence(pretrained(), pretrained(quant="int4"))
    assert quantize(folder, gptq=OWN_TEXT).provenance == solved.provenance
    assert quantize(folder, gptq=dataclasses.replace(OWN_TEXT, seed=1)).fingerprint != solved.fingerprint


@pytest.mark.long
@pytest.mark.parametrize("family", families.CONFIGS)
def test_every_family_calibrates_on_its_own_text(tmp_path, family):
    folder = families.write(tmp_path, family)
    solved = quantize(folder, gptq=Gptq(window=32, windows=32, int8_share=0.3))
    tokens = np.random.RandomState(0).randint(2, 200, (16, 32))
    others = samesay.model.load(folder), samesay.model.load(folder, quant="int4")
    ours, exact, rounded = (jax.jit(samesay.model.score)(x.model, tokens) for x in (solved, *others))
    assert np.abs(ours - exact).mean() < np.abs(rounded - exact).mean()


@pytest.mark.long
def test_correcting_drift_brings_the_model_closer(folder, pretrained):
    with_it, without = (quantize(folder, gptq=dataclasses.replace(SETTINGS, correct_drift=x)) for x in (True, False))
    assert divergence(pretrained(), with_it) < 0.9 * divergence(pretrained(), without)


@pytest.mark.long
def test_a_model_with_int8_projections_loads_as_it_was_saved_even_as_int4(folder, tmp_path):
    mixed = quantize(folder, gptq=dataclasses.replace(SETTINGS, int8_share=0.1))
    assert in_int8(mixed.model) == ["blocks.1.mlp.down.weight"]
    samesay.model.save(mixed, tmp_path / "saved")
    for quant in (None, "int4"):
        loaded = samesay.model.load(tmp_path / "saved", quant=quant)
        assert (loaded.fingerprint, loaded.recipe) == (mixed.fingerprint, mixed.recipe)


@pytest.mark.parametrize(
    ("share", "layers"), [(0, []), (0.099, []), (0.1, [4]), (0.35, [4, 0, 3]), (1, [4, 0, 3, 1, 2])]
)
def test_int8_goes_to_the_outermost_down_projections_that_fit(share, layers):
    slots = {
        f"blocks.{layer}.{name}.weight": Slot({"": (100, 100)}, Split("inputs"))
        for layer in range(5)
        for name in ("attention.out", "mlp.down")
    }
    assert solving.most_sensitive(slots, 5, share) == [f"blocks.{layer}.mlp.down.weight" for layer in layers]


@pytest.mark.parametrize(("size", "weight"), [(0, 8), (0.1, 8), (1, 7), (100, 1)])
def test_a_windows_first_token_counts_as_much_as_its_others_within_limits(size, weight):
    x = np.ones((3, 8, 4), np.float32)
    x[:, 0] = size
    weights = solving.token_weights(x.reshape(-1, 4), 8)
    np.testing.assert_allclose(weights.reshape(3, 8), [[weight] + [1] * 7] * 3, rtol=1e-5)


def test_a_token_with_massive_activations_is_held_down():
    x = np.array([[1], [100], [1e4], [1], [0], [1], [1]], np.float32)
    np.testing.assert_allclose(solving.token_weights(x, None), [1, 1, 5e-4, 1, 1, 1, 1], rtol=1e-5)


def test_only_the_quantised_half_of_the_batch_gives_the_moments_and_equal_halves_have_no_drift():
    weights, x, residual = normal(6, 8, seed=1), normal(40, 8, seed=2), normal(40, 6, seed=3)
    same, moments = solving.aim_and_moments(weights, np.tile(x, (2, 1)), np.tile(residual, (2, 1)), None, True)
    larger, again = solving.aim_and_moments(weights, np.concatenate([x, 2 * x]), np.tile(residual, (2, 1)), None, True)
    np.testing.assert_array_equal(same, weights)
    np.testing.assert_allclose([moments, again], [x.T @ x / 40] * 2, atol=1e-5)
    assert 1.3 < np.linalg.norm(larger) / np.linalg.norm(weights) < 2
