"""Messages as clients write them, begun replies, and a template's arguments."""

import pytest

from samesay import InputError, Sampling
from tests import chatting, tiny
from tests.chatting import assistant, calling, read, user

OPENED = "<s><|open|>user<turn>a<|close|><|open|>assistant<turn>"


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return read(chatting.write(tmp_path_factory.mktemp("chat")))


@pytest.fixture
def shown(tmp_path):
    def shown(template, messages, **options):
        tokenizer = read(chatting.write(tmp_path, template))
        return tokenizer.decode(tokenizer.encode_chat(messages, **options))

    return shown


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), user("ab")),
        ({"role": "User", "content": "a"}, user("a")),
        ({"role": " ASSISTANT", "content": "a"}, assistant("a")),
        ({"role": "Developer", "content": "a"}, {"role": "system", "content": "a"}),
        ({"role": "function", "content": "a"}, {"role": "tool", "content": "a"}),
        (assistant("a", refusal=None, tool_calls=None, function_call=None, audio=None, annotations=[]), assistant("a")),
        (assistant(None), assistant("")),
        (assistant(None, refusal="No"), assistant("No")),
        (assistant([{"type": "refusal", "refusal": "No"}]), assistant("No")),
        (assistant(None, function_call={"name": "f"}), assistant("", tool_calls=[{"name": "f", "arguments": {}}])),
        *((calling(nothing), calling({})) for nothing in ("", " ", None, "null")),
    ],
)
def test_a_message_is_read_as_openais_api_reads_it(shown, written, meant):
    assert shown("{{ messages | tojson }}", [written]) == shown("{{ messages | tojson }}", [meant])


def test_a_role_that_only_the_template_knows_is_kept(shown):
    chat = [{"role": role, "content": ""} for role in ("developer", "function", "Narrator")]
    template = "{% for m in messages %}{{ m.role }}{{ '!' if m.role == 'developer' or m['role'] == 'function' }}"
    assert shown(template + "{% endfor %}", chat) == "developer!function!Narrator"


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (user([{"type": "image_url", "image_url": {}}]), "message 1 has a part of type 'image_url'"),
        (user([{"type": "text"}]), "each part of message 1 must be like"),
        (assistant(None, audio={"id": "a"}), "message 1 has audio"),
        (user(["a"]), "each part of message 1 must be like"),
        (user(None), "content of message 1 must be a string or a list of text parts"),
        ({"role": "assistant", "text": "a"}, "content of message 1"),
        (assistant("a", reasoning_content=1), "reasoning_content of message 1"),
        (calling({"a": {1}}), "arguments in message 1 cannot be written as JSON"),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_number(ours, message, error):
    with pytest.raises(InputError, match=error):
        ours.encode_chat([user("a"), message])


@pytest.mark.parametrize(
    ("each", "expected"),
    [
        ("{{ call.function.arguments }}", '{"a": "b'),
        ("{% for x, y in call.function.arguments.items() %}{{ x }}={{ y }}{% endfor %}", 'arguments={"a": "b'),
        (None, '{"name": "f", "arguments": {"a": "b}'),
    ],
)
def test_a_chat_goes_on_after_a_call_that_was_cut_short(shown, each, expected):
    calls = "{% for call in m.tool_calls %}{{ call.function.name }}" + each + "{% endfor %}" if each else ""
    template = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls)
    assert expected in shown(template, [user("a"), calling('{"a": "b'), {"role": "tool", "content": "c"}])


@pytest.mark.parametrize(
    ("begun", "end"),
    [
        (assistant("It is "), "It is "),
        (assistant(""), ""),
        (assistant("a"), "a"),
        (assistant("<think>\nHm"), "<think>\nHm"),
        (assistant("", reasoning_content="\nHm"), "<think>\nHm"),
        (assistant("So", reasoning_content="Hm"), "<think>Hm</think>So"),
        (assistant("<think>Hm</think>"), "<think>Hm</think>"),
    ],
)
def test_a_begun_reply_is_left_open(ours, begun, end):
    assert ours.encode_chat([user("a"), begun], continue_final_message=True) == ours.encode_plainly(OPENED + end)


def test_without_the_setting_it_is_closed(ours):
    assert ours.decode(ours.encode_chat([user("a"), assistant("b")])) == OPENED + "b<|close|><|open|>assistant<turn>"


@pytest.mark.parametrize(("content", "expected"), [(" b ", "user: a\nassistant: b"), ("", "user: a\nassistant: ")])
def test_a_template_that_trims_messages_trims_a_begun_one(shown, content, expected):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}\n{% endfor %}"
    assert shown(template, [user("a"), assistant(content)], continue_final_message=True) == expected


@pytest.mark.parametrize("begun", [assistant("<think>\nHm"), assistant("", reasoning_content="Hm")])
def test_reasoning_that_the_template_opens_is_opened_once(shown, begun):
    template = tiny.TEMPLATE.replace("[assistant]", "{{ '[assistant]<think>\\n' }}")
    assert shown(template, [user("a"), begun], continue_final_message=True) == "<s>[user]a</s>[assistant]<think>\nHm"


@pytest.mark.parametrize(
    ("template", "last", "error"),
    [
        (tiny.TEMPLATE, user("b"), "not with the role 'user'"),
        (tiny.TEMPLATE, calling({}), "has tool_calls"),
        ("{{ messages[0].content }}", assistant("b"), "leaves out the last message"),
    ],
)
def test_what_cannot_be_continued_is_refused(shown, template, last, error):
    with pytest.raises(InputError, match=f"continue_final_message .*{error}"):
        shown(template, [user("a"), last], continue_final_message=True)


def test_arguments_reach_the_template(ours):
    assert ours.decode(ours.encode_chat([user("a")], template_args={"enable_thinking": False})) == (
        OPENED + "<think></think>"
    )
    assert Sampling(template_args={"b": 1, "a": 2}) == Sampling(template_args='{"a":2,"b":1}')
    assert Sampling(template_args={}) == Sampling()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (
            {"thinking": False},
            "'thinking', which this model's chat template never reads; it takes enable_thinking, persona$",
        ),
        ({"messages": []}, "cannot set messages"),
        ({"bos_token": ""}, "cannot set bos_token"),
        ([1], "must map names to values"),
        ("{", "not valid JSON"),
        ({"persona": float("nan")}, "cannot be written as JSON"),
        ({"persona": "\ud800"}, "cannot be written as JSON"),
    ],
)
def test_an_argument_that_would_do_nothing_or_harm_is_refused(ours, arguments, error):
    with pytest.raises(InputError, match=f"template_args .*{error}"):
        ours.encode_chat([user("a")], template_args=arguments)
