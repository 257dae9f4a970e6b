"""Token ids and chats beside transformers' and SentencePiece's, on real files."""

import shutil

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download

from samesay.model import Tokenizer
from samesay.model.files.folder import Files
from tests import tiny
from tests.model.test_pieces import AWKWARD, SETTINGS, train

pytestmark = pytest.mark.real


def chats():
    return [
        [{"role": "system", "content": x}, {"role": "user", "content": y}]
        for x, y in zip(AWKWARD, AWKWARD[::-1], strict=True)
    ]


def assert_as_transformers(source, texts, chatting):
    import transformers

    ours, theirs = Tokenizer.read(Files(source, None)), transformers.AutoTokenizer.from_pretrained(source)
    assert [ours.encode(text) for text in texts] == [theirs.encode(text) for text in texts]
    for chat in chats() if chatting else ():
        assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_tokenizer_json(name, pytestconfig):
    texts = [*AWKWARD, "  two spaces", "a<|endoftext|> b", (pytestconfig.rootpath / "README.md").read_text()]
    assert_as_transformers(name, texts, "Instruct" in name)


def test_begun_replies_and_names_in_messages():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, theirs = Tokenizer.read(Files(name, None)), transformers.AutoTokenizer.from_pretrained(name)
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
    assert_as_transformers(tmp_path, [*AWKWARD, "the<|end|>  of</s>it"], True)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_tokenizer_json_of_llama_2s_time(tmp_path, legacy):
    tiny.piece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "unk_token": "<s>", "added_tokens_decoder": {}}
    tiny.write_json(tmp_path / "tokenizer_config.json", SETTINGS | settings)
    assert_as_transformers(tmp_path, [*AWKWARD, " the", "the</s>the"], True)
