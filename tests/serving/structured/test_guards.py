import dataclasses
import math
import threading

import pytest

import samesay
from samesay import Guard, InputError, ReplayError, Sampling
from samesay.serving.server.grpc.wire import sampling_message
from samesay.serving.speculative.lookup import Lookup
from tests.serving.structured.helpers import ADD, MARKERS, said, wishing

SHORT = Sampling(seed=0, max_tokens=12, ignore_eos=True)


class Censor(Guard):
    def __init__(self, holdback=6, stride=1):
        self.holdback, self.stride = holdback, stride

    def check_prompt(self, prompt):
        return "rude" if "RUDE" in prompt else None

    def check_reply(self, prompt, reply):
        return "a secret" if "SECRET" in reply else None


def guarded(guard, **changes):
    return dataclasses.replace(SHORT, guard=guard, **changes)


def having(**methods):
    return type("Own", (Guard,), {name: staticmethod(method) for name, method in methods.items()})()


@pytest.mark.parametrize("changes", [{}, {"n": 3, "top_logprobs": 2}, {"beams": 2, "n": 2}], ids=str)
def test_a_guard_that_finds_nothing_changes_nothing(engine, changes):
    plain, watched = (engine.generate(["Hi"], guarded(guard, **changes)) for guard in (None, Censor()))
    assert [dataclasses.replace(x, record=x.record["outcome"]) for x in watched] == [
        dataclasses.replace(x, record=x.record["outcome"]) for x in plain
    ]


def test_a_refused_prompt_never_runs_and_its_neighbour_does(engine):
    steps = engine.stats().steps
    refused = engine.generate([[{"role": "user", "content": "RUDE"}]], guarded(Censor(), n=2))
    assert [(x.finish_reason, x.error, x.tokens, x.sample) for x in refused] == [
        ("refused", "rude", [], i) for i in (0, 1)
    ]
    assert [chunk.finish_reason for chunk in engine.stream("RUDE", guarded(Censor()))] == ["refused"]
    assert engine.stats().steps == steps
    assert [x.finish_reason for x in engine.generate(["RUDE", "Hi"], guarded(Censor()))] == ["refused", "length"]


@pytest.mark.parametrize("stride", [1, 4, 1000])
def test_no_part_of_flagged_text_is_sent(engine, stride):
    reply = said(engine, "0123456789 SECRET 0123456789", guard=Censor(stride=stride))
    assert (reply.finish_reason, reply.error) == ("filtered", "a secret")
    assert reply.text == engine.tokenizer.decode(reply.tokens) == {1: "0123456789", 4: "0123456789", 1000: ""}[stride]


def test_it_sees_reasoning_and_tool_calls_too(engine):
    assert said(engine, "<think>SECRET</think>x", guard=Censor(), thinking_markers=MARKERS).reasoning == ""
    call = '<tool_call>\n{"name": "SECRET", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    reply = said(engine, call, guard=Censor(), tools=[ADD | {"name": "SECRET"}])
    assert (reply.finish_reason, reply.tool_calls) == ("filtered", [])


def test_it_sees_arguments_as_the_caller_will(engine):
    call = '<tool_call>\n{"name": "f", "arguments": {"k": "a\\"b"}}\n</tool_call>'
    guard = having(check_reply=lambda _, reply: "quoted" if 'a"b' in reply else None)
    reply = said(engine, call, guard=guard, tools=[{"name": "f", "parameters": {"properties": {"k": {}}}}])
    assert (reply.finish_reason, reply.tool_calls) == ("filtered", [])


def test_cancelling_does_not_wait_for_a_guard_to_catch_up(engine):
    entered, release, seen = threading.Event(), threading.Event(), []

    def slowly(_, reply):
        seen.append(reply)
        entered.set()
        release.wait(60)

    handle = engine.submit("Hi", guarded(having(check_reply=slowly)))
    assert entered.wait(60)
    engine.generate(["Hi"], SHORT)  # by when the first has ended too
    handle.cancel()
    release.set()
    [reply] = handle.result(60)
    assert (reply.finish_reason, reply.error, reply.text, len(seen)) == ("cancelled", None, "", 1)


@pytest.mark.slow
def test_where_it_stops_is_the_same_under_drafts_and_replays(start, engine):
    prompt, sampling = wishing(engine, "0123456789 SECRET 0123456789", guard=Censor())
    [reply], drafted = engine.generate([prompt], sampling), start(draft=Lookup(), draft_tokens=8, overlap=True)
    assert drafted.generate([prompt], sampling) == [reply]
    assert drafted.stats().accepted_tokens > 0
    assert engine.replay(reply.record, processors=sampling.processors, guard=Censor()) == reply
    with pytest.raises(ReplayError, match="needs the guard Censor"):
        engine.replay(reply.record, processors=sampling.processors)


def test_a_stopped_sample_is_cancelled_and_its_sibling_goes_on(engine, monkeypatch):
    first, second = engine.generate(["Hi"], guarded(None, n=2))
    start = engine.tokenizer.decode(first.tokens[:2])
    cancelled, cancel = [], engine._executor.cancel
    monkeypatch.setattr(engine._executor, "cancel", lambda jobs, *rest: cancelled.extend(jobs) or cancel(jobs, *rest))
    guard = having(check_reply=lambda _, reply: "no" if reply.startswith(start) else None)
    stopped, other = engine.generate(["Hi"], guarded(guard, n=2))
    assert (stopped.finish_reason, other.tokens) == ("filtered", second.tokens)
    assert [job.tokens[len(first.prompt_tokens)] for job in cancelled] == first.tokens[:1]


def test_its_score_ranks_candidates(engine):
    replies = engine.generate(["Hi"], guarded(having(score=lambda _, text: -len(text.encode())), n=6))
    assert [reply.score for reply in replies] == [-len(reply.text.encode()) for reply in replies]
    assert samesay.best_of(replies).score == max(x.score for x in replies) > min(x.score for x in replies)


@pytest.mark.parametrize("method", ["check_prompt", "check_reply", "score"])
@pytest.mark.parametrize(
    ("fault", "message"), [(lambda *_: 1 / 0, "ZeroDivisionError"), (lambda *_: math.nan, "not nan")]
)
def test_a_guard_that_fails_fails_its_own_request_only(engine, method, fault, message):
    failed, other = engine.generate(["Hi", "Hi"], [guarded(having(**{method: fault})), SHORT])
    assert (failed.finish_reason, failed.text, [other]) == ("error", "", engine.generate(["Hi"], SHORT))
    assert message in failed.error


def test_a_slow_guard_holds_nobody_else_up_and_may_call_the_engine(engine):
    release = threading.Event()
    guard = having(score=lambda _, text: release.wait(60) and engine.score([[5, 6]])[0][0])
    handle = engine.submit("Hi", guarded(guard))
    assert engine.generate(["Hi"], guarded(Censor()))[0].finish_reason == "length"
    assert not handle.done()
    release.set()
    assert handle.result(60)[0].score == engine.score([[5, 6]])[0][0]


def test_a_guard_must_be_one_and_stays_in_the_library():
    for guard, message in ((Censor, "an instance"), (len, "an instance"), (Censor(stride=0), "stride")):
        with pytest.raises(InputError, match=message):
            Sampling(guard=guard)
    with pytest.raises(InputError, match="cannot be sent"):
        sampling_message(guarded(Censor()))
