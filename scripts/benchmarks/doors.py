"""The server, over gRPC and HTTP at once, beside the library, and a batch job's memory."""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import load
import numpy as np
from processes import watch
from tables import compare, row, table

import samesay

_REQUESTS, _DISTINCT, _A_ROUND = 2000, 500, 384


def serving(options: argparse.Namespace) -> None:
    with _both(options.model) as (server, engine, vocabulary):
        _throughput(server, engine, vocabulary, options.rounds)


def strain(options: argparse.Namespace) -> None:
    with _both(options.small) as (server, engine, vocabulary):
        _strain(server, engine, vocabulary)


@contextlib.contextmanager
def _both(model: str) -> Iterator[tuple[load.Server, samesay.Engine, int]]:
    with (
        load.server("--model", model, "--quant=int8") as server,
        samesay.load(model, quant="int8") as engine,
        samesay.Client(server.address) as client,
    ):
        yield server, engine, client.model_info().vocabulary


def _throughput(server: load.Server, engine: samesay.Engine, vocabulary: int, rounds: int) -> None:
    served, called = iter(range(rounds + 1)), iter(range(rounds + 1))

    def rate(seed: int, *, remote: bool) -> float:
        work, start = load.errands(_A_ROUND, vocabulary, seed, troubled=False), time.perf_counter()
        if remote:
            load.run(server, work)
            assert all(errand.result for errand in work)
        else:
            engine.generate([errand.prompt for errand in work], [errand.sampling for errand in work])
        return sum(errand.sampling.max_tokens for errand in work) / (time.perf_counter() - start)

    table("work", "server, tokens/s", "library, tokens/s", "ratio")
    figures = compare(lambda: rate(next(served), remote=True), lambda: rate(next(called), remote=False), rounds)
    row(f"{_A_ROUND} requests from {load.CLIENTS} clients, half over HTTP", *figures)


def _strain(server: load.Server, engine: samesay.Engine, vocabulary: int) -> None:
    work, marks = load.errands(_REQUESTS, vocabulary, -1000, distinct=_DISTINCT, troubled=True), [server.metrics()]
    for start in range(0, _REQUESTS, _REQUESTS // 4):
        load.run(server, work[start : start + _REQUESTS // 4])
        marks.append(server.metrics())
    finished = [errand for errand in work if errand.result]
    solo = {
        key: load.Result.of(engine.generate([key[0]], key[1])[0]) for key in {(x.prompt, x.sampling) for x in finished}
    }

    table(f"{_REQUESTS} requests from {load.CLIENTS} clients", "result")
    for door in load.DOORS:
        codes = Counter(x.code for x in work if x.door == door).most_common()
        equal = [x.result == solo[x.prompt, x.sampling] for x in finished if x.door == door]
        row(f"{door}: statuses", ", ".join(f"{count} {code}" for code, count in codes))
        row(f"{door}: equal to the solo run", f"{sum(equal)} of {len(equal)}")
    row("pages in use afterwards", round(marks[-1]["used_pages"]))
    row("programs compiled after warm-up", round(marks[-1]["compilations_total"] - marks[0]["compilations_total"]))
    row("resident MB, every 500 requests", ", ".join(f"{x['process_resident_memory_bytes'] / 1e6:.0f}" for x in marks))
    for name in ("first_token", "per_token"):
        seconds = [value for errand in work if (value := getattr(errand, name)) is not None]
        row(
            f"{name.replace('_', ' ')}, ms: p50, p99",
            ", ".join(f"{x * 1000:.0f}" for x in np.percentile(seconds, [50, 99])),
        )


def batch(options: argparse.Namespace) -> None:
    """One token in and one out, so that many rows take little time."""
    table("rows", "peak memory, MB", "rows/s")
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            source, out = Path(scratch, "in.jsonl"), Path(scratch, "out.jsonl")
            source.write_text("".join(f"{json.dumps({'id': i, 'prompt': [2 + i % 200]})}\n" for i in range(count)))
            flags = [f"--model={options.small}", "--quant=int8", "--seed=0", "--max-tokens=1", "--num-pages=512"]
            start = time.perf_counter()
            _, peak, _ = watch([sys.executable, "-m", "samesay", "batch", str(source), str(out), *flags])
            row(f"{count:,}", round(peak / 1e6), round(count / (time.perf_counter() - start)))
