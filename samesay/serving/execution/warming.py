"""Runs each program that a request could need, on one token, so that no request waits for a compiler.

Left out are only programs for users' own processors, and for more than `MOST_BIASES`.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from samesay.cache import Span
from samesay.cache.budget import MIN_BUDGET, Budget
from samesay.decode import Row, Sampling
from samesay.decode.draws import history_widths
from samesay.serving.config import MOST_BIASES, ResolvedConfig
from samesay.serving.device import programs
from samesay.serving.device.runner import Masks, Runner
from samesay.serving.execution.loop import StepLoop
from samesay.serving.speculative.drafters import Proposal
from samesay.serving.speculative.speculator import Speculator
from samesay.serving.structured.vocabulary import mask_words

_SPAN = Span([0], 0, [0])


def warm_up(pipeline: StepLoop) -> Iterator[object]:
    """Yields after each program. No request may be running, since it writes to a page."""
    pipeline.forget_pages()
    runner, limits = pipeline.runner, pipeline.scheduler.limits
    rows = [Row(Sampling(seed=0), 0, (0, 0))]
    for width in history_widths(limits.max_context, MOST_BIASES):
        rows.append(Row(Sampling(seed=0, presence_penalty=1), 0, (0, 0), tokens=[0] * (width // 2), prompt_length=1))
    for size in runner.buckets(limits.max_batch):
        runner.copy_pages([(0, 0)] * size)
        yield None
    spans = [_SPAN, *[_SPAN._replace(adapter=0)] * runner.has_adapters]
    for span, slots in itertools.product(spans, _budgets(limits)):
        pages = [0] * limits.pages_for(slots)
        runner.evict([0] * slots, Budget.of(slots), pages, pages[:1], span.adapter)
        yield None
    if pipeline.speculator:
        yield from _drafting(runner, pipeline.speculator, limits, spans, rows)
    kinds = _kinds(runner, rows)
    for span, tokens, (row, masks) in itertools.product(spans, runner.buckets(limits.max_step_tokens), kinds):
        yield runner.start([span], [row], tokens, masks)()


def _kinds(runner: Runner, rows: list[Row]) -> list[tuple[Row, Masks]]:
    """One for each of the sampler's programs."""
    return [*((row, dict) for row in rows), (rows[0], lambda: {0: np.ones(mask_words(runner.vocabulary), np.uint32)})]


def _budgets(limits: ResolvedConfig) -> list[int]:
    """The least of each size of eviction."""
    most = min(limits.max_context - 1, limits.num_pages * limits.page_size)
    least = [MIN_BUDGET, *((MIN_BUDGET << power) + 1 for power in range(most.bit_length()))]
    return [slots for slots in least if slots <= most]


def _drafting(
    target: Runner, speculator: Speculator, limits: ResolvedConfig, spans: list[Span], rows: list[Row]
) -> Iterator[object]:
    drafts = Proposal.of([], limits.max_batch, speculator.most).drafts
    if runner := speculator.drafter.runner:
        program = programs.Draft(limits.max_batch, speculator.most, target.vocabulary)
        for size in runner.buckets(limits.max_batch):
            for row in rows:
                yield (drafts := runner.draft(program, [_SPAN] * size, [row], [1], 0))
        for tokens in runner.buckets(limits.max_step_tokens):
            runner.read_ahead([_SPAN], tokens)
            yield None
    for tokens in target.buckets(limits.max_step_tokens)[1:]:
        for count in sorted({min(size, limits.max_step_outputs) for size in target.buckets(tokens)}):
            for span, (row, masks) in itertools.product(spans, _kinds(target, rows)):
                yield target.start_verifying([span], [row] * count, tokens, drafts, [], masks)()
