import dataclasses
import math

import chex
import jax
import numpy as np
import pytest

from samesay import InputError, Sampling
from samesay.cache import Span, make_batch
from samesay.decode import Row, digest, make_draws, step
from samesay.model import forward
from tests import tiny


@pytest.mark.fused
def test_the_pure_step_gives_the_engines_bits_and_settings_never_retrace_it(pretrained, engine):
    model, prompt = pretrained().model, tiny.tokens(30)
    chex.clear_trace_counter()
    compiled = jax.jit(chex.assert_max_traces(step, n=2), donate_argnums=1)  # the prompt's shape, and one token's
    for settings in [{"temperature": 0}, {"top_k": 5, "top_logprobs": 2}, {"top_p": 0.7, "min_p": 0.01}]:
        sampling = Sampling(seed=11, max_tokens=6, ignore_eos=True, **settings)
        cache, tokens, logprobs, known = model.empty_cache(3), list(prompt), [], 0
        for _ in range(6):
            batch = make_batch([Span(tokens[known:], known, [2, 0, 1])])
            drawn, cache = compiled(model, cache, batch, make_draws([Row(sampling, 0, digest(tokens))]))
            known = len(tokens)
            tokens += drawn.tokens.tolist()
            logprobs += drawn.logprobs.tolist()
        [reply] = engine.generate([prompt], sampling)
        assert (reply.tokens, reply.logprobs) == (tokens[30:], logprobs)


def test_a_given_token_is_scored_and_has_no_sampling_logprob(pretrained, engine):
    model, draws = pretrained().model, make_draws([Row(Sampling(seed=1), 0, (1, 2), given=9)])
    drawn, _ = jax.jit(step)(model, model.empty_cache(1), make_batch([Span([4, 5], 0, [0])]), draws)
    assert drawn.logprobs.tolist() == engine.score([[4, 5, 9]])[0][1:]
    assert math.isnan(drawn.sampling_logprobs[0])


def test_the_step_runs_under_pmap(pretrained):
    model = pretrained().model
    inputs = model.empty_cache(1), make_batch([Span([4, 5], 0, [0])]), make_draws([Row(Sampling(seed=1), 0, (1, 2))])
    mapped, _ = jax.pmap(step, in_axes=(None, 0, 0, 0))(model, *jax.tree.map(lambda x: x[None], inputs))
    chex.assert_trees_all_equal(jax.tree.map(lambda x: x[0], jax.device_get(mapped)), jax.jit(step)(model, *inputs)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "seed"), ({"seed": 0, "stop": "."}, "stop"), ({"seed": 0, "kv_budget": 99}, "kv_budget")],
)
def test_settings_that_need_the_host_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        make_draws([Row(Sampling(**settings), 0, (0, 0))])


def test_a_batch_cannot_be_moved_without_its_slots_and_two_branches_cannot_write_one_page(pretrained):
    model, batch = pretrained().model, make_batch([Span([4], 20, [0, 1]), Span([5], 20, [0, 1]), Span([6], 16, [0, 2])])
    assert batch.positions.tolist() == [20, 20, 16]
    with pytest.raises(TypeError, match="positions"):
        dataclasses.replace(batch, positions=batch.positions + 1)
    with pytest.raises(InputError, match="span 0 writes to a page that another writes too"):
        forward(model, model.empty_cache(3), batch)

    def traced(model, token, start):
        spans = [Span([token], start, [0, 1]), Span([5], 20, [0, 1]), Span([6], start - 4, [0, 2])]
        return forward(model, model.empty_cache(3), make_batch(spans))[0]

    assert np.isnan(jax.jit(traced)(model, 4, 20)).all(axis=1).tolist() == [True, True, False]
