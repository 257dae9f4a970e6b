"""Checked reads of a checkpoint's JSON files."""

import dataclasses
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from samesay import json_text
from samesay.errors import CheckpointError, InputError
from samesay.model.files.buckets import AnyPath, failing_as
from samesay.textfiles import decode_text

_LARGEST = 2**31 - 1  # sizes, positions and token ids are int32 on the device
_FLOAT32 = 3.4e38  # about the largest


def read_bytes(path: AnyPath) -> bytes:
    with failing_as(f"cannot read {path}"):
        return path.read_bytes()


def read_text(path: AnyPath) -> str:
    try:
        return decode_text(read_bytes(path))
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not valid {error.encoding} at byte {error.start}") from error


@dataclasses.dataclass(frozen=True)
class Fields:
    """A JSON object. A field that is null counts as absent, and one with no default is required."""

    values: Mapping[str, Any]
    source: str

    @classmethod
    def read(cls, path: AnyPath) -> "Fields":
        try:
            values = json_text.loads(read_text(path), str(path))
        except InputError as error:
            raise CheckpointError(str(error)) from None
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def or_else(self, **defaults: Any) -> "Fields":
        """A copy with defaults for the fields that are left out. A null stays, since it can mean "none"."""
        return Fields({**defaults, **self.values}, self.source)

    def replaced(self, **values: Any) -> "Fields":
        return Fields({**self.values, **values}, self.source)

    def natural(self, name: str, default: int | None = None) -> int:
        return self._checked(name, default, "an integer of at least 0", lambda x: type(x) is int and x >= 0, _LARGEST)

    def count(self, name: str, default: int | None = None, most: int = _LARGEST) -> int:
        return self._checked(name, default, "a positive integer", lambda x: type(x) is int and x > 0, most)

    def number(self, name: str, default: float | None = None) -> float:
        return float(
            self._checked(name, default, "a positive number", lambda x: type(x) in (int, float) and x > 0, _FLOAT32)
        )

    def numbers(self, name: str, count: int) -> list[float]:
        """A list of exactly `count` positive numbers."""
        listed = self._checked(name, None, f"a list of {count}", lambda x: isinstance(x, list) and len(x) == count)
        return [Fields({name: value}, self.source).number(name) for value in listed]

    def flag(self, name: str, default: bool) -> bool:
        return self._checked(name, default, "true or false", lambda x: isinstance(x, bool))

    def text(self, name: str, default: str | None = None) -> str:
        return self._checked(name, default, "a string", lambda x: isinstance(x, str))

    def section(self, name: str) -> "Fields":
        return Fields(self._checked(name, {}, "an object", lambda x: isinstance(x, dict)), f"{name} in {self.source}")

    def token_ids(self, name: str) -> list[int]:
        """The ids in a field that holds none, one, or a list of them."""
        ids = [self.get(name)] if type(self.get(name)) is int else self.get(name) or []
        if not isinstance(ids, list) or any(type(token) is not int for token in ids):
            raise CheckpointError(f"{self.source}: {name} must be a token id or a list of them, but is {ids!r:.80}")
        return ids

    def require(self, name: str, *implemented: object) -> None:
        """Refuses a value that would change the maths in a way that is not implemented."""
        if self.get(name) is not None and self.get(name) not in implemented:
            raise CheckpointError(
                f"{self.source}: {name} is {self.get(name)!r:.80}, but only {implemented[0]!r} is supported"
            )

    def _checked(self, name: str, default: Any, kind: str, fits: Callable[[Any], bool], most: float = 0) -> Any:
        value = self.get(name)
        if value is None and default is None:
            raise CheckpointError(f"{self.source}: {name} is missing")
        if value is not None and not fits(value):
            raise CheckpointError(f"{self.source}: {name} must be {kind}, but is {value!r:.80}")
        if (value := default if value is None else value) and most and value > most:
            raise CheckpointError(f"{self.source}: {name} is {reprlib.repr(value)}, but can be at most {most}")
        return value
