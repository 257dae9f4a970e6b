import numpy as np
import pytest

from samesay.quant import gptq
from tests.kernels.helpers import normal, packed
from tests.quant.test_rounding import whole

WEIGHTS = normal(40, 100, seed=1) / 10


def inputs(seed):
    """Correlated, and of very unequal sizes."""
    mixing = normal(20, 100, seed=2) * np.exp(normal(100, seed=3))
    return normal(2000, 20, seed=seed) @ mixing + normal(2000, 100, seed=seed + 1)


def solve(x, bits=4, damping=0.01, act_order=True):
    matrix, factored = gptq.solve(WEIGHTS, gptq.second_moments(x), bits=bits, damping=damping, act_order=act_order)
    assert factored
    return matrix


def held_out_error(matrix):
    return np.mean((inputs(20) @ (whole(matrix) - WEIGHTS).T) ** 2)


@pytest.mark.parametrize("act_order", [False, True])
def test_it_takes_the_steps_of_the_papers_algorithm(act_order):
    """The paper's own form: round a column, spread its error through the inverse Hessian, and remove it from that."""
    x = inputs(10).astype(np.float64)
    matrix = solve(inputs(10), act_order=act_order)
    _, scales, zeros = (np.asarray(array, np.float64) for array in matrix.to_rows())
    hessian = x.T @ x
    hessian += 0.01 * np.diag(np.median(np.diag(hessian)) + np.diag(hessian) / 100)
    energy = np.diag(hessian)
    strongest_first = sorted(range(100), key=lambda k: (-energy[k // 32 * 32 :][:32].max(), -energy[k]))
    inverse, weights = np.linalg.inv(hessian), WEIGHTS.astype(np.float64)
    expected = np.zeros_like(weights)
    for k in strongest_first if act_order else range(100):
        scale, zero = scales[:, k // 32], zeros[:, k // 32]
        expected[:, k] = (np.clip(np.round(weights[:, k] / scale) + zero, 0, 15) - zero) * scale
        weights -= np.outer((weights[:, k] - expected[:, k]) / inverse[k, k], inverse[k])
        inverse -= np.outer(inverse[k], inverse[k]) / inverse[k, k]
    np.testing.assert_allclose(whole(matrix), expected, atol=1e-7)


@pytest.mark.parametrize("bits", [3, 4])
def test_it_beats_rounding_on_new_inputs_and_activation_order_helps(bits):
    ordered, unordered = (held_out_error(solve(inputs(10), bits, act_order=order)) for order in (True, False))
    assert ordered < unordered < 0.7 * held_out_error(packed(WEIGHTS, "int4", bits=bits))


@pytest.mark.parametrize("x", [np.zeros((2000, 100), np.float32), inputs(10) * (np.arange(100) % 2).astype(np.float32)])
def test_inputs_that_calibration_never_saw_keep_their_weights(x):
    np.testing.assert_allclose(whole(solve(x))[:, ::2], WEIGHTS[:, ::2], atol=0.08)


def test_each_group_keeps_the_best_of_its_trial_grids():
    """With unrelated inputs of one size, that is the grid with the least squared error."""
    groups = WEIGHTS[:, :96].reshape(-1, 32).T
    scale, zero = (np.asarray(x)[:, None] for x in gptq._trial_grids(groups, 4))
    tried = (((np.clip(np.round(groups / scale) + zero, 0, 15) - zero) * scale - groups) ** 2).sum(axis=1)
    matrix, _ = gptq.solve(WEIGHTS, np.eye(100, dtype=np.float32), bits=4, damping=0.01, act_order=True)
    errors = ((whole(matrix) - WEIGHTS)[:, :96].reshape(-1, 32) ** 2).sum(axis=1)
    np.testing.assert_allclose(errors, tried.min(axis=0), rtol=1e-4)
    assert len(set(tried.argmin(axis=0))) > 5


def test_one_massive_activation_does_not_damp_the_other_inputs():
    x = inputs(10)
    x[0] = 1e6 * (np.arange(100) == 7)
    assert held_out_error(solve(x)) < 0.3 * held_out_error(packed(WEIGHTS, "int4"))


@pytest.mark.parametrize("has_residual", [False, True])
def test_a_matrix_makes_up_for_the_drift_that_its_inputs_predict(has_residual):
    def rows(seed):
        x = normal(2000, 100, seed=seed)
        return x, x @ normal(100, 100, seed=4) / 50, x @ normal(100, 40, seed=5) / 20 if has_residual else None

    x, drift, carried = rows(10)
    corrected = np.asarray(gptq.without_drift(WEIGHTS, gptq.second_moments(x), x, drift, carried))
    x, drift, carried = rows(20)
    wanted = (x + drift) @ WEIGHTS.T + (carried if has_residual else 0)
    assert np.mean((x @ corrected.T - wanted) ** 2) < 0.05 * np.mean((x @ WEIGHTS.T - wanted) ** 2)


def test_moments_that_cannot_be_factored_are_reported():
    _, factored = gptq.solve(WEIGHTS, np.ones((100, 100), np.float32), bits=4, damping=1e-12, act_order=True)
    assert not factored
