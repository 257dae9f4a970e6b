"""Refusals as HTTP responses, in OpenAI's shape."""

import contextlib
from collections.abc import Iterator

from starlette.responses import Response

from samesay.serving.inputs.processor import PoolTooSmall
from samesay.serving.openai.errors import RequestError, error_body
from samesay.serving.server.http.exchange import JSON, to_json
from samesay.serving.server.status import Refusal, Status

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
_CODES = {401: "invalid_api_key", 412: "fingerprint_mismatch", 429: "rate_limit_exceeded"}
_COUNTED_AS = {404: Status.NOT_FOUND, 408: Status.DEADLINE_EXCEEDED, 413: Status.RESOURCE_EXHAUSTED}


class HttpRefusal(Refusal):
    """A refusal for which HTTP and OpenAI have more to say than its canonical status."""

    def __init__(self, status: Status, error: RequestError) -> None:
        super().__init__(status, str(error))
        self.http_status, self.param, self.code = error.status, error.param, error.code


@contextlib.contextmanager
def http_refusals() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise HttpRefusal(_COUNTED_AS.get(error.status, Status.INVALID_ARGUMENT), error) from None
    except PoolTooSmall as error:  # clients retry a 429, and this will never fit
        raise HttpRefusal(Status.RESOURCE_EXHAUSTED, RequestError(str(error), code="pool_too_small")) from None


def error_response(status: int, message: str, param: str | None = None, code: str | None = None) -> Response:
    body = to_json(error_body(status, message, param, code or _CODES.get(status)))
    return Response(body, status, _ERROR_HEADERS.get(status), JSON)


def refused(refusal: Refusal) -> Response:
    if isinstance(refusal, HttpRefusal):
        return error_response(refusal.http_status, str(refusal), refusal.param, refusal.code)
    return error_response(refusal.status, str(refusal))
