"""The official client, unpatched, gets what the library gives."""

import asyncio
import dataclasses

import openai
import pydantic
import pytest

import samesay
from samesay import Sampling
from tests import families, tiny
from tests.serving.server.http.conftest import CHAT, HI, TEXT
from tests.serving.structured.helpers import MARKERS, THING

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client says of /v1/completions
EXTRAS = {"return_token_ids": True, "return_record": True}
ENDS_SOON = {str(tiny.END): 20}
SETTINGS = {"seed": 7, "n": 3, "max_tokens": 20, "temperature": 0.8, "top_p": 0.9, "stop": ["e", "ab"]}


def parts_of(door, manner, endpoint, **request):
    """Each choice's parts, of which a whole response has one, and the usage."""
    streamed = "streamed" in manner
    request |= {"model": "tiny"} | ({"stream": True, "stream_options": {"include_usage": True}} if streamed else {})

    async def asynchronously():
        async with door.client(openai.AsyncOpenAI) as client:
            response = await endpoint(client).create(**request)
            return [chunk async for chunk in response] if streamed else [response]

    if "async" in manner:
        responses = asyncio.run(asynchronously())
    else:
        # Its type for a completion has no room for the null finish_reason that OpenAI itself streams.
        with door.client(_strict_response_validation="messages" in request or not streamed) as client:
            response = endpoint(client).create(**request)
            responses = list(response) if streamed else [response]
    assert {(x.id, x.model, x.system_fingerprint) for x in responses} == {
        (responses[0].id, "tiny", door.served.core.fingerprint)
    }
    assert [x.usage is None for x in responses] == [True] * (len(responses) - 1) + [False]
    choices = [choice for response in responses for choice in response.choices]
    count = len({choice.index for choice in choices})
    return [[x for x in choices if x.index == index] for index in range(count)], responses[-1].usage


def chats(client):
    return client.chat.completions


def texts(client):
    return client.completions


@pytest.mark.parametrize("manner", ["whole", "streamed", "async whole", "async streamed"])
def test_a_chat_has_the_librarys_tokens_and_logprob_bits(door, library, manner):
    replies = library.generate([HI], Sampling(**SETTINGS, top_k=50, top_logprobs=3))
    request = {"messages": HI, "logprobs": True, "top_logprobs": 3, "extra_body": {"top_k": 50, **EXTRAS}}
    choices, usage = parts_of(door, manner, chats, **SETTINGS, **request)
    for parts, reply in zip(choices, replies, strict=True):
        entries = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
        assert [x.id for x in entries] == [x for part in parts for x in getattr(part, "token_ids", [])] == reply.tokens
        assert [x.logprob for x in entries] == reply.logprobs
        assert [x.sampling_logprob for x in entries] == reply.sampling_logprobs
        assert [[(y.id, y.logprob) for y in x.top_logprobs] for x in entries] == [
            list(top.items()) for top in reply.top_logprobs
        ]
        spelled = bytes(byte for x in entries for byte in x.bytes).decode(errors="replace")
        assert spelled == library.tokenizer.decode(reply.tokens)
        messages = [part.delta if "streamed" in manner else part.message for part in parts]
        assert (messages[0].role, "".join(x.content or "" for x in messages)) == ("assistant", reply.text)
        assert [x.finish_reason for x in parts] == [None] * (len(parts) - 1) + [reply.finish_reason]
        assert (parts[-1].record, parts[-1].prompt_token_ids) == (reply.record, reply.prompt_tokens)
    counts = len(replies[0].prompt_tokens), sum(len(x.tokens) for x in replies)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*counts, sum(counts))


@pytest.mark.parametrize("manner", ["whole", "streamed", "async whole"])
@pytest.mark.parametrize("prompts", [["the cab", "b"], [tiny.tokens(20), [5]]])
def test_completions_of_several_prompts_come_in_order_of_prompt_and_sample(door, library, manner, prompts):
    replies = library.generate(prompts, Sampling(**SETTINGS, top_logprobs=2))
    choices, usage = parts_of(door, manner, texts, prompt=prompts, logprobs=2, extra_body=EXTRAS, **SETTINGS)
    for parts, reply in zip(choices, replies, strict=True):
        assert [x for part in parts for x in part.token_ids] == reply.tokens
        assert [x for part in parts for x in part.logprobs.token_logprobs] == reply.logprobs
        assert [list(x.values())[:2] for part in parts for x in part.logprobs.top_logprobs] == [
            list(top.values()) for top in reply.top_logprobs
        ]
        assert ("".join(part.text for part in parts), parts[-1].record) == (reply.text, reply.record)
    assert usage.prompt_tokens == sum(len(reply.prompt_tokens) for reply in replies[::3])


def test_the_clients_own_accumulator_gives_the_whole_response(client):
    request = {"model": "tiny", "messages": HI, "logprobs": True, **SETTINGS}
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for got, whole in zip(streamed.choices, client.chat.completions.create(**request).choices, strict=True):
        assert (got.message.content, got.logprobs.content) == (whole.message.content, whole.logprobs.content)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_a_prompts_likelihood_as_harnesses_ask_for_it(door, library, stream, max_tokens):
    [greedy] = library.generate([[5, 6]], Sampling(temperature=0, max_tokens=20, ignore_eos=True, top_logprobs=2))
    prompts = [[5, 6, *greedy.tokens], [7], tiny.tokens(70)]
    request = {"prompt": prompts, "echo": True, "max_tokens": max_tokens, "logprobs": 2, "temperature": 0}
    with door.client(_strict_response_validation=False) as client:  # a first token's logprob is null at OpenAI too
        response = client.completions.create(model="tiny", stream=stream, **request)
        parts = [x for chunk in (response if stream else [response]) for x in chunk.choices]
    replies = library.generate(prompts, Sampling(temperature=0, max_tokens=2))
    for index, (prompt, scores, reply) in enumerate(zip(prompts, library.score(prompts), replies, strict=True)):
        own = [part for part in parts if part.index == index]
        assert [x for part in own for x in part.logprobs.token_logprobs] == [
            None,
            *scores,
            *reply.logprobs[:max_tokens],
        ]
        assert "".join(x.text for x in own) == library.tokenizer.decode(prompt) + (reply.text if max_tokens else "")
    tops = next(part for part in parts if part.index == 0).logprobs.top_logprobs
    assert tops[0] is None
    assert [list(x.values()) for x in tops[2:22]] == [list(x.values()) for x in greedy.top_logprobs]


def test_an_echo_is_steered_as_the_reply_is(door):
    request = {"echo": True, "logprobs": 0, "seed": 1, "steer": [{"layer": 1, "vector": [1.5] * 72}], **EXTRAS}
    [drawn] = door.call(TEXT, request | {"prompt": [5, 6], "max_tokens": 2}).body["choices"]
    [scored] = door.call(TEXT, request | {"prompt": [5, 6, *drawn["token_ids"]], "max_tokens": 0}).body["choices"]
    assert scored["logprobs"]["token_logprobs"] == drawn["logprobs"]["token_logprobs"]


def test_an_echos_offsets_find_each_token_in_its_text(door):
    request = {"prompt": "the é!😀 cab", "echo": True, "max_tokens": 2, "logprobs": 0, "logit_bias": {"260": 99}}
    [choice] = door.call(TEXT, request).body["choices"]
    assert choice["text"] == "the é!😀 cab the the"
    halves = ["bytes:\\xc3", "bytes:\\xa9", "bytes:\\x21\\xf0", "bytes:\\x9f", "bytes:\\x98", "bytes:\\x80"]
    assert choice["logprobs"]["tokens"] == ["<s>", "the", " ", *halves, " ", "c", "ab", " the", " the"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 3, 4, 4, 5, 6, 6, 6, 7, 8, 9, 11, 15]
    [plain] = door.call(TEXT, request | {"logprobs": None}).body["choices"]
    assert (plain["text"], plain["logprobs"]) == (choice["text"], None)


def test_seeds_and_a_temperature_of_0_are_values_like_any_other(door, library):
    def record(**settings):
        return door.call(TEXT, {"prompt": "a", "max_tokens": 8, **EXTRAS, **settings}).body["choices"][0]["record"]

    records = [record(seed=seed) for seed in (0, 2**32, 2**63 - 1, -1)]
    assert [x["sampling"]["seed"] for x in records] == [0, 2**32, 2**63 - 1, 2**64 - 1]
    assert len({x["outcome"] for x in records}) == 4
    assert [record(temperature=x)["sampling"]["temperature"] for x in (0, None)] == [0, 1]
    assert library.replay(record(top_p=0)).tokens == library.replay(record(temperature=0)).tokens
    assert record()["sampling"]["seed"] != record()["sampling"]["seed"]


def test_a_reply_with_no_limit_runs_to_the_end_of_the_context(open_door, tmp_path):
    door = open_door(model=samesay.model.load(tiny.write(tmp_path, max_position_embeddings=320)))
    for path, prompt in ((TEXT, {"prompt": "a"}), (CHAT, {"messages": HI})):
        body = door.call(path, prompt | {"ignore_eos": True}).body
        assert (body["usage"]["total_tokens"], body["choices"][0]["finish_reason"]) == (320, "length")


def test_what_a_request_leaves_out_comes_from_the_checkpoint_over_http_alone(open_door, pretrained, library, caplog):
    suggested = {"temperature": 0.5, "top_k": 7, "max_new_tokens": 2, "num_beams": 4}
    door = open_door(model=dataclasses.replace(pretrained(dtype=None, quant=None), generation_config=suggested))
    assert caplog.text.count("the checkpoint suggests max_new_tokens=2, num_beams=4, which are not applied") == 1
    for given, used in [
        ({}, {"temperature": 0.5, "top_k": 7}),
        ({"temperature": 1, "top_k": None}, {"top_k": 7}),
        ({"beams": 2}, {"beams": 2}),
    ]:
        [choice] = door.call(CHAT, {"messages": HI, "seed": 1, "max_tokens": 5, **EXTRAS, **given}).body["choices"]
        assert choice["record"] == library.generate([HI], Sampling(seed=1, max_tokens=5, **used))[0].record
    assert door.served.client.generate("a", Sampling(max_tokens=1))[0].record["sampling"]["temperature"] == 1
    short, of_engine = {"prompt": "a", "max_tokens": 1}, door.served.core.fingerprint
    own = door.call(TEXT, short).body["system_fingerprint"]
    assert own.startswith(f"{of_engine}-")
    assert door.call(TEXT, short | {"fingerprint": own}).status == 200
    assert f"this server's is {own!r}" in door.call(TEXT, short | {"fingerprint": of_engine}).message


@pytest.mark.parametrize("manner", ["whole", "streamed"])
def test_reasoning_comes_apart_from_the_answer(door, library, manner):
    begun = [*HI, {"role": "assistant", "content": "<think>so"}]
    extras = {"thinking_markers": MARKERS, "thinking_budget": 5, "continue_final_message": True}
    [reply] = library.generate([begun], Sampling(seed=1, max_tokens=30, **extras))
    [parts], usage = parts_of(door, manner, chats, messages=begun, seed=1, max_completion_tokens=30, extra_body=extras)
    messages = [part.delta if manner == "streamed" else part.message for part in parts]
    assert "".join(getattr(x, "reasoning_content", "") for x in messages) == reply.reasoning != ""
    assert "".join(x.content or "" for x in messages) == reply.text != ""
    assert usage.completion_tokens_details.reasoning_tokens == reply.reasoning_tokens > 0


def test_a_response_format_holds_the_answer_to_a_schema(client, library):
    class Thing(pydantic.BaseModel):
        ready: bool

    request = {"model": "tiny", "messages": HI, "seed": 1, "logit_bias": ENDS_SOON}
    assert isinstance(client.chat.completions.parse(**request, response_format=Thing).choices[0].message.parsed, Thing)
    named = {"type": "json_schema", "json_schema": {"name": "thing", "schema": THING, "strict": True}}
    for response_format, schema in ((named, THING), ({"type": "json_object"}, {"type": "object"})):
        [reply] = library.generate([HI], Sampling(seed=1, logit_bias=ENDS_SOON, json_schema=schema, max_tokens=60))
        [choice] = client.chat.completions.create(**request, response_format=response_format, max_tokens=60).choices
        assert (choice.message.content, choice.finish_reason) == (reply.text, reply.finish_reason)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_failed_is_an_error_and_never_an_answer(client, stream):
    request = {"model": "tiny", "messages": HI, "logit_bias": dict.fromkeys(map(str, range(301)), -1e30)}
    with pytest.raises(openai.APIError, match=r"the reply failed: .* rule out every token") as raised:
        list(client.chat.completions.create(**request, stream=stream))
    assert (raised.value.code, getattr(raised.value, "status_code", 422)) == ("reply_failed", 422)


def test_an_adapter_is_a_model(open_door, engine, pretrained):
    adapter = families.random_adapter(pretrained().model, rank=3)
    engine.load_adapter("org/a", adapter)
    with open_door(adapters={"org/a": adapter}).client() as client:
        assert [(x.id, x.max_model_len) for x in client.models.list()] == [("tiny", 256), ("org/a", 256)]
        assert client.models.retrieve("org/a").parent == "tiny"
        for model, name in (("tiny", None), ("org/a", "org/a")):
            response = client.completions.create(model=model, prompt="ab", seed=1, max_tokens=5, extra_body=EXTRAS)
            [reply] = engine.generate("ab", Sampling(seed=1, max_tokens=5, adapter=name))
            assert (response.model, response.choices[0].record) == (model, reply.record)
        for call in (lambda: client.models.retrieve("b"), lambda: client.completions.create(model="b", prompt="a")):
            with pytest.raises(openai.NotFoundError, match="there is 'tiny', 'org/a'") as raised:
                call()
            assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


def test_tokenize_gives_the_tokens_that_a_request_would_have(door):
    chat = {"messages": [{"role": "user", "content": "a</s>"}]}
    for path, prompt in ((TEXT, {"prompt": "the"}), (CHAT, chat), (CHAT, chat | {"allow_control_tokens": True})):
        tokens = door.call(path, prompt | {"max_tokens": 1, **EXTRAS}).body["choices"][0]["prompt_token_ids"]
        assert door.call("/tokenize", prompt).body == {"tokens": tokens, "count": len(tokens), "max_model_len": 256}
    tokens = door.call("/tokenize", {"prompt": "é" * 300, "add_special_tokens": False}).body["tokens"]
    assert door.call("/detokenize", {"model": "tiny", "tokens": tokens}).body == {"prompt": "é" * 300}
