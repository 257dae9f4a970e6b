"""Takes in requests' bodies, in bounded time and memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from samesay.serving.openai.errors import RequestError
from samesay.serving.server.http.exchange import JSON, Left
from samesay.serving.server.settings import MAX_HELD_BYTES, MAX_MESSAGE_BYTES
from samesay.serving.server.status import Refusal, Status


class Uploads:
    """The bodies that are arriving or waiting to be read, which admission does not know of yet."""

    def __init__(self, patience: float) -> None:
        self._patience, self._held = patience, 0

    @contextlib.asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        _check_headers(request)
        parts, size = [], 0
        try:
            async with asyncio.timeout(self._patience):
                async for part in request.stream():
                    parts.append(part)
                    size, self._held = size + len(part), self._held + len(part)
                    _check_size(size)
                    if self._held > MAX_HELD_BYTES:
                        busy = f"the server takes in at most {MAX_HELD_BYTES >> 20} MiB at once; try again later"
                        raise Refusal(Status.RESOURCE_EXHAUSTED, busy)
            body, parts = b"".join(parts), []
            yield body
        except TimeoutError:
            raise RequestError(f"the body did not arrive within {self._patience} seconds", status=408) from None
        except ClientDisconnect:
            raise Left from None
        finally:
            self._held -= size


def _check_headers(request: Request) -> None:
    headers = request.headers
    if (kind := headers.get("content-type", "")).partition(";")[0].strip().lower() != JSON:
        raise RequestError(f"send the header 'Content-Type: {JSON}'; it is {kind!r:.80}", status=415)
    if (encoding := headers.get("content-encoding", "identity")).lower() != "identity":
        raise RequestError(f"send the body uncompressed; its Content-Encoding is {encoding!r:.80}", status=415)
    _check_size(int(headers.get("content-length", 0)))


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        too_large = f"the body is larger than this server's limit of {MAX_MESSAGE_BYTES >> 20} MiB"
        raise RequestError(too_large, code="request_too_large", status=413)
