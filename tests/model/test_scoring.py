"""The differentiable forward pass."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import samesay
from samesay import InputError, Sampling
from samesay.model import adapt, load, logits, score
from samesay.model.parameters import is_matrix, parameters
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from tests import families, oracle, tiny

TOKENS = np.array([tiny.tokens(70, seed) for seed in range(2)])


def total(model, tokens=TOKENS, **options):
    logprobs = score(model, tokens, **options)
    return logprobs.sum(), logprobs


def rows_of(model):
    return {name: np.asarray(x.to_rows()[0] if is_matrix(x) else x) for name, x in parameters(model)}


@pytest.mark.parametrize(
    ("family", "options", "kv_quant"),
    [
        ("llama", {}, None),
        pytest.param("gemma3_text", {}, "int8", marks=pytest.mark.long),
        pytest.param("mixtral", {"dtype": "bfloat16", "quant": "nf4"}, None, marks=pytest.mark.long),
        pytest.param("gpt2", {"quant": "int8"}, None, marks=pytest.mark.long),
    ],
)
@pytest.mark.fused
def test_under_grad_it_has_the_samplers_bits(tmp_path, family, options, kv_quant):
    pretrained = load(families.write(tmp_path, family), **options)
    adapter = families.random_adapter(pretrained.model, rank=3)
    with Engine(pretrained, EngineConfig(num_pages=64, max_step_tokens=4), kv_quant, None, {"a": adapter}) as engine:
        replies = engine.generate(
            [[5, 6], tiny.tokens(9)], Sampling(seed=1, max_tokens=70, ignore_eos=True, adapter="a")
        )
    tokens, lengths = np.full((2, 80), -7), np.array([72, 79])
    for row, reply in zip(tokens, replies, strict=True):
        row[: len(reply.prompt_tokens) + 70] = reply.prompt_tokens + reply.tokens

    def loss(adapter, model):
        return total(adapt(model, adapter), tokens, lengths=lengths, kv_quant=kv_quant)

    gradient, logprobs = jax.jit(jax.grad(loss, has_aux=True))(adapter, pretrained.model)
    assert (logprobs[0, 1:].tolist(), logprobs[1, 8:].tolist()) == (
        replies[0].logprobs + [0] * 8,
        [*replies[1].logprobs, 0],
    )
    assert all(np.isfinite(x).all() and np.abs(x).max() > 0 for x in jax.tree.leaves(gradient))


def test_the_gradient_is_the_slope_of_the_float64_model(pretrained, tmp_path):
    gradient = rows_of(jax.jit(jax.grad(total, has_aux=True))(pretrained().model)[0])
    weights = tiny.weights()
    for seed in (1, 2):
        direction = tiny.weights(seed)
        along = rows_of(load(tiny.write(tmp_path / str(seed), direction)).model)

        def moved(distance, direction=direction):
            changed = {
                name: x.astype(np.float64) + distance * direction[name].astype(np.float64)
                for name, x in weights.items()
            }
            return sum(oracle.scores(changed, tiny.CONFIG, row).sum() for row in TOKENS.tolist())

        slope = sum((gradient[name].astype(np.float64) * along[name]).sum() for name in gradient)
        assert slope == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-4)


@pytest.mark.long
def test_on_a_mesh_the_gradient_is_that_of_one_device(tmp_path):
    folder, mesh = families.write(tmp_path, "qwen3_moe"), jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    one, two = (rows_of(jax.jit(jax.grad(total, has_aux=True))(load(folder, mesh=x).model)[0]) for x in (None, mesh))
    for name in one:
        np.testing.assert_allclose(two[name], one[name], atol=1e-4 * np.abs(one[name]).max(), err_msg=name)
    with pytest.raises(InputError, match="copies of a key head"):
        score(load(families.write(tmp_path, "llama", num_key_value_heads=1), mesh=mesh).model, TOKENS)


@pytest.mark.slow
def test_wide_copies_of_the_weights_score_as_the_narrow_ones_and_get_wide_gradients(pretrained):
    narrow = pretrained(dtype="bfloat16").model
    wide = jax.tree.map(lambda x: x.astype(jnp.float32) * (1 + 2**-12 * (x.ndim > 1)), narrow)
    gradient, logprobs = jax.jit(jax.grad(total, has_aux=True))(wide)
    assert (logprobs == jax.jit(score)(narrow, TOKENS)).all()
    assert {x.dtype.name for x in jax.tree.leaves(gradient)} == {"float32"}


@pytest.mark.slow
@pytest.mark.fused
def test_dropout_needs_a_key_and_then_repeats_in_any_batch(pretrained):
    model, scored = pretrained().model, jax.jit(score, static_argnames="dropout")
    plain, (first, second) = scored(model, TOKENS), (scored(model, TOKENS, key=jax.random.key(x)) for x in (1, 2))
    assert (first != plain).all()
    assert (first != second).all()
    assert (scored(model, TOKENS[1:, :30], key=jax.random.key(1)) == first[1:, :29]).all()
    np.testing.assert_allclose(scored(model, TOKENS, key=jax.random.key(1), dropout=0.0), plain, atol=1e-5)


def test_bad_input_is_refused_or_if_traced_gives_nan(pretrained):
    model = pretrained().model
    for arguments, options, message in [
        ((pretrained(), TOKENS), {}, "must be a model"),
        ((model, [[5, 301]]), {}, "token id 301"),
        ((model, np.zeros((1, 300), int)), {"lengths": [5]}, "context is 256"),
        ((model, TOKENS), {"dropout": 0.5}, "needs a key"),
    ]:
        with pytest.raises(InputError, match=message):
            logits(*arguments, **options)
    assert np.isnan(jax.jit(samesay.model.score)(model, np.array([[5, 6, 301]]))).tolist() == [[False, True]]


@pytest.mark.slow
def test_the_backward_pass_keeps_only_each_blocks_input_and_widens_no_matrix_early(tmp_path):
    def temporaries(layers):
        model = load(
            families.write(tmp_path, "llama", num_hidden_layers=layers, intermediate_size=2048), quant="int8"
        ).model
        gradient = jax.jit(jax.grad(lambda adapter, model: total(adapt(model, adapter))[0]))
        return (
            gradient.lower(families.random_adapter(model, rank=1), model).compile().memory_analysis().temp_size_in_bytes
        )

    for_each_block = (temporaries(5) - temporaries(3)) / 2  # which is mostly the adapter, padded to whole panels
    assert for_each_block < 4 * TOKENS.size * 2048  # less than one of its MLP's three activations


@pytest.mark.fused
def test_at_a_temperature_it_gives_the_sampling_logprobs_however_rows_are_padded_or_packed(pretrained, engine):
    prompts, sampling = [tiny.tokens(30), [5], tiny.tokens(9)], Sampling(seed=1, max_tokens=20, ignore_eos=True)
    replies = engine.generate(prompts, dataclasses.replace(sampling, temperature=0.7))
    first, second, third = (reply.prompt_tokens + reply.tokens for reply in replies)
    tokens = np.array([[*first, *second, -7], [*[-7] * 41, *third, -7, -7]])
    segments = np.array([[4] * 50 + [0] * 21 + [-1], [-1] * 41 + [4] * 29 + [-1] * 2])

    @jax.jit
    def run(model, segments, temperature):
        packed = score(model, tokens, segments=segments, max_segments=2, temperature=temperature)
        return packed, score(model, tokens, mask=segments == 4, temperature=0.7)

    packed, padded = map(np.asarray, run(pretrained().model, segments, 0.7))
    own = [packed[0, 29:49], packed[0, 50:70], packed[1, 49:69]]
    assert [x.tolist() for x in own] == [reply.sampling_logprobs for reply in replies]
    assert not np.concatenate([packed[0, [49, 70]], packed[1, :41], packed[1, 69:]]).any()
    assert np.array_equal(padded, np.where(segments[:, 1:] == 4, packed, 0))
    segments[0, 60:] = 4  # one segment too many, and a gap in the mask
    assert [np.isnan(x).all(axis=1).tolist() for x in run(pretrained().model, segments, 0.7)] == [[True, False]] * 2


@pytest.mark.slow
def test_packed_sequences_have_the_gradients_and_the_dropout_that_they_have_alone(pretrained):
    def both(tokens, **options):
        gradient = jax.grad(lambda model: total(model, tokens, key=jax.random.key(1), **options), has_aux=True)
        return jax.jit(gradient)(pretrained().model)

    (apart, alone), (packed, together) = both(TOKENS), both(TOKENS.reshape(1, -1), segments=np.arange(140)[None] // 70)
    assert together[0].tolist() == [*alone[0].tolist(), 0, *alone[1].tolist()]
    for one, other in zip(*map(jax.tree.leaves, jax.device_get((apart, packed))), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4 * np.abs(one).max())


@pytest.mark.slow
def test_neither_pass_holds_every_positions_logits(tmp_path):
    model, tokens = load(families.write(tmp_path, "llama", vocab_size=20_000)).model, np.ones((32, 256), int)
    gradient = jax.jit(jax.grad(lambda model: total(model, tokens, temperature=0.7)[0]))
    assert gradient.lower(model).compile().memory_analysis().temp_size_in_bytes < tokens.size * 20_000 * 4 / 2
