"""What contexts, continuations and prompts to score become."""

import dataclasses

import numpy as np
import pytest

from samesay import InputError
from samesay.serving.inputs.pairs import check_pairs
from tests import chatting, tiny

ASKED = [chatting.user("Hi")]
ANSWERED = [*ASKED, chatting.assistant("the")]


@pytest.fixture
def inputs(engine):
    return engine._core.inputs


def texts(inputs, context, continuation):
    [pair] = check_pairs(inputs, [(context, continuation)], None)
    return tuple(map(inputs.tokenizer.decode, pair))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("of", " the"), ("<s>of", " the")),
        (("of ", "the end"), ("<s>of", " the end")),
        (("a", "b"), ("<s>", "ab")),
        (("", "ab"), ("<s>", "ab")),
        ((ASKED, "the</s>"), ("<s>[user]Hi</s>[assistant]", "the</s>")),
        ((ANSWERED, " end"), ("<s>[user]Hi</s>[assistant]the", " end")),
    ],
    ids=str,
)
def test_where_a_context_ends_and_its_continuation_begins(inputs, given, expected):
    assert texts(inputs, *given) == expected


def test_two_texts_get_the_bits_of_their_sum(engine):
    [found] = engine.loglikelihood([("of ", "the end")])
    assert found.tokens == engine.tokenizer.encode("of the end")[3:]
    assert found.logprobs == engine.score("of the end")[0][2:]


def test_text_and_ids_can_be_mixed(inputs):
    context, continuation = inputs.tokenizer.encode("of"), inputs.tokenizer.encode_plainly(" the")
    pairs = [("of", " the"), ["of", continuation], (np.array(context), " the"), np.array(["of", " the"])]
    assert check_pairs(inputs, iter(pairs), None) == [(tuple(context), tuple(continuation))] * 4


def test_sentencepiece_puts_no_space_before_a_continuation(inputs, tmp_path):
    tokenizer = chatting.read(chatting.write(tmp_path, inner=tiny.piece_tokenizer()))
    inputs, context = dataclasses.replace(inputs, tokenizer=tokenizer), tokenizer.encode("a")
    for text in ("b", " the", "\nb"):
        [pair] = check_pairs(inputs, [(context, text)], None)
        assert tokenizer.decode(pair.context + pair.continuation) == tokenizer.decode(context) + text


def test_the_last_token_needs_no_place_in_the_context(start):
    [found] = start(max_context=64).loglikelihood([(tiny.tokens(64), [5])])
    assert found.logprobs == start().score([[*tiny.tokens(64), 5]])[0][-1:]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ("ab", "pairs must be a list"),
        ({"a": "b"}, "pairs must be a list"),
        (("ab", "cd"), r"pairs\[0\]: each pair must be \(context, continuation\), but one is 'ab'"),
        ([("a", "b", "c")], "each pair must be"),
        ([("a", "c"), ("a", "")], r"pairs\[1\]: the continuation has no tokens"),
        ([([5], [])], "the continuation has no tokens"),
        ([([], [5])], "the context has no token"),
        ([(None, "a")], "a prompt is text"),
        ([("a", 5)], "a continuation is text or a list of token ids"),
        ([("a", ANSWERED)], "not a chat"),
        ([("a", [301])], "token id 301 is out of range"),
        ([([301], "a")], "token id 301 is out of range"),
        ([("a", "\ud800")], "lone surrogate"),
        ([([5] * 250, [5] * 8)], "have 258 tokens, and a max_context of 256 takes 257"),
        ([("x" * 300_000, "y")], "have about 3000.. tokens"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_bad_pair_is_refused_before_any_starts(engine, pairs, message):
    with pytest.raises(InputError, match=message):
        engine.loglikelihood(pairs)
    assert engine.stats().steps == 0


def test_a_pair_must_fit_the_pool(start):
    with pytest.raises(InputError, match="of 100 tokens needs 7 pages"):
        start(num_pages=6).loglikelihood([([5] * 99, [5])])


def test_no_pairs_have_no_results(engine):
    assert engine.loglikelihood([]) == []


def test_a_chat_that_the_assistant_ends_is_scored_as_written(engine, inputs):
    written = "<s>[user]Hi</s>[assistant]the</s>"
    assert engine.score([ANSWERED]) == engine.score([written])
    assert inputs.tokenizer.decode(inputs.tokens_to_score(ASKED, None)) == "<s>[user]Hi</s>[assistant]"


def test_a_table_is_refused_and_its_column_is_taken(engine):
    import pandas
    import pyarrow

    frame = pandas.DataFrame({"prompt": ["a", "b"], "answer": ["c", "d"]}, index=["columns", "other"])
    for door in (engine.generate, engine.score, engine.loglikelihood):
        for table in (frame, pyarrow.table({"prompt": ["a"], "answer": ["c"]})):
            with pytest.raises(InputError, match=r"with the columns \['prompt', 'answer'\]; pass .*column"):
                door(table)
    assert engine.score(frame["prompt"]) == engine.score(["a", "b"])


def test_a_setting_that_is_given_to_the_engine_itself_is_sent_to_sampling(engine):
    for door in (engine.generate, engine.stream, engine.submit):
        with pytest.raises(InputError, match=r"takes no 'max_new_tokens'; use Sampling\(max_tokens="):
            door("a", max_new_tokens=5)
