import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samesay.kernels import nibbles
from samesay.kernels.interface import Weights
from samesay.kernels.quantised import FORMATS, IMPORTED
from samesay.kernels.reference import Reference
from samesay.quant import Matrix
from tests.kernels.helpers import assert_row_invariant, assert_same_bits, imported, laid_out, normal, packed

formats = pytest.mark.parametrize(
    "form",
    [
        *("float32", "bfloat16", "float16", "int8", "int4", "nf4"),
        *(pytest.param(form, marks=pytest.mark.long) for form in sorted(IMPORTED)),
    ],
)

# What the rounding that `Kernels.matmul` allows can add to a product of about 1. Inputs in steps of max|x| / 32767 give
# errors near 3e-5, NF4's levels to 11 bits near 7e-4, and inputs in steps of max|block| / 127 near 6e-3.
TOLERANCES = {"int8": 2e-4, "nf4": 4e-3, "int4": 3e-2}
TOLERANCES |= {"q8_0": TOLERANCES["int8"], "nf4_f32": TOLERANCES["nf4"], "q4_1": TOLERANCES["int4"]}
TOLERANCES["mxfp4"] = TOLERANCES["int4"]


def stored_as(form, values, layout):
    if form in IMPORTED:
        return laid_out(imported(form, *values.shape), layout)
    quantised = form in TOLERANCES
    return packed(values if quantised else jnp.asarray(values, form), form if quantised else None, layout=layout)


@functools.cache
def matrix(form, outputs=150, inputs=203, layout=Reference.layout):
    values = normal(outputs, inputs, seed=1) / np.float32(inputs**0.5)
    return stored_as(form, values, layout)


@formats
def test_the_reference_multiplies_by_the_stored_matrix(form):
    weights, x, residual = matrix(form), normal(11, 203), normal(11, 150)
    rounded = x.astype(jnp.bfloat16) if form == "bfloat16" else x
    expected = rounded.astype(np.float64) @ np.asarray(weights.take(jnp.arange(150))).T + residual
    np.testing.assert_allclose(weights.multiply(Reference(), x, np.int32(11), residual), expected, atol=1e-5)


@formats
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (7, 64, 128), (200, 150, 203)])
def test_native_matches_the_reference(native, form, rows, outputs, inputs):
    weights, x, residual = matrix(form, outputs, inputs), normal(rows, inputs), normal(rows, outputs)
    actual, expected = (weights.multiply(k, x, np.int32(rows), residual) for k in (native, Reference()))
    np.testing.assert_allclose(actual, expected, atol=TOLERANCES.get(form, 1e-5))


@pytest.mark.parametrize("form", ["bfloat16", "int4"])
@pytest.mark.parametrize("outputs", [17, 520])
def test_tall_bands_and_narrow_strips_give_the_bits_of_single_rows(native, threads, form, outputs):
    threads(1)  # which leaves the bands as tall as they can be
    weights, x = matrix(form, outputs, 160), normal(280, 160)
    whole = weights.multiply(native, x, np.int32(280))
    assert_same_bits(whole[-1:], weights.multiply(native, x[-1:], np.int32(1)))
    np.testing.assert_allclose(whole, weights.multiply(Reference(), x, np.int32(280)), atol=TOLERANCES.get(form, 1e-5))


def powers_of_two(rng, shape):
    """Scales of either sign. Those of every third row are subnormal in float16."""
    return rng.choice([-2, -0.5, 0.5, 1, 2], shape) * np.where(np.arange(shape[0]) % 3 == 2, 2.0**-23, 1)[:, None]


def whole_bytes(rng):
    x = rng.integers(-127, 128, (9, 762)).astype(np.float32)
    x[:, ::32], x[0], x[1] = 127, 127, -127  # every block's scale is 1, and two rows reach the largest sums
    return x


@pytest.mark.parametrize("group", [32, 64, 96, 128, 384, 768])  # some go across the CPU's slices of 256
def test_int4_is_exact_on_inputs_that_rounding_leaves_alone(kernels, group):
    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(0, 16, (70, 768)), rng.integers(0, 16, (70, 768 // group), np.uint8)
    codes[0], zeros[0], zeros[1::2] = 15, 0, 8  # GGUF's Q4_0 has zero points of 8
    scales, x = powers_of_two(rng, zeros.shape).astype(np.float16), whole_bytes(rng)
    weights = Matrix.from_rows("int4", [nibbles.pack(jnp.array(codes)), scales, zeros], 762).laid_out(kernels.layout)
    expected = x @ ((codes - zeros.repeat(group, 1)) * scales.repeat(group, 1))[:, :762].T
    assert (np.asarray(weights.multiply(kernels, x, np.int32(9))) == expected).all()


def test_q4_1_is_exact_on_them_too(kernels):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 16, (70, 768)), powers_of_two(rng, (70, 24)).astype(np.float16)
    minimums, x = scales * rng.integers(-20, 5, scales.shape).astype(np.float16), whole_bytes(rng)
    weights = laid_out(
        Matrix.from_rows("q4_1", [nibbles.pack(jnp.array(codes)), scales, minimums], 762), kernels.layout
    )
    expected = x @ (codes * scales.repeat(32, 1) + minimums.repeat(32, 1))[:, :762].T
    assert (np.asarray(weights.multiply(kernels, x, np.int32(9))) == expected).all()


def test_mxfp4_is_exact_on_them_with_scales_from_anywhere_in_its_range(kernels):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(0, 16, (70, 768)), whole_bytes(rng)
    codes[0], codes[1] = 7, 15  # the largest levels, whose sums need all of AVX2's sixteen bits
    exponents = np.linspace(3, 232, 70).astype(int)[:, None] + rng.integers(0, 3, (70, 24))
    rows = [nibbles.pack(jnp.array(codes)), exponents.astype(np.uint8)]
    weights = laid_out(Matrix.from_rows("mxfp4", rows, 762), kernels.layout)
    levels = codes.astype(np.uint8).view(jnp.float4_e2m1fn).astype(np.float64)
    expected = x @ (levels * np.exp2(exponents.repeat(32, 1) - 127))[:, :762].T
    assert (np.asarray(weights.multiply(kernels, x, np.int32(9))) == expected).all()


def test_mxfp4s_least_scale_counts_as_zero_and_its_greatest_is_held(kernels):
    rows = [nibbles.pack(jnp.full((2, 32), 7)), np.uint8([[0], [252]])]
    weights = laid_out(Matrix.from_rows("mxfp4", rows, 32), kernels.layout)
    product = weights.multiply(kernels, np.eye(1, 32, dtype=np.float32) * np.float32(127 / 128), np.int32(1))
    assert np.asarray(product).tolist() == [[0, 6 * 2.0**125 * 127 / 128]]


@pytest.mark.parametrize("form", ["int8", "q8_0"])
def test_bytes_are_exact_down_to_minus_128(kernels, form):
    rng, stored = np.random.default_rng(0), FORMATS[form]
    codes, scales = rng.integers(-128, 128, (70, 256), np.int8), powers_of_two(rng, (70, 256 // stored.group))
    codes[:3], codes[:, 0], x = -128, -128, rng.integers(-9, 10, (20, 250)).astype(np.float32)
    x[:, 0], x[0], x[1] = 32767, 32767, -32767  # every row's scale is 1, and two rows reach the largest sums
    scales = np.sign(scales) * np.abs(scales[:, :1])  # of one size in a row, so that every sum fits a float32
    rows = [codes, scales.astype(jnp.dtype(stored.grid["scales"]))]
    weights = laid_out(Matrix.from_rows(form, rows, 250), kernels.layout)
    expected = x @ (codes * scales.repeat(stored.group, 1))[:, :250].T
    for live in (2, 20):  # the CPU reads bytes as they are for few rows, and widens them for many
        found = np.asarray(weights.multiply(kernels, x, np.int32(live)))
        assert (found[:2, :3] == expected[:2, :3]).all()
        assert (found[2:live] == expected[2:live]).all()


def test_every_nf4_level_is_right_in_every_place_of_a_word(native):
    codes = (np.arange(16)[:, None] + np.arange(64)) % 16
    weights = Matrix.from_rows("nf4", [nibbles.pack(jnp.array(codes)), jnp.ones((16, 1), jnp.bfloat16)], 64)
    levels = weights.laid_out(native.layout).multiply(native, np.eye(64, dtype=np.float32), np.int32(64))
    np.testing.assert_allclose(levels, nibbles.NF4_LEVELS[codes].T, atol=0.5 / 1023)


@formats
def test_a_matmul_never_builds_the_dequantised_matrix(kernels, form):
    weights = jax.eval_shape(lambda: stored_as(form, jnp.zeros((4096, 2048)), kernels.layout))
    program = jax.jit(lambda w, x: w.multiply(kernels, x, jnp.int32(1))).lower(weights, normal(1, 2048)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4096 * 2048 / 2


@formats
@pytest.mark.fused
def test_a_row_does_not_depend_on_its_batch(kernels, form):
    weights = matrix(form, inputs=961, layout=kernels.layout)
    assert_row_invariant(lambda live, x, y: weights.multiply(kernels, x, live, y), normal(101, 961), normal(101, 150))


@formats
def test_threads_change_no_bit_even_among_denormals(native, form, threads):
    weights, x = matrix(form, outputs=2000), normal(40, 203) * np.logspace(-44, 0, 40, dtype=np.float32)[:, None]
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(np.asarray(weights.multiply(native, x, np.int32(40))))
    assert_same_bits(results[1:], [results[0]] * 2)


@formats
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_spoils_its_own_row_and_no_other(kernels, form, bad):
    x = normal(11, 203)
    x[4, 77] = bad
    finite = np.isfinite(matrix(form, layout=kernels.layout).multiply(kernels, x, np.int32(11)))
    assert not finite[4].any()
    assert np.delete(finite, 4, axis=0).all()


@pytest.mark.parametrize("form", ["int8", "nf4"])
def test_integer_sums_do_not_overflow_at_the_extremes(native, form):
    x = np.array([[3.0] * 4096, [-3.0] * 4096, [0.0] * 4096], np.float32)
    product = packed(jnp.full((3, 4096), 127.0), form).multiply(native, x, np.int32(3))
    np.testing.assert_allclose(product, np.outer(x.sum(axis=1), [127] * 3), rtol=1e-5)


def test_an_input_with_no_columns_is_refused(native):
    weights = Weights("dense", (jnp.zeros((4, 0, 16)),), 64, (0,))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="no columns"):
        native.matmul(jnp.zeros((1, 0)), weights, np.int32(1)).block_until_ready()


@pytest.mark.parametrize(("form", "array", "dtype"), [("q8_0", 1, "bfloat16"), ("q4_1", 2, "float32")])
def test_a_grid_of_the_wrong_type_is_refused(native, form, array, dtype):
    weights = jax.eval_shape(lambda: imported(form, 64, 64).laid_out(native.layout))
    arrays = [np.zeros(x.shape, jnp.dtype(dtype) if i == array else x.dtype) for i, x in enumerate(weights.arrays)]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="do not fit the weights"):
        native.matmul(normal(1, 64), Weights(form, arrays, 64, weights.widths), np.int32(1)).block_until_ready()


def test_weights_of_the_wrong_shape_are_refused(native):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="do not fit the input"):
        matrix("float32").multiply(native, normal(2, 300), np.int32(2)).block_until_ready()
