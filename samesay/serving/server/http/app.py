"""The HTTP paths, each translated into a call on the frontend."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from samesay import json_text
from samesay.serving.openai import tokens
from samesay.serving.openai.errors import RequestError
from samesay.serving.openai.requests import CHAT, COMPLETIONS, read_request
from samesay.serving.server.frontend import Frontend
from samesay.serving.server.http.completions import complete
from samesay.serving.server.http.errors import error_response, http_refusals, refused
from samesay.serving.server.http.exchange import JSON, Exchange, Left, to_json
from samesay.serving.server.http.origins import check_origin
from samesay.serving.server.http.uploads import Uploads
from samesay.serving.server.status import Refusal

Value = TypeVar("Value")
Handler = Callable[[Exchange, str], Awaitable[Response | None]]  # the string is the caller's partition


def application(frontend: Frontend) -> Starlette:
    paths = _Paths(frontend)
    handlers: list[tuple[str, str, Handler]] = [
        ("POST", CHAT, functools.partial(paths.complete, CHAT)),
        ("POST", COMPLETIONS, functools.partial(paths.complete, COMPLETIONS)),
        ("GET", "/v1/models", paths.models),
        ("GET", "/v1/models/{model:path}", paths.models),
        ("POST", "/tokenize", paths.tokenize),
        ("POST", "/detokenize", paths.detokenize),
        ("GET", "/metrics", paths.metrics),
    ]
    routes = [Route(path, _Endpoint(frontend, path, handler), methods=[verb]) for verb, path, handler in handlers]
    served = ", ".join(f"{verb} {path}" for verb, path, _ in handlers if "{" not in path)

    async def unrouted(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        asked = f"{request.method} {request.scope['path']}"
        response = error_response(error.status_code, f"{asked:.80} is not served; there are {served} and GET /health")
        response.headers.update(error.headers or {})
        return response

    app = Starlette(routes=[*routes, Route("/health", paths.health)], exception_handlers={HTTPException: unrouted})
    app.router.redirect_slashes = False
    return app


class _Endpoint:
    """What every call but the health check goes through. It is an ASGI application, so that it outlasts a stream."""

    def __init__(self, frontend: Frontend, path: str, handler: Handler) -> None:
        self._frontend, self._method, self._handler = frontend, path.partition("/{")[0], handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        frontend, exchange = self._frontend, Exchange(scope, receive, send)
        headers, peer = exchange.request.headers, exchange.request.client
        try:
            with frontend.counted(self._method, lambda: False), http_refusals():
                check_origin(headers, frontend.settings)
                partition = frontend.access.partition(headers.get("authorization", ""), peer.host if peer else "")
                response = await self._handler(exchange, partition)
        except Refusal as refusal:
            response = refused(refusal)
        except Left:
            return
        await exchange.end(response)


class _Paths:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._uploads = frontend, Uploads(frontend.settings.unread_seconds)
        self._started = int(time.time())

    async def complete(self, path: str, exchange: Exchange, partition: str) -> Response | None:
        frontend = self._frontend
        request, size = await self._read(exchange, lambda body: read_request(path, body, frontend.served))
        self._check_model(request.model)
        sequences = len(request.prompts) * max(request.sampling.n, request.sampling.beams or 0)
        own = frontend.served.fingerprint
        with frontend.admitted(partition, size, sequences, request.fingerprint, own=own) as ticket:
            return await exchange.unless_left(complete(frontend, ticket, request, exchange))

    async def tokenize(self, exchange: Exchange, partition: str) -> Response:
        frontend = self._frontend
        (model, prompt, sampling, add_start), size = await self._read(exchange, tokens.read_tokenize)
        self._check_model(model)

        def encode(ids: list[int]) -> str:
            return to_json({"tokens": ids, "count": len(ids), "max_model_len": frontend.core.inputs.config.max_context})

        with frontend.admitted(partition, size, 1, None) as ticket:
            work = frontend.tokenize(ticket, prompt, encode, sampling, add_start=add_start)
            return Response(await exchange.unless_left(work), media_type=JSON)

    async def detokenize(self, exchange: Exchange, partition: str) -> Response:
        (model, ids), size = await self._read(exchange, tokens.read_detokenize)
        self._check_model(model)
        with self._frontend.admitted(partition, size, 1, None) as ticket:
            return _json({"prompt": await exchange.unless_left(self._frontend.detokenize(ticket, ids))})

    async def models(self, exchange: Exchange, _: str) -> Response:
        self._frontend.check_open()
        served, context = self._frontend.served, self._frontend.core.inputs.config.max_context
        common = {"object": "model", "created": self._started, "owned_by": "samesay", "max_model_len": context}
        cards = {served.name: {"id": served.name, **common}}
        cards |= {name: {"id": name, **common, "parent": served.name} for name in served.adapters}
        if (name := exchange.request.path_params.get("model")) is None:
            return _json({"object": "list", "data": list(cards.values())})
        self._check_model(name)
        return _json(cards[name])

    async def metrics(self, exchange: Exchange, _: str) -> Response:
        encode, kind = choose_encoder("")
        return Response(await asyncio.to_thread(encode, self._frontend.metrics.registry), media_type=kind)

    async def health(self, request: Request) -> Response:
        """An orchestrator's probe has no token, so this gives no reason."""
        try:
            check_origin(request.headers, self._frontend.settings)
        except Refusal as refusal:
            return refused(refusal)
        closed = self._frontend.admission.closed
        return error_response(503, "the server is not serving") if closed else _json({"status": "ok"})

    async def _read(self, exchange: Exchange, read: Callable[[Any], Value]) -> tuple[Value, int]:
        """What `read` makes of the request's JSON, and how many bytes that was."""
        self._frontend.check_open()
        async with self._uploads.body(exchange.request) as body:
            return await self._frontend.translate(len(body), lambda: read(json_text.loads(body, "the body"))), len(body)

    def _check_model(self, model: str | None) -> None:
        names = self._frontend.served.name, *self._frontend.served.adapters
        if model not in (None, *names):
            unknown = f"the model {model!r:.80} is not served here; there is {', '.join(map(repr, names)):.400}"
            raise RequestError(unknown, "model", "model_not_found", 404)


def _json(value: Any) -> Response:
    return Response(to_json(value), media_type=JSON)
