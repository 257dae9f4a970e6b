"""Serve a model over gRPC. SIGTERM or Ctrl-C finishes the requests under way; a second one stops at once."""

import argparse
import contextlib
import os
import queue
from pathlib import Path

import jax

from samesay.cli import flags, models, processes, terminal
from samesay.errors import InputError
from samesay.serving.config import EngineConfig
from samesay.serving.server.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", help=f"the address to listen on (default: {Settings.host}, this machine alone)")
    parser.add_argument("--port", type=int, help=f"0 takes any free one (default: {Settings.port})")
    parser.add_argument("--metrics-port", type=int, help="serve Prometheus metrics over HTTP on this port")
    parser.add_argument("--record-log", type=Path, metavar="FILE", help="append each reply's record; they hold prompts")
    parser.add_argument("--max-queue", type=int, help=f"samples that may wait to run (default: {Settings.max_queue})")
    parser.add_argument(
        "--drain-seconds", type=float, help=f"to wait after SIGTERM (default: {Settings.drain_seconds})"
    )
    parser.add_argument("--no-warm-up", action="store_true", help="serve at once, and compile as requests need it")
    group = parser.add_argument_group("access")
    group.add_argument("--token-file", metavar="FILE", help="require the bearer token in it (default: $SAMESAY_TOKEN)")
    group.add_argument("--tls-cert", type=Path, metavar="FILE", help="a certificate chain, in PEM")
    group.add_argument("--tls-key", type=Path, metavar="FILE", help="its private key, in PEM")
    flags.add_adapters(parser)
    flags.add_model(parser)
    flags.add_draft(parser)
    flags.add_limits(parser, pool="as free memory allows")
    processes.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from samesay.serving.server.grpc.server import Server  # no other command needs gRPC

    token = os.environ.get("SAMESAY_TOKEN") if options.token_file is None else terminal.read_text(options.token_file)
    settings = Settings(**flags.given(options, Settings), token=token and token.strip())
    config = EngineConfig(**flags.given(options, EngineConfig), owns_device=True)
    processes.join(options)
    if jax.process_count() > 1:
        options.mesh = jax.device_count() if options.mesh is None else options.mesh
        if not processes.spans_hosts(options.mesh):
            raise InputError(f"several hosts serve one model on all their {jax.device_count()} devices; drop --mesh")
        if jax.process_index():
            return processes.follow(lambda: models.load_core(options, config))

    with processes.leading(jax.process_count() > 1):
        server = Server(settings)
    with server, contextlib.closing(models.load_core(options, config)) as core:
        if not options.no_warm_up:
            core.inputs.compiler.prepare()
            core.executor.warm_up().wait()
        signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        with processes.on_signal(lambda: signals.put(None)):
            server.serve(core, flags.model_name(options))
            if server.metrics_port is not None:
                terminal.note(f"Metrics at http://{settings.address(server.metrics_port)}/metrics")
            terminal.note(f"Serving on {settings.address(server.port)} with fingerprint {core.fingerprint}")
            while signals.empty():
                with contextlib.suppress(queue.Empty):  # a signal that lands on another thread does not end a wait
                    signals.put(signals.get(timeout=0.2))
        terminal.note("Finishing the requests under way...")
        if cut := server.drain():
            terminal.note(f"samesay: warning: {cut} requests were still under way after {settings.drain_seconds} s")
    return 1 if server.failure else 0
