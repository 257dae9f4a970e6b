import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import samesay
from samesay.cache import Span, make_batch
from samesay.model import forward
from tests import oracle, tiny
from tests.kernels.helpers import assert_row_invariant

TOKENS = tiny.tokens(150)
BATCH = make_batch([Span(TOKENS, 0, range(10), outputs=150)])


def logprobs(model):
    logits, _ = jax.jit(forward)(model, model.empty_cache(10), BATCH)
    chex.assert_shape(logits, (150, 301))
    return jax.nn.log_softmax(logits)


@pytest.mark.slow
def test_every_backend_computes_a_llama(folder, kernels, monkeypatch):
    monkeypatch.setattr("samesay.kernels.trials.xla_faults", lambda *_: {})  # tests/kernels/test_backend.py runs it
    monkeypatch.setenv("SAMESAY_KERNELS", kernels.name.removeprefix("cpu-"))
    model = samesay.model.load(folder).model
    assert model.kernels == kernels
    np.testing.assert_allclose(logprobs(model), oracle.logprobs(tiny.weights(), tiny.CONFIG, TOKENS), atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 6, "head_dim": 12},
    ],
    ids=str,
)
def test_variants_of_the_architecture(tmp_path, changes):
    expected = oracle.logprobs(tiny.weights(**changes), tiny.CONFIG | changes, TOKENS)
    np.testing.assert_allclose(logprobs(samesay.model.load(tiny.write(tmp_path, **changes)).model), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "most"), [({"dtype": "bf16"}, 1e-3), ({"dtype": jnp.float16}, 2e-5), ({"quant": "int8"}, 3e-3)]
)
def test_smaller_formats_stay_close(pretrained, options, most):
    exact, rounded = logprobs(pretrained().model), logprobs(pretrained(**options).model)
    assert 0 < (np.exp(exact) * (exact - rounded)).sum(axis=1).mean() < most


@pytest.mark.fused
def test_angles_do_not_depend_on_the_batch(pretrained, kernels):
    rope = pretrained().model.config.rope
    assert_row_invariant(
        lambda _, positions: rope.angles(kernels.maths, positions), np.arange(0, 130_000, 1300, dtype=np.int32)
    )


def test_a_model_splits_and_merges_as_any_flax_module(pretrained):
    model = pretrained(quant="int8").model
    chex.assert_trees_all_equal(logprobs(nnx.merge(*nnx.split(model))), logprobs(model))


@pytest.mark.parametrize("name", ["portable", pytest.param("reference", marks=pytest.mark.long)])
@pytest.mark.parametrize("kv_quant", [None, "int8"])
def test_a_step_updates_the_cache_in_place_with_no_memory_in_proportion_to_it(folder, monkeypatch, name, kv_quant):
    monkeypatch.setenv("SAMESAY_KERNELS", name)
    model = samesay.model.load(folder, dtype="bfloat16").model

    def memory(pages):
        cache = jax.eval_shape(lambda: model.empty_cache(pages, kv_quant=kv_quant))
        return jax.jit(forward, donate_argnums=1).lower(model, cache, BATCH).compile().memory_analysis()

    small, large = memory(100), memory(1000)
    assert large.temp_size_in_bytes == small.temp_size_in_bytes
    assert large.alias_size_in_bytes == 1000 * 16 * model.cache_bytes_per_token(kv_quant)
    assert model.cache_bytes_per_token(kv_quant) == 2 * 2 * 2 * (22 if kv_quant else 40)


@pytest.mark.slow
def test_the_pure_functions_do_not_pass_over_bad_batches(pretrained):
    model = pretrained().model
    logits, _ = forward(
        model, model.empty_cache(4), make_batch([Span([t], 0, [i]) for i, t in enumerate([5, 301, -1])])
    )
    assert np.isnan(logits).all(axis=1).tolist() == [False, True, True]
    too_few_pages = make_batch([Span(TOKENS[:40], 0, [0, 1, 2]), Span(TOKENS[:20], 0, [3])])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="outside the cache"):
        jax.block_until_ready(forward(model, model.empty_cache(4), too_few_pages))
