"""Callers share no cached prefixes, and get the same bits either way."""

import contextlib
import dataclasses
import json
import select
import socket
import threading
import types

import pytest

import samesay
from samesay import Sampling
from samesay.serving.server.grpc.service import _host
from samesay.v1 import inference_pb2 as pb
from tests import tiny
from tests.serving.server.conftest import refusal

PROMPT, PAGES = tiny.tokens(40), 32  # the tokens in its full pages
SHORT = Sampling(seed=1, max_tokens=3)
CALLS = {
    "generate": lambda caller: caller.generate([PROMPT], SHORT),
    "beams": lambda caller: caller.generate([PROMPT], Sampling(beams=2, max_tokens=1)),
    "stream": lambda caller: list(caller.stream(PROMPT, SHORT))[-1].reply,
    "score": lambda caller: caller.score([PROMPT]),
}


def reuse(served, client, sampling=SHORT):
    """How many tokens of the prompt came from the cache, and the replies."""
    before = served.stats().cached_tokens
    replies = client.generate([PROMPT], sampling)
    return served.stats().cached_tokens - before, replies


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_what_a_call_leaves_in_the_cache_is_found_only_with_its_token(serve, engine, call):
    served, expected = serve(tokens=("ann", "bob")), engine.generate([PROMPT], SHORT)
    with samesay.Client(served.address, token="ann") as ann, samesay.Client(served.address, token="bob") as bob:
        assert call(ann) == call(engine)
        assert reuse(served, bob) == (0, expected)
        assert reuse(served, ann) == reuse(served, bob) == (PAGES, expected)


@contextlib.contextmanager
def calling_from(host, served):
    """A client whose connection reaches the server from this loopback address, and from a port of its own."""

    def relay():
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", served.port), 60, (host, 0)) as far:
            while not done.is_set():
                for end in select.select([near, far], [], [], 0.01)[0]:
                    if not (data := end.recv(1 << 16)):
                        return
                    (far if end is near else near).sendall(data)

    done = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        (thread := threading.Thread(target=relay)).start()
        with samesay.Client(f"127.0.0.1:{listener.getsockname()[1]}") as client:
            try:
                yield client
            finally:
                done.set()
                thread.join()


def test_with_no_tokens_each_address_has_a_partition_whatever_its_port(served, engine):
    expected = engine.generate([PROMPT], SHORT)
    for host, cached in (("127.0.0.1", 0), ("127.0.0.2", 0), ("127.0.0.1", PAGES), ("127.0.0.2", PAGES)):
        with calling_from(host, served) as client:
            assert reuse(served, client) == (cached, expected)
    with samesay.Client(served.address, token="x") as client:
        assert reuse(served, client) == (PAGES, expected)  # a token that the server does not check chooses nothing


@pytest.mark.parametrize(("peer", "host"), [("ipv4:10.0.0.1:5432", "10.0.0.1"), ("ipv6:%5B::1%5D:5432", "::1")])
def test_a_peer_is_its_address_alone(peer, host):
    assert _host(types.SimpleNamespace(peer=lambda: peer)) == host


def test_a_salt_divides_a_partition_and_is_in_no_record(serve, engine, tmp_path):
    served, expected = serve(tokens=("ann", "bob"), record_log=tmp_path / "log"), engine.generate([PROMPT], SHORT)
    visits = [("ann", None), ("ann", "pepper"), ("ann", "sugar"), ("bob", "pepper"), ("bob", None)]
    for cached in (0, PAGES):
        for token, salt in visits:
            with samesay.Client(served.address, token=token) as client:
                assert reuse(served, client, dataclasses.replace(SHORT, cache_salt=salt)) == (cached, expected)
    served.server.__exit__()
    assert (tmp_path / "log").read_text().splitlines() == [json.dumps(expected[0].record)] * 2 * len(visits)


@pytest.mark.parametrize("salt", ["", "x" * 1025])
def test_a_bad_salt_is_refused(served, salt):
    code, details = refusal(served.stub.Generate, pb.GenerateRequest(prompt="a", sampling={"cache_salt": salt}))
    assert (code, "cache_salt must be a string of 1 to 1024" in details) == ("INVALID_ARGUMENT", True)
