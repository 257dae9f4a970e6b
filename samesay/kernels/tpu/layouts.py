"""How the TPU keeps matrices."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from samesay.kernels.interface import Layout, Weights
from samesay.kernels.lookups import Use
from samesay.kernels.padding import pad_axis, round_up
from samesay.kernels.pallas import words
from samesay.kernels.tpu.launch import LANES

DEPTH = COLUMNS = 256  # the side of the largest matrix unit; matrices are padded to multiples of it


@dataclasses.dataclass(frozen=True)
class Columns:
    """Implements `interface.Layout` and `lookups.Interleaving`. A dense matrix stays in rows.

    A quantised one has its words and its scales as `[blocks, steps * words, COLUMNS]`: each column has a lane, so a
    scale broadcasts down a plane for nothing.
    """

    def pack(self, form: str, rows: Sequence[Array]) -> list[Array]:
        if form == "dense":
            return [pad_axis(pad_axis(rows[0], 0, COLUMNS), 1, DEPTH)]
        packed = words.pack(form, rows, COLUMNS, DEPTH)
        return [x.reshape(len(x) // COLUMNS, COLUMNS, -1).swapaxes(1, 2) for x in packed]

    def unpack(self, weights: Weights) -> list[Array]:
        if weights.form == "dense":
            return list(weights.arrays)
        return _unpack(weights, *(x.swapaxes(1, 2).reshape(-1, x.shape[1]) for x in in_columns(weights)))

    def take(self, weights: Weights, outputs: Array) -> list[Array]:
        if weights.form == "dense":
            return [weights.arrays[0][outputs]]

        def column(output: Array) -> list[Array]:
            """Whole blocks, and a sum across their lanes: to gather a column, XLA would transpose the matrix."""
            own = jnp.arange(COLUMNS, dtype=jnp.int32)[None] == output % COLUMNS
            return [jnp.where(own, x[output // COLUMNS], 0).sum(axis=1, dtype=jnp.int32) for x in in_columns(weights)]

        return _unpack(weights, *lax.map(column, outputs))

    def for_lookups(self, form: str, use: Use) -> Layout | None:
        return None if form == "dense" else Rows(after_columns=use == "both")


@dataclasses.dataclass(frozen=True)
class Rows:
    """Implements `interface.Layout`, for a quantised embedding. A row's words and then its scales fill whole lines.

    One that is also the head is held twice, since the matmul would otherwise transpose all of it at every step.
    """

    after_columns: bool  # the arrays of `Columns` come first

    def pack(self, form: str, rows: Sequence[Array]) -> list[Array]:
        joined = jnp.concatenate([x.reshape(len(x), -1) for x in words.pack(form, rows, 1, words.STEP)], axis=1)
        return [*(Columns().pack(form, rows) if self.after_columns else []), pad_axis(joined, 1, LANES)]

    def unpack(self, weights: Weights) -> list[Array]:
        return self.take(weights, slice(None))

    def take(self, weights: Weights, outputs: Array | slice) -> list[Array]:
        shape, rows = words.SHAPES[weights.form], weights.arrays[-1][outputs]
        steps = round_up(weights.widths[1] * weights.group, words.STEP) // words.STEP
        codes, scales = steps * shape.words, steps * shape.scale_words
        return _unpack(weights, rows[:, :codes], rows[:, codes : codes + scales])


def in_columns(weights: Weights) -> tuple[Array, ...]:
    """The arrays that the matmul reads."""
    return weights.arrays[:2]


def _unpack(weights: Weights, codes: Array, scales: Array) -> list[Array]:
    shape = words.SHAPES[weights.form]
    return words.unpack(
        weights, codes.reshape(len(codes), -1, shape.words), scales.reshape(len(codes), -1, shape.scale_words)
    )
