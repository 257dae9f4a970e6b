"""What `quant` does to a checkpoint that may be quantised already."""

from collections.abc import Mapping
from typing import Any

from samesay.model.checkpoints.layouts import grids
from samesay.model.layers.slots import Slot
from samesay.model.placement import Rounding
from samesay.quant import Matrix, recipes


def rounding_for(recipe: Mapping[str, Any] | None, form: str | None, bits: int) -> Rounding | None:
    """How `quant` rounds a checkpoint with this recipe. Naming its own format asks for nothing."""
    return None if form is None or (recipe and (recipe["format"], 4) == (form, bits)) else Rounding(form, bits)


def ready(matrix: Matrix, slot: Slot, rounding: Rounding | None) -> Matrix:
    """A matrix for `place` to round: as it is if it has that format or is MXFP4, and otherwise in its exact values."""
    wanted = rounding and slot.split and rounding.of(slot.split)
    if not wanted or matrix.form in ("dense", recipes.KEPT) or wanted == Rounding(recipes.format_of(matrix.form) or ""):
        return matrix
    return grids.dense(grids.as_floats(matrix, "float32"))
