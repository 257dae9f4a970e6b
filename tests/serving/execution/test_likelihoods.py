"""`loglikelihood` gives `score`'s bits, and neither computes what it has already."""

import math
import random

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import samesay
from samesay import EngineError, Sampling
from samesay.serving.device.runner import Runner
from samesay.serving.execution.likelihoods import Branch
from tests import families, tiny
from tests.serving.gate import Gate

CONTEXT = tiny.tokens(41)
CHOICES = [tiny.tokens(length, length) for length in (1, 2, 3, 9)]
PAIRS = [(CONTEXT, choice) for choice in CHOICES]


def scored_alone(engine, pairs, **options):
    return [engine.score([context + choice], **options)[0][len(context) - 1 :] for context, choice in pairs]


def logprobs(engine, pairs, **options):
    return [found.logprobs for found in engine.loglikelihood(pairs, **options)]


def mixed_pairs():
    """Contexts that end on each side of a page's edge, some of which begin alike, in no order."""
    rng, pairs = random.Random(0), []
    for length in (1, 2, 15, 16, 17, 18, 33, 41, 50):
        context = tiny.tokens(length, length % 2)
        pairs += [(context, tiny.tokens(rng.choice([1, 1, 2, 7, 14]), x)) for x in range(rng.choice([1, 2, 5]))]
    return rng.sample(pairs + pairs[:2], len(pairs) + 2)


@pytest.fixture
def rows(monkeypatch):
    """How many rows of logits each step has made."""
    counts, run = [], Runner.start
    monkeypatch.setattr(Runner, "start", lambda *x: counts.append(len(x[2])) or run(*x))
    return counts


def test_a_context_is_computed_once_and_has_no_logits(engine, rows):
    found = engine.loglikelihood(PAIRS)
    assert (engine.stats().computed_tokens, sum(rows)) == (40 + 15, 1 + 15)
    assert [x.logprobs for x in found] == scored_alone(engine, PAIRS)
    assert [(x.tokens, x.total) for x in found] == [
        (x, math.fsum(y.logprobs)) for x, y in zip(CHOICES, found, strict=True)
    ]


def test_a_later_call_and_another_context_find_the_full_pages(engine):
    engine.generate([CONTEXT], Sampling(max_tokens=1))
    other = [([*CONTEXT[:35], 7], choice) for choice in CHOICES]
    found = logprobs(engine, PAIRS + other)
    assert engine.stats().computed_tokens == 41 + (8 + 15) + (3 + 15)
    assert found == scored_alone(engine, PAIRS + other)
    assert engine.stats().cached_pages == 3  # and no part-full page is left behind


@pytest.mark.parametrize(
    "limits",
    [
        pytest.param({"num_pages": 12, "max_step_tokens": 13, "overlap": True}, marks=pytest.mark.slow),
        pytest.param({"num_pages": 7, "max_batch": 3, "max_step_tokens": 1}, marks=pytest.mark.long),
        pytest.param({"num_pages": 30, "page_size": 3, "prefix_cache": False}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_no_bit_depends_on_the_limits_or_on_other_requests(start, limits):
    engine, pairs = start(**limits), mixed_pairs()
    expected = scored_alone(start(prefix_cache=False), pairs)
    crowd = Sampling(seed=1, n=3, max_tokens=40, ignore_eos=True)
    handle = engine.submit(tiny.tokens(20), crowd)
    assert logprobs(engine, pairs) == logprobs(engine, pairs[::-1])[::-1] == expected
    whole = engine.score([context + choice for context, choice in pairs])
    assert [x[len(context) - 1 :] for x, (context, _) in zip(whole, pairs, strict=True)] == expected
    assert handle.result() == start().generate([tiny.tokens(20)], crowd)
    assert engine.stats().preemptions
    assert engine.stats().cached_tokens > 500


@pytest.mark.slow
def test_an_adapter_and_a_budget_are_as_in_score(engine, pretrained):
    engine.load_adapter("a", families.random_adapter(pretrained().model))
    pairs, plain = PAIRS[:2], logprobs(engine, PAIRS[:2])
    for options in ({"adapter": "a"}, {"kv_budget": 33}):
        assert plain != logprobs(engine, pairs, **options) == scored_alone(engine, pairs, **options)


@pytest.mark.long
@pytest.mark.parametrize("where", ["windows", "replicas"])
def test_with_sliding_windows_or_replicas(tmp_path, where):
    folder = families.write(tmp_path, "gemma3_text" if where == "windows" else "llama")
    mesh = Mesh(np.reshape(jax.devices()[:2], (2, 1)), ("data", "model")) if where == "replicas" else None
    with samesay.load(folder, mesh=mesh, num_pages=6, max_step_tokens=16) as engine:
        pairs = mixed_pairs()
        assert logprobs(engine, pairs) == scored_alone(engine, pairs)
        assert all(loop.steps for loop in engine._executor._replicas.loops)


def test_is_greedy_only_if_greedy_decoding_draws_every_token(engine):
    [reply] = engine.generate([CONTEXT], Sampling(temperature=0, max_tokens=3, ignore_eos=True, top_logprobs=2))
    best, seconds = reply.tokens, [list(top)[1] for top in reply.top_logprobs]
    [wrong_start] = engine.generate([CONTEXT + seconds[:1]], Sampling(temperature=0, max_tokens=2, ignore_eos=True))
    choices = [best, best[:1], best[:2] + seconds[2:], seconds[:1] + wrong_start.tokens]
    found = engine.loglikelihood([(CONTEXT, choice) for choice in choices])
    assert [x.is_greedy for x in found] == [True, True, False, False]
    assert found[0].logprobs == reply.logprobs
    assert engine.loglikelihood([(CONTEXT, best)]) == found[:1]


def test_logits_that_are_not_finite_give_nan_and_are_not_greedy(tmp_path):
    weights = tiny.weights()
    weights["model.embed_tokens.weight"][300] = np.nan
    with samesay.load(tiny.write(tmp_path, weights), num_pages=64) as flawed:
        [found] = flawed.loglikelihood([([300], [0])])  # whose row of the most likely tokens is left at zero
    assert (math.isnan(found.total), found.is_greedy) == (True, False)


def test_a_context_with_many_continuations_holds_a_batch_of_them_at_a_time(start, monkeypatch):
    engine, loads, run = start(prefix_cache=False, num_pages=999, max_step_tokens=64), [], Runner.start
    scheduler = engine._executor._replicas.loops[0].scheduler
    monkeypatch.setattr(Runner, "start", lambda *x: loads.append(scheduler.load) or run(*x))
    found = engine.loglikelihood([(CONTEXT, [token]) for token in range(301)])
    assert (max(loads), engine.stats().computed_tokens) == (64, 40 + 301)
    assert math.fsum(math.exp(x.total) for x in found) == pytest.approx(1, abs=1e-5)
    assert sum(x.is_greedy for x in found) == 1


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("how", ["cancelled", "failed"])
def test_every_pair_is_answered_if_the_call_ends_early(engine, monkeypatch, step, how):
    core, gate = engine._core, Gate(monkeypatch)
    core.start(call := core.likelihoods([(tuple(CONTEXT), (token,)) for token in range(200)]))
    gate.reach(step)
    if how == "cancelled":
        core.cancel(call)
    gate.open(RuntimeError("the device is lost") if how == "failed" else None)
    with pytest.raises(EngineError, match="is lost" if how == "failed" else "closed"):
        call.results[-1].wait(60)
    assert (engine.stats().running, engine.stats().waiting, call.ended) == (0, 0, True)
    assert logprobs(engine, PAIRS[:2]) == scored_alone(engine, PAIRS[:2])


def test_a_fault_in_one_continuation_fails_its_call_alone(engine, monkeypatch):
    other = engine.submit([5], sampling := Sampling(seed=5, max_tokens=20, ignore_eos=True))
    monkeypatch.setattr(Branch, "accept", lambda *_: 1 / 0)
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        engine.loglikelihood(PAIRS)
    assert other.result() == engine.generate([[5]], sampling)


def test_score_takes_a_whole_step_of_tokens(start, rows):
    engine, tokens = start(), tiny.tokens(256)
    [scores] = engine.score([tokens])
    assert rows == [255]
    assert [scores] == start(max_step_tokens=64).score([tokens])


def test_what_one_calls_prompts_begin_with_is_scored_once(engine, rows):
    long = tiny.tokens(60)
    prompts = [long[:40], long, long[:17], [5], long[:18], [*long[:16], 7, 8], [*long[:50], 7], long, long[:33]]
    core = engine._core
    with core.running(call := core.scoring(prompts, top=2)):
        together = [answer.wait() for answer in call.results]
    assert sum(rows) == 39 + (59 - 32) + 16 + (17 - 16) + 17 + (50 - 48) + (59 - 48) + (32 - 16)
    assert engine.stats().computed_tokens == sum(rows)
    for prompt, scores, job in zip(prompts[:3] + prompts[4:], together[:3] + together[4:], call.jobs, strict=True):
        with core.running(alone := core.scoring([prompt], top=2)):
            assert (scores, job.top_logprobs) == (alone.results[0].wait(), alone.jobs[0].top_logprobs)
    assert together[3] == []
