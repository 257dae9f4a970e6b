"""What paging and continuous batching buy, and how time and memory grow."""

import argparse
import dataclasses
import sys
import time
from unittest import mock

import numpy as np
from processes import watch
from tables import row, spread, table
from work import SAMPLING, random_tokens, seconds

import samesay
from samesay.serving.scheduling.scheduler import Plan, Scheduler

_REQUESTS, _CONTEXT, _SLOTS = 64, 1024, 4
_USUAL = {"prompts": 32, "context": 400, "pages": 300}


def paging(options: argparse.Namespace) -> None:
    """A static batch sets a whole context aside for each row, and takes no new request until all its rows end."""
    rng, held = np.random.default_rng(0), []
    prompts, replies = (
        np.clip(rng.lognormal(np.log(x), 0.8, _REQUESTS), 8, _CONTEXT // 2).astype(int) for x in (100, 140)
    )

    def counting(scheduler: Scheduler) -> Plan:
        work = plan(scheduler)
        pages = scheduler.cache.pools[0].num_pages - scheduler.cache.pools[0].available
        held.append((sum(sequence.computed for sequence in scheduler.running), pages * scheduler.config.page_size))
        return work

    def rate(size: int, *, padded: bool) -> float:
        start = time.perf_counter()
        for at in range(0, _REQUESTS, size):
            lengths, limits = prompts[at : at + size], replies[at : at + size]
            limits = [max(limits)] * size if padded else limits
            engine.generate(
                list(map(random_tokens, lengths)), [dataclasses.replace(SAMPLING, max_tokens=x) for x in limits]
            )
        return replies.sum() / (time.perf_counter() - start)

    plan, rounds = Scheduler.plan, []
    with samesay.load(options.small, quant="int8", max_context=_CONTEXT, num_pages=_SLOTS * _CONTEXT // 16) as engine:
        engine.warm_up()
        for _ in range(options.rounds):
            with mock.patch.object(Scheduler, "plan", counting):
                ours = rate(_REQUESTS, padded=False)
            rounds.append((ours, rate(_SLOTS, padded=True), rate(_SLOTS, padded=False)))
    print(f"\nPrompts of {prompts.min()} to {prompts.max()} tokens, and replies of {replies.min()} to {replies.max()}.")
    table("batching", "reply tokens/s", "ours over it", "allocated KV that holds tokens")
    ours, *others = map(np.array, zip(*rounds, strict=True))
    row("continuous, paged", f"{np.median(ours):.1f}", "", f"{np.divide(*np.sum(held, axis=0)):.1%}")
    steps = replies.reshape(-1, _SLOTS).max(axis=1).sum()
    share = (replies * (prompts + replies / 2)).sum() / (steps * _SLOTS * _CONTEXT)
    for label, rates in zip(("static", "static, skipping rows that have ended"), others, strict=True):
        row(label, f"{np.median(rates):.1f}", spread(list(ours / rates), 2), f"{share:.1%}")


def growth(options: argparse.Namespace) -> None:
    """Each case has a process of its own, for its peak memory."""
    table("ten times the", "from", "seconds", "times as long", "peak MB", "more MB")
    for name, usual in _USUAL.items():
        sizes = _USUAL | ({"prompts": 1} if name == "context" else {"context": 8})
        (_, small, short), (_, large, long) = (
            watch([sys.executable, __file__, options.small, *map(str, (sizes | {name: size}).values())])
            for size in (usual, 10 * usual)
        )
        row(
            name,
            usual,
            f"{float(short):.2f}",
            f"{float(long) / float(short):.1f}",
            round(small / 1e6),
            round((large - small) / 1e6),
        )


if __name__ == "__main__":
    count, context, pages = map(int, sys.argv[2:])
    with samesay.load(sys.argv[1], quant="int8", num_pages=pages) as alone:
        alone.warm_up()
        print(np.median([seconds(alone, random_tokens(count, context), 16) for _ in range(3)]))
