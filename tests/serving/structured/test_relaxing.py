"""Schemas that llguidance refuses: the grammar allows what is valid, and rules out what it can of the rest."""

import json

import jsonschema
import pytest

from samesay import InputError, Sampling
from samesay.serving.structured import fitting, matching
from samesay.serving.structured.schemas import patterns
from samesay.serving.structured.state import GrammarCompiler, GrammarState
from samesay.serving.structured.vocabulary import allows
from tests import tiny
from tests.schemas import DIGIT, SCHEMAS, TEXT, record

OPTIONAL = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT, "c": DIGIT}}
KINDS = {"type": "object", "properties": {"k": {"enum": ["x", "xy", "z"]}, "a": DIGIT, "b": DIGIT}, "required": ["k"]}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
UNIQUE = {"type": "array", "uniqueItems": True}
A, B, AB, ABC = {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "c": 1}
TREE = {"type": "object", "properties": {"a": {"allOf": [{"$ref": "#"}, {"required": ["b"]}]}, "b": DIGIT}}

# A schema, values that fit it, values that the grammar rules out, and values that only the check does.
CASES = {
    "oneOf of required": (OPTIONAL | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [A, B], [{}, AB], []),
    "oneOf of ranges": ({"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6], [3, 5], []),
    "oneOf of multiples": ({"type": "integer", "oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, [2, 9], [5], [6]),
    "not a type": ({"not": {"type": "string"}}, [1, None, {}], ["a"], []),
    "not these": (
        {"not": {"enum": ["a", "ab", "", 2, None]}},
        ["b", "abc", "ac", 3, True],
        ["a", "ab", "", 2, None],
        [],
    ),
    "not both": (OPTIONAL | {"not": {"required": ["a", "b"]}}, [{}, A, B], [AB], []),
    "not a pattern": (TEXT | {"not": {"pattern": "a"}}, ["b"], [1], ["a"]),
    "not short": (TEXT | {"not": {"maxLength": 1}}, ["ab"], ["a"], []),
    "if": (
        KINDS | {"if": {"properties": {"k": {"const": "x"}}}, "then": {"required": ["a"]}, "else": {"required": ["b"]}},
        [{"k": "x"} | A, {"k": "xy"} | B],
        [{"k": "x"} | B, {"k": "z"} | A],
        [],
    ),
    "dependencies": (DRAFT_4 | OPTIONAL | {"dependencies": {"a": ["b"], "c": {"required": ["a"]}}}, [B, ABC], [A], []),
    "dependentRequired": (OPTIONAL | {"dependentRequired": {"b": ["a"]}}, [A, AB], [B], []),
    "unique of a few": (UNIQUE | {"items": {"enum": [1, 2, 3]}, "minItems": 1}, [[3, 1]], [[], [1, 1]], []),
    "unique of many": (UNIQUE | {"items": DIGIT}, [[3, 1]], [["a"]], [[1, 1]]),
    "contains": ({"type": "array", "contains": {"const": 1}}, [[2, 1]], [[]], [[2]]),
    "names listed": ({"propertyNames": {"enum": ["a"]}, "additionalProperties": DIGIT}, [A], [B, {"a": "x"}], []),
    "names by pattern": (OPTIONAL | {"propertyNames": {"pattern": "^[ab]$"}}, [AB], [ABC], []),
    "any names by pattern": ({"propertyNames": {"pattern": "^a+$"}}, [A], [B], []),
    "names by length": ({"propertyNames": {"maxLength": 1}}, [A], [{"ab": 1}], []),
    "counted properties": (OPTIONAL | {"minProperties": 2, "maxProperties": 2}, [AB], [A], [ABC]),
    "patterns that overlap": ({"patternProperties": {"a": DIGIT, "b": TEXT}}, [A], [{"a": None}], [B]),
    "unevaluated": ({"properties": {"a": DIGIT}, "unevaluatedProperties": False}, [A], [AB], []),
    "an unknown format": (TEXT | {"format": "colour", "maxLength": 3}, ["red"], ["green"], []),
    "a format with a shape": (TEXT | {"format": "uri-reference"}, ["../a?b#c", "http://a:1/b", "a:b"], ["a b"], []),
    "a pointer": (TEXT | {"format": "json-pointer"}, ["", "/a~0"], ["a", "/~"], []),
    "look-around": (TEXT | {"pattern": r"^(?!0)(?=.*(1|2))\d+\b$"}, ["31"], ["a"], ["01", "3"]),
    "a back-reference": (TEXT | {"pattern": r"^(.)\1$"}, ["aa"], [1], ["ab"]),
    "bare braces": (TEXT | {"pattern": "^{a}$"}, ["{a}"], ["a"], []),
    "recursion in a merge": (TREE, [{"a": B}], [{"b": "x"}], [{"a": {}}]),
    "a definition that nothing fits": (
        {"properties": {"a": {"$ref": "#/$defs/no"}, "b": DIGIT}, "$defs": {"no": {"not": {}}}},
        [B],
        [A],
        [],
    ),
    "draft 4's spellings": (
        DRAFT_4 | UNIQUE | {"items": [{"maximum": 2, "exclusiveMaximum": True}, DIGIT], "additionalItems": False},
        [[1, 2]],
        [[2], [1, 2, 3]],
        [[1, 1]],
    ),
    "references by id and anchor": (
        UNIQUE
        | {"$id": "urn:x", "prefixItems": [{"$ref": "#it"}, {"$ref": "#/$defs/a~1%20"}, {"$ref": "urn:y"}]}
        | {"$defs": {"a/ ": DIGIT | {"$anchor": "it"}, "b": TEXT | {"$id": "urn:y"}}},
        [[1, 2, "a"]],
        [["a"], [1, "a"], [1, 2, 3]],
        [[1, 1]],
    ),
}


@pytest.fixture(scope="module")
def compiler(pretrained):
    return GrammarCompiler(pretrained().tokenizer, tiny.CONFIG["vocab_size"], [tiny.END])


def fate(compiler, schema, value):
    """What stops a reply from being this value: "grammar", "check" or nothing."""
    rules, text = compiler.rules(Sampling(json_schema=schema), None), json.dumps(value, ensure_ascii=False)
    state = GrammarState(rules)
    for token in rules.vocabulary.spell(text.encode(), special=False):
        if not allows(state.allowed(), token):
            return "grammar"
        state.add(token)
    if not allows(state.allowed(), tiny.END):
        return "grammar"
    return rules.checker.flaw_in_answer(text) and "check"


@pytest.mark.parametrize("name", CASES)
def test_the_grammar_enforces_what_it_can_and_the_check_does_the_rest(compiler, name):
    schema, valid, *invalid = CASES[name]
    for expected, values in zip((None, "grammar", "check"), (valid, *invalid), strict=True):
        assert [fate(compiler, schema, value) for value in values] == [expected] * len(values)
    if "format" not in schema:
        oracle = jsonschema.validators.validator_for(schema)(schema)
        assert all(map(oracle.is_valid, valid))
        assert not any(oracle.is_valid(value) for values in invalid for value in values)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (TEXT | {"pattern": r"^\p{L}+$"}, "é"),
        (TEXT | {"pattern": r"^[\w-.]+$"}, "a-."),
        (TEXT | {"pattern": "^[[:alpha:]-_[:punct:]]+$"}, "aZ-{"),
        ({"type": "number", "multipleOf": 0.01}, 19.99),
        ({"type": "array", "items": [DIGIT], "title": 5}, [1]),
        (DRAFT_4 | DIGIT | {"if": True, "then": False}, 1),
    ],
    ids=str,
)
def test_the_check_reads_a_schema_as_the_grammar_does(compiler, schema, value):
    assert fate(compiler, schema, value) is None


def test_a_date_has_to_be_in_the_calendar(compiler):
    fates = [fate(compiler, TEXT | {"format": "date"}, f"{year}-02-29") for year in (2023, 2024)]
    assert fates == ["check", None]


def test_a_schema_that_only_the_grammar_takes_is_refused_and_never_left_unchecked(compiler):
    date = TEXT | {"format": "date"}
    malformed = record(day=date | {"minItems": -1})
    tools = [{"name": "f", "parameters": malformed}, {"name": "relaxed", "parameters": record(once=UNIQUE)}]
    for settings in ({"json_schema": malformed}, {"tools": tools, "tool_format": "hermes"}):
        with pytest.raises(InputError, match="cannot be used: its minItems is not valid"):
            compiler.rules(Sampling(**settings), None)
    assert fate(compiler, date | {"items": []}, "2023-02-29") == "check"


def test_only_a_complaint_relaxes_a_schema_and_only_once(compiler, monkeypatch):
    asked, asker = [], matching.Grammars.asker
    monkeypatch.setattr(matching.Grammars, "asker", lambda self: asked.append(1) or asker(self))
    for schema in SCHEMAS.values():
        compiler.rules(Sampling(json_schema=schema), None)
    with pytest.raises(InputError, match="forces too long"):
        compiler.rules(Sampling(json_schema={"const": "a" * 9000}), None)
    assert asked == []
    for _ in range(2):
        compiler.rules(Sampling(json_schema=record(once=UNIQUE)), None)
    assert asked == [1]


def wide(count):
    return {"type": "object", "properties": {f"f{i}": {"type": "integer"} for i in range(count)}}


@pytest.mark.parametrize("count", [600, pytest.param(2500, marks=pytest.mark.slow)])
def test_an_object_may_have_many_optional_properties(compiler, count, monkeypatch):
    monkeypatch.setattr(matching, "COMPILE_SECONDS", 600)
    monkeypatch.setattr(matching, "TOKEN_SECONDS", 600)
    assert fate(compiler, wide(count), {"f0": 1, f"f{count - 1}": 2}) is None


def test_too_many_optional_properties_are_refused_before_any_work(compiler):
    schema = wide(fitting.MAX_OPTIONAL + 1)
    for settings in ({"json_schema": schema}, {"tools": [{"name": "f", "parameters": schema}], "tool_format": "llama"}):
        with pytest.raises(InputError, match="3001 optional properties in a row, and the limit is 3000"):
            compiler.rules(Sampling(**settings), None)


@pytest.mark.parametrize(
    ("pattern", "loose"),
    [(r"^(?!^[-+.]*$)\d+$", r"^\d+$"), (r"a(?<=[)(]\))?(b)", "a(?:)?(b)"), (r"[(?=]\(?=", r"[(?=]\(?=")],
)
def test_look_around_is_taken_out_whole(pattern, loose):
    assert patterns.without_look_around(pattern) == loose
