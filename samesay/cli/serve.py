"""Serve a model over gRPC and OpenAI's HTTP API. SIGTERM or Ctrl-C finishes the requests under way; a second stops."""

import argparse
import contextlib
import os
import queue
from pathlib import Path

import jax

from samesay import network
from samesay.cli import flags, models, processes, terminal
from samesay.errors import InputError
from samesay.serving.config import EngineConfig
from samesay.serving.server.settings import Settings, check_token


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", help=f"the address to listen on (default: {Settings.host}, this machine alone)")
    parser.add_argument("--port", type=int, help=f"for gRPC; 0 takes any free one (default: {Settings.port})")
    parser.add_argument("--http-port", type=int, help="also serve OpenAI's HTTP API, on this port")
    parser.add_argument("--served-model-name", metavar="NAME", help="what requests call the model (default: --model)")
    parser.add_argument("--metrics-port", type=int, help="serve Prometheus metrics over HTTP on this port")
    parser.add_argument("--record-log", type=Path, metavar="FILE", help="append each reply's record; they hold prompts")
    parser.add_argument("--max-queue", type=int, help=f"samples that may wait to run (default: {Settings.max_queue})")
    parser.add_argument(
        "--drain-seconds", type=float, help=f"to wait after SIGTERM (default: {Settings.drain_seconds})"
    )
    parser.add_argument("--no-warm-up", action="store_true", help="serve at once, and compile as requests need it")
    group = parser.add_argument_group("access")
    group.add_argument(
        "--token-file", metavar="FILE", help="require one of its bearer tokens, one a line (default: $SAMESAY_TOKEN)"
    )
    group.add_argument("--tls-cert", type=Path, metavar="FILE", help="a certificate chain, in PEM")
    group.add_argument("--tls-key", type=Path, metavar="FILE", help="its private key, in PEM")
    flags.add_adapters(parser)
    flags.add_model(parser)
    flags.add_draft(parser)
    flags.add_limits(parser, pool="as free memory allows")
    processes.add_arguments(parser)


def read_tokens(path: str | None) -> tuple[str, ...]:
    """The tokens in a file, without its blank lines and comments; or with no file, the one in the environment."""
    if path is None:
        token = os.environ.get("SAMESAY_TOKEN")
        return () if token is None else (token.strip(),)
    tokens = []
    for number, line in enumerate(terminal.read_text(path).splitlines(), 1):
        line = line.removeprefix("\ufeff").strip()  # joining files leaves a byte-order mark where each began
        if line and not line.startswith("#"):
            try:
                tokens.append(check_token(line))
            except InputError as error:
                raise InputError(f"line {number} of {path}: {error}; put one on each line") from None
    if not tokens:
        raise InputError(f"{path} holds no token; put one on each line (a line that starts with # is a comment)")
    return tuple(tokens)


def run(options: argparse.Namespace) -> int:
    from samesay.serving.server.grpc import transport as grpc  # no other command needs these, or Prometheus
    from samesay.serving.server.http import transport as http
    from samesay.serving.server.server import Server

    settings = Settings(**flags.given(options, Settings), tokens=read_tokens(options.token_file))
    config = EngineConfig(**flags.given(options, EngineConfig), owns_device=True)
    processes.join(options)
    if jax.process_count() > 1:
        options.mesh = options.mesh or processes.MeshShape(1, jax.device_count())
        if not processes.spans_hosts(options.mesh):
            raise InputError(
                f"several hosts serve one model on all their {jax.device_count()} devices; --mesh must cover them"
            )
        if jax.process_index():
            return processes.follow(lambda: models.load_core(options, config))

    with processes.leading(jax.process_count() > 1):
        network.allow_many_connections()
        server = Server(settings, grpc.listen, *([] if settings.http_port is None else [http.listen]))
    with server, contextlib.closing(models.load_core(options, config)) as core:
        if not options.no_warm_up:
            core.inputs.compiler.prepare()
            core.executor.warm_up().wait()
        signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        with processes.on_signal(lambda: signals.put(None)):
            server.serve(core, options.served_model_name or flags.model_name(options))
            for transport in server.transports[1:]:
                scheme = "https" if settings.tls_cert else "http"
                terminal.note(f"OpenAI's API at {scheme}://{network.address(settings.host, transport.port)}/v1")
            if server.metrics_port is not None:
                terminal.note(f"Metrics at http://{network.address(settings.host, server.metrics_port)}/metrics")
            address = network.address(settings.host, server.transports[0].port)
            terminal.note(f"Serving on {address} with fingerprint {core.fingerprint}")
            while signals.empty():
                with contextlib.suppress(queue.Empty):  # a signal that lands on another thread does not end a wait
                    signals.put(signals.get(timeout=0.2))
        terminal.note("Finishing the requests under way...")
        if cut := server.drain():
            terminal.note(f"samesay: warning: {cut} requests were still under way after {settings.drain_seconds} s")
    return 1 if server.failure else 0
