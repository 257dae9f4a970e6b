"""What a request gets back."""

import asyncio
import dataclasses
import json
import math
import shutil

import numpy as np
import pytest

import samesay
from samesay import InputError, Sampling
from samesay.serving.server import settings
from samesay.serving.server.grpc import wire
from samesay.v1 import inference_pb2 as pb
from tests import families, tiny
from tests.serving.server.conftest import eventually, refusal

CHAT = [{"role": "system", "content": "é😀"}, {"role": "user", "content": "Hi", "name": "me"}]
PROMPTS = ["the cab", CHAT, tiny.tokens(40)]
STEER = [samesay.Steer(0, [0.1] * tiny.CONFIG["hidden_size"])]
SHORT = Sampling(seed=2**64 - 1, max_tokens=9, temperature=0.8, top_logprobs=3, n=2)


def test_the_message_has_every_setting_of_the_librarys_and_each_scalar_can_be_left_out():
    fields = pb.Sampling.DESCRIPTOR.fields
    assert {x.name for x in fields} == {x.name for x in dataclasses.fields(Sampling)} - {"processors", "guard"}
    repeated = {"logit_bias", "stop", "stop_tokens", "choices", "tools", "steer"}
    assert {x.name for x in fields if not x.has_presence} == repeated


@pytest.mark.parametrize(
    "sampling",
    [
        SHORT,
        Sampling(
            seed=0, max_tokens=30, top_k=9, top_p=0.9, min_p=0.01, typical_p=0.95, stop=["a", "th"], first_sample=7
        ),
        Sampling(seed=1, max_tokens=9, logit_bias={5: 3, 6: -math.inf}, min_tokens=4, stop_tokens=[5], ignore_eos=True),
        Sampling(seed=1, max_tokens=9, repetition_penalty=1.3, frequency_penalty=0.1, presence_penalty=0.2),
        Sampling(seed=1, max_tokens=9, mirostat_tau=3, mirostat_eta=0.3, kv_budget=33, truncate=True),
        Sampling(beams=3, n=2, length_penalty=0.5, max_tokens=5),
        Sampling(seed=1, max_tokens=3, steer=STEER),
    ],
)
def test_it_gives_the_librarys_replies_whole_and_streamed(served, engine, sampling):
    expected = engine.generate(PROMPTS, sampling)
    assert served.client.generate(PROMPTS, sampling) == expected
    chunks = list(served.client.stream(PROMPTS[0], sampling))
    for reply in expected[: sampling.n]:
        own = [chunk for chunk in chunks if chunk.sample == reply.sample]
        assert "".join(chunk.text for chunk in own) == reply.text
        for name in ("tokens", "logprobs", "sampling_logprobs", "top_logprobs"):
            assert [x for chunk in own for x in getattr(chunk, name)] == getattr(reply, name)
        assert [chunk.reply for chunk in own] == [None] * (len(own) - 1) + [reply]


def test_both_clients_score_and_tokenise_as_the_library_does(served, engine):
    tokenizer, tokens = engine.tokenizer, tiny.tokens(40)
    expected = [
        engine.generate(PROMPTS, SHORT),
        engine.score([*PROMPTS, [5]]),
        engine.score(tokens, kv_budget=33),
        engine.score(tokens, steer=STEER),
        tokenizer.encode(""),
        tokenizer.encode_chat(CHAT),
        tokenizer.decode(tokens),
        served.client.model_info(),
    ]

    def calls(client):
        yield client.generate(PROMPTS, [SHORT] * 3)
        yield client.score([*PROMPTS, [5]])
        yield client.score(np.array(tokens), kv_budget=33)
        yield client.score(tokens, steer=STEER)
        yield client.tokenize("")
        yield client.tokenize(CHAT)
        yield client.detokenize(np.array(tokens))
        yield client.model_info()

    async def main():
        async with samesay.AsyncClient(served.address) as client:
            streamed = [chunk.reply async for chunk in client.stream(CHAT, SHORT) if chunk.reply]
            assert sorted(streamed, key=lambda reply: reply.sample) == expected[0][2:4]
            with pytest.raises(samesay.ServerError, match=r"prompts\[1\]: token id 999"):
                await client.generate([[5], [999]], SHORT)
            return [await call for call in calls(client)]

    assert list(calls(served.client)) == asyncio.run(main()) == expected
    assert (expected[-1].model, expected[-1].vocabulary, expected[-1].end_tokens) == ("tiny", 301, [tiny.END])


def test_a_request_chooses_among_the_servers_adapters_and_never_a_path(serve, engine, pretrained, tmp_path):
    (adapter := families.random_adapter(pretrained().model, rank=3)).save(tmp_path)
    client, sampling = serve(adapters={"a": adapter}).client, dataclasses.replace(SHORT, adapter="a")
    engine.load_adapter("a", adapter)
    assert client.generate("a", sampling) == engine.generate("a", sampling)
    assert client.score("ab", adapter="a") == engine.score("ab", adapter="a") != engine.score("ab")
    assert refusal(client.generate, "a", Sampling(adapter=tmp_path))[0] == "INVALID_ARGUMENT"
    info = client.model_info()
    assert (info.adapters, info.fingerprint == serve().core.fingerprint) == (["a"], False)


def test_a_client_sends_more_prompts_than_the_queue_holds(serve, engine):
    prompts, sampling = [[5 + i] for i in range(250)], Sampling(seed=1, max_tokens=1)
    assert serve(max_queue=0, limits={"max_batch": 64}).client.generate(prompts, sampling) == engine.generate(
        prompts, sampling
    )


def test_zero_is_a_value_and_a_setting_that_is_left_out_has_its_default(served):
    def recorded(**sampling):
        request = pb.GenerateRequest(prompt="a", sampling={"max_tokens": 1, **sampling})
        return json.loads(served.stub.Generate(request).completions[0].record)["sampling"]

    assert (recorded(temperature=0)["temperature"], recorded()["temperature"]) == (0, 1)
    assert recorded(seed=0)["seed"] == 0
    assert len({0, recorded()["seed"], recorded()["seed"]}) == 3


def test_a_reply_has_counts_and_timings_and_a_stream_ends_with_them(served):
    request = pb.GenerateRequest(prompt_tokens=[5, 6, 7], sampling={"max_tokens": 6, "n": 2, "ignore_eos": True})
    *chunks, last = served.stub.GenerateStream(request)
    assert not any(chunk.HasField("usage") for chunk in chunks)
    for response in (served.stub.Generate(request), last):
        assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (3, 12)
        assert 0 < response.timings.queue_seconds < response.timings.first_token_seconds
        assert response.timings.per_token_seconds > 0
        assert response.fingerprint == served.core.fingerprint


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": None}, "exactly one of prompt, messages, prompt_tokens, but there is none"),
        ({"prompt_tokens": [5]}, "there is prompt and prompt_tokens"),
        ({"prompt": None, "prompt_tokens": [5, -1]}, "token id -1 is out of range"),
        ({"prompt": None, "messages": [{"content": "Hi"}]}, "message 0 must be like"),
        ({"prompt": "x" * 300}, "leaves no room for a reply in a context of 256"),
        ({"sampling": {"temperature": math.nan}}, "temperature must be a finite number"),
        ({"sampling": {"max_tokens": 0}}, "max_tokens must be an integer of at least 1"),
        ({"sampling": {"n": 0}}, "n must be an integer"),
        ({"sampling": {"n": 257}}, "n is 257, and this server's limit is 256"),
        ({"sampling": {"stop": ["x"] * 65}}, "stop strings is 65"),
        ({"sampling": {"stop": ["x" * 1025]}}, "a stop string is 1025"),
        ({"sampling": {"stop_tokens": [5] * 4097}}, "stop_tokens is 4097"),
        ({"sampling": {"n": 256, "top_logprobs": 64}}, "(1 + top_logprobs) is 4259840"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(served, fields, message):
    request = pb.GenerateRequest(**{"prompt": "a"} | fields)
    for call in (served.stub.Generate, lambda x: list(served.stub.GenerateStream(x))):
        code, details = refusal(call, request)
        assert code == "INVALID_ARGUMENT"
        assert message in details
    assert served.stats().steps == 0


def test_a_request_that_a_server_with_more_memory_would_take_is_not_called_invalid(serve):
    assert refusal(serve(limits={"num_pages": 2}).client.generate, "a")[0] == "RESOURCE_EXHAUSTED"


def test_the_other_methods_refuse_bad_input_too(served):
    assert refusal(served.client.detokenize, [301])[0] == "INVALID_ARGUMENT"
    assert refusal(served.client.score, [[5, 6]], kv_budget=0)[0] == "INVALID_ARGUMENT"
    assert "one of text, messages" in refusal(served.stub.Tokenize, pb.TokenizeRequest())[1]


@pytest.mark.parametrize("method", ["Generate", "GenerateStream", "Score", "Tokenize"])
def test_text_that_is_not_utf_8_and_a_message_that_is_cut_short_are_invalid(served, method):
    kind = getattr(pb, f"{method.removesuffix('Stream')}Request")
    whole = kind(**{"text" if method == "Tokenize" else "prompt": "cafe"}).SerializeToString()
    call = served.channel.unary_stream(f"/samesay.v1.Inference/{method}")
    for data in (whole.replace(b"cafe", b"caf\xe9"), whole[:-1]):
        code, details = refusal(list, call(data))
        assert (code, f"not a valid {kind.__name__}" in details) == ("INVALID_ARGUMENT", True)
    eventually(lambda: served.count(method, "INVALID_ARGUMENT") == 2)


def nested_requests(depth):
    """One for each field that holds JSON."""
    schema = '{"items": ' * depth + "{}" + "}" * depth
    chat = [{"role": "user", "content": "Hi"}]
    called = [*chat, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": schema}]}]
    tool = f'{{"name": "f", "parameters": {{"properties": {{"x": {schema}}}}}}}'
    for method in ("Generate", "GenerateStream"):
        yield method, pb.GenerateRequest(prompt="a", sampling={"json_schema": schema})
        yield method, pb.GenerateRequest(messages=chat, sampling={"tools": [tool]})
        yield method, pb.GenerateRequest(messages=called)
    yield "Score", pb.ScoreRequest(messages=called)
    yield "Tokenize", pb.TokenizeRequest(messages=called)


def test_json_that_is_nested_too_deeply_is_invalid(served):
    for method, request in (x for depth in (128, 900, 20_000) for x in nested_requests(depth)):
        code, details = refusal(
            list, served.channel.unary_stream(f"/samesay.v1.Inference/{method}")(request.SerializeToString())
        )
        assert (code, "nested too deeply: the limit is 128" in details) == ("INVALID_ARGUMENT", True), details


def test_a_message_that_is_nested_too_deeply_is_invalid(served):
    call = served.channel.unary_unary("/samesay.v1.Inference/Generate")
    for depth in (50, 20_000):  # of groups in field 15, the only nesting that the definition does not bound
        assert refusal(call, b"\x7b" * depth + b"\x7c" * depth)[0] == "INVALID_ARGUMENT"


def test_a_record_that_is_nested_too_deeply_is_the_servers_fault(served, monkeypatch):
    monkeypatch.setattr(wire, "_completion", lambda _: pb.Completion(record="[" * 20_000))
    for call in (served.client.generate, lambda *x: list(served.client.stream(*x))):
        code, details = refusal(call, "a", SHORT)
        assert (code, details.startswith("the server's record is nested too deeply")) == ("INTERNAL", True)


def test_a_field_from_a_newer_client_is_refused_not_ignored(served):
    request = pb.GenerateRequest(prompt="a", sampling=pb.Sampling.FromString(b"\xf8\x07\x01"))
    assert refusal(served.stub.Generate, request) == (
        "INVALID_ARGUMENT",
        "field 127 of Sampling is unknown to this server; upgrade the server",
    )


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ("a", Sampling(processors=[lambda x, _: x]), "processors"),
        ("a", Sampling(max_tokens=2**40), "max_tokens cannot be sent"),
        ("\ud800", None, "prompt cannot be sent"),
        ([{"role": "user", "content": "Hi", "mood": "odd"}], None, "mood cannot be sent"),
        ("a", {"seed": 1}, "must be a samesay.Sampling"),
    ],
)
def test_the_client_refuses_what_it_cannot_send(served, prompt, sampling, message):
    with pytest.raises(InputError, match=message):
        served.client.generate([prompt], sampling)


def test_a_request_of_5_mb_is_served_and_one_past_the_limit_is_told_its_size(served, engine):
    sampling, tokens = Sampling(seed=1, max_tokens=2, truncate=True), tiny.tokens(100) * 33_000
    request = pb.GenerateRequest(prompt_tokens=tokens, sampling={"seed": 1, "max_tokens": 2, "truncate": True})
    assert request.ByteSize() > 5e6
    [expected] = engine.generate([tokens[-300:]], sampling)
    assert served.stub.Generate(request).completions[0].logprobs == expected.logprobs
    code, details = refusal(served.client.generate, "x" * settings.MAX_MESSAGE_BYTES)
    assert (code, str(settings.MAX_MESSAGE_BYTES) in details) == ("RESOURCE_EXHAUSTED", True)
    assert served.client.generate([tokens[-300:]], sampling) == [expected]


def test_a_pinned_request_is_refused_by_a_server_that_could_answer_otherwise(serve, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "other")
    (tmp_path / "other" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    fingerprint = serve().client.model_info().fingerprint
    with samesay.Client(serve(limits={"max_batch": 3, "num_pages": 40}).address, fingerprint=fingerprint) as client:
        assert client.generate("a", SHORT)
    for other in (serve(limits={"max_context": 99}), serve(model=samesay.model.load(tmp_path / "other"))):
        with samesay.Client(other.address, fingerprint=fingerprint) as client:
            for call in (client.generate, client.score, client.tokenize, lambda x: list(client.stream(x))):
                code, details = refusal(call, "a")
                assert (code, other.core.fingerprint in details) == ("FAILED_PRECONDITION", True)
        assert other.stats().steps == 0
