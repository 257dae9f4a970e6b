"""Brings a stored record up to the current format as it is read. Each new version adds a step to `_STEPS`."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from samesay import json_text
from samesay.decode.constraints import subschemas
from samesay.decode.sampling import CONSTRAINTS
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


def _keep_the_grammars(record: Fields) -> Fields:
    """Version 3 allows a leading space, a `nullable` null, and more in two formats of calls. Older replies had none."""
    if not isinstance(record.get("sampling"), Mapping):
        return record
    settings = dict(record["sampling"])
    if settings.get("tool_format") in ("llama", "mistral"):
        settings["tool_format"] += "-old"
    if "json_schema" in settings:
        settings["json_schema"] = _without_nullable(settings["json_schema"], lambda schema: schema)
    if isinstance(tools := settings.get("tools"), list):
        settings["tools"] = [_without_nullable(x, lambda tool: tool["function"]["parameters"]) for x in tools]
    if settings.keys() & {*CONSTRAINTS, "tool_choice"}:
        settings["leading_space"] = False
    return {**record, "sampling": settings}


def _without_nullable(text: Any, schema_in: Callable[[Any], Any]) -> Any:
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):  # for its reader to refuse
        whole = json_text.loads(text, "a schema")
        if [node.pop("nullable") for node in subschemas(schema_in(whole)) if node.get("nullable") is True]:
            return json.dumps(whole, ensure_ascii=False)
    return text


_STEPS: tuple[Callable[[Fields], Fields], ...] = (_name_the_numerics, _keep_the_grammars)  # the first takes version 1
VERSION = len(_STEPS) + 1


def upgrade(record: Fields) -> Fields:
    """The record in the current version. The one that is given is not changed."""
    if not 1 <= (version := record["version"]) <= VERSION:
        cure = "; upgrade it" if version > VERSION else ""
        raise InputError(f"the record has version {version}, and this samesay reads versions 1 to {VERSION}{cure}")
    for step in _STEPS[version - 1 :]:
        record = step(record)
    return {**record, "version": VERSION}
