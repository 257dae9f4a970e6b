"""Forward-mode and second derivatives of whole sequences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samesay.model import load, score
from tests import families, oracle, tiny

TOKENS = np.array([tiny.tokens(20)])


def along(model, direction):
    """The total logprob, as a function of the distance moved."""
    return lambda distance: score(jax.tree.map(lambda x, y: x + distance * y, model, direction), TOKENS).sum()


def forward(function):
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        pytest.param(jax.grad, jax.grad, marks=pytest.mark.slow),
        pytest.param(jax.jacfwd, jax.jacfwd, marks=pytest.mark.slow),
        pytest.param(forward, jax.grad, marks=pytest.mark.long),
        pytest.param(jax.grad, forward, marks=pytest.mark.long),
    ],
)
def test_both_derivatives_are_the_finite_differences_of_the_float64_model(pretrained, tmp_path, outer, inner):
    weights, direction = tiny.weights(), tiny.weights(1)

    @jax.jit
    def derivatives(model, direction):
        slope = inner(along(model, direction))
        return slope(0.0), outer(slope)(0.0)

    def moved(distance):
        changed = {
            name: x.astype(np.float64) + distance * direction[name].astype(np.float64) for name, x in weights.items()
        }
        return oracle.scores(changed, tiny.CONFIG, TOKENS[0].tolist()).sum()

    first, second = map(float, derivatives(pretrained().model, load(tiny.write(tmp_path, direction)).model))
    assert first == pytest.approx((moved(1e-5) - moved(-1e-5)) / 2e-5, rel=1e-4)
    assert second == pytest.approx((moved(1e-5) - 2 * moved(0) + moved(-1e-5)) / 1e-10, rel=1e-3)


@pytest.mark.long
def test_experts_have_a_gradient_for_each_example_under_vmap(tmp_path):
    model, rows = load(families.write(tmp_path, "qwen3_moe")).model, np.array([[tiny.tokens(9, x)] for x in (0, 1)])
    gradient = jax.jit(jax.grad(lambda model, tokens: score(model, tokens).sum()))
    each = jax.jit(jax.vmap(gradient, (None, 0)))(model, rows)
    for index, row in enumerate(rows):
        for mapped, alone in zip(jax.tree.leaves(each), jax.tree.leaves(gradient(model, row)), strict=True):
            np.testing.assert_allclose(mapped[index], alone, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("family", families.UNLIKE_LLAMA)
@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_in_other_families_the_second_derivative_is_the_slope_of_the_first(tmp_path, family, outer):
    model, rng = load(families.write(tmp_path, family)).model, np.random.RandomState(0)
    direction = jax.tree.map(lambda x: x * rng.normal(size=x.shape).astype(np.float32), model)
    slope = jax.jit(lambda x, *models: jax.grad(along(*models))(x))
    ahead, behind = (float(slope(x, model, direction)) for x in (3e-4, -3e-4))
    assert float(jax.jit(outer(slope))(0.0, model, direction)) == pytest.approx((ahead - behind) / 6e-4, rel=1e-2)
