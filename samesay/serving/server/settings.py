"""A server's settings and limits. Importing this imports no transport."""

import dataclasses
import ipaddress
import re
from pathlib import Path

from samesay import checks, storage
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.serving.config import MOST_BIASES

MAX_MESSAGE_BYTES = 8 << 20
MAX_HELD_BYTES = 32 * MAX_MESSAGE_BYTES  # of all the requests under way
MAX_N = 256
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_LOGPROBS = 1 << 22
MAX_STEERING = 1 << 20  # values, over all of a request's samples, since each one's record holds them


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 50051  # 0 takes any free one
    http_port: int | None = None
    metrics_port: int | None = None
    max_queue: int = 1024
    drain_seconds: float = 30
    unread_seconds: float = 60  # after which a stream that nobody reads is dropped
    record_log: Path | None = None
    tokens: tuple[str, ...] = dataclasses.field(default=(), repr=False)  # with none, anyone may call
    tls_cert: Path | None = None
    tls_key: Path | None = None

    def __post_init__(self) -> None:
        checks.integer("port", self.port, 0, 65535)
        checks.integer("http_port", self.http_port or 0, 0, 65535)
        checks.integer("metrics_port", self.metrics_port or 0, 0, 65535)
        checks.integer("max_queue", self.max_queue, 0, 2**31 - 1)
        checks.real("drain_seconds", self.drain_seconds, "of at least 0", lambda x: x >= 0)
        for name in ("record_log", "tls_cert", "tls_key"):
            storage.local_path(getattr(self, name) or "", name)
        if not self.host:
            raise InputError("the host is empty; 127.0.0.1 is this machine alone, and 0.0.0.0 is every network")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InputError("TLS needs both a certificate and its key")
        for token in self.tokens:
            check_token(token)

    @property
    def exposure(self) -> str | None:
        """A warning, if other machines can reach the server and it lacks tokens or TLS."""
        if is_loopback(self.host):
            return None
        if not self.tokens:
            return f"listening on {self.host} with no token, so anyone who can reach it can use the model"
        return None if self.tls_cert else f"listening on {self.host} without TLS, so the token travels in the clear"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def names_loopback(header: str) -> bool:
    """Whether a Host header names this machine. A web page whose own name has been pointed here sends that instead."""
    return is_loopback(re.sub(r":\d*$", "", header))


def check_token(token: str) -> str:
    if not (isinstance(token, str) and token and all("!" <= character <= "~" for character in token)):
        raise InputError("a token must be one or more printable ASCII characters, with no spaces")
    return token


def check_limits(sampling: Sampling, prompts: int, max_context: int) -> None:
    """Refuses what is too much for a shared server, although the library would do it."""
    n, samples = "n" if prompts == 1 else "prompts x n", prompts * sampling.n
    logprobs = samples * min(sampling.max_tokens, max_context) * (1 + sampling.top_logprobs)
    check_limit(n, samples, MAX_N)
    check_limit("the number of stop strings", len(sampling.stop), MAX_STOPS)
    check_limit("the length of a stop string", max(map(len, sampling.stop), default=0), MAX_STOP_LENGTH)
    check_limit(
        "the size of logit_bias and stop_tokens", len(sampling.logit_bias) + len(sampling.stop_tokens), MOST_BIASES
    )
    check_limit("prompts x beams", prompts * (sampling.beams or 0), MAX_N)
    check_limit(f"{n} x max_tokens x (1 + top_logprobs)", logprobs, MAX_LOGPROBS)
    check_limit(f"{n} x the values in steer", samples * sum(len(x.vector) for x in sampling.steer), MAX_STEERING)


def check_limit(what: str, given: int, most: int) -> None:
    if given > most:
        raise InputError(f"{what} is {given}, and this server's limit is {most}")
