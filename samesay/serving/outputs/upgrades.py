"""Brings a stored record up to the current format as it is read. Each new version adds a step to `_STEPS`."""

from collections.abc import Callable, Mapping
from typing import Any

from samesay.errors import InputError
from samesay.quant import recipes
from samesay.serving.outputs import setups

Fields = Mapping[str, Any]


def _name_the_numerics(record: Fields) -> Fields:
    """Version 2 names its arithmetic. The weights keep their old name, which only the model itself can translate."""
    model, setup = record.get("model"), record.get("setup")
    if not isinstance(model, Mapping) or not isinstance(setup, Mapping):
        return record  # for its reader to refuse
    return {
        **record,
        "model": {**model, "recipe": recipes.upgraded(model.get("recipe"))},
        "setup": {"numerics": setups.undefined_numerics(setup), **setup},
    }


_STEPS: tuple[Callable[[Fields], Fields], ...] = (_name_the_numerics,)  # the first takes version 1
VERSION = len(_STEPS) + 1


def upgrade(record: Fields) -> Fields:
    """The record in the current version. The one that is given is not changed."""
    if not 1 <= (version := record["version"]) <= VERSION:
        cure = "; upgrade it" if version > VERSION else ""
        raise InputError(f"the record has version {version}, and this samesay reads versions 1 to {VERSION}{cure}")
    for step in _STEPS[version - 1 :]:
        record = step(record)
    return {**record, "version": VERSION}
