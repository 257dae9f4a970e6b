import dataclasses
import functools

import jax
import numpy as np

from samesay.kernels import probe
from samesay.kernels.panels import Panels
from samesay.kernels.quantised import FORMATS
from samesay.kernels.segments import Segments
from samesay.quant import Matrix, quantize


@functools.partial(jax.jit, static_argnames=("form", "bits", "layout"))
def packed(values, form, bits=4, layout=Panels()):  # noqa: B008  (it is frozen)
    return quantize(values, form, bits=bits).laid_out(layout)


laid_out = jax.jit(Matrix.laid_out, static_argnums=1)


def imported(form, outputs, inputs):
    """Plain rows as other projects fill them: with the code -128, negative scales, and some that are subnormal."""
    depth = inputs + -inputs % FORMATS[form].group
    codes, scales, *offsets = probe.random_rows(form, "float32", outputs, depth, np.random.default_rng(1))
    if FORMATS[form].bits == 8:
        codes[:, ::7] = -128
    if form == "mxfp4":  # its scales are exponents
        scales[1::5] -= 10
        return Matrix.from_rows(form, [codes, scales], inputs)
    for sizes in (scales, *offsets) if form == "q4_1" else (scales,):
        sizes[::2, ::2] *= -1
        sizes[1::5] /= 1024
    return Matrix.from_rows(form, [codes, scales, *offsets], inputs)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_same_bits(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def assert_row_invariant(function, *arrays):
    """`function(live, *arrays)` gives each row the same bits at any height, in any place, beside any padding."""
    function, rows = jax.jit(function), len(jax.tree.leaves(arrays)[0])
    whole = function(np.int32(rows), *arrays)
    order = np.random.default_rng(1).permutation(rows)
    for height, live in [(1, 1), (5, 5), *((rows, live) for live in (2, 3, 4, 7, 13, rows))]:
        chosen = order[-height:]
        part = function(np.int32(live), *jax.tree.map(lambda x, chosen=chosen: x[chosen], arrays))
        for got, expected in zip(jax.tree.leaves(part), jax.tree.leaves(whole), strict=True):
            assert_same_bits(np.asarray(got)[:live], np.asarray(expected)[chosen[:live]])


def assert_adapters_do_not_depend_on_each_other(kernels):
    @jax.jit
    def product(x, matrices, starts, chosen):
        plain = Matrix.from_rows("dense", [matrices.reshape(-1, x.shape[1])], x.shape[1])
        stack = dataclasses.replace(plain, stack=len(matrices)).laid_out(kernels.layout)
        return stack.multiply_by(kernels, x, Segments(starts, chosen))

    x, matrices = np.pad(normal(40, 5), [(0, 0), (0, 295)]), normal(3, 70, 300, seed=1)
    matrices[0] = np.nan  # it is never chosen
    mixed = product(x, matrices, np.int32([0, 3, 3, 9, 30, 33]), np.int32([1, 0, -1, 2, 2]))
    alone = product(x[9:33, :5], matrices[2:, :, :5], np.int32([0, 24]), np.int32([0]))
    assert_same_bits(mixed[9:33], alone)
    np.testing.assert_allclose(alone, x[9:33] @ matrices[2].T, atol=1e-5)
    np.testing.assert_allclose(mixed[:3], x[:3] @ matrices[1].T, atol=1e-5)
