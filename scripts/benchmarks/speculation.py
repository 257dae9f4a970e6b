"""What drafting buys. Each prompt runs with and without it in turn, and the two replies must be equal."""

import argparse
import dataclasses
import time
from typing import NamedTuple

import jax
from tables import row, summary, table

import samesay
from samesay.model import Pretrained
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from samesay.serving.speculative.loading import Drafting
from samesay.serving.speculative.lookup import Lookup

ARTICLE = (
    "The town council voted on Tuesday to replace the old footbridge over the river, which has been closed since a "
    "flood damaged its supports last spring. The new bridge will be made of steel, will be wide enough for bicycles, "
    "and is expected to cost two million pounds. Work will begin in March and should take about ten months. Some "
    "residents had asked for the wooden bridge to be repaired instead, but engineers said that repairs would cost "
    "nearly as much and would last only fifteen years. Until the new bridge opens, a free bus will run every hour."
)
REPORT = (
    "Our support team answered 4,200 messages last month, up from 3,100 the month before. Most of the rise came from "
    "customers who could not log in after the password rules changed. The average wait grew from two hours to five. "
    "We have since rewritten the help page and added a link to it on the login screen, and messages are falling again."
)
CODE = """def summarise(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        totals[order.customer] = totals.get(order.customer, 0) + price
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [f"{customer}: {total:.2f}" for customer, total in ranked]
"""
MIX = [
    "Why is the sky blue?",
    "I have a job interview tomorrow and I am nervous. What should I do tonight?",
    "Write a Python function that merges two sorted lists.",
    "Write a JavaScript class for a stack, with push, pop and peek.",
    f"Summarise this article in three sentences.\n\n{ARTICLE}",
    f"Summarise this report as a list of points.\n\n{REPORT}",
]
EDITS = [
    f"Rename the variable totals to sums in this code, and change nothing else.\n\n```python\n{CODE}```",
    "Correct the spelling in this text, and change nothing else.\n\n"
    + ARTICLE.replace("council", "counsil").replace("bicycles", "bycicles").replace("engineers", "enginers"),
]


class Case(NamedTuple):
    label: str
    drafter: str
    prompts: list[str]
    temperature: float
    tokens: int = 80
    streams: int = 1


CASES = [
    Case("chat, code and summaries, greedy", "model", MIX, 0),
    Case("the same at temperature 0.8", "model", MIX, 0.8),
    Case("the same, greedy", "model, 16,384 ids", MIX, 0),
    Case("editing, greedy", "ngram", EDITS, 0, 110),
    Case("chat and code at 0.8", "ngram", MIX[1:3], 0.8),
    Case("chat and code at 0.8", "useless", MIX[1:3], 0.8),
    Case("four samples of code at 0.8", "ngram", MIX[2:3], 0.8, streams=4),
    Case("32 streams at 0.8", "model", MIX[:1], 0.8, 24, 32),
]


def speculation(options: argparse.Namespace) -> None:
    table("work", "drafter", "tokens/s", "without", "ratio", "drafts accepted", "drafts a token")
    target, small = (samesay.model.load(name, quant="int8") for name in (options.target, options.draft))
    drafters = {"model": small, "ngram": Lookup(), "useless": _scrambled(small)}
    drafters["model, 16,384 ids"] = Drafting(small, None, None, 16384).load(target, options.target, None)
    config = EngineConfig(prefix_cache=False)  # so that a drafter reads each prompt anew
    with Engine(target, config) as plain:
        for case in CASES:
            _warm_up(plain, case)
            with Engine(target, config, None, drafters[case.drafter]) as engine:
                _warm_up(engine, case)
                before, made, pairs = engine.stats(), 0, []
                for seed in range(options.rounds):
                    runs = [[_decode(x, case, prompt, seed) for x in (engine, plain)] for prompt in case.prompts]
                    assert all(ours[0] == theirs[0] for ours, theirs in runs), "drafting changed a reply"
                    tokens = sum(len(reply.tokens) - 1 for (replies, _), _ in runs for reply in replies)
                    pairs.append(tuple(tokens / sum(run[side][1] for run in runs) for side in (0, 1)))
                    made += tokens
                after = engine.stats()
            drafted, accepted = (
                after.drafted_tokens - before.drafted_tokens,
                after.accepted_tokens - before.accepted_tokens,
            )
            row(case.label, case.drafter, *summary(pairs), f"{accepted / max(1, drafted):.0%}", f"{drafted / made:.2f}")


def _decode(engine: Engine, case: Case, prompt: str, seed: int) -> tuple[list[samesay.Reply], float]:
    """The time runs from the first token, and so includes the drafter's reading of the prompt."""
    sampling = samesay.Sampling(temperature=case.temperature, seed=seed, n=case.streams, max_tokens=case.tokens)
    handle = engine.submit([{"role": "user", "content": prompt}], sampling)
    first, *_, last = (time.perf_counter() for _ in handle.stream())
    return handle.result(), last - first


def _warm_up(engine: Engine, case: Case) -> None:
    """Until nothing more compiles."""
    before = None
    while before != (before := engine.stats().compilations):
        for prompt in dict.fromkeys([case.prompts[0], case.prompts[-1]]):
            _decode(engine, case._replace(tokens=case.tokens // 3), prompt, 99)


def _scrambled(small: Pretrained) -> Pretrained:
    """As costly as the real drafter, and never right: its last norm has the opposite sign."""
    model = jax.tree.map(lambda leaf: leaf, small.model)
    model.norm.weight[...] *= -1
    return dataclasses.replace(small, model=model)
