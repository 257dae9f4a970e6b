import random

import jax
import pytest

from samesay import Sampling
from samesay.serving import memory
from samesay.serving.drafters import Lookup
from samesay.serving.limits import MOST_BIASES, Wishes
from tests import tiny
from tests.compiling import compilations


def every_kind_of_request():
    rng = random.Random(0)
    kinds = [{}, {"repetition_penalty": 1.2}, {"beams": 3}, {"top_logprobs": 5, "n": 3}, {"mirostat_tau": 3}]
    kinds += [{"kv_budget": slots} for slots in (16, 17, 32, 33)]
    kinds += [{"logit_bias": dict.fromkeys(range(70), 0.5)}, {"stop_tokens": [7] * MOST_BIASES, "min_tokens": 2}]
    for kind in kinds * 2:
        yield tiny.tokens(6) * rng.randint(1, 7), Sampling(seed=1, max_tokens=rng.randint(2, 20), **kind)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_nothing_compiles_after_warming_up_and_no_reply_changes(start, pretrained, drafter):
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


def test_a_command_sizes_its_pool_from_free_memory_but_no_larger_than_a_batch_can_use(caplog):
    wishes = Wishes(max_batch=8, owns_device=True)
    assert wishes.complete(1600, 1000, spare_bytes=3_200_000).num_pages == 200
    assert wishes.complete(1600, 1000, spare_bytes=10**12).num_pages == 800
    assert not caplog.text
    assert wishes.complete(1600, 1000, spare_bytes=160_000).num_pages == 10
    assert "room for 160 tokens, short of a context of 1600" in caplog.text


def test_an_accelerator_keeps_room_for_a_steps_temporaries(pretrained, monkeypatch):
    class Chip:
        platform = "gpu"

        def memory_stats(self):
            return {"bytes_limit": 16 << 30, "bytes_in_use": 6 << 30}

    model = pretrained(dtype=None, quant=None).model
    monkeypatch.setattr(jax, "local_devices", lambda: [Chip()])
    assert memory.spare_bytes(model) == 8 << 30
