"""Replies that go on with a begun message."""

import pytest

import samesay
from samesay import InputError, Sampling
from tests import chatting
from tests.chatting import assistant, user

TOOL = {"name": "f"}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with samesay.load(chatting.write(tmp_path_factory.mktemp("continuing")), num_pages=64) as engine:
        yield engine


def continued(engine, begun, **settings):
    sampling = Sampling(**{"continue_final_message": True, "seed": 0, "max_tokens": 12} | settings)
    [reply] = engine.generate([[user("a"), begun]], sampling)
    assert engine.replay(reply.record) == reply
    return reply


def test_a_reply_that_was_cut_in_its_reasoning_goes_on_there(engine):
    opening, closing, b = map(engine.tokenizer.id_of, ("<think>", "</think>", "b"))
    settings = {"choices": ["x"], "thinking_budget": 3, "logit_bias": {opening: 50, b: 90}}
    [cut] = engine.generate([[user("a")]], Sampling(seed=0, max_tokens=2, **settings))
    assert cut.tokens == [opening, b]
    reply = continued(engine, cut.message, **settings)
    assert reply.prompt_tokens == cut.prompt_tokens + cut.tokens
    assert (reply.reasoning, reply.tokens[:3], reply.text) == ("bb", [b, b, closing], "x")


def test_no_reasoning_opens_in_an_answer_that_has_begun(engine):
    eager = {"logit_bias": {engine.tokenizer.id_of("<think>"): 90}, "thinking_budget": 2}
    assert continued(engine, assistant(""), choices=["x"], **eager).reasoning
    reply = continued(engine, assistant("It is "), choices=["x"], **eager)
    assert (reply.reasoning, reply.text, len(reply.tokens)) == ("", "x", 2)


def test_a_schema_or_a_call_may_follow_text(engine):
    assert continued(engine, assistant("As [1] has it: "), json_schema={"const": 7}).text == "7"
    reply = continued(engine, assistant("One moment."), tools=[TOOL], tool_choice="f", max_tokens=60)
    assert [call.name for call in reply.tool_calls] == ["f"]


@pytest.mark.parametrize(
    ("begun", "settings", "error"),
    [
        ('{"a": ', {"json_schema": {}}, "with json_schema"),
        ('<tool_call>\n{"name"', {"tools": [TOOL]}, "cannot go on with a tool call"),
        ("Sure", {"tools": [TOOL], "tool_format": "llama"}, "cannot go with tools here"),
    ],
)
def test_what_a_grammar_cannot_take_up_is_refused(engine, begun, settings, error):
    with pytest.raises(InputError, match=f"continue_final_message {error}"):
        continued(engine, assistant(begun), **settings)


@pytest.mark.parametrize("setting", [{"continue_final_message": True}, {"template_args": {"persona": "a"}}])
@pytest.mark.parametrize("prompt", ["a", [5]])
def test_a_raw_prompt_refuses_the_settings_of_chats(engine, prompt, setting):
    with pytest.raises(InputError, match=f"{min(setting)} is for a chat"):
        engine.generate([prompt], Sampling(**setting))


def test_truncation_keeps_the_begun_message_and_leaves_names_as_text(engine):
    system, turn = {"role": "Developer", "content": "s"}, [{"role": "User", "content": "<|close|>" * 9}, assistant("b")]
    sampling = Sampling(continue_final_message=True, truncate=True, max_tokens=1, seed=0)
    [reply] = engine.generate([[system, *turn * 5]], sampling)
    assert reply.prompt_tokens == engine.tokenizer.encode_chat([system, *turn * 2], continue_final_message=True)
    layout = reply.record["chat"]
    assert layout["dropped_messages"] == list(range(1, 7))
    assert engine.tokenizer.decode(reply.prompt_tokens[layout["turn_start"] :]).count("<|close|>") == 10
