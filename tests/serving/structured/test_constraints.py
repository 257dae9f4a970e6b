import dataclasses
import json
import math
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

import samesay
from samesay import InputError, Sampling
from samesay.decode import constraints
from tests import tiny
from tests.schemas import SCHEMAS, SHORT, record
from tests.serving.structured.helpers import ADD, THING, said

SUMS = 'start: term ("+" term)*\nterm: /[0-9]/ | "(" start ")"'


def drawn(engine, n=4, **settings):
    return engine.generate(["Hi"], Sampling(**{"seed": 0, "n": n, "max_tokens": 150} | settings))


def favouring(engine, characters, bias):
    return dict.fromkeys((token for x in characters for token in engine.tokenizer.encode_plainly(x)), bias)


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_reply_that_finishes_fits_its_schema(engine, name):
    replies = drawn(engine, json_schema=SCHEMAS[name], logit_bias=favouring(engine, '"}]', 4))
    assert {reply.finish_reason for reply in replies} - {"length"} == {"stop"}
    for reply in replies:
        if reply.finish_reason == "stop":
            jsonschema.validate(json.loads(reply.text), SCHEMAS[name], format_checker=jsonschema.FormatChecker())


def test_a_pydantic_model_is_a_schema(engine):
    class Part(pydantic.BaseModel):
        size: Literal["S", "L"]

    class Order(pydantic.BaseModel):
        count: int = pydantic.Field(ge=1, le=5)
        part: Part | None

    for reply in drawn(engine, json_schema=Order):
        assert Order.model_validate_json(reply.text).count in range(1, 6)


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"regex": r"\d{3}-[a-c]+/é?"}, r"[0-9]{3}-[a-c]+/é?"),
        ({"regex": "^(yes|no)$"}, "yes|no"),
        ({"choices": ["the", "the cab", "", '"\\\n😀\x7f', "</s>"]}, 'the|the cab||"\\\\\n😀\x7f|</s>'),
        ({"grammar": SUMS, "logit_bias": {tiny.END: 3}}, r"[0-9+()]+"),
    ],
    ids=str,
)
def test_a_regex_a_choice_and_a_grammar_hold_for_the_whole_answer(engine, settings, pattern):
    replies = drawn(engine, 12, **settings)
    assert all(reply.finish_reason == "stop" and re.fullmatch(pattern, reply.text) for reply in replies)
    assert all(reply.text.count("(") == reply.text.count(")") for reply in replies)
    assert len({reply.text for reply in replies}) > 1


def test_it_holds_with_a_sentencepiece_vocabulary(tmp_path):
    tiny.piece_tokenizer().save(str(tiny.write(tmp_path) / "tokenizer.json"))
    with samesay.load(tmp_path, num_pages=64) as engine:
        choices = [" the a", "a  é", "😀"]
        assert {reply.text for reply in drawn(engine, 30, choices=choices, temperature=9)} == set(choices)


def test_what_the_model_wishes_to_say_is_left_alone_if_it_fits(engine):
    for text in ('{"name": "a\\"é😀", "ready": true}', '{"name":"","ready":false}'):
        reply = said(engine, text, json_schema=THING)
        assert (reply.text, reply.finish_reason) == (text, "stop")


def test_logprobs_are_the_models_own_and_sampling_logprobs_follow_the_constraint(engine):
    [reply] = drawn(engine, 1, choices=["xyz"])
    assert engine.score([reply.prompt_tokens + reply.tokens])[0][-4:] == reply.logprobs
    assert reply.sampling_logprobs == [0, 0, 0, 0]


def test_a_reply_that_is_cut_short_says_so(engine):
    [reply] = drawn(engine, 1, json_schema=THING, max_tokens=5)
    assert (reply.finish_reason, reply.text) == ("length", '{"nam')


def test_a_model_that_favours_white_space_still_closes_the_object(engine):
    for reply in drawn(engine, json_schema=THING, logit_bias=favouring(engine, " \n\t\r", 50)):
        assert (reply.finish_reason, json.loads(reply.text)["name"]) == ("stop", " " * 12)


def test_a_short_string_may_have_escapes_but_no_raw_control_character(engine):
    assert json.loads(said(engine, r'"a\n\"\\\u0007"', json_schema=SHORT).text) == 'a\n"\\\x07'
    for reply in drawn(engine, json_schema=SHORT, logit_bias=favouring(engine, "\n\t\x00\x1f", 50)):
        assert len(json.loads(reply.text)) <= 12


@pytest.mark.parametrize(
    ("schema", "text", "cause"),
    [
        ({"type": "object", "minProperties": 2}, '{"a":1,"a":2}', "same key twice"),
        (record(a={"type": "integer"}) | {"additionalProperties": True}, r'{"a":1,"\u0061":"x"}', "same key twice"),
        (record(a={"type": "number"}), '{"a":1e999}', "too large"),
    ],
)
def test_what_a_grammar_cannot_see_ends_in_an_error(engine, schema, text, cause):
    call = f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>'
    for reply in (
        said(engine, text, json_schema=schema),
        said(engine, call, tools=[{"name": "f", "parameters": schema}]),
    ):
        assert (reply.finish_reason, reply.tool_calls) == ("error", [])
        assert cause in reply.error


@pytest.mark.slow
@pytest.mark.parametrize("edge", [2**63, -(2**63) - 1, 2**53 + 4, 10**30])
@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_bound_that_no_float_holds_is_still_kept(engine, edge, kind):
    schema = {"type": kind, "minimum": -(2**63), "maximum": edge - 1 if edge > 0 else 0}
    assert said(engine, "-5", json_schema=schema).text == "-5"
    jsonschema.validate(json.loads(said(engine, str(edge), json_schema=schema).text), schema)


def test_a_stop_token_ends_only_an_answer_that_is_whole(engine):
    [stop] = engine.tokenizer.encode_plainly("5")
    [reply] = drawn(engine, 1, regex="[0-9]{3}", stop_tokens=[stop], logit_bias={stop: 50})
    assert re.fullmatch("[0-46-9]{3}", reply.text)
    assert reply.tokens[3:] == [stop]


def test_a_sample_with_no_way_on_fails_alone(engine):
    def nothing_but_the_end(logits, history):
        return logits.at[2:].set(-math.inf)

    [alone] = drawn(engine, 1, json_schema=THING)
    settings = [
        Sampling(choices=["x"], processors=[nothing_but_the_end]),
        Sampling(seed=0, max_tokens=150, json_schema=THING),
    ]
    failed, other = engine.generate(["Hi", "Hi"], settings)
    assert (failed.finish_reason, failed.tokens, other) == ("error", [], alone)
    assert "rule out every token" in failed.error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "thing"}}, "json_schema cannot be used.*thing"),
        ({"json_schema": {"type": "array", "uniqueItems": "yes"}}, "uniqueItems"),
        ({"json_schema": {"not": {}}}, "Unsatisfiable"),
        ({"json_schema": {"type": "string", "pattern": "(a"}}, "pattern is not valid"),
        ({"json_schema": {"not": {"properties": []}}}, "properties needs an object"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"not": {"$ref": "other.json"}}}, "other.json"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": record(id={"enum": [[2**53 + 1]]})}, "9007199254740993 is past"),
        ({"regex": "a\\"}, "backslash"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": [1]}, "must be a JSON Schema"),
        ({"json_schema": {"const": math.nan}}, "cannot be written as JSON"),
        ({"json_schema": {"const": "x" * constraints.MAX_SCHEMA}}, "the limit is 131072"),
        ({"json_schema": record(a={"pattern": "a" * 40_000})}, "the patterns in json_schema.*32768"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a" * 40_000}, "the limit is 32768"),
        ({"regex": ""}, "one character or more"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"choices": []}, "one string or more"),
        ({"choices": "yes"}, "must be a list"),
        ({"choices": [1]}, "each choice must be a string"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: x\nx[temperature=2]: /a+/"}, "temperature= is not supported"),
        ({"regex": "a", "choices": ["a"]}, "choices and regex each say"),
        ({"regex": "a", "tools": [ADD], "tool_choice": "add"}, "regex and tool_choice each say"),
        ({"regex": "a", "stop": "a"}, "stop cannot be used with regex"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot be used"),
        ({"regex": "a", "beams": 2}, "regex cannot be used with beams"),
    ],
    ids=lambda value: f"{value!a:.50}",
)
def test_a_constraint_that_cannot_be_kept_is_refused_before_anything_runs(engine, settings, message):
    steps = engine.stats().steps
    with pytest.raises(InputError, match=message):
        engine.generate(["Hi", "Hi"], [Sampling(), Sampling(**settings)])
    assert engine.stats().steps == steps


@pytest.mark.slow
def test_the_longest_chains_of_references_do_not_overflow_the_stack(engine):
    links = {f"{i:x}": {"$ref": f"#/$defs/{i + 1:x}"} for i in range(3800)} | {f"{3800:x}": {"const": 1}}
    rules = "start: r0\n" + "".join(f"r{i}:r{i + 1}\n" for i in range(2800)) + 'r2800: "1"'
    for settings in ({"json_schema": {"$ref": "#/$defs/0", "$defs": links}}, {"grammar": rules}):
        assert drawn(engine, 1, **settings)[0].text == "1"


def test_settings_survive_being_copied_and_keep_the_order_of_properties():
    sampling = Sampling(json_schema=record(z=SHORT, a=SHORT), tools=[ADD])
    assert dataclasses.replace(sampling) == sampling
    assert list(json.loads(sampling.json_schema)["properties"]) == ["z", "a"]


def test_a_pure_function_refuses_a_constraint(pretrained):
    with pytest.raises(InputError, match="regex needs the host"):
        samesay.decode.generate(pretrained().model, [[5]], Sampling(regex="a", seed=0))
