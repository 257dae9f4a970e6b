import math

import chex
import jax
import pytest

from samesay import InputError, Sampling
from samesay.cache import Span, make_batch
from samesay.decode import Row, digest, make_draws, step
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
