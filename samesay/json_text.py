"""Reads JSON that comes from outside, and limits how deeply it nests, so that later code can walk it by recursion."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from samesay.errors import InputError

MAX_DEPTH = 128  # lists and objects, one inside another
_PLAIN = json.JSONDecoder()
_CONTAINERS = list, tuple, Mapping


def loads(text: str | bytes, what: str, decoder: json.JSONDecoder = _PLAIN) -> Any:
    """The value that `text` holds. Raises an InputError that starts with `what`, as in "the record"."""
    with _reading(what):
        value = decoder.decode(text if isinstance(text, str) else text.decode(json.detect_encoding(text)))
    return check_depth(value, what)


def raw_decode(text: str, start: int, what: str, decoder: json.JSONDecoder = _PLAIN) -> tuple[Any, int]:
    """The value that begins at `start` in a longer text, and the index at which it ends."""
    with _reading(what):
        value, end = decoder.raw_decode(text, start)
    return check_depth(value, what), end


def check_depth(value: Any, what: str) -> Any:
    """Returns a Python value, unless it nests too deeply. One that contains itself does."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_DEPTH):
        # Keyed by identity, so that a part that is there many times is walked once.
        if not (level := list({id(child): child for parent in level for child in _nested_in(parent)}.values())):
            return value
    raise _too_deep(what)


def _nested_in(parent: Any) -> list[Any]:
    children = parent.values() if isinstance(parent, Mapping) else parent
    kinds = {kind for kind in set(map(type, children)) if issubclass(kind, _CONTAINERS)}  # quick for a list of tokens
    return [child for child in children if type(child) in kinds] if kinds else []


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise _too_deep(what) from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in error.doc else f"column {error.colno}"
        raise InputError(f"{what} is not valid JSON: {error.msg.removesuffix(' at')} at {place}") from None
    except ValueError as error:
        raise InputError(f"{what} is not valid JSON: {error}") from None


def _too_deep(what: str) -> InputError:
    return InputError(f"{what} is nested too deeply: the limit is {MAX_DEPTH} levels of lists and objects")
