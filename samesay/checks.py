"""Checks on users' settings. Each returns a plain Python value, or says what is wrong."""

import math
import operator
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from samesay.errors import InputError

MAX_DRAFT_TOKENS = 32


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < low or (high is not None and number > high):
        wanted = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise InputError(f"{name} must be an integer {wanted}, but is {value!r:.80}")
    return number


def real(name: str, value: Any, wanted: str, fits: Callable[[float], bool]) -> float:
    try:
        number = math.nan if isinstance(value, bool | np.bool_ | str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or not fits(number):
        raise InputError(f"{name} must be a finite number {wanted}, but is {value!r:.80}")
    return number + 0.0  # no negative zero


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, but is {value!r:.80}")
    return bool(value)


def memory(size: int, what: str, cure: str) -> None:
    """Refuses more memory than the host has, which it would promise, and then kill the process for using."""
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise InputError(f"{what} takes {size / 2**30:.1f} GiB, more than this machine has; {cure}")
