"""Finds a checkpoint's files, in a folder, in a bucket or on the Hugging Face hub."""

import contextlib
import os
from typing import TYPE_CHECKING

from samesay.errors import CheckpointError, InputError
from samesay.model.files import buckets, gguf_names
from samesay.model.files.buckets import AnyPath
from samesay.model.files.fields import Fields

if TYPE_CHECKING:
    from samesay.model.files.hub import Snapshot

_CONFIG = "config.json"


class Files:
    """The files of one revision of a model. Those on the hub are downloaded when first asked for.

    A hub name may end in its revision, as in EleutherAI/pythia-160m@step1000. Before that, it may choose a
    GGUF file, as in owner/name/file.gguf or owner/name:Q4_0.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None, first: str = _CONFIG) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise InputError(f"model must be a hub name, a folder or a GGUF file, but is {model!r}")
        if not isinstance(revision, str | None):
            raise InputError(f"revision must be a branch, tag or commit as a string, but is {revision!r}")
        self.name = os.fspath(model)
        self.folder = buckets.locate(model)
        self.hub: Snapshot | None = None
        self.gguf: list[str] = []  # its files, if the model is in GGUF
        if buckets.in_bucket(self.folder) or os.path.exists(self.folder):
            is_file = self._is_file()
            if revision is not None:
                kind = "file" if is_file else "folder"
                raise InputError(f"revision applies to hub models only, and {self.name} is a {kind}")
            if is_file and (first != _CONFIG or not gguf_names.is_file(self.folder)):
                other = ", or a GGUF file" if first == _CONFIG else ""
                raise CheckpointError(
                    f"{self.name} is a file; give the folder that holds {first} and the weights{other}"
                )
            if is_file:
                self.folder, name = self.folder.parent, self.folder.name
                self._take_gguf(name)
            elif first == _CONFIG:
                self._take_gguf(gguf_names.choose(self.name, self._top_names(), "", on_hub=False))
        elif not isinstance(model, str) or self.name.startswith(("/", ".", "~")) or gguf_names.is_path(model):
            raise CheckpointError(f"there is no {'file' if gguf_names.is_gguf(self.name) else 'folder'} {self.name}")
        else:
            repository, choice = gguf_names.split_hub_name(model) if first == _CONFIG else (model, "")
            self.hub = _snapshot(repository, revision)
            self.name = self.hub.name.replace(self.hub.repository, self.hub.repository + choice, 1)
            self.folder = self.hub.folder
            if first == _CONFIG:
                self._take_gguf(gguf_names.choose(self.hub.repository, self.hub.sizes(), choice, on_hub=True))
            if not self.gguf:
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

    def read(self, name: str, start: int, count: int) -> bytes:
        """Some of a file's bytes. The rest is not downloaded, unless the hub cannot send a part."""
        content = self.hub.read(name, start, count) if self.hub and not self.holds(name) else None
        if content is None:
            self.find(name)
            with buckets.failing_as(f"cannot read {self.folder / name}"), (self.folder / name).open("rb") as file:
                file.seek(start)
                content = file.read(count)
        if len(content) != count:
            raise CheckpointError(f"{name} of {self.name} is cut short: it ends before byte {start + count}")
        return content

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

    def _is_file(self) -> bool:
        if not buckets.in_bucket(self.folder):
            return not os.path.isdir(self.folder)
        with buckets.failing_as(f"cannot read {self.name}"):
            if not gguf_names.is_gguf(self.name) and buckets.entries(self.folder):
                return False
            if self.folder.exists() and not self.folder.is_dir():
                return True
            if gguf_names.is_gguf(self.name) and buckets.entries(self.folder):
                return False
        kind = "file" if gguf_names.is_gguf(self.name) else "folder"
        raise CheckpointError(f"there is no {kind} {self.name}, or it is empty")

    def _top_names(self) -> list[str]:
        with buckets.failing_as(f"cannot read {self.name}"), contextlib.suppress(PermissionError):
            return [entry.name for entry in buckets.entries(self.folder)]
        return []  # a folder that cannot be listed may still be read

    def _take_gguf(self, chosen: str | None) -> None:
        for name in gguf_names.parts(chosen) if chosen else ():
            if not self.has(name):
                raise self.lacks(f"part {name}")
            self.gguf.append(name)


def _snapshot(model: str, revision: str | None) -> "Snapshot":
    from samesay.model.files.hub import Snapshot  # slow to import, and a folder does not need it

    repository, at, named = model.partition("@")
    if at and revision not in (None, named):
        raise InputError(f"{model} names its revision, but revision is {revision!r}; give only one")
    return Snapshot(repository, named if at else revision)
