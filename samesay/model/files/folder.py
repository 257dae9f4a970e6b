"""Finds a checkpoint's files, in a folder, in a bucket or on the Hugging Face hub."""

import functools
import os
from pathlib import Path

from samesay.errors import CheckpointError, InputError
from samesay.model.files import buckets
from samesay.model.files.buckets import AnyPath
from samesay.model.files.fields import Fields


class Files:
    """The files of one revision of a model. Those on the hub are downloaded when first asked for."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None, first: str = "config.json") -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise InputError(f"model must be a hub name or a folder, but is {model!r}")
        if not isinstance(revision, str | None):
            raise InputError(f"revision must be a branch, tag or commit as a string, but is {revision!r}")
        self.name = os.fspath(model)
        self.folder = buckets.locate(model)
        self._offline: str | None = None
        self._on_hub = not buckets.in_bucket(self.folder) and not os.path.isdir(self.folder)
        if not self._on_hub:
            if revision is not None:
                raise InputError(f"revision applies to hub models only, and {self.name} is a folder")
            if buckets.in_bucket(self.folder):
                self._check_bucket(first)
        elif os.path.exists(self.folder):
            raise CheckpointError(f"{self.name} is a file; give the folder that holds {first} and the weights")
        elif not isinstance(model, str) or self.name.startswith(("/", ".", "~")):
            raise CheckpointError(f"there is no folder {self.name}")
        else:
            self.folder = self._download(first, revision).parent

    def find(self, name: str) -> AnyPath | None:
        """The file, or None if the model has none of that name."""
        if self._on_hub and not self.holds(name) and name in self._listing:
            self._download(name, self.folder.name)  # a snapshot's folder is named after its commit
        return self.folder / name if self.holds(name) else None

    def holds(self, name: str) -> bool:
        """Whether the folder has this file now, with no download."""
        with buckets.failing_as(f"cannot read {self.folder / name}"):
            return (self.folder / name).exists()

    def fields(self, name: str) -> Fields:
        """The fields of a JSON file, or none if the model lacks the file."""
        return Fields.read(path) if (path := self.find(name)) else Fields({}, name)

    def lacks(self, what: str) -> CheckpointError:
        if self._offline is None:
            return CheckpointError(f"{self.name} has no {what}")
        return CheckpointError(f"the downloaded part of {self.name} has no {what}, and the hub failed: {self._offline}")

    def _check_bucket(self, first: str) -> None:
        with buckets.failing_as(f"cannot read {self.name}"):
            if buckets.entries(self.folder):
                return
            if self.folder.exists() and not self.folder.is_dir():
                raise CheckpointError(f"{self.name} is a file; give the folder that holds {first} and the weights")
        raise CheckpointError(f"there is no folder {self.name}, or it is empty")

    @functools.cached_property
    def _listing(self) -> list[str]:
        """The model's files on the hub. Without the hub, what was downloaded earlier is used as a folder would be."""
        from huggingface_hub import list_repo_files

        try:
            return list_repo_files(self.name, revision=self.folder.name)
        except Exception as error:  # the HTTP client has errors of its own
            self._offline = _reason(error)
            return []

    def _download(self, name: str, revision: str | None) -> Path:
        from huggingface_hub import errors, hf_hub_download  # slow to import, and a folder does not need it

        try:
            return Path(hf_hub_download(self.name, name, revision=revision))
        except errors.GatedRepoError as error:
            raise CheckpointError(f"{self.name} is gated: accept its terms on the hub, and set HF_TOKEN") from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{self.name} has no revision {revision!r}") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise CheckpointError(
                f"unknown model {self.name!r}: it is neither a folder nor a model that you can see on the hub"
            ) from error
        except Exception as error:
            raise CheckpointError(
                f"{self.name!r} is not a folder, and its {name} could not be downloaded from the hub: {_reason(error)}"
            ) from error


def _reason(error: Exception) -> str:
    cause = error.__cause__ or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
