"""A control token's name stays text in all that a caller puts into a chat."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2

from samesay import InputError
from samesay.model.text import encoding, tokenizer
from tests import chatting, tiny
from tests.chatting import CONTROLS, NOT_SPECIAL, SPECIAL, WORDS, assistant, calling, read, user
from tests.model.test_pieces import train

PLACES = {
    "a user's": lambda x: ([user(x)], {}),
    "the system's": lambda x: ([{"role": "system", "content": x}, user("a")], {}),
    "an answer": lambda x: ([user("a"), assistant(f"<think>b</think>{x}")], {}),
    "reasoning": lambda x: ([user("a"), assistant("b", reasoning_content=f"c{x}")], {}),
    "an answer after reasoning_content": lambda x: ([user("a"), assistant(x, reasoning_content="b")], {}),
    "a begun answer": lambda x: ([user("a"), assistant(f"<think></think>{x}")], {"continue_final_message": True}),
    "a role": lambda x: ([{"role": f"a{x}", "content": "b"}], {}),
    "a result": lambda x: ([user("a"), calling({}), {"role": "tool", "content": x}], {}),
    "arguments": lambda x: ([user("a"), calling({x: [x]})], {}),
    "arguments cut short": lambda x: ([user("a"), calling(f'{{"a": "{x}')], {}),
    "a tool": lambda x: ([user("a")], {"tools": [{"function": {"name": "f", "description": x}}]}),
    "an argument": lambda x: ([user("a")], {"template_args": {"persona": {"a": x}}}),
    "parts": lambda x: ([user([{"type": "text", "text": part} for part in x])], {}),
}
FRAGMENTS = [*CONTROLS, *WORDS, "<", ">", "|", "s>", "<|", " ", "\n", "the", "é", "\U00020000", "\\ud840\\udc01"]


def with_pieces(folder, *, legacy):
    """SentencePiece's own user-defined pieces are matched in any text, whether or not they are listed as added."""
    (chatting.write(folder) / "tokenizer.json").unlink()
    proto, names = sentencepiece_model_pb2.ModelProto.FromString(train()), [*SPECIAL, *NOT_SPECIAL, *WORDS]
    for name in names:
        proto.pieces.add(piece=name, type=proto.SentencePiece.USER_DEFINED)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    listed = {400 + i: {"content": x, "special": x in SPECIAL, "rstrip": i == 1} for i, x in enumerate(names[:4])}
    tiny.write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": listed, "legacy": legacy})
    return folder


def with_metaspace(folder):
    inner = tiny.piece_tokenizer()
    inner.normalizer = None
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return chatting.write(folder, inner=inner)


KINDS = {
    "bytes": chatting.write,
    "prepended": lambda folder: chatting.write(folder, inner=tiny.piece_tokenizer()),
    "metaspace": with_metaspace,
    "sentencepiece": lambda folder: with_pieces(folder, legacy=False),
    "legacy sentencepiece": lambda folder: with_pieces(folder, legacy=True),
}


@pytest.fixture(scope="module", params=KINDS)
def ours(request, tmp_path_factory):
    return read(KINDS[request.param](tmp_path_factory.mktemp("control")))


def controls(ours, tokens):
    names = {ours.id_of(name): name for name in CONTROLS}
    return [names[token] for token in tokens if token in names]


@pytest.mark.parametrize("place", PLACES)
def test_a_name_has_the_tokens_of_ordinary_text_unless_the_caller_asks(ours, place):
    def encode(text, **more):
        messages, options = PLACES[place](text)
        return ours.encode_chat(messages, **options, **more)

    for name in CONTROLS:
        # The tokenizers have no merges with brackets, so another kind of bracket has the same tokens around it.
        harmless = encode(f"the {name.replace('<', '~')} the")
        swap = {ours.encode_plainly("a~")[-1]: ours.encode_plainly("a<")[-1]}
        assert encode(f"the {name} the") == [swap.get(token, token) for token in harmless]
    asked = encode("<|open|>", allow_control_tokens=True)
    assert controls(ours, asked).count("<|open|>") > controls(ours, encode("<|open|>")).count("<|open|>")


@settings(max_examples=60)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join), min_size=1, max_size=3))
def test_any_text_leaves_the_templates_tokens_alone_and_with_no_name_has_the_usual_ids(ours, texts):
    tokens = ours.encode_chat(chat := list(map(user, texts)))
    assert controls(ours, tokens) == controls(ours, ours.encode_chat([user("a")] * len(texts)))
    if not any(name in text for name in CONTROLS for text in texts):
        assert tokens == ours.encode_chat(chat, allow_control_tokens=True)


def test_added_words_stay_tokens_beside_a_name(ours):
    assert set(map(ours.id_of, WORDS)) < set(ours.encode_chat([user("".join([*WORDS, "</s>"]))]))


def test_the_markers_of_the_assistants_own_reasoning_are_tokens_that_the_template_finds(ours):
    for content in ("<think>a > b</think>c", "a</think>c"):
        chat = [user("a"), assistant(content), user("b"), assistant(content)]
        assert (tokens := ours.encode_chat(chat)) == ours.encode_chat(chat, allow_control_tokens=True)
        assert controls(ours, tokens).count("</think>") == 1


def test_a_long_chat_is_tokenised_in_parts_into_the_same_tokens(ours, monkeypatch):
    whole = ours.encode_chat(chat := [user("the </s> a<|close|> " * 7)] * 40)
    monkeypatch.setattr(encoding, "PART", 1024)
    monkeypatch.setattr(tokenizer, "PART", 1024)
    assert ours.encode_chat(chat) == whole


@pytest.mark.parametrize(
    ("each", "texts", "text"),
    [
        ("{{ m.content }}", ["<|op", "en|>"], "<|open|>"),
        ("{{ m.content | trim }}", ["< ", "\n|open|", " >"], "<|open|>"),
        ("{{ m.content.replace('/quiet', '') }}", ["<|op/quieten|>"], "<|open|>"),
        ("{{ m.content | lower }}", ["<|OPEN|>"], "<|open|>"),
        ("<{{ m.content }}", ["/s>"], "</s>"),
        ("{{ m.content }}>", ["</s"], "</s>"),
        ("{{ m.content[:5] }}", ["</s>ab"], "</s>a"),
        ("{{ [m.content] }}", ["</s>é"], "['</s>é']"),
        ("{{ m.content | tojson(ensure_ascii=true) }}", ["</s>\U00020000"], '"</s>\\ud840\\udc00"'),
        ("{{ m.content }}{{ 1 | tojson(ensure_ascii=true) }}", ["<\\ud840\\udc00"], "<\\ud840\\udc001"),
        ("{{ m.content.split('</s>')[0] }}", ["a</s>b"], "a</s>b"),
        ("{{ m.content.replace('<b>', '*') }}", ["<b>", "</s>"], "*</s>"),
    ],
)
def test_no_name_forms_or_is_lost_as_a_template_joins_and_edits_messages(tmp_path, each, texts, text):
    ours = read(chatting.write(tmp_path, "{% for m in messages %}" + each + "{% endfor %}{{ '<|' + 'close' + '|>' }}"))
    tokens = ours.encode_chat(list(map(user, texts)))
    assert (ours.decode(tokens), controls(ours, tokens)) == (text + "<|close|>", ["<|close|>"])


def test_a_name_is_not_made_by_a_normaliser(tmp_path):
    inner = tiny.byte_tokenizer()
    inner.normalizer = tokenizers.normalizers.NFKC()
    inner.add_tokens([tokenizers.AddedToken("<|end|>", normalized=True)])
    ours, wide = read(chatting.write(tmp_path, inner=inner)), "\N{FULLWIDTH LESS-THAN SIGN}|end|>"
    assert ours.id_of("<|end|>") in ours.encode(wide)
    assert ours.encode_chat([user(wide)]) == (tokens := ours.encode_chat([user("<|end|>")]))
    assert ours.id_of("<|end|>") not in tokens


def test_nor_by_the_models_own_vocabulary(tmp_path):
    pieces = [(x, -1.0) for x in ["<s>", "</s>", "<unk>", *"</s>"]]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 2))
    inner.add_special_tokens(["<s>", "</s>", "<unk>"])
    ours = read(chatting.write(tmp_path, "{{ messages[0].content }}</s>", inner))
    assert ours.encode_chat([user("</s>?")]) == [3, 4, 5, 6, 2, 1]


def test_tools_that_samesay_writes_into_the_text_keep_only_its_own_tags(tmp_path):
    ours = read(chatting.write(tmp_path, tiny.TEMPLATE))
    tokens = ours.encode_chat([user("a"), calling({"a": "</tool_call>"}), {"role": "tool", "content": "<tool_call>"}])
    assert [name for name in controls(ours, tokens) if "tool" in name] == ["<tool_call>", "</tool_call>"]


def test_a_templates_refusal_quotes_the_message_as_it_was_given(tmp_path):
    with pytest.raises(InputError, match=r"messages: a</s>$"):
        read(chatting.write(tmp_path, "{{ raise_exception(messages[0].content) }}")).encode_chat([user("a</s>")])


def test_text_cannot_pass_for_what_stands_in_for_a_token(tmp_path):
    ours, alias = read(chatting.write(tmp_path)), "\ufdd0\ufdd1\U000f0000"
    assert alias in ours.decode(ours.encode_chat([user(alias)]))
    with pytest.raises(InputError, match=r"noncharacters U\+FDD0"):
        ours.encode_chat([user(f"{alias}</s>")])
    with pytest.raises(InputError, match="nearly every ideograph"):
        ours.encode_chat([user("".join(map(chr, range(0x20000, 0x2A6D7))) + "</s>")])
