import dataclasses
import gc
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import samesay
from samesay import InputError, Sampling
from tests import oracle, tiny
from tests.compiling import compilations

PROMPT = tiny.tokens(20)
LONG = Sampling(seed=5, max_tokens=40, ignore_eos=True)
HI = [{"role": "user", "content": "Hi"}]


def reply_to(engine, prompt=PROMPT, **changes):
    [reply] = engine.generate([prompt], dataclasses.replace(LONG, **changes))
    return reply


def test_logprobs_are_the_models_own_and_sampling_logprobs_the_filtered_ones(engine):
    settings = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
    reply = reply_to(engine, top_logprobs=3, **settings)
    expected = oracle.logprobs(tiny.weights(), tiny.CONFIG, PROMPT + reply.tokens)[19:-1]
    for row, token, own, filtered, top in zip(
        expected, reply.tokens, reply.logprobs, reply.sampling_logprobs, reply.top_logprobs, strict=True
    ):
        assert own == pytest.approx(row[token], abs=1e-4)
        assert filtered == pytest.approx(np.log(oracle.filtered(row, **settings)[token]), abs=1e-4)
        assert list(top) == np.argsort(-row)[:3].tolist()
        assert list(top.values()) == pytest.approx(row[list(top)], abs=1e-4)


def test_with_neutral_settings_the_two_logprobs_are_equal(engine):
    reply = reply_to(engine)
    assert reply.logprobs == reply.sampling_logprobs


@pytest.mark.slow
def test_pairs_of_tokens_follow_the_models_joint_distribution(engine):
    """A key reused from one step to the next would pass a test of single tokens."""
    settings, count = {"temperature": 1.5, "top_k": 4}, 4000

    def following(tokens):
        p = oracle.filtered(oracle.logprobs(tiny.weights(), tiny.CONFIG, tokens)[-1], **settings)
        return [(token, p[token]) for token in np.flatnonzero(p).tolist()]

    joint = {(a, b): p * q for a, p in following([7]) for b, q in following([7, a])}
    replies = engine.generate([[7]], Sampling(seed=0, n=count, max_tokens=2, ignore_eos=True, **settings))
    pairs = [tuple(reply.tokens) for reply in replies]
    assert stats.chisquare([pairs.count(pair) for pair in joint], [count * p for p in joint.values()]).pvalue > 1e-3


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    weights = tiny.weights()
    weights["lm_head.weight"] *= 0
    with samesay.load(tiny.write(tmp_path_factory.mktemp("flat"), weights), num_pages=64) as engine:
        yield engine


def test_on_flat_logits_tokens_vary_from_step_to_step_and_repeat_on_a_rerun(flat):
    reply = reply_to(flat, max_tokens=64)
    assert len(set(reply.tokens)) > 48
    assert reply_to(flat, max_tokens=64) == reply


@pytest.mark.slow
def test_one_seed_over_many_prompts_gives_unrelated_replies(flat):
    prompts = [[a, b] for a in range(55) for b in range(55)]
    tokens = [reply.tokens[0] for reply in flat.generate(prompts, Sampling(seed=0, max_tokens=1))]
    assert stats.chisquare(np.bincount(tokens, minlength=301)).pvalue > 1e-3


def test_samples_differ_repeat_and_are_numbered(engine):
    replies = engine.generate([PROMPT], dataclasses.replace(LONG, n=8))
    assert len({tuple(reply.tokens) for reply in replies}) == 8
    assert engine.generate([PROMPT], dataclasses.replace(LONG, n=8)) == replies
    assert [reply.sample for reply in replies] == list(range(8))
    assert (reply_to(engine), reply_to(engine, first_sample=5)) == (replies[0], replies[5])


def test_seeds_use_all_their_bits(engine):
    seeds = [0, 1, 2**31, 2**32, 2**63 - 1, 2**63, 2**64 - 1]
    assert len({tuple(reply_to(engine, seed=seed).tokens) for seed in seeds}) == len(seeds)


def test_an_unset_seed_is_drawn_for_each_prompt_and_recorded(engine):
    first, second = engine.generate([PROMPT, PROMPT], dataclasses.replace(LONG, seed=None))
    assert first.tokens != second.tokens
    assert reply_to(engine, seed=second.record["sampling"]["seed"]) == second


def test_text_chat_and_ids_are_all_prompts_alone_or_in_a_list(engine):
    prompts = ["Hi", HI, PROMPT]
    replies = engine.generate(prompts, LONG)
    tokens = [engine.tokenizer.encode("Hi"), engine.tokenizer.encode("<s>[user]Hi</s>[assistant]"), PROMPT]
    assert [reply.prompt_tokens for reply in replies] == tokens
    assert [engine.generate(prompt, LONG)[0] for prompt in prompts] == replies
    assert engine.generate(jnp.array([PROMPT]), LONG) == engine.generate([np.array(PROMPT)], [LONG]) == replies[2:]
    assert engine.generate([]) == []
    assert engine.score([[5]]) == [[]]


def test_an_end_token_is_in_the_tokens_and_not_in_the_text(tmp_path, engine):
    whole = reply_to(engine).tokens
    tiny.write_json(tiny.write(tmp_path) / "generation_config.json", {"eos_token_id": [whole[30], whole[9]]})
    with samesay.load(tmp_path, num_pages=64) as ending:
        assert reply_to(ending).tokens == whole
        for reply in (reply_to(ending, ignore_eos=False), reply_to(engine, stop_tokens=[whole[9]])):
            assert (reply.tokens, reply.finish_reason) == (whole[:10], "stop")
            assert reply.text == engine.tokenizer.decode(whole[:9])
        assert reply_to(ending, PROMPT + whole[:10], ignore_eos=False).tokens == whole[10:31]


def test_stop_strings_end_the_reply_and_false_starts_do_not(engine):
    whole = reply_to(engine, max_tokens=200)
    stop = re.search("[!-~]{3}", whole.text)
    chunks = list(engine.stream(PROMPT, dataclasses.replace(LONG, max_tokens=200, stop=stop.group())))
    reply = chunks[-1].reply
    assert "".join(chunk.text for chunk in chunks) == reply.text == whole.text[: stop.start()]
    assert (chunks[-1].finish_reason, reply.tokens) == ("stop", whole.tokens[: len(reply.tokens)])
    assert stop.group() in engine.tokenizer.decode(reply.tokens)
    assert stop.group() not in engine.tokenizer.decode(reply.tokens[:-1])
    assert reply_to(engine, max_tokens=200, stop=whole.text[-4:] + "never").text == whole.text


def test_prompts_around_the_context_limit(engine):
    reply = reply_to(engine, tiny.tokens(255))
    assert (len(reply.tokens), reply.finish_reason) == (1, "length")
    for length in (256, 257):
        with pytest.raises(InputError, match=f"has {length} tokens.*context of 256.*truncate"):
            reply_to(engine, tiny.tokens(length))
    assert len(engine.score([tiny.tokens(256)])[0]) == 255
    with pytest.raises(InputError, match="has 257 tokens"):
        engine.score([tiny.tokens(257)])


def test_truncation_keeps_the_start_token_and_the_newest_and_is_recorded(engine):
    prompt = [tiny.START, *tiny.tokens(299)]
    reply = reply_to(engine, prompt, truncate=True)
    assert reply.prompt_tokens == [tiny.START, *prompt[-215:]]
    assert (len(reply.tokens), reply.record["dropped_tokens"]) == (40, 84)
    assert engine.replay(reply.record) == reply
    assert len(reply_to(engine, prompt, truncate=True, max_tokens=999).prompt_tokens) == 128
    assert reply_to(engine, truncate=True) == reply_to(engine)


def test_a_request_larger_than_the_pool_is_refused_and_one_that_just_fits_runs(start, engine):
    small = start(num_pages=4)
    with pytest.raises(InputError, match=r"needs 7 pages.*pool has 4"):
        small.score([tiny.tokens(100)])
    with pytest.raises(InputError, match=r"needs 5 pages.*pool has 4"):
        reply_to(small, max_tokens=46)
    assert reply_to(small, max_tokens=45) == reply_to(engine, max_tokens=45)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "empty"),
        ([5, 301], {}, "token id 301 is out of range"),
        ([-1], {}, "token id -1 is out of range"),
        ([2**70], {}, "out of range"),
        ([1.0], {}, "token id must be an integer"),
        ([[1]], {}, "token id must be an integer"),
        (None, {}, "a prompt is text"),
        (b"Hi", {}, "a prompt is text"),
        (HI[0], {}, "a prompt is text"),
        ("\ud83d", {}, "not valid Unicode"),
        ([{"content": "Hi"}], {}, "message 0 must be like"),
        ([*HI, {"role": "user", "content": None}], {}, "content of message 1"),
        ([5], {"stop_tokens": [301]}, "stop token 301 is out of range"),
    ],
)
def test_a_bad_request_is_named_before_any_work_starts(engine, prompt, settings, message):
    with pytest.raises(InputError, match=rf"prompts\[1\]: .*{message}"):
        engine.generate(["good", prompt], [LONG, Sampling(**settings)])
    for door in (engine.stream, engine.submit):
        with pytest.raises(InputError, match=message):
            door(prompt, Sampling(**settings))
    assert engine.stats().steps == 0


def test_sampling_must_be_one_for_all_or_one_each(engine):
    with pytest.raises(InputError, match="2 prompts but 1"):
        engine.generate(["a", "b"], [LONG])
    with pytest.raises(InputError, match=r"must be a samesay\.Sampling"):
        engine.generate(["a"], {"seed": 1})


@pytest.mark.parametrize(
    "limits",
    [
        {"page_size": 0},
        {"num_pages": 0},
        {"num_pages": 2**31 - 1},
        {"max_batch": 1.5},
        {"max_step_tokens": -1},
        {"max_context": 257},
        {"prefix_cache": "no"},
    ],
    ids=str,
)
def test_bad_limits_are_refused_by_name(folder, limits):
    with pytest.raises(InputError, match=next(iter(limits))):
        samesay.load(folder, **limits)


@pytest.mark.parametrize("quant", [None, "int8"])
def test_logits_that_are_not_finite_fail_that_request_alone(tmp_path, quant):
    weights = tiny.weights()
    weights["model.embed_tokens.weight"][300, 5] = np.nan
    prefix, sampling = tiny.tokens(40), dataclasses.replace(LONG, max_tokens=8)
    with samesay.load(tiny.write(tmp_path, weights), quant=quant, num_pages=64) as engine:
        expected = engine.generate([prefix], sampling)
        engine.release_cache()
        bad, *good = engine.generate([[*prefix, 300, 7], prefix], sampling)
        assert (bad.finish_reason, bad.tokens) == ("error", [])
        assert "not finite" in bad.error
        assert engine.stats().cached_tokens == 32  # it read pages that the bad request wrote
        assert good == expected
        assert np.isnan(engine.score([[5, 6, 300, 7]])[0]).tolist() == [False, False, True]


def test_a_reply_a_model_and_an_engine_print_briefly(engine, pretrained):
    [reply] = engine.generate([PROMPT], Sampling(seed=0, max_tokens=200, ignore_eos=True, top_logprobs=5))
    assert repr(reply).endswith("finish_reason='length', 200 tokens after 20)")
    assert "layers=2" in repr(engine)
    assert max(len(show(x)) for x in (reply, engine, pretrained(), pretrained().model) for show in (repr, str)) < 400


def test_nothing_compiles_once_each_bucket_has_run(start):
    engine = start(max_step_tokens=40, num_pages=61)
    for length in (1, 4, 16, 40):
        reply_to(engine, tiny.tokens(length, length), max_tokens=1)
    with compilations() as events:
        prompts = [tiny.tokens(n) for n in range(1, 90, 7)]
        engine.generate(prompts, [Sampling(top_k=n, top_p=1 / (n + 1), n=2, max_tokens=n + 1) for n in range(13)])
        engine.score(prompts)
        assert (events, engine.stats().compilations) == ([], 4 * 2 + 2)  # two for each bucket, and two writes
        jax.jit(lambda x: x + 1)(1)
        assert events  # the listener does hear compilations


@pytest.mark.long
def test_the_programs_of_processors_that_are_no_longer_used_are_freed(engine, monkeypatch):
    monkeypatch.setattr("samesay.serving.device.launcher._MOST_PASSING", 1)
    mappings = []
    for token in range(4):
        engine.generate([[5]], Sampling(max_tokens=1, processors=[lambda x, _, at=token: x.at[at].add(1.0)]))
        gc.collect()
        mappings.append(Path("/proc/self/maps").read_bytes().count(b"\n"))
    assert mappings[3] < mappings[1] + 30
