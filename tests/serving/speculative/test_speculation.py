"""Whatever is drafted, the reply is the undrafted one."""

import array
import dataclasses
import random
from collections import Counter

import pytest

import samesay
from samesay import InputError, Sampling
from samesay.serving.device.runner import Runner
from samesay.serving.speculative.lookup import Lookup
from samesay.serving.speculative.pacing import Pace
from tests import tiny
from tests.decode.test_editing import no_echo

PROMPT = tiny.tokens(21)
LONG = Sampling(seed=5, max_tokens=60, ignore_eos=True)


class Scripted(Lookup):
    """Knows some replies, and guesses each token wrongly at this rate. A wrong guess may not even be a token."""

    def __init__(self, replies, errors):
        super().__init__()
        self._texts, self._errors = [reply.prompt_tokens + reply.tokens for reply in replies], errors
        self._rng = random.Random(0)

    def guess(self, tokens, count, others):
        text = next((text for text in self._texts if text[: len(tokens)] == tokens), []) + [0] * 300
        guesses = text[len(tokens) :][: self._rng.randint(0, count) if self._errors else count]
        return [self._rng.randrange(320) if self._rng.random() < self._errors else token for token in guesses]


def workload(rng):
    for _ in range(24):
        prompt = tiny.tokens(70, rng.randrange(2))[: rng.choice([1, 15, 16, 33, 62])]
        settings = rng.choice([{}, {"temperature": 0}, {"top_p": 0.8, "top_k": 40}, {"typical_p": 0.7, "min_p": 0.01}])
        settings |= rng.choice([{}, {}, {"mirostat_tau": 4}, {"frequency_penalty": 0.8, "repetition_penalty": 1.3}])
        settings |= rng.choice([{}, {"stop": "a"}, {"stop_tokens": range(100, 110)}, {"kv_budget": 33}])
        settings |= rng.choice([{}, {}, {"processors": [no_echo]}, {"logit_bias": {tiny.END: 4}, "min_tokens": 9}])
        counts = {"n": rng.choice([1, 1, 2]), "max_tokens": rng.randint(9, 50), "top_logprobs": rng.choice([0, 3])}
        yield prompt, Sampling(seed=rng.getrandbits(64), **settings, **counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "limits"),
    [
        pytest.param("scripted", {"draft_tokens": 32, "max_step_tokens": 64, "max_batch": 4}, marks=pytest.mark.long),
        pytest.param(
            "scripted",
            {"draft_tokens": 3, "num_pages": 12, "max_step_tokens": 16, "overlap": True},
            marks=pytest.mark.long,
        ),
        pytest.param("int4", {"draft_tokens": 4, "num_pages": 12, "max_step_tokens": 16}, marks=pytest.mark.long),
        ("int4", {"num_pages": 12, "max_step_tokens": 16, "overlap": True}),
        pytest.param("stranger", {"draft_tokens": 1, "num_pages": 12, "max_step_tokens": 16}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_mixed_batches_under_every_sampler(start, pretrained, tmp_path, drafter, limits):
    prompts, settings = map(list, zip(*workload(random.Random(str(limits))), strict=True))
    expected = start().generate(prompts, settings)
    draft = {
        "scripted": lambda: Scripted(expected, 0.2),
        "int4": lambda: pretrained(quant="int4"),
        "stranger": lambda: samesay.model.load(tiny.write(tmp_path, tiny.weights(seed=1))),
    }[drafter]()
    engine, texts = start(draft=draft, **limits), [reply.prompt_tokens + reply.tokens for reply in expected[:3]]
    handles = [engine.submit(*request) for request in zip(prompts, settings, strict=True)]
    assert engine.score(texts) == start().score(texts)
    assert [reply for handle in handles for reply in handle.result()] == expected
    streamed = Counter(token for handle in handles for chunk in handle.stream() for token in chunk.tokens)
    assert streamed == Counter(token for reply in expected for token in reply.tokens)
    stats = engine.stats()
    assert min(stats.cached_tokens, stats.evictions, stats.preemptions + ("num_pages" not in limits)) > 0
    if "draft_tokens" in limits:  # or it is up to the clock
        assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.slow
def test_a_model_that_drafts_for_itself_is_always_right_even_with_state(start, pretrained):
    sampling = dataclasses.replace(LONG, frequency_penalty=0.7, mirostat_tau=5, max_tokens=61)
    engine = start(draft=pretrained(), draft_tokens=4)
    assert engine.generate([PROMPT], sampling) == start().generate([PROMPT], sampling)
    assert (engine.stats().drafted_tokens, engine.stats().accepted_tokens, engine.stats().steps) == (48, 48, 13)


@pytest.mark.slow
def test_a_drafter_that_is_unsure_stops_early_and_goes_on_from_there(start, pretrained, monkeypatch):
    monkeypatch.setattr(Pace, "length", lambda *_: 8)
    monkeypatch.setattr(Pace, "least_chance", lambda *_: 0.01)
    engine, prompts = start(draft=pretrained()), [PROMPT, [5], [6, 7]]
    assert engine.generate(prompts, LONG) == start().generate(prompts, LONG)
    assert engine.stats().accepted_tokens == engine.stats().drafted_tokens
    assert 60 / 6 < engine.stats().steps < 60 / 2


@pytest.mark.parametrize("errors", [0, 0.3])
def test_a_reply_stops_exactly_where_it_would_without_drafts(start, errors):
    [whole] = start().generate([PROMPT], LONG)
    settings = [dataclasses.replace(LONG, max_tokens=count) for count in range(1, 7)]
    settings += [dataclasses.replace(LONG, stop_tokens=[token]) for token in whole.tokens[1:7]]
    engine = start(draft=Scripted([whole], errors), draft_tokens=4)
    for sampling in settings:
        assert engine.generate([PROMPT], sampling) == start().generate([PROMPT], sampling)
    assert engine.stats().accepted_tokens > 5
    assert (engine.stats().accepted_tokens < engine.stats().drafted_tokens) == bool(errors)


def test_pages_filled_by_drafts_are_reused_and_rejected_ones_leave_no_trace(start):
    [whole] = start().generate([PROMPT], LONG)
    engine, longer = start(draft=Scripted([whole], 0.3), draft_tokens=4), PROMPT + whole.tokens
    engine.generate([PROMPT], LONG)
    assert engine.generate([longer], LONG) == start().generate([longer], LONG)
    assert engine.stats().cached_tokens == 80


@pytest.mark.slow
def test_a_drafter_reads_a_shared_prefix_once_and_stays_right_through_preemption(start, pretrained, monkeypatch):
    read, real = [], Runner.read_ahead
    monkeypatch.setattr(
        Runner, "read_ahead", lambda *x: read.extend(end - start for _, start, end, _ in x[1]) or real(*x)
    )
    engine, prompt = start(draft=pretrained(), draft_tokens=4, num_pages=12, max_step_tokens=16), tiny.tokens(66)
    engine.generate([prompt], dataclasses.replace(LONG, n=3, max_tokens=8))
    assert read == [16] * 4 + [5] * 3  # a page a step, and then each sample's own tokens since those
    engine.generate([prompt, tiny.tokens(30, 1), tiny.tokens(50, 2)], LONG)
    engine.release_cache()
    assert engine.stats().cache_bytes == 0
    engine.generate([prompt], LONG)
    assert engine.stats().preemptions > 0
    assert engine.stats().accepted_tokens == engine.stats().drafted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("size", [280, 320])
def test_a_drafter_may_pad_the_vocabulary_differently(folder, start, tmp_path, size):
    tensors = tiny.weights(vocab_size=size) | {name: x for name, x in tiny.weights().items() if len(x) != 301}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name][:301] = tiny.weights()[name][:size]
    engine = samesay.load(folder, draft=tiny.write(tmp_path, tensors, vocab_size=size), draft_tokens=2)
    [reply] = engine.generate([PROMPT], LONG)
    assert [reply] == start().generate([PROMPT], LONG)
    assert max(reply.tokens) >= 280
    assert engine.stats().accepted_tokens > 15


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4], []),
        ([1, 2, 7, 8, 9, 1, 2], [7, 8]),
        ([0, 1, 2, 7, 5, 5, 1, 2, 8, 0, 1, 2], [7, 5, 5, 1, 2]),  # the longer match, not the later
        ([4, 5, 4, 5, 4], [5, 4, 5, 4, 5]),
        ([256, 512, 0, 9, 1, 2], []),  # its bytes match, across the edges of tokens
        ([3], []),
    ],
)
def test_lookup(tokens, expected):
    assert Lookup().guess(tokens, 6) == expected


def test_lookup_takes_the_longest_match_in_any_reply_and_never_goes_round_anothers():
    others = [array.array("I", reply).tobytes() for reply in ([], [3, 1, 2], [9, 3, 1, 2, 5, 6])]
    assert Lookup().guess([1, 2, 7, 3, 1, 2], 6, others) == [5, 6]
    assert Lookup().guess([1, 2, 7, 4, 1, 2], 6, others) == [7, 4]


@pytest.mark.parametrize("limits", [{}, pytest.param({"overlap": True}, marks=pytest.mark.slow)], ids=str)
def test_a_sample_is_drafted_from_its_siblings_but_not_across_salts(start, limits):
    engine, [expected] = start(draft=Lookup(), draft_tokens=4, **limits), start().generate([PROMPT], LONG)
    accepted = []
    for salt in ("a", "a", "b"):
        assert engine.generate([PROMPT], dataclasses.replace(LONG, cache_salt=salt)) == [expected]
        accepted.append(engine.stats().accepted_tokens - sum(accepted))
    assert accepted[0] == accepted[2] < 5 < 40 < accepted[1]


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_a_long_match_spares_the_draft_model_which_then_goes_on(start, pretrained, monkeypatch, overlap):
    drafted, real = [], Runner.draft
    monkeypatch.setattr(Runner, "draft", lambda *x: drafted.append(1) or real(*x))
    engine = start(draft=pretrained(), draft_tokens=4, num_pages=12, max_step_tokens=16, overlap=overlap)
    engine.generate([PROMPT], dataclasses.replace(LONG, max_tokens=31))
    before, _ = engine.stats(), drafted.clear()
    assert engine.generate([PROMPT], LONG) == start().generate([PROMPT], LONG)
    assert 4 <= len(drafted) <= 7 < engine.stats().steps - before.steps - 4
    assert engine.stats().accepted_tokens == engine.stats().drafted_tokens


@pytest.mark.slow
def test_a_draft_model_with_part_of_the_vocabulary_is_right_about_just_that_part(folder, start):
    with samesay.load(folder, draft=folder, draft_tokens=1, draft_vocabulary=150, num_pages=64) as engine:
        [reply] = engine.generate([PROMPT], LONG)
        assert [reply] == start().generate([PROMPT], LONG)
        place, accepted = 1, 0
        while place < 59:
            is_kept = reply.tokens[place] < 150
            place, accepted = place + 1 + is_kept, accepted + is_kept
        assert 10 < engine.stats().accepted_tokens == accepted < engine.stats().drafted_tokens


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"draft": 3}, 'draft must be "ngram"'),
        ({"draft_tokens": 3}, "does nothing without a draft"),
        ({"draft": "ngram", "draft_tokens": 33}, "from 1 to 32"),
        ({"draft": "ngram", "draft_quant": "int4"}, "does nothing without a draft model"),
        ({"draft": "ngram", "draft_vocabulary": 9}, "does nothing without a draft model"),
        ({"draft": "mtp", "draft_vocabulary": 0}, "draft_vocabulary must be"),
    ],
)
def test_bad_arguments_are_refused(folder, arguments, message):
    with pytest.raises(InputError, match=message):
        samesay.load(folder, **arguments)


def test_a_drafter_with_another_tokenizer_is_refused_at_load(folder, tmp_path):
    tiny.piece_tokenizer().save(str(tiny.write(tmp_path) / "tokenizer.json"))
    with pytest.raises(InputError, match="another tokenizer than the model: they differ on"):
        samesay.load(folder, draft=tmp_path)
