"""What the HTTP transport refuses, and how it says so."""

import contextlib
import gc
import http.client
import json
import tracemalloc

import pytest

from samesay.serving.server.http import uploads
from samesay.serving.server.settings import MAX_MESSAGE_BYTES
from tests.serving.server.conftest import eventually
from tests.serving.server.http.conftest import CHAT, HI, TEXT, answer

SHORT = {"prompt": "a", "max_tokens": 2}


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (TEXT, "", "the body is not valid JSON"),
        (TEXT, b'{"prompt": "\xff"}', "the body is not valid JSON"),
        (TEXT, "[]", "the body must be a JSON object"),
        (TEXT, '{"prompt": ' + "[" * 20_000, "the limit is 128 levels"),
        (TEXT, '{"prompt": "a", "metadata": ' + '{"a":' * 200 + "1" + "}" * 201, "the limit is 128 levels"),
        (TEXT, '{"prompt": "a", "seed": ' + "9" * 5000 + "}", "the body is not valid JSON"),
        (TEXT, '{"prompt": "a", "temperature": NaN}', "temperature must be a finite number"),
        (TEXT, {"prompt": "\ud800"}, "lone surrogate"),
        (TEXT, {"prompt": "a", "\ud800": 1}, "\\ud800 is not a field"),
        (TEXT, {"prompt": []}, "the prompt is empty"),
        (TEXT, {"prompt": [[5], [301]]}, "prompts[1]: token id 301 is out of range"),
        (TEXT, {"prompt": [5] * 256}, "leaves no room for a reply"),
        (TEXT, {"prompt": "a" * 5_000_000}, "leaves no room for a reply"),
        (TEXT, {"prompt": [5] * 257, "echo": True, "max_tokens": 0}, "the context holds 256"),
        (TEXT, {"prompt": "a", "echo": True, "max_tokens": 0, "steer": [{"layer": 0, "vector": [1]}]}, "has 1 values"),
        (TEXT, {"prompt": "a", "n": 257}, "n is 257, and this server's limit is 256"),
        (TEXT, {"prompt": ["a"] * 129, "n": 2}, "prompts x n is 258"),
        (TEXT, {"prompt": ["a"] * 257, "echo": True, "max_tokens": 0}, "prompts x n is 257"),
        (TEXT, {"prompt": ["a"] * 9, "beams": 32}, "prompts x beams is 288"),
        (TEXT, {"prompt": "a", "stop": ["a"] * 65}, "the number of stop strings is 65"),
        (TEXT, {"prompt": "a", "n": 256, "steer": [{"layer": 0, "vector": [1] * 72}] * 57}, "in steer is 1050624"),
        (TEXT, {"prompt": "a", "n": 256, "logprobs": 64}, "x (1 + top_logprobs) is 4259840"),
        (TEXT, {"prompt": [5] * 256, "n": 256, "logprobs": 64, "echo": True, "max_tokens": 0}, "is 4259840"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"messages": HI, "regex": "("}, "regex"),
        (CHAT, {"messages": HI, "stream": True, "logit_bias": {"301": 1}}, "301 is out of range"),
        ("/tokenize", {}, "prompt is missing, and so is messages"),
        ("/detokenize", {"tokens": [1, "2"]}, "tokens must be a list of integers"),
        ("/detokenize", {"tokens": [2**70]}, "is out of range"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_request_is_a_400_that_names_the_cause(door, path, body, message):
    refused = door.call(path, body)
    assert (refused.status, refused.body["error"]["type"]) == (400, "invalid_request_error")
    assert message in refused.message


def test_json_with_a_byte_order_mark_is_read_as_without(door):
    body = json.dumps(SHORT | {"seed": 1})
    assert (
        len({door.call(TEXT, body.encode(x)).body["choices"][0]["text"] for x in ("ascii", "utf-8-sig", "utf-16")}) == 1
    )


def test_each_kind_of_refusal_has_its_status(door):
    for status, message, refused in [
        (404, "POST /v1/responses is not served; there are POST /v1/chat", door.call("/v1/responses", SHORT)),
        (405, "GET /v1/completions is not served", door.call(TEXT)),
        (412, "pinned to the fingerprint 'x'", door.call(TEXT, SHORT | {"fingerprint": "x"})),
        (415, "Content-Type: application/json", door.call(TEXT, SHORT, content_type="text/plain")),
        (415, "uncompressed", door.call(TEXT, SHORT, content_encoding="gzip")),
    ]:
        assert (refused.status, message in refused.message) == (status, True)
    pinned = SHORT | {"fingerprint": door.served.core.fingerprint}
    assert door.call(TEXT, pinned, content_type="Application/JSON; charset=utf-8").status == 200


def test_a_request_that_the_pool_can_never_hold_is_not_one_to_retry(open_door):
    door = open_door(limits={"num_pages": 4})
    for prompt in ("a", ["a", "b"]):
        refused = door.call(TEXT, {"prompt": prompt})
        assert (refused.status, refused.body["error"]["code"]) == (400, "pool_too_small")
    assert door.call(TEXT, SHORT).status == 200


def test_a_large_body_is_refused_whether_or_not_it_says_its_size(door):
    parts = [b" " * (1 << 20)] * (MAX_MESSAGE_BYTES >> 20) + [json.dumps(SHORT).encode()]
    for refused in (door.call(TEXT, b"".join(parts)), door.call(TEXT, iter(parts))):
        assert (refused.status, "limit of 8 MiB" in refused.message) == (413, True)
    assert door.call(TEXT, iter(parts[1:])).status == 200


def test_bodies_that_are_arriving_take_bounded_memory(door, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 1000)
    left, half = door.served.count(TEXT, "CANCELLED"), door.send(TEXT, " " * 990, content_length="2000")
    eventually(lambda: door.call(TEXT, {"prompt": "a", "n": 0}).status == 429)
    half.close()
    eventually(lambda: door.served.count(TEXT, "CANCELLED") == left + 1)
    assert door.call(TEXT, SHORT).status == 200


def test_a_client_that_sends_nothing_or_stops_halfway_is_dropped(open_door):
    door = open_door(unread_seconds=0.2)
    half, idle = door.send(TEXT, "{", content_length="9"), door.send("/health")
    assert idle.getresponse().read()
    idle.sock.sendall(b"GET /hea")
    assert answer(half).status == 408
    with contextlib.closing(idle), contextlib.suppress(ConnectionResetError):
        assert idle.sock.recv(1) == b""


@pytest.mark.parametrize("extra", [{}, {"fingerprint": "another"}, {"unknown": 1}])
def test_a_refused_request_is_freed_without_waiting_for_the_garbage_collector(door, extra):
    body = json.dumps({"prompt": "a" * (size := 2_000_000), **extra}).encode()
    gc.disable()
    tracemalloc.start()
    try:
        assert all(door.call(TEXT, body).status in (400, 412) for _ in range(8))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 4 * size  # the last may still be on its way out


@pytest.mark.parametrize("path", [TEXT, "/v1/models", "/metrics", "/health"])
def test_a_web_page_on_another_origin_cannot_call(door, path):
    def call(**headers):
        return door.call(path, SHORT if path == TEXT else None, **headers)

    own, rebound = f"127.0.0.1:{door.port}", f"pages.example:{door.port}"
    for origin in ("https://pages.example", "null", "http://127.0.0.1:1", f"http://{own}.pages.example"):
        assert "another origin" in call(origin=origin).message
    for host in (rebound, "127.0.0.1.pages.example", "localhost.pages.example", ""):
        assert call(host=host).status == 403
    assert call(host=rebound, origin=f"http://{rebound}").status == 403
    allowed = [call(origin=f"http://{own}"), *(call(host=x) for x in ("LocalHost", "localhost:8", "[::1]:8", "[::1]"))]
    assert [(x.status, x.headers["access-control-allow-origin"]) for x in allowed] == [(200, None)] * 5


def test_a_browsers_preflight_is_refused(door):
    connection = http.client.HTTPConnection("127.0.0.1", door.port)
    connection.request(
        "OPTIONS", CHAT, headers={"origin": "https://pages.example", "access-control-request-method": "POST"}
    )
    refused = answer(connection)
    assert (refused.status, refused.headers["access-control-allow-origin"]) == (405, None)


def test_with_tokens_all_but_the_health_check_needs_one_and_any_name_will_do(open_door):
    door, known = open_door(tokens=("s3cret",)), {"authorization": "Bearer s3cret"}
    for path, body in [(TEXT, SHORT), ("/tokenize", {"prompt": "a"}), ("/v1/models", None), ("/metrics", None)]:
        for refused in (door.call(path, body), door.call(path, body, authorization="Bearer s3cre")):
            assert (refused.status, refused.body["error"]["code"]) == (401, "invalid_api_key")
        assert door.call(path, body, **known, host="proxy.example").status == 200
        assert door.call(path, body, **known, origin="https://pages.example").status == 403
    assert door.call("/health").status == 200
    assert answer(door.send(TEXT, "{", content_length="999")).status == 401  # without waiting for the body
