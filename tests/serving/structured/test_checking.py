"""The last check: `stop` means valid, and nobody else waits for it."""

import copy
import dataclasses
import datetime
import decimal
import json
import pathlib
import socket
import threading
from typing import Annotated, Literal

import pydantic
import pytest

from samesay import Guard, InputError, Sampling
from samesay.model.text.call_formats import CALL_FORMATS
from samesay.serving.server.grpc import wire
from samesay.serving.structured import matching
from tests.schemas import DIGIT, TEXT, record
from tests.serving.structured.helpers import ADD, said, wishing

PAIR = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 1}, "uniqueItems": True}
PAIR |= {"minItems": 2, "maxItems": 2}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


class Even(pydantic.BaseModel):
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def _is_even(cls, n):
        if n == 7:
            raise SystemExit("seven")
        assert n % 2 == 0, "it is odd"
        return n


def holding(kind):
    return pydantic.create_model("Holder", x=(kind, ...))


def calls(*arguments):
    return CALL_FORMATS["mistral"].write([{"name": "f", "arguments": each} for each in arguments])


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Pet, {"kind": "dog", "friend": {"kind": "cat"}}),
        (pydantic.UUID4, "12345678-1234-4234-8234-123456789abc"),
        (pathlib.Path, "a/b"),
        (bytes, "ab"),
        (set[int], [2, 1]),
        (set[Literal["a", "b"]], ["b", "a"]),
        (dict[Literal["a", "b"], int], {"a": 1}),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_replies_load_as_their_pydantic_model(engine, kind, value):
    model, text = holding(kind), json.dumps({"x": value})
    assert said(engine, text, json_schema=model).text == text
    closing = dict.fromkeys(engine.tokenizer.encode_plainly('"]}'), 6)
    replies = engine.generate(["Hi"], Sampling(seed=0, n=4, max_tokens=100, json_schema=model, logit_bias=closing))
    assert [reply.finish_reason for reply in replies] == ["stop"] * 4
    for reply in replies:
        model.model_validate_json(reply.text)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (decimal.Decimal, "1.5", "1.5.5"),
        (datetime.time, "10:00:00Z", "23:59:60Z"),
        (datetime.timedelta, "P1D", "P99999999999Y"),
        (pydantic.HttpUrl, "http://a.b/", "ftp://a.b/"),
    ],
)
def test_a_reply_that_does_not_load_says_so(engine, kind, good, bad):
    assert said(engine, json.dumps({"x": good}), json_schema=holding(kind)).finish_reason == "stop"
    reply = said(engine, json.dumps({"x": bad}), json_schema=holding(kind))
    assert (reply.finish_reason, json.loads(reply.text)) == ("error", {"x": bad})
    assert reply.error.startswith("the answer does not load as Holder: at /x, ")


def test_a_models_validators_run_and_may_raise_anything(engine):
    errors = [said(engine, f'{{"n": {n}}}', json_schema=Even).error for n in (2, 3, 7)]
    assert errors[0] is None
    assert "at /n, Assertion failed, it is odd" in errors[1]
    assert errors[2] == "the answer does not load as Even: SystemExit: seven"


@pytest.mark.parametrize(
    ("parameters", "good", "bad", "cause"),
    [
        (Even, {"n": 2}, {"n": 3}, "does not load as Even: at /n"),
        (record(n=PAIR), {"n": [0, 1]}, {"n": [1, 1]}, "does not fit its schema: at /n, [1,1] has non-unique"),
    ],
)
def test_a_call_that_is_not_valid_is_never_returned(engine, parameters, good, bad, cause):
    settings, text = (
        {"tools": [ADD, {"name": "f", "parameters": parameters}], "tool_format": "mistral"},
        calls(good, bad),
    )
    reply = said(engine, text, **settings)
    assert ([call.arguments for call in reply.tool_calls], reply.error[:13]) == ([good], "the call of f")
    assert (reply.finish_reason, cause in reply.error) == ("error", True)
    short = said(engine, text, **settings | {"max_tokens": len(reply.tokens) - 2})
    assert (short.finish_reason, short.error, short.tool_calls) == ("length", None, reply.tool_calls)


def test_the_verdict_is_the_same_in_any_batch_under_a_guard_and_on_replay(engine):
    sampling = Sampling(seed=0, n=8, json_schema=PAIR)
    together = engine.generate(["Hi"], sampling)
    assert {reply.finish_reason for reply in together} == {"stop", "error"}
    for reply in together:
        assert (reply.finish_reason == "stop") == (sorted(json.loads(reply.text)) == [0, 1])
        assert engine.replay(reply.record) == reply
    guarded = engine.generate(["Hi"], dataclasses.replace(sampling, guard=Guard()))
    assert [(reply.text, reply.error) for reply in guarded] == [(reply.text, reply.error) for reply in together]


def test_a_record_and_a_server_get_only_the_models_schema(engine):
    class Never(pydantic.BaseModel):
        n: Annotated[bool, pydantic.AfterValidator(lambda _: 1 / 0)]

    sampling = copy.deepcopy(Sampling(seed=0, json_schema=Never))
    [reply] = engine.generate(["Hi"], sampling)
    again = engine.replay(reply.record)
    assert (reply.finish_reason, again.finish_reason, again.record) == ("error", "stop", reply.record)
    assert json.loads(wire.sampling_message(sampling).json_schema) == Never.model_json_schema()


def test_a_slow_validator_holds_up_neither_the_engine_nor_another_check(engine):
    entered, released = threading.Event(), threading.Event()

    def slow(value):
        entered.set()
        released.wait()
        return value

    model = holding(Annotated[bool, pydantic.AfterValidator(slow)])
    handle = engine.submit("Hi", Sampling(seed=0, n=2, json_schema=model))
    try:
        assert entered.wait(60)
        assert engine.submit("Hi", Sampling(json_schema=holding(bool))).result(60)[0].finish_reason == "stop"
        assert not handle.done()
    finally:
        released.set()
    assert [reply.finish_reason for reply in handle.result()] == ["stop"] * 2


def test_a_pattern_that_backtracks_elsewhere_gets_its_verdict(engine):
    reply = said(engine, f'"{"a" * 60}b"', json_schema=TEXT | {"not": {"pattern": "^(a+)+$"}})
    assert reply.finish_reason == "stop"


def test_a_check_that_runs_out_of_time_fails_its_reply_alone(engine, monkeypatch):
    monkeypatch.setattr(matching, "CHECK_SECONDS", 0.3)
    schema = TEXT | {"not": {"pattern": r"^(a*)(a*)(a*)(a*)(a*)(a*)(a*)(a*)(a*)\1\2\3\4\5\6\7\8\9$"}}
    pairs = wishing(engine, f'"{"a" * 99}"', json_schema=schema), wishing(engine, "1", json_schema=DIGIT)
    failed, other = engine.generate(*map(list, zip(*pairs, strict=True)))
    assert (failed.finish_reason, other.finish_reason) == ("error", "stop")
    assert "could not be checked against its schema" in failed.error


@pytest.mark.slow
def test_references_that_multiply_are_held_to_a_count(engine, monkeypatch):
    monkeypatch.setattr(matching, "CHECK_SECONDS", 600)
    links = {str(i): {"oneOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)} | {"60": {}}
    reply = said(engine, "1", json_schema=DIGIT | {"not": {"$ref": "#/$defs/0"}, "$defs": links})
    assert reply.error == "the answer could not be checked against its schema: the limit is 1000000 uses of a $ref"


def test_nothing_that_a_schema_names_is_fetched(engine, tmp_path):
    (tmp_path / "a.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.json"
        for name in (url, (tmp_path / "a.json").as_uri()):
            for schema in ({"$ref": name}, {"not": {"$ref": name}}):
                with pytest.raises(InputError, match="no other file is read"):
                    engine.generate(["Hi"], Sampling(json_schema=schema))
        assert said(engine, "[0, 1]", json_schema=PAIR | {"$schema": url, "$id": url}).finish_reason == "stop"
        with pytest.raises(BlockingIOError):
            server.accept()
