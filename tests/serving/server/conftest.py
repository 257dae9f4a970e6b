import contextlib
import subprocess
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import samesay
from samesay.serving.config import EngineConfig
from samesay.serving.core import Core
from samesay.serving.server.grpc.transport import listen
from samesay.serving.server.http import transport as http
from samesay.serving.server.server import Server
from samesay.serving.server.settings import Settings
from samesay.v1.inference_pb2_grpc import InferenceStub


class Served:
    """A server on loopback, and ways to call it."""

    def __init__(self, stack, core, settings, options):
        listeners = [listen, http.listen] if "http_port" in settings else [listen]
        self.core, self.server = core, stack.enter_context(Server(Settings(port=0, **settings), *listeners))
        self.port, self.frontend = self.server.transports[0].port, self.server.frontend
        self.address = f"127.0.0.1:{self.port}"
        self.channel = stack.enter_context(grpc.insecure_channel(self.address, options))
        self.stub, self.client = InferenceStub(self.channel), stack.enter_context(samesay.Client(self.address))

    def health(self, service=""):
        request = health_pb2.HealthCheckRequest(service=service)
        return health_pb2.HealthCheckResponse.ServingStatus.Name(
            health_pb2_grpc.HealthStub(self.channel).Check(request).status
        )

    def stats(self):
        return self.core.executor.stats().wait()

    def count(self, method, code):
        """How many calls ended so. It avoids the registry, which would wait for a step that a test is holding up."""
        [family], labels = self.frontend.metrics.requests.collect(), {"method": method, "code": code}
        return sum(x.value for x in family.samples if x.labels == labels and x.name.endswith("_total"))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def refusal(call, *arguments, **keywords):
    """The status and message of a call that must fail."""
    with pytest.raises((grpc.RpcError, samesay.ServerError)) as raised:
        call(*arguments, **keywords)
    error = raised.value
    return (error.code, str(error)) if isinstance(error, samesay.Error) else (error.code().name, error.details())


@pytest.fixture
def serve(pretrained):
    with contextlib.ExitStack() as stack:

        def serve(*, ready=True, limits=None, options=(), model=None, kv_quant=None, adapters=None, **settings):
            core = Core(
                model or pretrained(dtype=None, quant=None),
                EngineConfig(**{"num_pages": 64} | (limits or {})),
                kv_quant,
                adapters=adapters,
            )
            stack.callback(core.executor.close)
            served = Served(stack, core, settings, options)
            if ready:
                served.server.serve(core, "tiny")
            return served

        yield serve


@pytest.fixture(scope="session")
def key_pair(tmp_path_factory):
    """The settings for TLS on loopback."""
    cert, key = (tmp_path_factory.mktemp("tls") / name for name in ("cert.pem", "key.pem"))
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key], check=True)
    return {"tls_cert": cert, "tls_key": key}


@pytest.fixture
def served(serve):
    return serve()
