"""Sequences that go through a delta rule in steps, and the checks that every backend's kernel must pass."""

import functools

import jax
import numpy as np
import pytest

from samesay.kernels import probe
from samesay.kernels.recurrence import DeltaShape, StatePages, Trail
from tests.kernels.helpers import assert_same_bits, normal

# Keys cross a vector of any instruction set, and values a strip of columns of any backend.
ODD = DeltaShape(key_heads=2, heads=4, key_dim=19, value_dim=70, taps=4)
QWEN3_5_SMALL, QWEN3_NEXT = DeltaShape(16, 16, 128, 128, 4), DeltaShape(16, 32, 128, 128, 4)
LENGTH, SEQUENCES = 45, 5


@functools.partial(jax.jit, static_argnums=0)
def recur(kernels, rule, x, pages, starts, positions, table):
    return kernels.recur(rule, x, pages, Trail.of(starts, positions, table, pages))


class World:
    """Each sequence has shuffled pages of its own, or a `ring` of them that it reuses. They start full of NaN."""

    def __init__(self, shape=ODD, page_size=5, ring=None):
        rng, places = np.random.default_rng(0), -(-LENGTH // page_size)
        self.rule, self.x = probe.random_rule(shape, rng), normal(SEQUENCES, LENGTH, shape.channels + 2 * shape.heads)
        own = rng.permutation(SEQUENCES * places).astype(np.int32).reshape(SEQUENCES, places)
        self.table = own[:, np.arange(places) % (ring or places)]
        empty = jax.eval_shape(lambda: StatePages.empty(self.rule.start(), self.x.shape[2], own.size, page_size))
        self.pages = jax.tree.map(lambda x: np.full(x.shape, np.nan, np.float32), empty)

    def arguments(self, parts, tokens=64, seats=6):
        """A step's, from its (sequence, start, end). It is padded with NaN."""
        rows = np.concatenate([self.x[sequence, start:end] for sequence, start, end in parts])
        x = np.pad(rows, [(0, tokens - len(rows)), (0, 0)], constant_values=np.nan)
        starts = np.pad(np.cumsum([0, *(end - start for _, start, end in parts)]), (0, seats - len(parts)), "edge")
        positions = np.pad(np.concatenate([np.arange(*part[1:]) for part in parts]), (0, tokens - len(rows)))
        table = np.pad(self.table[[part[0] for part in parts]], [(0, seats - len(parts)), (0, 0)])
        return self.rule, x, self.pages, starts.astype(np.int32), positions.astype(np.int32), table

    def step(self, kernels, parts, **sizes):
        """Each part's outputs."""
        arguments = self.arguments(parts, **sizes)
        outputs, self.pages = jax.device_get(recur(kernels, *arguments))
        return np.split(outputs, arguments[3][1:])[: len(parts)]

    def whole(self, kernels):
        """Each sequence's outputs, from a step to itself."""
        return [self.step(kernels, [(sequence, 0, LENGTH)])[0] for sequence in range(SEQUENCES)]


def assert_close_to(other, kernels, **options):
    worlds = World(**options), World(**options)
    for parts in [(1, 0, 37), (2, 0, 0), (0, 0, 3), (3, 0, 20)], [(0, 3, 45), (3, 20, 21), (1, 37, 40)]:
        actual, expected = (world.step(k, parts) for world, k in zip(worlds, (kernels, other), strict=True))
        assert np.isfinite(np.concatenate(expected)).all()
        for a, b in zip(*map(jax.tree.leaves, [(actual, worlds[0].pages), (expected, worlds[1].pages)]), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)  # and NaN wherever nothing should be written


def assert_steps_do_not_matter(kernels, **options):
    """Any cuts, in any batch and any place in it, with drafts that are taken back."""
    first, world, rng = World(**options), World(**options), np.random.default_rng(1)
    whole, done, rolled_back = first.whole(kernels), [0] * SEQUENCES, 0
    assert np.isfinite(whole).all()
    while min(done) < LENGTH:
        chosen = rng.permutation(SEQUENCES)[: rng.integers(1, 5)]
        parts = [(s, done[s], min(LENGTH, done[s] + rng.choice([0, 1, 1, 2, 5, 16]))) for s in chosen]
        if is_wrong := rng.random() < 0.2:
            world.x = -world.x
        for (sequence, start, end), outputs in zip(parts, world.step(kernels, parts), strict=True):
            if not is_wrong:
                assert_same_bits(outputs, whole[sequence][start:end])
                done[sequence] = end
        world.x, rolled_back = first.x, rolled_back + is_wrong
    assert rolled_back > 2
    assert_same_bits(world.pages, first.pages)


def assert_padding_does_not_matter(kernels):
    whole = (first := World()).whole(kernels)
    for position in (0, 3, 4, 5, 44):
        [alone] = first.step(kernels, [(2, position, position + 1)], tokens=1, seats=1)
        assert_same_bits(alone, whole[2][position : position + 1])


def assert_page_size_does_not_matter(kernels):
    """The second is longer than a turn of the xla kernel."""
    whole, world = World().whole(kernels), World(page_size=19)
    for start, end in (0, 18), (18, 36), (36, 45):
        assert_same_bits(world.step(kernels, [(1, start, end)])[0], whole[1][start:end])


def assert_pages_can_be_reused_and_left_out(kernels):
    """A step overwrites the snapshot and the log that it begins from; another has no pages for its middle."""
    whole, ring, sparse = World().whole(kernels), World(ring=2), World()
    sparse.table[:, 2:6] = -1
    for world in ring, sparse:
        for start, end in (0, 8), (8, 39), (39, 45):
            outputs = world.step(kernels, [(0, start, end), (4, start, end)])
            assert_same_bits(outputs, [whole[0][start:end], whole[4][start:end]])


def assert_missing_pages_are_not_read(kernels, raises=False):
    whole = (world := World()).whole(kernels)  # so that every page holds numbers
    table, pages, others = world.table, world.pages, [(0, 7, 9), (2, 40, 45)]

    def check(parts):
        if raises:
            with pytest.raises(jax.errors.JaxRuntimeError, match="names a page outside the cache"):
                world.step(kernels, parts)
            return
        *sound, lacking = world.step(kernels, parts)
        assert np.isnan(lacking).all()
        assert_same_bits(sound, [whole[sequence][start:end] for sequence, start, end in parts[:-1]])

    for place in 1, 2:  # of the snapshot, and of the log
        for page in -1, -7, table.size, 2**31 - 1:
            world.table, world.pages = table.copy(), pages
            world.table[1, place] = page
            check([*others, (1, 12, 23)])
    world.table, world.pages = table, pages
    check([(1, 0, 10), (1, 10, 12)])  # the second would begin from a snapshot that the first is making
