import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samesay.kernels import packed
from samesay.kernels.interface import Ragged, Scores
from samesay.kernels.reference import Reference
from tests.kernels.helpers import assert_same_bits, normal
from tests.kernels.packing import KV_HEADS, balance, error, expected, pools, run, sequences

store, read = (jax.jit(x, static_argnums=1) for x in (packed.store, packed.read))
SINKS = np.linspace(-1, 4, 3 * KV_HEADS, dtype=np.float32)


def stored(qkv, bits):
    return store(jax.jit(packed.turned)(qkv, balance(qkv.shape[2]))[:, -2 * KV_HEADS :], bits)


@pytest.mark.parametrize(("bits", "most"), [(4, 0.008), (3, 0.032)])
def test_normal_values_are_rounded_more_closely_than_by_a_fixed_lloyd_max_grid(bits, most):
    """That has mean squared errors of 0.0095 and 0.0345."""
    sizes = np.exp2(np.linspace(-80, 120, 500, dtype=np.float32))[:, None]
    x = normal(500, 64)
    assert np.mean((np.asarray(read(store(x * sizes, bits), bits)) / sizes - x) ** 2) < most


@pytest.mark.parametrize(("bits", "width", "per_head"), [(4, 64, 34), (3, 64, 26), (3, 96, 38)])
def test_a_history_is_really_packed_and_opens_again(native, bits, width, per_head):
    given = np.random.default_rng(0).integers(0, 1 << bits, (3, 32, 2, KV_HEADS, width + 2), np.int8)
    history = jax.jit(native.to_history, static_argnums=1)(given, bits)
    assert history.nbytes == 3 * 32 * 2 * KV_HEADS * per_head
    assert_same_bits(jax.jit(native.from_history, static_argnums=(1, 2))(history, bits, width), given)


@pytest.mark.slow
def test_the_reference_reads_the_first_token_and_its_own_block_unrounded():
    given = sequences()
    (actual, *_), history = run(Reference(), given, [70, 128], window=150, cap=3.0, sinks=SINKS)
    np.testing.assert_allclose(actual, expected(given[0], history, 4, 150, 3.0, SINKS), atol=1e-5)


@pytest.mark.parametrize(
    ("bits", "group", "width", "settings"),
    [
        (4, 3, 32, {}),
        (3, 3, 32, {"window": 100, "cap": 3.0, "sinks": SINKS}),
        pytest.param(4, 1, 64, {"window": 5}, marks=pytest.mark.long),
        pytest.param(3, 7, 96, {}, marks=pytest.mark.long),
        pytest.param(4, 2, 512, {}, marks=pytest.mark.long),
    ],
)
def test_native_attention_has_the_codes_of_the_definition_and_attends_over_them(native, bits, group, width, settings):
    qkv, *_ = given = sequences(group, width)
    qkv[9, -1], qkv[10, -1], qkv[11, -1, 1:] = 0, qkv[10, -1] * 1e-30, 0
    (actual, *_), history = run(native, given, [], bits, **settings)
    assert_same_bits(history.reshape(len(qkv), -1, width + 2), stored(qkv, bits))
    wanted = expected(qkv, history, bits, **settings)
    np.testing.assert_allclose(actual[:64], wanted[:64], atol=1e-5)
    assert error(actual[64:], wanted[64:]) < 0.02  # from rounding queries and weights to bytes
    for cuts in [range(1, 200), [15, 16, 17, 63, 64, 65, 129]]:
        assert_same_bits(run(native, given, cuts, bits, **settings)[0][0], actual)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.long)])
def test_the_page_size_and_the_neighbours_change_no_bit(native, dtype):
    first, *_ = given = sequences(2, 64)
    [alone], _ = run(native, [first], [], 3, dtype)
    assert np.isfinite(alone).all()
    assert_same_bits(run(native, given, range(3, 200, 3), 3, dtype, 64)[0][0], alone)


@pytest.mark.parametrize("side", [-1, -1 - KV_HEADS])
def test_a_key_or_value_that_is_not_finite_spoils_just_the_tokens_that_see_it(native, side):
    qkv, *_ = given = sequences()
    qkv[70, side, 3] = jnp.inf
    (actual, *others), _ = run(native, given, [], 3, window=100, cap=3.0, sinks=SINKS)
    assert np.flatnonzero(~np.isfinite(actual).all(axis=(1, 2))).tolist() == list(range(70, 170))
    assert all(np.isfinite(x).all() for x in others)


def test_pages_of_another_width_are_refused(native):
    pages, table = pools(native, 40, 16, 32, 4, "float32"), np.zeros((1, 1), np.int32)
    ragged, qkv = Ragged(np.int32([0, 1]), np.int32([1]), table), sequences()[1]
    for wrong, beside, message in [(3, table, "not made for this model"), (4, table + 40, "outside the cache")]:
        own = packed.Packed(pages.history, pages.recent, wrong)
        with pytest.raises(Exception, match=message):
            jax.block_until_ready(native.packed_attention(qkv, own, ragged, beside, balance(32), Scores(1)))
