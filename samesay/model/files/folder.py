"""Finds a checkpoint's files, in a folder, in a bucket or on the Hugging Face hub."""

import os
from typing import TYPE_CHECKING

from samesay.errors import CheckpointError, InputError
from samesay.model.files import buckets
from samesay.model.files.buckets import AnyPath
from samesay.model.files.fields import Fields

if TYPE_CHECKING:
    from samesay.model.files.hub import Snapshot


class Files:
    """The files of one revision of a model. Those on the hub are downloaded when first asked for.

    A hub name may end in its revision, as in EleutherAI/pythia-160m@step1000.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None, first: str = "config.json") -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise InputError(f"model must be a hub name or a folder, but is {model!r}")
        if not isinstance(revision, str | None):
            raise InputError(f"revision must be a branch, tag or commit as a string, but is {revision!r}")
        self.name = os.fspath(model)
        self.folder = buckets.locate(model)
        self.hub: Snapshot | None = None
        if buckets.in_bucket(self.folder) or os.path.isdir(self.folder):
            if revision is not None:
                raise InputError(f"revision applies to hub models only, and {self.name} is a folder")
            if buckets.in_bucket(self.folder):
                self._check_bucket(first)
        elif os.path.exists(self.folder):
            raise CheckpointError(f"{self.name} is a file; give the folder that holds {first} and the weights")
        elif not isinstance(model, str) or self.name.startswith(("/", ".", "~")):
            raise CheckpointError(f"there is no folder {self.name}")
        else:
            self.hub = _snapshot(model, revision)
            self.name, self.folder = self.hub.name, self.hub.folder
            self.find(first)  # so that a gated model fails now

    def find(self, name: str) -> AnyPath | None:
        """The file, or None if the model has none of that name. One that cannot be had from the hub is an error."""
        if self.hub and not self.holds(name) and self.hub.has(name):
            self.hub.download(name)
        return self.folder / name if self.holds(name) else None

    def has(self, name: str) -> bool:
        """Whether the model has this file, here or on the hub."""
        return self.holds(name) or bool(self.hub and self.hub.has(name))

    def size(self, name: str) -> int:
        """The bytes in one of the model's files, which is not downloaded for it."""
        with buckets.failing_as(f"cannot read {self.folder / name}"):
            return self.hub.sizes()[name] if self.hub and not self.holds(name) else buckets.size(self.folder / name)

    def sizes(self, under: str = "") -> dict[str, int]:
        """The size in bytes of each of the model's files, or of those under one of its folders. None is downloaded."""
        if self.hub:
            return {
                name: x for name, x in sorted(self.hub.sizes().items()) if not under or name.startswith(f"{under}/")
            }
        with buckets.failing_as(f"cannot read {self.name}"):
            top = self.folder / under
            paths = [] if top.exists() and not top.is_dir() else buckets.files_under(top)
            return {x.relative_to(self.folder).as_posix(): buckets.size(x) for x in paths if x.exists()}

    def holds(self, name: str) -> bool:
        """Whether the folder has this file now, with no download."""
        with buckets.failing_as(f"cannot read {self.folder / name}"):
            return (self.folder / name).exists()

    def fields(self, name: str) -> Fields:
        """The fields of a JSON file, or none if the model lacks the file."""
        return Fields.read(path) if (path := self.find(name)) else Fields({}, name)

    def lacks(self, what: str) -> CheckpointError:
        if self.hub is None or self.hub.failure is None:
            return CheckpointError(f"{self.name} has no {what}")
        failure = self.hub.failure
        return CheckpointError(f"the downloaded part of {self.name} has no {what}, and the hub failed: {failure}")

    def _check_bucket(self, first: str) -> None:
        with buckets.failing_as(f"cannot read {self.name}"):
            if buckets.entries(self.folder):
                return
            if self.folder.exists() and not self.folder.is_dir():
                raise CheckpointError(f"{self.name} is a file; give the folder that holds {first} and the weights")
        raise CheckpointError(f"there is no folder {self.name}, or it is empty")


def _snapshot(model: str, revision: str | None) -> "Snapshot":
    from samesay.model.files.hub import Snapshot  # slow to import, and a folder does not need it

    repository, at, named = model.partition("@")
    if at and revision not in (None, named):
        raise InputError(f"{model} names its revision, but revision is {revision!r}; give only one")
    return Snapshot(repository, named if at else revision)
