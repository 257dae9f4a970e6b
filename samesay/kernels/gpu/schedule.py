"""Shares a step's attention out among programs. It decides where the work is done, and changes no result.

A tile that has more than its share of the step's positions is split among several programs (flash-decoding). Each of
its tokens then needs a place to leave partial results in. A large step has too few places for all its tokens, so they
go to the tiles with the most positions for each token: the long decodes.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from samesay.kernels.interface import Ragged
from samesay.kernels.segments import owners

RUN, STRANDS = 256, 16  # runs of this many positions are dealt round to the strands
PLACES = 64


class Programs(NamedTuple):
    """A tile is neighbouring tokens of one sequence. A program does every `ways`-th strand of one, from `way` on."""

    sequence: Int[Array, " programs"]
    first: Int[Array, " programs"]  # token
    size: Int[Array, " programs"]  # in tokens; 0 for a program that this step has no use for
    way: Int[Array, " programs"]
    ways: Int[Array, " programs"]
    place: Int[Array, " programs"]  # of the first token's partial results; -1 if the program merges them itself


def schedule(
    ragged: Ragged, tokens: int, tile: int, window: int | None, wanted: int
) -> tuple[Programs, Int[Array, " places"]]:
    """The programs, and the token in each place or -1.

    Args:
        ragged: The step's sequences.
        tokens: The length of the axis of tokens. Up to PLACES, every token has a place: its own index.
        tile: The most tokens in a tile.
        window: The most positions that a token sees, if there is a limit.
        wanted: How many programs it takes to fill the chip.
    """
    brought = jnp.diff(ragged.starts)
    tiles = min(tokens, (tokens - 1) // tile + len(brought))
    _, sequence, nth = owners((brought + tile - 1) // tile, tiles)
    first = ragged.starts[sequence] + nth * tile
    size = jnp.clip(ragged.starts[sequence + 1] - first, 0, tile)
    seen = ragged.lengths[sequence] - (ragged.starts[sequence + 1] - first - size)
    seen = jnp.minimum(seen, window) if window else seen
    runs = jnp.where(size > 0, jnp.maximum((seen + RUN - 1) // RUN, 1), 0)
    share = jnp.maximum((runs.sum(dtype=jnp.int32) + wanted - 1) // wanted, 1)
    ways = jnp.minimum((runs + share - 1) // share, STRANDS)

    if tokens <= PLACES:
        place, placed = first, jnp.arange(tokens, dtype=jnp.int32)
    else:
        place, placed = _places(first, jnp.where((ways > 1) & (brought[sequence] <= PLACES), size, 0), seen)
        ways = jnp.where(place < 0, jnp.minimum(ways, 1), ways)

    # The latest tokens come first: they have the most keys, and the short tiles then fill the gaps.
    bounds, later, way = owners(ways[::-1], min(tiles * STRANDS, tiles + wanted))
    own, used = tiles - 1 - later, jnp.arange(len(way), dtype=jnp.int32) < bounds[-1]
    return Programs(sequence[own], first[own], jnp.where(used, size[own], 0), way, ways[own], place[own]), placed


def _places(first: Array, needed: Array, seen: Array) -> tuple[Array, Array]:
    """Each tile's first place, and each place's token; or -1. A tile gets all that it needs, or none."""
    claim, tile = seen // jnp.maximum(needed, 1), jnp.arange(len(first), dtype=jnp.int32)
    ahead = (claim[None] > claim[:, None]) | (claim[None] == claim[:, None]) & (tile[None] < tile[:, None])
    start = jnp.where(ahead, needed[None], 0).sum(axis=1, dtype=jnp.int32)
    granted = (needed > 0) & (start + needed <= PLACES)
    offset = jnp.arange(PLACES, dtype=jnp.int32)[:, None] - start[None]
    inside = granted[None] & (offset >= 0) & (offset < needed[None])
    return jnp.where(granted, start, -1), jnp.where(inside, first[None] + offset, -1).max(axis=1)
