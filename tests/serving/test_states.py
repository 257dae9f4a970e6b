"""A recurrent layer's state is reused, forked and rolled back with no change to any bit."""

import dataclasses

import jax
import numpy as np
import pytest

import samesay
from samesay import InputError, Sampling
from samesay.decode import advance, generate, prefill, rewind, take
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from samesay.serving.execution import sizing
from tests import families, tiny

pytestmark = pytest.mark.slow

TEXT = tiny.tokens(230)
SAMPLING = Sampling(seed=1, max_tokens=20, ignore_eos=True)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    loaded = samesay.model.load(families.write(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text"))
    return lambda **_: loaded


def reused(engine, prompt):
    """How many of a prompt's tokens were not computed, once its reply is known to be the cold one."""
    before = engine.stats().cached_tokens
    [reply], after = engine.generate([prompt], SAMPLING), engine.stats().cached_tokens
    [cold] = engine.generate([prompt], dataclasses.replace(SAMPLING, cache_salt=f"cold {engine.stats().steps}"))
    assert (reply, engine.stats().cached_tokens) == (cold, after)
    return after - before


def test_a_prefix_is_reused_up_to_its_last_snapshot(engine):
    [first] = engine.generate([TEXT], SAMPLING)
    assert reused(engine, TEXT) == 224  # the prompt's last full page
    assert reused(engine, TEXT + first.tokens[:15]) == 240  # and the reply's, as in a chat's next turn
    assert reused(engine, [*TEXT[:190], 7]) == 128  # a fixed position
    assert reused(engine, [*TEXT[:180], 8]) == 176  # where the last one parted from the first


def test_beams_and_continuations_fork_the_state(engine, start):
    replies = engine.generate([TEXT[:41]], Sampling(beams=3, n=3, max_tokens=12, ignore_eos=True))
    assert engine.stats().computed_tokens == 41 + 11 * 3
    found = (cold := start()).loglikelihood([(TEXT[:41], reply.tokens) for reply in replies])
    assert cold.stats().computed_tokens <= 41 + 12 * 3
    alone = [engine.score([TEXT[:41] + reply.tokens])[0][40:] for reply in replies]
    assert [reply.logprobs for reply in replies] == [x.logprobs for x in found] == alone


def test_requests_wait_for_a_seat_where_states_have_little_room(engine, start, monkeypatch):
    prompts = [tiny.tokens(17 + seed % 5, seed) for seed in range(24)]
    expected = engine.generate(prompts, sampling := dataclasses.replace(SAMPLING, max_tokens=8))
    monkeypatch.setattr(sizing, "_FIXED_BOUNDED_BYTES", 1)
    small = start()
    assert small.generate(prompts, sampling) == expected
    assert (engine.stats().steps, small.stats().steps) == (8, 16)
    assert small.stats().cache_bytes < engine.stats().cache_bytes / 3


def test_scoring_and_the_kit_follow_the_engines_order(engine, pretrained):
    model, [reply] = pretrained().model, engine.generate([TEXT[:75]], SAMPLING)
    assert generate(model, [TEXT[:75]], SAMPLING).logprobs[0].tolist() == reply.logprobs
    tokens = np.array([TEXT[:75] + reply.tokens])
    assert jax.jit(samesay.model.score)(model, tokens)[0, 74:].tolist() == reply.logprobs


def test_the_kit_forks_a_state_and_rewinds_it_as_far_as_it_says(pretrained):
    model, rows = pretrained().model, np.array([TEXT[:113]] * 2)
    _, state = prefill(model, rows, lengths=[113, 40], room=4)
    again, rewound = advance(model, rewind(take(state, [1, 0]), [39, 32]), np.array([7, 8]))
    rows[0, 1], rows[1, 81] = 7, 8
    assert np.array_equal(again, prefill(model, rows, lengths=[2, 82], room=4)[0])
    with pytest.raises(InputError, match="row 1 cannot be rewound so far"):
        rewind(rewound, [0, 3])  # it has been 113 long
    assert jax.jit(rewind)(state, np.int32([34, 34])).failed.tolist() == [True, False]


def test_the_states_pool_does_not_grow_with_the_context(pretrained):
    def size(**limits):
        with Engine(pretrained(), EngineConfig(max_batch=4, **limits)) as engine:
            return engine.stats().cache_bytes

    assert size(num_pages=128) - size(num_pages=64) == 64 * 16 * pretrained().model.cache_bytes_per_token()
