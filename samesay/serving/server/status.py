"""How a call ends, in terms that each transport maps to its own."""

import enum
import logging

from samesay.errors import EngineError, Error, InputError
from samesay.serving.inputs.processor import PoolTooSmall

logger = logging.getLogger(__name__)


class Status(enum.IntEnum):
    """The canonical error codes that the server uses. The value of each is its usual HTTP status."""

    OK = 200
    INVALID_ARGUMENT = 400
    UNAUTHENTICATED = 401
    PERMISSION_DENIED = 403
    NOT_FOUND = 404
    FAILED_PRECONDITION = 412
    RESOURCE_EXHAUSTED = 429
    CANCELLED = 499
    INTERNAL = 500
    UNAVAILABLE = 503
    DEADLINE_EXCEEDED = 504


class Refusal(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


def as_refusal(error: Exception) -> Refusal:
    """What the caller is told of an error that ended its call."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, PoolTooSmall):
        return Refusal(Status.RESOURCE_EXHAUSTED, str(error))
    if isinstance(error, InputError | EngineError):
        return Refusal(Status.INVALID_ARGUMENT if isinstance(error, InputError) else Status.UNAVAILABLE, str(error))
    if not isinstance(error, Error):
        logger.error("A request failed: %r", error, exc_info=error)
    return Refusal(Status.INTERNAL, f"{type(error).__name__}: {error}")
