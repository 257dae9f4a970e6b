"""The small file beside OUT, which says what job it is from. docs/batch.md describes it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from samesay import json_text
from samesay.errors import InputError
from samesay.serving.batches.results.summary import Summary
from samesay.serving.outputs.upgrades import upgrade

VERSION = 3  # the rows have their own
_SECTIONS = "input", "settings", "setup", "sources"


class Sources(NamedTuple):
    """Where a job's model and adapters were found. Records know them only by their content."""

    model: str | None = None
    revision: str | None = None
    adapters: Mapping[str, str] = {}  # by fingerprint

    @classmethod
    def of(cls, job: Mapping[str, Any]) -> Self:
        return cls(**job["sources"])


def beside(output: Path) -> Path:
    return output.with_name(f"{output.name}.job")


def read(output: Path) -> dict[str, Any] | None:
    """The job of an output file, in today's form but for its version. None if it has no job's file."""
    try:
        job = json_text.loads(beside(output).read_bytes(), "it")
        if (version := job["version"]) not in range(1, VERSION + 1):
            raise InputError(f"it has version {version}, and this samesay reads 1 to {VERSION}; upgrade it")
        if version < 3:
            job["sources"] = {}
        if not all(isinstance(job[name], dict) for name in _SECTIONS) or not _are_names(Sources.of(job)):
            raise ValueError("it is damaged")
        if "finished" in job:
            Summary(**job["finished"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot use {beside(output)}: {error}") from error
    if version == 1:  # its setup holds what a record of that version has under "model" and "setup"
        record = upgrade({"version": 1, "model": job["setup"], "setup": job["setup"]})
        job["setup"] = {**record["setup"], **record["model"]}
    return job


def write(output: Path, job: Mapping[str, Any]) -> None:
    """Replaces the file, whole or not at all. Raises OSError."""
    scratch = output.with_name(f"{beside(output).name}.new")
    with scratch.open("w") as file:
        json.dump(job, file, indent=1)
    put_in_place(scratch, beside(output))


def put_in_place(scratch: Path, path: Path) -> None:
    """Renames a file once it is safe on the disk."""
    with scratch.open("rb") as file:
        os.fsync(file.fileno())
    scratch.replace(path)


def _are_names(sources: Sources) -> bool:
    named = isinstance(sources.adapters, dict) and all(isinstance(x, str) for x in sources.adapters.values())
    return named and all(isinstance(x, str | None) for x in (sources.model, sources.revision))
