import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samesay import InputError
from samesay.kernels import nibbles, probe
from samesay.kernels.accelerated import Accelerated
from samesay.kernels.gpu import Gpu
from samesay.quant import Matrix
from tests.kernels.helpers import assert_adapters_do_not_depend_on_each_other, assert_same_bits, normal, packed

pytestmark = pytest.mark.pallas
multiply = jax.jit(lambda matrix, *arguments: matrix.multiply(*arguments), static_argnums=1)
laid_out = jax.jit(Matrix.laid_out, static_argnums=1)


def matrix(kernels, form, outputs, inputs):
    values = normal(outputs, inputs, seed=1) / np.float32(inputs**0.5)
    if form in probe.TOLERANCES:
        return packed(jnp.asarray(values, form), None, layout=kernels.layout)
    return packed(values, form, layout=kernels.layout)


@pytest.mark.parametrize("form", ["float32", "bfloat16", "int8", "int4", "nf4"])
def test_products_match_the_stored_matrix_and_a_row_does_not_depend_on_its_batch(interpreted, form):
    """The depth is cut into parts, and the heights take each kind of tile, with the parts spread and in turn."""
    kernels = interpreted("bfloat16")
    depth = 2500 if form in probe.TOLERANCES else 1000 if isinstance(kernels, Gpu) else 300
    weights, x, residual = matrix(kernels, form, 300, depth), normal(600, depth), normal(600, 300) / 8
    x[7, 3] = np.nan
    whole = np.asarray(multiply(weights, kernels, x, np.int32(600), residual))
    expected = x.astype(np.float64) @ np.asarray(laid_out(weights, None).take(jnp.arange(300))).T + residual
    errors = np.linalg.norm(whole - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.isnan(whole[7]).all()
    assert np.delete(errors, 7).max() < probe.TOLERANCES.get(form, probe.TOLERANCES["bfloat16"])
    for height, live in [(1, 1), (40, 19), (128, 128)]:
        rows = np.random.default_rng(height).permutation(np.arange(8, 600))[:height]
        assert_same_bits(multiply(weights, kernels, x[rows], np.int32(live), residual[rows])[:live], whole[rows[:live]])


@pytest.mark.parametrize(("form", "group"), [("int8", 64), ("int4", 32), ("int4", 96), ("int4", 512), ("nf4", 64)])
def test_every_code_is_widened_exactly_in_every_place(interpreted, form, group):
    kernels, rng = interpreted("bfloat16"), np.random.default_rng(0)
    depth = 192 + -192 % group  # a large group leaves whole steps past the end of the input
    codes = (np.arange(256)[:, None] + np.arange(depth)) % (256 if form == "int8" else 16)
    scales = rng.choice([-0.5, 1, 2, 2**-20], (256, depth // group)).astype(
        np.float16 if form == "int4" else jnp.bfloat16
    )
    zeros = rng.integers(0, 16, scales.shape, np.uint8)
    rows, levels = {
        "int8": lambda: ([codes.astype(np.int8), scales], codes.astype(np.int8)),
        "int4": lambda: ([nibbles.pack(codes), scales, zeros], codes - zeros.repeat(group, 1)),
        "nf4": lambda: ([nibbles.pack(codes), scales], nibbles.NF4_LEVELS.astype(jnp.bfloat16)[codes]),
    }[form]()
    weights = laid_out(Matrix.from_rows(form, rows, 192), kernels.layout)
    product = multiply(weights, kernels, np.eye(192, dtype=np.float32), np.int32(192))
    expected = levels.astype(np.float32) * scales.astype(np.float32).repeat(group, 1)
    assert (expected[:, :192] == np.asarray(product).T).all()


@pytest.mark.parametrize("form", ["bfloat16", "int8", "int4", "nf4"])
def test_a_layout_loses_nothing_and_looks_up_rows(interpreted, form):
    kernels = interpreted("bfloat16")
    plain = laid_out(matrix(kernels, form, 300, 203), None)
    assert_same_bits(plain, laid_out(matrix(Gpu("bfloat16"), form, 300, 203), None))
    outputs = np.array([299, 0, 256, 17, 17, 300, -1], np.int32)
    take = jax.jit(Matrix.take)
    assert_same_bits(take(laid_out(plain, kernels.layout), outputs), take(plain, outputs))


@pytest.mark.parametrize("form", ["dense", "int4"])
def test_grouped_products_match_the_reference_and_a_row_does_not_depend_on_its_batch(interpreted, form):
    kernels = interpreted("bfloat16")
    assert probe.grouped_matmul(kernels, form, "bfloat16", 70, 1024 if form == "dense" else 128).fault is None


def test_a_segment_does_not_depend_on_the_others_or_on_zeros_that_pad_its_matrix(interpreted):
    assert_adapters_do_not_depend_on_each_other(interpreted("float32"))


def test_every_float16_scale_comes_back_from_a_layout(interpreted):
    scales = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 4)
    rows = [np.zeros((len(scales), 16), np.uint32), scales, (scales.view(np.uint16) % 16).astype(np.uint8)]
    back = laid_out(laid_out(Matrix.from_rows("int4", rows, 128), interpreted("bfloat16").layout), None).arrays
    assert (np.isnan(back[1]) == np.isnan(scales)).all()
    assert_same_bits([np.nan_to_num(back[1], nan=1), back[2]], [np.nan_to_num(scales, nan=1), rows[2]])


def test_without_invariance_xla_multiplies_by_dense_matrices_only(interpreted):
    kernels, x = Accelerated(interpreted("bfloat16"), invariant=False), normal(5, 203)
    for form in ("bfloat16", "int8"):
        weights, ours = matrix(kernels, form, 70, 203), Accelerated(kernels.fast)
        assert ("pallas_call" in str(multiply.trace(weights, kernels, x, np.int32(5)).jaxpr)) == (form == "int8")
        np.testing.assert_allclose(
            *(multiply(weights, k, x, np.int32(5), x[:, :70]) for k in (kernels, ours)), atol=1e-5
        )


def test_a_matrix_in_another_layout_is_refused(interpreted):
    with pytest.raises(InputError, match=r"not laid out for the .pu-interpreted kernels"):
        packed(normal(4, 64), None).multiply(interpreted("float32"), normal(1, 64), np.int32(1))
