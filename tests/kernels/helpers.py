import functools

import jax
import numpy as np

from samesay.kernels.panels import Panels
from samesay.quant import quantize


@functools.partial(jax.jit, static_argnames=("form", "bits", "layout"))
def packed(values, form, bits=4, layout=Panels()):  # noqa: B008  (it is frozen)
    return quantize(values, form, bits=bits).laid_out(layout)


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
