import jax
import numpy as np
import pytest

from samesay.kernels import probe
from samesay.kernels.interface import Filters
from samesay.kernels.reference import Reference
from tests.kernels.helpers import assert_same_bits, normal

pytestmark = pytest.mark.pallas


@pytest.mark.parametrize(
    ("dtype", "heads", "head_dim"), [("float32", 5, 64), ("bfloat16", 19, 128), ("float32", 2, 256)]
)
def test_small_operations_match_the_reference_and_keep_their_bits(interpreted, dtype, heads, head_dim):
    assert probe.small_operations(interpreted(dtype), dtype, head_dim, heads).fault is None


@jax.jit(static_argnums=0)
def sample(kernels, logits, keys, filters):
    live = np.int32(len(logits))
    tokens, drawn = kernels.draw(logits, keys, filters, live)
    return tokens, drawn, *kernels.logprobs(logits, tokens, np.full(len(logits), 7, np.int32), 7, live)


@pytest.mark.parametrize("vocabulary", [301, 20_000])
def test_the_sampler_draws_the_references_tokens_in_any_batch(interpreted, vocabulary):
    kernels, rng, rows = interpreted("float32"), np.random.default_rng(0), 48
    logits = 4 * normal(rows, vocabulary)
    logits[::3] = np.round(logits[::3])  # ties, and zeros of both signs
    logits[1::6] -= 40
    filters = Filters(
        rng.choice(np.float32([0, 1e-30, 0.7, 1, 1.5, 1e30]), rows),
        rng.choice(np.int32([0, 0, 1, 40, vocabulary // 2, 2**31 - 1]), rows),
        rng.choice(np.float32([1, 1, 0.9, 0.5, 1e-6]), rows),
        rng.choice(np.float32([0, 0, 0.05, 1]), rows),
        rng.choice(np.float32([0, 0, 0, 0.003, 2]), rows),
        rng.choice(np.float32([1, 1, 0.8, 1e-6]), rows),
    )
    keys = rng.integers(0, 2**32, (rows, 2), np.uint32)
    actual, expected = (sample(k, logits, keys, filters) for k in (kernels, Reference()))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)
    for row in range(0, rows, 5):
        alone = sample(kernels, *jax.tree.map(lambda x, row=row: x[row : row + 1], (logits, keys, filters)))
        assert_same_bits(list(alone), [x[row : row + 1] for x in actual])

    logits[[2, 3, 4], [5, -1, 200]] = np.nan, np.inf, -np.inf
    tokens, _, chosen, *_ = sample(kernels, logits, keys, filters)
    assert np.flatnonzero(np.isnan(chosen)).tolist() == [2, 3, 4]
    assert 0 <= tokens.min() <= tokens.max() < vocabulary
