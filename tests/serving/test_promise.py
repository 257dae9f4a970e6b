"""Random workloads under random limits: every reply equals the one that its request gets alone and cold."""

import dataclasses
import random
from collections import Counter

import pytest

from samesay import Sampling
from tests import tiny

FORMATS = [
    {},
    pytest.param({"dtype": "bfloat16", "quant": "int8"}, marks=[pytest.mark.slow, pytest.mark.fused]),
    pytest.param({"quant": "int4", "kv_quant": "int8"}, marks=pytest.mark.long),
    pytest.param({"dtype": "float16", "quant": "nf4"}, marks=pytest.mark.long),
    pytest.param({"dtype": "bfloat16", "kv_quant": "int3"}, marks=pytest.mark.long),
]


def workload(rng):
    stems = [tiny.tokens(90, seed) for seed in range(3)]
    for _ in range(32):
        prompt = rng.choice(stems)[: rng.choice([0, 15, 16, 17, 32, 63, 64, 65, 90])]
        prompt += tiny.tokens(rng.choice([0, 1, 9]) if prompt else 1, rng.randrange(99))
        settings = Sampling(
            temperature=rng.choice([0, 0.7, 1, 1.6]),
            top_k=rng.choice([0, 0, 4, 50]),
            top_p=rng.choice([1, 0.9, 0.4]),
            min_p=rng.choice([0, 0, 0.1]),
            seed=rng.getrandbits(64),
            n=rng.choice([1, 1, 3]),
            max_tokens=rng.randint(1, 45),
            stop=rng.choice([(), ("a", "th")]),
            stop_tokens=rng.choice([(), range(100, 115)]),
            top_logprobs=rng.choice([0, 5]),
            kv_budget=rng.choice([None, None, None, 33, 64]),
        )
        yield prompt, settings


def alone(engine, prompt, sampling):
    singly = [dataclasses.replace(sampling, n=1, first_sample=sample) for sample in range(sampling.n)]
    return [engine.generate([prompt], one)[0] for one in singly]


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_a_reply_depends_on_its_request_alone(start, threads, form):
    rng, seen = random.Random(str(form)), Counter()
    requests = list(workload(rng))
    cold = start(**form, prefix_cache=False)
    expected = [alone(cold, *request) for request in requests]
    assert cold.stats().cached_tokens == cold.stats().preemptions == 0
    assert {reply.finish_reason for replies in expected for reply in replies} == {"stop", "length"}

    for count, limits in enumerate(
        [
            {},
            {"num_pages": 12, "max_step_tokens": 13, "overlap": True},
            {"max_step_tokens": 4, "prefix_cache": False}
            | ({"num_pages": 6, "page_size": 32} if "int3" in form.values() else {"num_pages": 50, "page_size": 3}),
            {"max_batch": 3, "max_step_tokens": 1},
        ]
    ):
        threads(1 + count % 3)
        engine, order = start(**form, **limits), rng.sample(range(32), 32)
        handles = {i: engine.submit(*requests[i]) for i in order}
        for i, handle in handles.items():
            assert handle.result() == expected[i]
            chunks = list(handle.stream())
            for reply in expected[i]:
                own = [chunk for chunk in chunks if chunk.sample == reply.sample]
                assert "".join(chunk.text for chunk in own) == reply.text
                for name in ("tokens", "logprobs", "sampling_logprobs", "top_logprobs"):
                    assert [x for chunk in own for x in getattr(chunk, name)] == getattr(reply, name)
                assert [chunk.reply for chunk in own] == [None] * (len(own) - 1) + [reply]

        for budget in (None, 33, 64):
            firsts = [first for first, *_ in expected if first.record["sampling"]["kv_budget"] == budget]
            scores = engine.score([reply.prompt_tokens + reply.tokens for reply in firsts], kv_budget=budget)
            for reply, scored in zip(firsts, scores, strict=True):
                assert scored[len(reply.prompt_tokens) - 1 :] == reply.logprobs
        stats = engine.stats()
        seen.update(preempted=stats.preemptions, reused=stats.cached_tokens, evicted=stats.evictions)
    assert seen["evicted"] > 50
    assert seen["preempted"] > 5
    assert seen["reused"] > 500


def test_preemption_after_one_sample_has_ended(start):
    prompt = tiny.tokens(20)
    sampling = Sampling(seed=4, n=6, max_tokens=70, ignore_eos=True, stop_tokens=range(100, 106))
    expected = start().generate([prompt], sampling)
    lengths = sorted(len(reply.tokens) for reply in expected)
    assert lengths[0] <= 12  # it ends before any sample needs a new page
    tight = start(num_pages=7)
    assert tight.generate([prompt], sampling) == expected
    assert tight.stats().preemptions > 0


@pytest.mark.parametrize(("length", "reused"), [(16, 0), (17, 16), (32, 16)])
def test_a_prompt_at_a_page_edge_gives_the_same_reply_twice(engine, length, reused):
    first, second = (engine.generate([tiny.tokens(length)], Sampling(seed=1, max_tokens=5)) for _ in range(2))
    assert first == second
    assert engine.stats().cached_tokens == reused


def test_a_cached_prompt_is_scored_in_full_every_time(start):
    prompt, engine = tiny.tokens(150), start()
    engine.generate([prompt], Sampling(max_tokens=1))
    assert engine.stats().cached_pages == 9
    [cold] = start().score([prompt])
    assert len(cold) == 149
    assert engine.score([prompt]) == engine.score([prompt]) == [cold]
