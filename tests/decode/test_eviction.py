import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import softmax

import samesay
from samesay import InputError, Sampling
from samesay.cache import Span, make_batch
from samesay.cache.budget import Budget
from samesay.decode.eviction import evict, make_eviction
from samesay.model import forward
from tests import oracle, tiny

BUDGET, TOKENS = Budget.of(50), tiny.tokens(50)
SOURCE, TARGET = [7, 2, 5, 0], [3, 7, 1]
SAMPLING = Sampling(seed=2, max_tokens=60, ignore_eos=True, kv_budget=40)


def stored(model, layer, pages, count):
    """`[count, 2, kv_heads, width]`"""
    paged = model.kernels.from_pages(layer[np.array(pages)], 20)
    return np.asarray(paged.reshape(-1, *paged.shape[2:])[:count])


def evicted(model, kv_quant=None):
    _, before = jax.jit(forward)(model, model.empty_cache(8, 16, kv_quant), make_batch([Span(TOKENS, 0, SOURCE)]))
    return before, jax.jit(evict)(model, before, make_eviction(TOKENS, BUDGET, SOURCE, TARGET, 16))


def kept_slots(model, before, after, head):
    """Which of the old slots each new one is a bit-for-bit copy of."""
    old, new = stored(model, before, SOURCE, 50)[:, :, head], stored(model, after, TARGET, BUDGET.kept)[:, :, head]
    return [[row.tobytes() for row in old].index(row.tobytes()) for row in new]


def test_each_head_keeps_the_first_the_recent_and_the_most_attended(pretrained, monkeypatch):
    model, seen, attention = pretrained().model, [], oracle.attention
    monkeypatch.setattr(oracle, "attention", lambda q, k, v: seen.append((q, k)) or attention(q, k, v))
    oracle.logprobs(tiny.weights(), tiny.CONFIG, TOKENS)
    before, after = evicted(model)
    choices = set()
    for (queries, keys), old, new in zip(seen, before.layers, after.layers, strict=True):
        for head in range(2):
            scores = np.einsum("qgd,kd->gqk", queries[:, 3 * head : 3 * head + 3], keys[:, head]) / 20**0.5
            importance = softmax(np.where(np.tri(50, dtype=bool), scores, -np.inf), axis=-1)[:, -BUDGET.window :].sum(
                (0, 1)
            )
            importance[: BUDGET.first] = importance[-BUDGET.recent :] = np.inf
            expected = sorted(np.argsort(-importance)[: BUDGET.kept])
            assert kept_slots(model, old, new, head) == expected
            choices.add(tuple(expected))
    assert len(choices) == 4


@pytest.mark.parametrize(("dtype", "kv_quant"), [("bfloat16", None), ("float32", "int8")])
def test_slots_move_unchanged_and_only_the_target_pages_are_written(pretrained, dtype, kv_quant):
    model = pretrained(dtype=dtype).model
    before, after = evicted(model, kv_quant)
    for old, new in zip(before.layers, after.layers, strict=True):
        assert np.flatnonzero((old != new).reshape(8, -1).any(axis=1)).tolist() == sorted(TARGET)
        assert kept_slots(model, old, new, 1)[-BUDGET.recent :] == list(range(50 - BUDGET.recent, 50))


def test_it_needs_no_memory_in_proportion_to_the_pool(pretrained):
    model, eviction = pretrained(dtype="bfloat16").model, make_eviction(TOKENS, BUDGET, SOURCE, TARGET, 16)
    caches = (jax.eval_shape(lambda n=n: model.empty_cache(n)) for n in (100, 1000))
    programs = (jax.jit(evict, donate_argnums=1).lower(model, cache, eviction).compile() for cache in caches)
    assert len({program.memory_analysis().temp_size_in_bytes for program in programs}) == 1


@pytest.mark.slow
def test_tokens_keep_their_positions_when_their_slots_move(tmp_path):
    """With one layer and one head, what is left in the cache is just a shorter text at its old positions."""
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 1}
    model = samesay.model.load(tiny.write(tmp_path, **sizes)).model
    before, after = evicted(model)
    kept = kept_slots(model, before.layers[0], after.layers[0], 0)
    batch = make_batch([Span([9], 50, TARGET, evicted=50 - BUDGET.kept)])
    expected = oracle.logprobs(tiny.weights(**sizes), tiny.CONFIG | sizes, [*np.take(TOKENS, kept), 9], [*kept, 50])[-1]
    np.testing.assert_allclose(jax.nn.log_softmax(forward(model, after, batch)[0][0]), expected, atol=1e-4)


def test_a_budget_changes_nothing_until_it_is_reached(engine):
    prompt = tiny.tokens(20)
    free, held = engine.generate([prompt] * 2, [dataclasses.replace(SAMPLING, kv_budget=None), SAMPLING])
    assert held.logprobs[:21] == free.logprobs[:21]
    assert held.logprobs[21] != free.logprobs[21]
    assert engine.stats().evictions == 4  # at positions 40, 50, 60 and 70
    assert engine.replay(held.record) == held


def test_with_a_budget_a_sequence_may_be_far_longer_than_the_pool(start, engine):
    small, prompt = start(num_pages=3), tiny.tokens(150)
    assert small.generate([prompt], SAMPLING) == engine.generate([prompt], SAMPLING)
    assert small.stats().preemptions == 0
    with pytest.raises(InputError, match="needs 4 pages"):
        small.generate([prompt], dataclasses.replace(SAMPLING, kv_budget=49))
    with pytest.raises(InputError, match="kv_budget must be"):
        small.score([prompt], kv_budget=3)


def test_evicting_leaves_a_shared_prefix_intact(start):
    prompt, plain = tiny.tokens(38), dataclasses.replace(SAMPLING, kv_budget=None)
    [expected] = start().generate([prompt], plain)
    engine = start()
    assert engine.generate([prompt] * 2, [plain, SAMPLING])[0] == expected
    engine.generate([prompt], SAMPLING)
    assert engine.generate([prompt], plain) == [expected]
    assert (engine.stats().cached_tokens, engine.stats().evictions) == (3 * 32, 12)


@pytest.mark.fused
@pytest.mark.slow
def test_an_eviction_holds_one_layers_copies_at_a_time(tmp_path):
    model = samesay.model.load(tiny.write(tmp_path, num_hidden_layers=8)).model
    eviction, cache = make_eviction([0] * 4096, Budget.of(4096), range(256), range(192), 16), model.empty_cache(256)
    compiled = jax.jit(evict, donate_argnums=1).lower(model, cache, eviction).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * cache.nbytes
