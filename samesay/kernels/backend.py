"""The one place that chooses a backend."""

import functools
import logging
import os
import warnings
from typing import Any

from samesay.errors import InputError
from samesay.kernels.cpu import library
from samesay.kernels.cpu.bindings import Native
from samesay.kernels.cpu.build import BuildError
from samesay.kernels.interface import Kernels, Needs
from samesay.kernels.reference import Reference

logger = logging.getLogger(__name__)

_INTERPRETED = ("gpu-interpreted", "tpu-interpreted")
_COST = "Replies are still reproducible, but they will be over ten times slower, and so will compilation."


def choose(device: Any, needs: Needs, *, invariant: bool = True) -> Kernels:
    """The fastest kernels for this device and model, unless SAMESAY_KERNELS names others."""
    wanted = os.environ.get("SAMESAY_KERNELS")
    if wanted == "reference":
        return Reference()
    if wanted in _INTERPRETED or (not wanted and device.platform != "cpu"):
        return _accelerated(device, needs, invariant, wanted)
    native, obstacle = _native() if device.platform == "cpu" else ([], "")
    if wanted:
        if wanted not in native:
            offer = ", ".join([*native, "reference", *_INTERPRETED])
            raise InputError(f"SAMESAY_KERNELS is {wanted!r}, but the choices here are: {offer}. {obstacle}".strip())
        return Native(wanted)
    if native:
        return Native(native[-1])
    _warn_once(f"samesay is running on its reference kernels. {obstacle} {_COST}")
    return Reference()


def _accelerated(device: Any, needs: Needs, invariant: bool, interpreted: str | None) -> Kernels:
    from samesay.kernels import accelerated  # Pallas is slow to import

    if interpreted:
        interpreter = accelerated.Gpu if interpreted == "gpu-interpreted" else accelerated.Tpu
        fast: Kernels = (kernels := interpreter(needs.dtype, interpret=True))
        faults = accelerated.uncovered(kernels, needs)
    elif found := accelerated.for_chip(device, needs.dtype):
        logger.info("Trying the %s kernels", found.name)
        fast, faults = found, accelerated.faults(found, needs, device)
    else:
        covered = "Its own need an NVIDIA GPU from Ampere on, or a TPU from v5 on"
        _warn_once(f"samesay is running on its reference kernels. {covered}, and this is {device.device_kind}. {_COST}")
        return Reference()
    for reason in dict.fromkeys(faults.values()):
        parts = " and ".join(part for part in faults if faults[part] == reason)
        _warn_once(f"samesay is using its reference for {parts}, not the {fast.name} kernel: {reason}. {_COST}")
    return accelerated.Accelerated(fast, tuple(sorted(faults)), invariant)


@functools.cache
def _native() -> tuple[list[str], str]:
    """The native instruction sets that run here, or why there are none."""
    try:
        return library.instruction_sets(), ""
    except BuildError as error:
        return [], f"The native ones are not built, because {error}; they will be once g++ or clang++ works."


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
