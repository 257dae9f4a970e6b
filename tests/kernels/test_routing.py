import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from samesay.kernels.interface import Routing
from tests.kernels.helpers import assert_row_invariant, assert_same_bits, normal

EXPERTS = 21
BIAS = normal(EXPERTS, seed=1) / 4
SCHEMES = {
    "softmax": (Routing(3), None),
    "normalised and biased": (Routing(5, normalised=True), BIAS),
    "sigmoid in groups": (Routing(4, normalised=True, sigmoid=True, groups=7, groups_used=2), BIAS),
}


def expected(logits, routing, bias):
    scores = expit(logits) if routing.sigmoid else softmax(logits)
    merits = (scores + (0 if bias is None else bias)).reshape(routing.groups, -1)
    ratings = np.sort(merits)[:, -2:].sum(axis=1)
    merits[np.argsort(-ratings, kind="stable")[routing.groups_used :]] = -np.inf
    chosen = np.argsort(-merits.reshape(-1), kind="stable")[: routing.used]
    return chosen, scores[chosen] / (scores[chosen].sum() if routing.normalised else 1)


@jax.jit(static_argnums=0)
def route_each_way(kernels, live, logits):
    return [kernels.route(logits, bias, routing, live) for routing, bias in SCHEMES.values()]


def test_experts_are_chosen_by_merit_and_then_number_and_share_by_score(kernels):
    logits = 2 * normal(17, EXPERTS)
    logits[::4] = np.round(logits[::4])
    for found, scheme in zip(route_each_way(kernels, np.int32(17), logits), SCHEMES.values(), strict=True):
        chosen, shares = zip(*(expected(row, *scheme) for row in logits.astype(np.float64)), strict=True)
        np.testing.assert_array_equal(found.chosen, chosen)
        np.testing.assert_allclose(found.shares, shares, rtol=2e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_spoils_its_row_alone_and_chooses_real_experts(kernels, bad):
    logits = normal(17, EXPERTS)
    logits[3, 20], logits[9] = bad, bad
    for chosen, shares in jax.device_get(route_each_way(kernels, np.int32(17), logits)):
        assert np.flatnonzero(np.isnan(shares).any(axis=1)).tolist() == [3, 9]
        assert 0 <= chosen.min() <= chosen.max() < EXPERTS


@pytest.mark.fused
def test_a_row_does_not_depend_on_its_batch(kernels):
    routing, bias = SCHEMES["normalised and biased"]
    assert_row_invariant(lambda live, logits: kernels.route(logits, bias, routing, live), normal(37, EXPERTS))


def test_native_shares_are_normalised_by_a_reciprocal_as_records_have_them(native):
    logits, live = normal(200, 8), np.int32(200)
    raw, scaled = (np.asarray(native.route(logits, None, Routing(2, x), live).shares) for x in (False, True))
    assert_same_bits(scaled, raw * (1 / raw.sum(axis=1, keepdims=True)))
