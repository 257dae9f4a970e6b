"""Penalties, biases, min_tokens, Mirostat and processors, through the engine."""

import dataclasses
import functools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import samesay
from samesay import InputError, ReplayError, Sampling
from samesay.decode import Row, make_draws
from samesay.decode.editing import edit
from samesay.decode.processors import Frozen
from samesay.decode.sampler import Weightless, sample
from tests import oracle, tiny
from tests.kernels.helpers import assert_row_invariant, assert_same_bits, normal

PROMPT = [5, 9, 5, *tiny.tokens(20)]
PLAIN = Sampling(seed=1, max_tokens=40, ignore_eos=True)


def with_(**settings):
    return dataclasses.replace(PLAIN, **settings)


def no_echo(logits, history):
    return logits.at[history.tokens[history.length - 1]].set(-jnp.inf)


def count_up(logits, history):
    return jnp.where(jnp.arange(len(logits)) == 10 + history.length - history.prompt_length, logits, -jnp.inf)


def test_the_edits_apply_in_their_order(engine):
    sampling = with_(
        temperature=0.7,
        logit_bias={5: 4, 9: -2, 77: 6},
        repetition_penalty=1.5,
        frequency_penalty=0.3,
        presence_penalty=-0.7,
        processors=[lambda logits, _: 0.5 * logits],
    )
    [reply] = engine.generate([PROMPT], sampling)
    assert max(map(reply.tokens.count, reply.tokens)) > 1
    raw = oracle.logits(tiny.weights(), tiny.CONFIG, PROMPT + reply.tokens)[len(PROMPT) - 1 :]
    for index, token in enumerate(reply.tokens):
        logits, counts = raw[index].copy(), np.bincount(reply.tokens[:index], minlength=301)
        logits[[5, 9, 77]] += [4, -2, 6]
        seen = list({*PROMPT, *reply.tokens[:index]})
        logits[seen] *= np.where(logits[seen] < 0, 1.5, 1 / 1.5)
        logits -= 0.3 * counts - 0.7 * (counts > 0)
        assert reply.sampling_logprobs[index] == pytest.approx(log_softmax(0.5 * logits / 0.7)[token], abs=1e-4)
    assert engine.score([PROMPT + reply.tokens])[0][-40:] == reply.logprobs


@pytest.mark.fused
def test_an_edited_row_keeps_its_bits_in_any_batch_and_a_neutral_one_is_untouched(kernels):
    rng = np.random.default_rng(0)
    choices = [PLAIN, with_(repetition_penalty=1.3, frequency_penalty=0.37, presence_penalty=0.11, logit_bias={3: 0.1})]
    rows = [Row(choices[i % 2], 0, (0, 0), -1, rng.integers(0, 30, 200).tolist(), 20) for i in range(21)]
    logits, edits, lengths = 9 * normal(21, 1003), make_draws(rows).edits, np.full(21, 200, np.int32)
    assert_row_invariant(lambda live, *arrays: edit(kernels.maths, *arrays, (), live), logits, edits, lengths)
    assert_same_bits(jax.jit(edit, static_argnums=0)(kernels.maths, logits, edits, lengths, (), 21)[::2], logits[::2])


@pytest.mark.slow
def test_a_request_is_the_same_beside_others_with_edits_and_when_planned_ahead(start):
    settings = [
        PLAIN,
        with_(presence_penalty=2, mirostat_tau=4),
        with_(processors=[no_echo]),
        with_(processors=[count_up]),
    ]
    alone = [start().generate([PROMPT], sampling)[0] for sampling in settings]
    assert alone[3].tokens == list(range(10, 50))
    tight = start(overlap=True, num_pages=8, max_step_tokens=4)
    assert tight.generate([PROMPT] * 4, settings) == alone
    assert tight.stats().preemptions > 0


@pytest.mark.parametrize(
    "ending", [{"logit_bias": {tiny.END: 50}}, {"logit_bias": {7: 50}, "stop_tokens": [7], "ignore_eos": True}]
)
def test_min_tokens_holds_back_end_and_stop_tokens(engine, ending):
    [reply] = engine.generate([PROMPT], Sampling(seed=1, min_tokens=6, **ending))
    assert (len(reply.tokens), reply.finish_reason) == (7, "stop")


def test_min_tokens_passes_over_stop_strings_and_gives_way_to_the_context(start):
    [letter] = start().tokenizer.encode("x")[1:]
    sampling = Sampling(seed=1, min_tokens=6, logit_bias={letter: 50}, stop="x")
    assert start().generate([PROMPT], sampling)[0].text == "xxxxxx"
    assert start(max_context=len(PROMPT) + 3).generate([PROMPT], sampling)[0].finish_reason == "length"


@pytest.mark.parametrize("tau", [2, 4.5])
def test_mirostat_holds_its_target_surprise(engine, tau):
    [reply] = engine.generate([PROMPT], with_(mirostat_tau=tau, temperature=1.5, max_tokens=230))
    surprises = -np.array(reply.sampling_logprobs) / math.log(2)
    assert surprises[60:].mean() == pytest.approx(tau, abs=0.1)
    # Each cut is the one that the paper's rule gives.
    raw, allowance = oracle.logits(tiny.weights(), tiny.CONFIG, PROMPT + reply.tokens)[len(PROMPT) - 1 :], 2 * tau
    for logits, token, surprise in zip(raw[:30], reply.tokens, surprises, strict=False):
        p = oracle.filtered(logits, 1.5)
        assert surprise == pytest.approx(-np.log2(p[token] / p[p >= min(2**-allowance, p.max())].sum()), abs=1e-3)
        allowance -= 0.1 * (surprise - tau)


@pytest.mark.parametrize("spoil", [lambda x, _: x * jnp.nan, lambda x, _: jnp.full_like(x, -jnp.inf)])
def test_a_processor_that_leaves_nothing_to_draw_fails_its_own_request(engine, spoil):
    good, bad = engine.generate([PROMPT] * 2, [PLAIN, with_(processors=[spoil])])
    assert (bad.finish_reason, "rule out every token or hold NaN" in bad.error) == ("error", True)
    assert [good] == engine.generate([PROMPT], PLAIN)


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda x, _: x if x[0] > 0 else -x, "cannot be traced"),
        (lambda x: x, "cannot be traced"),
        (lambda x, _: (x,), r"must return float32\[301\]"),
        (lambda x, _: x[1:], r"must return float32\[301\]"),
        (lambda x, _: x.astype(jnp.bfloat16), r"must return float32\[301\]"),
        (lambda x, _: jax.pure_callback(np.abs, x, x), "must be pure"),
    ],
)
def test_a_processor_that_cannot_run_is_refused_at_the_door(engine, processor, message):
    with pytest.raises(InputError, match=message):
        engine.generate([PROMPT], with_(processors=[processor]))


def test_biases_can_rule_out_every_token(engine):
    sampling = Sampling(
        min_tokens=1, logit_bias={token: np.float32("-inf") for token in range(301) if token != tiny.END}
    )
    assert "rule out every token" in engine.generate([PROMPT], sampling)[0].error


@pytest.mark.parametrize("hold", [int, np.array, jnp.array, lambda x: jnp.full(2000, x)], ids=list("abcd"))
def test_a_processor_is_known_by_what_it_computes_when_its_request_comes(hold):
    def frozen(token):
        held = hold(token)
        return Frozen.of(lambda logits, _: logits.at[held].add(1), 301, 256)

    assert frozen(7) == frozen(7) != frozen(8)


@pytest.mark.slow
def test_a_processor_sees_the_same_history_beside_any_neighbour_and_is_never_stale(tmp_path):
    engine, wanted = samesay.load(tiny.write(tmp_path, max_position_embeddings=600), max_step_tokens=4), [7]

    def force(logits, history):
        return logits.at[wanted[0] + len(history.tokens) // 512].add(99).at[history.tokens].add(0.01)

    sampling, neighbour = with_(processors=[force], max_tokens=3), with_(presence_penalty=1, max_tokens=99)
    [alone] = engine.generate([[5]], sampling)
    long = engine.submit(tiny.tokens(490), neighbour)
    next(iter(long))
    assert (engine.generate([[5]], sampling), alone.tokens) == ([alone], [8] * 3)
    long.cancel()
    wanted[0] = 20
    assert engine.generate([tiny.tokens(511)], sampling)[0].tokens == [21, 21, 28]
    with pytest.raises(InputError, match="cannot be traced at width 4096"):
        engine.generate([[5]], with_(processors=[lambda x, h: x + (h.tokens + jnp.arange(512)).sum().astype(x.dtype)]))


def test_a_record_holds_the_new_settings_and_needs_its_processors(engine):
    [reply] = engine.generate([PROMPT], with_(logit_bias={"9": -math.inf}, typical_p=0.9, processors=[no_echo]))
    record = json.loads(json.dumps(reply.record, allow_nan=False))
    assert (record["sampling"]["processors"], record["sampling"]["logit_bias"]) == (["no_echo"], [[9, -1e30]])
    assert engine.replay(record, processors=[no_echo]) == reply
    with pytest.raises(ReplayError, match=r"needs the processors \['no_echo'\], but was given \[\]"):
        engine.replay(record)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"typical_p": 0}, "typical_p"),
        ({"mirostat_tau": 0}, "mirostat_tau"),
        ({"mirostat_eta": 0.5}, "does nothing without mirostat_tau"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"frequency_penalty": math.nan}, "frequency_penalty"),
        ({"logit_bias": {3: math.inf}}, "a logit bias"),
        ({"logit_bias": {3: 1, "3": 2}}, "twice"),
        ({"logit_bias": {"the": 1}}, "a token of logit_bias"),
        ({"logit_bias": [3]}, "must map token ids"),
        ({"logit_bias": {301: 1}}, "out of range"),
        ({"min_tokens": 41}, "cannot exceed max_tokens"),
        ({"processors": [3]}, "each processor"),
        ({"processors": no_echo}, "must be a list"),
    ],
)
def test_bad_settings_are_refused(engine, settings, message):
    with pytest.raises(InputError, match=message):
        engine.generate([PROMPT], with_(**settings))


def test_more_rows_than_are_edited_at_once_keep_their_bits(pretrained):
    rows = [Row(with_(seed=i, frequency_penalty=0.5), 0, (0, i), -1, PROMPT[: 3 + i % 9], 2) for i in range(140)]
    logits, lengths = normal(140, 301), np.int32([len(row.tokens) for row in rows])
    draw = jax.jit(functools.partial(sample, Weightless.of(pretrained().model)))
    whole = draw(logits, make_draws(rows), lengths, np.int32(135))
    part = draw(logits[120:135], make_draws(rows[120:135]), lengths[120:135], np.int32(15))
    jax.tree.map(lambda all_, own: assert_same_bits(all_[120:135], own), whole, part)
