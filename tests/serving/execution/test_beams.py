import dataclasses
import types

import numpy as np
import pytest

import samesay
from samesay import InputError, Sampling
from samesay.serving.execution.beams import Search
from tests import oracle, tiny
from tests.serving.test_lifecycle import Gate, assert_idle

PROMPT = tiny.tokens(41)
BEAMS = Sampling(beams=4, n=4, max_tokens=12, stop_tokens=range(100, 130))


def plain_search(prompt, sampling):
    """Over the whole vocabulary, in float64, with no cache."""
    width, running, finished = sampling.beams, [(0, [])], []
    for length in range(1, sampling.max_tokens + 1):
        options = []
        for total, tokens in running:
            logprobs = oracle.logprobs(tiny.weights(), tiny.CONFIG, prompt + tokens)[-1]
            options += [(total + logprob, [*tokens, token]) for token, logprob in enumerate(logprobs)]
        ends = {tiny.END, *sampling.stop_tokens}
        options = sorted((x for x in options if length > sampling.min_tokens or x[1][-1] not in ends), reverse=True)
        done = [x for x in options[:width] if x[1][-1] in ends or length == sampling.max_tokens]
        finished = sorted(finished + [(x / length**sampling.length_penalty, y) for x, y in done], reverse=True)[:width]
        running = [x for x in options if x[1][-1] not in ends][:width]
        if len(finished) == width and running[0][0] / length**sampling.length_penalty <= finished[-1][0]:
            break
    return [tokens for _, tokens in finished]


@pytest.mark.parametrize("settings", [{}, {"length_penalty": 0}, {"length_penalty": 0.8, "min_tokens": 4}], ids=str)
def test_it_finds_what_a_plain_search_finds_counting_only_the_replys_length(engine, settings):
    sampling = dataclasses.replace(BEAMS, **settings)
    replies = engine.generate([PROMPT], sampling)
    assert [reply.tokens for reply in replies] == plain_search(PROMPT, sampling)
    assert "stop" in {reply.finish_reason for reply in replies}
    for reply in replies:
        assert engine.score([PROMPT + reply.tokens])[0][40:] == reply.logprobs


def test_one_beam_is_greedy_and_a_record_replays(engine):
    [greedy] = engine.generate([PROMPT], Sampling(temperature=0, max_tokens=12, top_logprobs=2))
    [single] = engine.generate([PROMPT], Sampling(beams=1, max_tokens=12, top_logprobs=2))
    assert dataclasses.replace(single, record=None) == dataclasses.replace(greedy, record=None)
    third = engine.generate([PROMPT], BEAMS)[2]
    assert (third.record["strategy"], engine.replay(third.record)) == ("beam", third)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_beams_share_pages_and_compute_each_token_once(start, prefix_cache):
    engine, sampling = start(prefix_cache=prefix_cache), Sampling(beams=4, max_tokens=30, ignore_eos=True)
    engine.generate([tiny.tokens(200)], sampling)
    stats = engine.stats()
    assert (stats.computed_tokens, stats.steps) == (200 + 29 * 4, 30)
    assert stats.cached_pages <= 200 // 16 + 2 * 4  # no part-full page is left behind


@pytest.mark.parametrize(
    "limits",
    [
        {"num_pages": 8, "max_step_tokens": 4, "overlap": True},
        pytest.param({"max_batch": 3, "max_step_tokens": 16}, marks=pytest.mark.slow),
        pytest.param({"num_pages": 4, "max_step_tokens": 4, "prefix_cache": False}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_search_wider_than_the_batch_or_the_pool_gives_the_same_bits(start, limits):
    prompts = [PROMPT, PROMPT[:5], PROMPT[:32]]
    settings = [dataclasses.replace(BEAMS, beams=9), Sampling(seed=1, max_tokens=50), BEAMS]
    expected = [reply for request in zip(prompts, settings, strict=True) for reply in start().generate(*request)]
    assert start(**limits).generate(prompts, settings) == expected


@pytest.mark.parametrize("failure", [None, MemoryError("no memory")])
def test_a_search_that_is_cancelled_or_fails_ends_once_and_frees_its_pages(start, monkeypatch, failure):
    gate, engine = Gate(monkeypatch), start(max_step_tokens=1)
    handle = engine.submit([5], BEAMS)
    gate.reach(3)  # one beam has had its turn, one is having it, and two are waiting
    if not failure:
        handle.cancel()
    gate.open(failure)
    assert [chunk.finish_reason for chunk in handle.stream()] == ["error" if failure else "cancelled"] * 4
    assert_idle(engine)


def test_logits_that_are_not_finite_end_the_search_with_an_error(tmp_path):
    tensors = tiny.weights()
    tensors["model.embed_tokens.weight"][5] = np.nan
    [reply] = samesay.load(tiny.write(tmp_path, tensors)).generate([[5]], Sampling(beams=2))
    assert "not finite" in reply.error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beams": 0}, "beams must be"),
        ({"beams": 64}, "can number 64 in all"),
        ({"beams": 2, "n": 3}, "2 beams give 2 replies"),
        ({"beams": 2, "temperature": 0.7}, "temperature cannot be used with beams"),
        ({"beams": 2, "stop": "."}, "stop cannot be used with beams"),
        ({"length_penalty": 2}, "does nothing without beams"),
    ],
)
def test_bad_settings_are_refused(engine, settings, message):
    with pytest.raises(InputError, match=message):
        engine.generate([PROMPT], Sampling(**settings))


def test_a_score_does_not_follow_the_c_librarys_powers():
    """glibc's `pow(92, 0.4)` is the double next to the nearest."""
    search = types.SimpleNamespace(_sampling=Sampling(beams=2, length_penalty=0.4))
    power = float.fromhex("0x1.86910cecad765p+2")
    assert Search._score(search, types.SimpleNamespace(logprob=-power, steps=[None] * 92)) == -1
