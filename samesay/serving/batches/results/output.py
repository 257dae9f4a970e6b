"""A batch job's output, which is also the record of how far it has got.

JSON Lines grow in OUT itself. A table's lines grow in a journal beside it, which at last becomes OUT, whole.
"""

import contextlib
import dataclasses
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from samesay import storage
from samesay.errors import EngineError, InputError
from samesay.model.files.buckets import failing_as
from samesay.serving.batches import parquet
from samesay.serving.batches.results import csv_file, job_file, parquet_file
from samesay.serving.batches.results.layout import Layout
from samesay.serving.batches.results.summary import Summary, Tally
from samesay.serving.batches.rows import VERSION, as_json, plain_lines
from samesay.serving.batches.source import FORMATS
from samesay.serving.lines import LineFile

logger = logging.getLogger(__name__)
TABLES = "parquet", "csv", "tsv"
_NOT_WRITTEN = ".xlsx", ".xls", ".ods", ".arrow", ".feather", ".orc", ".avro", ".gz", ".bz2", ".xz", ".zst", ".zip"
_SYNC_SECONDS = 5
_GROUP_BYTES = 4 << 20  # of the journal, for a row group


def format_of(path: Path) -> str:
    """An output's format, by its suffix. Earlier releases wrote JSON Lines under any name, and those stay so."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(1) == b"{":
            return "jsonl"
    if path.suffix.lower() in _NOT_WRITTEN:
        raise InputError(f"samesay does not write {path.suffix} files; OUT can be .jsonl, .parquet, .csv or .tsv")
    return _named_format(path)


def journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")


class Output:
    """A job's output. Opening it takes a lock, and finds out what is there.

    Attributes:
        lines_path: The file to which lines are added.
        job: The input, settings and setup of earlier runs. Empty if nothing has been written.
        is_finished: Whether it is a table that is whole, and so can take no more lines.
        last_samples: How many of the last row's samples are there. None if it has no more to come.
    """

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} must be a regular file, since a job resumes from it")
        self.path, self.format = path, format_of(path)
        self.lines_path = journal_of(path) if self.is_table else path
        self.last_samples: int | None = None
        self._tally, self._synced, self._locked = Tally(), time.monotonic(), False
        if self.format == "parquet":
            parquet.arrow()
        with failing_as(f"cannot write {path}", InputError):
            self._file = LineFile(self.lines_path)
        try:
            self._lock()
            self.job = self._earlier_job()
            self.is_finished = bool(self.job) and not self._file.size
            self._whole = self._scan()
        except BaseException:
            self.close()
            raise
        if self.format != _named_format(path):
            logger.warning("%s was begun as JSON Lines, in spite of its name, and goes on so", path)

    @property
    def is_table(self) -> bool:
        return self.format in TABLES

    @property
    def rows(self) -> int:
        return self._tally.rows

    @property
    def last_line(self) -> int:
        """The line of the input at which the last row starts."""
        return self._tally.last_line

    def summary(self) -> Summary:
        return Summary(**self.job["finished"]) if self.is_finished else self._tally.summary()

    def begin(self, sections: Mapping[str, Any]) -> None:
        """Drops a broken last line and writes the job's file. Nothing on disk changes before this."""
        job = {"version": job_file.VERSION, **sections}
        with self._writing():
            os.ftruncate(self._file.descriptor, self._whole)
            if self.is_finished:
                job["finished"] = self.job["finished"]
            elif self.is_table and self.job:
                self.path.unlink(missing_ok=True)  # a run was killed just after it had made this of the journal
            if job != self.job:
                job_file.write(self.path, job)
        self.job = job

    def write(self, lines: Sequence[Mapping[str, Any]]) -> None:
        with self._writing():
            self._file.append([json.dumps(line) if self.is_table else as_json(line) for line in lines])
        for line in lines:
            self._count(line)
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            self._sync()

    def finish(self, original: parquet_file.Original | None) -> None:
        """Makes all the lines safe on the disk, and a table of them if OUT is one."""
        self._sync()
        if not self.is_table:
            return
        scratch = self.path.with_name(f"{self.path.name}.new")
        try:
            with self._writing():
                layout = Layout.of(self._lines(), self.job["settings"].get("json_schema"))
                if self.format == "parquet":
                    parquet_file.write(scratch, self._groups(), layout, original)
                else:
                    csv_file.write(scratch, self._lines(), layout, csv_file.DELIMITERS[self.format])
                job_file.write(self.path, self.job | {"finished": dataclasses.asdict(self.summary())})
                job_file.put_in_place(scratch, self.path)
                self.lines_path.unlink()
        finally:
            scratch.unlink(missing_ok=True)

    def close(self) -> None:
        if self.is_table and self._locked and not self._file.size:
            self.lines_path.unlink(missing_ok=True)
        self._file.close()

    def _sync(self) -> None:
        with self._writing():
            os.fsync(self._file.descriptor)
        self._synced = time.monotonic()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return failing_as(f"cannot write {self.path}", EngineError)

    def _lock(self) -> None:
        # A job that has just ended may have removed its journal, after this one opened it.
        if not storage.lock(self._file.descriptor, self.lines_path) or not self.lines_path.exists():
            raise InputError(f"another job is writing {self.path}; each shard needs a file of its own")
        self._locked = True

    def _earlier_job(self) -> dict[str, Any]:
        filled = [path for path in (self.path, self.lines_path) if path.exists() and path.stat().st_size]
        if not filled:
            return {}
        if (job := job_file.read(self.path)) is None:
            raise InputError(
                f"{filled[0]} is not empty, and there is no {job_file.beside(self.path).name} to resume it by; "
                "delete it, or choose another name"
            )
        if self.is_table and self.path in filled and "finished" not in job:
            raise InputError(f"{self.path} is not empty, and this job did not write it; move it away")
        return job

    def _scan(self) -> int:
        """Counts the file's rows, and returns the length of its whole lines. A crash may have left part of another."""
        whole = 0
        with self.lines_path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    break
                try:
                    self._count(json.loads(line))  # which may nest a little deeper than the input could
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    raise InputError(
                        f"line {number} of {self.lines_path} is damaged or out of order; delete it and all after it"
                    ) from None
                whole += len(line)
        return whole

    def _count(self, fields: Mapping[str, Any]) -> None:
        if fields["line"] < self.last_line or fields["version"] != VERSION:
            raise ValueError
        before = self.last_samples or 0 if fields["line"] == self.last_line else 0
        self.last_samples = before + 1 if "record" in fields else None
        for line in plain_lines(fields):
            self._tally.add(line)

    def _lines(self) -> Iterator[dict[str, Any]]:
        with self.lines_path.open("rb") as file:
            yield from map(json.loads, file)

    def _groups(self) -> Iterator[list[dict[str, Any]]]:
        with self.lines_path.open("rb") as file:
            while lines := file.readlines(_GROUP_BYTES):
                yield list(map(json.loads, lines))


def _named_format(path: Path) -> str:
    return next((name for name in TABLES if path.suffix.lower() in FORMATS[name]), "jsonl")
