"""Reading and patching activations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samesay import InputError
from samesay.model import activations, load, logits, score
from tests import families, tiny

TOKENS = np.array([tiny.tokens(20, seed) for seed in range(2)])


@pytest.mark.parametrize("family", ["llama", *(pytest.param(x, marks=pytest.mark.long) for x in families.UNLIKE_LLAMA)])
def test_the_branches_add_up_and_a_patch_that_changes_nothing_changes_no_bit(tmp_path, family):
    @jax.jit
    def run(model):
        same = dict.fromkeys([("attention", 0), ("mlp", -1), ("residual", -1)], lambda x: x * 1)
        return activations(model, TOKENS), model(TOKENS), model(TOKENS, patch=same)

    seen, plain, patched = jax.device_get(run(model := load(families.write(tmp_path, family)).model))
    assert (len(seen.residual), len(seen.mlp), seen.attention[0].shape) == (3, 2, (2, 20, model.config.hidden))
    np.testing.assert_allclose(seen.residual[0] + seen.attention[0] + seen.mlp[0], seen.residual[1], atol=1e-5)
    assert np.array_equal(plain, patched)


@pytest.mark.slow
def test_patches_from_another_run_make_it_that_run_under_vmap(pretrained):
    def constant(x):
        return lambda _: x

    def patched(model, site, other):
        clean = activations(model, other[None])
        places = [("residual", 1)] if site == "residual" else [("residual", 0), ("attention", 0), ("mlp", 0)]
        patch = {(name, layer): constant(getattr(clean, name)[layer]) for name, layer in places}
        return logits(model, np.full((1, 20), 5), patch=patch)[0]

    @jax.jit
    def run(model):
        ablated = activations(model, TOKENS, patch={("mlp", 0): jnp.zeros_like})
        by_site = [jax.vmap(lambda row, site=site: patched(model, site, row))(TOKENS) for site in ("residual", "both")]
        return logits(model, TOKENS), *by_site, ablated

    plain, by_stream, by_branches, ablated = jax.device_get(run(pretrained().model))
    assert np.array_equal(by_stream, plain)
    np.testing.assert_allclose(by_branches, plain, atol=1e-4)
    assert not ablated.mlp[0].any()
    np.testing.assert_allclose(ablated.residual[0] + ablated.attention[0], ablated.residual[1], atol=1e-5)


@pytest.mark.slow
def test_gradients_reach_a_patch_and_pass_through_what_is_read(pretrained):
    def loss(nudge, model):
        seen = activations(model, TOKENS, patch={("attention", 0): lambda x: x + nudge[None, None]})
        return jnp.sin(seen.mlp[1]).sum() + seen.residual[2][:, -1, 0].sum()

    model, both = pretrained().model, jax.jit(jax.value_and_grad(loss))
    direction = np.random.RandomState(0).normal(size=model.config.hidden).astype(np.float32)
    slope = (both(1e-3 * direction, model)[0] - both(-1e-3 * direction, model)[0]) / 2e-3
    assert float(both(0 * direction, model)[1] @ direction) == pytest.approx(float(slope), rel=5e-3)


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (lambda x: x, "must map places"),
        ({3: abs}, "a place to patch is"),
        ({("mlp", 2): abs}, "from -2 to 1"),
        ({("mlp", 1): abs, ("mlp", -1): abs}, "two patches"),
        ({("residual", 0): 0}, "must be a function"),
        ({("residual", 0): lambda x: x[0]}, r"must return an array of \[2, 20,"),
    ],
)
def test_a_bad_patch_is_refused(pretrained, patch, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda model: score(model, TOKENS, patch=patch), pretrained().model)
