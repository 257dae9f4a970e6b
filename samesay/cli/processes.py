"""A command that runs as several processes, joined through jax.distributed."""

import argparse
import contextlib
import re
import signal
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from samesay import checks
from samesay.cli import gpus, terminal
from samesay.errors import EngineError, InputError
from samesay.model.parallel.division import AXIS
from samesay.model.parallel.replicas import DATA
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


class MeshShape(NamedTuple):
    """What --mesh asks for: so many replicas, each on so many devices."""

    data: int
    model: int

    @classmethod
    def read(cls, text: str) -> Self:
        if not (found := re.fullmatch(r"(?:([1-9]\d{0,5})x)?([1-9]\d{0,5})", text, re.ASCII)):
            raise argparse.ArgumentTypeError(
                f"give a number of devices, or replicas by devices as in 2x4, not {text!r}"
            )
        return cls(int(found[1] or 1), int(found[2]))

    @property
    def size(self) -> int:
        return self.data * self.model


def spans_hosts(shape: MeshShape | None) -> bool:
    return jax.process_count() > 1 and shape is not None and shape.size == jax.device_count()


def mesh_of(shape: MeshShape) -> Mesh:
    """A mesh of some of this process's devices, or of all of every process's."""
    if not spans_hosts(shape):
        everywhere = f" or all {jax.device_count()} of every host's," if jax.process_count() > 1 else ""
        checks.integer(
            f"mesh, a number of this machine's devices,{everywhere}", shape.size, 1, jax.local_device_count()
        )
    pool = jax.devices() if spans_hosts(shape) else jax.local_devices()
    return jax.make_mesh(shape, (DATA, AXIS), (AxisType.Auto,) * 2, devices=pool[: shape.size])


def on_every_chip(shape: MeshShape | None) -> Mesh | None:
    """A mesh with as many replicas as this process has chips for, or None if that is no more than was asked for."""
    data, model = shape or (1, 1)
    most = len(jax.local_devices()) // model
    if jax.default_backend() == "cpu" or spans_hosts(shape) or data > 1 or most < 2:
        return None
    return mesh_of(MeshShape(most, model))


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
