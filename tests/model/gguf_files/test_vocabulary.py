"""The tokenizer, the template and the settings in a GGUF file."""

import json

import pytest

from samesay import CheckpointError
from samesay.model.checkpoints.loading import Source
from samesay.model.files.folder import Files
from tests import tiny
from tests.model.gguf_files import writing

CHAT = [{"role": "user", "content": "the </s> ab"}]
PIECES = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -5, "aa": -4}
FIRST = 3 + 256  # of the pieces


@pytest.fixture
def checkpoint(tmp_path, converted):
    def checkpoint(others=None, **keys):
        metadata = converted[0] | {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (others or {})
        return Source(Files(writing.write(tmp_path / "a.gguf", metadata, converted[1]), None)).checkpoint

    return checkpoint


def with_tokens(added, **keys):
    """The byte-level vocabulary, with more tokens by type from the id 263 on."""
    own = {key: writing.byte_vocabulary()[f"tokenizer.ggml.{key}"][:263] for key in ("tokens", "token_type")}
    return {"tokens": own["tokens"] + list(added), "token_type": own["token_type"] + list(added.values())} | keys


def pieces(**keys):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES, "<|end|>", "  ", "[PAD269]"]
    return {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(PIECES) + [3, 4, 5],
        "scores": [0.0] * FIRST + [float(x) for x in PIECES.values()] + [0.0] * 3,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "add_bos_token", "merges")),
    } | keys


def names(tokenizer, tokens, text):
    return [tokens[token] for token in tokenizer.encode(text)]


def test_a_byte_level_vocabulary_is_its_folders(checkpoint, pretrained):
    ours, theirs = checkpoint(), pretrained().tokenizer
    assert (ours.tokenizer.difference(theirs), ours.end_tokens) == (None, (tiny.END,))
    for text in ("", "the ab  the\n!🙂 don't 1234", "<s>a</s>", "[PAD270]"):
        assert ours.tokenizer.encode(text) == theirs.encode(text)
        assert ours.tokenizer.decode(theirs.encode(text)) == theirs.decode(theirs.encode(text))
    assert ours.tokenizer.encode_chat(CHAT) == theirs.encode_chat(CHAT)
    assert ours.tokenizer.token_bytes(301) == theirs.token_bytes(301)


def test_records_name_a_vocabulary_as_they_always_have(checkpoint):
    found = [checkpoint(**keys).tokenizer.fingerprint for keys in ({}, pieces())]
    assert found == ["xxh3:a342a6200f15956be0f723aa43704035", "xxh3:929cadbc0b5cc90a90689df545b9608b"]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "aB|'|S|Ġ1234|!/|Ċ|/"),
        ("smollm", "aB|'|S|Ġ|1|2|3|4|!/|Ċ|/"),
        ("llama-bpe", "aB|'S|Ġ|123|4|!/Ċ|/"),
        ("qwen2", "aB|'S|Ġ|1|2|3|4|!/Ċ|/"),
        ("tekken", "a|B|'S|Ġ|1|2|3|4|!/Ċ/"),
        ("gpt-4o", "a|B'S|Ġ|123|4|!/Ċ/"),
        ("kimi-k2", "a|B'S|Ġ|123|4|!/Ċ|/"),
        ("deepseek-v3", "aB|'S|Ġ|123|4|!/Ċ|/"),
    ],
)
def test_each_splitter_cuts_words_in_its_own_way(checkpoint, pre, words):
    cut = checkpoint(pre=pre).tokenizer._inner._inner.pre_tokenizer.pre_tokenize_str("aB'S 1234!/\n/")
    assert "|".join(word for word, _ in cut) == words


def test_qwen35_keeps_marks_with_their_letters(checkpoint):
    cuts = (checkpoint(pre=pre).tokenizer._inner._inner.pre_tokenizer for pre in ("qwen2", "qwen35"))
    assert [len(cut.pre_tokenize_str("e\u0301e")) for cut in cuts] == [2, 1]


def test_deepseek_and_kimi_keep_chinese_apart(checkpoint):
    cuts = (checkpoint(pre=x).tokenizer._inner._inner.pre_tokenizer for x in ("gpt-4o", "deepseek-v3", "kimi-k2"))
    assert [len(cut.pre_tokenize_str("a中文b")) for cut in cuts] == [1, 3, 3]


def test_in_harmony_the_end_of_a_message_does_not_end_a_reply(checkpoint):
    found = checkpoint(**with_tokens({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}))
    assert (found.end_tokens, 263 in found.tokenizer.special_tokens) == ((tiny.END, 264, 265), True)


def test_gemma_4_merges_characters_and_spells_the_rest_in_bytes(checkpoint):
    tokens = [*pieces()["tokens"][:-3], "<turn|>", "<|tool_response>", "<|channel>"]
    types = [3, 3, 1] + [6] * 256 + [1] * len(PIECES) + [3, 4, 4]
    keys = {"tokens": tokens, "token_type": types, "merges": ["a b", "▁ a", "b c"], "pre": None}
    found = checkpoint(**keys, model="gemma4", bos_token_id=1, eos_token_id=0, add_bos_token=False)
    text = "abc a<turn|>é"
    assert names(found.tokenizer, tokens, text) == ["<s>", "ab", "c", "▁a", "<turn|>", "<0xC3>", "<0xA9>"]
    assert found.tokenizer.decode(found.tokenizer.encode_plainly(text)) == text
    assert (found.end_tokens, found.tokenizer.special_tokens) == ((0, 267, 268), {0, 1, 267, 268, 269})


def test_llama_3_takes_whole_words_and_a_start_token_unasked(checkpoint):
    keys = with_tokens({"xyz": 1}, add_bos_token=None)
    assert checkpoint(**keys, pre="llama-bpe").tokenizer.encode("xyz") == [tiny.START, 263]
    assert len(checkpoint(**keys, pre="dbrx").tokenizer.encode("xyz")) == 3


def test_token_types_say_what_is_cut_out_and_what_is_special(checkpoint):
    tokenizer = checkpoint(**with_tokens({"<ctl>": 3, "<think>": 4, "  ": 4, "<old>": 5})).tokenizer
    assert tokenizer.encode_plainly("<ctl><think>  ") == [263, 264, 265]
    assert tokenizer.decode([263, 264, 265]) == "<ctl><think>  "
    assert 266 not in tokenizer.encode("<old>")
    assert tokenizer.special_tokens == {tiny.START, tiny.END, 263}


def test_replies_end_at_the_named_tokens_and_at_those_known_by_their_text(checkpoint):
    added = {"<|im_end|>": 1, "<eos>": 1, "<|file_sep|>": 3, "<turn>": 3, "<more>": 3, "<other>": 3}
    keys = with_tokens(added, eot_token_id=266, eom_token_id=267, padding_token_id=10**6)
    assert checkpoint(**keys).end_tokens == (tiny.END, 263, 265, 266, 267)


def test_pieces_join_by_score_and_get_a_space_after_each_control_token(checkpoint):
    found, tokens = checkpoint(**pieces()), pieces()["tokens"]
    assert names(found.tokenizer, tokens, "abc aaa") == ["<s>", "▁a", "bc", "▁", "aa", "a"]
    assert names(found.tokenizer, tokens, "b<|end|>aé") == ["<s>", "▁", "b", "<|end|>", "▁a", "<0xC3>", "<0xA9>"]
    assert found.tokenizer.decode(found.tokenizer.encode_plainly("abc aé")) == "abc aé"
    assert (found.end_tokens, found.tokenizer.id_of("[PAD269]")) == ((2, 267), None)
    assert found.tokenizer.encode_chat(CHAT).count(2) == 1


def test_pieces_follow_their_flags(checkpoint):
    tokens, bare = pieces()["tokens"], checkpoint(**pieces(add_space_prefix=False, add_bos_token=False)).tokenizer
    assert names(bare, tokens, "a<|end|>b   a") == ["a", "<|end|>", "b", "  ", "▁a"]
    phi = checkpoint({"general.name": "Phi-3 Mini"}, **pieces()).tokenizer
    assert names(phi, tokens, "<|end|>\na") == ["<s>", "<|end|>", "▁a"]


def test_a_named_template_serves_chats_with_tools(checkpoint):
    others = {"tokenizer.chat_template.tool_use": "<tool_call>{{ tools[0].function.name }}"}
    tokenizer = checkpoint(others | {"tokenizer.chat_templates": ["tool_use"]}).tokenizer
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
    assert tokenizer.decode(tokenizer.encode_chat(CHAT, tools=[tool])) == "<tool_call>add"
    assert tokenizer.decode(tokenizer.encode_chat(CHAT)).startswith("<s>[user]")


def test_recommended_settings_are_the_generation_config(checkpoint):
    settings = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.05, "mirostat": 2}
    files = checkpoint({f"general.sampling.{key}": x for key, x in settings.items()}, suppress_tokens=[7]).files
    assert json.loads(files.find("generation_config.json").read_bytes()) == {
        "bos_token_id": tiny.START,
        "eos_token_id": [tiny.END],
        "do_sample": True,
        "suppress_tokens": [7],
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 0.95,
        "repetition_penalty": 1.05,
        "mirostat": 2,
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "t5"}, "the model 't5' is not supported; these are: gemma4,"),
        ({"pre": "falcon"}, "pre-tokenizer 'falcon' is not supported; these are: dbrx,"),
        ({"pre": None}, "pre is missing"),
        ({"add_eos_token": True}, "add_eos_token is True, which is not supported"),
        ({"normalizer.lowercase": True}, "normalizer.lowercase is True"),
        ({"bos_token_id": None}, "prompts need a start token"),
        ({"token_type": [1, 1]}, "token_type has 2 values, and should have 301"),
        ({"tokens": [1, 2]}, "tokens must be an array of str"),
        ({"merges": ["no such"]}, "tokenizer.json is not a valid tokenizer"),
        (with_tokens({"a": 4}), "tokens has 'a' twice"),
        (pieces(scores=None), "scores is missing"),
        (pieces(remove_extra_whitespaces=True), "remove_extra_whitespaces is True"),
    ],
)
def test_a_vocabulary_that_is_not_implemented_is_refused_by_name(checkpoint, keys, message):
    with pytest.raises(CheckpointError, match=message):
        checkpoint(**keys)
