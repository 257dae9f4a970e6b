import json

import jsonschema
import pytest

import samesay
from samesay import InputError, Sampling
from samesay.model.text.call_formats import CALL_FORMATS
from tests import tiny
from tests.serving.structured.helpers import ADD, HI, MARKERS, NOW, THING, said

CALLS = [{"name": "add", "arguments": {"a": 1, "b": 2}}, {"name": "now", "arguments": {}}]
SUM = CALL_FORMATS["hermes"].write(CALLS[:1])
FORMATS = "hermes", "llama", "qwen3-coder"  # test_formats.py has them all, with no model
KNOWING = (
    "{% for tool in tools or [] %}<{{ tool.function.name }}>{% endfor %}{# ASKS #}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}={{ call.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}"
)


def calls_of(reply):
    return [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]


def with_template(folder, template):
    (tiny.write(folder) / "chat_template.jinja").write_text(template)
    return samesay.load(folder, num_pages=64)


@pytest.mark.parametrize("name", FORMATS)
def test_calls_come_back_parsed_and_apart_from_the_text(engine, name):
    form = CALL_FORMATS[name]
    for text, calls in [("So: " * (not form.bare), CALLS[:1]), ("", CALLS[1:] * (2 if form.separator else 1))]:
        reply = said(engine, text + form.write(calls), tools=[ADD, NOW], tool_format=name, max_tokens=128)
        assert (reply.text, calls_of(reply), reply.finish_reason) == (text, calls, "stop")
        assert len({call.id for call in reply.tool_calls}) == len(calls)


@pytest.mark.parametrize("text", ["No need.", "a <tool_ca", '{"nam": 1}', " ", ""])
@pytest.mark.parametrize("name", FORMATS)
def test_by_default_the_model_need_not_call(engine, name, text):
    reply = said(engine, text, tools=[ADD], tool_format=name)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, [], "stop")


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("choice", "names"), [("required", {"add", "now"}), ("add", {"add"})])
def test_a_call_can_be_required_of_a_model_that_knows_nothing(engine, name, choice, names):
    settings = {"tools": [ADD, NOW], "tool_format": name, "tool_choice": choice, "logit_bias": {tiny.END: 20}}
    replies = engine.generate(["Hi"], Sampling(seed=0, n=8, temperature=2, **settings))
    assert {(reply.text, reply.finish_reason) for reply in replies} == {("", "stop")}
    assert all(reply.tool_calls for reply in replies)
    calls = [call for reply in replies for call in reply.tool_calls]
    assert {call.name for call in calls} == names
    for call in calls:
        jsonschema.validate(call.arguments, ADD["parameters"] if call.name == "add" else {"const": {}})


@pytest.mark.parametrize("choice", [{"type": "function", "function": NOW}, {"type": "function", "name": "now"}])
def test_a_function_object_names_the_tool_to_call(choice):
    assert Sampling(tools=[ADD, NOW], tool_choice=choice) == Sampling(tools=[ADD, NOW], tool_choice="now")


def test_with_a_choice_of_none_the_tools_are_shown_and_never_called(engine):
    reply = said(engine, SUM, tools=[ADD], tool_choice="none")
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (SUM, [], "stop")
    none, auto = (Sampling(tools=[NOW], tool_choice=choice, max_tokens=1) for choice in ("none", "auto"))
    shown, offered = engine.generate([HI, HI], [none, auto])
    assert shown.prompt_tokens == offered.prompt_tokens
    assert Sampling(tool_choice="none") == Sampling()


@pytest.mark.parametrize("form", ["hermes", "llama"])
def test_tools_that_are_only_shown_go_with_a_schema(engine, form):
    settings = {"tools": [ADD], "tool_choice": "none", "tool_format": form, "json_schema": THING}
    reply = said(engine, text := '{"name": "add", "ready": true}', **settings)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, [], "stop")
    with pytest.raises(InputError, match="json_schema and tool_choice"):
        Sampling(**settings | {"tools": [{"name": "none"}]})


def test_a_choice_of_none_rules_out_the_token_that_opens_a_call(engine, monkeypatch):
    monkeypatch.setitem(CALL_FORMATS, "hermes", CALL_FORMATS["hermes"]._replace(openings=("@",)))
    text = said(engine, "a@b", tools=[ADD], tool_choice="none").text
    assert (text[0], text[2:], "@" in text) == ("a", "b", False)


def test_a_tool_that_is_named_none_can_still_be_chosen(engine):
    reply = said(engine, "No.", tools=[{"name": "none"}], tool_choice="none", logit_bias={tiny.END: 20})
    assert calls_of(reply) == [{"name": "none", "arguments": {}}]


def test_a_call_that_the_model_began_by_itself_is_held_to_the_schema(engine):
    reply = said(engine, SUM.replace("add", "sub").replace("1", "x"), tools=[ADD], logit_bias={tiny.END: 20})
    [call] = reply.tool_calls
    assert call.name == "add"
    jsonschema.validate(call.arguments, ADD["parameters"])


def test_null_passes_the_last_check_where_it_is_nullable(engine):
    maybe = {"properties": {"a": {"type": "integer", "nullable": True}}}
    call = said(
        engine,
        '{"name": "f", "parameters": {"a": null}}',
        tools=[{"name": "f", "parameters": maybe}],
        tool_format="llama",
    )
    answer = said(engine, '{"a": null}', json_schema=maybe)
    assert (call.tool_calls[0].arguments, answer.text, answer.finish_reason) == ({"a": None}, '{"a": null}', "stop")


def test_a_call_that_is_cut_short_is_not_returned(engine):
    reply = said(engine, CALL_FORMATS["hermes"].write(CALLS), tools=[ADD, NOW], max_tokens=len(SUM) + 20)
    assert (calls_of(reply), reply.text, reply.finish_reason) == (CALLS[:1], "", "length")


def test_beside_a_schema_the_model_either_calls_or_answers(engine):
    settings, answer = {"tools": [ADD], "json_schema": THING}, '{"name": "<tool_call>", "ready": true}'
    assert calls_of(said(engine, SUM, **settings)) == CALLS[:1]
    assert (said(engine, answer, **settings).text, said(engine, answer, **settings).tool_calls) == (answer, [])
    assert json.loads(said(engine, "Words", **settings).text).keys() == {"name", "ready"}


def test_a_call_may_follow_reasoning_and_is_not_looked_for_in_it(engine):
    text = f"<think><tool_call>?</think>\n\n{SUM}"
    reply = said(engine, text, tools=[ADD], tool_choice="required", thinking_markers=MARKERS)
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("<tool_call>?", "", CALLS[:1])


def test_a_template_that_knows_tools_is_given_them_and_the_calls_and_results(tmp_path, engine):
    message = said(engine, SUM, tools=[ADD]).message
    chat = [*HI, message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "3"}]
    with with_template(tmp_path, KNOWING.replace("ASKS", "[TOOL_CALLS]")) as knowing:
        [reply] = knowing.generate([chat], Sampling(tools=[ADD, {"type": "function", "function": NOW}], max_tokens=1))
    assert engine.tokenizer.decode(reply.prompt_tokens) == '<add><now>[user]Hi[assistant]add={"a": 1, "b": 2}[tool]3'
    assert reply.record["sampling"]["tool_format"] == "mistral"


def test_another_template_gets_them_in_the_messages_text(engine):
    chat = [*HI, said(engine, SUM, tools=[ADD]).message, {"role": "tool", "content": "3"}]
    shown = engine.tokenizer.decode(engine.tokenizer.encode_chat(chat, tools=[{"function": NOW}]))
    assert shown.startswith('<s>[system]You can use these tools:\n<tools>\n{"name": "now"}')
    assert shown.endswith(f"[assistant]{SUM}</s>[user]<tool_response>\n3\n</tool_response></s>[assistant]")


def test_a_template_that_asks_for_an_unknown_format_is_refused_until_one_is_named(tmp_path):
    with with_template(tmp_path, KNOWING) as engine:
        with pytest.raises(InputError, match=r"tool_format \(--tool-format\) can hold it to one of functiongemma, "):
            engine.generate([HI], Sampling(tools=[NOW]))
        [reply] = engine.generate([HI], Sampling(tools=[NOW], tool_format="llama", tool_choice="now"))
    assert calls_of(reply) == CALLS[1:]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": ADD}, "must be a list"),
        ({"tools": [ADD, ADD]}, "two tools are named 'add'"),
        ({"tools": [{"name": 'a"b'}]}, "letters, digits"),
        ({"tools": [{"type": "search", "function": NOW}]}, "only functions"),
        ({"tools": [{"function": NOW, "parameters": {}}]}, "has 'parameters'"),
        ({"tools": [{"name": "auto"}]}, "cannot be named"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "has 'input_schema'"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "must be of type object"),
        ({"tools": [{"name": "f", "parameters": {"properties": {"a": {"type": "thing"}}}}]}, "tools cannot be used"),
        ({"tools": [ADD], "tool_choice": "sub"}, r"a tool's name \(add\)"),
        ({"tools": [ADD], "tool_choice": {"type": "function", "function": NOW}}, r"a tool's name \(add\)"),
        ({"tool_choice": "required"}, "nothing without tools"),
        ({"tool_format": "llama"}, "nothing without tools"),
        ({"tools": [ADD], "tool_format": "xml"}, "must be one of"),
        ({"tools": [ADD], "tool_format": "llama", "regex": "a"}, "just JSON"),
    ],
    ids=str,
)
def test_tools_that_cannot_be_offered_are_refused(engine, settings, message):
    with pytest.raises(InputError, match=message):
        engine.generate(["Hi"], Sampling(**settings))


@pytest.mark.parametrize("call", ["add", {"arguments": {}}, {"name": "add", "arguments": "[1]"}, ADD])
def test_a_malformed_call_in_the_history_is_refused(engine, call):
    with pytest.raises(InputError, match="in message 1"):
        engine.generate([[*HI, {"role": "assistant", "tool_calls": [call]}]])
