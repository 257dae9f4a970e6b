"""Threads, cancellation, interruption, failure and closing."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import samesay
from samesay import EngineError, Sampling
from tests import tiny
from tests.serving.gate import Gate

PROMPT = tiny.tokens(50)
LONG = Sampling(seed=5, max_tokens=150, ignore_eos=True)


@pytest.fixture
def expected(start):
    return start().generate([PROMPT], LONG)


@pytest.fixture
def gate(expected, monkeypatch):
    return Gate(monkeypatch)


def assert_idle(engine):
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.used_pages) == (0, 0, 0)
    assert stats.free_pages + stats.cached_pages == stats.total_pages


@pytest.mark.slow
def test_many_threads_and_two_engines_get_the_replies_of_one(start):
    engines = start(), start(num_pages=12, max_step_tokens=13)
    requests = [(tiny.tokens(5 + i, i % 3), Sampling(seed=i, max_tokens=30)) for i in range(48)]
    expected = engines[0].generate(*map(list, zip(*requests, strict=True)))

    def ask(i):
        engine, (prompt, sampling) = engines[i % 2], requests[i]
        engine.stats()
        if i % 3:
            return engine.generate([prompt], sampling)[0]
        return list(engine.stream(prompt, sampling))[-1].reply

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(48))) == expected


def test_cancelling_between_prefill_chunks_gives_one_final_event(start, gate, expected):
    engine = start(max_step_tokens=16)
    handle = engine.submit(PROMPT, LONG)
    gate.reach(2)
    handle.cancel()
    handle.cancel()
    gate.open()
    [chunk] = handle.stream()
    assert (chunk.finish_reason, chunk.tokens, engine.stats().computed_tokens) == ("cancelled", [], 32)
    assert_idle(engine)
    assert engine.generate([PROMPT], LONG) == expected
    assert engine.stats().cached_tokens == 32


def test_a_cancelled_reply_keeps_its_tokens_and_replays_to_the_end(engine, gate, expected):
    handle = engine.submit(PROMPT, LONG)
    gate.reach(5)
    assert not handle.done()
    with pytest.raises(TimeoutError):
        handle.result(timeout=0.01)
    handle.cancel()
    gate.open()
    [reply] = handle.result()
    assert (reply.finish_reason, reply.tokens, handle.done()) == ("cancelled", expected[0].tokens[:5], True)
    with pytest.warns(UserWarning, match="no bits to check"):
        assert [engine.replay(reply.record)] == expected


def test_leaving_a_stream_cancels_it(engine, gate):
    stream = engine.stream(PROMPT, LONG)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(next, stream)
        gate.reach(2)
        first.result()
    stream.close()
    gate.open()
    assert_idle(engine)
    assert engine.stats().steps == 2


@pytest.mark.parametrize("door", ["generate", "score"])
def test_ctrl_c_cancels_the_call_and_leaves_the_engine_usable(start, gate, expected, door):
    engine = start(max_step_tokens=16)

    def interrupt():
        gate.reach(2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        getattr(engine, door)([PROMPT] * 9)
    signal.signal(signal.SIGINT, previous)
    gate.open()
    assert_idle(engine)
    assert engine.stats().steps == 2
    assert engine.generate([PROMPT], LONG) == expected


def test_a_failed_step_fails_what_was_running_and_spares_the_queue(start, gate, expected):
    engine = start(max_batch=1)
    running, waiting = engine.submit(PROMPT, LONG), engine.submit(PROMPT, LONG)
    gate.reach(1)  # its pages are already on offer, but will never be written
    gate.open(MemoryError("out of device memory"))
    [failed] = running.result()
    assert (failed.finish_reason, failed.error) == ("error", "a step failed: MemoryError: out of device memory")
    assert waiting.result() == expected


def test_if_the_engines_thread_dies_nobody_is_left_waiting(start, gate):
    engine = start(max_batch=1)
    running = engine.submit(PROMPT, LONG)
    gate.reach(1)
    unseen = engine.submit(PROMPT, LONG)
    gate.open(SystemExit("a panic"))
    assert [handle.result(60)[0].error for handle in (running, unseen)] == [
        "the engine has failed: SystemExit: a panic"
    ] * 2
    with pytest.raises(EngineError, match="has failed"):
        engine.stats()


def test_a_tokenizer_that_fails_on_one_reply_harms_no_other(engine, expected, monkeypatch):
    [bad] = engine.generate([[7]], Sampling(seed=0, max_tokens=1))
    assert bad.tokens[0] not in PROMPT[-8:] + expected[0].tokens[:9]
    inner = engine.tokenizer._inner

    class Panicking:
        joins_plainly = True

        def decode(self, tokens, **options):
            if bad.tokens[0] in tokens:
                raise GeneratorExit("index out of bounds")  # like a panic, it is not an Exception
            return inner.decode(tokens, **options)

    monkeypatch.setattr(engine.tokenizer, "_inner", Panicking())
    monkeypatch.setattr(engine.tokenizer, "_whole_texts", {})
    failed, good = engine.generate([[7], PROMPT], [Sampling(seed=0), Sampling(seed=5, max_tokens=9)])
    assert (failed.finish_reason, failed.tokens) == ("error", bad.tokens)
    assert "index out of bounds" in failed.error
    assert good.tokens == expected[0].tokens[:9]


def test_a_forked_child_is_told_to_load_its_own_engine(engine, monkeypatch):
    with monkeypatch.context() as forked:
        forked.setattr(os, "getpid", lambda: -1)
        with pytest.raises(EngineError, match="spawn"):
            engine.generate(["a"])
        engine.close()  # it must neither hang, nor close the parent's
    assert_idle(engine)


def test_closing_waits_for_the_step_even_after_an_interrupted_close(engine, gate):
    handle = engine.submit(PROMPT, LONG)
    gate.reach(1)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        engine.close()
    signal.signal(signal.SIGINT, previous)
    threading.Timer(0.1, gate.open).start()
    engine.close()
    assert handle.done()


def test_release_cache_waits_for_requests_then_frees_the_memory(start, expected):
    engine = start(num_pages=59)

    def pools():
        return sum(array.shape[:1] == (59,) and not array.is_deleted() for array in jax.live_arrays())

    handle = engine.submit(PROMPT, LONG)
    engine.release_cache()
    assert (handle.done(), handle.result()) == (True, expected)
    assert (pools(), engine.stats().cache_bytes, engine.stats().free_pages) == (0, 0, 59)
    assert engine.generate([PROMPT], LONG) == expected
    assert (pools(), engine.stats().cache_bytes) == (2, 59 * 16 * 2 * 2 * 2 * 20 * 4)


def test_closing_ends_every_request_and_refuses_more(start):
    with start(max_batch=1) as engine:
        handles = [engine.submit(PROMPT, LONG) for _ in range(200)]
    assert all(handle.done() for handle in handles)
    assert handles[-1].result()[0].finish_reason == "cancelled"
    engine.close()
    handles[0].cancel()
    for call in (lambda: engine.generate(["a"]), lambda: engine.score(["a"]), engine.stats, engine.release_cache):
        with pytest.raises(EngineError, match="closed"):
            call()


@pytest.mark.slow
def test_an_engine_lives_as_long_as_its_handles_and_then_frees_its_weights(folder, expected):
    engine = samesay.load(folder, num_pages=64)
    weights, handle = (
        weakref.ref(engine._executor._replicas.loops[0].runner._plain.weights[0]),
        engine.submit(PROMPT, LONG),
    )
    del engine
    gc.collect()
    assert handle.result() == expected
    del handle
    gc.collect()
    assert weights() is None


@pytest.mark.slow
def test_a_program_that_exits_mid_request_ends_cleanly_and_never_imported_torch(folder):
    program = (
        "import samesay, sys\n"
        "stream = samesay.load(sys.argv[1]).stream('a', samesay.Sampling(n=999, ignore_eos=True))\n"
        "next(stream)\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", program, folder], env=os.environ, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
