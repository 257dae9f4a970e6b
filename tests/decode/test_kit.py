"""The decoding kit."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh

import samesay
from samesay import InputError, Sampling
from samesay.cache import Span, make_batch
from samesay.decode import advance, draw, generate, prefill, rewind, take
from tests import tiny

PROMPTS = [tiny.tokens(62), [5], tiny.tokens(9, 1)]
LEFT = np.array([[tiny.END] * (62 - len(prompt)) + prompt for prompt in PROMPTS], np.int32)
MASK = np.array([[0] * (62 - len(prompt)) + [1] * len(prompt) for prompt in PROMPTS])
KEY = jax.random.key(7)


@pytest.fixture(scope="module")
def begun(pretrained):
    return pretrained().model, *prefill(pretrained().model, LEFT, mask=MASK, room=5)


def scanned(model, logits, state, sampling, key=KEY, steps=5):
    def one(carry, _):
        drawn = draw(*carry, sampling, key)
        return advance(model, carry[1], drawn.tokens), drawn

    return lax.scan(one, (logits, state), length=steps)[1]


def assert_replies(drawn, replies):
    for name in ("tokens", "logprobs", "sampling_logprobs"):
        assert np.asarray(getattr(drawn, name)).T.tolist() == [getattr(reply, name) for reply in replies]


@pytest.mark.fused
def test_a_scan_over_forks_gives_the_engines_samples_and_a_sweep_compiles_once(begun, engine):
    model, logits, state = begun
    fixed = {"n": 2, "first_sample": 3, "max_tokens": 5, "ignore_eos": True, "logit_bias": {9: 4.0}}
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(model, logits, state, swept):
        rows = np.repeat(np.arange(3), 2)
        return scanned(model, logits[rows], take(state, rows), Sampling(**fixed, **swept))

    names = "temperature", "top_k", "top_p", "min_p", "typical_p"
    names += "repetition_penalty", "frequency_penalty", "presence_penalty"
    for values in [(0.7, 40, 0.9, 0.01, 0.95, 1.3, 0.4, -0.2), (0.0, 0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0)]:
        swept = dict(zip(names, values, strict=True))
        assert_replies(run(model, logits, state, swept), engine.generate(PROMPTS, Sampling(seed=7, **fixed, **swept)))
    out_of_range = run(model, logits, state, swept | {"top_p": 1.5})
    assert (np.asarray(out_of_range.tokens) == -1).all()
    assert np.isnan(out_of_range.logprobs).all()


def test_forks_and_rewound_rows_equal_the_same_tokens_run_alone(begun):
    model, _, state = begun
    branches = np.array([[7, 8, 9], [10, 11, 12], [13, 14, 15]])
    logits, forked = advance(model, take(state, [0, 0, -1]), branches, mask=[[1, 1, 1], [1, 0, 1], [1, 1, 0]])
    again, rewound = advance(model, rewind(forked, [3, 1, 4]), branches[::-1])
    assert rewound.lengths.tolist() == [65, 66, 10]
    assert rewound.room.tolist() == [2, 1, 4]
    assert not np.asarray(logits[1, 1]).any()

    wholes = [[*PROMPTS[0], 7, 8, 9], [*PROMPTS[0], 10, 12], [*PROMPTS[0], 10, 10, 11, 12], [*PROMPTS[2][:7], 7, 8, 9]]
    padded = np.array([row + [0] * (66 - len(row)) for row in wholes])
    alone, _ = prefill(model, padded, lengths=list(map(len, wholes)), room=0)
    assert np.array_equal([logits[0, 2], logits[1, 2], again[1, 2], again[2, 2]], alone)
    assert rewound.tokens[2, :11].tolist() == [*wholes[3], -1]


def test_running_out_of_room_is_an_error_or_if_traced_fails_that_row_alone(begun):
    model, _, state = begun
    tokens, mask = np.full((3, 3), 7), np.array([[1, 1, 1], [1, 1, 0], [0, 0, 0]])
    _, state = advance(model, state, tokens)
    with pytest.raises(InputError, match="row 0 has run out of room"):
        advance(model, state, tokens, mask=mask)
    logits, after = jax.jit(advance)(model, state, tokens, mask=mask)
    assert after.failed.tolist() == np.isnan(logits).all(axis=(1, 2)).tolist() == [True, False, False]
    assert np.array_equal(logits[1], advance(model, state, tokens, mask=mask * [[0], [1], [1]])[0][1])
    assert (np.asarray(draw(np.zeros((3, 301)), after, Sampling(), KEY).tokens) < 0).tolist() == [True, False, False]
    assert jax.jit(rewind)(state, np.int32([0, 5, -1])).failed.tolist() == [False, True, True]
    assert jax.jit(take)(state, np.int32([0, 3, -4])).failed.tolist() == [False, True, True]


def test_minus_infinity_rules_a_token_out(begun):
    logits = np.full((3, 301), -np.inf)
    logits[0, 17], logits[1, [3, 4]] = 2, 1
    drawn = draw(logits, begun[2], Sampling(), KEY)
    assert (drawn.tokens[0], drawn.tokens[1] in (3, 4), drawn.tokens[2]) == (17, True, -1)
    np.testing.assert_allclose(drawn.logprobs, [0, np.log(0.5), np.nan], rtol=1e-6)
    assert draw(logits, begun[2], Sampling(logit_bias={17: -np.inf, 3: -np.inf}), KEY).tokens.tolist() == [-1, 4, -1]


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [jax.vmap, jax.pmap])
def test_it_runs_under_a_map(pretrained, engine, mapped):
    def run(model, prompt, mask, temperature):
        sampling = Sampling(temperature=temperature, seed=7)
        return scanned(model, *prefill(model, prompt[None], mask=mask[None], room=5), sampling, None)

    temperatures = np.float32([0.5, 1, 1.5])
    drawn = jax.device_get(mapped(run, in_axes=(None, 0, 0, 0))(pretrained().model, LEFT, MASK, temperatures))
    settings = [Sampling(temperature=x, seed=7, max_tokens=5, ignore_eos=True) for x in temperatures]
    assert_replies(jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), drawn), engine.generate(PROMPTS, settings))


@pytest.mark.slow
def test_on_a_mesh_it_forks_and_gives_the_bits_of_one_device(folder, engine):
    model, rows = samesay.model.load(folder, mesh=Mesh(jax.devices()[:2], ("model",))).model, np.array([2, 0, 0])
    sampling = Sampling(seed=7, max_tokens=5, ignore_eos=True)
    logits, state = prefill(model, LEFT, mask=MASK, room=5)
    drawn = jax.jit(functools.partial(scanned, sampling=sampling, key=None))(model, logits[rows], take(state, rows))
    assert_replies(drawn, engine.generate([PROMPTS[row] for row in rows], sampling))


@pytest.mark.slow
def test_a_scan_copies_no_cache(pretrained):
    def temporary(room):
        logits, state = jax.eval_shape(lambda model: prefill(model, np.ones((64, 2), int), room=room), model)
        run = jax.jit(functools.partial(scanned, sampling=Sampling()))
        return run.lower(model, logits, state).compile().memory_analysis().temp_size_in_bytes, state.cache.nbytes

    model = pretrained().model
    size, cache = temporary(254)
    assert size < 1.5 * cache  # the state is not returned here, so the loop has the one copy to itself


@pytest.mark.parametrize("paged", [False, True])
def test_derivatives_are_refused_unless_they_are_stopped(begun, paged):
    def loss(model, stop):
        if paged:
            batch = make_batch([Span([1, 2], start=0, pages=[0])])
            return samesay.model.forward(stop(model), model.empty_cache(1), batch)[0].sum()
        return advance(stop(model), begun[2], [1, 2, 3])[0].sum()

    jax.eval_shape(jax.grad(functools.partial(loss, stop=lax.stop_gradient)), begun[0])
    with pytest.raises(InputError, match="stop_gradient"):
        jax.eval_shape(jax.grad(functools.partial(loss, stop=lambda x: x)), begun[0])


def test_prompts_that_are_plainly_padded_on_the_left_are_refused_with_lengths(pretrained):
    model, lengths = pretrained().model, MASK.sum(axis=1)
    for function in (prefill, samesay.model.score, functools.partial(generate, sampling=Sampling(seed=0))):
        with pytest.raises(InputError, match=r"row 1 is padded on the left.*mask="):
            function(model, LEFT, lengths=lengths)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, _, __: prefill(model, [[1, 2, 3]], mask=[[1, 0, 1]]), "has a gap"),
        (lambda model, _, __: prefill(model, [[1, 2]], mask=[[0, 0]]), "from 1 to 2 tokens"),
        (lambda model, _, __: prefill(model, [[1, 2]], mask=[[1, 1]], lengths=[2]), "not both"),
        (lambda model, _, __: prefill(model, [[2**32 + 1]]), "out of range"),
        (lambda model, _, __: prefill(model, [[1]], room=-1), "room must be"),
        (lambda model, _, state: advance(model, state, [1, 2]), r"shape \[3\] or \[3, count\]"),
        (lambda model, _, state: advance(model, state, [1, 2, 301]), "token id 301"),
        (lambda model, logits, state: advance(model, (logits, state), [1, 2, 3]), "second result"),
        (lambda model, _, x: advance(model, dataclasses.replace(x, config=None), [1, 2, 3]), "another model"),
        (lambda _, __, state: take(state, [0, 3]), "entry 1 of rows"),
        (lambda _, __, state: rewind(state, 2), "row 1 cannot be rewound"),
        (lambda _, logits, state: draw(logits[:2], state, Sampling(seed=0)), r"shape \[3, 301\]"),
        (lambda _, logits, state: draw(logits, state, Sampling(seed=0, n=2)), "fork them with take"),
        (lambda _, logits, state: draw(logits, state, Sampling(seed=0, mirostat_tau=3)), "Mirostat"),
        (lambda _, logits, state: draw(logits, state, Sampling(seed=0, stop=".")), "needs the host"),
        (lambda *_: jax.eval_shape(lambda x: Sampling(max_tokens=x), 3), "max_tokens cannot be traced"),
        (lambda *_: jax.eval_shape(lambda x: Sampling(top_p=x), jnp.ones(2)), "must be one number"),
    ],
)
def test_what_is_wrong_is_named(begun, call, message):
    with pytest.raises(InputError, match=message):
        call(*begun)
