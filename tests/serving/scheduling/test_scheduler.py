import random
import subprocess
import sys

import pytest

from samesay.cache.pool import PagePool
from samesay.cache.spec import Groups, Spec
from samesay.serving.config import ResolvedConfig
from samesay.serving.scheduling import sequence as sequences
from samesay.serving.scheduling.cache_manager import CacheManager
from samesay.serving.scheduling.scheduler import Scheduler
from samesay.serving.scheduling.sequence import Sequence
from tests.serving.scheduling.simulation import simulate


def scheduler_with(**changes):
    defaults = {"page_size": 4, "num_pages": 20, "max_batch": 8, "max_step_tokens": 16, "max_context": 9999}
    return Scheduler(ResolvedConfig(**defaults | {"prefix_cache": True} | changes))


def generation(tokens, salt=b""):
    return Sequence(list(tokens), len(tokens) - 1, 9998, salt)


def step(scheduler):
    """Plans a step, and gives a token to each sequence that draws one."""
    work, _ = scheduler.plan()
    for sequence, *_ in work:
        sequence.tokens += [1] * sequence.pending
        sequence.pending = 0
    return work


@pytest.mark.slow
def test_every_sequence_reads_its_own_history_and_gets_each_output_once():
    events = simulate(1500)
    kinds = "cancelled", "preempted", "reused", "evicted", "beams", "copied", "accepted", "rejected", "slid", "faulted"
    kinds += ("skipped",)
    assert min(events[name] for name in (*kinds, "lost with the device")) > 10


def test_so_does_every_continuation_that_forks_from_a_context():
    events = simulate(500, kinds=("one", "choices", "choices"))
    assert min(events[name] for name in ("branches", "copied", "preempted", "slid")) > 10


@pytest.mark.parametrize(
    ("place", "fault", "message"),
    [
        ((PagePool, "release"), lambda *_, **__: None, "reference count"),
        ((PagePool, "withdraw"), lambda *_: None, "found|read|written|index"),
        ((sequences, "page_name"), lambda _, tokens: bytes(tokens), "a bad (read|snapshot)"),
        ((CacheManager, "confirm"), lambda _, x, drafts, right: setattr(x, "unsure", x.unsure - drafts), "."),
        pytest.param((Scheduler, "_preempt_for"), lambda *_: False, "stuck|starved", marks=pytest.mark.slow),
    ],
    ids=["a leak", "a stale name", "a false hit", "lost drafts", "no preemption"],
)
def test_the_simulation_catches_a_planted_fault(monkeypatch, place, fault, message):
    monkeypatch.setattr(*place, fault)
    with pytest.raises(AssertionError, match=message):
        simulate(1500)


def test_the_simulation_needs_no_jax():
    subprocess.run([sys.executable, "-m", "tests.serving.scheduling.simulation", "50"], check=True, capture_output=True)


def test_decoding_goes_on_beside_a_long_prefill():
    scheduler, short, long = scheduler_with(), generation([1]), generation(range(40))
    scheduler.add([short], 0)
    scheduler.add([long], 1)
    for start, end, outputs in [(0, 15, 0), (15, 30, 0), (30, 40, 1)]:
        (first, *_, drawn), second = step(scheduler)
        assert (first, drawn, second) == (short, 1, (long, start, end, outputs))


@pytest.mark.parametrize(("max_step_tokens", "scored"), [(200, 200), (512, 512), (4096, 512)])
def test_scoring_fills_a_step_up_to_a_bound_on_its_logits(max_step_tokens, scored):
    scheduler = scheduler_with(num_pages=2000, max_step_tokens=max_step_tokens)
    scheduler.add([sequence := Sequence(list(range(5000)), 0, 5000, b"")], 0)
    assert step(scheduler) == [(sequence, 0, scored, scored)]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_samples_share_their_prompts_pages_from_the_first_step(prefix_cache):
    scheduler = scheduler_with(prefix_cache=prefix_cache, max_step_tokens=32)
    scheduler.add([generation(range(10)) for _ in range(3)], 0)
    assert [(start, end) for _, start, end, _ in step(scheduler)] == [(0, 10), (8, 10), (8, 10)]
    assert scheduler.cache.pools[0].free == 20 - 2 - 3


def test_calls_share_the_slots_equally_whatever_their_n():
    scheduler = scheduler_with(num_pages=99)
    for flow, count in enumerate([64, 30, 1]):
        scheduler.add([generation([flow]) for _ in range(count)], flow)
        step(scheduler)
    assert sorted(sequence.flow for sequence, *_ in step(scheduler)) == [0, 0, 0, 0, 1, 1, 1, 2]


def test_separate_calls_waste_no_more_of_a_tight_pool_than_one_call():
    def computed(flows):
        rng, total = random.Random(0), 0
        scheduler = scheduler_with(page_size=16, num_pages=500, max_batch=64, max_step_tokens=512)
        for index in range(60):
            length = rng.randint(10, 1500)
            scheduler.add([Sequence([index] * length, length - 1, length + rng.randint(20, 200), b"")], index % flows)
        while scheduler.busy:
            for sequence, start, end, _ in step(scheduler):
                total += end - start
                if end == sequence.limit:
                    scheduler.remove(sequence)
        return total

    assert computed(60) < 1.02 * computed(1)


def test_a_step_looks_at_few_of_the_calls_in_a_long_queue():
    class Watched(dict):
        looks = 0

        def get(self, *arguments):
            self.looks += 1
            return super().get(*arguments)

    scheduler = scheduler_with(num_pages=99)
    scheduler._running = running = Watched()
    for flow in range(5000):
        scheduler.add([generation([flow])], flow)
    assert [sequence.flow for sequence, *_ in step(scheduler)] == list(range(8))
    assert running.looks < 100


def test_a_step_looks_up_a_long_prefix_for_few_of_the_calls_that_lack_pages(monkeypatch):
    scheduler, found, find = scheduler_with(num_pages=620, max_step_tokens=512), [], CacheManager.find
    for flow in range(40):
        scheduler.add([generation([*range(2400), *[flow] * 50])], flow)
    for _ in range(6):
        step(scheduler)
    monkeypatch.setattr(CacheManager, "find", lambda *x: found.append(x[1]) or find(*x))
    step(scheduler)
    assert len(found) == 2


def test_catching_up_gives_back_the_pages_reserved_for_drafts():
    cache, ahead, behind = scheduler_with().cache, generation(range(30)), generation(range(30))
    for sequence in (ahead, behind):
        cache.open(sequence, cache.find(sequence))
    cache.reserve(behind, 12)
    cache.extend(ahead, 20)
    cache.catch_up(behind)
    assert behind.table.pages == ahead.table.pages
    cache.verify([ahead, behind])


def test_a_gemma_3_shape_holds_under_a_third_of_its_pages_at_8192_tokens():
    groups = Groups.of([Spec() if index % 6 == 5 else Spec(1024) for index in range(34)])
    scheduler = scheduler_with(page_size=16, num_pages=512, max_step_tokens=512, specs=groups.specs)
    scheduler.add([sequence := generation(range(8000))], 0)
    pool, held = scheduler.cache.pools[0], []
    while sequence.computed < 8192:
        step(scheduler)
        held.append((pool.num_pages - pool.available) * len(groups.pools))
    assert max(held) <= 34 * 512 / 3


def test_a_window_reuses_a_prefix_whose_early_pages_it_has_given_away():
    scheduler = scheduler_with(num_pages=14, max_step_tokens=4, specs=(Spec(5), Spec(5), Spec()))
    scheduler.add([first := generation(range(100))], 0)
    while first.computed < 100:
        step(scheduler)
    scheduler.remove(first)
    scheduler.add([second := generation([*range(100), 7])], 1)
    assert step(scheduler) == [(second, 100, 101, 1)]


def test_a_shared_prompts_snapshot_outlasts_those_that_each_request_leaves():
    specs = Spec(1, "states", recurrent=True), Spec()
    scheduler = scheduler_with(page_size=16, num_pages=400, max_step_tokens=256, specs=specs, seats=1)
    jobs, shared = [generation([*range(170), *[200 + number] * (20 + 3 * number)]) for number in range(16)], {}
    for flow, job in enumerate(jobs):
        scheduler.add([job], flow)
    while scheduler.busy:
        for job, start, end, _ in step(scheduler):
            shared[job] = shared.get(job, 0) + len(range(start, min(end, 160)))
            if end > 270:
                scheduler.remove(job)
        scheduler.cache.changes()
    assert [shared[job] for job in jobs] == [160, 32, *[0] * 14]
    scheduler.cache.verify([])
