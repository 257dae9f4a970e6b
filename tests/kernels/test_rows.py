import numpy as np
import pytest
from scipy import special

from samesay.kernels.formulas import ClampedSwiglu
from samesay.kernels.reference import Reference
from tests.kernels.helpers import assert_row_invariant, normal

ROWS = 21
SCALES = np.logspace(-3, 3, ROWS, dtype=np.float32)[:, None]


def rms_norm(width):
    weight = normal(width, seed=2)
    return lambda kernels, live, x: kernels.rms_norm(x, weight, 1e-5, live), [normal(ROWS, width)]


def rotate(half):
    angles = normal(ROWS, half, seed=2)
    arrays = [normal(ROWS, 5, 2 * half), np.cos(angles), np.sin(angles)]
    return lambda kernels, live, *arrays: kernels.rotate(*arrays, 3, live), arrays


def layer_norm(width):
    weight = normal(width, seed=2)
    return lambda kernels, live, x: kernels.rms_norm(x, weight, 1e-5, live, True), [normal(ROWS, width) + 0.5]


def activation(kind):
    def operation(width):
        return lambda kernels, live, x: kernels.activate(x, kind, live), [normal(ROWS, 2 * width) * SCALES]

    operation.__name__ = kind if isinstance(kind, str) else "clamped_swiglu"
    return operation


def soft_cap(width):
    return lambda kernels, live, x: kernels.soft_cap(x, 3.0, live), [normal(ROWS, width) * SCALES]


KINDS = "swiglu", "geglu", "glu", "gelu", "erf_gelu", ClampedSwiglu(1.702, 7)
OPERATIONS = [rms_norm, layer_norm, rotate, *map(activation, KINDS), soft_cap]


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("size", [3, 961])
def test_native_matches_the_reference(native, operation, size):
    call, arrays = operation(size)
    actual, expected = (call(kernels, np.int32(ROWS), *arrays) for kernels in (native, Reference()))
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.fused
def test_a_row_does_not_depend_on_its_batch(kernels, operation):
    call, arrays = operation(961)
    assert_row_invariant(lambda *arguments: call(kernels, *arguments), *arrays)


def test_a_clamped_swiglu_limits_its_gate_from_above_and_the_rest_on_both_sides_and_keeps_nan(kernels):
    gate, up = (x.reshape(1, -1) for x in np.meshgrid(*[np.float32([-9, -2, -0.5, 0, 1, 2.5, 40, np.nan])] * 2))
    low = np.minimum(gate, 2).astype(np.float64)
    found = kernels.activate(np.concatenate([gate, up], axis=1), ClampedSwiglu(1.3, 2), np.int32(1))
    np.testing.assert_allclose(found, low * special.expit(1.3 * low) * (up.clip(-2, 2) + 1), rtol=2e-6)


def test_the_exact_gelu_is_exact_to_a_rounding(native):
    x = np.r_[np.linspace(-12, 12, 4001), -1e30, 1e30].astype(np.float32)[None]
    exact = x * special.ndtr(x.astype(np.float64))
    np.testing.assert_allclose(native.activate(x, "erf_gelu", np.int32(1)), exact, rtol=2e-7, atol=2e-7)
