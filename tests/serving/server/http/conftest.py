import contextlib
import http.client
import json
from typing import Any, NamedTuple

import openai
import pytest

from samesay.serving.config import EngineConfig
from samesay.serving.core import Core
from samesay.serving.engine import Engine
from tests.serving.server.conftest import Served

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]


class Answer(NamedTuple):
    status: int
    body: Any  # JSON if it is that
    headers: Any

    @property
    def message(self):
        assert self.body["error"].keys() == {"message", "type", "param", "code"}
        return self.body["error"]["message"]


class Door:
    """A server's HTTP port, and ways to call it."""

    def __init__(self, served):
        self.served, self.port = served, served.server.transports[1].port
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def client(self, kind=openai.OpenAI, **options):
        """The official one, which here also checks each response against its own types."""
        usual = {"base_url": self.url, "api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        return kind(**usual | options)

    def send(self, path, body=None, sock=None, **headers):
        """Sends a request, and gives the connection without reading from it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.sock = sock  # or it connects by itself
        headers = {"content-type": "application/json"} | {name.replace("_", "-"): x for name, x in headers.items()}
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, **headers):
        return answer(self.send(path, body, **headers))


def answer(connection):
    with contextlib.closing(connection):
        data = (response := connection.getresponse()).read().decode()
    is_json = response.headers["content-type"] == "application/json"
    return Answer(response.status, json.loads(data) if is_json else data, response.headers)


@pytest.fixture(scope="package")
def door(pretrained):
    """A server that tests share. None of them may leave a page in use."""
    with contextlib.ExitStack() as stack:
        core = Core(pretrained(dtype=None, quant=None), EngineConfig(num_pages=64))
        stack.callback(core.close)
        (served := Served(stack, core, {"http_port": 0}, ())).server.serve(core, "tiny")
        yield Door(served)
        assert served.stats().used_pages == 0


@pytest.fixture(scope="package")
def client(door):
    with door.client() as client:
        yield client


@pytest.fixture(scope="package")
def library(pretrained):
    with Engine(pretrained(dtype=None, quant=None), EngineConfig(num_pages=64)) as engine:
        yield engine


@pytest.fixture
def open_door(serve):
    return lambda **settings: Door(serve(http_port=0, **settings))
