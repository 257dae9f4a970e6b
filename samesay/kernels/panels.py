"""The layout of weight matrices for the CPU and the reference.

A matrix `[columns, depth]` is stored as panels of PANEL output columns, each running through the whole depth. A kernel
then reads memory in order and keeps one output in each vector lane, so it never sums across lanes.
"""

import dataclasses
from collections.abc import Sequence

from jaxtyping import Array, Int, Shaped

from samesay.kernels.interface import Weights
from samesay.kernels.padding import pad_axis

PANEL = 16
STRIP = 64  # columns are padded with zeros to a multiple of this
_QUAD = 4  # and so is the depth of bfloat16


@dataclasses.dataclass(frozen=True)
class Panels:
    """Implements `interface.Layout`."""

    def pack(self, form: str, rows: Sequence[Array]) -> list[Array]:
        if form == "dense" and rows[0].dtype == "bfloat16":
            return [pack(pad_axis(rows[0], 1, _QUAD), 2)]
        return [pack(rows[0], 2 if rows[0].dtype == "int8" else 1), *map(pack, rows[1:])]

    def unpack(self, weights: Weights) -> list[Array]:
        return [unpack(array) for array in weights.arrays]

    def take(self, weights: Weights, outputs: Array) -> list[Array]:
        return [take(array, outputs) for array in weights.arrays]


def pack(matrix: Shaped[Array, "columns depth"], together: int = 1) -> Shaped[Array, "panels steps lanes"]:
    """Keeps `together` neighbouring depths of a column side by side, as dot-product instructions want."""
    steps = matrix.shape[1] // together
    split = pad_axis(matrix, 0, STRIP).reshape(-1, PANEL, steps, together)
    return split.swapaxes(1, 2).reshape(-1, steps, PANEL * together)


def in_own_type(weights: Weights) -> Weights:
    """Dense weights in a type that suits how they were packed, which an optimiser's copy may not have."""
    if weights.form != "dense":
        return weights
    [panels] = weights.arrays
    unpaired = "float32" if panels.dtype == "bfloat16" else panels.dtype
    return weights._replace(arrays=(panels.astype("bfloat16" if panels.shape[-1] > PANEL else unpaired),))


def unpack(panels: Shaped[Array, "panels steps lanes"]) -> Shaped[Array, "padded_columns depth"]:
    count, steps, _ = panels.shape
    return panels.reshape(count, steps, PANEL, -1).swapaxes(1, 2).reshape(count * PANEL, -1)


def take(panels: Shaped[Array, "panels steps lanes"], columns: Int[Array, " count"]) -> Shaped[Array, "count depth"]:
    """`unpack(panels)[columns]`, reading only those columns."""
    split = panels.reshape(*panels.shape[:2], PANEL, -1)
    return split[columns // PANEL, :, columns % PANEL].reshape(len(columns), -1)
