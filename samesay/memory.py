"""How much memory is really free on a device, for this process."""

import contextlib
import ctypes
import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import psutil

from samesay import quotas
from samesay.errors import InputError

logger = logging.getLogger(__name__)

_OUTSIDE_JAX = 512 << 20  # is left with the driver: NCCL, cuBLAS and loaded programs do not use JAX's allocator
_ROUNDING = 64 << 20  # an allocator that holds all but this much of its limit holds all of it


class TooLarge(InputError):
    """A model's weights cannot fit."""


class _Unknown(Exception):
    """The driver cannot be asked how much memory is free. The message says why."""


def free_bytes(devices: Sequence[Any]) -> int | None:
    """What each of these local devices can still allocate. If that cannot be known, it warns and gives None."""
    if devices[0].platform == "cpu":
        return free_on_host() // len(devices)
    amounts, doubts = zip(*map(_free_on_chip, devices), strict=True)
    for doubt in filter(None, dict.fromkeys(doubts)):
        logger.warning("free memory on %s is not known: %s", devices[0].device_kind, doubt)
    return None if None in amounts else max(0, min(amounts))


def room_for_weights(devices: Sequence[Any]) -> float:
    """The most that each of these local devices could take, with any swap space. It is infinite if nobody knows."""
    if devices[0].platform == "cpu":
        host = psutil.virtual_memory().available, quotas.free_bytes()
        return (int(min(host)) + psutil.swap_memory().free) // len(devices)
    return min(math.inf if free is None else max(0, free) for free, _ in map(_free_on_chip, devices))


def spelled(size: float) -> str:
    """A number of bytes, to three figures."""
    unit, name = next(((x, name) for x, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if size >= x), (1e3, "kB"))
    return f"{float(f'{size / unit:.3g}'):g} {name}"


def free_on_host() -> int:
    return int(min(psutil.virtual_memory().available, quotas.free_bytes()))


def _free_on_chip(device: Any) -> tuple[int | None, str | None]:
    """The free bytes, and any doubt about them.

    A GPU's `bytes_limit` is only a cap on JAX's allocator, set with no regard to other processes. What the allocator
    does not hold yet must come from the driver. The `platform` allocator gives no figures at all.
    """
    stats = device.memory_stats() or {}
    limit, used = stats.get("bytes_limit", -1), stats.get("bytes_in_use", 0) + max(0, stats.get("bytes_reserved", 0))
    if device.platform != "gpu":  # one process has all of a TPU
        return (limit - used, None) if limit > 0 else (None, "JAX gives no figure for it")
    preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    held = stats.get("pool_bytes", limit if preallocates and limit > 0 else used)  # `cuda_async` does not say
    if limit > 0 and held >= limit - _ROUNDING:
        return min(held, limit) - used, None
    try:
        reach = held + max(0, _free_in_driver(device) - _OUTSIDE_JAX)
    except _Unknown as cause:
        if limit <= 0:
            return None, f"JAX's allocator gives no figure, and {cause}"
        if preallocates and held:
            return held - used, f"{cause}. Only what JAX has already reserved is counted"
        return limit - used, f"{cause}. It is taken that no other process uses the card"
    return (min(reach, limit) if limit > 0 else reach) - used, None


def _free_in_driver(device: Any) -> int:
    """Asks in JAX's own context, where CUDA_VISIBLE_DEVICES, MIG and MPS apply. NVML numbers the cards another way."""
    if "cuda" not in device.client.platform_version:
        raise _Unknown("samesay can ask only NVIDIA's driver")
    try:
        driver = ctypes.CDLL("libcuda.so.1")  # JAX has loaded it already
    except OSError as error:
        raise _Unknown(f"NVIDIA's driver did not load ({error})") from error

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(driver, name)(*arguments):
            raise _Unknown(f"NVIDIA's driver answered {name} with error {status}")

    card, context, free, total = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    with contextlib.ExitStack() as undo:
        call("cuDeviceGet", ctypes.pointer(card), device.local_hardware_id)
        call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), card)
        undo.callback(driver.cuDevicePrimaryCtxRelease_v2, card)
        call("cuCtxPushCurrent_v2", context)
        undo.callback(driver.cuCtxPopCurrent_v2, ctypes.pointer(ctypes.c_void_p()))
        call("cuMemGetInfo_v2", ctypes.pointer(free), ctypes.pointer(total))
    return free.value
