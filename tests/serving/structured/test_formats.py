"""Each format of calls, as its models write it. The control tokens are special, or only added, or spelled out."""

import functools
import json

import jsonschema
import pytest

from samesay import InputError, Sampling
from samesay.decode.constraints import parameters_of
from samesay.model.text.call_formats import CALL_FORMATS, FORMAT_NAMES
from tests import tiny
from tests.schemas import DIGIT, FLAG, SCHEMAS, SHORT, TEXT, array, record
from tests.serving.structured.helpers import ADD, NOW, THING
from tests.serving.structured.speaking import CONTROLS, HARMONY, Heard, Speaker, tokenizer_in

FIND = {"name": "find", "parameters": record(city=TEXT) | {"properties": {"city": TEXT, "days": DIGIT}}}
PARIS, ARGUMENTS = ("find", {"city": "Paris", "days": 2}), '{"city": "Paris", "days": 2}'
BOTH, ONE = [PARIS, ("now", {})], f'{{"name": "find", "arguments": {ARGUMENTS}'
NONE = '{"name": "now", "arguments": {}'
WRITTEN = {
    "hermes": f"<tool_call>\n{ONE}}}\n</tool_call>\n<tool_call>\n{NONE}}}\n</tool_call>",
    "mistral": f'[TOOL_CALLS] [{ONE}, "id": "aB3dE6gH9"}}, {NONE}}}]',
    "mistral-args": f"[TOOL_CALLS]find[CALL_ID]aB3dE6gH9[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
    "granite": f"<|tool_call|>[{ONE}}}, {NONE}}}]",
    "phi4-mini": f"<|tool_call|>[{ONE}}}, {NONE}}}]<|/tool_call|>",
    "olmo3": '<function_calls>find(city="Paris", days=2)\nnow()</function_calls>',
    "qwen3-coder": "<tool_call>\n<function=find>\n<parameter=days>\n2\n</parameter>\n<parameter=city>\nParis\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:find{city:<|"|>Paris<|"|>,days:2}<tool_call|><|tool_call>call:now{}<tool_call|>',
    "functiongemma": "<start_function_call>call:find{city:<escape>Paris<escape>,days:2}<end_function_call>"
    "<start_function_call>call:now{}<end_function_call>",
}
KEYED = "qwen3-coder", "gemma4", "olmo3"
SPELLINGS = ["special", *(pytest.param(x, marks=pytest.mark.long) for x in ("ordinary", "spelled"))]
MAYBE = {"type": "string", "nullable": True}


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    @functools.cache
    def speaker(kind):
        added = {kind: CONTROLS} if kind in ("special", "ordinary") else {}
        inner = tiny.piece_tokenizer() if kind == "pieces" else None
        return Speaker(tokenizer_in(tmp_path_factory.mktemp(kind), inner=inner, **added))

    return speaker


@pytest.fixture
def speaker(speakers):
    return speakers("special")


def offering(name, parameters):
    return {"tools": [{"name": "f", "parameters": parameters}], "tool_format": name, "tool_choice": "f"}


def said(speaker, name, parameters, arguments):
    """The arguments that come back from a call as samesay writes it."""
    heard = speaker.say(CALL_FORMATS[name].write([{"name": "f", "arguments": arguments}]), **offering(name, parameters))
    return heard and heard.calls[0][1]


@pytest.mark.parametrize("kind", SPELLINGS)
@pytest.mark.parametrize("name", WRITTEN)
def test_calls_are_allowed_and_read_as_their_models_write_them(speakers, kind, name):
    heard = speakers(kind).say(f"So: {WRITTEN[name]}", tools=[FIND, NOW], tool_format=name)
    assert heard == Heard("So: ", BOTH)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SPELLINGS)
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_what_samesay_writes_is_a_call_that_may_be_required(speakers, kind, name):
    assert said(speakers(kind), name, FIND["parameters"], PARIS[1]) == PARIS[1]
    assert speakers(kind).say("No.", **offering(name, FIND["parameters"])) is None


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "find", "parameters": ARGUMENTS}',
        '{"name":"find","parameters":ARGUMENTS}',
        '{"type": "function", "name": "find", "parameters": ARGUMENTS}',
        '<|python_tag|>{"name": "find", "parameters": ARGUMENTS}',
        '<|python_tag|>{"type": "function", "name": "find", "parameters": ARGUMENTS}',
    ],
)
def test_a_llama_call_may_have_its_tag_and_a_type(speaker, text):
    text, settings = text.replace("ARGUMENTS", ARGUMENTS), {"tools": [FIND, NOW], "tool_format": "llama"}
    assert speaker.say(text, **settings) == speaker.say(text, **settings, tool_choice="required") == Heard("", [PARIS])
    assert speaker.say(text.replace("city", "town"), **settings) is None


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Paris"}',
        '{"name": "find", "age": 3}',
        '{"type": "function", "arity": 2}',
        '{"name": "other", "parameters": {}}',
        'As in {"name": "now", "parameters": {}}',
        '{"name": "fi',
    ],
)
def test_other_json_from_llama_is_an_answer(speaker, text):
    assert speaker.say(text, tools=[FIND, NOW], tool_format="llama") == Heard(text)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (TEXT, "12", "12"),
        (TEXT, ' a "b"\\n\n<c>\n', ' a "b"\\n\n<c>\n'),
        (TEXT, "", ""),
        ({"type": "integer"}, "12", 12),
        (FLAG, "True", True),
        (FLAG, "false", False),
        (MAYBE, "null", None),
        (MAYBE, "nullify", "nullify"),
        (MAYBE, "7", "7"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({}, '{"a": [1]}', {"a": [1]}),
        (array(TEXT), '["</parameter>"]', ["</parameter>"]),
    ],
    ids=str,
)
def test_the_schema_says_what_type_a_qwen_value_is(speaker, schema, written, value):
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    [(_, arguments)] = speaker.say(text, **offering("qwen3-coder", record(x=schema))).calls
    assert json.dumps(arguments) == json.dumps({"x": value})


@pytest.mark.slow
@pytest.mark.parametrize("kind", SPELLINGS)
@pytest.mark.parametrize("name", KEYED)
def test_arguments_that_are_not_json_are_held_to_the_schema(speakers, kind, name):
    word = {"type": "string", "pattern": "^[a-f]+$|z", "maxLength": 3}
    parameters = record(a=word) | {"properties": {"a": word, "b": array(record(c=DIGIT), 1, 2), "d": {"enum": ["x"]}}}
    good = [{"a": "abc"}, {"d": "x", "b": [{"c": 1}, {"c": 2}], "a": "-z-"}]
    bad = [{}, {"a": "g"}, {"a": "abcd"}, {"a": "a", "e": 1}, {"a": "a", "d": "y"}, {"a": "a", "b": []}]
    bad += [{"a": "a", "b": [{"c": 10}]}, {"a": "a", "b": [{}]}, {"a": "a", "b": [{"c": 1}] * 3}]
    assert [said(speakers(kind), name, parameters, x) for x in good + bad] == good + [None] * len(bad)


def test_an_argument_comes_only_once(speaker):
    assert speaker.say("<|tool_call>call:add{a:1,a:1,b:2}<tool_call|>", tools=[ADD], tool_format="gemma4") is None


def test_gemmas_lists_and_objects_nest_to_any_depth(speaker):
    value = {"x": [1.5, None, {"a b": ['"{,:', True], "c": {}}, []]}
    assert said(speaker, "gemma4", {"type": "object"}, value) == value


def _cases():
    quick = {("qwen3-coder", "a to-do list"), ("gemma4", "a linked list"), ("olmo3", "a shape")}
    for name in (*KEYED, "functiongemma"):
        for about in SCHEMAS.keys() - {"odd names"}:
            marks = pytest.mark.slow if (name, about) in quick else pytest.mark.long
            yield pytest.param(name, about, marks=marks, id=f"{name}-{about}")


@pytest.mark.parametrize(("name", "about"), sorted(_cases(), key=lambda case: case.id))
def test_whatever_the_masks_allow_is_read_as_valid_arguments(speakers, name, about):
    schema = SCHEMAS[about]
    parameters = schema if "$ref" in json.dumps(schema) or about in ("a shape", "a pet") else record(x=schema)
    for seed in range(4):
        speaker = speakers("spelled" if name == "functiongemma" and about == "some fruits" else "special")
        [(_, arguments)] = speaker.babble(seed, **offering(name, parameters)).calls
        if about != "scores by name" or name in ("qwen3-coder", "olmo3"):  # maxProperties is left to the check
            jsonschema.validate(arguments, parameters)


@pytest.mark.long
@pytest.mark.parametrize("name", KEYED)
def test_an_object_may_have_more_properties_than_a_rule_has_bits(speaker, name):
    parameters = {"properties": {f"p{at}": DIGIT for at in range(2100)}, "required": ["p69"]}
    assert said(speaker, name, parameters, {"p68": 1, "p69": 2, "p0": 3}) == {"p68": 1, "p69": 2, "p0": 3}
    assert said(speaker, name, parameters, {"p68": 1}) is None


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (record(**{"a:b": DIGIT}), "f cannot be used in gemma4's format: its property 'a:b'"),
        (record(a=False), "nothing fits"),
        (record(a={"minLength": "1"}), "minLength is not valid"),
    ],
)
def test_parameters_that_a_notation_cannot_hold_are_refused(speaker, parameters, message):
    with pytest.raises(InputError, match=message):
        speaker.say("", **offering("gemma4", parameters))


@pytest.mark.long
def test_parts_that_multiply_as_they_merge_are_refused(speaker):
    parts = [{"anyOf": [{"required": [f"{x}{at}"]} for x in "ab"]} for at in range(30)]
    with pytest.raises(InputError, match="too large once its parts are merged"):
        speaker.say("", **offering("gemma4", {"allOf": parts}))


def test_an_unknown_formats_error_lists_those_that_users_can_name():
    with pytest.raises(InputError, match=f"one of {', '.join(FORMAT_NAMES)}, but is 'xml'"):
        Sampling(tools=[NOW], tool_format="xml")
    assert not any(name.endswith("-old") for name in FORMAT_NAMES)


# As transformers' get_json_schema writes `f(unit: Literal["c"] | None, at: int | list[int] | None) -> float`.
NULLABLE = record(
    unit={"type": "string", "enum": ["c"], "nullable": True}, at={"anyOf": [DIGIT, array(DIGIT)], "nullable": True}
)


@pytest.mark.parametrize("name", ["hermes", "gemma4"])
def test_a_tool_may_say_what_it_returns_and_what_is_nullable(speaker, name):
    tool = {"type": "function", "function": {"name": "f", "parameters": NULLABLE, "return": {"type": "number"}}}
    assert json.loads(Sampling(tools=[tool]).tools[0]) == tool
    for arguments in ({"unit": None, "at": None}, {"unit": "c", "at": [1]}):
        assert said(speaker, name, NULLABLE, arguments) == arguments


@pytest.mark.parametrize("part", [{"const": 1}, {"$ref": "#/$defs/a"}, {"allOf": [DIGIT]}, {"type": ["integer"]}])
def test_nullable_adds_null_and_nothing_else(part):
    schema = parameters_of({"parameters": record(x=part | {"nullable": True}) | {"$defs": {"a": DIGIT}}})
    fits = jsonschema.Draft202012Validator(schema).is_valid
    assert [fits({"x": x}) for x in (None, 1, "a")] == [True, True, False]


@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"choices": ["the", "a"]}, "the"),
        ({"regex": "a+"}, "aa"),
        ({"json_schema": FLAG}, "true"),
        ({"grammar": 'start: "a" "b"\n%ignore " "'}, "a b"),
        ({"choices": ["the"], "thinking_markers": ("<a>", "</a>")}, "the"),
    ],
    ids=str,
)
def test_a_sentencepiece_answer_may_start_with_its_space(speakers, constraint, answer):
    speaker = speakers("pieces")
    assert speaker.tokenizer.token_bytes(301)[speaker.tokenizer.encode_plainly(answer)[0]].startswith(b" ")
    assert speaker.say(answer, **constraint) == Heard(answer)
    assert speaker.say(f" {answer}", **constraint) is None
    assert speaker.say(answer, **constraint, leading_space=False) is None


def test_and_so_may_a_call_that_is_required(speakers):
    assert said(speakers("pieces"), "hermes", record(a=SHORT), {"a": "the"}) == {"a": "the"}


def test_a_space_that_the_constraint_allows_is_the_answers_own(speakers):
    assert speakers("pieces").say("the", choices=[" the", "a"]) == Heard(" the")


def test_other_tokenizers_get_the_space_only_if_asked(speaker):
    assert speaker.say(" the", choices=["the"]) is None
    assert speaker.say(" the", choices=["the"], leading_space=True) == Heard("the")
    with pytest.raises(InputError, match="leading_space does nothing without a constraint"):
        Sampling(leading_space=True)


def test_a_begun_answer_gets_no_space_that_its_text_would_lack(speakers):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}]
    assert speakers("pieces").say("the", chat, choices=["the"], continue_final_message=True) is None


ANALYSIS, NEXT, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
CALL = f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ARGUMENTS}"
TOOLS = {"tools": [FIND, NOW], "tool_format": "harmony"}


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    return Speaker(tokenizer_in(tmp_path_factory.mktemp("harmony"), special=HARMONY))


@pytest.mark.parametrize(
    ("text", "settings", "heard"),
    [
        (f"{THOUGHT}{FINAL}\nYes.", {}, Heard("\nYes.", [], "Hm.")),
        (f"{FINAL}Go to=it", TOOLS, Heard("Go to=it")),
        (f"{THOUGHT}{THOUGHT}<|channel|>fin", {}, Heard("", [], "Hm.Hm.")),
        (f"{ANALYSIS}Hm.<|end|>", {}, Heard("", [], "Hm.")),
        (THOUGHT + CALL, TOOLS, Heard("", [PARIS], "Hm.")),
        (THOUGHT + CALL, TOOLS | {"tool_choice": "required"}, Heard("", [PARIS], "Hm.")),
        (THOUGHT + CALL, TOOLS | {"json_schema": FLAG}, Heard("", [PARIS], "Hm.")),
        (" to=functions.now<|channel|>commentary json<|message|>{}", TOOLS, Heard("", [("now", {})])),
        (f"{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}{CALL}", TOOLS, Heard("Wait.", [PARIS], "Hm.")),
        (f"{THOUGHT}{FINAL}No.", TOOLS | {"tool_choice": "none"}, Heard("No.", [], "Hm.")),
        (f"{THOUGHT}{FINAL}No.", TOOLS | {"tool_choice": "required"}, None),
        (f"{THOUGHT}{FINAL}true", {"json_schema": FLAG}, Heard("true", [], "Hm.")),
        ("<|channel|>final <|constrain|>json<|message|>true", {"json_schema": FLAG}, Heard("true")),
        (f"{THOUGHT}true", {"json_schema": FLAG}, None),
        (f"{THOUGHT}{FINAL}yes", {"json_schema": FLAG}, None),
        (f"{ANALYSIS}Hm\n{NEXT}{FINAL}Yes.", {"thinking_budget": 3}, Heard("Yes.", [], "Hm\n")),
        (f"{THOUGHT}{FINAL}Yes.", {"thinking_budget": 2}, None),
    ],
    ids=str,
)
def test_harmonys_channels_are_reasoning_answer_and_calls(harmony, text, settings, heard):
    assert harmony.say(text, "<|start|>assistant", **settings) == heard


def test_a_prompt_may_end_in_any_of_harmonys_channels(harmony):
    asked = f"<|start|>assistant{FINAL}a<|end|><|start|>user<|message|>b{NEXT}"
    assert harmony.say(f"{FINAL}true", asked, json_schema=FLAG) == Heard("true")
    assert harmony.say(f"m.{NEXT}{FINAL}true", f"{asked}{ANALYSIS}H", json_schema=FLAG) == Heard("true", [], "m.")
    assert harmony.say("true", asked + THOUGHT + FINAL, json_schema=FLAG) == Heard("true")


def test_whatever_the_masks_allow_in_harmony_is_an_answer_or_a_call(harmony):
    for seed in range(6):
        heard = harmony.babble(seed, tools=[ADD], tool_format="harmony", json_schema=THING, thinking_budget=3)
        value, schema = (heard.calls[0][1], ADD["parameters"]) if heard.calls else (json.loads(heard.text), THING)
        jsonschema.validate(value, schema)


@pytest.mark.parametrize("settings", [TOOLS | {"thinking_markers": ()}, {"regex": "a", "leading_space": True}])
def test_what_cannot_go_with_harmony_is_refused(harmony, settings):
    with pytest.raises(InputError, match="thinking_markers"):
        harmony.say("", **settings)


@pytest.mark.slow
def test_gemma_4_thinks_in_a_channel(tmp_path):
    speaker = Speaker(tokenizer_in(tmp_path, special=[*CONTROLS, "<|channel>", "<channel|>"]))
    thought, calls = "<|channel>thought\nHm.\n<channel|>", {"tools": [FIND, NOW], "tool_format": "gemma4"}
    assert speaker.say(thought + WRITTEN["gemma4"], **calls) == Heard("", BOTH, "\nHm.\n")
    assert speaker.say("Hm.<channel|>true", "<|channel>thought\n", json_schema=FLAG) == Heard("true", [], "Hm.")
    assert speaker.say("Yes.", thought) == Heard("Yes.")
