import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samesay.cache import Span, make_batch
from samesay.cache.batch import BatchShape
from samesay.cache.spec import Spec
from samesay.kernels import slots
from samesay.kernels.interface import Ragged, Scores
from samesay.kernels.reference import Reference
from tests import oracle
from tests.kernels.helpers import assert_same_bits, normal

KV_HEADS, TOKENS = 2, 320


@functools.partial(jax.jit, static_argnums=(0, 4, 5, 7))
def attention(kernels, qkv, pages, ragged, window=None, cap=None, sinks=None, latent=None):
    return kernels.attention(qkv, pages, ragged, Scores(qkv.shape[-1] ** -0.5, window, cap, latent), sinks)


@functools.partial(jax.jit, static_argnums=range(5), static_argnames=("kv_heads", "sides"))
def pool(kernels, pages, page_size=16, head_dim=20, dtype="float32", kv_heads=KV_HEADS, sides=2):
    """Full of NaN."""
    values = jnp.full((pages, page_size, sides, kv_heads, head_dim), jnp.nan)
    return kernels.to_pages(slots.store(values, jnp.dtype(slots.STORAGE[dtype])))


def run(kernels, sequences, cuts, dtype="float32", page_size=16, window=None, cap=None, sinks=None, latent=None):
    """Feeds the sequences side by side in steps that end at `cuts`, into shuffled pages that start out as NaN.

    The pages behind a window are swapped for one that is still NaN, since an engine gives them away.
    """
    head_dim, width = sequences[0].shape[-1], -(-200 // page_size)
    pages = pool(kernels, 3 * width + 1, page_size, head_dim, dtype, **({"kv_heads": 1, "sides": 1} if latent else {}))
    tables = np.random.default_rng(0).permutation(3 * width).reshape(3, width)
    outputs = [[] for _ in sequences]
    for start, end in itertools.pairwise([0, *cuts, 200]):
        tables[:, : Spec(window).oldest(start) // page_size] = 3 * width
        parts = [sequence[start:end] for sequence in sequences]
        spans = [Span([0] * len(part), start, table, 0) for part, table in zip(parts, tables, strict=False)]
        ragged = make_batch(spans, BatchShape(TOKENS, 1, 4, width)).ragged
        qkv = np.concatenate(parts)
        qkv = np.pad(qkv, [(0, TOKENS - len(qkv)), (0, 0), (0, 0)], constant_values=np.nan)
        attended, pages = attention(kernels, qkv, pages, ragged, window, cap, sinks, latent)
        for output, part in zip(outputs, np.split(np.asarray(attended), ragged.starts[1:]), strict=False):
            output.append(part)
    return [np.concatenate(parts) for parts in outputs]


def sequences(group=3, head_dim=20):
    return [normal(length, (group + 2) * KV_HEADS, head_dim, seed=length) for length in (193, 1, 64)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_reference_attends_over_keys_as_the_cache_stores_them(dtype):
    for qkv, actual in zip(sequences(), run(Reference(), sequences(), [70], dtype), strict=True):
        keys, values = np.split(qkv[:, -2 * KV_HEADS :].astype(jnp.dtype(dtype)).astype(np.float64), 2, axis=1)
        np.testing.assert_allclose(actual, oracle.attention(qkv[:, : -2 * KV_HEADS], keys, values), atol=5e-6)


@pytest.mark.parametrize(
    ("dtype", "group", "head_dim", "page_size"),
    [
        ("float32", 1, 64, 16),
        ("bfloat16", 3, 20, 5),
        ("float16", 4, 128, 100),
        ("bfloat16", 7, 80, 1),
        ("int8", 3, 20, 5),
        pytest.param("int8", 2, 64, 16, marks=pytest.mark.long),
    ],
)
def test_native_matches_the_reference(native, dtype, group, head_dim, page_size):
    given = sequences(group, head_dim)
    actual, expected = (np.concatenate(run(k, given, [70, 71], dtype, page_size)) for k in (native, Reference()))
    np.testing.assert_allclose(actual, expected, atol=5e-6, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [pytest.param("bfloat16", marks=pytest.mark.long), "int8"])
@pytest.mark.fused
def test_chunks_neighbours_and_page_size_change_no_bit(kernels, dtype):
    first, *_ = given = sequences()
    [alone] = run(kernels, [first], [], dtype)
    assert np.isfinite(alone).all()
    for cuts, page_size in [(range(1, 200), 16), ([15, 16, 17, 63, 64, 65, 129], 16), ([33], 5), ([100], 128)]:
        assert_same_bits(run(kernels, given, cuts, dtype, page_size)[0], alone)


@pytest.mark.parametrize(
    ("dtype", "group", "head_dim", "window"),
    [("bfloat16", 3, 64, None), ("float16", 1, 128, 70), ("float32", 7, 64, 3)],
)
def test_pages_that_are_read_in_place_give_the_bits_of_those_that_are_copied(native, dtype, group, head_dim, window):
    first, *_ = given = sequences(group, head_dim)
    [copied] = run(native, [first], [], dtype, 5, window)
    for cuts, page_size in [(range(1, 200), 16), (range(2, 200, 2), 48), (range(5, 200, 5), 128)]:
        assert_same_bits(run(native, given, cuts, dtype, page_size, window)[0], copied)


@pytest.mark.parametrize(("window", "cap"), [(3, None), (70, 1.5)])
def test_windows_and_capped_scores(kernels, window, cap):
    qkv, *_ = given = sequences()
    [alone] = run(kernels, [qkv], [], window=window, cap=cap)
    expected = oracle.attention(*np.split(qkv.astype(np.float64), [-2 * KV_HEADS, -KV_HEADS], axis=1), window, cap)
    np.testing.assert_allclose(alone, expected, atol=5e-6)
    assert_same_bits(run(kernels, given, [1, 64, 65, 66, 133, 134, 150], window=window, cap=cap)[0], alone)


def test_sinks_join_the_denominator(kernels):
    (qkv, *_), sinks = (given := sequences()), np.float32([-np.inf, -3, 0.5, 2, 4.25, 200])
    [alone] = run(kernels, [qkv], [], window=70, cap=1.5, sinks=sinks)
    expected = oracle.attention(*np.split(qkv.astype(np.float64), [-2 * KV_HEADS, -KV_HEADS], axis=1), 70, 1.5, sinks)
    np.testing.assert_allclose(alone, expected, atol=5e-6)
    assert_same_bits(run(kernels, given, [1, 64, 65, 66, 133, 134, 150], window=70, cap=1.5, sinks=sinks)[0], alone)


@pytest.mark.parametrize(
    ("dtype", "heads", "window"), [("bfloat16", 21, None), pytest.param("float32", 3, 70, marks=pytest.mark.long)]
)
def test_a_latent_is_both_key_and_value(kernels, dtype, heads, window):
    qkv, *_ = given = [normal(length, heads + 1, 28, seed=length) for length in (193, 1, 64)]
    [alone] = run(kernels, [qkv], [], dtype, window=window, latent=22)
    keys = qkv[:, -1:].astype(jnp.dtype(dtype)).astype(np.float64)
    np.testing.assert_allclose(alone, oracle.attention(qkv[:, :-1], keys, keys[..., :22], window), atol=5e-6)
    qkv[170, -1, 5] = np.nan
    beside = run(kernels, given, [1, 64, 65, 66, 133, 134, 150], dtype, window=window, latent=22)[0]
    assert_same_bits(beside[:170], alone[:170])
    assert np.isnan(beside[170:]).all()


def test_an_int8_cache_stays_close():
    exact, rounded = (np.concatenate(run(Reference(), sequences(), [70], dtype)) for dtype in ("float32", "int8"))
    assert 0 < np.abs(rounded - exact).max() < 0.03


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_pages_hold_what_was_written_and_their_layout_can_be_undone(kernels, dtype):
    qkv = normal(10, 10, 20)
    qkv[3] = 0
    _, pages = attention(kernels, qkv, pool(kernels, 2, 5, 20, dtype), make_batch([Span([0] * 10, 0, [0, 1])]).ragged)
    stored = kernels.from_pages(pages, 20)
    assert_same_bits(
        stored, slots.store(jnp.array(qkv[:, -4:]).reshape(2, 5, 2, 2, 20), jnp.dtype(slots.STORAGE[dtype]))
    )
    assert_same_bits(kernels.to_pages(stored), pages)


def test_the_reference_gives_nan_to_a_token_with_no_page_and_spares_the_others():
    ragged = make_batch([Span([0] * 20, 0, [0, 2]), Span([0] * 20, 0, [1])]).ragged
    attended, _ = attention(Reference(), normal(40, 10, 20), pool(Reference(), 3), ragged)
    alone, _ = attention(
        Reference(), normal(20, 10, 20), pool(Reference(), 3), make_batch([Span([0] * 20, 0, [0, 2])]).ragged
    )
    assert np.isnan(attended).any(axis=(1, 2)).tolist() == [False] * 36 + [True] * 4
    assert_same_bits(attended[:20], alone)


def test_threads_change_no_bit(native, threads):
    threads(1)
    alone = run(native, sequences(), [70])
    threads(3)
    assert_same_bits(run(native, sequences(), [70]), alone)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_later_nan_does_not_reach_earlier_tokens(kernels, dtype):
    clean, *_ = sequences()
    spoiled = clean.copy()
    spoiled[40] = np.nan
    [expected], [actual] = run(kernels, [clean], [], dtype), run(kernels, [spoiled], [], dtype)
    assert_same_bits(actual[:40], expected[:40])
    assert np.isnan(actual[40:]).all()


def test_a_sequence_reads_pages_that_another_fills_in_the_same_step(kernels):
    qkv = normal(40, 10, 20)
    pages = pool(kernels, 4)
    ragged = make_batch([Span([0] * 8, 32, [0, 1, 3]), Span([0] * 40, 0, [0, 1, 2])]).ragged
    attended, _ = attention(kernels, np.concatenate([qkv[32:], qkv]), pages, ragged)
    assert np.isfinite(attended).all()
    assert_same_bits(attended[:8], attended[-8:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_values_are_rounded_as_numpy_rounds_them(native, dtype):
    """One token attends only to itself, so its output is its value as stored."""
    exact = np.arange(0x7C00 if dtype == "float16" else 0x7F80, dtype=np.uint16).view(jnp.dtype(dtype))
    exact = exact.astype(np.float32)[0 if dtype == "float16" else 0x80 :]
    halfway = exact[:-1] + np.diff(exact) / 2
    values = np.concatenate([exact, -halfway, np.nextafter(halfway, 0), np.nextafter(halfway, np.inf), [3.4e38]])
    qkv = np.zeros((1, 3, len(values)), np.float32)
    qkv[0, 2] = values
    pages = pool(native, 1, 1, len(values), dtype, kv_heads=1)
    attended, _ = attention(native, qkv, pages, make_batch([Span([0], 0, [0])]).ragged)
    with np.errstate(over="ignore"):
        assert (attended[0, 0] == qkv[0, 2].astype(jnp.dtype(dtype)).astype(np.float32)).all()


@pytest.mark.parametrize(
    ("starts", "lengths", "table", "message"),
    [
        ([0, 4], [4], [[2]], "outside the cache"),
        ([0, 4], [4], [[-1]], "outside the cache"),
        ([0, 4], [17], [[0]], "fit its page table"),
        ([0, 4], [3], [[0]], "cover its new tokens"),
        ([0, 5], [5], [[0]], "starts must rise"),
    ],
)
def test_native_refuses_to_reach_outside_its_arrays(native, starts, lengths, table, message):
    ragged = Ragged(*(np.array(x, np.int32) for x in (starts, lengths, table)))
    pages = pool(native, 2)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(attention(native, normal(4, 10, 20), pages, ragged))
