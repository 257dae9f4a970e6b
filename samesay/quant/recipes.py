"""Recipes: how a model was quantised, as JSON. Every record and saved checkpoint holds one."""

from collections.abc import Mapping
from typing import Any

from samesay.quant.rounding import GROUP_SIZES

SENSITIVE_FORMAT = "int8"  # for the embedding and the head, whatever the rest is
# A weight, in memory.
BITS = {"int8": 8.25, "int4": 4.75, "nf4": 4.25, "q8_0": 8.5, "q4_1": 5, "nf4_f32": 4.5, "mxfp4": 4.25}
KEPT = "mxfp4"  # the form that `quant` leaves alone: none of its formats is smaller, and none has the same values
_VARIETIES = {"q8_0": "int8", "q4_1": "int4", "nf4_f32": "nf4"}  # forms that only imports have


def format_of(form: str) -> str | None:
    """The `quant` that names a matrix's form, or None for a dense one and for MXFP4."""
    return None if form in ("dense", KEPT) else _VARIETIES.get(form, form)


def rounding(form: str, bits: int = 4, source: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`source` is the recipe of the weights that were rounded, if they had been quantised before."""
    return {
        "format": form,
        "bits": 8 if form == "int8" else bits,
        "group": GROUP_SIZES[form],
        "method": "rounding",
        "embedding": SENSITIVE_FORMAT,
    } | ({"source": dict(source)} if source else {})


def imported(layout: str, form: str, bits: int | None, group: int | None) -> dict[str, Any]:
    """The recipe of another library's checkpoint, whose projections load in this `form`.

    Like every recipe's, its format is the `quant` with which the checkpoint loads as these weights again.
    """
    return {"format": format_of(form), "bits": bits, "group": group, "method": "imported", "layout": layout}


def upgraded(recipe: Any) -> Any:
    """A stored recipe, without the hash of its result that samesay 0.1.0 wrote. The weights' fingerprint is that."""
    if not isinstance(recipe, Mapping):
        return recipe
    return {name: value for name, value in recipe.items() if name != "result"}
