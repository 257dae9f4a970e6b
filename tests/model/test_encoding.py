"""A text that is tokenised in parts has the tokens that it has when whole."""

import functools

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers, trainers

from samesay import InputError
from samesay.model.text import encoding
from samesay.model.text.encoding import Encoding

UNITS = ["a", "ab", "the ", "1", "123", " ", "\n", "\n ", "-", "é", "空", "👩‍🔬", "<s>", "<mask>", "it's ", "A b."]
LLAMA_3 = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
RUNS = st.lists(st.tuples(st.sampled_from(UNITS), st.sampled_from([1, 2, 7, 130, 501, 1300])), max_size=12)


@pytest.fixture(scope="module", autouse=True)
def small_parts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "PART", 700)
        yield


@functools.cache
def trained(kind):
    """A tokenizer's `encode`, and its reach. It has long tokens for runs, so a run's tokens depend on its start."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if kind == "llama 3":
        split = pre_tokenizers.Split(tokenizers.Regex(LLAMA_3), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    texts = [unit * count for unit in UNITS for count in (1, 2, 4, 8, 16)]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(max_token_length=13, show_progress=False))
    tokenizer.add_special_tokens(["<s>", tokenizers.AddedToken("<mask>", lstrip=True, rstrip=True)])
    return lambda text: tokenizer.encode(text).ids, max(map(len, tokenizer.get_vocab()))


@pytest.mark.parametrize("kind", ["llama 3", "llama 2"])
@settings(max_examples=40)
@given(runs=RUNS, count=st.sampled_from([1, 30, 200]))
@example(runs=[("A b.", 1), ("a", 5001)], count=30)
@example(runs=[("the ", 1), ("1", 5000)], count=30)
@example(runs=[("the ", 400), ("<mask>", 1), (" ", 1300), ("the ", 5)], count=30)
@example(runs=[("the ", 100), (" ", 1300), ("<mask>", 1), ("the ", 5)], count=30)
def test_parts_give_the_tokens_of_the_whole(kind, runs, count):
    (encode, reach), text = trained(kind), "".join(unit * times for unit, times in runs)
    parts, whole = Encoding(text, encode, reach), encode(text)
    assert parts.whole() == whole
    first, last = parts.first(count), parts.last(count)
    assert first.tokens == whole[: max(count + 1, len(first.tokens))]
    assert last.tokens == (whole[:1] + whole[-count:] if len(whole) > count else whole)
    assert (first.total > count) == (last.total > count) == (len(whole) > count)


@pytest.mark.parametrize("end", [Encoding.first, Encoding.last])
def test_one_end_of_a_text_costs_the_same_however_long_it_is(end):
    (encode, reach), work = trained("llama 3"), {}
    for times in (1000, 1_000_000):
        seen = work[times] = []
        found = end(Encoding("it's the 123\n" * times, lambda x, seen=seen: seen.append(x) or encode(x), reach), 20)
        assert found.total == pytest.approx(len(encode("it's the 123\n")) * times, rel=0.15)
    assert work[1000] == work[1_000_000]


@pytest.mark.parametrize(("text", "reach"), [("a" + " " * 2**20 + "a", 12), ("the " * (2**18 + 1), 0)], ids=[1, 2])
def test_a_prompt_that_cannot_be_cut_is_refused_past_a_limit_without_being_tokenised(text, reach):
    for end in (Encoding.first, Encoding.last):
        with pytest.raises(InputError, match="over 1048576 characters in a row"):
            end(Encoding(text, pytest.fail, reach), 20)
