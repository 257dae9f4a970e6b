"""Cuts a step's attention into programs, as `attention.py` describes."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from samesay.kernels import packed, softmax
from samesay.kernels.interface import Ragged, Scores
from samesay.kernels.padding import round_up
from samesay.kernels.segments import owners
from samesay.kernels.softmax import Reach
from samesay.kernels.tpu.launch import LANES
from samesay.kernels.tpu.paging import RUN, Geometry

_SPAN = 256
PIECE = 2 * _SPAN  # entries of the page table. With pages of any size, they hold a whole number of spans.
_ROWS, _FEW_ROWS = 128, 16  # of queries in a block, and in the part of one that is enough to decode


@dataclasses.dataclass(frozen=True)
class Plan:
    geometry: Geometry
    scores: Scores
    group: int  # rows of queries for each token and wide head
    table_width: int
    one_height: bool  # a whole block is computed even for one token
    reach: Reach
    operand: jnp.dtype  # of its products

    @property
    def span(self) -> int:
        """The positions in a turn of the loop."""
        return packed.BLOCK if self.reach is Reach.RECENT else _SPAN

    def offsets(self, shape: tuple[int, int], axis: int) -> Array:
        """Where in a span each of its keys stands. A history's are in the order of `paging.levels`."""
        key, runs = lax.broadcasted_iota(jnp.int32, shape, axis), self.span // RUN
        return (key & runs - 1) * RUN + (key >> runs.bit_length() - 1) if self.geometry.bits else key

    @property
    def tokens(self) -> int:
        """The number of tokens in a block."""
        return max(8, _ROWS // self.group // 8 * 8)

    @property
    def few_rows(self) -> int:
        """The part of a block that is enough to decode. With a latent it has room for all of a token's heads."""
        whole = round_up(self.group + 7, 8) if self.group % 8 else self.group  # it starts at a multiple of 8
        return max(_FEW_ROWS, whole) if self.scores.latent else _FEW_ROWS

    def value_width(self, width: int) -> int:
        """The width of the results, for wide heads of this width."""
        return round_up(self.scores.latent or width, LANES)

    @property
    def pages(self) -> int:
        """The most pages that a span can touch."""
        size = self.geometry.page_size
        return pl.cdiv(self.span, size) + (self.span % size != 0)

    @property
    def pieces(self) -> int:
        """The number of pieces in a row of the page table."""
        return pl.cdiv(self.table_width, PIECE)

    @property
    def piece_positions(self) -> int:
        return PIECE * self.geometry.page_size

    def seen(self, position: Array, size: Array) -> tuple[Array, Array]:
        """The first and the last position that `size` tokens from `position` on see, as for `Reach.bounds`."""
        high = jnp.minimum(position + size, self.table_width * self.geometry.page_size) - 1
        low, last = self.reach.bounds(softmax.oldest_visible(position, self.scores), position, high)
        low = jnp.minimum(low, high)
        return low, jnp.maximum(low, last) if self.reach is Reach.HISTORY else last  # every item has a span


class Items(NamedTuple):
    """What each program works on."""

    of_program: Int[Array, " programs"]
    block: Int[Array, " items"]
    sequence: Int[Array, " items"]
    first: Int[Array, " items"]  # token, within the block
    size: Int[Array, " items"]  # in tokens
    position: Int[Array, " items"]  # of the first
    skew: Int[Array, " items"]  # added to a program's number, it gives the program's piece
    first_page: Int[Array, " items"] | None  # of its sequence, for recent pages: it may be in no piece that is read

    @classmethod
    def of(cls, plan: Plan, ragged: Ragged, tokens: int) -> tuple["Items", Array]:
        """The items, and how many programs are real. There is always one more than that."""
        starts, stops, most = ragged.starts[:-1], ragged.starts[1:], plan.tokens
        each = jnp.where(stops > starts, (stops - 1) // most - starts // most + 1, 0)
        items = pl.cdiv(tokens, most) + len(each)
        bounds, sequence, nth = owners(each, items)
        block = starts[sequence] // most + nth
        first, stop = jnp.maximum(starts[sequence], block * most), jnp.minimum(stops[sequence], (block + 1) * most)
        position = jnp.maximum(ragged.lengths[sequence] - (stops[sequence] - first), 0)
        low, high = (x // plan.piece_positions for x in plan.seen(position, stop - first))
        pieces = jnp.where(jnp.arange(items, dtype=jnp.int32) < bounds[-1], high - low + 1, 0)
        programs, of_program, _ = owners(pieces, items * plan.pieces)
        block = jnp.minimum(block, (tokens - 1) // most)
        first_page = ragged.page_table[sequence, 0] if plan.reach is Reach.RECENT else None
        own = block, sequence, first % most, stop - first, position, low - programs[:-1], first_page
        return cls(of_program, *own), programs[-1]
