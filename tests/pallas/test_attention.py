"""Compiling takes most of the time here, so tests share the shapes of a few models."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh

from samesay.cache import Span, make_batch
from samesay.cache.batch import BatchShape
from samesay.cache.spec import Spec
from samesay.kernels import probe, slots
from samesay.kernels.gpu import Gpu
from samesay.kernels.gpu.schedule import PLACES, STRANDS, schedule
from samesay.kernels.interface import Needs, Ragged, Scores
from samesay.kernels.reference import Reference
from samesay.kernels.tpu import Tpu
from tests import tiny
from tests.kernels.helpers import assert_same_bits, normal
from tests.pallas.abstract import abstract_model
from tests.pallas.helpers import assert_lowers, equations, sums

pytestmark = [pytest.mark.pallas, pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")]


class Model(NamedTuple):
    cache: str
    group: int
    kv_heads: int
    head_dim: int
    page_size: int
    longest: int = 530
    window: int | None = None
    cap: float | None = None
    sinks: bool = False
    latent: int | None = None

    @property
    def sides(self):
        return 1 if self.latent else 2

    @property
    def dtype(self):
        return "bfloat16" if self.cache == "int8" else self.cache

    def attend(self, kernels, qkv, stored, ragged):
        scores = Scores(self.head_dim**-0.5, self.window, self.cap, self.latent)
        sinks = jnp.linspace(-1, 6, self.group * self.kv_heads, dtype=jnp.float32) if self.sinks else None
        attended, pages = kernels.attention(qkv, kernels.to_pages(stored), ragged, scores, sinks)
        return attended, kernels.from_pages(pages, self.head_dim)

    def shapes(self, tokens, sequences=7, width=9):
        """Of the arrays that `attend` takes."""
        shaped, storage = jax.ShapeDtypeStruct, slots.STORAGE[self.cache]
        return (
            shaped((tokens, (self.group + self.sides) * self.kv_heads, self.head_dim), np.float32),
            shaped((9, self.page_size, self.sides, self.kv_heads, slots.width(self.head_dim, storage)), storage),
            Ragged(*(shaped(shape, np.int32) for shape in [(sequences + 1,), (sequences,), (sequences, width)])),
        )


# Its first sequence goes round all of the GPU's strands, and over two pieces of the TPU's page table.
LONG = Model("float32", 3, 1, 64, page_size=5, longest=4200)
WINDOWED = Model("bfloat16", 4, 2, 80, page_size=100, window=300)
CAPPED = Model("int8", 7, 3, 22, page_size=50, cap=5.0, sinks=True)
WIDE = Model("int8", 2, 1, 256, page_size=1, window=3)
LATENT = Model("bfloat16", 35, 1, 150, page_size=7, latent=140)  # more heads than one of the GPU's programs takes
NARROW = Model("float32", 3, 1, 28, page_size=16, window=300, sinks=True, latent=22)
DEEPSEEK = Model("bfloat16", 128, 1, 576, page_size=16, latent=512)
TOKENS = 104

attend = jax.jit(Model.attend, static_argnums=(0, 1))
store = jax.jit(slots.store, static_argnums=1)


class World:
    """Sequences whose earlier keys are in shuffled pages. The first two share a page, and all other slots are NaN."""

    def __init__(self, model):
        self.model, heads = model, (model.group + model.sides) * model.kv_heads
        self.qkv = [normal(length, heads, model.head_dim, seed=length) for length in (model.longest, 257, 256, 17, 1)]
        self.qkv[1][:40] = self.qkv[0][:40]
        # A chunk of prefill, a sequence with nothing new, drafts, a first token, a decode and a whole prompt.
        chunk = 0, model.longest - 70, model.longest
        self.mixed = [chunk, (3, 5, 5), (1, 250, 257), (4, 0, 1), (2, 255, 256), (3, 0, 17)]

    def step(self, kernels, parts, tokens=TOKENS, page_size=None):
        """`parts` gives a sequence, a start and an end for each row. Returns each one's results, and the pages."""
        page_size, kv_heads = page_size or self.model.page_size, self.model.kv_heads
        counts = [-(-len(qkv) // page_size) for qkv in self.qkv]
        tables = np.split(np.random.default_rng(page_size).permutation(sum(counts)), np.cumsum(counts)[:-1])
        tables[1][: 40 // page_size] = tables[0][: 40 // page_size]
        history = np.full((sum(counts), page_size, self.model.sides, kv_heads, self.model.head_dim), np.nan, np.float32)
        for sequence, start, _ in parts:
            oldest = Spec(self.model.window).oldest(start)  # an engine gives away the pages behind a window
            page, slot = np.divmod(np.arange(oldest, start), page_size)
            earlier = self.qkv[sequence][oldest:start, -self.model.sides * kv_heads :]
            history[tables[sequence][page], slot] = earlier.reshape(-1, *history.shape[2:])
        spans = [Span([0] * (end - start), start, tables[s][: -(-end // page_size)], 0) for s, start, end in parts]
        qkv = np.concatenate([self.qkv[sequence][start:end] for sequence, start, end in parts])
        return self.run(kernels, spans, qkv, history, tokens)

    def run(self, kernels, spans, qkv, history, tokens=TOKENS):
        width = -(-self.model.longest // history.shape[1])
        ragged = make_batch(spans, BatchShape(tokens, len(spans), 7, width)).ragged
        qkv = np.pad(qkv, [(0, tokens - len(qkv)), (0, 0), (0, 0)], constant_values=np.nan)
        stored = store(history, jnp.dtype(slots.STORAGE[self.model.cache]))
        attended, pages = jax.device_get(attend(self.model, kernels, qkv, stored, ragged))
        return [attended[a:b] for a, b in itertools.pairwise(ragged.starts[: len(spans) + 1])], pages


@functools.cache
def mixed_step(model, kernels):
    world = World(model)
    return world.step(kernels, world.mixed)


def assert_close(actual, expected, model):
    for ours, theirs in zip(actual, expected, strict=True):
        errors = np.linalg.norm(ours.astype(np.float32) - theirs, axis=2) / np.linalg.norm(theirs, axis=2)
        # The worst head of the worst token, where a probe takes the mean.
        assert (errors < 2 * probe.TOLERANCES[model.dtype]).all()


def assert_decodes_repeat(model, kernels, others, **shape):
    """Some tokens of the mixed step again, beside other neighbours. A GPU now splits those of the long sequence."""
    start, (first, _, second, _, _, third) = model.longest - 20, mixed_step(model, kernels)[0]
    again, _ = World(model).step(others, [(3, 14, 17), (1, 256, 257), (0, start, start + 4)], **shape)
    assert_same_bits([x.astype(first.dtype) for x in again], [third[14:], second[6:], first[50:54]])


@pytest.mark.parametrize(
    "model",
    [LONG, WINDOWED, CAPPED, LATENT, *(pytest.param(x, marks=pytest.mark.long) for x in (WIDE, NARROW, DEEPSEEK))],
    ids=["long", "windowed", "capped", "latent", "wide", "narrow latent", "deepseek"],
)
def test_ragged_batches_match_the_reference_and_neighbours_change_no_bit(interpreted, model):
    kernels = interpreted(model.dtype)
    (actual, pages), (expected, expected_pages) = mixed_step(model, kernels), mixed_step(model, Reference())
    assert_close(actual, expected, model)
    assert_same_bits(pages, expected_pages)
    assert_decodes_repeat(model, kernels, kernels)


def test_the_size_of_a_step_a_page_or_a_tile_changes_no_bit(interpreted):
    assert_decodes_repeat(LONG, interpreted("float32"), interpreted("float32", one_height=True), tokens=8, page_size=16)


def test_the_type_of_the_results_changes_only_their_rounding(interpreted):
    """In a small step, too, at another page size."""
    kernels, exact = interpreted("bfloat16"), interpreted("float32")
    assert_decodes_repeat(CAPPED, kernels, exact, tokens=8, page_size=16)
    assert sums(kernels, WIDE.attend, *WIDE.shapes(8)) == sums(exact, WIDE.attend, *WIDE.shapes(8)) != []


def test_decodes_on_either_side_of_a_cut_keep_their_bits_beside_a_chunk_of_prefill(interpreted):
    """The GPU's strands start again at 4096, and the second piece of the TPU's page table starts at 2560."""
    kernels, world = interpreted("float32"), World(LONG)
    cut = 4096 if isinstance(kernels, Gpu) else 2560
    [chunk], _ = world.step(kernels, [(0, cut - 64, cut + 2)])
    for position in (cut - 1, cut):
        [alone, _], _ = world.step(kernels, [(0, position, position + 1), (1, 0, 70)])
        assert_same_bits(alone[0], chunk[position - cut + 64])


def test_a_bad_key_or_value_spoils_the_tokens_that_see_it_and_no_others(interpreted):
    kernels = interpreted("bfloat16")
    clean, _ = mixed_step(WINDOWED, kernels)
    for place, bad in [(-1, np.nan), (-1, 3.4e38), (-3, np.inf)]:
        world = World(WINDOWED)
        world.qkv[0][500, place] = bad
        spoiled, _ = world.step(kernels, world.mixed)
        assert_same_bits([spoiled[0][:40], spoiled[1:]], [clean[0][:40], clean[1:]])
        assert np.isnan(spoiled[0][40:].astype(np.float32)).any(axis=(1, 2)).all()


def test_a_token_with_no_page_is_nan_and_one_can_read_what_another_writes_in_the_same_step(interpreted):
    qkv, empty = normal(40, 5, 64), np.full(mixed_step(LONG, Reference())[1].shape, np.nan, np.float32)
    spans = [Span([0] * 5, 35, [*range(7), 8]), Span([0] * 40, 0, range(8)), Span([0] * 20, 0, [9, 10, 11])]
    given = np.concatenate([qkv[35:], qkv, qkv[:20]])
    [follower, whole, short], _ = World(LONG).run(interpreted("float32"), spans, given, empty)
    assert np.isnan(np.concatenate([follower, whole, short])).any(axis=(1, 2)).tolist() == [False] * 60 + [True] * 5
    assert_same_bits([follower, short[:15]], [whole[35:], whole[:15]])


def test_heads_that_are_padded_lower_for_the_chip(interpreted):
    model = Model("int8", 4, 2, 80, page_size=16, window=1000, sinks=True)
    assert_lowers(interpreted("bfloat16"), model.attend, *model.shapes(512, width=8192))


@pytest.mark.parametrize("model", [DEEPSEEK, pytest.param(NARROW, marks=pytest.mark.long)], ids=["deepseek", "narrow"])
def test_a_latent_lowers_for_the_chip(interpreted, model):
    kernels = interpreted(model.dtype)
    assert (
        kernels.uncovered(Needs(model.dtype, model.group, 1, model.head_dim - model.latent, latent=model.latent)) == {}
    )
    assert_lowers(kernels, model.attend, *model.shapes(512, width=8192))


def test_heads_of_any_even_size_are_covered_and_the_caches_size_counts_their_padding(interpreted, monkeypatch):
    kernels, mesh = interpreted("bfloat16"), Mesh(jax.devices()[:1], ("model",))
    assert kernels.uncovered(Needs("bfloat16", 4, 2, 80)) == {}
    model = abstract_model(monkeypatch, tiny.CONFIG | {"head_dim": 80}, kernels, mesh, None)
    held = 80 if isinstance(kernels, Gpu) else 128
    assert model.cache_bytes_per_token() == model.config.layers * 2 * model.config.kv_heads * held * 2


def test_the_gpu_splits_the_longest_decodes_beside_a_chunk_of_prefill():
    lengths = np.int32([*range(3000, 3200), 100_000, 30_000, 300])
    starts = np.int32([*range(202), 205, 505])  # 201 decodes, one with drafts, and a chunk
    ragged = Ragged(starts, lengths, np.zeros((203, 1), np.int32))
    programs, placed = jax.device_get(jax.jit(schedule, static_argnums=(1, 2, 3, 4))(ragged, 512, 16, None, 1024))
    sequence, first, size, way, ways, place = (x[programs.size > 0] for x in programs)

    assert sorted(placed) == list(range(205 - PLACES, 205))
    assert (placed[place[place >= 0]] == first[place >= 0]).all()
    assert ((ways > 1) == (place >= 0)).all()
    assert set(ways[(sequence == 200) | (sequence == 201)]) == {STRANDS}
    done = np.zeros((505, STRANDS), int)
    for program in range(len(first)):
        done[first[program] : first[program] + size[program], way[program] :: ways[program]] += 1
    assert (done == 1).all()


def test_the_tpus_copies_are_waited_for_and_stay_in_bounds():
    """This interpreter models memory: a copy lands only when it is waited for, and unwritten memory is NaN."""
    strict = pltpu.InterpretParams(dma_execution_mode="on_wait", uninitialized_memory="nan")
    model = Model("int8", 4, 2, 64, page_size=3, longest=1550, window=12)  # a piece of the page table ends at 1536
    world, parts = World(model), [(0, 1530, 1550), (3, 5, 5), (1, 256, 257), (4, 0, 1)]
    actual, pages = world.step(Tpu("bfloat16", strict), parts, 32)
    expected, expected_pages = world.step(Reference(), parts, 32)
    assert_close(actual, expected, model)
    assert_same_bits(pages, expected_pages)


@pytest.mark.parametrize(("page_size", "most"), [(16, 40 << 10), (1, 400 << 10)])
def test_a_page_table_of_256_sequences_of_128k_tokens_fits_in_the_tpus_scalar_memory(page_size, most):
    """A chip has 1 MiB. Blocks count twice, since the next is copied in while one is in use."""
    model = Model("bfloat16", 4, 1, 128, page_size)
    found = equations(Tpu("bfloat16"), model.attend, *model.shapes(512, 256, (128 << 10) // page_size))
    [_, kernel] = [equation.params for equation in found if equation.primitive.name == "pallas_call"]
    prefetched, refs = kernel["grid_mapping"].num_index_operands, [x.aval for x in kernel["jaxpr"].invars]
    sizes = [4 * x.size * (1 + (index >= prefetched)) for index, x in enumerate(refs) if x.memory_space == pltpu.SMEM]
    assert 0 < sum(sizes) < most


def test_the_tpu_can_keep_to_one_height_of_tile():
    model, backends = WINDOWED._replace(kv_heads=1), [Tpu("bfloat16", one_height=one) for one in (False, True)]
    heights = [{operands[0][0][0] for operands in sums(k, model.attend, *model.shapes(8))} for k in backends]
    assert heights == [{16, 128}, {128}]
