"""Attention over int4 and int3 caches, in the Pallas kernels and in those of XLA that stand in for them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from samesay.kernels import packed, probe
from samesay.kernels.accelerated import Accelerated
from samesay.kernels.gpu import Gpu
from samesay.kernels.interface import Ragged, Scores
from samesay.kernels.parts import ATTENTION
from samesay.kernels.tpu import Tpu
from samesay.kernels.xla import Xla
from samesay.kernels.xla.shapes import SHAPES
from tests.kernels.helpers import assert_same_bits
from tests.kernels.packing import KV_HEADS, balance, error, expected, pools, run, sequences
from tests.pallas.helpers import assert_lowers

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

SETTINGS = {"window": 100, "cap": 3.0, "sinks": np.linspace(-1, 4, 3 * KV_HEADS, dtype=np.float32)}
CUTS = [1, 15, 16, 17, 63, 64, 65, 99, 100, 101, 129, 190]
backends = pytest.mark.parametrize(
    "make",
    [
        pytest.param(functools.partial(Gpu, interpret=True), id="gpu", marks=pytest.mark.pallas),
        pytest.param(functools.partial(Tpu, interpret=True), id="tpu", marks=pytest.mark.pallas),
        pytest.param(functools.partial(Xla, chip="cpu"), id="xla", marks=pytest.mark.slow),
    ],
)


@functools.partial(jax.jit, static_argnums=1)
def stored(qkv, bits):
    new = packed.turned(qkv, balance(qkv.shape[2]))[:, -2 * KV_HEADS :]
    return packed.store(new.reshape(len(qkv), 2, KV_HEADS, -1), bits)


@backends
@pytest.mark.parametrize(
    ("bits", "dtype", "group", "width", "settings"),
    [
        (3, "float32", 3, 32, SETTINGS),
        pytest.param(4, "bfloat16", 7, 96, {}, marks=pytest.mark.long),
        pytest.param(4, "float32", 1, 64, {"window": 5}, marks=pytest.mark.long),
        pytest.param(3, "bfloat16", 2, 512, {}, marks=pytest.mark.long),
    ],
    ids=["capped", "padded", "windowed", "wide"],
)
def test_it_has_the_codes_of_the_definition_and_attends_over_them_in_any_chunks(
    make, bits, dtype, group, width, settings
):
    qkv, *_ = given = sequences(group, width)
    qkv[9, -1], qkv[10, -1], qkv[11, -1, 1:] = 0, qkv[10, -1] * 1e-30, 0
    (actual, *_), history = run(make(dtype), given, [], bits, dtype, **settings)
    assert_same_bits(history, stored(qkv, bits))
    assert error(actual.astype(np.float32), expected(qkv, history, bits, **settings)) < probe.TOLERANCES[dtype]
    (again, *_), rewritten = run(make(dtype), given[:1], CUTS, bits, dtype, **settings)
    assert_same_bits([again, rewritten[-64:]], [actual, history[-64:]])


@backends
def test_a_key_or_value_that_is_not_finite_spoils_just_the_tokens_that_see_it(make):
    for position, side, bad in [(70, -1, np.inf), (70, -1 - KV_HEADS, np.inf), (0, -1, np.nan)]:
        qkv, *_ = given = sequences()
        qkv[position, side, 3] = bad
        (actual, *others), _ = run(make("float32"), given, [], 3, **SETTINGS)
        assert np.flatnonzero(~np.isfinite(actual).all(axis=(1, 2))).tolist() == list(range(position, position + 100))
        assert all(np.isfinite(x).all() for x in others)


@pytest.mark.long
@pytest.mark.pallas
def test_a_value_that_float16_cannot_hold_spoils_no_earlier_token():
    qkv, *_ = given = sequences()
    qkv[60, -1] = 1e5
    (actual, *_), _ = run(Gpu("float16", interpret=True), given, [], 4, "float16")
    assert np.flatnonzero(~np.isfinite(actual).all(axis=(1, 2))).tolist() == list(range(60, len(qkv)))


@backends
@pytest.mark.long
@pytest.mark.parametrize("page_size", [32, 64])
def test_the_page_size_changes_no_bit(make, page_size):
    usual, other = (run(make("float32"), sequences(), [70], 3, page_size=x, **SETTINGS)[0] for x in (16, page_size))
    assert_same_bits(other, usual)


@backends
@pytest.mark.long
@pytest.mark.fused
def test_a_long_history_passes_the_probe(make):
    """Its chunk crosses 8,192, where the GPU's strands start again, and the TPU takes a new piece of the page table."""
    assert probe.attention(make("bfloat16"), "int4", "bfloat16", 3, 1, 22, 8230).fault is None


@backends
@pytest.mark.long
def test_a_token_with_no_page_of_either_kind_is_nan(make):
    kernels, qkv = make("float32"), np.concatenate([sequences()[1]] * 3)
    ragged = Ragged(np.arange(4, dtype=np.int32), np.ones(3, np.int32), np.int32([[0], [-1], [2]]))
    pages, recent_table = pools(kernels, 3, 16, 32, 4, "float32"), np.int32([[1], [0], [3]])
    attend = jax.jit(functools.partial(kernels.packed_attention, scores=Scores(1)))
    attended, _ = attend(qkv, pages, ragged, recent_table, balance(32))
    assert np.isnan(attended).mean(axis=(1, 2)).tolist() == [0, 1, 1]


@pytest.mark.long
@pytest.mark.pallas
def test_the_tpus_copies_are_waited_for_and_stay_in_bounds():
    """This interpreter models memory: a copy lands only when it is waited for, and unwritten memory is NaN."""
    strict = pltpu.InterpretParams(dma_execution_mode="on_wait", uninitialized_memory="nan")
    qkv = sequences(1)[0][:135]
    [actual], history = run(Tpu("float32", strict), [qkv], [130], 3)
    assert error(actual, expected(qkv, history, 3)) < probe.TOLERANCES["float32"]


@pytest.mark.long
@pytest.mark.parametrize("chip", [chip for chip in SHAPES if chip != "cpu"])
def test_xla_stands_in_with_both_kinds_of_page_in_the_shapes_of_each_chip(chip):
    kernels, (qkv, *_) = Accelerated(Tpu("bfloat16"), ((ATTENTION, Xla("bfloat16", chip)),)), sequences()
    [actual], history = run(kernels, [qkv], [70], 4, "bfloat16")
    assert error(actual, expected(qkv, history, 4)) < probe.TOLERANCES["bfloat16"]


@pytest.mark.parametrize(
    ("kv_heads", "width", "bits", "page_size", "per_head", "on_a_tpu"),
    [
        (8, 64, 4, 16, 34, 34),
        (8, 64, 3, 16, 26, 26),
        (8, 128, 4, 16, 66, 66),
        (8, 128, 3, 16, 50, 50),
        (2, 128, 3, 16, 50, 56),
        (2, 128, 3, 64, 50, 50),
        (5, 64, 4, 16, 34, 41.6),
        (8, 96, 4, 16, 50, 66),
    ],
)
def test_a_history_is_really_packed(kv_heads, width, bits, page_size, per_head, on_a_tpu):
    given = jax.ShapeDtypeStruct((3, page_size, 2, kv_heads, width + 2), np.int8)

    def size(kernels):
        arrays = jax.tree.leaves(jax.eval_shape(lambda x: kernels.to_history(x, bits), given))
        assert {len(x) for x in arrays} == {3}
        return sum(x.size * x.dtype.itemsize for x in arrays) / (3 * page_size * 2 * kv_heads)

    assert [size(x) for x in (Xla("bfloat16", "cpu"), Gpu("bfloat16"), Tpu("bfloat16"))] == [per_head] * 2 + [on_a_tpu]


@pytest.mark.pallas
@pytest.mark.parametrize(
    ("bits", "dtype", "width", "page_size"),
    [(3, "bfloat16", 96, 16), pytest.param(4, "float32", 32, 64, marks=pytest.mark.long)],
)
def test_it_lowers_for_the_chip(interpreted, bits, dtype, width, page_size):
    def attend(kernels, qkv, pages, ragged):
        sinks, balances = jnp.asarray(SETTINGS["sinks"]), jnp.asarray(balance(width))
        return kernels.packed_attention(qkv, pages, ragged, ragged.page_table, balances, Scores(0.1, 1000, 5.0), sinks)

    kernels, qkv = interpreted(dtype), jax.ShapeDtypeStruct((512, 5 * KV_HEADS, width), np.float32)
    ragged = Ragged(*(jax.ShapeDtypeStruct(shape, np.int32) for shape in [(8,), (7,), (7, 8192)]))
    assert_lowers(kernels, attend, qkv, pools.eval_shape(kernels, 99, page_size, width, bits, dtype), ragged)
