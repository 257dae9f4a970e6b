"""A server's log of records, in a form that `samesay replay` reads."""

import json
import logging
import os
import stat
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from samesay.errors import InputError
from samesay.serving.lines import LineFile
from samesay.serving.outputs.replies import Reply

logger = logging.getLogger(__name__)

_START = b'{"version": '
_MOST_PENDING = 10_000  # records


class RecordLog:
    """Appends records on a thread of its own. A full or slow disk costs records, which are counted, never a reply."""

    def __init__(self, path: Path, lost: Callable[[int], None]) -> None:
        try:
            self._file = LineFile(path, mode=0o600)  # it holds prompts
            if self._file.size:
                if os.pread(self._file.descriptor, len(_START), 0) != _START[: self._file.size]:
                    raise InputError(f"{path} is not a log of records; choose another name")
                self._file.drop_broken_line()
            if stat.S_ISREG(mode := path.stat().st_mode) and mode & 0o077:
                logger.warning("others can read %s, and records hold prompts", path)
        except OSError as error:
            raise InputError(f"cannot write the record log {path}: {error.strerror}") from error
        self._lost, self._failing = lost, False
        self._added = self._done = 0
        self._writer = ThreadPoolExecutor(1, "samesay-records")

    def add(self, replies: Sequence[Reply]) -> None:
        if self._added - self._done > _MOST_PENDING:
            self._lose(len(replies), "the disk is too slow")
        else:
            self._added += len(replies)
            self._writer.submit(self._write, [reply.record for reply in replies])

    def close(self) -> None:
        self._writer.shutdown()
        self._file.close()

    def _write(self, records: list[object]) -> None:
        try:
            self._file.append([json.dumps(record) for record in records])
            self._failing = False
        except OSError as error:
            self._lose(len(records), error.strerror or "")
        self._done += len(records)

    def _lose(self, count: int, cause: str) -> None:
        self._lost(count)
        if not self._failing:
            logger.warning("records are not being logged: %s", cause)
        self._failing = True
