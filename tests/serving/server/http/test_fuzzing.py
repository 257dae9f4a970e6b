"""Seeded schemathesis runs, on requests that fit a description of the API and on ones that do not."""

import dataclasses
from collections import Counter

import hypothesis
import pytest

from samesay import Sampling
from tests.schemas import array, record
from tests.serving.server.http.conftest import CHAT, TEXT

UNSHRUNK = {"phases": [hypothesis.Phase.generate], "suppress_health_check": list(hypothesis.HealthCheck)}
FLAG, WORDS, ANY = {"type": "boolean"}, {"type": "string", "maxLength": 12}, {}


def between(low, high, kind="integer"):
    return {"type": kind, "minimum": low, "maximum": high}


def closed(required, **optional):
    return record(**required) | {"properties": required | optional, "additionalProperties": False}


TOKENS = array(between(0, 300), 1, 20)
SCHEMA = {"type": "object", "properties": {"type": {"enum": ["object", "string", "array"]}, "properties": ANY}}
FUNCTION = {"type": {"const": "function"}}
CALL = closed(FUNCTION | {"id": WORDS, "function": record(name={"const": "f"}, arguments=WORDS)})
MESSAGE = closed(
    {
        "role": {"enum": ["system", "developer", "user", "assistant", "tool"]},
        "content": {"anyOf": [WORDS, array(record(type={"const": "text"}, text=WORDS))]},
    },
    tool_calls=array(CALL, 0, 1),
    tool_call_id=WORDS,
)
COMMON = {
    "model": {"const": "tiny"},
    "n": between(1, 3),
    "seed": {"type": "integer"},
    "stream": FLAG,
    "stream_options": closed({}, include_usage=FLAG),
    "temperature": between(0, 2, "number"),
    "top_p": between(0, 1, "number"),
    "stop": {"anyOf": [WORDS, array(WORDS)]},
    "logit_bias": {
        "type": "object",
        "patternProperties": {"^[0-9]$": between(-100, 100)},
        "additionalProperties": False,
    },
    "return_token_ids": FLAG,
    "return_record": FLAG,
}
CHATTING = {"messages": array(MESSAGE, 1, 3), "max_tokens": between(1, 4)}
BODIES = {
    "chat": (CHAT, closed(CHATTING, **COMMON, logprobs=FLAG, top_logprobs=between(0, 20))),
    "structure": (
        CHAT,
        closed(
            CHATTING,
            tools=array(closed(FUNCTION | {"function": closed({"name": {"const": "f"}}, parameters=SCHEMA)}), 0, 1),
            tool_choice={"anyOf": [{"enum": ["none", "auto", "required"]}, record(**FUNCTION, function=ANY)]},
            response_format=closed(
                {"type": {"enum": ["json_object", "json_schema"]}}, json_schema=record(schema=SCHEMA)
            ),
        ),
    ),
    "completion": (
        TEXT,
        closed(
            {"prompt": {"anyOf": [WORDS, TOKENS, array(WORDS, 1), array(TOKENS, 1)]}, "max_tokens": between(0, 4)},
            **COMMON,
            echo=FLAG,
            logprobs=between(0, 5),
        ),
    ),
    "any value for a setting": (
        TEXT,
        closed({"prompt": WORDS}, **{field.name: ANY for field in dataclasses.fields(Sampling)}) | {"maxProperties": 2},
    ),
    "tokenize": ("/tokenize", {"anyOf": [closed({"prompt": WORDS}), closed({"messages": array(MESSAGE, 1, 3)})]}),
    "detokenize": ("/detokenize", closed({"tokens": TOKENS})),
}


@pytest.mark.parametrize(
    "examples", [pytest.param(25, marks=pytest.mark.slow), pytest.param(300, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", BODIES)
def test_no_request_gets_a_5xx(door, name, examples):
    import schemathesis

    (path, body), statuses = BODIES[name], Counter()
    post = {"requestBody": {"required": True, "content": {"application/json": {"schema": body}}}, "responses": {}}
    api = {"openapi": "3.1.0", "info": {"title": "samesay", "version": "1"}, "paths": {path: {"post": post}}}
    operation = schemathesis.openapi.from_dict(api)[path]["POST"]
    for mode in schemathesis.GenerationMode:

        @hypothesis.given(operation.as_strategy(generation_mode=mode))
        @hypothesis.settings(max_examples=examples, **UNSHRUNK)
        def call(case):
            response = case.call(base_url=door.url.removesuffix("/v1"), timeout=300)  # it may wait for a compilation
            statuses[response.status_code] += 1
            assert response.status_code < 500, response.text
            assert '"type":"server_error"' not in response.text  # which is how a stream says it

        call()
    assert statuses.keys() >= {200, 400}
