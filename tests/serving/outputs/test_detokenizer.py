import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samesay.model.files.fields import Fields
from samesay.model.text.config import Templates, TokenizerConfig
from samesay.model.text.tokenizer import Tokenizer
from samesay.model.text.whole import Whole
from samesay.serving.outputs.detokenizer import Detokenizer, StopFilter
from tests import tiny

BYTES, PIECES = tiny.byte_tokenizer(), tiny.piece_tokenizer()
both = pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
awkward = st.lists(st.sampled_from([" ", "  ", "a", " the", ".", "\n", "!", "é", "空", "😀", "<s>", "\ufffd"])).map(
    "".join
)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def decode(tokenizer, tokens):
    return tokenizer.decode(list(tokens), skip_special_tokens=False)


@functools.cache
def ours(tokenizer):
    return Tokenizer(Whole(tokenizer.to_str().encode(), TokenizerConfig(Fields({}, ""))), Templates(None, None, ""), ())


def pieces(tokenizer, tokens, prompt=()):
    detokenizer = Detokenizer(ours(tokenizer), prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@both
def test_an_emoji_of_four_tokens_arrives_whole(tokenizer):
    assert pieces(tokenizer, encode(tokenizer, "a😀b")) == ["a", "", "", "", "😀", "b", ""]


def test_the_whole_characters_of_a_token_do_not_wait_for_its_last_one():
    assert pieces(BYTES, encode(BYTES, "!😀")) == ["!", "", "", "😀", ""]


@both
@given(text=awkward)
def test_pieces_join_to_a_one_shot_decode(tokenizer, text):
    tokens = encode(tokenizer, text)
    assert "".join(pieces(tokenizer, tokens)) == decode(tokenizer, tokens)


@given(tokens=st.lists(st.integers(0, 300), max_size=40))
def test_pieces_of_invalid_bytes_and_padding_ids_join_to_a_one_shot_decode(tokens):
    assert "".join(pieces(BYTES, tokens)) == decode(BYTES, tokens)


@both
@pytest.mark.parametrize("stray", [[3], [0, 1], [0, 1, 2], [2, 0, 1, 2, 3, 3]], ids=str)  # of an emoji's bytes
@pytest.mark.parametrize("ending", ["", " a", "😀"])
def test_stray_bytes_take_linear_time_and_give_the_text_of_a_one_shot_decode(tokenizer, stray, ending, monkeypatch):
    own = encode(tokenizer, "😀")[-4:]
    tokens, decoded = [own[index] for index in stray] * 2000 + encode(tokenizer, "a" + ending)[1:], []
    monkeypatch.setattr(ours(tokenizer), "decode", lambda own: decoded.append(len(own)) or decode(tokenizer, own))
    detokenizer = Detokenizer(ours(tokenizer), ())
    assert "".join([*map(detokenizer.push, tokens), detokenizer.flush()]) == decode(tokenizer, tokens)
    assert sum(decoded) < 30 * len(tokens)


@given(runs=st.lists(st.tuples(st.lists(st.integers(0, 300), min_size=1, max_size=3), st.integers(1, 40)), max_size=4))
def test_long_runs_of_any_tokens_join_to_a_one_shot_decode(runs):
    tokens = [token for run, times in runs for token in run * times]
    assert "".join(pieces(BYTES, tokens)) == decode(BYTES, tokens)


@pytest.mark.parametrize("prompt", ["the", "😀", "a\n", "<s>"])
def test_a_reply_keeps_the_space_that_parts_it_from_its_prompt(prompt):
    assert "".join(pieces(PIECES, encode(PIECES, "a the"), encode(PIECES, prompt))) == " a the"


def test_a_character_cut_short_does_not_spoil_the_one_before():
    assert "".join(pieces(PIECES, encode(PIECES, "空😀")[:-3])) == "空\ufffd"


def filtered(stops, parts):
    stop_filter = StopFilter(stops)
    return [*map(stop_filter.push, parts), stop_filter.flush()]


def test_no_part_of_a_stop_string_is_sent():
    assert filtered(["END"], ["the E", "N", "D and on", "more"]) == ["the ", "", "", "", ""]


def test_text_that_only_starts_a_stop_string_is_delivered():
    assert filtered(["END"], ["EN", "ter E", "N"]) == ["", "ENter ", "", "EN"]


@given(stops=st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), parts=st.lists(st.text("abc", max_size=3)))
def test_the_text_is_cut_at_the_first_stop_string_to_appear(stops, parts):
    text = ""
    for part in parts:
        text += part
        if found := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(found)]
            break
    assert "".join(filtered(stops, parts)) == text
