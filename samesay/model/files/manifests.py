"""The JSON files that describe what samesay has written. Each has a format version and a checksum."""

import json
from typing import Any

import xxhash

from samesay.errors import CheckpointError
from samesay.model.files.buckets import AnyPath
from samesay.model.files.fields import Fields


def checked(fields: Fields, newest: int, subject: str) -> dict[str, Any]:
    """A manifest's values without its checksum. `subject` is what an error says has a version above `newest`."""
    if (version := fields.count("version")) > newest:
        raise CheckpointError(f"{subject} has format version {version}, and this samesay reads {newest}; upgrade it")
    values = dict(fields.values)
    if values.pop("checksum", None) != _checksum(values):
        raise CheckpointError(f"{fields.source} has been altered: its checksum does not match")
    return values


def write(path: AnyPath, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values | {"checksum": _checksum(values)}, indent=1) + "\n")


def _checksum(values: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())
