"""A batch job's output file, which is also the record of how far it has got, and the small file beside it."""

import contextlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from samesay import json_text, storage
from samesay.errors import EngineError, InputError
from samesay.model.files.buckets import failing_as
from samesay.serving.batches.rows import VERSION, as_json
from samesay.serving.lines import LineFile
from samesay.serving.outputs.upgrades import upgrade

_JOB_VERSION = 2  # of the small file. The rows have their own.
_SYNC_SECONDS = 5
_SECTIONS = "input", "settings", "setup"


class Output:
    """A job's output file. Opening it takes a lock, and finds out what is there.

    Attributes:
        job: The input, settings and setup of earlier runs. Empty if nothing has been written.
        rows, failed, tokens: How many of each the file has so far.
        last_line: The line of the input at which the file's last row starts.
        last_samples: How many of that row's samples are there. None if it was refused, and so has no more to come.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._job_path = path, path.with_name(f"{path.name}.job")
        self.rows = self.failed = self.tokens = self.last_line = 0
        self.last_samples: int | None = None
        self._last_failed, self._synced = False, time.monotonic()
        if path.exists() and not path.is_file():
            raise InputError(f"{path} must be a regular file, since a job resumes from it")
        with failing_as(f"cannot write {path}", InputError):
            self._file = LineFile(path)
        try:
            if not storage.lock(self._file.descriptor, path):
                raise InputError(f"another job is writing {path}; each shard needs a file of its own")
            self.job = self._read_job() if self._file.size else {}
            self._whole = self._scan()
        except BaseException:
            self._file.close()
            raise

    def begin(self, job: Mapping[str, Any]) -> None:
        """Drops a broken last line and writes the job's file. Nothing on disk changes before this."""
        with self._writing():
            os.ftruncate(self._file.descriptor, self._whole)
            if (job := {"version": _JOB_VERSION, **job}) != self.job:
                scratch = self._job_path.with_name(f"{self._job_path.name}.new")
                with scratch.open("w") as file:
                    json.dump(job, file, indent=1)
                    file.flush()
                    os.fsync(file.fileno())
                scratch.replace(self._job_path)

    def write(self, lines: Sequence[Mapping[str, Any]]) -> None:
        with self._writing():
            self._file.append(list(map(as_json, lines)))
        for line in lines:
            self._count(line)
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.descriptor)
        self._synced = time.monotonic()

    def close(self) -> None:
        self._file.close()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return failing_as(f"cannot write {self.path}", EngineError)

    def _read_job(self) -> dict[str, Any]:
        try:
            job = json_text.loads(self._job_path.read_bytes(), "it")
            if (version := job["version"]) not in range(1, _JOB_VERSION + 1):
                raise InputError(f"it has version {version}, and this samesay reads 1 to {_JOB_VERSION}; upgrade it")
            if not all(isinstance(job[name], dict) for name in _SECTIONS):
                raise ValueError("it is damaged")
        except FileNotFoundError:
            raise InputError(
                f"{self.path} is not empty, and there is no {self._job_path.name} to resume it by; "
                "delete it, or choose another name"
            ) from None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"cannot resume by {self._job_path}: {error}") from error
        if version == 1:  # its setup holds what a record of that version has under "model" and "setup"
            record = upgrade({"version": 1, "model": job["setup"], "setup": job["setup"]})
            job["setup"] = {**record["setup"], **record["model"]}
        return job

    def _scan(self) -> int:
        """Counts the file's rows, and returns the length of its whole lines. A crash may have left part of another."""
        whole = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    break
                try:
                    self._count(json.loads(line))  # which may nest a little deeper than the input could
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    raise InputError(
                        f"line {number} of {self.path} is damaged or out of order; delete it and all after it"
                    ) from None
                whole += len(line)
        return whole

    def _count(self, fields: Mapping[str, Any]) -> None:
        if fields["line"] < self.last_line or fields["version"] != VERSION:
            raise ValueError
        if fields["line"] > self.last_line:
            self.rows, self.last_line, self.last_samples, self._last_failed = self.rows + 1, fields["line"], 0, False
        self.last_samples = (self.last_samples or 0) + 1 if "record" in fields else None
        self.tokens += len(fields.get("tokens", ()))
        if "error" in fields and not self._last_failed:
            self.failed, self._last_failed = self.failed + 1, True
