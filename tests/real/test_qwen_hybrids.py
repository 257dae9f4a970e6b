"""Qwen3.5 and Qwen3-Next beside transformers and PEFT. test_families.py and test_export.py have more of their cases."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import samesay
from samesay.model import Adapter, adapt, export, load
from tests import families, tiny
from tests.real import test_families
from tests.real.test_adapters import assert_gives, by_peft, forward, made_by_peft
from tests.real.test_export import opened
from tests.real.test_families import TOKENS, saved, their_logits

pytestmark = pytest.mark.real
long = pytest.mark.long
ALONE = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"


@pytest.mark.parametrize("case", [pytest.param("qwen3_5_moe", marks=long), "qwen3_next"])
def test_an_engine_has_their_logprobs_across_snapshots_from_fused_experts(tmp_path, case, recwarn):
    import torch

    theirs, tokens = saved(tmp_path / "apart", case), tiny.tokens(250)
    theirs.save_pretrained(folder := tmp_path / "fused", save_original_format=False)
    tiny.byte_tokenizer().save(str(folder / "tokenizer.json"))
    tensors = load_file(folder / "model.safetensors")
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    tiny.save_file(tensors | {"mtp.fc.weight": np.ones((2, 2), "f")}, folder / "model.safetensors")
    logprobs = theirs(input_ids=torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).detach().numpy()
    with samesay.load(folder, num_pages=64, max_step_tokens=16) as engine:
        error = np.abs(engine.score([tokens])[0] - logprobs[np.arange(249), tokens[1:]]).max()
    print(f"{case}: {error:.1e}")
    assert error < 1e-4
    assert not [warning for warning in recwarn if "no use for" in str(warning.message)]


@long
@pytest.mark.parametrize("case", ALONE)
def test_every_gradient_is_theirs(tmp_path, case):
    test_families.test_every_gradient_is_theirs(tmp_path, case)


@long
@pytest.mark.parametrize("case", [*ALONE, "qwen3_5_moe"])
def test_an_adapter_on_every_linear_layer_gives_the_logits_of_peft(tmp_path, case):
    theirs = made_by_peft(tmp_path, case, target_modules="all-linear")
    changed = {name.rpartition(".")[2] for name in Adapter.load(tmp_path / "adapter").weights}
    assert changed >= {"out_proj", "q_proj", "in_proj_ba" if case == "qwen3_next" else "in_proj_a"}
    assert_gives(tmp_path, case, their_logits(theirs).detach().numpy())


@long
@pytest.mark.parametrize("case", ["qwen3_next", "qwen3_5_moe"])
def test_a_new_adapter_gives_our_logits_in_peft_and_in_an_export(tmp_path, case):
    saved(tmp_path / "source", case)
    loaded = load(tmp_path / "source")
    usual = jax.eval_shape(lambda: Adapter.new(loaded.model, jax.random.key(0))).weights
    adapter = families.random_adapter(loaded.model, rank=2, targets=[*usual, "experts", "gate"])
    adapter.save(tmp_path / "adapter")
    expected = forward(adapt(loaded.model, adapter), TOKENS)
    assert np.abs(expected - forward(loaded.model, TOKENS)).max() > 0.1
    np.testing.assert_allclose(by_peft(tmp_path / "source", case, tmp_path / "adapter"), expected, atol=1e-4)
    for merge in (True, False):
        export(loaded, out := tmp_path / str(merge), adapter=adapter, merge=merge)
        np.testing.assert_allclose(their_logits(opened(out)).detach(), expected, atol=1e-4)
