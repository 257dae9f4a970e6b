"""Who may call a server: TLS, and a bearer token."""

import hmac
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from samesay.errors import InputError

_OPEN = "/grpc.health.v1.Health/"  # an orchestrator's probe cannot send a token


def credentials(cert: Path, key: Path) -> grpc.ServerCredentials:
    try:
        # gRPC would say only that it could not bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
        return grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
    except OSError as error:
        raise InputError(f"{cert} and {key} must be a certificate and its unencrypted key, in PEM: {error}") from error


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str, refused: Callable[[], None]) -> None:
        self._token, self._refused = token.encode(), refused

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        scheme, _, token = dict(details.invocation_metadata or ()).get("authorization", "").partition(" ")
        allowed = scheme.lower() == "bearer" and hmac.compare_digest(token.encode(errors="replace"), self._token)
        if allowed or details.method.startswith(_OPEN):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)  # which reads no message, and fits any method

    async def _refuse(self, _: Any, context: grpc.aio.ServicerContext) -> None:
        self._refused()
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send the server's token, as 'authorization: Bearer ...'")
