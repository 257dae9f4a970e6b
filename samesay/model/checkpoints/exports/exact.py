"""What an export holds beside its tensors, so that samesay loads the very model that was exported.

The hub's tensors have no place for two things: the scales of a matrix that was widened, and the last bits of a norm
that is stored as its difference from 1. Other programs pass this folder over.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from samesay.errors import CheckpointError
from samesay.kernels.quantised import FORMATS, IMPORTED
from samesay.model.checkpoints.checkpoint import Provenance
from samesay.model.checkpoints.exports.widening import narrow
from samesay.model.files import manifests
from samesay.model.files.buckets import AnyPath
from samesay.model.files.folder import Files
from samesay.model.files.tensors import Tensors
from samesay.model.files.writing import Header, write_file
from samesay.quant import Matrix

VERSION = 2  # which adds the imported formats and experts' orders. Without them 1 is written, for older readers.
FOLDER = "samesay-exact"
MANIFEST = f"{FOLDER}/manifest.json"
_MOST_HELD = 1 << 27  # bytes, after which a file is written
Parts = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Manifest:
    version: int
    recipe: dict[str, Any] | None
    former_names: list[str]  # as in `Provenance`
    files: list[str]
    parameters: dict[str, dict[str, Any]]  # each one's "parts" and "hash"; and a matrix's "form" and "group"

    @classmethod
    def find(cls, files: Files) -> Self | None:
        if not files.find(MANIFEST):
            return None
        fields = files.fields(MANIFEST)
        return cls(**manifests.checked(fields, VERSION, fields.source))


class Writer:
    """Takes each parameter beside the floats that loading will read for it, and keeps what those floats lack."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder = folder
        self._held: dict[str, np.ndarray] = {}
        self._files: list[str] = []
        self._version = 1
        self._parameters: dict[str, dict[str, Any]] = {}

    def add_vector(self, name: str, own: np.ndarray, read: np.ndarray) -> None:
        if parts := _corrections(own.view(np.uint32), read.view(np.uint32)):
            self._add(name, read, parts, {})

    def add_matrix(self, name: str, own: Matrix, read: np.ndarray) -> None:
        """`own` is quantised, and in plain rows."""
        codes, *grid = map(np.asarray, own.arrays)
        order = None if own.order is None else np.asarray(own.order)
        if own.form in IMPORTED or (order is not None and order.ndim > 1):
            self._version = VERSION
        parts = dict(zip(FORMATS[own.form].grid, grid, strict=True)) | ({} if order is None else {"order": order})
        parts |= _corrections(codes, narrow(read, own.form, own.group, grid, order))
        self._add(name, read, parts, {"form": own.form, "group": own.group})

    def finish(self, provenance: Provenance | None) -> None:
        """Writes nothing if the tensors lack nothing. A model with an adapter merged in is new, and has no past."""
        if not self._parameters:
            return
        self._flush()
        recipe = dict(provenance.recipe) if provenance and provenance.recipe else None
        names = list(provenance.former_names) if provenance else []
        manifest = Manifest(self._version, recipe, names, self._files, self._parameters)
        manifests.write(self._folder / MANIFEST, dataclasses.asdict(manifest))

    def _add(self, name: str, read: np.ndarray, parts: Parts, fields: dict[str, Any]) -> None:
        self._parameters[name] = fields | {"parts": list(parts), "hash": _digest(read, parts)}
        self._held |= {f"{name}.{part}": array for part, array in parts.items()}
        if sum(array.nbytes for array in self._held.values()) > _MOST_HELD:
            self._flush()

    def _flush(self) -> None:
        if not self._held:
            return
        if isinstance(self._folder, Path):  # a bucket has only files
            (self._folder / FOLDER).mkdir(exist_ok=True)
        held = dict(sorted(self._held.items(), key=lambda item: -item[1].itemsize))
        headers = [Header(name, array.dtype.name, array.shape) for name, array in held.items()]
        self._files.append(f"{len(self._files) + 1:05}.safetensors")
        write_file(self._folder / FOLDER / self._files[-1], headers, iter(held.values()))
        self._held = {}


class Reader:
    """Gives back the parameters that a `Writer` took."""

    def __init__(self, files: Files, manifest: Manifest) -> None:
        self._source, self.manifest, paths = files.name, manifest, []
        for name in manifest.files:
            if Path(name).name != name or (path := files.find(f"{FOLDER}/{name}")) is None:
                raise files.lacks(f"{FOLDER}/{name}, which {MANIFEST} lists")
            paths.append(path)
        self._tensors = Tensors(files.name, paths)

    def restore(self, name: str, read: np.ndarray) -> np.ndarray | Matrix:
        """A parameter that the manifest lists, from the floats that the checkpoint has for it."""
        fields, stored = self.manifest.parameters[name], self._tensors
        parts = {part: stored.read(f"{name}.{part}") for part in fields["parts"] if f"{name}.{part}" in stored.entries}
        if _digest(read, parts) != fields["hash"]:
            raise CheckpointError(
                f"{name} in {self._source} has changed since it was exported; "
                f"remove its folder {FOLDER} to load the tensors as they now are"
            )
        if "form" not in fields:
            return _corrected(read.view(np.uint32).copy(), parts).view(np.float32)
        grid, order = [parts[part] for part in FORMATS[fields["form"]].grid], parts.get("order")
        rows: Any = [_corrected(narrow(read, fields["form"], fields["group"], grid, order), parts), *grid]
        return Matrix.from_rows(fields["form"], rows, read.shape[1], order)  # type: ignore[arg-type]


def _corrections(own: np.ndarray, found: np.ndarray) -> dict[str, np.ndarray]:
    places = np.flatnonzero(own != found)
    return {"places": places, "values": own.flat[places]} if len(places) else {}


def _corrected(found: np.ndarray, parts: Parts) -> np.ndarray:
    if "places" in parts:
        found.flat[parts["places"]] = parts["values"]
    return found


def _digest(read: np.ndarray, parts: Parts) -> str:
    digest = xxhash.xxh3_128()
    for array in (read, *parts.values()):
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()
