"""The names that mean something in a batch file, however they are spelled."""

import dataclasses
import difflib
import functools
import re
import unicodedata
from collections.abc import Collection
from typing import Any, NamedTuple

from samesay.decode.sampling import Sampling
from samesay.errors import InputError

PROMPTS = "prompt", "messages"
LONGEST_LINE = 1 << 25  # characters. It is also the limit of a cell, and so how far an unclosed quote is followed.
SKIPPED = "\ud800"  # stands in for a line that is longer. Decoding never gives it.
TOO_LONG = f"it has over {LONGEST_LINE} characters, which is the limit for a row"
SETTINGS = {
    field.name: field.type for field in dataclasses.fields(Sampling) if field.name not in ("processors", "guard")
}
_ELSEWHERE = {"temp": "temperature", "numbeams": "beams", "stopsequences": "stop", "stoptokenids": "stop_tokens"}
_ELSEWHERE |= {"maxcompletiontokens": "max_tokens", "maxlength": "max_tokens", "randomseed": "seed"}
_ELSEWHERE |= dict.fromkeys(("responseformat", "guidedjson"), "json_schema")
_ELSEWHERE |= dict.fromkeys(("system", "systemprompt"), "messages, or --system")


class Entry(NamedTuple):
    """A row as it is in the file."""

    line: int  # where it starts, from 1
    fields: dict[str, Any]
    error: str | None = None  # why it could not be read
    doubt: str | None = None  # why it may have been misread


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]", "", unicodedata.normalize("NFKC", name).casefold())


_KNOWN = {_squeezed(name): name for name in ("id", *PROMPTS, "sampling", *SETTINGS)}


@functools.lru_cache(1024)
def meaning(name: str) -> str | None:
    """The name that a column means, as "top_p" for "Top P". None for a column of the user's own."""
    return _KNOWN.get(_squeezed(name[:100]))


def is_named(written: str, wanted: str) -> bool:
    """Whether two names differ at most in case, spaces, hyphens and underscores."""
    return written == wanted or _squeezed(written[:200]) == _squeezed(wanted[:200]) != ""


def find_column(wanted: str, names: Collection[str]) -> str:
    """The column that a user means: the one of that very name, or else the only one that is nearly so."""
    if wanted in names:
        return wanted
    if len(alike := [name for name in names if is_named(name, wanted)]) == 1:
        return alike[0]
    if alike:
        raise InputError(f"{wanted!r:.80} could be the column {alike[0]!r:.80} or {alike[1]!r:.80}; write it exactly")
    raise InputError(f"it has no column named {wanted:.80}; its columns are {listed(names)}")


def listed(names: Collection[str]) -> str:
    return f"{', '.join(map(repr, names)):.400}"


def near_miss(name: str) -> str | None:
    """What an unknown name may have been meant for."""
    squeezed = _squeezed(name[:100])
    if squeezed in _ELSEWHERE or squeezed.endswith("id"):
        return _ELSEWHERE.get(squeezed)
    rearranged = [known for known in _KNOWN if len(known) > 3 and sorted(known) == sorted(squeezed)]
    return next((_KNOWN[x] for x in rearranged or difflib.get_close_matches(squeezed, _KNOWN, 1, 0.8)), None)
