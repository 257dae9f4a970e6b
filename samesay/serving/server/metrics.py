"""What a server tells Prometheus."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samesay import network
from samesay.errors import EngineError, InputError
from samesay.serving.execution.executor import Executor
from samesay.serving.server.settings import is_loopback, names_loopback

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


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Timings(NamedTuple):
    queue_seconds: float
    first_token_seconds: float
    per_token_seconds: float  # 0 if there was only one token


class Summary(NamedTuple):
    """What a caller is told about its request, beside the replies."""

    usage: Usage
    timings: Timings
    fingerprint: str


class Metrics(Collector):
    def __init__(self) -> None:
        self.executor: Executor | None = None
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.serving = Gauge("samesay_serving", "1 while the health check says SERVING.", registry=registry)
        self.requests = Counter("samesay_requests", "Calls that have ended.", ["method", "code"], registry=registry)
        self.prompt_tokens = Counter("samesay_prompt_tokens", "In answered requests.", registry=registry)
        self.lost_records = Counter("samesay_lost_records", "Records not logged.", registry=registry)
        self._completion_tokens = Counter("samesay_completion_tokens", "In answered requests.", registry=registry)
        self._timings = [
            Histogram(f"samesay_{x}", "As in Timings.", buckets=_SECONDS, registry=registry) for x in Timings._fields
        ]

    @contextlib.contextmanager
    def published(self, host: str, port: int) -> Iterator[int]:
        """Serves the metrics over HTTP, and gives the port that it took."""
        try:
            server, _ = start_http_server(port, host.strip("[]"), self.registry)
        except OSError as error:
            raise InputError(f"cannot serve metrics on {network.address(host, port)}: {error.strerror}") from error
        if is_loopback(host) and (application := server.get_app()):
            server.set_app(_for_loopback(application))
        with server:
            try:
                yield server.server_port
            finally:
                server.shutdown()

    def observe(self, summary: Summary) -> None:
        self.prompt_tokens.inc(summary.usage.prompt_tokens)
        self._completion_tokens.inc(summary.usage.completion_tokens)
        for histogram, seconds in zip(self._timings, summary.timings, strict=True):
            if seconds:
                histogram.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """The engine's own figures, while there is an engine that answers."""
        with contextlib.suppress(EngineError, TimeoutError):
            if self.executor:
                stats = self.executor.stats().wait(_PATIENCE)
                for kind, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
                    yield from (kind(f"samesay_{x}", meaning, getattr(stats, x)) for x, meaning in fields.items())


def _for_loopback(application: WSGIApplication) -> WSGIApplication:
    """Keeps out a web page whose own name has been pointed at this machine (DNS rebinding)."""

    def guarded(environment: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if names_loopback(environment.get("HTTP_HOST", "localhost")):
            return application(environment, start)
        start("403 Forbidden", [("Content-Type", "text/plain")])
        return [b"the Host header must be localhost or a loopback address\n"]

    return guarded
