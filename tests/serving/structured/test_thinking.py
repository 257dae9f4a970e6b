import dataclasses
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import samesay
from samesay import InputError, Sampling
from samesay.serving.outputs.parser import ReplyParser
from samesay.serving.structured.outline import Outline, Phase, Place
from tests import tiny
from tests.serving.speculative.test_speculation import Scripted
from tests.serving.structured.helpers import HI, MARKERS, THING, said


def not_early(engine):
    """A bias, since the random model would as soon close the block a token early as end the line."""
    return dict.fromkeys(engine.tokenizer.encode_plainly("<"), -30)


@pytest.mark.parametrize(
    ("text", "reasoning", "answer", "count"),
    [
        ("<think>so é</think>\n\nyes", "so é", "yes", 5),
        (" <think>x</thin</think>y</think>", "x</thin", "y</think>", 6),
        ("<think></think>\n\n\ny", "", "\ny", 0),
        ("<think>xy</thi", "xy</thi", "", 6),
        ("no <think>x</think>", "", "no <think>x</think>", 0),
        ("<thin", "", "<thin", 0),
    ],
)
def test_reasoning_comes_back_apart_from_the_answer(engine, text, reasoning, answer, count):
    reply = said(engine, text, thinking_markers=MARKERS)
    assert (reply.reasoning, reply.text, reply.reasoning_tokens) == (reasoning, answer, count)


def test_markers_are_the_users_choice_and_a_model_without_any_is_left_alone(engine):
    reply = said(engine, "«x»y", thinking_markers=("«", "»"))
    assert (reply.reasoning, reply.text) == ("x", "y")
    assert said(engine, "<think>x</think>y").text == "<think>x</think>y"


def test_a_models_own_markers_are_used_unless_turned_off(tmp_path):
    (tiny.write(tmp_path) / "chat_template.jinja").write_text(tiny.TEMPLATE + "<think>{# </think> #}")
    with samesay.load(tmp_path, num_pages=64) as engine:
        own, off = engine.generate([HI, HI], [Sampling(seed=0, max_tokens=5, thinking_markers=x) for x in (None, ())])
        assert (own.text, own.reasoning_tokens, off.text, off.reasoning) == ("", 5, own.reasoning, "")
        assert [engine.replay(reply.record) for reply in (own, off)] == [own, off]


@pytest.mark.parametrize(("budget", "reasoning"), [(0, ""), (1, "\n"), (4, "xxx\n")])
def test_a_budget_closes_the_reasoning_on_a_new_line(engine, budget, reasoning):
    reply = said(
        engine, "<think>" + "x" * 30, thinking_markers=MARKERS, thinking_budget=budget, logit_bias=not_early(engine)
    )
    assert (reply.reasoning, reply.reasoning_tokens) == (reasoning, budget)
    assert engine.tokenizer.decode(reply.tokens).startswith(f"<think>{reasoning}</think>x")


def test_a_budget_that_is_not_reached_changes_nothing(engine):
    free, bounded = (said(engine, "<think>xy</think>z", thinking_markers=MARKERS, thinking_budget=x) for x in (None, 3))
    assert bounded.record["outcome"] == free.record["outcome"]


@pytest.mark.slow
def test_a_budget_of_3_holds_under_drafts_and_after_a_closed_block_in_the_history(start, engine):
    prompt = "<think>an old thought</think>done</s>[user]More</s>[assistant]<think>"
    free = Sampling(seed=1, max_tokens=20, thinking_markers=MARKERS, ignore_eos=True, logit_bias=not_early(engine))
    bounded = dataclasses.replace(free, thinking_budget=3)
    endless, expected = engine.generate([prompt, prompt], [free, bounded])
    assert (endless.reasoning_tokens, expected.reasoning_tokens, expected.tokens[:2]) == (20, 3, endless.tokens[:2])
    assert engine.tokenizer.decode(expected.tokens[3:]).startswith("</think>")
    for known in (endless, expected):
        drafted = start(draft=Scripted([known], 0), draft_tokens=8)
        assert drafted.generate([prompt], bounded) == [expected]
        assert drafted.stats().accepted_tokens >= 1


@pytest.mark.parametrize("prompt", ["<think>x</think>", "[user]what is <think>?</s>[assistant]"])
def test_a_marker_earlier_in_the_prompt_opens_nothing(engine, prompt):
    [reply] = engine.generate([prompt], Sampling(seed=0, max_tokens=5, thinking_markers=MARKERS, thinking_budget=1))
    assert (reply.reasoning_tokens, bool(reply.text)) == (0, True)


def test_a_schema_binds_the_answer_only(engine):
    reply = said(engine, "<think>not JSON</think>\nnor this", thinking_markers=MARKERS, json_schema=THING)
    assert (reply.reasoning, json.loads(reply.text).keys()) == ("not JSON", {"name", "ready"})
    assert said(engine, "yes", thinking_markers=MARKERS, choices=["yes"]).text == "yes"


def test_a_reply_cannot_end_inside_its_reasoning_while_it_owes_an_answer(engine):
    settings = {
        "thinking_markers": MARKERS,
        "thinking_budget": 4,
        "logit_bias": {tiny.END: 50} | not_early(engine),
        "choices": ["yes"],
    }
    [reply] = engine.generate(["<think>"], Sampling(seed=0, **settings))
    assert (reply.reasoning_tokens, reply.text, reply.finish_reason) == (4, "yes", "stop")


@pytest.mark.parametrize(("prompt", "stop"), [("<think>", "\n"), ("Hi", "<")])
def test_nor_can_a_stop_token_end_it_around_the_markers(engine, prompt, stop):
    [token] = engine.tokenizer.encode_plainly(stop)
    settings = {"stop_tokens": [token], "logit_bias": {token: 50}, "choices": ["yes"]}
    [reply] = engine.generate([prompt], Sampling(seed=0, thinking_markers=MARKERS, thinking_budget=4, **settings))
    assert (reply.text, reply.finish_reason) == ("yes", "stop")


def test_a_stop_string_is_looked_for_in_the_answer_only(engine):
    reply = said(engine, "<think>x.y</think>z.w", thinking_markers=MARKERS, stop=".")
    assert (reply.reasoning, reply.text) == ("x.y", "z")


@given(st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", "<", "</", "think>", "é", " "])), st.data())
def test_the_parts_do_not_depend_on_where_tokens_end(words, data):
    def parts(pieces):
        sorter = ReplyParser(Outline(Place(Phase.START), (b"<think>", b"</think>"), (b"<tool_call>",), True))
        found = [*map(sorter.push, pieces), sorter.flush("")]
        return "".join(x.reasoning for x in found), "".join(x.text for x in found)

    text = "".join(words)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    assert parts([text[a:b] for a, b in itertools.pairwise(cuts)]) == parts([text]) == parts(text)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"thinking_budget": 3}, "this model has none of its own"),
        ({"thinking_budget": -1, "thinking_markers": MARKERS}, "thinking_budget"),
        ({"thinking_markers": MARKERS, "choices": ["<think>", "b"]}, "starts with a marker"),
        ({"thinking_markers": "<think>"}, "two strings"),
        ({"thinking_markers": ("<a>", "")}, "two strings"),
        ({"thinking_markers": ("<a>", "x" * 65)}, "the limit is 64"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_kept_are_refused(engine, settings, message):
    with pytest.raises(InputError, match=message):
        engine.generate(["Hi"], Sampling(**settings))
