"""What options cost."""

import argparse
import dataclasses
import functools
import time

from tables import compare, row, summary, table
from work import DECODE, SAMPLING, random_tokens, seconds

import samesay
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine

_PERSON = {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer"}, "bio": {"type": "string"}}
_PEOPLE = {"type": "array", "minItems": 50, "items": {"type": "object", "properties": _PERSON, "required": [*_PERSON]}}


def costs(options: argparse.Namespace) -> None:
    table("decode, one stream", "tokens/s", "plain int8", "ratio")
    pretrained = samesay.model.load(options.model, quant="int8")
    greedy, config = dataclasses.replace(SAMPLING, temperature=0), EngineConfig(num_pages=400)
    changes = {
        "a pool ten times larger": lambda: (Engine(pretrained, EngineConfig(num_pages=4000)), SAMPLING),
        "greedy": lambda: (plain, greedy),
        "int8 cache": lambda: (Engine(pretrained, config, "int8"), SAMPLING),
        "nf4": lambda: (samesay.load(options.model, quant="nf4", num_pages=400), SAMPLING),
    }
    with Engine(pretrained, config) as plain:
        for label, change in changes.items():
            changed = functools.partial(DECODE.ours, *change())
            row(label, *compare(changed, lambda: DECODE.ours(plain), 3 * options.rounds))


def constraints(options: argparse.Namespace) -> None:
    """Each round has another seed, so that it is not always the same way through the grammar."""
    table("int8, under a schema", "tokens/s", "unconstrained", "ratio")
    for model in (options.model, options.small):
        with samesay.load(model, quant="int8") as engine:
            prompt = [engine.tokenizer.encode_chat([{"role": "user", "content": "List some people, in JSON."}])]

            def rate(streams: int, steps: int, **settings: object) -> float:
                sampling = samesay.Sampling(n=streams, **settings)
                first, whole = (seconds(engine, prompt, count, sampling) for count in (1, steps + 1))  # noqa: B023
                return streams * steps / (whole - first)

            for streams, steps in ((1, 64), (16, 32)):
                pairs = [
                    (
                        rate(streams, steps, seed=seed, json_schema=_PEOPLE),
                        rate(streams, steps, seed=seed, ignore_eos=True),
                    )
                    for seed in range(2 * options.rounds + 1)
                ]
                row(f"{model.rpartition('/')[2]}, {streams} at once", *summary(pairs[1:]))


def eviction(options: argparse.Namespace) -> None:
    table("int8, kv_budget=410", "tokens/s", "no budget", "ratio")
    budgeted = dataclasses.replace(SAMPLING, kv_budget=410)
    with samesay.load(options.model, quant="int8") as engine:

        def rates(sampling: samesay.Sampling) -> tuple[float, float]:
            start = time.perf_counter()
            chunks = engine.stream(random_tokens(2048), dataclasses.replace(sampling, max_tokens=205))
            first, *_, last = (time.perf_counter() for _ in chunks)
            return 2048 / (first - start), 204 / (last - first)  # two whole rounds of eviction

        rates(budgeted)
        pairs = [(rates(budgeted), rates(SAMPLING)) for _ in range(options.rounds)]
    for phase, label in enumerate(["prefill of 2,048", "decode after it"]):
        row(label, *summary([(ours[phase], plain[phase]) for ours, plain in pairs]))
