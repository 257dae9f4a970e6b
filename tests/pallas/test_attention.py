import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from samesay.cache import Span, make_batch
from samesay.cache.batch import BatchShape
from samesay.kernels import probe, slots
from samesay.kernels.interface import Scores
from samesay.kernels.reference import Reference
from samesay.kernels.tpu import Tpu
from tests.kernels.helpers import assert_same_bits, normal

pytestmark = pytest.mark.pallas


@functools.partial(jax.jit, static_argnums=(0, 4))
def attention(kernels, qkv, pages, ragged, scores):
    return kernels.attention(qkv, pages, ragged, scores)


@functools.partial(jax.jit, static_argnums=(0, 2))
def paged(kernels, history, cache):
    return kernels.to_pages(slots.store(history, jnp.dtype(slots.STORAGE[cache])))


class World:
    """Sequences whose earlier keys are in shuffled pages. The first two share a page, and all other slots are NaN."""

    def __init__(self, cache, group, kv_heads, head_dim, window=None, cap=None, lengths=(530, 257, 256, 17, 1)):
        self.cache, self.kv_heads, self.scores = cache, kv_heads, Scores(head_dim**-0.5, window, cap)
        self.qkv = [normal(length, (group + 2) * kv_heads, head_dim, seed=length) for length in lengths]
        self.qkv[1][:40] = self.qkv[0][:40]

    def step(self, kernels, parts, tokens, page_size=16):
        """`parts` gives a sequence, a start and an end for each row. Returns each one's results, and the pages."""
        width, head_dim = -(-max(map(len, self.qkv)) // page_size), self.qkv[0].shape[2]
        tables = np.random.default_rng(page_size).permutation(len(self.qkv) * width).reshape(-1, width)
        tables[1, : 40 // page_size] = tables[0, : 40 // page_size]
        history = np.full((tables.size, page_size, 2, self.kv_heads, head_dim), np.nan, np.float32)
        for sequence, start, _ in parts:
            page, slot = np.divmod(np.arange(start), page_size)
            earlier = self.qkv[sequence][:start, -2 * self.kv_heads :]
            history[tables[sequence, page], slot] = earlier.reshape(start, *history.shape[2:])
        spans = [Span([0] * (end - start), start, tables[s, : -(-end // page_size)], 0) for s, start, end in parts]
        ragged = make_batch(spans, BatchShape(tokens, 1, min(tokens, 7), width)).ragged
        qkv = np.concatenate([self.qkv[sequence][start:end] for sequence, start, end in parts])
        qkv = np.pad(qkv, [(0, tokens - len(qkv)), (0, 0), (0, 0)], constant_values=np.nan)
        attended, pages = attention(kernels, qkv, paged(kernels, history, self.cache), ragged, self.scores)
        bounds = itertools.pairwise(ragged.starts[: len(parts) + 1])
        return [np.asarray(attended)[a:b] for a, b in bounds], kernels.from_pages(pages, head_dim)


MIXED = [(0, 460, 530), (3, 5, 5), (1, 250, 257), (4, 0, 1), (2, 255, 256), (3, 0, 17)]


def assert_close(actual, expected, cache):
    tolerance = probe.TOLERANCES["bfloat16" if cache == "int8" else cache]
    for ours, theirs in zip(actual, expected, strict=True):
        errors = np.linalg.norm(ours.astype(np.float32) - theirs, axis=2) / np.linalg.norm(theirs, axis=2)
        assert (errors < 2 * tolerance).all()  # the worst head of the worst token, where a probe takes the mean


@pytest.mark.parametrize(
    ("cache", "group", "kv_heads", "head_dim", "window", "cap", "page_size"),
    [
        ("float32", 3, 3, 64, None, None, 5),
        ("float32", 1, 2, 128, 70, 1.5, 16),
        ("bfloat16", 4, 2, 128, None, None, 16),
        ("bfloat16", 2, 1, 256, 300, None, 100),
        ("int8", 7, 3, 64, None, 5.0, 50),
        ("int8", 2, 2, 256, 3, None, 1),
    ],
)
def test_ragged_batches_match_the_reference_and_change_no_bit(
    interpreted, cache, group, kv_heads, head_dim, window, cap, page_size
):
    kernels, world = (
        interpreted("bfloat16" if cache == "int8" else cache),
        World(cache, group, kv_heads, head_dim, window, cap),
    )
    actual, pages = world.step(kernels, MIXED, 128, page_size)
    expected, expected_pages = world.step(Reference(), MIXED, 128, page_size)
    assert_close(actual, expected, cache)
    assert_same_bits(pages, expected_pages)

    # In a small step, at another page size, beside other neighbours.
    again, _ = world.step(kernels, [(3, 14, 17), (1, 256, 257), (0, 510, 514)], 8)
    assert_same_bits(again, [actual[5][14:], actual[2][6:], actual[0][50:54]])


def test_a_context_that_goes_round_all_the_strands(interpreted):
    kernels, world = interpreted("float32"), World("float32", 2, 1, 64, lengths=(4500, 4097))
    actual, _ = world.step(kernels, [(0, 4430, 4500), (1, 4094, 4097)], 80)
    assert_close(actual, world.step(Reference(), [(0, 4430, 4500), (1, 4094, 4097)], 80)[0], "float32")
    for sequence, position in [(0, 4499), (1, 4096), (1, 4095)]:
        [alone], _ = world.step(kernels, [(sequence, position, position + 1)], 1)
        assert_same_bits(alone[0], actual[sequence][position - len(world.qkv[sequence])])


@pytest.mark.parametrize("cache", ["bfloat16", "int8"])
def test_the_tpus_copies_are_waited_for_and_stay_in_bounds(cache):
    """This interpreter models memory: a copy lands only when it is waited for, and unwritten memory is NaN."""
    strict = pltpu.InterpretParams(dma_execution_mode="on_wait", uninitialized_memory="nan")
    world, parts = World(cache, 4, 2, 64), [(0, 510, 530), (3, 5, 5), (1, 256, 257), (4, 0, 1)]
    actual, pages = world.step(Tpu("bfloat16", strict), parts, 32, 100)
    expected, expected_pages = world.step(Reference(), parts, 32, 100)
    assert_close(actual, expected, cache)
    assert_same_bits(pages, expected_pages)


@pytest.mark.parametrize(("place", "bad"), [(-1, np.nan), (-1, 3.4e38), (-3, np.inf)])
def test_a_bad_key_or_value_spoils_the_tokens_that_see_it_and_no_others(interpreted, place, bad):
    kernels, world = interpreted("bfloat16"), World("bfloat16", 4, 2, 128)
    clean, _ = world.step(kernels, MIXED, 128)
    world.qkv[0][500, place] = bad
    spoiled, _ = world.step(kernels, MIXED, 128)
    assert_same_bits([spoiled[0][:40], spoiled[1:]], [clean[0][:40], clean[1:]])
    assert np.isnan(spoiled[0][40:].astype(np.float32)).any(axis=(1, 2)).all()


def test_a_token_with_no_page_is_nan_and_one_can_read_what_another_writes_in_the_same_step(interpreted):
    kernels, qkv = interpreted("float32"), normal(40, 4, 64)
    spans = [Span([0] * 8, 32, [0, 1, 3]), Span([0] * 40, 0, [0, 1, 2]), Span([0] * 20, 0, [4])]
    pages = paged(kernels, np.full((5, 16, 2, 1, 64), np.nan, np.float32), "float32")
    given = np.concatenate([qkv[32:], qkv, qkv[:20]])
    attended, _ = attention(kernels, given, pages, make_batch(spans).ragged, Scores(0.125))
    assert np.isnan(attended).any(axis=(1, 2)).tolist() == [False] * 64 + [True] * 4
    assert_same_bits([attended[:8], attended[48:64]], [attended[40:48], attended[8:24]])
