"""Errors in OpenAI's shape."""

from typing import Any

from samesay.errors import InputError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class RequestError(InputError):
    """An error that also has an HTTP status, and may name the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


def reply_failed(cause: str) -> RequestError:
    """The error for a failed reply. OpenAI has no finish reason for one, so clients would take it for an answer."""
    return RequestError(f"the reply failed: {cause}", code="reply_failed", status=422)


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": _printable(message), "type": kind, "param": param and _printable(param), "code": code}}


def _printable(text: str) -> str:
    """A message may quote a lone surrogate, which strict readers of JSON refuse."""
    return text.encode(errors="backslashreplace").decode()
