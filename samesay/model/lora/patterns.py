"""Matches a file's regular expressions in a process of its own, since nothing can interrupt `re` on a thread."""

import json
import signal
import subprocess
import sys
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from samesay.errors import CheckpointError

MOST_SECONDS, MOST_BYTES = 5.0, 1 << 30  # of a CPU's time and of memory, for one setting
_PROGRAM = """
import contextlib, json, re, resource, signal, sys
seconds, most, method, patterns, names = json.load(sys.stdin)
with contextlib.suppress(ValueError, OSError):
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
signal.setitimer(signal.ITIMER_PROF, seconds)
found = {}
try:
    for number, pattern in enumerate(patterns):
        matches = getattr(re.compile(pattern), method)
        for name in names:
            if name not in found and (match := matches(name)):
                found[name] = number, match.groupdict().get("layer")
except Exception as error:
    sys.exit(str(error) or type(error).__name__)
json.dump(found, sys.stdout)
"""


class Match(NamedTuple):
    pattern: int  # the first that matched
    layer: str | None  # its group of that name


def first_matches(
    setting: str, method: Literal["match", "fullmatch"], patterns: Sequence[str], names: Collection[str]
) -> dict[str, Match]:
    """The names that any of the patterns matches. `setting` says where the patterns are from, for errors."""
    if not patterns or not names:
        return {}
    task = json.dumps([MOST_SECONDS, MOST_BYTES, method, patterns, list(names)]).encode()
    try:
        ran = subprocess.run([sys.executable, "-I", "-S", "-Wignore", "-c", _PROGRAM], input=task, capture_output=True)
    except OSError as error:
        raise CheckpointError(f"{setting} could not be matched, since no process would start: {error}") from error
    if ran.returncode == -signal.SIGPROF:
        raise CheckpointError(f"{setting} takes over {MOST_SECONDS:g} s to match; simplify it, or list the names")
    if ran.returncode:
        reason = ran.stderr.decode(errors="replace").strip() or f"its process ended with {ran.returncode}"
        raise CheckpointError(f"{setting} has a pattern that cannot be matched: {reason:.200}")
    return {name: Match(*match) for name, match in json.loads(ran.stdout).items()}
