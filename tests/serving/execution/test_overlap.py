"""Planning a step ahead, against the plain loop."""

import dataclasses
import random

import numpy as np
import pytest

from samesay import Sampling
from samesay.serving.device import transfer
from samesay.serving.device.sampler import Sampler
from samesay.serving.speculative.lookup import Lookup
from tests import tiny

LONG = Sampling(seed=5, max_tokens=40, ignore_eos=True)


def requests(seed):
    rng = random.Random(seed)
    for index in range(14):
        stops = {"stop_tokens": rng.sample(range(301), 25)} if index % 2 else {"stop": ["a", "b"]}
        sampling = Sampling(seed=index, n=rng.choice([1, 2]), max_tokens=rng.choice([1, 2, 16, 50]), **stops)
        yield tiny.tokens(rng.choice([1, 15, 16, 45]), index % 5), sampling


@pytest.mark.parametrize("seed", range(3))
def test_replies_and_scores_are_those_of_the_plain_loop(start, seed):
    prompts, settings = map(list, zip(*requests(seed), strict=True))
    plain, ahead = (start(overlap=overlap, num_pages=8, max_step_tokens=16) for overlap in (False, True))
    expected = plain.generate(prompts, settings)
    assert ahead.generate(prompts, settings) == expected
    assert {reply.finish_reason for reply in expected} == {"stop", "length"}
    texts = [reply.prompt_tokens + reply.tokens for reply in expected]
    assert ahead.score(texts) == plain.score(texts)
    assert ahead.stats().preemptions > 0
    assert ahead.stats().overlaps > 0.8 * ahead.stats().steps
    assert plain.stats().overlaps == 0


@pytest.fixture
def events(monkeypatch):
    """Each start of a step, and each wait for one. A wait raises if `events` holds the step's number as a string."""
    events, start = [], Sampler.start

    def watched(*arguments):
        number, results = sum(event[0] == "start" for event in events), start(*arguments)
        events.append(("start", number))

        def wait():
            events.append(("wait", number))
            if str(number) in events:
                raise RuntimeError("the device is gone")
            return results()

        return wait

    monkeypatch.setattr(Sampler, "start", watched)
    return events


def test_a_step_starts_before_the_last_is_waited_for_and_none_is_wasted_at_max_tokens(start, events):
    engine = start(overlap=True)
    engine.generate([tiny.tokens(14)], Sampling(seed=1, max_tokens=3, ignore_eos=True))
    assert events == [("start", 0), ("start", 1), ("wait", 0), ("start", 2), ("wait", 1), ("wait", 2)]
    assert engine.stats().cached_pages == 1  # although its last token was not known when it was planned


def test_a_failure_ends_both_steps_requests_and_the_engine_goes_on(start, events):
    engine = start(overlap=True)
    events.append("5")
    [failed], [good] = engine.generate([[5]], LONG), engine.generate([[5]], LONG)
    assert (failed.error, failed.tokens) == ("a step failed: RuntimeError: the device is gone", good.tokens[:5])
    assert [good] == start().generate([[5]], LONG)


def test_a_cancelled_request_keeps_what_it_had_and_harms_no_other(start):
    engine, [expected] = start(overlap=True), start().generate([[5]], LONG)
    other, handle = engine.submit([5], LONG), engine.submit([5], Sampling(seed=5, max_tokens=250, ignore_eos=True))
    next(iter(handle))
    handle.cancel()
    [cut] = handle.result()
    assert other.result() == [expected]
    assert cut.tokens[:40] == expected.tokens[: len(cut.tokens)]


def test_what_the_host_sends_is_small_and_does_not_grow_with_max_context(start, monkeypatch):
    sent, join = [], transfer.join

    def counted(tree, *rest):
        words = join(tree, *rest)
        sent.extend([words.nbytes] * isinstance(words, np.ndarray) if words is not None else [])
        return words

    monkeypatch.setattr(transfer, "join", counted)
    totals = []
    for context in (48, 256):
        start(overlap=True, max_context=context).generate([[5]], LONG)
        totals.append(sorted(sent))
        sent.clear()
    assert totals[0] == totals[1]
    assert len(totals[0]) == 40 + 3 + 1  # one array for each step, each new page and each new sequence
    assert max(totals[0][:40]) <= 32


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_steps_with_drafts_overlap_too(start, pretrained, drafter):
    sampling = dataclasses.replace(LONG, max_tokens=100, logit_bias={9: 30} if drafter == "ngram" else {})
    engine = start(overlap=True, draft=Lookup() if drafter == "ngram" else pretrained(), draft_tokens=4)
    assert engine.generate([[5]], sampling) == start().generate([[5]], sampling)
    stats = engine.stats()
    assert stats.steps < 30
    assert stats.overlaps >= stats.steps - 3


def test_by_default_a_cpu_plans_ahead_only_after_short_steps(start):
    few, many, sampling = start(), start(), Sampling(seed=0, max_tokens=10, ignore_eos=True)
    assert few.generate([tiny.tokens(9)], sampling) == many.generate([tiny.tokens(9)] * 5, sampling)[:1]
    assert (few.stats().overlaps, many.stats().overlaps) == (8, 0)
