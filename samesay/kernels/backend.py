"""The one place that chooses a backend. Each is imported only once it is chosen."""

import dataclasses
import functools
import logging
import os
import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax

from samesay.errors import InputError
from samesay.kernels import accelerated, trials
from samesay.kernels.cpu import library
from samesay.kernels.cpu.bindings import Native
from samesay.kernels.cpu.build import BuildError
from samesay.kernels.interface import Kernels, Needs
from samesay.kernels.parts import ATTENTION
from samesay.kernels.reference import Reference
from samesay.kernels.tiling import UNTUNED
from samesay.kernels.xla import Xla
from samesay.kernels.xla.shapes import chip_of

logger = logging.getLogger(__name__)

_INTERPRETED = ("gpu-interpreted", "tpu-interpreted")
_DISAGREE = "on this processor their products differ from those of the portable kernels"
_COST = "Replies are still reproducible, and may be slower."


def choose(device: Any, needs: Needs, *, invariant: bool = True) -> Kernels:
    """The fastest kernels for this device and model, unless SAMESAY_KERNELS names others."""
    wanted, stock = os.environ.get("SAMESAY_KERNELS"), Xla(needs.dtype, chip_of(device), invariant)
    if wanted == "reference":
        return Reference()
    if wanted == "xla":
        return _verified(stock, needs, device)
    if wanted in _INTERPRETED:
        return _interpreted(wanted, stock, needs, device)
    if not wanted and device.platform != "cpu":
        return _accelerated(stock, needs, device)
    native, obstacle = _native() if device.platform == "cpu" else ([], "")
    if wanted:
        if wanted not in native:
            offer = ", ".join([*native, "xla", "reference", *_INTERPRETED])
            raise InputError(f"SAMESAY_KERNELS is {wanted!r}, but the choices here are: {offer}. {obstacle}".strip())
        if not library.agrees(wanted):
            raise InputError(f"SAMESAY_KERNELS is {wanted!r}, but {_DISAGREE}")
        return Native(wanted, invariant)
    for isa in reversed(native):
        if library.agrees(isa):
            return Native(isa, invariant)
        _warn_once(f"samesay is not using its {isa} kernels: {_DISAGREE}. {_COST}")
    _warn_once(f"samesay is running on its xla kernels. {obstacle} {_COST}")
    return _verified(stock, needs, device)


def check_for_any_jit(kernels: Kernels, forms: Collection[str]) -> None:
    """Only the outermost `jit` can turn the autotuner off, so where that is the user's, it must be off everywhere.

    `forms` are those of the model's matrices.
    """
    if isinstance(kernels, accelerated.Accelerated):
        kernels = kernels.for_forms({"dense", *forms})  # any model can take adapters
    given = dict(flag.lstrip("-").partition("=")[::2] for flag in os.environ.get("XLA_FLAGS", "").lower().split())
    needed = {name: str(value).lower() for name, value in UNTUNED.items()}
    if kernels.tunable and not needed.items() <= given.items():
        flags = " ".join(f"--{name}={value}" for name, value in needed.items())
        raise InputError(
            f"the {kernels.name} kernels cannot keep samesay's promise in your own jit while XLA autotunes on this "
            f"GPU. Start Python with XLA_FLAGS='{flags}', or load with invariant=False. An engine needs neither"
        )


def _interpreted(wanted: str, stock: Xla, needs: Needs, device: Any) -> Kernels:
    """An accelerator's kernels in Pallas's interpreter, which is too slow to probe."""
    try:
        fast = accelerated.own_kernels(wanted.removesuffix("-interpreted"))(needs.dtype, interpret=True)
    except accelerated.Unavailable as error:
        raise InputError(f"SAMESAY_KERNELS is {wanted!r}, but {error}") from None
    return _mended(fast, trials.uncovered_parts(fast, needs), {}, stock, needs, device)


def _accelerated(stock: Xla, needs: Needs, device: Any) -> Kernels:
    try:
        fast = accelerated.for_chip(device, needs.dtype)
    except accelerated.Unavailable as error:
        _warn_once(f"samesay is running on its xla kernels, because {error}. {_COST}")
        return _verified(stock, needs, device)
    logger.info("Trying the %s kernels", fast.name)
    faults, levelled = trials.pallas_faults(fast, needs, device, stock.invariant)
    return _mended(fast, faults, levelled, stock, needs, device)


def _mended(
    fast: Any, faults: dict[str, str], levelled: dict[str, Kernels], stock: Xla, needs: Needs, device: Any
) -> Kernels:
    try:
        _verified(stock, needs, device, tuple(faults))
    except InputError as error:
        found = "; ".join(f"{part}: {reason}" for part, reason in faults.items())
        raise InputError(
            f"{error}. XLA was to stand in for the {fast.name} kernels ({found:.600}). A kernel that crashes can spoil "
            "the device for the rest of the process, so try SAMESAY_KERNELS=xla"
        ) from None
    for reason in dict.fromkeys(faults.values()):
        parts = " and ".join(part for part in faults if faults[part] == reason)
        _warn_once(f"samesay is using xla for {parts}, not the {fast.name} kernel: {reason}. {_COST}")
    if levelled:
        parts, reason = " and ".join(levelled), "this chip gives a row other bits in a tile of another height"
        _warn_once(f"samesay is keeping to one height of tile for {parts}: {reason}. {_COST}")
    replaced = dict.fromkeys(faults, stock) | levelled
    attending = replaced.get(ATTENTION, fast)
    check = None if getattr(attending, "interpret", False) else _packed_check(attending, needs, device, stock.invariant)
    return accelerated.Accelerated(fast, tuple(sorted(replaced.items())), stock.invariant, check)


def _verified(stock: Xla, needs: Needs, device: Any, parts: tuple[str, ...] | None = None) -> Xla:
    """The xla kernels, once probed. Nothing can stand in for them, so a fault is an error."""
    if parts is None:
        logger.info("Trying the xla kernels")
    for part, fault in trials.xla_faults(stock, needs, device, parts).items():
        if fault.varies:
            raise InputError(
                f"{device.device_kind} cannot keep samesay's promise: in XLA's {part}, {fault.reason}. "
                "Load with invariant=False (--no-invariant) to run without it"
            )
        raise InputError(f"samesay cannot run on {device.device_kind}: XLA's {part} is unusable, since {fault.reason}")
    return dataclasses.replace(stock, check_packed=_packed_check(stock, needs, device, stock.invariant))


def _packed_check(kernels: Kernels, needs: Needs, device: Any, invariant: bool) -> Callable[[int], None]:
    """The kernels' `check_packed`. It holds only the device's platform, so that a model can be pickled."""
    return functools.partial(_check_packed, kernels, needs, device.platform, invariant)


def _check_packed(kernels: Kernels, needs: Needs, platform: str, invariant: bool, bits: int) -> None:
    """Probes attention over an int4 or int3 cache once one is asked for, so that no other model waits for that.

    By then the kernels are named, and have laid out other pages. So nothing can stand in, and a fault is an error.
    """
    device = jax.local_devices(backend=platform)[0]
    if fault := trials.packed_fault(kernels, needs, device, bits, invariant):
        ways = ['use kv_quant="int8"', *["set SAMESAY_KERNELS=xla"] * (not isinstance(kernels, Xla))]
        ways += ["load with invariant=False (--no-invariant)"] * fault.varies
        raise InputError(
            f"kv_quant is 'int{bits}', but the {kernels.name} kernels' attention over such a cache fails its probe "
            f"on {device.device_kind}: {fault.reason}. Leave it out, or {', or '.join(ways)}"
        )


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
