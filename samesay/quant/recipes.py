"""Recipes: how a model was quantised, as JSON. Every record and saved checkpoint holds one."""

from collections.abc import Mapping
from typing import Any

from samesay.quant.rounding import GROUP_SIZES

SENSITIVE_FORMAT = "int8"  # for the embedding and the head, whatever the rest is


def rounding(form: str, bits: int = 4) -> dict[str, Any]:
    return {
        "format": form,
        "bits": 8 if form == "int8" else bits,
        "group": GROUP_SIZES[form],
        "method": "rounding",
        "embedding": SENSITIVE_FORMAT,
    }


def upgraded(recipe: Any) -> Any:
    """A stored recipe, without the hash of its result that samesay 0.1.0 wrote. The weights' fingerprint is that."""
    if not isinstance(recipe, Mapping):
        return recipe
    return {name: value for name, value in recipe.items() if name != "result"}
