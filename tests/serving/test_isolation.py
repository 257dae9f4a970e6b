"""No request holds up or harms another."""

import dataclasses

import pytest

import samesay
from samesay import EngineError, Sampling
from samesay.serving.device.runner import Runner
from samesay.serving.execution.beams import Search
from samesay.serving.execution.jobs import Scoring
from samesay.serving.outputs import records
from samesay.serving.outputs.processor import OutputProcessor
from samesay.serving.structured.state import GrammarState
from tests import families, tiny
from tests.serving.gate import Gate

SHORT, LONG = Sampling(seed=1, max_tokens=1), Sampling(seed=5, max_tokens=200, ignore_eos=True)


def steps_to_first_token(engine, gate, sampling=SHORT):
    """Sends three tokens while a step is about to run, and counts the steps after that one until they have a reply."""
    handle = engine.submit([5, 6, 7], sampling)
    for steps in range(20):
        gate.advance()
        if handle.done():
            return steps
    return None


@pytest.mark.parametrize("overlap", [pytest.param(False, marks=pytest.mark.long), True])
@pytest.mark.parametrize("limits", [{"max_batch": 64, "num_pages": 999}, {"max_batch": 8}, {"num_pages": 14}], ids=str)
def test_a_short_request_does_not_wait_for_64_samples(start, monkeypatch, overlap, limits):
    engine, gate = start(overlap=overlap, max_step_tokens=64, **limits), Gate(monkeypatch)
    crowd = engine.submit(tiny.tokens(15), sampling := dataclasses.replace(LONG, n=64, max_tokens=30))
    gate.reach(4)
    assert steps_to_first_token(engine, gate) == 1 + overlap
    gate.open()
    assert crowd.result() == start(max_step_tokens=64).generate([tiny.tokens(15)], sampling)


def test_calls_that_continue_one_another_run_as_one_call_does(start, monkeypatch):
    prompts, sampling = [tiny.tokens(64, seed) for seed in range(6)], dataclasses.replace(LONG, n=4, max_tokens=15)
    whole, core = start(num_pages=16), start(num_pages=16)._core
    calls = [core.generation([core.inputs.request(prompt, sampling)], continues=True) for prompt in prompts]
    gate = Gate(monkeypatch)
    for call in calls:
        core.start(call)
    gate.open()
    assert [x for call in calls for x in call.results[0].replies.wait()] == whole.generate(prompts, sampling)
    assert core.executor.stats().wait().steps <= whole.stats().steps + 1


@pytest.mark.parametrize("door", ["score", "generate", "loglikelihood"])
def test_a_short_request_does_not_wait_for_8000_tokens(tmp_path, monkeypatch, door):
    with samesay.load(tiny.write(tmp_path, max_position_embeddings=8192), num_pages=600) as engine:
        core, tokens, gate = engine._core, tiny.tokens(8000), Gate(monkeypatch)
        call = {
            "score": lambda: core.scoring([tokens]),
            "generate": lambda: core.generation([core.inputs.request(tokens, SHORT)]),
            "loglikelihood": lambda: core.likelihoods([((5, 6), tuple(tokens[at:][:80])) for at in range(100)]),
        }[door]()
        core.start(call)
        gate.reach(2)
        assert steps_to_first_token(engine, gate) == 1
        assert not call.ended
        core.cancel(call)
        gate.open()


@pytest.mark.slow
def test_nobody_waits_for_an_adapter_to_be_loaded_replaced_or_unloaded(start, pretrained, monkeypatch):
    first, second = (families.random_adapter(pretrained().model, seed, rank=2 + seed) for seed in (1, 2))
    engine, alone, adapted = start(), start(), dataclasses.replace(LONG, adapter="a", max_tokens=40)
    expected = []
    for adapter in (first, second):
        alone.load_adapter("a", adapter)
        expected += alone.generate([[5]], adapted)
    gate = Gate(monkeypatch)
    plain = engine.submit([5], LONG)
    gate.reach(2)
    handles = []
    for adapter in (first, second):
        engine.load_adapter("a", adapter)
        handles.append(engine.submit([5], adapted))
        assert steps_to_first_token(engine, gate, dataclasses.replace(SHORT, adapter="a")) == 1
    engine.unload_adapter("a")
    assert steps_to_first_token(engine, gate) == 1
    assert not any(handle.done() for handle in handles)
    gate.open()
    assert [reply for handle in handles for reply in handle.result()] == expected
    assert plain.result() == alone.generate([[5]], LONG)
    engine.generate([[5]], SHORT)
    assert not engine._executor._replicas.loops[0].runner.stack.adapters


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("owner", "method", "settings"),
    [
        (OutputProcessor, "add", {"stop": "never"}),
        (OutputProcessor, "end", {"stop": "never"}),
        (records.Record, "to_json", {"stop": "never"}),
        (GrammarState, "allowed", {"regex": "[a-z]{30}"}),
        (GrammarState, "add", {"regex": "[a-z]{30}"}),
        (Search, "_next_round", {"beams": 2}),
        (Search, "_deliver", {"beams": 2}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_fault_in_recording_one_request_fails_it_alone(start, monkeypatch, overlap, owner, method, settings):
    engine, real = start(overlap=overlap), getattr(owner, method)
    others = dataclasses.replace(LONG, max_tokens=12)
    [expected] = engine.generate([[5]], others)

    def faulty(self, *arguments):
        request = getattr(self, "_request", getattr(self, "request", None))
        if request is None or request.sampling.stop:
            raise KeyError("a fault of ours")
        return real(self, *arguments)

    monkeypatch.setattr(owner, method, faulty)
    before, failed, after = engine.generate([[5]] * 3, [others, Sampling(seed=1, max_tokens=4, **settings), others])
    assert before == after == expected
    assert (failed.finish_reason, failed.error[-34:]) == ("error", "failed: KeyError: 'a fault of ours'"[-34:])


def test_a_fault_in_one_score_fails_that_call_alone(engine, monkeypatch):
    other = engine.submit([5], LONG)
    with monkeypatch.context() as patch:
        patch.setattr(Scoring, "accept", lambda *_: 1 / 0)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            engine.score([[5, 6]])
    assert other.result() == engine.generate([[5]], LONG)


def test_a_caller_that_cannot_be_woken_harms_no_other(engine):
    core, other = engine._core, engine.submit([5], LONG)
    core.start(call := core.generation([core.inputs.request([5], LONG)], streamed=True, wake=lambda: 1 / 0))
    assert call.results[0].replies.wait(60)[0].finish_reason == "error"
    assert other.result() == engine.generate([[5]], LONG)


def test_if_warming_up_fails_the_engine_goes_on(start, monkeypatch):
    engine, expected = start(), start().generate([[5]], LONG)
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "_evict", lambda *_: 1 / 0)
        with pytest.raises(EngineError, match="warm_up failed: ZeroDivisionError"):
            engine.warm_up()
    assert engine.generate([[5]], LONG) == expected


def test_a_salt_divides_the_prefix_cache_and_changes_no_bit(engine):
    replies, reused = [], []
    for salt in (None, "a", "b", "a", None):
        replies += engine.generate([tiny.tokens(40)], dataclasses.replace(SHORT, cache_salt=salt))
        reused.append(engine.stats().cached_tokens)
    assert reused == [0, 0, 0, 32, 64]
    assert replies == replies[:1] * 5
