"""One HTTP request and its response, which is JSON or a stream of server-sent events."""

import asyncio
import json
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

Value = TypeVar("Value")
# All ASCII, so that no reader takes a character of a reply for the end of a line.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
JSON = "application/json"
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Left(BaseException):
    """The client has gone. Like a cancellation, this is nobody's error."""


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send, self._streaming = Request(scope, receive), send, False

    async def unless_left(self, work: Coroutine[Any, Any, Value]) -> Value:
        """Awaits work that comes after the body, and cancels it if the client disconnects."""
        working, leaving = asyncio.create_task(work), asyncio.ensure_future(self.request.receive())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            if working.cancel():
                await asyncio.wait([working])
        if working.cancelled():
            raise Left
        try:
            return working.result()
        finally:
            del working  # which holds any error, whose traceback holds this frame

    async def send_events(self, events: str) -> None:
        if not self._streaming:
            self._streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await self._send({"type": "http.response.body", "body": events.encode(), "more_body": True})

    async def end(self, response: Response | None) -> None:
        """Sends the response. A stream has none, unless it failed: then the error is its last event."""
        if self._streaming:
            last = b"[DONE]" if response is None else response.body
            await self._send({"type": "http.response.body", "body": b"data: %s\n\n" % last})
        elif response is not None:
            await response(self.request.scope, self.request.receive, self._send)
