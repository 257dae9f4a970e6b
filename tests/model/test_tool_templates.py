"""Tools, calls and results, in templates that are as particular as their models' own."""

import re

import pytest

from samesay.model.text.call_formats import format_in
from tests.chatting import assistant, user
from tests.serving.structured.speaking import HARMONY, tokenizer_in

TOOL = {"type": "function", "function": {"name": "f"}}
NAMES = "{% for tool in tools or [] %}<{{ tool.function.name }}>{% endfor %}"
IN_TURNS = "{% if (m.role == 'user') == (loop.index is even) %}{{ raise_exception('out of turn') }}{% endif %}"
ALTERNATING = f"{{% for m in messages %}}{IN_TURNS}[{{{{ m.role }}}}]{{{{ m.content }}}}{{% endfor %}}"
WITH_IDS = (
    NAMES + "{% for m in messages if m.role != 'tool' and not m.tool_calls %}" + IN_TURNS + "{% endfor %}"
    "{% for m in messages %}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}#{{ c.id }}{% endfor %}"
    "{% if m.role == 'tool' %}({{ m.name }}#{{ m.tool_call_id }}){% endif %}{{ m.content }};{% endfor %}"
)
CHANNELS = (
    "{% for tool in tools or [] %}{{ tool.function.name + ':' + tool.function.description }}{% endfor %}"
    "{% for m in messages %}{{ '<|channel|>' + m.thinking if m.thinking }}[{{ m.content }}]"
    "{{ m.tool_calls[0].function.name + '<|call|>' if m.tool_calls }}{% endfor %}"
)


@pytest.fixture
def shown(tmp_path):
    def shown(template, chat, special=(), **options):
        tokenizer = tokenizer_in(tmp_path, template, special=special)
        return tokenizer.decode(tokenizer.encode_chat(chat, **options))

    return shown


def calling(*calls, content="", **more):
    return assistant(content, tool_calls=list(calls), **more)


def result(content, **more):
    return {"role": "tool", "content": content, **more}


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("<tool_call>", "hermes"),
        ("<tool_call><function=f><parameter=x>", "qwen3-coder"),
        ("[TOOL_CALLS]", "mistral"),
        ("[TOOL_CALLS][CALL_ID][ARGS]", "mistral-args"),
        ('ipython "parameters": ', "llama"),
        ("<|tool_call>", "gemma4"),
        ("<start_function_call>", "functiongemma"),
        ("<|tool_call|>", "granite"),
        ("<|tool|><|/tool|>", "phi4-mini"),
        ("<functions><function_calls>", "olmo3"),
        ("<|channel|><|call|>", "harmony"),
        ("<tool_call><arg_key>", None),
        ("<functions><function_calls><invoke name=", None),
        ('{"tool_name": "f", "parameters": {}}', None),
    ],
)
def test_a_format_is_known_by_its_tags(template, name):
    assert format_in(template) == name


def test_where_turns_must_alternate_the_users_words_join_the_results(shown):
    chat = [user("a"), calling({"name": "f"}), result("1"), user("b")]
    ending = "[user]<tool_response>\n1\n</tool_response>\nb"
    assert shown(ALTERNATING, chat, tools=[TOOL]).endswith(f"</tool_call>{ending}")
    assert shown(ALTERNATING, [user("a"), assistant("f?"), *chat[2:]]) == f"[user]a[assistant]f?{ending}"
    assert shown(ALTERNATING.replace(IN_TURNS, ""), chat).endswith("</tool_response>[user]b")


def test_past_calls_get_ids_of_nine_characters_and_their_results_get_those_and_names(shown):
    calls = calling({"id": "call_made_up_1", "name": "f"}, {"id": "aB3dE6gH9", "name": "g"})
    chat = [user("a"), calls, result("2", tool_call_id="aB3dE6gH9"), result("1", tool_call_id="call_made_up_1")]
    chat += [calling({"name": "h"}, {"name": "i"}), result("3"), result("4")]
    found = re.findall(r"(\w)#(\w*)", shown(WITH_IDS, chat))
    assert [name for name, _ in found] == list("fggfhihi")
    assert len(set(found)) == len(set(dict(found).values())) == 4
    assert (dict(found)["g"], {len(own) for _, own in found}) == ("aB3dE6gH9", {9})


def test_a_result_that_the_user_follows_gets_an_empty_answer_if_the_template_wants_one(shown):
    chat = [user("a"), calling({"name": "f"}), result("1"), user("b")]
    assert shown(WITH_IDS, chat).endswith(")1;;b;")
    assert shown(WITH_IDS.replace(IN_TURNS, ""), chat).endswith(")1;b;")


def test_tools_go_in_the_system_messages_field_where_a_template_looks_there(shown):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tools + '<|/tool|>' if m.tools }}{% endfor %}"
    assert shown(template, [user("a"), calling({"name": "f"}), result("1")], tools=[TOOL]) == (
        '[system][{"name": "f"}]<|/tool|>[user]a[assistant]<|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>'
        "[tool]1"
    )


def test_harmonys_template_gets_thinking_a_description_and_one_call_a_turn(shown):
    calls = calling({"id": "1", "name": "f"}, {"id": "2", "name": "g"}, reasoning_content="Hm.")
    chat = [user("a"), calls, result("G", tool_call_id="2"), result("F", tool_call_id="1")]
    chat.append(calling({"name": "h"}, content="Wait.", reasoning_content="So."))
    assert shown(CHANNELS, chat, HARMONY, tools=[TOOL]) == (
        "f:[a]<|channel|>Hm.[]f<|call|>[F][]g<|call|>[G][So.\n\nWait.]h<|call|>"
    )


def test_a_quote_in_a_past_call_stays_text(tmp_path):
    tokenizer = tokenizer_in(tmp_path, ordinary=["<escape>"])
    chat = [user("a"), calling({"name": "f", "arguments": {"x": "a<escape>b"}})]
    tokens = tokenizer.encode_chat(chat, tool_format="functiongemma")
    assert "call:f{x:<escape>a<escape>b<escape>}" in tokenizer.decode(tokens)
    assert tokens.count(tokenizer.id_of("<escape>")) == 2
