"""Runs of rows that each have a matrix of their own: a token's experts, or a sequence's adapter."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


def owners(counts: Int[Array, " parts"], size: int) -> tuple[Array, Array, Array]:
    """For parts laid end to end: their bounds; and for each of `size` places, its part and its offset in that."""
    bounds = jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.cumsum(counts, dtype=jnp.int32)])
    return bounds, *located(bounds, size)


def located(bounds: Int[Array, " parts+1"], size: int) -> tuple[Array, Array]:
    """Each place's part, and its offset in that. Places past the last bound count on in the last part."""
    place = jnp.arange(size, dtype=jnp.int32)
    part = jnp.sum(place[:, None] >= bounds[None, 1:-1], axis=1, dtype=jnp.int32)
    return part, place - bounds[part]


class Tiles(NamedTuple):
    """No tile has rows of two segments. Those from `used` on are empty."""

    used: Int[Array, ""]
    first: Int[Array, " tiles"]
    end: Int[Array, " tiles"]  # of its segment
    chosen: Int[Array, " tiles"]
    sources: Int[Array, " tiles*height"]  # with the tiles laid end to end: the row at each place
    places: Int[Array, " rows"]  # and the place of each row


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """The rows `starts[s]:starts[s + 1]` go with matrix `chosen[s]` of a stack. Where that is -1, they are padding."""

    starts: Int[Array, " segments+1"]
    chosen: Int[Array, " segments"]

    def of_rows(self, rows: int) -> Int[Array, " rows"]:
        """Each row's matrix, or -1."""
        inside = jnp.arange(rows, dtype=jnp.int32) < self.starts[-1]
        return jnp.where(inside, self.chosen[located(self.starts, rows)[0]], -1)

    @staticmethod
    def sorting(chosen: Int[Array, " rows"], matrices: int) -> tuple[Array, Array, "Segments"]:
        """The order that gives each matrix one segment, its inverse, and the segments. Padding chooses `matrices`."""
        order, numbers = jnp.argsort(chosen).astype(jnp.int32), jnp.arange(matrices + 1, dtype=jnp.int32)
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=jnp.int32), unique_indices=True)
        return order, places, Segments(jnp.sum(chosen[None] < numbers[:, None], axis=1, dtype=jnp.int32), numbers[:-1])

    def tiles(self, rows: int, height: int) -> Tiles:
        counts = jnp.where(self.chosen < 0, 0, (jnp.diff(self.starts) + height - 1) // height)
        most = min(rows, (rows - 1) // height + len(self.chosen))
        bounds, segment, offset = owners(counts, most)
        used = jnp.arange(most, dtype=jnp.int32) < bounds[-1]
        first, end, chosen = (
            jnp.where(used, x, 0)
            for x in (self.starts[segment] + offset * height, self.starts[segment + 1], self.chosen[segment])
        )
        sources = jnp.minimum(first[:, None] + jnp.arange(height, dtype=jnp.int32)[None], rows - 1).reshape(-1)
        own, within = located(self.starts, rows)
        return Tiles(
            bounds[-1], first, end, chosen, sources, jnp.minimum(bounds[own] * height + within, len(sources) - 1)
        )
