import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

from samesay import InputError
from samesay.kernels.nibbles import NF4_LEVELS
from samesay.quant import Matrix
from tests.kernels.helpers import assert_same_bits, normal, packed

formats = pytest.mark.parametrize("form", ["int8", "int4", "nf4"])


def whole(matrix):
    return np.asarray(jax.jit(Matrix.take)(matrix, jnp.arange(matrix.shape[0])))


def test_dense_gives_back_what_was_packed():
    values = normal(70, 100)
    assert (whole(packed(values, None)) == values).all()


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_int8_is_within_half_a_step_at_a_width_that_groups_do_not_divide(size):
    values = normal(70, 100) * np.float32(size)
    values[:, 64:] /= 1000  # each group has a scale of its own
    error = np.abs(whole(packed(values, "int8")) - values)
    for group in (slice(0, 64), slice(64, 100)):
        step = np.abs(values[:, group]).max(axis=1, keepdims=True) / 127 * (1 + 2**-7)
        assert (error[:, group] <= step / 2).all()


@pytest.mark.parametrize(("form", "group", "levels"), [("int4", 32, np.arange(-8, 8) / -8), ("nf4", 64, NF4_LEVELS)])
def test_the_scale_search_beats_abs_max_at_a_width_that_groups_do_not_divide(form, group, levels):
    values = np.random.default_rng(0).standard_t(6, (70, 100)).astype(np.float32) / 50
    error = whole(packed(values, form)) - values
    searched = plain = 0
    for start in range(0, 100, group):
        part = values[:, start : start + group]
        peak = np.take_along_axis(part, np.abs(part).argmax(axis=1, keepdims=True), axis=1)
        plain += (np.abs(part[..., None] - peak[..., None] * levels).min(axis=-1) ** 2).sum()
        searched += (error[:, start : start + group] ** 2).sum()
        assert (np.abs(error[:, start : start + group]) <= 0.2 * np.abs(peak)).all()
    assert searched < 0.93 * plain


def test_three_bits_use_eight_values_a_group():
    values = normal(70, 100)
    counts = [[len(set(row[:32])) for row in whole(packed(values, "int4", bits=bits))] for bits in (3, 4)]
    assert max(counts[0]) == 8 < max(counts[1])


@formats
def test_zeros_stay_zeros_and_bad_values_are_not_hidden(form):
    values = normal(400, 100)
    values[0], values[1, 3], values[2, 70], values[3, ::7], values[4] = 0, np.nan, np.inf, 0, np.abs(values[4]) + 1
    restored = whole(packed(values, form))
    assert (restored[values == 0] == 0).all()
    assert np.isfinite(restored).all(axis=1).tolist() == [True, False, False, *[True] * 397]
    np.testing.assert_allclose(restored[4], values[4], atol=0.6)


@pytest.mark.parametrize(("form", "bits"), [("int8", 8.25), ("int4", 4.75), ("nf4", 4.25)])
def test_the_formats_are_really_packed(form, bits):
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(packed(normal(128, 256), form))) * 8 == 128 * 256 * bits


@formats
def test_rows_and_back_loses_nothing(form):
    matrix = packed(normal(70, 100), form)
    assert_same_bits(Matrix.from_rows(form, matrix.to_rows(), 100).laid_out(matrix.layout), matrix)


def test_nf4s_levels_are_quantiles_of_a_normal_distribution():
    edge = 1 - (1 / 32 + 1 / 30) / 2
    quantiles = norm.ppf([*np.linspace(1 - edge, 0.5, 8), *np.linspace(0.5, edge, 9)[1:]])
    np.testing.assert_allclose(NF4_LEVELS, quantiles / quantiles[-1], atol=1e-6)


@pytest.mark.parametrize(("form", "bits"), [("int4", 8), ("nf4", 3)])
def test_bits_that_a_format_cannot_have_are_refused(form, bits):
    with pytest.raises(InputError, match="bits"):
        packed(normal(4, 64), form, bits=bits)


def test_int8_counts_what_is_below_the_least_normal_number_as_zero_on_any_chip():
    least, values = 2.0**-126, np.zeros((3, 64), np.float32)
    values[:, 0], values[:, 1] = np.float32([10, 127, 128]) * least, 0.75 * least
    codes, scales = map(np.asarray, packed(values, "int8").to_rows())
    assert codes[:, :2].tolist() == [[0, 0], [127, 0], [126, 0]]
    assert scales.view(np.uint16)[:, 0].tolist() == [0, 0x80, 0x82]
