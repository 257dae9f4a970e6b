import types

import jax
import numpy as np
import pytest

from samesay.model.layers.step import Step
from tests.kernels.helpers import normal


@pytest.mark.fused
@pytest.mark.parametrize("rows", [1, 4])
def test_a_scaled_value_is_rounded_before_its_sum_even_if_that_is_scaled_again(kernels, rows):
    @jax.jit
    def twice(x, y, live):
        step = types.SimpleNamespace(kernels=kernels, live=live)
        return Step.scale(step, Step.scale(step, x, 3.3) + y, 0.7)

    x, y = normal(rows, 44), normal(rows, 44, seed=1)
    assert (twice(x, y, np.int32(rows)) == (x * np.float32(3.3) + y) * np.float32(0.7)).all()
