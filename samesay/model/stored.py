"""samesay's own checkpoints, in Orbax. docs/quantisation.md describes the format."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np
import xxhash

from samesay.errors import CheckpointError, InputError
from samesay.model.causal import CausalLM
from samesay.model.checkpoint import COMPANIONS, Checkpoint, Pretrained
from samesay.model.files import Files
from samesay.model.layers.slots import Slot
from samesay.model.parameters import check_plain, content_hash, parameters, plain_rows
from samesay.model.placement import Rounding, place
from samesay.quant import Matrix

VERSION = 1
MANIFEST, WEIGHTS = "samesay.json", "weights"
_ARRAYS = ("values", "scales", "zeros")


@dataclasses.dataclass(frozen=True)
class Manifest:
    version: int
    recipe: dict[str, Any] | None  # None at full precision
    fingerprint: str
    dtype: str
    tied: bool
    formats: dict[str, str]  # of each matrix
    files: dict[str, list[Any]]  # every other file's size and hash

    @classmethod
    def find(cls, files: Files) -> "Manifest | None":
        """None for a checkpoint of another kind."""
        if not files.find(MANIFEST):
            if (files.folder / WEIGHTS / "_METADATA").exists():
                raise files.lacks(MANIFEST)
            return None
        fields = files.fields(MANIFEST)
        if (version := fields.count("version")) > VERSION:
            raise CheckpointError(
                f"{files.name} has format version {version}, and this samesay reads {VERSION}; upgrade it"
            )
        values = dict(fields.values)
        if values.pop("checksum", None) != _checksum(values):
            raise CheckpointError(f"{fields.source} has been altered: its checksum does not match")
        return cls(**values)

    def write(self, folder: Path) -> None:
        values = dataclasses.asdict(self)
        (folder / MANIFEST).write_text(json.dumps(values | {"checksum": _checksum(values)}, indent=1) + "\n")

    def verify_companions(self, files: Files) -> None:
        """Every file but the weights, which may be large and not yet downloaded."""
        self._verify(files, [name for name in self.files if not name.startswith(f"{WEIGHTS}/")])
        if added := [name for name in COMPANIONS if name not in self.files and (files.folder / name).exists()]:
            raise CheckpointError(f"{files.name} has been altered: {added[0]} was not part of it")

    def verify_weights(self, files: Files) -> None:
        self._verify(files, [name for name in self.files if name.startswith(f"{WEIGHTS}/")])

    def _verify(self, files: Files, names: list[str]) -> None:
        for name in names:
            size, digest = self.files[name]
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or not (path := files.find(name)):
                raise files.lacks(f"{name}, which {MANIFEST} lists")
            if (found := path.stat().st_size) != size:
                raise CheckpointError(f"{path} is cut short or altered: it has {found} bytes, and should have {size}")
            if _file_digest(path) != digest:
                raise CheckpointError(f"{path} has been altered: its hash is not the one in {MANIFEST}")


def check_orbax_path(out: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(out)).absolute()
    if awkward := sorted(set(str(path.resolve())) & set("[]*?\\")):  # Orbax reads them as patterns, and loses files
        raise InputError(f"cannot write {path}: Orbax does not support {awkward[0]} in a path")
    return path


def check_destination(out: str | os.PathLike[str]) -> Path:
    """For before the work that would be saved there."""
    path = check_orbax_path(out)
    try:
        if path.is_mount() or path.resolve() == Path.cwd():
            raise InputError(f"{out} is in use, and cannot be replaced whole; name a new folder inside it")
        if path.is_symlink() or (path.exists() and (not path.is_dir() or any(path.iterdir()))):
            raise InputError(f"{out} already exists; remove it, or choose another folder")
        tempfile.TemporaryFile(dir=next(folder for folder in path.parents if folder.exists())).close()
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error
    return path


def save(pretrained: Pretrained, out: str | os.PathLike[str]) -> None:
    """Writes a model as a folder that `samesay.load` opens. It appears whole or not at all."""
    if not isinstance(pretrained, Pretrained):
        raise InputError("save takes what load or with_weights gives; for parameters, use with_weights(loaded, params)")
    check_plain(pretrained.model)
    if jax.process_count() > 1:
        raise InputError("a model cannot be saved from several processes; save it in one")
    path = check_destination(out)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.unfinished-", dir=path.parent) as scratch:
            _write(pretrained, folder := Path(scratch, "checkpoint"))
            for written in [*folder.rglob("*"), folder]:
                _sync(written)
            try:
                folder.rename(path)  # this fails if something has appeared there in the meantime
            except OSError as error:
                kept = folder.rename(tempfile.mkdtemp(prefix=f"{path.name}-", dir=path.parent))
                raise CheckpointError(f"could not write {out} ({error.strerror}), so the model is in {kept}") from error
        _sync(path.parent)
    except (OSError, ValueError) as error:  # Orbax's storage layer raises ValueError for a full disk
        raise CheckpointError(f"could not write {out}: {error}") from error


class Restored:
    """As `Weights`, for a saved checkpoint. Each slot can be read once."""

    def __init__(self, checkpoint: Checkpoint, manifest: Manifest, dtype: str | None) -> None:
        manifest.verify_weights(checkpoint.files)
        folder, self._manifest = checkpoint.files.folder / WEIGHTS, manifest
        self.empty = checkpoint.empty(dtype or manifest.dtype, tied=manifest.tied)
        try:
            with _checkpointer() as reader:
                self._stored = reader.restore(folder.absolute())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Orbax could not read {folder}: {error}") from error
        self._names = {id(slot): name for name, slot in parameters(self.empty)}

    def convert(self, slot: Slot, form: str | None, bits: int = 4) -> Any:
        arrays = self._stored.pop(name := self._names[id(slot)])
        if name not in self._manifest.formats:
            return place(self.empty, slot, arrays["values"])
        rows = [arrays[part] for part in _ARRAYS if part in arrays]
        matrix = Matrix.from_rows(self._manifest.formats[name], rows, slot.shape[1], arrays.get("order"))
        return place(self.empty, slot, matrix, Rounding(form, bits) if form else None)

    def read(self, slot: Slot) -> Any:
        return self._stored.pop(self._names[id(slot)])["values"]

    def fingerprint(self) -> str:
        return self._manifest.fingerprint


def pinned(recipe: dict[str, Any], model: CausalLM) -> dict[str, Any]:
    """The recipe with a hash of what it made. Only int8's rounding is exact enough to be the same on every machine."""
    return recipe if recipe["format"] == "int8" else recipe | {"result": weights_digest(model)}


def weights_digest(model: CausalLM) -> str:
    """A hash of the parameters as they would be stored."""
    digest = xxhash.xxh3_128()
    for _, value in parameters(model):
        for array in _stored_arrays(value).values():
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return f"xxh3:{digest.hexdigest()}"


def _write(pretrained: Pretrained, folder: Path) -> None:
    folder.mkdir()
    for name, content in pretrained.companions.items():
        (folder / name).write_bytes(content)
    model = pretrained.model
    named = dict(parameters(model))
    with _checkpointer() as writer:
        writer.save(folder / WEIGHTS, {name: _stored_arrays(value) for name, value in named.items()})
    if (note := folder / WEIGHTS / "commit_success.txt").exists():
        note.write_text("Checkpoint commit was successful\n")  # without the writer's own path, which Orbax adds
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {path.relative_to(folder).as_posix(): [path.stat().st_size, _file_digest(path)] for path in paths}
    formats = {name: value.form for name, value in named.items() if isinstance(value, Matrix)}
    recipe = None if pretrained.recipe is None else dict(pretrained.recipe)
    # At full precision these are the weights from now on, whatever they were cast or trained from.
    fingerprint = content_hash(model) if recipe is None else pretrained.fingerprint
    Manifest(VERSION, recipe, fingerprint, model.dtype, model.config.tied, formats, files).write(folder)


def _stored_arrays(value: Any) -> dict[str, np.ndarray]:
    if not isinstance(value, Matrix):
        return {"values": np.asarray(value)}
    arrays = dict(zip(_ARRAYS, plain_rows(value), strict=False))
    return jax.device_get(arrays if value.order is None else arrays | {"order": value.order})


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import

    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler())


def _checksum(values: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def _file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while piece := file.read(1 << 22):
                digest.update(piece)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
