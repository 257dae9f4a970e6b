"""A file that only grows, by whole lines."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path


class LineFile:
    """An open file of lines, whose methods raise OSError."""

    def __init__(self, path: Path, mode: int = 0o666) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, mode)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def append(self, lines: Sequence[str]) -> None:
        """Adds lines. If the disk fills, the lines that fitted stay, and no part of another does."""
        data, start, written = "".join(f"{line}\n" for line in lines).encode(), self.size, 0
        try:
            while written < len(data):
                written += os.write(self.descriptor, memoryview(data)[written:])
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self.descriptor, start + data.rfind(b"\n", 0, written) + 1)
            raise

    def drop_broken_line(self) -> None:
        """Removes a last line that a crash cut short."""
        end = size = self.size
        while end and (at := os.pread(self.descriptor, end - (start := max(0, end - 4096)), start).rfind(b"\n")) < 0:
            end = start
        if (whole := end and start + at + 1) < size:
            os.ftruncate(self.descriptor, whole)

    def close(self) -> None:
        os.close(self.descriptor)
