"""Steering vectors, in an engine and at every door."""

import dataclasses
import json
import tracemalloc

import jax
import numpy as np
import pytest

from samesay import InputError, ReplayError, Sampling, Steer, lab
from samesay.decode import draw, generate, prefill
from samesay.model import score
from samesay.serving.speculative.lookup import Lookup
from tests import tiny
from tests.cli.conftest import run  # noqa: F401
from tests.decode.test_generating import assert_replies

PROMPT, WIDTH = tiny.tokens(20) * 2, tiny.CONFIG["hidden_size"]
VECTORS = np.random.RandomState(0).normal(size=(2, WIDTH)).astype(np.float32)
PLAIN = Sampling(seed=1, max_tokens=12, ignore_eos=True)
FIRST = dataclasses.replace(PLAIN, steer=[Steer(1, VECTORS[0])])
SECOND = dataclasses.replace(PLAIN, steer=[Steer(0, VECTORS[1]), Steer(1, VECTORS[0])])


@pytest.mark.fused
def test_steered_requests_and_their_neighbours_keep_their_bits_and_share_only_their_own_prefixes(start):
    settings = [FIRST, PLAIN, SECOND]
    cold = [start().generate([PROMPT], sampling)[0] for sampling in settings]
    assert len({reply.record["outcome"] for reply in cold}) == 3
    engine = start()
    assert engine.generate([PROMPT] * 3, settings) == cold
    assert engine.generate([PROMPT] * 3, settings[::-1]) == cold[::-1]  # in each other's slots
    assert engine.stats().cached_tokens == 3 * 32
    for sampling, reply in zip(settings, cold, strict=True):
        assert engine.score([PROMPT + reply.tokens], steer=sampling.steer)[0][-12:] == reply.logprobs
        scored = engine.loglikelihood([(PROMPT, reply.tokens), (PROMPT, reply.tokens[:3])], steer=sampling.steer)
        assert [x.logprobs for x in scored] == [reply.logprobs, reply.logprobs[:3]]
    engine.release_cache()
    record = json.loads(json.dumps(cold[2].record))
    assert engine.replay(record) == cold[2]
    record["sampling"]["steer"][0]["vector"][0] += 1
    with pytest.raises(ReplayError):
        engine.replay(record)
    assert "steer at layers [1] against nowhere" in str(lab.explain(cold[0].record, cold[1].record).differences)


@pytest.mark.slow
def test_they_keep_them_under_drafts_preemption_eviction_and_beams(start, pretrained):
    changes = [{"max_tokens": 40}, {"kv_budget": 33}, {"beams": 2, "seed": None}]
    settings = [dataclasses.replace(x, **change) for change in changes for x in (FIRST, PLAIN, SECOND)]
    alone = [start().generate([PROMPT], sampling)[0] for sampling in settings]
    for drafter in (Lookup(), pretrained()):
        engine = start(draft=drafter, draft_tokens=3, num_pages=9, max_step_tokens=16, overlap=True)
        assert engine.generate([PROMPT] * 9, settings) == alone
    stats = engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert min(stats.preemptions, stats.evictions) > 0


@pytest.mark.slow
def test_it_is_a_patch_of_the_residual_stream_and_the_pure_functions_agree(pretrained, engine):
    model, [reply] = pretrained().model, engine.generate([PROMPT], SECOND)
    patch = {
        ("residual", 0): lambda x: x + VECTORS[1][None, None],
        ("residual", 1): lambda x: x + VECTORS[0][None, None],
    }
    scored = jax.jit(lambda model: score(model, [PROMPT + reply.tokens], patch=patch))(model)
    assert scored[0, 39:].tolist() == reply.logprobs
    assert_replies(jax.jit(lambda model: generate(model, [PROMPT], SECOND))(model), [reply])
    logits, state = prefill(model, [PROMPT], steer=SECOND.steer, room=1)
    assert draw(logits, state, SECOND).logprobs.tolist() == reply.logprobs[:1]
    with pytest.raises(InputError, match="give them to prefill"):
        draw(logits, state, FIRST)


def test_a_flag_and_a_batch_row_give_the_librarys_reply(run, engine, tmp_path):  # noqa: F811
    [reply], steer = engine.generate(["ab"], FIRST), json.dumps([{"layer": 1, "vector": VECTORS[0].tolist()}])
    flags = "--seed=1", "--max-tokens=12", "--ignore-eos", "--num-pages=64"
    (tmp_path / "in.csv").write_text('prompt,steer\nab,"{}"\n'.format(steer.replace('"', '""')))
    (tmp_path / "in.txt").write_text("ab\n")
    for source, more in (("in.csv", []), ("in.txt", ["--steer", steer])):
        assert run("batch", tmp_path / source, out := tmp_path / f"{source}.jsonl", *flags, *more)[0] == 0
        assert json.loads(out.read_text())["record"] == reply.record


@pytest.mark.parametrize(
    ("steer", "message"),
    [
        (lambda: Steer(2, VECTORS[0]), "layer 2 cannot be steered"),
        (lambda: Steer(-1, VECTORS[0]), "layer must be an integer"),
        (lambda: Steer(0, VECTORS[0, :5]), "has 5 values"),
        (lambda: Steer(0, VECTORS), "one row of finite numbers"),
        (lambda: Steer(0, [1e39]), "one row of finite numbers"),
        (lambda: Steer(0, ["1"]), "one row of finite numbers"),
        (lambda: Steer(0, [True, 0.5]), "one row of finite numbers"),
        (lambda: {"layer": 0}, 'a "layer" and a "vector"'),
    ],
)
def test_a_vector_that_does_not_fit_is_refused(engine, steer, message):
    with pytest.raises(InputError, match=message):
        engine.generate([PROMPT], Sampling(steer=[steer()]))
    with pytest.raises(InputError, match=message):
        engine.score([PROMPT], steer=[steer()])


def test_a_string_in_a_vector_is_refused_before_every_item_is_made_as_wide():
    vector = [*[0] * 2000, "a" * 2000]
    tracemalloc.start()
    try:
        for given in (vector, [vector]):
            with pytest.raises(InputError, match="one row of finite numbers"):
                Steer(0, given)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_a_vector_is_a_value():
    steer = Steer(0, given := np.float32([-0.0, 1]))
    given[1] = 2
    assert len({steer, Steer(0, [0, 1]), Steer(1, [0, 1]), Steer(0, given)}) == 3
    assert not steer.vector.flags.writeable


def test_a_vector_that_overflows_fails_its_request_alone(engine):
    huge = dataclasses.replace(PLAIN, steer=[Steer(0, np.full(WIDTH, 3e38))] * 2)
    failed, other = engine.generate([PROMPT] * 2, [huge, PLAIN])
    assert (failed.finish_reason, [other]) == ("error", engine.generate([PROMPT], PLAIN))
