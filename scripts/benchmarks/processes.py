"""Other processes: a command that is watched, and neighbours that only take up time."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def busy(count: int) -> Iterator[None]:
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield


def watch(arguments: list[str], **environment: str) -> tuple[float, int, str]:
    """The seconds until its first byte of output, its peak resident memory, and its output."""
    start, wait, peak = time.perf_counter(), 0.0, 0
    with (
        tempfile.TemporaryFile(buffering=0) as out,
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(arguments, stdout=out, stderr=errors, env=os.environ | environment) as process,
    ):
        while process.poll() is None:
            wait = wait or (out.tell() and time.perf_counter() - start)
            # Not getrusage: a child inherits its parent's peak.
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(found[1]) * 1024
            time.sleep(0.02)
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(f"the command failed: {errors.read().decode()}")
        out.seek(0)
        return wait, peak, out.read().decode()
