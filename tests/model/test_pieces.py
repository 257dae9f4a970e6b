"""Checkpoints with only a SentencePiece model."""

import io
import shutil
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

import samesay
from samesay import CheckpointError, Sampling
from samesay.model import Tokenizer
from samesay.model.files.folder import Files
from samesay.serving.outputs.detokenizer import Detokenizer
from tests import tiny

AWKWARD = ["Hello,  world", "日本語 и русский العربية", "👩‍👩‍👧 e\u0301 ﬁ", "a\tb\n\n  c   ", "x" * 40, ""]
ADDED = {"400": {"content": "<|end|>", "rstrip": True, "special": True}}
SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "added_tokens_decoder": ADDED, "chat_template": tiny.TEMPLATE}


def train(**more):
    """In the manner of Llama 2."""
    lines = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    options |= {"remove_extra_whitespaces": False, "vocab_size": 400, "character_coverage": 0.98}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=(out := io.BytesIO()), **options, **more
    )
    return out.getvalue()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    copy = tiny.write(tmp_path_factory.mktemp("pieces"), vocab_size=410)
    (copy / "tokenizer.json").unlink()
    (copy / "tokenizer.model").write_bytes(train())
    tiny.write_json(copy / "tokenizer_config.json", SETTINGS)
    return copy


@pytest.fixture(scope="module")
def both(checkpoint):
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(checkpoint / "tokenizer.model"))
    return Tokenizer.read(Files(checkpoint, None)), theirs


@given(st.sampled_from(AWKWARD) | st.text(st.characters(exclude_categories=["Cs"], exclude_characters="<▁")))
def test_plain_text_has_sentencepieces_ids_and_comes_back_whole_or_streamed(both, text):
    ours, theirs = both
    assert (tokens := ours.encode(text)) == theirs.encode(text, add_bos=True)
    assert ours.decode(tokens[1:]) == text
    streamed = Detokenizer(ours, prompt := ours.encode("the"))
    assert (
        "".join(map(streamed.push, tokens[1:])) + streamed.flush() == ours.decode(prompt + tokens[1:])[len("<s> the") :]
    )


def test_added_and_special_tokens_are_whole_and_there_is_one_start_token(both, checkpoint, tmp_path):
    ours, theirs = both
    the, bare = theirs.encode("the"), [theirs.piece_to_id(x) for x in ("t", "i")]
    assert ours.encode("the<|end|> \n t</s>i") == [1, *the, 400, bare[0], 2, bare[1]]
    assert ours.encode("<s>t") == [1, bare[0]]
    assert ours.encode_chat([{"role": "user", "content": "the"}]).count(1) == 1
    assert ours.decode([1, *the, 400, 999, 2]) == "<s> the<|end|></s>"

    legacy = shutil.copytree(checkpoint, tmp_path / "legacy")
    tiny.write_json(legacy / "tokenizer_config.json", {"legacy": True, "add_bos_token": False})
    tiny.write_json(legacy / "added_tokens.json", {"[X]": 400})
    other = Tokenizer.read(Files(legacy, None))
    assert other.encode("the[X]the</s>") == [*the, 400, *the, 2]
    assert other.fingerprint != ours.fingerprint


def test_a_model_with_one_streams_and_can_be_saved(checkpoint, tmp_path):
    samesay.model.save(samesay.model.load(checkpoint), tmp_path / "saved")
    with samesay.load(tmp_path / "saved", num_pages=64) as engine:
        *_, last = chunks = list(engine.stream("the", Sampling(seed=1, max_tokens=60, ignore_eos=True)))
        whole = engine.tokenizer.decode(last.reply.prompt_tokens + last.reply.tokens)
    assert "<s> the" + "".join(chunk.text for chunk in chunks) == whole


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", "tokenizer.model is not a valid tokenizer"),
        ("tokenizer_config.json", b'{"pad_token": "<none>"}', "'<none>' has no id"),
    ],
)
def test_a_bad_one_is_refused(checkpoint, tmp_path, name, content, message):
    (shutil.copytree(checkpoint, tmp_path / "bad") / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        samesay.model.load(tmp_path / "bad")
