import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax

from samesay import Sampling
from samesay.decode import Row, keys, make_draws
from samesay.kernels.cpu import library
from samesay.kernels.cpu.bindings import Native
from samesay.kernels.noise import folded_in, gumbel
from samesay.kernels.reference import Reference
from samesay.kernels.xla import Xla
from tests import oracle
from tests.kernels.helpers import assert_row_invariant, assert_same_bits, normal

*_LESSER, _BEST = library.instruction_sets()
SETTINGS = [
    {},
    {"temperature": 0.6},
    {"top_k": 7},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"temperature": 1.7, "top_k": 30, "top_p": 0.9, "min_p": 0.2},
    {"temperature": 1.2, "top_k": 40, "typical_p": 0.5},
]


@functools.partial(jax.jit, static_argnums=0)
def _draw(kernels, logits, draws):
    row_keys = keys.token_keys(draws.seed, draws.sample, draws.digest)
    return kernels.draw(logits, row_keys, draws.filters, jnp.int32(len(logits)))


def draw(kernels, logits, samples=64, **settings):
    """Draws from one row of logits under many sample numbers."""
    sampling = Sampling(seed=3, **settings)
    draws = make_draws([Row(sampling, sample, (1, 2)) for sample in range(samples)])
    return jax.device_get(_draw(kernels, np.tile(np.asarray(logits, np.float32), (samples, 1)), draws))


@pytest.mark.slow
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("isa", [*(pytest.param(x, marks=pytest.mark.long) for x in _LESSER), _BEST])
def test_frequencies_match_the_filtered_softmax(isa, settings):
    assert_frequencies(Native(isa), settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [*(pytest.param(x, marks=pytest.mark.long) for x in SETTINGS[:-2]), *SETTINGS[-2:]], ids=str
)
@pytest.mark.parametrize(
    "backend", [pytest.param(Reference(), marks=pytest.mark.long), Xla("float32", "cpu")], ids=lambda x: x.name
)
def test_frequencies_match_in_plain_jax_too(backend, settings):
    assert_frequencies(backend, settings)


def assert_frequencies(kernels, settings):
    logits, samples = normal(53) * 1.3, 80_000
    expected = oracle.filtered(logits, **settings)
    tokens, logprobs = draw(kernels, logits, samples, **settings)
    counts, allowed = np.bincount(tokens, minlength=53), expected > 0
    assert not counts[~allowed].any()
    assert stats.chisquare(counts[allowed], samples * expected[allowed]).pvalue > 1e-3
    np.testing.assert_allclose(logprobs, np.log(expected[tokens]), atol=2e-6)
    # The test has the power to see a temperature that is off by a tenth.
    tilted = expected[allowed] ** 1.1
    assert stats.chisquare(counts[allowed], samples * tilted / tilted.sum()).pvalue < 1e-3


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("spread", [0.1, 3])
def test_native_draws_what_the_reference_draws_from_a_large_vocabulary(native, settings, spread):
    logits = normal(10_007) * spread - 20
    (tokens, logprobs), expected = draw(native, logits, **settings), draw(Reference(), logits, **settings)
    assert tokens.tolist() == expected[0].tolist()
    np.testing.assert_allclose(logprobs, expected[1], atol=1e-5)


@pytest.mark.fused
def test_a_row_does_not_depend_on_its_batch(kernels):
    rows = [Row(Sampling(seed=i, **[*SETTINGS, {"temperature": 0}][i % 8]), 0, (0, 0)) for i in range(21)]
    draws = make_draws(rows)

    def both(live, logits, row_keys, filters):
        tokens, filtered = kernels.draw(logits, row_keys, filters, live)
        return tokens, filtered, kernels.logprobs(logits, tokens, jnp.full_like(tokens, 4), 4, live)

    assert_row_invariant(both, normal(21, 1003) * 2, draws.seed, draws.filters)


@pytest.mark.parametrize(
    "settings",
    [{"temperature": t} for t in (0, 1e-5, 1e-40, 5e-324)]
    + [{"top_p": 1e-6}, {"top_p": 1e-60}, {"top_k": 1}, {"min_p": 1}],
    ids=str,
)
def test_extreme_settings_give_the_most_likely_token(kernels, settings):
    logits = (normal(53) * 3).astype(jnp.bfloat16)
    tokens, logprobs = draw(kernels, logits, **settings)
    assert set(tokens) == {logits.argmax()}
    assert set(logprobs) == {0}


def test_a_huge_temperature_draws_evenly_from_what_is_not_masked(kernels):
    tokens, logprobs = draw(kernels, [-np.inf, 50, -50, *[-np.inf] * 50], temperature=1e300)
    assert set(tokens) == {1, 2}
    np.testing.assert_allclose(logprobs, np.log(0.5), atol=1e-6)


def test_greedy_breaks_a_tie_by_the_lower_id(kernels):
    logits = normal(53)
    logits[[17, 18, 50]] = 9
    assert set(draw(kernels, logits, temperature=0)[0]) == {17}


def test_tokens_that_tie_at_a_threshold_all_stay(kernels):
    logits = [2, 1, 1, 1, *[0] * 49]
    assert set(draw(kernels, logits, top_k=2)[0]) == set(draw(kernels, logits, top_p=0.12)[0]) == {0, 1, 2, 3}


@pytest.mark.parametrize("top_k", [53, 54, 10**30])
def test_top_k_beyond_the_vocabulary_changes_nothing(kernels, top_k):
    assert_same_bits(draw(kernels, normal(53), top_k=top_k), draw(kernels, normal(53)))


def test_logprobs_are_the_log_softmax_with_ties_in_order_of_id(kernels):
    logits = np.round(normal(3, 1003) * 2)
    tokens, wanted = np.array([0, 500, 1002], np.int32), np.array([8, 8, 3], np.int32)
    result = jax.device_get(kernels.logprobs(logits, tokens, wanted, 8, np.int32(3)))
    expected = log_softmax(logits.astype(np.float64), axis=1)
    np.testing.assert_allclose(result.chosen, expected[range(3), tokens], atol=2e-6)
    for row, count in enumerate(wanted):
        best = np.argsort(-logits[row], kind="stable")[:count]
        assert result.top_tokens[row, :count].tolist() == best.tolist()
        np.testing.assert_allclose(result.top_logprobs[row, :count], expected[row, best], atol=2e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_flagged_in_their_row_alone(kernels, bad):
    logits = normal(3, 53)
    logits[1, 52], logits[2] = bad, bad
    draws = make_draws([Row(Sampling(seed=0, top_k=5, top_p=0.5), 0, (0, 0))] * 3)
    tokens, _ = _draw(kernels, logits, draws)
    assert set(tokens.tolist()) <= set(range(53))
    chosen = kernels.logprobs(logits, tokens, jnp.full(3, 2), 2, np.int32(3)).chosen
    assert np.isnan(chosen).tolist() == [False, True, True]


@pytest.mark.fused
def test_tempered_logits_have_the_logprobs_of_a_draw(kernels):
    assert_tempered_as_drawn(kernels)


def assert_tempered_as_drawn(kernels):
    rows, live = [Row(Sampling(seed=3, temperature=x), 0, (1, 2)) for x in np.geomspace(0.03, 9, 16)], jnp.int32(16)
    logits, draws = 6 * normal(16, 1500), make_draws(rows)
    tokens, drawn = _draw(kernels, logits, draws)

    @jax.jit
    def scored(logits, temperature, tokens):
        return kernels.logprobs(kernels.temper(logits, temperature), tokens, 0 * tokens, 1, live).chosen

    assert_same_bits(scored(logits, draws.filters.temperature, tokens), drawn)


def test_the_noise_is_frozen():
    key, ids = np.uint32([0xFFFFFFF0, 7]), np.uint32([0, 1, 2, 200_000, 2**32 - 1])
    theirs = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.wrap_key_data(key, impl="threefry2x32"), ids)
    assert_same_bits(folded_in(jnp.array(key), jnp.array(ids)), jax.random.key_data(theirs)[:, 0])
    noise = gumbel(jnp.array([1, 2], jnp.uint32), 4)
    np.testing.assert_allclose(noise, [1.8428132, 1.8429298, -1.1788032, 0.4309215], atol=1e-6)
