"""Which of a host's NVIDIA GPUs each process takes, settled before JAX opens any.

Processes find each other through tickets: numbered names among Linux's abstract sockets. Only one process can hold a
name, it is free again as soon as that process ends, however it ends, and nothing is ever read from it.
"""

import contextlib
import ctypes
import errno
import hashlib
import importlib.metadata
import itertools
import logging
import os
import socket
from collections.abc import Iterator

import jax

from samesay.errors import EngineError

logger = logging.getLogger(__name__)
_VISIBLE = "jax_cuda_visible_devices"  # the setting that jax.distributed's local_device_ids sets
_LAUNCH = ("SLURM_JOB_ID", "SLURM_STEP_ID", "OMPI_MCA_orte_hnp_uri", "JAX_COORDINATOR_ADDRESS")  # tell jobs apart


def share(gpus: int, processes: int, place: int) -> range:
    """The GPUs of one of the processes that all see the same ones. Only when there are too few is one given twice."""
    if processes > gpus:
        return range(place % gpus, place % gpus + 1)
    return range(place * gpus // processes, (place + 1) * gpus // processes)


@contextlib.contextmanager
def shared_out(coordinator: str | None) -> Iterator[None]:
    """Gives this process its share of the host's GPUs.

    It goes around `jax.distributed.initialize`, which returns once every process has called it, and so has its ticket.
    Left alone, JAX gives a Slurm or MPI task the one GPU of its number on the host, and any other process all of them.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or not (gpus := _to_choose_from()):
        yield
        return
    # A task that was given GPUs of its own sees other ones than its neighbours, and so is alone in its queue.
    queue = repr([coordinator or [os.environ.get(name) for name in _LAUNCH], gpus])
    with contextlib.ExitStack() as tickets:
        place = next(number for number in itertools.count() if _take(tickets, queue, number))
        yield
        processes = next(number for number in itertools.count(place + 1) if not _is_held(queue, number))
        if processes > len(gpus):
            logger.warning("%d processes on this host have %d GPUs, so some share one", processes, len(gpus))
        jax.config.update(_VISIBLE, ",".join(map(str, share(len(gpus), processes, place))))
        jax.devices()  # this waits for the others too, so no ticket goes before all have counted


@contextlib.contextmanager
def claimed(count: int) -> Iterator[None]:
    """Claims GPUs for a process that runs apart: the first that no other such process has, or else the least used."""
    with contextlib.ExitStack() as tickets:
        if 0 < count <= len(gpus := _to_choose_from()):  # any other count is the mesh's to refuse
            own: dict[int, int] = {}
            for users, index in ((users, index) for users in itertools.count() for index in range(len(gpus))):
                if index not in own and _take(tickets, gpus[index], users):
                    own[index] = users
                if len(own) == count:
                    break
            if any(own.values()):
                logger.warning("other batch jobs on this host leave too few GPUs free, so this one shares with them")
            jax.config.update(_VISIBLE, ",".join(map(str, sorted(own))))
        yield


def _to_choose_from() -> list[str]:
    """The UUIDs of the GPUs to share out. There are none if JAX will not use CUDA, or has been told which GPUs."""
    settings, plugins = jax.config.values, importlib.metadata.entry_points(group="jax_plugins").names
    is_wanted = {"cuda", "gpu"} & set((settings["jax_platforms"] or "cuda").split(","))
    return _visible() if is_wanted and settings[_VISIBLE] == "all" and any("cuda" in x for x in plugins) else []


def _visible() -> list[str]:
    """The UUIDs of the GPUs, as CUDA numbers them. Only the driver knows what a container or Slurm has left."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []  # JAX finds none either, and says why
    found = []
    for index in range(count.value):
        if status := driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid_v2(uuid, device):
            raise EngineError(f"CUDA's driver could not identify GPU {index}: error {status}")
        found.append(uuid.raw.hex())
    return found


def _take(tickets: contextlib.ExitStack, queue: str, number: int) -> bool:
    ticket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        ticket.bind(_name(queue, number))
    except OSError as error:
        ticket.close()
        if error.errno == errno.EADDRINUSE:
            return False
        raise EngineError(f"could not share out the GPUs: {error}") from error
    tickets.enter_context(ticket)
    return True


def _is_held(queue: str, number: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as caller:
        return caller.connect_ex(_name(queue, number)) == 0


def _name(queue: str, number: int) -> str:
    return f"\0samesay-gpus/{hashlib.sha256(queue.encode()).hexdigest()[:32]}/{number}"
