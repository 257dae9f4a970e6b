import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from samesay import InputError
from samesay.kernels import nibbles, probe
from samesay.kernels.accelerated import Accelerated
from samesay.kernels.gpu import Gpu
from samesay.kernels.lookups import layout_for
from samesay.kernels.quantised import FORMATS, IMPORTED
from samesay.kernels.segments import Segments
from samesay.kernels.tpu import Tpu
from samesay.model import quantize
from samesay.quant import Matrix
from tests import tiny
from tests.kernels.helpers import assert_adapters_do_not_depend_on_each_other, assert_same_bits, imported, normal
from tests.pallas.abstract import abstract_model
from tests.pallas.helpers import equations, sums

pytestmark = pytest.mark.pallas
multiply = jax.jit(lambda matrix, *arguments: matrix.multiply(*arguments), static_argnums=1)
laid_out = jax.jit(Matrix.laid_out, static_argnums=1)
take = jax.jit(Matrix.take)
OUTPUTS, TALL = 300, 192  # tests share these shapes, and so their compilations


@functools.cache
def plain(form, inputs, outputs=OUTPUTS):
    stored, dtype = ("dense", form) if form in probe.TOLERANCES else (form, "bfloat16")
    rows = probe.random_rows(stored, dtype, outputs, inputs + -inputs % 64, np.random.default_rng(1))
    return Matrix.from_rows(stored, [rows[0][:, :inputs]] if stored == "dense" else rows, inputs)


def values_of(matrix):
    return np.asarray(take(matrix, np.arange(matrix.shape[0], dtype=np.int32)), np.float64)


def depth_for(kernels, form):
    """Enough for the GPU to cut it into parts. With a dense one, the TPU's loop has several turns."""
    return 2500 if form == "bfloat16" else 1000 if isinstance(kernels, Gpu) else 300


def assert_close(actual, expected, form):
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < probe.TOLERANCES.get(form, probe.TOLERANCES["bfloat16"])


@pytest.mark.parametrize(
    ("form", "tallest", "lower"),
    [
        ("bfloat16", 530, [(1, 1), (128, 128)]),
        ("float32", TALL, [(40, 19)]),
        ("int8", TALL, [(40, 19)]),
        ("int4", TALL, [(1, 1)]),
        ("nf4", TALL, [(20, 19)]),
        *(pytest.param(form, TALL, [(1, 1), (40, 19)], marks=pytest.mark.long) for form in sorted(IMPORTED)),
    ],
)
def test_products_match_the_stored_matrix_and_a_row_does_not_depend_on_its_batch(interpreted, form, tallest, lower):
    """The heights take each kind of tile, with the parts of the depth spread and in turn."""
    kernels = interpreted("bfloat16")
    matrix = plain(form, depth_for(kernels, form))
    weights, x, residual = laid_out(matrix, kernels.layout), normal(tallest, matrix.shape[1]), normal(tallest, OUTPUTS)
    x[0, 3], residual = np.nan, residual / 8
    whole = np.asarray(multiply(weights, kernels, x, np.int32(tallest), residual))
    assert np.isnan(whole[0]).all()
    assert_close(whole[1:], x[1:] @ values_of(matrix).T + residual[1:], form)
    for height, live in lower:
        rows = np.random.default_rng(height).permutation(np.arange(1, tallest))[:height]
        part = np.asarray(multiply(weights, kernels, x[rows], np.int32(live), residual[rows]))
        assert_same_bits(part[:live], whole[rows[:live]])


@pytest.mark.parametrize(
    ("form", "group"),
    [
        *(("int8", 64), ("int4", 32), ("int4", 288), ("nf4", 64), ("q8_0", 32)),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [("q4_1", 32), ("nf4_f32", 64), ("int4", 64), ("int4", 128), ("int4", 320)]
        ),
    ],
)
def test_every_code_is_widened_exactly_in_every_place(interpreted, form, group):
    """A group of 288 ends within a step, and leaves whole steps past the end of the input. One of 320 is a row."""
    kernels, rng = interpreted("bfloat16"), np.random.default_rng(0)
    inputs = 300 if group > 64 else depth_for(kernels, form)
    depth = inputs + -inputs % max(group, 64)
    codes = (np.arange(OUTPUTS)[:, None] + np.arange(depth)) % 2 ** FORMATS[form].bits
    scales = rng.choice([-0.5, 1, 2, 2**-20], (OUTPUTS, depth // group)).astype(jnp.dtype(FORMATS[form].grid["scales"]))
    zeros, pack = rng.integers(0, 16, scales.shape, np.uint8), jax.jit(nibbles.pack)
    rows, levels = {
        "int8": lambda: ([codes.astype(np.int8), scales], codes.astype(np.int8)),
        "int4": lambda: ([pack(codes), scales, zeros], codes - zeros.repeat(group, 1)),
        "nf4": lambda: ([pack(codes), scales], nibbles.NF4_LEVELS.astype(jnp.bfloat16)[codes]),
        "q4_1": lambda: ([pack(codes), scales, -scales * zeros], codes - zeros.repeat(group, 1)),
    }[{"q8_0": "int8", "nf4_f32": "nf4"}.get(form, form)]()
    weights = laid_out(Matrix.from_rows(form, rows, inputs), kernels.layout)
    x, nothing = np.eye(TALL, inputs, inputs - TALL, np.float32), np.zeros((TALL, OUTPUTS), np.float32)
    expected = levels.astype(np.float32) * scales.astype(np.float32).repeat(group, 1)
    assert (
        expected[:, inputs - TALL : inputs] == np.asarray(multiply(weights, kernels, x, np.int32(TALL), nothing)).T
    ).all()


def test_every_mxfp4_code_is_widened_exactly_in_every_place_at_any_scale(interpreted):
    """The depth is a multiple of 64 and not of a step, as gpt-oss's is."""
    kernels, codes = interpreted("bfloat16"), (np.arange(OUTPUTS)[:, None] + np.arange(TALL)) % 16
    exponents = np.random.default_rng(0).integers(2, 253, (OUTPUTS, TALL // 32))
    matrix = Matrix.from_rows("mxfp4", [jax.jit(nibbles.pack)(codes), exponents.astype(np.uint8)], TALL)
    levels = codes.astype(np.uint8).view(jnp.float4_e2m1fn).astype(np.float64)
    found = multiply(laid_out(matrix, kernels.layout), kernels, np.eye(TALL, dtype=np.float32), np.int32(TALL))
    assert (levels * np.exp2(exponents.repeat(32, 1) - 127) == np.asarray(found).T).all()


@jax.jit(static_argnums=1)
def there_and_back(matrix, layout):
    """The matrix, and some rows of it, of which two do not exist."""
    moved = matrix.laid_out(layout)
    return moved.laid_out(None), moved.take(np.int32([299, 0, 256, 17, 17, 300, -1]))


@pytest.mark.parametrize(
    "form",
    ["bfloat16", "int8", "int4", "nf4", *(pytest.param(form, marks=pytest.mark.long) for form in sorted(IMPORTED))],
)
def test_a_layout_loses_nothing_and_looks_up_rows(interpreted, form):
    matrix = imported(form, OUTPUTS, 150) if form in IMPORTED else plain(form, 150)
    assert_same_bits(there_and_back(matrix, interpreted("bfloat16").layout), (matrix, there_and_back(matrix, None)[1]))


@pytest.mark.long
@pytest.mark.parametrize("form", sorted(IMPORTED))
def test_the_tpu_looks_up_rows_of_an_imported_embedding(form):
    matrix, layout = imported(form, OUTPUTS, 150), layout_for("both", Tpu("bfloat16").layout, form)
    assert_same_bits(there_and_back(matrix, layout), (matrix, there_and_back(matrix, None)[1]))


@pytest.mark.long
def test_q4_1_is_rounded_only_once_however_its_terms_cancel(interpreted):
    kernels = interpreted("bfloat16")
    matrix = imported("q4_1", OUTPUTS, inputs := depth_for(kernels, "q4_1"))
    x, nothing = np.eye(TALL, inputs, dtype=np.float32), np.zeros((TALL, OUTPUTS), np.float32)
    found = np.asarray(multiply(laid_out(matrix, kernels.layout), kernels, x, np.int32(TALL), nothing))
    assert (values_of(matrix)[:, :TALL].astype(jnp.bfloat16).astype(np.float32) == found.T).all()


@pytest.mark.parametrize("use", ["looked up", "both"])
def test_the_tpu_reads_about_one_row_of_a_quantised_embedding_for_a_token(use):
    kernels, matrix = Tpu("bfloat16"), plain("int8", 150)
    layout = layout_for(use, kernels.layout, "int8")
    assert_same_bits(there_and_back(matrix, layout), (matrix, there_and_back(matrix, None)[1]))

    def bytes_of(tree):
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    large = plain("int8", 4096, 512)
    table = laid_out.eval_shape(large, layout)
    assert bytes_of(table) / bytes_of(large) == pytest.approx(2 if use == "both" else 1, abs=0.1)
    found = equations(kernels, lambda _, table: table.take(np.int32([5])), table)
    shapes = {x.shape for x in table.arrays}
    [read] = [equation for equation in found if any(x.aval.shape in shapes for x in equation.invars)]
    assert bytes_of(read.outvars[0].aval) < 1.1 * bytes_of(large) / 512


def test_the_tpu_multiplies_by_an_embedding_only_if_it_is_laid_out_as_a_head_too():
    kernels, matrix = Tpu("bfloat16", interpret=True), plain("int8", 300)
    others = kernels, normal(40, 300), np.int32(40), normal(40, OUTPUTS)
    tied = laid_out(matrix, layout_for("both", kernels.layout, "int8"))
    assert_same_bits(multiply(tied, *others), multiply(laid_out(matrix, kernels.layout), *others))
    with pytest.raises(InputError, match="not laid out for the tpu-interpreted kernels"):
        multiply(laid_out.eval_shape(matrix, layout_for("looked up", kernels.layout, "int8")), *others)


@pytest.mark.parametrize(("tied", "use"), [(False, "looked up"), (True, "both")])
def test_a_model_on_a_tpu_lays_its_embedding_out_for_lookups(monkeypatch, tied, use):
    kernels, config = Tpu("bfloat16"), tiny.CONFIG | {"tie_word_embeddings": tied, "num_hidden_layers": 1}
    loaded = []
    for quant in ("int8", None):
        with monkeypatch.context() as patch:
            loaded.append(abstract_model(patch, config, kernels, Mesh(jax.devices()[:2], ("model",)), quant))
    for model in (loaded[0], jax.eval_shape(lambda dense: quantize(dense, "int8"), loaded[1])):
        assert model.embedding.matrix.layout == layout_for(use, kernels.layout, "int8") != kernels.layout
        assert model.blocks[0].mlp.down.matrix.layout == kernels.layout


def grouped(kernels, stack, x, starts):
    return stack.multiply_by(kernels, x, Segments(starts, jnp.arange(5, dtype=jnp.int32)))


@pytest.mark.parametrize(
    ("form", "inputs"), [("bfloat16", 1024), ("int4", 128), pytest.param("q8_0", 128, marks=pytest.mark.long)]
)
def test_grouped_products_match_the_stored_matrices_and_a_row_does_not_depend_on_its_batch(interpreted, form, inputs):
    """Five matrices, of which one has no rows, and one has more than a tile."""
    kernels, matrix, x = interpreted("bfloat16"), plain(form, inputs, 5 * 70), normal(90, inputs)
    stack, starts = laid_out(dataclasses.replace(matrix, stack=5), kernels.layout), np.int32([0, 3, 73, 73, 89, 90])
    product = jax.jit(grouped, static_argnums=0)
    whole, own = np.asarray(product(kernels, stack, x, starts)), np.repeat(np.arange(5), np.diff(starts))
    assert_close(whole, np.einsum("rd,rod->ro", x, values_of(matrix).reshape(5, 70, -1)[own]), form)
    assert_same_bits(product(kernels, stack, x[70:], np.maximum(starts - 70, 0)), whole[70:])


def test_tiles_can_keep_to_one_height_and_the_type_of_results_changes_none(interpreted):
    usual, matrix = interpreted("bfloat16"), plain("bfloat16", 1024, 5 * 70)
    one, exact = dataclasses.replace(usual, one_height=True), dataclasses.replace(usual, dtype="float32")
    weights, stack = (laid_out.eval_shape(dataclasses.replace(matrix, stack=n), usual.layout) for n in (None, 5))
    for function, arguments in [
        (lambda kernels, weights, x, live: weights.multiply(kernels, x, live), (weights, np.int32(1))),
        (grouped, (stack, np.zeros(6, np.int32))),
    ]:
        few, many = ((arguments[0], normal(rows, 1024), arguments[1]) for rows in (1, 600))
        assert sums(one, function, *few) == sums(one, function, *many)
        assert sums(exact, function, *few) == sums(usual, function, *few) != sums(usual, function, *many)

    weights = laid_out(plain("float32", depth_for(usual, "float32")), usual.layout)
    x, residual = normal(TALL, weights.shape[1]), normal(TALL, OUTPUTS)
    whole = np.asarray(multiply(weights, usual, x, np.int32(TALL), residual))
    assert_same_bits(multiply(weights, one, x[:3], np.int32(3), residual[:3]), whole[:3])


def test_a_segment_does_not_depend_on_the_others_or_on_zeros_that_pad_its_matrix(interpreted):
    assert_adapters_do_not_depend_on_each_other(interpreted("float32"))


def test_every_float16_scale_comes_back_from_a_layout(interpreted):
    scales = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 4)
    rows = [np.zeros((len(scales), 16), np.uint32), scales, (scales.view(np.uint16) % 16).astype(np.uint8)]
    back = there_and_back(Matrix.from_rows("int4", rows, 128), interpreted("bfloat16").layout)[0].arrays
    assert (np.isnan(back[1]) == np.isnan(scales)).all()
    assert_same_bits([np.nan_to_num(back[1], nan=1), back[2]], [np.nan_to_num(scales, nan=1), rows[2]])


def test_without_invariance_xla_multiplies_by_dense_matrices_only(interpreted):
    kernels, x = Accelerated(interpreted("bfloat16"), invariant=False), normal(5, 203)
    for form in ("int8", "bfloat16"):
        weights = laid_out.eval_shape(plain(form, 203, 70), kernels.layout)
        assert ("pallas_call" in str(multiply.trace(weights, kernels, x, np.int32(5)).jaxpr)) == (form == "int8")
    matrix, rounded = plain("bfloat16", 203, 70), x.astype(jnp.bfloat16).astype(np.float64)
    product = multiply(laid_out(matrix, kernels.layout), kernels, x, np.int32(5), x[:, :70])
    np.testing.assert_allclose(product, rounded @ matrix.arrays[0].astype(np.float64).T + x[:, :70], atol=1e-5)


def test_a_matrix_in_another_layout_is_refused(interpreted):
    with pytest.raises(InputError, match=r"not laid out for the .pu-interpreted kernels"):
        plain("float32", 64, 4).multiply(interpreted("float32"), normal(1, 64), np.int32(1))
