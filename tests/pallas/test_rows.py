import dataclasses
import functools

import jax
import numpy as np
import pytest

from samesay.kernels import formulas, probe
from samesay.kernels.interface import Filters
from samesay.kernels.reference import Reference
from samesay.kernels.tpu import Tpu
from samesay.kernels.tpu import sampling as tpu_sampling
from tests.kernels.helpers import assert_same_bits, normal
from tests.kernels.test_sampling import assert_tempered_as_drawn
from tests.pallas.helpers import assert_lowers, sums

pytestmark = [pytest.mark.pallas, pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")]


def test_small_operations_match_the_reference_and_keep_their_bits(interpreted):
    assert probe.small_operations(interpreted("float32"), "float32", head_dim=96, heads=23).fault is None


def test_routing_matches_the_reference_and_keeps_its_bits(interpreted):
    assert probe.routing(interpreted("float32")).fault is None


def test_the_type_of_the_results_changes_only_their_rounding(interpreted):
    @jax.jit(static_argnums=0)
    def for_a_matmul(kernels, x, live):
        return kernels.rms_norm(x, x[0], 1e-5, live, centred=True), kernels.activate(x, "swiglu", live)

    arguments, both = (normal(3, 256), np.int32(3)), [interpreted(dtype) for dtype in ("bfloat16", "float32")]
    rounded, exact = (jax.device_get(for_a_matmul(kernels, *arguments)) for kernels in both)
    assert_same_bits(rounded, [x.astype(jax.numpy.bfloat16) for x in exact])
    assert all((x != y.astype(np.float32)).any() for x, y in zip(exact, rounded, strict=True))
    assert sums(both[0], for_a_matmul, *arguments) == sums(both[1], for_a_matmul, *arguments) != []


def test_heads_of_any_even_size_are_rotated_and_lower_for_the_chip(interpreted):
    def rotate(kernels, inputs, live):
        return [kernels.rotate(*arrays, 2, live) for arrays in inputs]

    inputs = [(normal(2, 3, size), *normal(2, 2, size // 2, seed=1)) for size in (2, 64, 80, 256)]
    kernels = interpreted("float32")
    turned = jax.jit(rotate, static_argnums=0)(kernels, inputs, np.int32(2))
    plain = jax.jit(lambda inputs: [formulas.rotate(2, x[1], cos[1:], sin[1:]) for x, cos, sin in inputs])
    for ours, expected in zip(jax.device_get(turned), plain(inputs), strict=True):
        np.testing.assert_allclose(ours[1], expected, atol=1e-6, rtol=0)
    assert_lowers(kernels, rotate, inputs, np.int32(2))


@jax.jit(static_argnums=0)
def sample(kernels, live, logits, keys, filters, wanted):
    tokens, drawn = kernels.draw(logits, keys, filters, live)
    return tokens, drawn, *kernels.logprobs(logits, tokens, wanted, 7, live)


@functools.cache
def requests(rows, vocabulary):
    rng, logits = np.random.default_rng(0), 4 * normal(rows, vocabulary)
    logits[::3] = np.round(logits[::3])  # ties, and zeros of both signs
    logits[1::6] -= 40
    filters = Filters(
        rng.choice(np.float32([0, 1e-30, 0.7, 1, 1.5, 1e30]), rows),
        rng.choice(np.int32([0, 0, 1, 40, vocabulary // 2, 2**31 - 1]), rows),
        rng.choice(np.float32([1, 1, 0.9, 0.5, 1e-6]), rows),
        rng.choice(np.float32([0, 0, 0.05, 1]), rows),
        rng.choice(np.float32([0, 0, 0, 0.003, 2]), rows),
        rng.choice(np.float32([1, 1, 0.8, 1e-6]), rows),
    )
    filters.temperature[8:16] = 0  # a tile that needs no noise, among others that do
    return logits, rng.integers(0, 2**32, (rows, 2), np.uint32), filters, np.full(rows, 7, np.int32)


def sampled(kernels, arguments, rows=slice(None), live=None):
    arguments = jax.tree.map(lambda x: x[rows], arguments)
    return jax.device_get(sample(kernels, np.int32(live or len(arguments[0])), *arguments))


@pytest.mark.parametrize(("rows", "vocabulary"), [(61, 301), (20, 16_500)])
def test_the_sampler_draws_the_references_tokens_beside_any_rows(interpreted, rows, vocabulary):
    """The larger vocabulary is several pieces on either chip."""
    kernels, arguments = interpreted("float32"), requests(rows, vocabulary)
    actual = sampled(kernels, arguments)
    for ours, theirs in zip(actual, sampled(Reference(), arguments), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)

    order = np.random.default_rng(1).permutation(rows)
    moved = sampled(kernels, arguments, order, live=11)
    assert_same_bits([x[:11] for x in moved], [x[order[:11]] for x in actual])

    logits = arguments[0].copy()
    logits[[2, 3, 4], [5, -1, 200]] = np.nan, np.inf, -np.inf
    spoiled = sampled(kernels, (logits, *arguments[1:]), live=8)
    tokens, _, chosen, *_ = (x[:8] for x in spoiled)
    assert np.flatnonzero(np.isnan(chosen)).tolist() == [2, 3, 4]
    assert 0 <= tokens.min() <= tokens.max() < vocabulary
    assert_same_bits([x[5:8] for x in spoiled], [x[5:8] for x in actual])


def test_a_row_by_itself_has_the_bits_that_it_has_in_a_batch(interpreted):
    kernels = interpreted("float32")
    arguments = *requests(61, 301)[:3], np.arange(61, dtype=np.int32) % 8
    whole = sampled(kernels, arguments)
    for row in range(61):
        assert_same_bits(sampled(kernels, arguments, [row]), [x[[row]] for x in whole])


def test_the_sampler_lowers_for_the_chip(interpreted):
    assert_lowers(interpreted("float32"), sample, np.int32(20), *requests(20, 16_500))


def test_the_tpu_makes_no_pass_and_no_noise_that_no_live_row_of_a_tile_needs(monkeypatch):
    made, fold, gumbel = [], tpu_sampling._Tile._fold, tpu_sampling.gumbel

    def counted(name, function):
        def run(*arguments, **options):
            jax.debug.callback(lambda: made.append(name))
            return function(*arguments, **options)

        return run

    monkeypatch.setattr(tpu_sampling._Tile, "_fold", counted("pass", fold))
    monkeypatch.setattr(tpu_sampling, "gumbel", counted("noise", gumbel))
    draw = jax.jit(lambda *arguments: Tpu("float32", interpret=True).draw(*arguments))

    def work(live, **last_row):
        """Of two tiles of greedy rows, but for the last. Its filters are off unless they are given, and theirs on."""
        on = Filters(np.float32(0), np.int32(5), *np.float32([0.5, 0.1, 0.01, 0.5]))
        off = Filters(np.float32(0), np.int32(0), *np.float32([1, 0, 0, 1]))
        filters = jax.tree.map(
            lambda x, last: np.array([x] * 15 + [last], x.dtype), on, dataclasses.replace(off, **last_row)
        )
        made.clear()
        draw(normal(16, 200), np.zeros((16, 2), np.uint32), filters, np.int32(live))
        jax.effects_barrier()
        return made.count("pass"), made.count("noise")

    assert work(8) == (1, 0)
    assert work(16) == work(15, temperature=1, top_k=3) == (2, 0)
    assert work(16, temperature=1) == work(16, temperature=1, min_p=0.1) == (4, 1)
    assert work(16, temperature=1, floor=0.1) == (5, 1)
    assert work(16, temperature=1, top_k=3) == (20, 1)
    assert work(16, temperature=1, top_p=0.5) == work(16, temperature=1, typical_p=0.5) == (21, 1)


def test_tempered_logits_have_the_logprobs_of_a_draw(interpreted):
    assert_tempered_as_drawn(interpreted("float32"))
