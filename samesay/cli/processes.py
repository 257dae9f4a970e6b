"""A command that runs as several processes, joined through jax.distributed."""

import argparse
import contextlib
import signal
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from samesay import checks
from samesay.cli import gpus, terminal
from samesay.errors import EngineError, InputError
from samesay.model.parallel.division import AXIS
from samesay.serving.core import Core
from samesay.serving.server.settings import is_loopback


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts, each running this same command")
    way = group.add_mutually_exclusive_group()
    way.add_argument("--distributed", action="store_true", help="let JAX find the others, as on a TPU pod or Slurm")
    way.add_argument("--coordinator", metavar="HOST:PORT", help="or meet them at this address of the first one's")
    group.add_argument("--process", metavar="I/N", help="with --coordinator: which this is, from 0/N")


def join(options: argparse.Namespace) -> bool:
    """Joins the other processes, and says whether there were any. Those on one host share out its GPUs."""
    if (options.coordinator is None) != (options.process is None):
        raise InputError("--coordinator and --process go together")
    if not options.distributed and options.coordinator is None:
        return False
    arguments: dict[str, object] = {}
    if options.coordinator is not None:
        host, _, port = options.coordinator.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise InputError(f"--coordinator must be like 10.0.0.1:8476, but is {options.coordinator!r}")
        index, count = place("--process", options.process)
        arguments |= {"coordinator_address": options.coordinator, "process_id": index, "num_processes": count}
        arguments["cluster_detection_method"] = "deactivate"
        arguments["coordinator_bind_address"] = options.coordinator if is_loopback(host) else None
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    with gpus.shared_out(options.coordinator):
        try:
            jax.distributed.initialize(**arguments)  # type: ignore[arg-type]
        except (ValueError, RuntimeError) as error:
            raise EngineError(f"could not join the other processes: {error}") from error
    return True


def part_company() -> None:
    """Disconnects processes that know their numbers and share no work, so that each may end or fail by itself."""
    if jax.process_count() > 1:
        jax.distributed.shutdown()


@contextlib.contextmanager
def leading(followed: bool) -> Iterator[None]:
    """Tells the other processes, which wait in `follow`, whether the checks that the first makes alone have passed."""
    ready = False
    try:
        yield
        ready = True
    finally:
        if followed:
            multihost_utils.broadcast_one_to_all(np.int32(ready))


def place(flag: str, text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise InputError(f"{flag} must be I/N, from 0/N up to one less than N, as in 0/4, but is {text!r}")
    return int(index), int(count)


def spans_hosts(devices: int | None) -> bool:
    return jax.process_count() > 1 and devices == jax.device_count()


def mesh_of(devices: int) -> Mesh:
    """A mesh of some of this process's devices, or of all of every process's."""
    if not spans_hosts(devices):
        everywhere = f" or all {jax.device_count()} of every host's," if jax.process_count() > 1 else ""
        checks.integer(f"mesh, a number of this machine's devices,{everywhere}", devices, 1, jax.local_device_count())
    pool = jax.devices() if spans_hosts(devices) else jax.local_devices()
    return jax.make_mesh((devices,), (AXIS,), (AxisType.Auto,), devices=pool[:devices])


def replicas(devices: int | None) -> list[Mesh | None]:
    """A mesh for each copy of a model that this process has chips for. A larger mesh would change the bits."""
    first, size, own = None if devices is None else mesh_of(devices), devices or 1, jax.local_devices()
    if jax.default_backend() == "cpu" or spans_hosts(devices) or len(own) < 2 * size:
        return [first]
    starts = range(0, len(own) - size + 1, size)
    return [jax.make_mesh((size,), (AXIS,), (AxisType.Auto,), devices=own[start : start + size]) for start in starts]


def follow(load: Callable[[], Core]) -> int:
    """Runs the first process's steps until it ends.

    Signals are ignored: one usually goes to every host, and the first cannot finish its requests without the others.
    """
    if not multihost_utils.broadcast_one_to_all(np.int32(0)):
        raise InputError("the first process could not start; its own message says why")
    core = load()
    terminal.note("Following the first process")
    with on_signal(lambda: terminal.note("This process ends when the first one does")):
        core.follow()
    return 0


@contextlib.contextmanager
def on_signal(handle: Callable[[], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda *_: handle()) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
