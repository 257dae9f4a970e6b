"""Exports, opened by transformers as they are."""

import jax
import numpy as np
import optax
import pytest

from samesay.model import adapt, export, load, logits, score, with_weights
from tests import families
from tests.real.test_against_transformers import CHAT, SMALL
from tests.real.test_families import CASES, TOKENS, saved, their_logits

pytestmark = pytest.mark.real


def opened(folder):
    import transformers

    theirs, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(found.values()), found  # no tensor is missing, unused or misshapen
    return theirs


def trained(loaded, tokens, rate):
    """The model after a step of gradient descent, its logits before that, and its logits after."""
    optimiser, forward = optax.sgd(rate), jax.jit(logits)

    @jax.jit
    def step(model):
        gradients = jax.grad(lambda model: -score(model, tokens).mean())(model)
        return optax.apply_updates(model, optimiser.update(gradients, optimiser.init(model))[0])

    after = with_weights(loaded, step(loaded.model))
    return after, forward(loaded.model, tokens), forward(after.model, tokens)


@pytest.mark.parametrize(
    "case", [x if x == "gemma3 with images" else pytest.param(x, marks=pytest.mark.long) for x in CASES]
)
def test_a_family_that_has_been_trained_gives_our_logits_there(tmp_path, case):
    saved(tmp_path / "source", case)
    loaded, before, after = trained(load(tmp_path / "source", max_context=90), TOKENS, 0.3)
    export(loaded, tmp_path / "out", shard_gb=2e-4)
    error = np.abs(their_logits(opened(tmp_path / "out")).detach().numpy() - after).max()
    print(f"{case}: {error:.1e}")
    assert error < 1e-4
    assert np.abs(after - before).max() > 0.1
    assert load(tmp_path / "out", max_context=90).fingerprint == loaded.fingerprint


@pytest.mark.parametrize("case", ["mixtral", "gpt2"])
def test_experts_and_transposes_come_back_to_their_places_there(tmp_path, case):
    expected = their_logits(saved(tmp_path / "source", case))
    export(load(tmp_path / "source"), tmp_path / "out")
    np.testing.assert_allclose(their_logits(opened(tmp_path / "out")).detach(), expected.detach(), atol=1e-5)


@pytest.mark.parametrize(
    "case",
    ["gemma3 with images", *(pytest.param(x, marks=pytest.mark.long) for x in ("llama", "gpt2", "qwen3_moe"))],
)
def test_an_adapter_gives_our_logits_there_merged_or_beside(tmp_path, case):
    plain = their_logits(saved(tmp_path / "source", case)).detach().numpy()
    loaded = load(tmp_path / "source")
    adapter = families.random_adapter(loaded.model, rank=2, targets=["c_attn" if case == "gpt2" else "v_proj"])
    expected = jax.jit(logits)(adapt(loaded.model, adapter), TOKENS)
    assert np.abs(expected - plain).max() > 0.1
    for merge in (True, False):
        export(loaded, out := tmp_path / str(merge), adapter=adapter, merge=merge)
        np.testing.assert_allclose(their_logits(opened(out)).detach(), expected, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("quant", ["int8", "int4", "nf4"])
def test_a_widened_model_gives_our_logits_there(tmp_path, monkeypatch, quant):
    monkeypatch.setenv("SAMESAY_KERNELS", "reference")  # these do not round the activations
    saved(tmp_path / "source", "llama")
    export(loaded := load(tmp_path / "source", quant=quant), tmp_path / "out", layout="widened")
    expected = jax.jit(logits)(loaded.model, TOKENS)
    np.testing.assert_allclose(their_logits(opened(tmp_path / "out")).detach(), expected, atol=1e-4)


@pytest.mark.long
def test_smollm2_after_a_training_step_gives_our_logits_and_tokens_there(tmp_path):
    import torch
    import transformers

    torch.set_num_threads(1)
    loaded = load(SMALL, dtype="float32")
    tokens = np.array([loaded.tokenizer.encode_chat(CHAT)])
    loaded, before, after = trained(loaded, tokens, 1e-3)
    export(loaded, tmp_path, shard_gb=0.2)
    tokenizer, theirs = transformers.AutoTokenizer.from_pretrained(tmp_path), opened(tmp_path)
    assert tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"] == tokens[0].tolist()
    assert theirs.generation_config.eos_token_id == loaded.generation_config["eos_token_id"]
    error = np.abs(theirs(torch.tensor(tokens)).logits.detach().numpy() - after).max()
    print(f"over {tokens.size} tokens: {error:.1e}, after a step of {np.abs(after - before).max():.1f}")
    assert error < 2e-3
    assert np.abs(after - before).max() > 0.1
    assert load(tmp_path).fingerprint == loaded.fingerprint
