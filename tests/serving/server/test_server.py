"""A server under strain, and through its life."""

import asyncio
import concurrent.futures
import gc
import json
import socket
import stat
import threading
import tracemalloc
import urllib.error
import urllib.request
from collections import Counter

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families

import samesay
from samesay import InputError, Sampling
from samesay.serving.device.runner import Runner
from samesay.serving.execution.loop import StepLoop
from samesay.serving.lines import LineFile
from samesay.serving.server import admission
from samesay.serving.server.grpc import client
from samesay.serving.server.grpc.transport import listen
from samesay.serving.server.server import Server
from samesay.serving.server.settings import Settings
from samesay.v1 import inference_pb2 as pb
from tests.serving.gate import Gate
from tests.serving.server.conftest import eventually, refusal

Health = health_pb2.HealthCheckResponse
SHORT = Sampling(seed=1, max_tokens=5)
LONG = pb.GenerateRequest(prompt="a", sampling={"seed": 1, "max_tokens": 200, "ignore_eos": True})


@pytest.fixture
def gate(monkeypatch):
    yield (gate := Gate(monkeypatch))
    gate.open()


def fail(*_):
    raise RuntimeError("the device is gone")


@pytest.mark.parametrize("method", ["Generate", "GenerateStream", "Score"])
@pytest.mark.parametrize("code", ["CANCELLED", "DEADLINE_EXCEEDED"])
def test_when_the_client_leaves_decoding_stops_and_the_pages_come_back(serve, gate, method, code):
    served, start = serve(limits={"max_step_tokens": 16}), {"timeout": 1 if code != "CANCELLED" else None}
    served.health()  # connects
    request = pb.ScoreRequest(prompt_tokens=[5] * 200) if method == "Score" else LONG
    stub = getattr(served.stub, method)
    call = stub(request, **start) if method == "GenerateStream" else stub.future(request, **start)
    gate.reach(1)
    if code == "CANCELLED":
        call.cancel()
    eventually(lambda: served.count(method, code))
    gate.open()
    stats = served.stats()
    assert (stats.steps, stats.used_pages, stats.running, stats.waiting) == (1, 0, 0, 0)
    assert served.client.generate("a", SHORT)


@pytest.mark.slow
def test_a_full_queue_refuses_at_once_and_harms_nobody_in_it(serve, gate):
    served = serve(max_queue=2, limits={"max_batch": 1})
    calls = [served.stub.Generate.future(LONG) for _ in range(3)]
    eventually(lambda: served.frontend.admission.requests == 3)
    assert refusal(served.client.generate, "a")[0] == refusal(served.client.score, "ab")[0] == "RESOURCE_EXHAUSTED"
    assert refusal(served.client.generate, "a", Sampling(n=999))[0] == "INVALID_ARGUMENT"
    assert served.stub.GetModelInfo(pb.GetModelInfoRequest()).limits.max_queue == 2
    gate.open()
    assert [len(call.result().completions[0].tokens) for call in calls] == [200] * 3
    assert len(served.client.generate("a", Sampling(n=5, max_tokens=1))) == 5  # too large for the queue, so alone


@pytest.mark.slow
def test_each_of_3000_calls_at_once_is_served_or_told_that_the_queue_is_full_and_is_counted(serve, gate):
    served, request = serve(max_queue=100), pb.GenerateRequest(prompt="a", sampling={"seed": 1, "max_tokens": 2})
    sent = threading.Event()
    served.server._loop.call_soon_threadsafe(sent.wait, 60)  # so that they pile up, however fast the machine
    calls = [served.stub.Generate.future(request, timeout=120) for _ in range(3000)]
    sent.set()
    eventually(lambda: any(call.done() for call in calls))  # a refusal, since the engine is held up
    gate.open()
    codes, expected = Counter(call.code().name for call in calls), served.stub.Generate(request).completions
    assert codes.keys() == {"OK", "RESOURCE_EXHAUSTED"}
    assert all(call.result().completions == expected for call in calls if call.code().name == "OK")
    codes["OK"] += 1
    assert {code: served.count("Generate", code) for code in codes} == codes


@pytest.mark.parametrize("method", ["Generate", "GenerateStream", "Score"])
@pytest.mark.parametrize(("fingerprint", "code"), [(None, "INVALID_ARGUMENT"), ("another", "FAILED_PRECONDITION")])
def test_a_refused_request_is_freed_without_waiting_for_the_garbage_collector(served, method, fingerprint, code):
    kind, size = pb.ScoreRequest if method == "Score" else pb.GenerateRequest, 2_000_000
    call = served.channel.unary_stream(f"/samesay.v1.Inference/{method}")
    request = kind(prompt="a" * size, fingerprint=fingerprint).SerializeToString()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(8):
            assert refusal(list, call(request))[0] == code
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 4 * size  # the last may still be on its way out


def test_a_full_queue_does_not_tell_the_size_of_others_requests(serve, gate, monkeypatch):
    monkeypatch.setattr(admission, "MAX_HELD_BYTES", 1 << 20)
    call = (served := serve()).stub.Generate.future(LONG)
    gate.reach(1)
    assert refusal(served.client.tokenize, "a" * (1 << 20)) == (
        "RESOURCE_EXHAUSTED",
        "the queue is full: it holds at most 1 MiB of requests; try again later",
    )
    call.cancel()


# Without this, gRPC's own buffers would take in the whole of these small replies.
NARROW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
WIDE = pb.GenerateRequest(prompt="a", sampling={"seed": 1, "n": 4, "top_logprobs": 64, "ignore_eos": True})


def test_a_slow_reader_holds_up_nobody_and_gets_all_in_fewer_messages(serve):
    served = serve(options=NARROW)
    stream = served.stub.GenerateStream(WIDE)
    eventually(lambda: served.stats().generated_tokens == 4 * 254)
    assert served.stats().used_pages == 0
    assert served.client.generate("a", SHORT)
    assert not served.count("GenerateStream", "OK")
    chunks = list(stream)
    assert len(chunks) < 254
    for whole in served.stub.Generate(WIDE).completions:
        assert [x for chunk in chunks if chunk.sample == whole.sample for x in chunk.logprobs] == whole.logprobs


BLOCKED_AT = {
    "a later message": WIDE,
    "the first message": pb.GenerateRequest(prompt_tokens=[300] * 250, sampling={"max_tokens": 1, "top_logprobs": 64}),
}


def unread(served, call):
    stream = served.stub.GenerateStream(call, timeout=60)
    eventually(lambda: served.count("GenerateStream", "RESOURCE_EXHAUSTED"))
    eventually(lambda: not served.frontend.admission.requests)
    return stream


@pytest.mark.parametrize("where", BLOCKED_AT)
def test_a_stream_that_is_never_read_gives_up_its_place(serve, where):
    stream = unread(serve(options=NARROW, unread_seconds=0.2), BLOCKED_AT[where])
    assert refusal(list, stream) == ("RESOURCE_EXHAUSTED", "the stream was not read for 0.2 seconds")


@pytest.mark.parametrize("where", BLOCKED_AT)
def test_a_client_that_leaves_such_a_stream_leaves_nothing_behind(serve, where, caplog):
    served = serve(options=NARROW, unread_seconds=0.2)

    def tasks():
        return len(asyncio.all_tasks(served.server._loop))

    idle = tasks()
    unread(served, BLOCKED_AT[where]).cancel()
    eventually(lambda: tasks() <= idle)
    gc.collect()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_it_is_not_serving_until_it_has_a_model_but_reflection_works(serve):
    served = serve(ready=False)
    assert served.health() == served.health("samesay.v1.Inference") == "NOT_SERVING"
    assert refusal(served.client.generate, "a") == (
        "UNAVAILABLE",
        "the server is still loading the model and warming up",
    )
    database = ProtoReflectionDescriptorDatabase(served.channel)
    assert {"samesay.v1.Inference", "grpc.health.v1.Health"} <= set(database.get_services())
    assert len(database.FindFileContainingSymbol("samesay.v1.Inference").service[0].method) == 6
    served.server.serve(served.core, "tiny")
    assert served.health() == served.health("samesay.v1.Inference") == "SERVING"


def test_one_failed_step_is_worth_a_retry(served, gate):
    call = served.stub.Generate.future(LONG)
    gate.reach(2)
    gate.open(RuntimeError("out of memory"))
    assert refusal(call.result) == ("UNAVAILABLE", "a step failed: RuntimeError: out of memory")
    eventually(lambda: served.stats().steps == 2 and served.health() == "SERVING")  # it has tried the device
    assert served.stub.Generate(LONG).completions[0].finish_reason == "length"
    assert served.server.failure is None


def test_a_device_that_fails_only_large_steps_is_back_when_the_queue_has_gone(serve, monkeypatch):
    served, start = serve(limits={"max_batch": 4}), Runner.start
    monkeypatch.setattr(Runner, "start", lambda *x: fail() if x[3] > 16 else start(*x))
    calls = [served.stub.Generate.future(pb.GenerateRequest(prompt_tokens=[5 + i] * 30)) for i in range(10)]
    assert {refusal(call.result)[0] for call in calls} == {"UNAVAILABLE"}
    eventually(lambda: served.stats().steps and served.health() == "SERVING")
    assert served.client.generate("a", SHORT)


@pytest.mark.parametrize("broken", [[(Runner, "start")], [(Runner, "start"), (StepLoop, "drop_cache")]])
def test_it_stops_serving_when_the_engine_cannot_go_on(served, monkeypatch, broken):
    for place in broken:
        monkeypatch.setattr(*place, fail)
    assert refusal(list, served.stub.GenerateStream(LONG))[0] == "UNAVAILABLE"
    eventually(lambda: served.server.failure and served.health() == "NOT_SERVING")
    code, details = refusal(served.client.generate, "a")
    assert (code, "the device is gone" in details) == ("UNAVAILABLE", True)


def test_draining_finishes_what_is_under_way_and_refuses_the_rest(served, gate):
    call = served.stub.Generate.future(LONG)
    gate.reach(2)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        drained = pool.submit(served.server.drain)
        eventually(lambda: served.health() == "NOT_SERVING")
        assert refusal(served.client.generate, "a") == ("UNAVAILABLE", "the server is shutting down")
        assert not drained.done()
        gate.open()
        assert (drained.result(), len(call.result().completions[0].tokens)) == (0, 200)


def test_draining_does_not_wait_for_ever(serve, gate):
    served = serve(drain_seconds=0.05)
    call = served.stub.Generate.future(LONG)
    gate.reach(1)
    assert served.server.drain() == 1
    assert refusal(call.result)[0] == "UNAVAILABLE"


def test_draining_waits_for_a_reply_that_is_on_its_way_but_not_for_a_watch_on_its_health(serve):
    served = serve(options=NARROW)
    watch = health_pb2_grpc.HealthStub(served.channel).Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == Health.SERVING
    waiting = served.channel.unary_stream("/samesay.v1.Inference/Generate")(WIDE.SerializeToString())
    eventually(lambda: served.count("Generate", "OK"))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        drained = pool.submit(served.server.drain)
        assert concurrent.futures.wait([drained], 1.2).not_done
        assert len(pb.GenerateResponse.FromString(*waiting).completions) == 4
        assert drained.result(20) == 0
    assert [x.status for x in watch] == [Health.NOT_SERVING]


def test_a_watch_that_is_not_read_holds_up_neither_the_health_check_nor_the_end_of_a_drain(serve, caplog):
    served = serve(ready=False, options=[NARROW[0], ("grpc.http2.lookahead_bytes", 0)], drain_seconds=0.05)
    watch = health_pb2_grpc.HealthStub(served.channel).Watch(health_pb2.HealthCheckRequest(), timeout=30)
    watch.initial_metadata()
    served.server.serve(served.core, "tiny")
    assert (served.health(), served.server.drain()) == ("SERVING", 0)
    assert (refusal(list, watch)[0], caplog.text) == ("UNAVAILABLE", "")


def test_the_health_of_another_service_is_unknown(served):
    watch = health_pb2_grpc.HealthStub(served.channel).Watch(health_pb2.HealthCheckRequest(service="other"))
    assert (next(watch).status, refusal(served.health, "other")[0]) == (Health.SERVICE_UNKNOWN, "NOT_FOUND")
    watch.cancel()


@pytest.mark.slow
def test_a_call_to_a_host_that_vanishes_without_a_word_ends(monkeypatch):
    for name in ("grpc.keepalive_time_ms", "grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms"):
        monkeypatch.setitem(client._OPTIONS, name, 500)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        concurrent.futures.ThreadPoolExecutor() as pool,
        samesay.Client(f"127.0.0.1:{listener.getsockname()[1]}", timeout=60) as caller,
    ):
        refused = pool.submit(refusal, caller.generate, "a")
        with listener.accept()[0] as connection:
            connection.sendall(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))  # HTTP/2's greeting: a frame of no settings
            code, message = refused.result()
    assert (code, "timeout" in message) == ("UNAVAILABLE", True), message


def test_metrics_count_requests_tokens_and_pages(serve):
    served = serve(metrics_port=0)
    served.stub.Generate(LONG)
    refusal(served.client.generate, [[999]])
    eventually(lambda: served.count("Generate", "INVALID_ARGUMENT") == served.count("Generate", "OK") == 1)
    with urllib.request.urlopen(f"http://127.0.0.1:{served.server.metrics_port}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    values = {x.name.removeprefix("samesay_"): x.value for family in families for x in family.samples}
    expected = {"serving": 1, "prompt_tokens_total": 2, "completion_tokens_total": 200, "generated_tokens_total": 200}
    expected |= {"first_token_seconds_count": 1, "used_pages": 0, "total_pages": 64}
    assert {name: values[name] for name in expected} == expected
    with pytest.raises(urllib.error.HTTPError, match="403") as refused:
        urllib.request.urlopen(urllib.request.Request(page.url, headers={"Host": "rebound.example"}))
    refused.value.close()


def test_the_record_log_is_private_replays_and_never_costs_a_reply(serve, engine, tmp_path, monkeypatch, caplog):
    serve(record_log=(path := tmp_path / "log")).server.__exit__()
    path.write_text('{"version": 1, "cut short by a crash' + "." * 9000)
    served = serve(record_log=path)
    replies = served.client.generate("a", Sampling(n=2, max_tokens=3))
    replies.append(list(served.client.stream("b", SHORT))[-1].reply)
    eventually(lambda: path.read_text().count("\n") == 3)
    assert [engine.replay(json.loads(line)) for line in path.read_text().splitlines()] == replies
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(LineFile, "append", full)
    assert served.client.generate("b", SHORT) == replies[-1:]
    eventually(lambda: "records are not being logged: No space left" in caplog.text)
    assert served.frontend.metrics.registry.get_sample_value("samesay_lost_records_total") == 1


def test_a_token_guards_all_but_the_health_check(serve):
    served = serve(tokens=("other", "s3cret"))
    assert served.health() == "SERVING"
    assert refusal(ProtoReflectionDescriptorDatabase(served.channel).get_services)[0] == "UNAUTHENTICATED"
    for token in (None, "s3cre", "S3CRET"):
        with samesay.Client(served.address, token=token) as client:
            for call in (client.generate, client.score, client.tokenize, lambda x: list(client.stream(x))):
                assert refusal(call, "a")[0] == "UNAUTHENTICATED"
    assert served.count("", "UNAUTHENTICATED") == 1 + 3 * 4
    for token in ("other", "s3cret"):
        with samesay.Client(served.address, token=token) as client:
            assert client.generate("a", SHORT)


def test_tls(serve, key_pair):
    cert, key = key_pair.values()
    served = serve(tls_cert=cert, tls_key=key, tokens=("s3cret",))
    with samesay.Client(served.address, tls=cert, token="s3cret") as client:
        assert client.generate("a", SHORT)
    for tls in (False, True):  # in the clear; and trusting only the usual authorities
        with samesay.Client(served.address, tls=tls, token="s3cret") as client:
            assert refusal(client.generate, "a")[0] == "UNAVAILABLE"
    with pytest.raises(InputError, match="a certificate and its unencrypted key"):
        serve(tls_cert=key, tls_key=cert)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({}, None),
        ({"host": "[::1]"}, None),
        ({"host": "localhost"}, None),
        ({"host": "0.0.0.0"}, "with no token"),
        ({"host": "::", "tls_cert": "c", "tls_key": "k"}, "with no token"),
        ({"host": "0.0.0.0", "tokens": ("t",)}, "in the clear"),
        ({"host": "0.0.0.0", "tokens": ("t",), "tls_cert": "c", "tls_key": "k"}, None),
    ],
)
def test_listening_beyond_this_machine_unprotected_is_warned_of(settings, warning):
    exposure = Settings(**settings).exposure
    assert warning in exposure if warning else exposure is None


@pytest.mark.parametrize(
    "settings", [{"tokens": ("",)}, {"tokens": ("a", "a b")}, {"tls_cert": "c"}, {"port": 70000}, {"host": ""}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError):
        Settings(**settings)


def test_a_port_that_is_taken_is_an_error(served, serve):
    with pytest.raises(InputError, match="already in use"):
        Server(Settings(port=served.port), listen)
    with pytest.raises(InputError, match="cannot serve metrics"):
        serve(metrics_port=served.port)
