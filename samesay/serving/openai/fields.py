"""The fields of a JSON object from outside, each of which is either read or refused by name."""

from collections.abc import Mapping
from typing import Any

from samesay.serving.openai.errors import RequestError

_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}


class Fields:
    """A request's body, or an object inside it. A field that is null counts as left out, as it does for OpenAI."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise RequestError(f"{path or 'the body'} must be a JSON object, but is {value!r:.80}", path or None)
        self._unread = {name: field for name, field in value.items() if field is not None}
        self._prefix = path and f"{path}."

    def take(self, name: str, kind: type | None = None, default: Any = None) -> Any:
        if name not in self._unread:
            return default
        value = self._unread.pop(name)
        if kind and type(value) is not kind:
            raise self.error(name, f"must be {_KINDS[kind]}, but is {value!r:.80}", "invalid_type")
        return value

    def need(self, name: str, kind: type | None = None) -> Any:
        if name not in self._unread:
            raise self.error(name, "is missing", "missing_required_parameter")
        return self.take(name, kind)

    def given(self, *names: str) -> dict[str, Any]:
        """Takes those of these fields that are there, for something else to check."""
        return {name: self._unread.pop(name) for name in names if name in self._unread}

    def section(self, name: str) -> "Fields":
        return Fields(self.take(name, dict, {}), self._prefix + name)

    def finish(self, advice: Mapping[str, str] = {}) -> None:
        """Refuses any field that has not been read. `advice` says what to use instead of some."""
        for name in self._unread:
            if name in advice:
                raise self.error(name, f"is not supported; {advice[name]}", "unsupported_parameter")
            raise self.error(name[:80], "is not a field of this request", "unknown_parameter")

    def error(self, name: str, fault: str, code: str = "invalid_value") -> RequestError:
        return RequestError(f"{self._prefix}{name} {fault}", self._prefix + name, code)
