"""What a server tells Prometheus."""

import contextlib
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samesay.errors import EngineError
from samesay.serving.execution.executor import Executor
from samesay.v1 import inference_pb2 as pb

_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 1.5, 2.5, 4, 6)]
_PATIENCE = 8  # seconds for a step to end, which is within Prometheus's own default

# Fields of Stats.
_GAUGES = {
    "total_pages": "Pages in the pool.",
    "used_pages": "Pages held by running sequences.",
    "cached_pages": "Pages that hold a prefix for reuse.",
    "free_pages": "Pages that hold nothing.",
    "cache_bytes": "Device memory under the pool.",
    "running": "Sequences that hold pages.",
    "waiting": "Sequences in the queue.",
}
_COUNTERS = {
    "steps": "Steps run.",
    "computed_tokens": "Tokens run through the model.",
    "generated_tokens": "Tokens drawn, those of cancelled requests too.",
    "cached_tokens": "Tokens that prefix reuse made it needless to run.",
    "preemptions": "Times that a sequence gave up its pages.",
    "evictions": "Times that a sequence with a KV budget compacted its cache.",
    "drafted_tokens": "Tokens that a drafter guessed.",
    "accepted_tokens": "Drafts that were right.",
    "compilations": "Programs compiled.",
}


class Metrics(Collector):
    def __init__(self) -> None:
        self.executor: Executor | None = None
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.serving = Gauge("samesay_serving", "1 while the health check says SERVING.", registry=registry)
        self.requests = Counter("samesay_requests", "Calls that have ended.", ["method", "code"], registry=registry)
        self.prompt_tokens = Counter("samesay_prompt_tokens", "In answered requests.", registry=registry)
        self.lost_records = Counter("samesay_lost_records", "That could not be logged.", registry=registry)
        self._completion_tokens = Counter("samesay_completion_tokens", "In answered requests.", registry=registry)
        self._timings = {
            field.name: Histogram(f"samesay_{field.name}", "As in Timings.", buckets=_SECONDS, registry=registry)
            for field in pb.Timings.DESCRIPTOR.fields
        }

    def observe(self, usage: pb.Usage, timings: pb.Timings) -> None:
        self.prompt_tokens.inc(usage.prompt_tokens)
        self._completion_tokens.inc(usage.completion_tokens)
        for field, seconds in timings.ListFields():
            self._timings[field.name].observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """The engine's own figures, while there is an engine that answers."""
        with contextlib.suppress(EngineError, TimeoutError):
            if self.executor:
                stats = self.executor.stats().wait(_PATIENCE)
                for family, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
                    yield from (family(f"samesay_{x}", meaning, getattr(stats, x)) for x, meaning in fields.items())
