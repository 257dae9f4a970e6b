"""What an engine reports of itself."""

import dataclasses
from typing import Self

from samesay.serving.execution.loop import StepLoop


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """An engine's state now, and its counts since it was loaded. Those of a mesh's replicas are added up.

    Attributes:
        total_pages: The pool's size: the sum of the next three. A page holds its tokens in every layer, but for
            layers with a state, or with a window and heads of another size, which have pools of their own.
        used_pages: Held by running sequences.
        cached_pages: Holding a prefix for reuse, until their room is needed.
        free_pages: Holding nothing.
        cache_bytes: Device memory under the pool, and a drafter's; 0 after `release_cache`.
        running: Sequences that hold pages. Each sample is a sequence.
        waiting: Sequences in the queue.
        steps: Steps run.
        overlaps: Steps that were planned while the one before was still on the device.
        computed_tokens: Tokens run through the model.
        generated_tokens: Tokens drawn for replies, other than by beam search.
        cached_tokens: Tokens that prefix reuse made it needless to run.
        preemptions: Times that a sequence gave up its slot and pages for another.
        evictions: Times that a sequence with a `kv_budget` compacted its cache.
        drafted_tokens: Tokens that a drafter guessed.
        accepted_tokens: Those of them that were right, each of which saved its sequence a step.
        compilations: Programs that were compiled, or fetched from a compilation cache.
    """

    total_pages: int
    used_pages: int
    cached_pages: int
    free_pages: int
    cache_bytes: int
    running: int
    waiting: int
    steps: int
    overlaps: int
    computed_tokens: int
    generated_tokens: int
    cached_tokens: int
    preemptions: int
    evictions: int
    drafted_tokens: int
    accepted_tokens: int
    compilations: int

    @classmethod
    def of(cls, loops: list[StepLoop], held: int) -> Self:
        """The loops' counts, with `held` sequences waiting outside their queues."""
        each = [vars(cls._of_one(loop)) for loop in loops]
        totals = {name: sum(own[name] for own in each) for name in each[0]}
        return cls(**totals | {"waiting": totals["waiting"] + held})

    @classmethod
    def _of_one(cls, loop: StepLoop) -> Self:
        scheduler, cache, speculator = loop.scheduler, loop.scheduler.cache, loop.speculator
        config = cache.config
        main = min(range(len(cache.pools)), key=config.is_bounded)
        pool, groups = cache.pools[main], len(config.pools[main])
        total, available, free = pool.num_pages // groups, pool.available // groups, pool.free // groups
        return cls(
            total_pages=total,
            used_pages=total - available,
            cached_pages=available - free,
            free_pages=free,
            cache_bytes=sum(runner.cache_bytes for runner in loop.runners),
            running=len(scheduler.running),
            waiting=scheduler.load - len(scheduler.running),
            steps=loop.steps,
            overlaps=loop.overlaps,
            computed_tokens=loop.computed_tokens,
            generated_tokens=loop.generated_tokens,
            cached_tokens=cache.cached_tokens,
            preemptions=scheduler.preemptions,
            evictions=cache.evictions,
            drafted_tokens=speculator.drafted if speculator else 0,
            accepted_tokens=speculator.accepted if speculator else 0,
            compilations=loop.compilations,
        )
