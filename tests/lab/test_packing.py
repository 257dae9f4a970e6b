import itertools

import jax
import numpy as np
import pytest

from samesay.lab.examples import Example
from samesay.lab.packing import Shape, choose_shape, packed


def examples_of(lengths):
    return [Example([i] * n, [place > i % 3 for place in range(n)]) for i, n in enumerate(lengths)]


def unpacked(passes):
    for rows in passes:
        for row in zip(*(x.tolist() for x in jax.tree.leaves(rows)), strict=True):
            for segment, run in itertools.groupby(zip(*row, strict=True), lambda token: token[1]):
                tokens, _, counted = map(list, zip(*run, strict=True))
                assert segment >= 0 or not any(counted)
                yield from [Example(tokens, counted)] * (segment >= 0)


@pytest.mark.parametrize("shape", [Shape(1, 40, 20), Shape(3, 87, 3), Shape(64, 40, 1)])
def test_every_example_is_in_the_passes_once_and_whole_even_beside_its_like(shape):
    examples = examples_of([40, *np.random.RandomState(0).randint(2, 41, 30)])
    examples += examples[-1:] * 3
    passes = list(packed(examples, shape))
    assert {x.shape for rows in passes for x in jax.tree.leaves(rows)} == {shape[:2]}
    assert max(len(set(row) - {-1}) for rows in passes for row in rows.segments.tolist()) <= shape.max_segments
    assert sorted(unpacked(passes)) == sorted(examples)


@pytest.mark.parametrize("replicas", [1, 4])
def test_examples_of_many_lengths_fill_most_of_their_passes_where_padding_would_not(replicas):
    steps = np.random.RandomState(0).lognormal(4.5, 0.7, (8, 32)).clip(2, 512).astype(int).tolist()
    shape, tokens = choose_shape(steps, 512, 32, replicas, 2048), np.sum(steps)
    passes = sum(len(list(packed(examples_of(step), shape))) for step in steps)
    assert (shape.rows % replicas, tokens / (8 * 32 * 512) < 0.25) == (0, True)
    assert tokens / (passes * shape.rows * shape.width) > 0.8


@pytest.mark.parametrize(
    ("step", "batch_size", "replicas", "context", "shape"),
    [
        ([512] * 8, 4, 1, 2048, (4, 512, 1)),  # full rows go a batch at a time, and never more
        ([512] * 4, 4, 2, 2048, (4, 512, 1)),
        ([900, 300, 300, 300], 4, 1, 2048, (2, 900, 3)),
        ([30, 20, 20, 20, 20], 5, 1, 2048, (1, 119, 5)),  # no two fit in 30
        ([30, 20, 20, 20, 20], 5, 1, 40, (3, 40, 2)),
        ([9], 1, 4, 2048, (4, 9, 1)),
    ],
)
def test_a_pass_fits_the_batch_the_replicas_and_the_context(step, batch_size, replicas, context, shape):
    assert choose_shape([step], max(step), batch_size, replicas, context) == shape
