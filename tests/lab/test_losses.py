"""The loss on packed rows and its gradient, against those of padded rows on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samesay.lab import losses
from samesay.lab.examples import Example
from samesay.lab.packing import Shape, packed
from samesay.model import adapt, load, score
from tests import families, tiny

LENGTHS = 70, 9, 33, 2, 20, 66, 41, 12, 70, 50  # in five rows, so that the last pass has empty ones
EXAMPLES = [Example(tiny.tokens(n, i), [x >= n // 2 for x in range(n)]) for i, n in enumerate(LENGTHS)]


def padded_loss(adapter, model, key):
    tokens, counted = (np.array([row + [0] * (70 - len(row)) for row in rows]) for rows in zip(*EXAMPLES, strict=True))
    logprobs = score(adapt(model, adapter), tokens, lengths=np.array(LENGTHS), key=key, dropout=0.1)
    return -jnp.where(counted[:, 1:] > 0, logprobs, 0).sum()


@pytest.mark.parametrize(
    ("family", "axes"),
    [
        pytest.param(None, {"data": 2, "model": 2}, marks=pytest.mark.slow),
        pytest.param(None, {"model": 1, "data": 4}, marks=pytest.mark.long),
        pytest.param("qwen3_moe", {"other": 2, "model": 2}, marks=pytest.mark.long),
    ],
)
def test_packed_rows_on_a_mesh_have_the_loss_and_gradient_of_padded_ones(folder, pretrained, tmp_path, family, axes):
    source = families.write(tmp_path, family) if family else folder
    model, key = (load(source) if family else pretrained()).model, jax.random.key(3)
    adapter = families.random_adapter(model, rank=2, targets=["k_proj", "o_proj"])
    spread = load(source, mesh=losses.training_mesh(jax.make_mesh(tuple(axes.values()), tuple(axes)), model.config))
    zeros, passes = jax.tree.map(np.zeros_like, (np.float32(0), adapter)), list(packed(EXAMPLES, Shape(4, 80, 3)))
    found = [jax.device_get(losses.add_gradient(zeros, spread.model, adapter, rows, key, 0.1)) for rows in passes]
    expected = jax.jit(jax.value_and_grad(padded_loss))(adapter, model, key)
    assert (len(passes), (passes[1].segments[-1] < 0).all()) == (2, True)
    for first, second, theirs in zip(*map(jax.tree.leaves, (*found, expected)), strict=True):
        np.testing.assert_allclose(first + second, theirs, atol=1e-5 * np.abs(theirs).max())


@pytest.mark.long
def test_quantising_the_scales_on_a_mesh_saves_room_and_hardly_moves_a_weight(tmp_path):
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    single = load(tiny.write(tmp_path, **tiny.WIDE), quant="nf4", mesh=mesh).model
    matrices = [model.blocks[0].mlp.down.matrix for model in (single, losses.frozen(single))]
    assert sum(x.nbytes for x in matrices[1].arrays) < sum(x.nbytes for x in matrices[0].arrays)
    (codes, scales), (same, rounded) = (jax.device_get(jax.jit(lambda x: x.to_rows())(x)) for x in matrices)
    assert ((codes == same).all(), (scales != rounded).any()) == (True, True)
    np.testing.assert_allclose(rounded.astype(np.float32), scales.astype(np.float32), rtol=0.02)
