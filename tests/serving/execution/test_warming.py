import random

import pytest

from samesay import Sampling
from samesay.serving.config import MOST_BIASES, ResolvedConfig
from samesay.serving.speculative.lookup import Lookup
from tests import tiny
from tests.compiling import compilations


def every_kind_of_request():
    rng = random.Random(0)
    kinds = [{}, {"repetition_penalty": 1.2}, {"beams": 3}, {"top_logprobs": 5, "n": 3}, {"mirostat_tau": 3}]
    kinds += [{"logit_bias": {9: 30}}]  # which repeats itself, for n-gram lookup
    kinds += [{"kv_budget": slots} for slots in (16, 17, 32, 33)]
    kinds += [{"logit_bias": dict.fromkeys(range(70), 0.5)}, {"stop_tokens": [7] * MOST_BIASES, "min_tokens": 2}]
    for kind in kinds * 2:
        yield tiny.tokens(6) * rng.randint(1, 7), Sampling(seed=1, max_tokens=rng.randint(2, 20), **kind)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", [pytest.param("ngram", marks=pytest.mark.long), "model"])
def test_nothing_compiles_after_warming_up_and_no_reply_changes(start, pretrained, monkeypatch, drafter):
    monkeypatch.setattr(ResolvedConfig, "usual_step_outputs", 4)  # so that scoring has a step of its own at this size
    draft = {"ngram": Lookup(), "model": pretrained(dtype=None, quant=None)}[drafter]
    limits = {"max_context": 64, "max_batch": 4, "max_step_tokens": 16}
    prompts, settings = map(list, zip(*every_kind_of_request(), strict=True))
    engine = start(draft=draft, draft_tokens=3, overlap=True, **limits)
    before = engine.generate(prompts[:1], settings[:1])  # whose cached page warming up overwrites
    with compilations() as warming:
        engine.warm_up()
    compiled = engine.stats().compilations
    with compilations() as events:
        alone = [reply for pair in zip(prompts, settings, strict=True) for reply in engine.generate([pair[0]], pair[1])]
        together = engine.generate(prompts, settings)
        engine.score(prompts)
    stats = engine.stats()
    assert (events, stats.compilations) == ([], compiled)
    assert warming
    assert stats.evictions
    assert stats.drafted_tokens
    assert alone == together == start(**limits).generate(prompts, settings)
    assert before == alone[:1]


@pytest.mark.long
def test_warming_up_compiles_the_steps_that_score_more_than_64_tokens(start):
    engine = start(draft=Lookup(), draft_tokens=3, max_context=90, max_batch=4, max_step_tokens=300)
    engine.warm_up()
    before = engine.stats()
    with compilations() as events:
        handle = engine.submit([9], Sampling(seed=1, max_tokens=89, logit_bias={9: 30}))
        for count in (1, 4):
            engine.score([tiny.tokens(80, seed) for seed in range(count)])
        handle.result()
        steps = engine.stats().steps
        engine.score([tiny.tokens(80)])
    assert (events, engine.stats().compilations, engine.stats().steps) == ([], before.compilations, steps + 1)
