"""Runs each program that a request could need, on one token, so that no request waits for a compiler.

Left out are only programs for users' own processors, for steering, and for more than `MOST_BIASES`.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from samesay.cache.budget import MIN_BUDGET, Budget
from samesay.decode.draws import PADDING, TOKENS_A_BIAS, history_widths
from samesay.decode.eviction import capacity_for
from samesay.decode.lowering import Bias, EditSettings, SamplerSettings
from samesay.decode.progress import Guesses
from samesay.serving.config import MOST_BIASES
from samesay.serving.device import programs
from samesay.serving.device.head_runner import HeadRunner
from samesay.serving.device.runner import ENTRY_BUCKETS, Runner
from samesay.serving.execution.loop import StepLoop
from samesay.serving.scheduling.cache_manager import Changes, Compaction
from samesay.serving.scheduling.sequence import PageTable, Sequence
from samesay.serving.structured.vocabulary import mask_words


def warm_up(loop: StepLoop) -> Iterator[object]:
    """Yields after each program. No request may be running, since it writes to pages and to a slot."""
    loop.forget()
    for own in loop.runners:
        own.apply(Changes([], {}))  # which allocates a cache that has been released
    runner, sampler, speculator, config = loop.runner, loop.sampler, loop.speculator, loop.runner.config
    adapters, buckets = [None, *runner.stack.adapters][:2], runner.launcher.buckets
    sequences = [Sequence([0, 0], 0, 2, b"", adapter=adapter, table=PageTable([])) for adapter in adapters]
    usual, sizes = config.usual_step_outputs, buckets(config.max_step_tokens)
    scoring = [(tokens, usual + 1) for tokens in sizes if min(tokens, config.max_step_outputs) > usual]
    steps: list[tuple[int, int, Any]] = [(tokens, 1, None) for tokens in sizes] + [(*x, None) for x in scoring]
    sampler.seat({0: (plain := PADDING._replace(tokens=[0, 0, 0]))}, [0])  # a head skips one, and drafts from two
    drafter = speculator.drafter.runner if speculator else None
    if speculator:
        guesses: Any = (np.zeros((config.max_batch, width), np.int32) for width in (2 * speculator.most + 3, 3))
        drafts = sampler.align(Guesses(*guesses))
        for tokens in sizes[1:]:
            steps += [(tokens, rows, drafts) for rows in {min(x, usual) for x in buckets(tokens)}]
        steps += [(*x, drafts) for x in scoring]
    for own, tokens in itertools.product(loop.runners[1:], sizes):
        own.read_ahead([(sequences[0], 0, 1, 0)], tokens, sampler.latest)
        yield None

    widths = history_widths(config.max_context, MOST_BIASES)
    edits = [EditSettings((Bias(0, 0, None),) * (width // TOKENS_A_BIAS)) for width in widths]
    masked = {0: np.ones(mask_words(runner.model.config.vocabulary), np.uint32)}
    # The widest edits take the most memory while they run, so they go before the other programs are held.
    for own_edits, masks in [*((x, {}) for x in reversed(edits)), (None, masked), (None, {})]:
        sampler.seat({0: plain._replace(sampling=SamplerSettings(edits=own_edits), prompt_length=1)}, [0])
        for sequence, (tokens, rows, own_drafts) in itertools.product(sequences, steps):
            started = runner.start([(sequence, 0, 1, 1)], [0] * rows, tokens, sampler.latest, own_drafts)
            yield sampler.start(*started, masks)()
            del started  # or its logits would be held beside the next step's
        if speculator and drafter and min(config.max_context, config.num_pages * config.page_size) > 2:
            program = programs.Draft(speculator.most, runner.model.config.vocabulary)
            for size in buckets(config.max_batch):
                shadows = [Sequence([0, 0], 0, 2, b"", table=PageTable([])) for _ in range(size)]
                yield drafter.draft(program, dict.fromkeys(shadows, 1), 0, sampler.state)
    for own in loop.runners:
        evicting = sequences if own is runner else [] if isinstance(own, HeadRunner) else sequences[:1]
        for changes in _changes(own, evicting):
            own.apply(changes)
            yield None
        own.wait()


def _changes(runner: Runner, sequences: list[Sequence]) -> Iterator[Changes]:
    """Each size of write to the page tables, of copy, and of eviction."""
    config, groups = runner.config, len(runner.config.specs)
    for size in ENTRY_BUCKETS:
        yield Changes([], {(0, config.max_batch, place): 0 for place in range(size)})
    for pool, pages in enumerate(config.pool_pages):
        for size in runner.launcher.buckets(config.most_copies(pool)):
            yield Changes([{(pool, pages + page): 0 for page in range(size)}], {})
    most = min(config.max_context - 1, config.num_pages * config.page_size)
    least = [MIN_BUDGET]
    while least[-1] <= most:
        least.append(capacity_for(least[-1]) + 1)
    for sequence, slots in itertools.product(sequences, least[:-1]):
        own, source = Sequence([0] * slots, 0, slots, b"", adapter=sequence.adapter), [0] * config.pages_for(slots)
        yield Changes([Compaction(own, slots, Budget.of(slots), [source] * groups, [[0]] * groups)], {})
