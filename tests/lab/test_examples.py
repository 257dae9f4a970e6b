"""Rows of data as tokens, and which of those count."""

import itertools
import shutil
from types import SimpleNamespace

import pytest

from samesay import InputError, Sampling
from samesay.cache.spec import Spec
from samesay.model.text.chat import Template
from samesay.serving.config import EngineConfig
from samesay.serving.inputs.processor import InputProcessor
from tests import chatting, tiny
from tests.chatting import assistant, calling, user
from tests.lab.training_data import CHAT, counted_text, examples_in, write_rows

TOOLS = [{"name": "f", "description": None, "parameters": {"type": "object"}}]
CALLS = [user("Q1"), calling({"x": 1}), {"role": "tool", "content": "T"}, assistant("A1"), user("Q2"), assistant("A2")]
# As Mistral's: the tools stand before the last question, and a call's content is left out.
MOVING = """{% set last = messages | selectattr('role', '==', 'user') | list | last %}
{%- for m in messages %}{{ tools | tojson if tools and m == last and loop.last }}
{%- if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls[0].function | tojson }}</s>
{%- elif m.role == 'assistant' %}{{ m.content }}</s>{% else %}[{{ m.content }}]{% endif %}{% endfor %}"""
# As DeepSeek's: the prompt opens the reasoning, and a finished turn has none.
OPENING = """{% for m in messages %}<|open|>{{ m.content.split('</think>')[-1] }}<|close|>{% endfor %}
{{- '<|open|><think>\\n' if add_generation_prompt }}"""


@pytest.fixture
def counted(folder, tmp_path):
    def counted(rows, most=64, source=folder):
        return counted_text(examples_in(write_rows(tmp_path / "data.jsonl", rows), source, most), source)

    return counted


def served(model, messages, settings):
    """The tokens that an engine makes of a chat."""
    rules = SimpleNamespace(rules=lambda *_: None)
    config = EngineConfig().resolve(2000, 125, (Spec(),))
    inputs = InputProcessor(chatting.read(model), 400, [], config, int, rules, (2, 72))
    return list(inputs.request(messages, Sampling(**settings)).tokens)


def prompts_of(examples):
    """The tokens before each run of those that count."""
    starts = ((x, i) for x in examples for i, pair in enumerate(itertools.pairwise(x.counted), 1) if pair == (0, 1))
    return [example.tokens[:start] for example, start in starts]


@pytest.mark.parametrize(
    ("template", "settings", "call"),
    [
        (tiny.TEMPLATE, {}, '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'),
        (tiny.TEMPLATE, {"tool_format": "llama"}, '{"name": "f", "parameters": {"x": 1}}'),
        (chatting.TEMPLATE, {}, '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'),
        (chatting.TEMPLATE, {"template_args": {"enable_thinking": False}}, "<tool_call>{"),
        (MOVING, {}, '[TOOL_CALLS]{"name": "f", "arguments": {"x": 1}}'),
    ],
    ids=["no place for tools", "another format", "a place", "a prompt that closes the reasoning", "tools that move"],
)
def test_each_answer_follows_the_prompt_that_serving_makes_tools_and_all(tmp_path, template, settings, call):
    model, settings = chatting.write(tmp_path / "model", template), {"tools": TOOLS, **settings}
    examples = examples_in(write_rows(tmp_path / "data.jsonl", [{"messages": CALLS, **settings}]), model, 2000)
    assert prompts_of(examples) == [served(model, CALLS[:index], settings) for index in (1, 3, 5)]
    assert '"parameters": {"type": "object"}' in chatting.read(model).decode(examples[0].tokens)
    text, end = "".join(counted_text(examples, model)), "<|close|>" if template == chatting.TEMPLATE else "</s>"
    assert (text[: len(call)], text.split(end)[1:]) == (call, ["A1", "A2", ""])


@pytest.mark.parametrize(
    ("answer", "learned"),
    [
        (assistant("<think>\nR</think>A"), "R</think>A"),
        (assistant("A", reasoning_content="R"), "R</think>A"),
        (assistant("A"), "</think>A"),
    ],
)
def test_reasoning_that_the_prompt_opens_is_learned_although_the_template_drops_it(tmp_path, answer, learned):
    model = chatting.write(tmp_path / "model", OPENING)
    examples = examples_in(write_rows(tmp_path / "data.jsonl", [{"messages": [user("Q"), answer]}]), model)
    assert prompts_of(examples) == [served(model, [user("Q")], {})]
    assert counted_text(examples, model) == [f"{learned}<|close|>"]


def test_a_prompts_last_token_may_merge_with_the_answers_first(counted, folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "spaced")
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("]", "] "))
    assert counted([{"messages": [user("Q"), assistant("the")]}], source=source) == [" the</s>"]


def test_calls_need_their_tools_where_those_choose_the_template(counted, folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "two")
    named = [{"name": "default", "template": tiny.TEMPLATE}, {"name": "tool_use", "template": f"!{tiny.TEMPLATE}"}]
    tiny.write_json(source / "tokenizer_config.json", {"eos_token": "</s>", "chat_template": named})
    with pytest.raises(InputError, match="a chat with calls needs its tools"):
        counted([{"messages": CALLS}], 2000, source)
    assert counted([{"messages": CALLS, "sampling": {"tools": TOOLS}}], 2000, source)[0].endswith("A1</s>A2</s>")


@pytest.mark.parametrize(
    "content",
    [
        "m.content",
        "m.content if loop.last or m.role == 'user' else '.'",
        "m.content ~ '#' * loop.index * (m.role == 'user')",
    ],
    ids=["plain", "forgetful", "numbering"],
)
def test_a_turn_of_weight_0_is_context_but_is_left_out_of_the_loss(folder, tmp_path, content):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("m.content", f"({content}) ~ m.weight"))
    chat = [*CHAT, user("Q3"), assistant("A3")]
    weighted = [x | {"weight": weight} for x, weight in zip(chat, [None, 0, 0, 1, None, 0.0], strict=True)]
    examples = examples_in(write_rows(tmp_path / "data.jsonl", [{"messages": weighted}]), model)
    assert (prompts_of(examples), counted_text(examples, model)) == ([served(model, chat[:3], {})], ["A2</s>"])


def test_what_would_have_no_effect_is_pointed_out_once(counted, caplog):
    rows = [{"messages": CHAT, "functions": TOOLS, "system": "", "id": 1}] * 2 + [{"text": "a", "tools": TOOLS}]
    counted([*rows, {"messages": [*CHAT, {"role": "asistant", "content": "A3"}]}])
    assert [message.partition(", ")[2] for message in caplog.messages] == [
        "line 1: functions is not read; name it tools",
        'line 3: tools is not read; it needs a row with "messages"',
        "line 4: the role 'asistant' is not the assistant's, so it is not trained on",
    ]


def test_only_answers_count_and_every_token_of_a_text_does_once(counted, folder, tmp_path, caplog):
    assert counted([{"messages": CHAT}, {"Prompt": "Q: ", "completion": "A", "id": 1}]) == ["A1</s>A2</s>", "A</s>"]
    assert counted([{"text": "0123456"}], most=4) == ["012", "345", "6</s>"]
    assert not caplog.text
    assert counted([{"messages": CHAT}, {"prompt": "x" * 30, "completion": "A"}], most=22) == ["A"]
    assert "2 examples are over max_length=22" in caplog.text

    forgetful = shutil.copytree(folder, tmp_path / "forgetful")
    (forgetful / "chat_template.jinja").write_text(
        tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else '.' }}")
    )
    assert counted([{"messages": CHAT}], source=forgetful) == ["A1</s>", "A2</s>"]


@pytest.mark.parametrize("forgets", [False, True])
def test_the_work_on_a_chat_grows_as_its_length_does(counted, folder, tmp_path, monkeypatch, forgets):
    source, rendered, render = shutil.copytree(folder, tmp_path / "model"), [], Template.render
    content = "{{ m.content if loop.last or m.role == 'user' else '.' }}" if forgets else "{{ m.content }}"
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", content))
    monkeypatch.setattr(Template, "render", lambda self, *x, **y: rendered.append(len(x[0])) or render(self, *x, **y))
    texts = counted([{"messages": CHAT * 50}], 64 if forgets else 4000, source)
    assert texts == (["A1</s>", "A2</s>"] if forgets else ["A1</s>A2</s>" * 50])
    assert sum(rendered) < 12 * 200  # rendering every start of the chat would take 30,000 messages


def test_a_template_that_numbers_its_turns_still_has_only_its_answers_counted(counted, folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "numbering")
    numbered = tiny.TEMPLATE.replace("[{{ m.role }}]", "{{ '#' * loop.index if m.role == 'user' }}[{{ m.role }}]")
    (source / "chat_template.jinja").write_text(numbered)
    assert counted([{"messages": CHAT * 2}], 200, source) == ["A1</s>A2</s>" * 2]


def test_messages_are_read_as_when_they_are_served(counted):
    typed = [x | {"role": x["role"].title(), "content": [{"type": "text", "text": x["content"]}]} for x in CHAT]
    assert counted([{"messages": typed}]) == counted([{"messages": CHAT}])


@pytest.mark.parametrize(("row", "ends"), [({}, 2), ({"allow_control_tokens": True}, 4)])
def test_a_control_tokens_name_is_text_unless_the_row_asks(folder, tmp_path, row, ends):
    path = write_rows(tmp_path / "data.jsonl", [{"messages": [x | {"content": "</s>"} for x in CHAT[:2]], **row}])
    [example] = examples_in(path, folder)
    assert example.tokens.count(tiny.END) == ends


def test_a_row_may_have_arguments_for_the_template(counted, folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "signing")
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ sign }}"))
    assert counted([{"messages": CHAT[:2], "template_args": {"sign": "!"}}], source=source) == ["A1!</s>"]
    with pytest.raises(InputError, match="line 1: template_args is for a chat"):
        counted([{"text": "a", "template_args": {"sign": "!"}}], source=source)


def test_an_answer_may_follow_calls_that_have_no_content(counted):
    calling = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    [text] = counted([{"messages": [CHAT[0], calling, CHAT[1]]}], most=200)
    assert text.startswith("<tool_call>")
    assert text.endswith("</tool_call></s>A1</s>")


def test_a_template_that_moves_the_system_message_is_trained_as_it_is_served(folder, tmp_path):
    moving = shutil.copytree(folder, tmp_path / "moving")
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
    )
    (moving / "chat_template.jinja").write_text(template + "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}")
    tokenizer, data = chatting.read(moving), [{"messages": [{"role": "system", "content": "S "}, *CHAT]}]
    examples = examples_in(write_rows(tmp_path / "data.jsonl", data), moving)
    assert [tokenizer.decode(x.tokens) for x in examples] == ["[S Q1]A1</s>", "[Q1]A1</s>[S Q2]A2</s>"]
    assert [x.counted[-4:] for x in examples] == [[False, True, True, True]] * 2
    assert [sum(x.counted) for x in examples] == [3, 3]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (None, "a row is an object"),
        ({"line": "To be"}, 'a row has "text".* this has none'),
        ({"prompt": "Q"}, 'a row has "text"'),
        ({"text": 5}, "text must be text"),
        ({"messages": CHAT[:1]}, "the chat has no answer"),
        ({"messages": [{"role": "user"}]}, "the content of message 0"),
        ({"text": "a", "Text": "b"}, "text is given twice"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}, "the chat has no answer"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, "the weight of message 1 must be 0 or 1"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0, "Weight": 1}]}, "the weight of message 1 is given twice"),
        ({"messages": [CHAT[0] | {"weight": 1}, CHAT[1]]}, "message 0 has a weight of 1"),
        ({"messages": CHAT, "tools": [{"name": "a b"}]}, "a tool must be like"),
        ({"messages": CHAT, "tools": TOOLS, "sampling": {"tools": []}}, "tools is given twice"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(counted, row, message):
    with pytest.raises(InputError, match=f"line 2: {message}"):
        counted([{"text": "fine"}, row])
