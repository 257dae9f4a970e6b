"""Listens for gRPC calls: the Inference service, the health check and reflection."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from samesay import network
from samesay.errors import InputError
from samesay.serving.server.frontend import Frontend
from samesay.serving.server.grpc.service import SERVICE, Context, TokenCheck, cancelled_if_left, handler
from samesay.serving.server.settings import MAX_MESSAGE_BYTES

MAX_PENDING_CALLS = 1 << 15
_Health = health_pb2.HealthCheckResponse
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.so_reuseport": 0,  # or a second server on the port would quietly take half of the requests
    # gRPC cancels calls that the event loop has not yet taken up, with no cause given: by default, from 1,000 on.
    "grpc.server.max_pending_requests": MAX_PENDING_CALLS,
    "grpc.server.max_pending_requests_hard_limit": MAX_PENDING_CALLS,
    "grpc.server_max_unrequested_time_in_server": 3600,
    # So that the requests of a client that vanished without a word are cancelled.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
    # A client may ping while it waits for a long reply.
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    "grpc.keepalive_permit_without_calls": 1,
}


class GrpcTransport(health_pb2_grpc.HealthServicer):
    """A gRPC server and its health check.

    grpc_health's own has streams that never end, and that keep the status from changing while one goes unread.
    """

    def __init__(self, server: grpc.aio.Server, port: int) -> None:
        self._server, self.port = server, port
        self._serving = self._stopping = False
        self._changed = asyncio.Event()

    async def Check(self, request: Any, context: Context) -> Any:
        if (report := self._health_of(request.service)).status == _Health.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND)
        return report

    async def Watch(self, request: Any, context: Context) -> None:
        told = None
        while (report := self._health_of(request.service)) != told or not self._stopping:
            if report == told:
                await self._changed.wait()
            else:
                with cancelled_if_left():
                    await context.write(told := report)

    async def set_serving(self, serving: bool) -> None:
        self._serving = serving
        self._wake_watches()

    async def stop(self, grace: float) -> None:
        self._stopping = True
        self._wake_watches()
        await self._server.stop(grace)

    def _health_of(self, service: str) -> Any:
        if service not in ("", SERVICE.full_name):
            return _Health(status=_Health.SERVICE_UNKNOWN)
        return _Health(status=_Health.SERVING if self._serving else _Health.NOT_SERVING)

    def _wake_watches(self) -> None:
        self._changed.set()
        self._changed.clear()


async def listen(frontend: Frontend) -> GrpcTransport:
    settings, address = frontend.settings, network.address(frontend.settings.host, frontend.settings.port)
    checks = [TokenCheck(frontend)] if settings.tokens else []
    server = grpc.aio.server(handlers=[handler(frontend)], interceptors=checks, options=[*_OPTIONS.items()])
    reflection.enable_server_reflection([SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        # gRPC does not say why it could not bind, and is content with one of a name's addresses.
        network.listening_socket(settings.host, settings.port).close()
        if settings.tls_cert and settings.tls_key:
            credentials = grpc.ssl_server_credentials([network.read_key_pair(settings.tls_cert, settings.tls_key)])
            port = server.add_secure_port(address, credentials)
        else:
            port = server.add_insecure_port(address)
    except (OSError, RuntimeError, UnicodeError) as error:
        raise InputError(f"cannot listen on {address}: {error}") from error
    health_pb2_grpc.add_HealthServicer_to_server(transport := GrpcTransport(server, port), server)
    await server.start()
    return transport
