"""Sequence packing: a step's examples lie end to end in rows, which go through the model in passes of one shape."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from samesay.lab.examples import Example

_ROOMY = 512  # tokens. A row grows beyond its longest example only up to this, since attention costs its width squared.
_WIDTHS, _STEPS = 8, 64  # so many widths are tried, on so many of the first steps
_PASS = 128  # what a pass is taken to cost beside its tokens, in tokens: it reads all the weights, however few they are


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """One pass, as `samesay.model.score` takes it, and which of its tokens count towards the loss."""

    tokens: Int[Array, "rows width"]
    segments: Int[Array, "rows width"]
    counted: Bool[Array, "rows width"]
    max_segments: int = dataclasses.field(metadata={"static": True})


class Shape(NamedTuple):
    """The size of a pass, over all replicas. A run has one, so that the model compiles once."""

    rows: int
    width: int
    max_segments: int  # examples in a row, for each of which attention keeps a page


def choose_shape(steps: Iterable[Sequence[int]], longest: int, batch_size: int, replicas: int, context: int) -> Shape:
    """The shape in which examples of these lengths, step by step, take the least work.

    No replica gets more tokens at once than its share of `batch_size` examples would have, padded to the `longest`.
    """
    most, sample = -(-batch_size // replicas) * longest, list(itertools.islice(steps, _STEPS))
    costs: dict[Shape, int] = {}
    widest = max(longest, min(_ROOMY, most, context))
    for width in sorted({round(x) for x in np.geomspace(longest, widest, _WIDTHS).tolist()}):
        fitted = [_fitted(lengths, width, width) for lengths in sample]
        needed, fullest = np.array(list(map(len, fitted))), max(len(row) for rows in fitted for row in rows)
        for each in range(1, min(most // width, int(needed.max())) + 1):
            passes = int((-(-needed // (each * replicas))).sum())
            costs[Shape(each * replicas, width, fullest)] = passes * (each * width + _PASS)
    return min(costs, key=costs.__getitem__)


def packed(examples: Sequence[Example], shape: Shape) -> Iterator[Rows]:
    """The passes that hold the examples. None is cut, and none is there twice."""
    rows = _fitted([len(example.tokens) for example in examples], shape.width, shape.max_segments)
    for first in range(0, len(rows), shape.rows):
        size = shape.rows, shape.width
        tokens, segments, counted = np.zeros(size, np.int32), np.full(size, -1, np.int32), np.zeros(size, bool)
        for row, indices in enumerate(rows[first : first + shape.rows]):
            start = 0
            for index in indices:
                place = row, slice(start, start := start + len(examples[index].tokens))
                tokens[place], segments[place], counted[place] = examples[index].tokens, index, examples[index].counted
        yield Rows(tokens, segments, counted, shape.max_segments)  # type: ignore[arg-type]


def _fitted(lengths: Sequence[int], width: int, max_segments: int) -> list[list[int]]:
    """The indices in each row, by best fit: from the longest down, each goes into the fullest row that has room."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # what is left in a row, and its number; sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if (at := bisect.bisect_left(rooms, (lengths[index], 0))) == len(rooms):
            rooms.append((width, len(rows)))
            rows.append([])
        room, row = rooms.pop(at)
        rows[row].append(index)
        if len(rows[row]) < max_segments:
            bisect.insort(rooms, (room - lengths[index], row))
    return rows
