import dataclasses
import math

import pytest
from openai.types import completion_create_params as completion
from openai.types.chat import completion_create_params as chat

from samesay import Sampling
from samesay.model import Tokenizer
from samesay.model.files.folder import Files
from samesay.serving.inputs.suggested import Suggested
from samesay.serving.openai.errors import RequestError
from samesay.serving.openai.logprobs import completion_logprobs
from samesay.serving.openai.requests import CHAT, COMPLETIONS, NO_LIMIT, read_request
from samesay.serving.openai.served import Served
from tests import tiny
from tests.serving.structured.helpers import HI, MARKERS

LEAST = {CHAT: {"messages": HI}, COMPLETIONS: {"prompt": "a"}}


@pytest.fixture
def served(pretrained):
    return Served(
        "tiny", "f", pretrained(dtype=None, quant=None).tokenizer, 301, ("a",), Suggested(settings={}, unapplied={})
    )


@pytest.mark.parametrize(("url", "params"), [(CHAT, chat), (COMPLETIONS, completion)])
def test_every_field_of_the_official_client_is_known_and_may_be_null(served, url, params):
    names = params.CompletionCreateParamsStreaming.__annotations__
    plain = read_request(url, LEAST[url], served)
    assert read_request(url, dict.fromkeys(names) | LEAST[url], served) == plain
    assert plain.sampling == Sampling(max_tokens=NO_LIMIT)
    for name in names:
        with pytest.raises(RequestError) as raised:
            read_request(url, LEAST[url] | {name: math.nan}, served)
        assert name in str(raised.value)
        assert raised.value.code != "unknown_parameter"


def test_an_effort_joins_the_arguments_of_a_template_that_reads_it(served, tmp_path):
    (tiny.write(tmp_path, {}) / "chat_template.jinja").write_text("{{ reasoning_effort }}{{ tone }}")
    served = dataclasses.replace(served, tokenizer=Tokenizer.read(Files(tmp_path, None)))
    flags = {"template_args": {"tone": "dry", "reasoning_effort": "high"}}
    asked = read_request(CHAT, LEAST[CHAT] | {"reasoning_effort": "low"}, served, flags)
    assert (
        served.tokenizer.decode(served.tokenizer.encode_chat(HI, template_args=asked.sampling.template_args))
        == "lowdry"
    )


def test_fields_that_change_no_reply_are_taken(served):
    idle = {"user": "u", "store": False, "metadata": {"a": "b"}, "modalities": ["text"], "service_tier": "auto"}
    idle |= {"tools": [], "tool_choice": "none", "stop": [], "response_format": {"type": "text"}, "stream_options": {}}
    assert read_request(CHAT, LEAST[CHAT] | idle, served) == read_request(CHAT, LEAST[CHAT], served)


@pytest.mark.parametrize(
    ("url", "fields", "param", "message"),
    [
        (CHAT, {"reasoning_effort": "low"}, "reasoning_effort", "chat template; use thinking_budget"),
        (CHAT, {"modalities": ["audio"]}, "modalities", "not supported"),
        (CHAT, {"chat_template_kwargs": {}}, "chat_template_kwargs", "use template_args"),
        (CHAT, {"adapter": "/a/folder"}, "adapter", "as the model"),
        (CHAT, {"temprature": 0}, "temprature", "not a field"),
        (CHAT, {"echo": True}, "echo", "not a field"),
        (CHAT, {"messages": None}, "messages", "is missing"),
        (CHAT, {"messages": [5]}, "messages", "must be like"),
        (CHAT, {"stream": "false"}, "stream", "true or false"),
        (CHAT, {"stream_options": {"x": 1}}, "stream_options.x", "not a field"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"max_tokens": 0}, "max_tokens", "at least 1"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differ"),
        (CHAT, {"seed": -(2**63) - 1}, "seed", "must be an integer"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type", "must be text"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "is missing"),
        (CHAT, {"response_format": {"type": "json_object"}, "json_schema": {}}, "json_schema", "give one"),
        (COMPLETIONS, {"suffix": "b"}, "suffix", "not supported"),
        (COMPLETIONS, {"best_of": 2}, "best_of", "use beams"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens", "only with echo"),
        (COMPLETIONS, {"max_tokens": 0, "echo": True, "truncate": True}, "truncate", "does nothing"),
        (COMPLETIONS, {"logprobs": 65}, "logprobs", "from 0 to 64"),
        (COMPLETIONS, {"prompt": HI}, "prompt", "must be a string"),
        (COMPLETIONS, {"prompt": [HI]}, "prompt", "must be a string"),
        ("/v1/embeddings", {}, "url", "must be /v1/chat/completions or"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(served, url, fields, param, message):
    with pytest.raises(RequestError, match=message) as raised:
        read_request(url, LEAST.get(url, {}) | fields, served)
    assert raised.value.param == param


def test_every_setting_but_functions_and_the_adapter_is_a_field(served):
    settings = {x.name: x.default for x in dataclasses.fields(Sampling)}
    body = {name: x for name, x in settings.items() if name not in ("processors", "guard")}
    assert read_request(CHAT, LEAST[CHAT] | body | {"model": "a"}, served).sampling == Sampling(adapter="a")


@pytest.mark.parametrize(("choice", "shaped"), [("auto", True), ("none", True), ("required", False), ("f", False)])
def test_a_response_format_has_no_part_in_a_reply_that_must_be_a_call(served, choice, shaped):
    fields = {"tools": [{"name": "f"}], "tool_choice": choice, "response_format": {"type": "json_object"}}
    assert (read_request(CHAT, LEAST[CHAT] | fields, served).sampling.json_schema is not None) == shaped


def test_a_completion_keeps_a_models_reasoning_in_its_text_unless_asked(served, monkeypatch):
    monkeypatch.setattr(served.tokenizer, "thinking_markers", MARKERS)
    bodies = [(COMPLETIONS, {}), (COMPLETIONS, {"thinking_budget": 3}), (CHAT, {})]
    assert [read_request(url, LEAST[url] | x, served).sampling.thinking_markers for url, x in bodies] == [
        (),
        None,
        None,
    ]


def test_a_jobs_flags_hold_for_a_beam_search_and_for_a_completions_reasoning(served, monkeypatch):
    monkeypatch.setattr(served.tokenizer, "thinking_markers", MARKERS)
    served, flags = (
        dataclasses.replace(served, suggested=Suggested(settings={"top_k": 3}, unapplied={})),
        {"adapter": "a", "seed": 3},
    )
    for body, more in (({"beams": 2}, {}), ({}, {"beams": 2})):
        got = read_request(CHAT, LEAST[CHAT] | body, served, flags | more).sampling
        assert got == Sampling(beams=2, max_tokens=NO_LIMIT, **flags)
    for flags in ({"thinking_budget": 3}, {"thinking_markers": MARKERS}):
        got = read_request(COMPLETIONS, LEAST[COMPLETIONS], served, flags).sampling
        assert got == Sampling(top_k=3, max_tokens=NO_LIMIT, **flags)


def test_tokens_with_one_text_stay_apart_and_minus_infinity_is_a_number(served):
    logprobs = completion_logprobs(served, [300], [-math.inf], [{299: -1.0, 298: -2.0}], [0])
    assert logprobs["top_logprobs"] == [{"": -1.0, "token_id:298": -2.0, "token_id:300": -9999.0}]
