"""samesay's own checkpoints, in Orbax. docs/quantisation.md describes the format."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

import jax
import numpy as np
import xxhash

from samesay.errors import CheckpointError, InputError
from samesay.kernels.padding import round_up
from samesay.kernels.quantised import FORMATS, IMPORTED
from samesay.model.checkpoints import destinations, requantising, slabs
from samesay.model.checkpoints.checkpoint import COMPANIONS, Checkpoint, Pretrained
from samesay.model.checkpoints.layouts.grids import as_floats
from samesay.model.checkpoints.slabs import Slabs
from samesay.model.files import buckets, manifests
from samesay.model.files.buckets import AnyPath
from samesay.model.files.folder import Files
from samesay.model.layers.slots import Slot
from samesay.model.parameters import check_plain, parameters, plain_rows
from samesay.model.placement import place
from samesay.quant import Matrix, recipes

VERSION = 3  # which adds the imported formats and experts' orders. Without them 2 is written, for older readers.
MANIFEST, SLABS, WEIGHTS = "samesay.json", "slabs.json", "weights"
_SLAB, _MOST_SLABS = 128, 32  # a slab is a multiple of so many outputs, and a tensor has at most so many
_SMALL_FILE = 1 << 20  # bytes


@dataclasses.dataclass(frozen=True)
class Manifest:
    version: int
    recipe: dict[str, Any] | None  # None at full precision
    fingerprint: str | None  # None in version 1
    former_names: list[str]  # as in `Provenance`
    dtype: str
    tied: bool
    formats: dict[str, str]  # of each matrix
    files: dict[str, list[Any]]  # every other file's size and hash

    @classmethod
    def find(cls, files: Files) -> "Manifest | None":
        """A checkpoint's manifest, or None if samesay did not save it."""
        if not files.find(MANIFEST):
            if files.holds(f"{WEIGHTS}/_CHECKPOINT_METADATA") or files.holds(f"{WEIGHTS}/_METADATA"):
                raise files.lacks(f"{MANIFEST}, so it is not a whole checkpoint")
            return None
        values = manifests.checked(files.fields(MANIFEST), VERSION, files.name)
        if values["version"] == 1:
            recipe, former = recipes.upgraded(values["recipe"]), values["fingerprint"]
            values |= {"recipe": recipe, "fingerprint": None, "former_names": [former]}
        return cls(**values)

    def write(self, folder: AnyPath) -> None:
        manifests.write(folder / MANIFEST, dataclasses.asdict(self))

    def verify_companions(self, files: Files) -> None:
        """Checks every file but the weights, which may be large and not yet downloaded."""
        self._verify(files, [name for name in self.files if not name.startswith(f"{WEIGHTS}/")])
        if added := [name for name in COMPANIONS if name not in self.files and files.holds(name)]:
            raise CheckpointError(f"{files.name} has been altered: {added[0]} was not part of it")

    def verify_weights(self, files: Files, *, share_only: bool) -> None:
        """Checks the weights' files. Slabs are checked as they are read, so only their small files are hashed here."""
        names = [name for name in self.files if name.startswith(f"{WEIGHTS}/")]
        costly = {name for name in names if "/d/" in name and (share_only or self.files[name][0] > _SMALL_FILE)}
        self._verify(files, names, by_size=costly if SLABS in self.files else ())

    def slabs(self, files: Files) -> dict[str, Slabs] | None:
        """How each array is cut up, or None for a checkpoint that has each in one piece."""
        if SLABS not in self.files:
            return None
        return {name: Slabs(**values) for name, values in files.fields(SLABS).values.items()}

    def _verify(self, files: Files, names: list[str], by_size: Collection[str] = ()) -> None:
        for name in names:
            size, digest = self.files[name]
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or not (path := files.find(name)):
                raise files.lacks(f"{name}, which {MANIFEST} lists")
            with buckets.failing_as(f"cannot read {path}"):
                if (found := buckets.size(path)) != size:
                    sizes = f"it has {found} bytes, and should have {size}"
                    raise CheckpointError(f"{path} is cut short or altered: {sizes}")
                if name not in by_size and _file_digest(path) != digest:
                    raise CheckpointError(f"{path} has been altered: its hash is not the one in {MANIFEST}")


@jax.core.eval_context()
def save(pretrained: Pretrained, out: str | os.PathLike[str]) -> None:
    """Writes a model to a folder or a gs:// URL, which `samesay.load` opens once it is whole, and not before."""
    if not isinstance(pretrained, Pretrained):
        raise InputError("save takes what load or with_weights gives; for parameters, use with_weights(loaded, params)")
    check_plain(pretrained.model)
    if jax.process_count() > 1:
        raise InputError("a model cannot be saved from several processes; save it in one")
    path = destinations.locate(out)
    with contextlib.suppress(CheckpointError):  # a bucket that is failing is left to `write`, which keeps the model
        destinations.check_free(path)
    write(pretrained, path)


def write(pretrained: Pretrained, path: AnyPath) -> None:
    """Saves to a place that `destinations.check` has passed. If it has been taken since, the model is kept."""
    destinations.write_whole(path, lambda folder: _write(pretrained, folder))


class Restored:
    """A saved checkpoint's `Weights`. Each slot can be read once, and on a mesh only this process's share is."""

    def __init__(self, checkpoint: Checkpoint, manifest: Manifest, dtype: str | None) -> None:
        folder, self._manifest = checkpoint.files.folder / WEIGHTS, manifest
        imported = not IMPORTED.isdisjoint(manifest.formats.values())
        self.empty = checkpoint.empty(dtype or manifest.dtype, tied=manifest.tied, imported=imported)
        mesh = self.empty.mesh
        manifest.verify_weights(checkpoint.files, share_only=mesh is not None and mesh.is_multi_process)
        self._stored = slabs.open_tree(folder, manifest.slabs(checkpoint.files))
        self._names = {id(slot): name for name, slot in parameters(self.empty)}

    def convert(self, slot: Slot, form: str | None, bits: int = 4) -> Any:
        if not isinstance(value := self._value(slot), Matrix):
            return place(self.empty, slot, value)
        rounding = requantising.rounding_for(self._manifest.recipe, form, bits)
        return place(self.empty, slot, requantising.ready(value, slot, rounding), rounding)

    def read(self, slot: Slot) -> np.ndarray:
        value = self._value(slot)
        return as_floats(value, "float32") if isinstance(value, Matrix) else np.asarray(value)

    def finish(self, form: str | None, bits: int = 4) -> dict[str, Any] | None:
        rounding = requantising.rounding_for(recipe := self._manifest.recipe, form, bits)
        return recipes.rounding(*rounding, source=recipe) if rounding else recipe

    def former_names(self) -> list[str]:
        return self._manifest.former_names

    def _value(self, slot: Slot) -> Any:
        arrays: dict[str, Any] = self._stored.pop(name := self._names[id(slot)])
        if self.empty.mesh is None:  # on one, each device takes its share
            arrays = {part: np.asarray(array) for part, array in arrays.items()}
        if name not in self._manifest.formats:
            return arrays["values"]
        rows = [arrays[part] for part in _array_names(self._manifest.formats[name])]
        order = np.asarray(arrays["order"]) if "order" in arrays else None
        return Matrix.from_rows(self._manifest.formats[name], rows, slot.shape[1], order)  # type: ignore[arg-type]


def _write(pretrained: Pretrained, folder: AnyPath) -> None:
    model = pretrained.model
    named, slots = dict(parameters(model)), dict(parameters(model.blank()))
    tree = {name: _stored_arrays(value) for name, value in named.items()}
    cut = {
        f"{name}.{part}": _slabs(slots[name], array) for name, arrays in tree.items() for part, array in arrays.items()
    }
    slabs.write(folder / WEIGHTS, tree, cut)
    small = {**pretrained.companions, SLABS: json.dumps({name: vars(x) for name, x in cut.items()}).encode()}
    for name, content in small.items():
        destinations.write_file(folder, name, content)
    paths = sorted([*(folder / name for name in small), *buckets.files_under(folder / WEIGHTS)])
    files = {path.relative_to(folder).as_posix(): [buckets.size(path), _file_digest(path)] for path in paths}
    formats = {name: value.form for name, value in named.items() if isinstance(value, Matrix)}
    recipe = None if pretrained.recipe is None else dict(pretrained.recipe)
    names = pretrained.fingerprint, list(pretrained.provenance.former_names)
    has_orders = any(arrays["order"].ndim > 1 for arrays in tree.values() if "order" in arrays)
    version = 2 if IMPORTED.isdisjoint(formats.values()) and not has_orders else VERSION
    Manifest(version, recipe, *names, model.dtype, model.config.tied, formats, files).write(folder)


def _array_names(form: str) -> list[str]:
    return ["values", *(() if form == "dense" else FORMATS[form].grid)]


def _stored_arrays(value: Any) -> dict[str, np.ndarray]:
    if not isinstance(value, Matrix):
        return {"values": np.asarray(value)}
    arrays = dict(zip(_array_names(value.form), plain_rows(value), strict=True))
    return jax.device_get(arrays if value.order is None else arrays | {"order": value.order})


def _slabs(slot: Slot, array: np.ndarray) -> Slabs:
    """One of a parameter's arrays, cut between outputs, as a mesh shares it out."""
    if slot.split is None or slot.split.kind == "whole" or array.ndim == 1:
        return Slabs.of(array, 0, len(array))
    outputs = min(shape[0] for shape in slot.tensors.values())
    return Slabs.of(array, 0, round_up(-(-outputs // _MOST_SLABS), _SLAB))


def _file_digest(path: AnyPath) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while piece := file.read(1 << 24):
            digest.update(piece)
    return digest.hexdigest()
