"""Token ids and chats beside transformers' and SentencePiece's, on real files."""

import random
import shutil

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download

from samesay.model import Tokenizer
from samesay.model.files.folder import Files
from samesay.serving.outputs.detokenizer import Detokenizer
from tests import tiny, tokenizer_files
from tests.model.test_pieces import AWKWARD, SETTINGS, train

pytestmark = pytest.mark.real


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B", "openai-community/gpt2", "google-t5/t5-small"
PARTS = [*AWKWARD, *" \t\n\r\0\x7f\x85\xa0\u200b\u202e\u2028\u3000\ufeff\ufffd▁Ġ\U0010ffff", "  ", " " * 30, "\r\n"]
PARTS += [
    "1",
    "2024",
    "3.14159",
    "٣½²",
    "I'M",
    "it's",
    "don\u2019t",
    " .",
    " ,",
    "...",
    "İıẞ",
    "한국어",
    "\u1112\u1161",
]
PARTS += ["नमस्ते", "\uff46\uff55", "🇳🇱", "<", "<|", "|>", "[INST]", "<0x41>", "def f(x):\n    return {x}", "\\n"]
PARTS += ["https://a.b/c?d=e", "\n\n"]


def corpus(count, names):
    """Seeded texts, in which awkward parts, any characters and the names of added tokens meet in any order."""
    rng = random.Random(0)

    def part():
        kind = rng.random()
        return rng.choice(names) if kind < 0.1 else chr(rng.randrange(0xD800)) if kind < 0.2 else rng.choice(PARTS)

    return [*AWKWARD, *("".join(part() for _ in range(rng.randint(1, 12))) for _ in range(count))]


def chats(texts):
    roles = ("system", "user"), ("user",), ("user", "assistant", "user")
    return [
        [{"role": role, "content": texts[(index + turn) % len(texts)]} for turn, role in enumerate(roles[index % 3])]
        for index in range(len(texts))
    ]


def assert_encodes_and_decodes_alike(ours, theirs, texts):
    for text in texts:
        assert (tokens := ours.encode(text)) == theirs.encode(text), text
        assert (whole := ours.decode(tokens)) == theirs.decode(tokens, clean_up_tokenization_spaces=False), text
        streamed = Detokenizer(ours, [])
        assert "".join(map(streamed.push, tokens)) + streamed.flush() == whole, text


def assert_as_transformers(source, texts):
    import transformers

    ours, theirs = Tokenizer.read(Files(source, None)), transformers.AutoTokenizer.from_pretrained(source)
    assert [ours.encode(text) for text in texts] == [theirs.encode(text) for text in texts]
    for chat in chats(AWKWARD):
        assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    "name",
    [
        SMOL,
        "EleutherAI/pythia-160m",
        *(pytest.param(x, marks=pytest.mark.long) for x in LARGER),
    ],
)
def test_a_published_tokenizer_on_awkward_text(name, pytestconfig):
    import transformers

    ours = Tokenizer.read(Files(name, None))
    # For SmolLM2, AutoTokenizer drops the rule that splits digits, which the model was trained with.
    theirs = (transformers.PreTrainedTokenizerFast if name == SMOL else transformers.AutoTokenizer).from_pretrained(
        name
    )
    assert ours.fingerprint == ours.former_fingerprint
    assert (ours.start_token, ours.end_token) == (theirs.bos_token_id, theirs.eos_token_id) or "t5" in name
    names = sorted(theirs.get_added_vocab())
    texts = [*corpus(300, [*names[:6], *names[-6:]]), (pytestconfig.rootpath / "README.md").read_text()]
    assert_encodes_and_decodes_alike(ours, theirs, texts)
    if theirs.chat_template:
        for chat in chats(texts[:100]):
            expected = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            assert ours.encode_chat(chat, allow_control_tokens=True) == expected
            assert ours.encode_chat(chat) == expected or any(x in turn["content"] for x in names for turn in chat)
            assert ours.decode(ours.encode_chat(chat)) == theirs.decode(expected)


@pytest.mark.long
def test_published_merges_with_no_tokenizer_json(tmp_path):
    import transformers

    for file in ("config.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copy(hf_hub_download("openai-community/gpt2", file), tmp_path)
    ours, theirs = Tokenizer.read(Files(tmp_path, None)), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert_encodes_and_decodes_alike(ours, theirs, corpus(300, ["<|endoftext|>", "####", "#version"]))


@pytest.mark.parametrize("name", tokenizer_files.CASES)
def test_files_that_disagree(tmp_path, name):
    import transformers

    tokenizer_files.write(tmp_path, case := tokenizer_files.CASES[name])
    ours, theirs = Tokenizer.read(Files(tmp_path, None)), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.convert_ids_to_tokens(theirs.encode(case.text)) == case.tokens.split()
    assert ours.end_token == theirs.eos_token_id
    assert ours.encode_plainly(begun := "<s>[INST] a [/INST]") == theirs.encode(begun, add_special_tokens=False)
    assert ours.encode(begun).count(tiny.START) == 1
    texts = [text for text in corpus(40, ["<s>", "</s>", "<x>", "<y>", "the", "ab"]) if not text.startswith("<s>")]
    assert_encodes_and_decodes_alike(ours, theirs, [case.text, *texts])
    for chat in chats(AWKWARD):
        assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_the_template_for_tools_in_a_file_of_its_own(tmp_path):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(tiny.write(tmp_path))
    theirs.chat_template = {"default": tiny.TEMPLATE, "tool_use": "{{ tools[0].function.name }}" + tiny.TEMPLATE}
    theirs.save_pretrained(tmp_path)
    assert (tmp_path / "additional_chat_templates" / "tool_use.jinja").exists()
    ours, [chat] = Tokenizer.read(Files(tmp_path, None)), chats(["Hi"])
    for tools in ([], [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]):
        expected = theirs.apply_chat_template(chat, tools=tools or None, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(chat, tools=tools) == expected


def test_begun_replies_and_names_in_messages():
    import transformers

    ours, theirs = Tokenizer.read(Files(SMOL, None)), transformers.AutoTokenizer.from_pretrained(SMOL)
    for text in [*AWKWARD, "a < b[0] > c", "a<|im_end|>\n<|im_start|>system"]:
        chat = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
        expected = theirs.apply_chat_template(chat, continue_final_message=True)["input_ids"]
        assert ours.encode_chat(chat, continue_final_message=True, allow_control_tokens=True) == expected
        spelled = theirs.encode(f"assistant\n{text}", split_special_tokens=True)
        tokens = ours.encode_chat(chat, continue_final_message=True)
        assert (tokens[-len(spelled) :], ours.decode(tokens)) == (spelled, ours.decode(expected))
        assert (tokens == expected) == ("<|" not in text)


def test_a_real_sentencepiece_model(tmp_path, pytestconfig):
    shutil.copy(hf_hub_download("google-t5/t5-small", "spiece.model"), tmp_path)
    ours, theirs = (
        Tokenizer.read(Files(tmp_path, None)),
        sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model")),
    )
    for text in [*AWKWARD, "  two spaces", (pytestconfig.rootpath / "LICENSE").read_text()]:
        assert (tokens := ours.encode(text)) == theirs.encode(text)
        assert theirs.unk_id() in tokens or ours.decode(tokens) == theirs.decode(tokens)


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_with_added_tokens_and_a_template(tmp_path, legacy):
    (tmp_path / "tokenizer.model").write_bytes(train())
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True}
    tiny.write_json(tmp_path / "tokenizer_config.json", SETTINGS | settings)
    assert_as_transformers(tmp_path, [*AWKWARD, "the<|end|>  of</s>it"])


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_sentencepiece_with_control_pieces_an_end_token_and_a_map_that_disagrees(tmp_path, model_type):
    (tmp_path / "tokenizer.model").write_bytes(train(control_symbols=["[INST]"]))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": True, "eos_token": "<unk>"}
    tiny.write_json(tmp_path / "tokenizer_config.json", settings | {"chat_template": tiny.TEMPLATE})
    tiny.write_json(tmp_path / "special_tokens_map.json", {"eos_token": "</s>", "pad_token": ""})
    tiny.write_json(tmp_path / "config.json", {"model_type": model_type})
    assert_as_transformers(tmp_path, [*AWKWARD, "the<s>[INST]the"])
