"""The HTTP transport through a server's life, and what it shares with gRPC."""

import concurrent.futures
import contextlib
import http.client
import json
import select
import socket
import ssl
import time

import openai
import pytest

from samesay import InputError, Sampling
from samesay.serving.server.http.transport import listen
from samesay.serving.server.server import Server
from samesay.serving.server.settings import Settings
from tests import tiny
from tests.serving.gate import Gate
from tests.serving.server.conftest import eventually, refusal
from tests.serving.server.http.conftest import HI, TEXT, answer

SHORT = {"prompt": "a", "seed": 1, "max_tokens": 2}
LONG = {"prompt": "a", "seed": 1, "max_tokens": 200, "ignore_eos": True}


@pytest.fixture
def gate(monkeypatch):
    yield (gate := Gate(monkeypatch))
    gate.open()


def events(text):
    *lines, rest = text.split("\n\n")
    assert not rest
    return [line.removeprefix("data: ") for line in lines]


@pytest.mark.parametrize("body", [LONG, LONG | {"stream": True}, {"prompt": [5] * 200, "echo": True, "max_tokens": 0}])
def test_when_the_client_disconnects_decoding_stops_and_the_pages_come_back(open_door, gate, body, caplog):
    door = open_door(limits={"max_step_tokens": 16})
    connection = door.send(TEXT, body)
    gate.reach(1)
    connection.close()
    eventually(lambda: door.served.count(TEXT, "CANCELLED"))
    gate.open()
    stats = door.served.stats()
    assert (stats.steps, stats.used_pages, stats.running, stats.waiting) == (1, 0, 0, 0)
    assert (door.call(TEXT, SHORT).status, door.served.frontend.admission.requests, caplog.text) == (200, 0, "")


def test_a_stream_sends_each_token_when_it_is_drawn_and_ends_with_done(open_door, gate):
    connection = open_door().send(TEXT, LONG | {"stream": True, "max_tokens": 3, "return_token_ids": True})
    response = connection.getresponse()
    gate.reach(2)
    assert len(json.loads(response.readline().removeprefix(b"data: "))["choices"][0]["token_ids"]) == 1
    gate.open()
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.read().endswith(b"}\n\ndata: [DONE]\n\n")
    connection.close()


def test_both_doors_fill_one_queue(open_door, gate):
    door = open_door(max_queue=1, limits={"max_batch": 1})
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        waiting = door.send(TEXT, SHORT), thread.submit(door.served.client.generate, "a", Sampling(max_tokens=2))
        eventually(lambda: door.served.frontend.admission.requests == 2)
        refused = door.call(TEXT, SHORT)
        assert (refused.status, refused.headers["retry-after"], "queue is full" in refused.message) == (429, "1", True)
        assert refusal(door.served.client.generate, "a")[0] == "RESOURCE_EXHAUSTED"
        assert door.call("/v1/models").status == 200
        gate.open()
        assert (answer(waiting[0]).status, len(waiting[1].result())) == (200, 1)


def test_both_doors_share_metrics_a_record_log_and_each_callers_prefixes(open_door, tmp_path):
    door, prompt = open_door(record_log=(log := tmp_path / "records")), tiny.tokens(40)
    [reply] = door.served.client.generate([prompt], Sampling(seed=1, max_tokens=2))
    door.call(TEXT, SHORT | {"prompt": prompt}, x_forwarded_for="127.0.0.9")
    assert door.served.stats().cached_tokens == 32
    metrics = door.call("/metrics").body
    assert 'samesay_requests_total{code="OK",method="Generate"} 1.0' in metrics
    assert 'samesay_requests_total{code="OK",method="/v1/completions"} 1.0' in metrics
    assert "samesay_prompt_tokens_total 80.0" in metrics
    eventually(lambda: log.read_text().count("\n") == 2)
    assert list(map(json.loads, log.read_text().splitlines())) == [reply.record] * 2


def test_an_echo_leaves_its_prefix_only_for_its_own_token_and_salt(open_door):
    door, request, cached = open_door(tokens=("ann", "bob")), SHORT | {"prompt": tiny.tokens(40)}, []
    door.call(TEXT, request | {"echo": True, "max_tokens": 0, "cache_salt": "s"}, authorization="Bearer ann")
    for token, salt in (("bob", "s"), ("ann", None), ("ann", "s")):
        door.call(TEXT, request | {"cache_salt": salt}, authorization=f"Bearer {token}")
        cached.append(door.served.stats().cached_tokens)
    assert cached == [0, 0, 32]


def test_it_listens_before_it_has_a_model(open_door):
    door = open_door(ready=False)
    assert [x.status for x in (door.call("/health"), door.call("/v1/models"), door.call(TEXT, SHORT))] == [503] * 3
    assert "still loading" in door.call(TEXT, SHORT).message
    assert "samesay_serving 0.0" in door.call("/metrics").body
    door.served.server.serve(door.served.core, "tiny")
    assert door.call("/health")[:2] == (200, {"status": "ok"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_step_that_fails_is_an_error_to_retry(open_door, gate, stream):
    connection = open_door().send(TEXT, LONG | {"stream": stream})
    gate.reach(3)
    gate.open(RuntimeError("the device is gone"))
    status, body, _ = answer(connection)
    error = (json.loads(events(body)[-1]) if stream else body)["error"]
    assert (status, error["type"], "device is gone" in error["message"]) == (
        200 if stream else 503,
        "server_error",
        True,
    )


def test_a_drain_finishes_what_is_under_way_and_takes_nothing_new(open_door, gate):
    door = open_door()
    whole, streamed = door.send(TEXT, LONG), door.send(TEXT, LONG | {"stream": True})
    eventually(lambda: door.served.frontend.admission.requests == 2)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        drained = thread.submit(door.served.server.drain)
        eventually(lambda: door.call("/health").status == 503)
        assert door.call(TEXT, SHORT).message == "the server is shutting down"
        gate.open()
        text, (*chunks, done) = answer(whole).body["choices"][0]["text"], events(answer(streamed).body)
        assert ("".join(json.loads(x)["choices"][0]["text"] for x in chunks), done) == (text, "[DONE]")
        assert drained.result() == 0
    with pytest.raises(ConnectionRefusedError):
        door.call("/health")


def test_a_stream_that_outlasts_the_drain_is_seen_to_be_cut(open_door, gate, caplog):
    door = open_door(drain_seconds=0)
    connection = door.send(TEXT, LONG | {"stream": True})
    gate.reach(2)
    assert door.served.server.drain() == 1
    gate.open()
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        answer(connection)
    assert (door.served.stats().used_pages, caplog.text) == (0, "")


def narrow_socket(door):
    uvicorn = door.served.server.transports[1]._server
    eventually(lambda: uvicorn.started)
    uvicorn.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # or it would take in all
    (sock := socket.socket()).settimeout(60)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # or Linux would let it grow
    sock.connect(("127.0.0.1", door.port))
    return sock


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_is_never_read_is_dropped(open_door, stream):
    door = open_door(unread_seconds=0.2)
    uvicorn, sock = door.served.server.transports[1]._server, narrow_socket(door)
    connection = door.send(TEXT, LONG | {"stream": stream, "n": 4, "logprobs": 64}, sock)
    assert select.select([sock], [], [], 60)[0]  # the response has begun
    eventually(lambda: not uvicorn.server_state.connections and not door.served.frontend.admission.requests)
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        answer(connection)


def secured(sock, key_pair):
    return ssl.create_default_context(cafile=key_pair["tls_cert"]).wrap_socket(sock, server_hostname="127.0.0.1")


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_a_slow_but_steady_reader_gets_the_whole_response(open_door, key_pair, tls):
    door = open_door(unread_seconds=1, **key_pair if tls else {})
    sock = secured(narrow_socket(door), key_pair) if tls else narrow_socket(door)
    with contextlib.closing(door.send(TEXT, LONG | {"max_tokens": 100, "n": 4, "logprobs": 64}, sock)) as connection:
        response, size = connection.getresponse(), 0
        while part := response.read(8192):
            size += len(part)
            time.sleep(0.04)
    assert size == int(response.headers["content-length"]) > 700_000


@pytest.mark.parametrize("kept", ["keep-alive", "close"])
def test_a_drain_does_not_wait_for_an_idle_client_to_close_tls(open_door, key_pair, kept):
    door = open_door(drain_seconds=600, **key_pair)
    with secured(socket.create_connection(("127.0.0.1", door.port)), key_pair) as sock:
        sock.sendall(f"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: {kept}\r\n\r\n".encode())
        assert sock.recv(4096).startswith(b"HTTP/1.1 200")
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            assert thread.submit(door.served.server.drain).result(20) == 0  # asyncio would wait for 30 seconds


def test_tls(open_door, key_pair):
    cert, key = key_pair.values()
    door = open_door(tls_cert=cert, tls_key=key, tokens=("s3cret",))
    trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=cert))
    with door.client(base_url=door.url.replace("http", "https"), api_key="s3cret", http_client=trusting) as client:
        assert client.chat.completions.create(model="tiny", messages=HI, max_tokens=1).usage.completion_tokens == 1
    with pytest.raises((ConnectionError, http.client.BadStatusLine)):
        door.call("/health")


def test_a_port_that_is_taken_is_one_line(door):
    with pytest.raises(InputError, match=rf"cannot listen for HTTP on 127.0.0.1:{door.port}: .*in use"):
        Server(Settings(http_port=door.port), listen)
