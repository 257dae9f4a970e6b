"""One commit of a model on the Hugging Face hub, and what the hub's cache on this machine holds of it.

A commit never changes, so the list of its files is kept beside them. That list tells a file that the model lacks from
one that was never downloaded, whether or not the hub answers.
"""

import contextlib
import json
import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path, PurePosixPath
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id

from samesay.errors import CheckpointError, Error, InputError

logger = logging.getLogger(__name__)
T = TypeVar("T")

BRIEF = 5.0  # seconds that the hub has to answer, if a downloaded copy would do
PATIENT = 60.0  # seconds if none would, or HF_HUB_ETAG_TIMEOUT if that is longer
_LISTING_VERSION = 1
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_WEIGHTS = ".safetensors", ".gguf", "_METADATA"  # the last is Orbax's
_ALWAYS_ASKED = "generation_config.json", "tokenizer_config.json"  # by every version of transformers
_silent_since: dict[str, float] = {}  # by endpoint, so that a model, its draft and its adapters do not each wait


class Snapshot:
    """The commit that a revision names now; or, if the hub fails, the one that it named when it was downloaded."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository, self._revision = repository, "main" if revision is None else revision
        self.name = repository if revision is None else f"{repository}@{revision}"
        self.failure: str | None = None  # why the hub could not be asked
        if not self._revision or {"/", ".."} & set(PurePosixPath(self._revision).parts):
            raise InputError(f"revision must be a branch, tag or commit, but is {revision!r:.80}")
        with self._refusals():
            validate_repo_id(repository)
        self._home = Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{repository.replace('/', '--')}"
        self._api, self._warned = huggingface_hub.HfApi(), False
        self.commit, self._listing = self._resolve()
        self.folder = self._home / "snapshots" / self.commit
        self._keep_revision()

    def has(self, name: str) -> bool:
        """Whether the model has this file, downloaded or not."""
        if self._listing is None and (absent := self._home / ".no_exist" / self.commit).is_dir():
            if (absent / name).is_file():  # transformers was told so
                return False
            if name in _ALWAYS_ASKED:
                raise CheckpointError(f"{self.name} may have a {name}, but the hub failed: {self.failure}")
        return name in self.sizes()

    def sizes(self) -> dict[str, int]:
        """Each file's size in bytes."""
        if self._listing is not None:
            return self._listing
        # Only a copy that has its weights comes here, and loaders fetch those after the small files.
        if not self._warned:
            self._warned = True
            logger.warning(
                "%s was downloaded without a list of its files, so it is taken to be whole; "
                "load it once while the hub answers to make sure",
                self.name,
            )
        return {x.relative_to(self.folder).as_posix(): x.stat().st_size for x in self.folder.rglob("*") if x.is_file()}

    def download(self, name: str) -> None:
        with self._failing_as(f"{name} of {self.name} could not be downloaded from the hub"):
            if self.failure is not None:  # the hub may only be slow; if it is down, this spares the client's retries
                _within(_patience(), lambda: self._ask_commit(self.commit, _patience()))
                self.failure = None
            huggingface_hub.hf_hub_download(self.repository, name, revision=self.commit)
        self._keep_revision()

    def read(self, name: str, start: int, count: int) -> bytes | None:
        """Some of a file's bytes, which are not kept. None if the hub would send the whole file."""
        url = huggingface_hub.hf_hub_url(self.repository, name, revision=self.commit)
        wanted = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        with self._failing_as(f"{name} of {self.name} could not be downloaded from the hub"):
            client, headers = huggingface_hub.get_session(), build_hf_headers() | wanted
            with client.stream("GET", url, headers=headers, follow_redirects=True, timeout=_patience()) as answer:
                hf_raise_for_status(answer)
                return answer.read() if answer.status_code == 206 else None

    def _resolve(self) -> tuple[str, dict[str, int] | None]:
        known = self._downloaded_commit()
        listing = None if known is None else self._stored_listing(known)
        if known == self._revision and listing is not None:
            return self._revision, listing
        is_whole = known is not None and self._has_weights(known)
        try:
            return self._ask_briefly() if is_whole else _within(_patience(), lambda: self._ask(_patience()))
        except Exception as error:  # the HTTP client has errors of its own
            self.failure = _reason(error)
            if known is None or isinstance(error, errors.RevisionNotFoundError) or (listing is None and not is_whole):
                with self._failing_as(f"{self.name} is not a folder, and could not be downloaded from the hub"):
                    raise
            if not isinstance(error, errors.OfflineModeIsEnabled):
                logger.warning("using the downloaded copy of %s, since the hub failed: %s", self.name, self.failure)
            return known, listing

    def _ask_briefly(self) -> tuple[str, dict[str, int]]:
        if time.monotonic() - _silent_since.get(constants.ENDPOINT, -PATIENT) < PATIENT:
            raise TimeoutError("it gave no answer a moment ago")
        try:
            return _within(BRIEF, lambda: self._ask(PATIENT))
        except TimeoutError:
            _silent_since[constants.ENDPOINT] = time.monotonic()
            raise

    def _ask(self, seconds: float) -> tuple[str, dict[str, int]]:
        commit = self._ask_commit(self._revision, seconds)
        if (listing := self._stored_listing(commit)) is None:
            tree = self._api.list_repo_tree(self.repository, revision=commit, recursive=True)
            listing = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
            _write(self._listing_path(commit), json.dumps({"version": _LISTING_VERSION, "sizes": listing}))
        return commit, listing

    def _ask_commit(self, revision: str, seconds: float) -> str:
        commit = self._api.model_info(self.repository, revision=revision, timeout=seconds).sha
        if commit is None or not _COMMIT.fullmatch(commit):
            raise ValueError(f"it gave {commit!r:.80} as the commit")
        return commit

    def _downloaded_commit(self) -> str | None:
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        with contextlib.suppress(OSError, ValueError):
            if _COMMIT.fullmatch(commit := (self._home / "refs" / self._revision).read_text().strip()):
                return commit
        return None

    def _keep_revision(self) -> None:
        """Notes the revision's commit where the hub's client does. An older copy stays until this one has weights."""
        known = self._downloaded_commit()
        if known == self.commit or not self.folder.is_dir():
            return
        if known is None or not self._has_weights(known) or self._has_weights(self.commit):
            _write(self._home / "refs" / self._revision, self.commit)

    def _has_weights(self, commit: str) -> bool:
        found = (self._home / "snapshots" / commit).rglob("*")
        names = [path.name for path in found if path.name.endswith(_WEIGHTS) and path.is_file()]
        shards = [int(numbered[1]) for name in names if (numbered := re.search(r"-of-(\d+)\.", name))]
        return len(names) >= max(shards, default=1)

    def _listing_path(self, commit: str) -> Path:
        return self._home / "samesay" / f"{commit}.json"

    def _stored_listing(self, commit: str) -> dict[str, int] | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # the hub can be asked again
            if (stored := json.loads(self._listing_path(commit).read_bytes()))["version"] == _LISTING_VERSION:
                return {name: int(size) for name, size in dict(stored["sizes"]).items()}
        return None

    @contextlib.contextmanager
    def _failing_as(self, message: str) -> Iterator[None]:
        try:
            with self._refusals():
                yield
        except Error:
            raise
        except Exception as error:
            raise CheckpointError(f"{message}: {_reason(error)}") from error

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise CheckpointError(f"{self.name} is gated: accept its terms on the hub, and set HF_TOKEN") from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{self.repository} has no revision {self._revision!r}") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise CheckpointError(
                f"unknown model {self.repository!r}: it is neither a folder nor a model that you can see on the hub"
            ) from error


def _patience() -> float:
    return min(max(PATIENT, constants.HF_HUB_ETAG_TIMEOUT), threading.TIMEOUT_MAX)


def _within(seconds: float, ask: Callable[[], T]) -> T:
    """An answer within a deadline. The client's own timeouts cover neither a name's look-up nor its retries."""
    answer = Future[T]()

    def run() -> None:
        try:
            answer.set_result(ask())
        except BaseException as error:
            answer.set_exception(error)

    thread = threading.Thread(target=run, name="samesay-hub", daemon=True)
    thread.start()
    thread.join(seconds)
    if not answer.done():
        raise TimeoutError(f"it gave no answer in {seconds:g} seconds")
    return answer.result()


def _write(path: Path, text: str) -> None:
    """Writes a whole file or none. A cache that is read-only still serves."""
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_text(text)
        os.replace(temporary, path)
    with contextlib.suppress(OSError):
        temporary.unlink()


def _reason(error: Exception) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    cause = error.__cause__ or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
