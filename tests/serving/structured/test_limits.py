"""A constraint that passes a limit fails by its own tokens alone, in bounded memory, and leaves nothing behind."""

import contextlib
import copy
import gc
import json
import threading
import time

import psutil
import pytest

from samesay import EngineError, InputError, Sampling
from samesay.serving.speculative.lookup import Lookup
from samesay.serving.structured import matching
from samesay.serving.structured.checking import flaw_in
from samesay.serving.structured.matching import Stuck
from samesay.serving.structured.state import GrammarCompiler, GrammarState
from samesay.serving.structured.vocabulary import allows
from tests import tiny
from tests.schemas import record
from tests.serving.server.conftest import eventually

BILLION = "((a{1000}){1000}){1000}"
FORKED = "0(([a-z]{1,1000}){1,1000}){1,1000}|1[a-z]{120}"  # the first branch exhausts llguidance's lexer


def nested(levels, wrap, inner):
    for _ in range(levels):
        inner = wrap(inner)
    return inner


def chained(links, wrap):
    definitions = {str(i): wrap({"$ref": f"#/$defs/{i + 1}"}) for i in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {"type": "object"}}}


@pytest.fixture
def compiler(engine):
    return GrammarCompiler(engine.tokenizer, tiny.CONFIG["vocab_size"], [tiny.END])


@pytest.fixture
def workers(compiler):
    """Gives the compiler's first process and those forked from it, once there are no more than so many forks."""
    others = psutil.Process().children()
    compiler.prepare()
    [root] = set(psutil.Process().children()) - set(others)

    def settled(most):
        for _ in range(3000):
            if len(forks := root.children(recursive=True)) <= most:
                return root, forks
            time.sleep(0.01)
        pytest.fail(f"{len(forks)} processes are left, not {most}")

    return settled


@pytest.fixture
def compilations(monkeypatch):
    """The thread that waited for each."""
    threads, begin = [], matching._Process.begin

    def noting(self, name, *arguments):
        threads.extend([threading.current_thread()] * (name == "compile"))
        return begin(self, name, *arguments)

    monkeypatch.setattr(matching._Process, "begin", noting)
    monkeypatch.setattr(matching, "_QUICK_SECONDS", float("inf"))
    return threads


def walked(state, tokens):
    for token in tokens:
        assert allows(state.allowed(), token)
        state.add(token)
    state.allowed()
    return state


@pytest.mark.slow
def test_replies_that_exhaust_a_grammar_do_not_fail_others_that_share_it(start):
    engine = start(max_batch=16, num_pages=200)
    ids = [engine.tokenizer.encode_plainly(digit)[0] for digit in "01"]
    settings = [
        Sampling(seed=seed, regex=FORKED, max_tokens=125, logit_bias={ids[seed % 4 == 0]: 50, tiny.END: -50})
        for seed in range(12)
    ]
    together = engine.generate(["Hi"] * 12, settings)
    assert [reply.finish_reason for reply in together] == ["stop", "error", "error", "error"] * 3
    assert "too many expressions" in together[1].error
    assert together[-2:] == [start().generate(["Hi"], sampling)[0] for sampling in settings[-2:]]


@pytest.mark.slow
def test_a_reply_fails_at_the_same_token_under_speculation(start, engine):
    [zero], [letter] = map(engine.tokenizer.encode_plainly, "0q")
    sampling = Sampling(seed=0, regex=FORKED, max_tokens=125, logit_bias={zero: 50, letter: 50})
    [alone], drafted = engine.generate(["Hi"], sampling), start(draft=Lookup(), draft_tokens=4)
    assert (alone.finish_reason, drafted.generate(["Hi"], sampling)) == ("error", [alone])
    assert drafted.stats().accepted_tokens > 0


def test_drafts_that_exhaust_a_grammar_do_not_fail_the_reply(compiler, engine):
    encode = engine.tokenizer.encode_plainly
    state = walked(GrammarState(compiler.rules(Sampling(regex=f"[xy]({FORKED})"), None)), encode("x"))
    for _ in range(6):
        with pytest.raises(Stuck, match="too many expressions"):
            walked(copy.copy(state), encode("0" + "q" * 500))
    assert allows(walked(state, encode("1" + "q" * 120)).allowed(), tiny.END)


def test_a_copy_keeps_its_place_when_the_original_goes_on(compiler, engine):
    encode = engine.tokenizer.encode_plainly
    state = walked(GrammarState(compiler.rules(Sampling(regex="[xy]567(1d|2e)"), None)), encode("x5"))
    other = copy.copy(state)
    assert allows(walked(state, encode("671d")).allowed(), tiny.END)
    assert other.forced() == encode("67")
    assert allows(walked(other, encode("672e")).allowed(), tiny.END)


@pytest.mark.parametrize(
    "settings",
    [
        {"regex": BILLION},
        {"json_schema": {"type": "string", "pattern": "^a{9000}$"}},
        {"json_schema": {"const": "a" * 9000}},
        {"choices": ["a" * 9000]},
        {"grammar": 'start: ("ab"~100)~100'},
    ],
    ids=lambda value: f"{value!a:.50}",
)
def test_too_much_forced_text_is_refused_and_its_memory_freed(compiler, workers, settings):
    with pytest.raises(InputError, match="forces too long a stretch of text: the limit is 8192 bytes"):
        compiler.rules(Sampling(**settings), None)
    assert workers(0)[1] == []


def test_the_most_forced_text_is_taken(engine):
    [reply] = engine.generate(["Hi"], Sampling(regex=f"a{{{matching.MAX_FORCED}}}", max_tokens=3))
    assert reply.text == "aaa"


@pytest.mark.parametrize(
    "settings",
    [
        {"regex": f"[xy]{BILLION}"},
        {"tools": [{"name": "f", "parameters": record(a={"const": "a" * 9000})}], "tool_choice": "f"},
    ],
    ids=["regex", "tools"],
)
def test_too_much_forced_text_in_mid_reply_ends_that_reply(engine, settings):
    other = Sampling(seed=0, regex="[a-z]{60}", max_tokens=70)
    failed, beside = engine.generate(["Hi", "Hi"], [Sampling(max_tokens=70, **settings), other])
    assert (failed.finish_reason, [beside]) == ("error", engine.generate(["Hi"], other))
    assert "the limit is 8192 bytes" in failed.error


@pytest.mark.parametrize(
    "settings",
    [
        {"regex": "a?" * 16_000},
        {"grammar": "start: A~16000\nA: /a{30000}b/"},
        {"json_schema": chained(40, lambda link: record(a=link | {"type": "object"}, b=link | {"type": "object"}))},
        {"json_schema": nested(8, lambda inner: {"type": ["array"] * 3, "items": inner}, {"enum": [["a"] * 20_000]})},
    ],
    ids=lambda value: f"{value!a:.50}",
)
def test_work_that_llguidance_does_not_count_is_held_to_the_limit_on_memory(compiler, monkeypatch, settings):
    monkeypatch.setattr(matching, "MAX_MEMORY", 32 << 20)
    monkeypatch.setattr(matching, "COMPILE_SECONDS", 600)
    with pytest.raises(InputError, match="the limits are 32 MiB"):
        compiler.rules(Sampling(**settings), None)
    assert GrammarState(compiler.rules(Sampling(regex="a"), None)).allowed().any()


def test_the_limit_on_memory_holds_in_mid_reply(compiler, engine, monkeypatch):
    monkeypatch.setattr(matching, "MAX_MEMORY", 32 << 20)
    monkeypatch.setattr(matching, "TOKEN_SECONDS", 600)
    rules = compiler.rules(Sampling(grammar='start: "x" A~16000 | "y"\nA: /a{3000}b/'), None)
    with pytest.raises(Stuck, match="the limits are 32 MiB"):
        walked(GrammarState(rules), engine.tokenizer.encode_plainly("x"))
    assert allows(walked(GrammarState(rules), engine.tokenizer.encode_plainly("y")).allowed(), tiny.END)


def test_long_work_in_little_memory_is_ended_too(compiler, monkeypatch):
    monkeypatch.setattr(matching, "COMPILE_SECONDS", 0.1)
    schema = {"type": "object", "patternProperties": {f"^{i:x}$": {} for i in range(2000)}}
    with pytest.raises(InputError, match=r"0\.1 s of processor time"):
        compiler.rules(Sampling(json_schema=schema), None)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda levels: {"json_schema": nested(levels - 1, lambda inner: {"items": inner}, {})}, 124),
        (lambda levels: {"regex": "(" * levels + "a" + ")" * levels}, 250),
        (lambda levels: {"grammar": "start: " + "(" * levels + '"a"' + ")" * levels}, 28),
    ],
    ids=["json_schema", "regex", "grammar"],
)
def test_nesting_is_taken_up_to_the_stated_limit(compiler, make, limit):
    assert GrammarState(compiler.rules(Sampling(**make(limit)), None)).allowed().any()
    with pytest.raises(InputError, match=f"^[^\n]*nested too deeply: the limit is {limit} levels[^\n]*$"):
        compiler.rules(Sampling(**make(limit + 1)), None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": '{"items":' * 10_000 + "{}" + "}" * 10_000}, "the limit is 128 levels"),
        ({"grammar": "start: %json " + '{"items":' * 3000 + "{}" + "}" * 3000}, "the limit is 124 levels"),
        ({"json_schema": chained(200, lambda link: link) | {"type": "object"}}, "the limit is 128 levels"),
        ({"json_schema": {"allOf": [{"enum": list(range(300))}] * 2}}, "the limit is 50000 parts"),
        ({"json_schema": {"$ref": "#"}}, "no token can continue it"),
        ({"json_schema": {"allOf": [{"$ref": "#"}] * 2}}, "circular references"),
    ],
    ids=lambda value: f"{value!a:.50}",
)
def test_deep_schemas_and_references_are_refused_in_one_line(compiler, settings, message):
    with pytest.raises(InputError, match=f"^[^\n]*{message}[^\n]*$"):
        compiler.rules(Sampling(**settings), None)


def test_an_answer_that_is_nested_too_deeply_has_a_stated_limit():
    sampling = Sampling(json_schema={"type": "array"})
    assert flaw_in(sampling, json.dumps(nested(127, lambda inner: [inner], []))) is None
    assert "the limit is 128 levels" in flaw_in(sampling, "[" * 20_000 + "]" * 20_000)


def test_a_grammar_is_compiled_once_and_not_on_the_engines_thread(engine, compilations):
    sampling = Sampling(seed=0, n=4, regex="once|only")
    assert engine.generate(["Hi"], sampling) == engine.generate(["Hi"], sampling)
    assert compilations == [threading.current_thread()]


def test_waiting_samples_hold_no_process(compiler, workers, compilations, engine, monkeypatch):
    monkeypatch.setattr(matching, "_MOST_KEPT", 2)
    waiting = [GrammarState(compiler.rules(Sampling(regex=f"[ab]{i}"), None)) for i in range(9)]
    assert len(workers(2)[1]) == 2
    assert allows(walked(waiting[0], engine.tokenizer.encode_plainly("a0")).allowed(), tiny.END)
    assert len(compilations) == 10


def test_a_slow_grammar_is_compiled_once_and_lasts_as_long_as_its_requests(
    compiler, workers, compilations, engine, monkeypatch
):
    monkeypatch.setattr(matching, "_QUICK_SECONDS", 0)
    requests = [compiler.rules(Sampling(regex="[ab]+"), None) for _ in range(3)]
    states = [walked(GrammarState(rules), engine.tokenizer.encode_plainly("ab")) for rules in requests]
    assert (len(compilations), len(workers(4)[1])) == (1, 4)
    del requests, states
    assert workers(0)[1] == []


def test_workers_that_are_killed_are_replaced(compiler, workers, compilations, engine):
    rules, tokens = compiler.rules(Sampling(regex="[ab]c"), None), engine.tokenizer.encode_plainly("ac")
    root, forks = workers(1)
    for process in (*forks, root):
        process.kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
    assert allows(walked(GrammarState(rules), tokens).allowed(), tiny.END)


def test_the_workers_end_with_their_compiler(engine):
    others = set(psutil.Process().children())
    compiler = GrammarCompiler(engine.tokenizer, tiny.CONFIG["vocab_size"], [tiny.END])
    compiler.rules(Sampling(regex="a"), None)
    [root] = set(psutil.Process().children()) - others
    del compiler
    gc.collect()
    assert not root.is_running()


def test_a_worker_that_cannot_start_is_an_error_of_the_engine(compiler, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.executable", str(tmp_path / "missing"))
    with pytest.raises(EngineError, match=r"could not start.*missing"):
        compiler.rules(Sampling(regex="a"), None)


@pytest.mark.slow
def test_a_sample_that_has_ended_holds_no_process(start):
    engine, process = start(max_batch=2), psutil.Process()
    core, sampling = engine._core, Sampling(seed=0, n=40, regex="[a-z]{4}", max_tokens=8)
    engine.generate(["Hi"], sampling)
    before = process.num_fds()
    core.start(call := core.generation([core.inputs.request("Hi", sampling)]))
    assert len(call.results[0].replies.wait()) == 40
    eventually(lambda: process.num_fds() <= before)  # the last is closed just after its reply is sent
