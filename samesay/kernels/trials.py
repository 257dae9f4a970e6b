"""Which probes a model calls for, and what they find on a device. Each runs once in a process."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from samesay.kernels import probe
from samesay.kernels.interface import Kernels, Needs
from samesay.kernels.parts import ATTENTION, DELTA_RULE, MATMULS, ROUTING, ROWS, SAMPLING
from samesay.kernels.quantised import IMPORTED
from samesay.kernels.xla import Xla


class Fault(NamedTuple):
    reason: str
    varies: bool = False  # the values are right, but a row's bits are not its own


class _Trial(NamedTuple):
    part: str
    run: Callable[..., probe.Verdict]
    arguments: tuple[Any, ...] = ()  # after the kernels


def uncovered_parts(fast: Any, needs: Needs) -> dict[str, str]:
    """The parts for which an accelerator has no kernel that suits every layer, and why."""
    return {part: reason for own in needs.by_heads for part, reason in fast.uncovered(own).items()}


def pallas_faults(fast: Any, needs: Needs, device: Any, invariant: bool) -> tuple[dict[str, str], dict[str, Kernels]]:
    """The parts that cannot be used, with why; and those that can with tiles of one height, with such kernels."""
    uncovered = uncovered_parts(fast, needs)
    trials = [trial for trial in _trials(needs, probe.HEIGHTS) if trial.part not in uncovered]
    faults, level = _faults(fast, trials, device, invariant), dataclasses.replace(fast, one_height=True)
    retried = [part for part in faults if faults[part].varies and part in fast.tiled_by_height]
    remaining = _faults(level, [trial for trial in trials if trial.part in retried], device, invariant)
    levelled = {part: level for part in retried if part not in remaining}
    return uncovered | {part: fault.reason for part, fault in faults.items() if part not in levelled}, levelled


def xla_faults(stock: Xla, needs: Needs, device: Any, parts: Collection[str] | None) -> dict[str, Fault]:
    """The faults of these parts, or of all. XLA multiplies each shape its own way, so the model's are tried too."""
    trials = [trial for trial in _trials(needs, (1,)) if parts is None or trial.part in parts]
    # One form stands for all that are widened, since they make the same strips.
    forms = {stock.widens(form): form for form, part in _matmuls(needs).items() if parts is None or part in parts}
    for form in forms.values() if stock.invariant else ():
        trials += [_Trial(MATMULS[form], probe.places, (form, needs.dtype, *x, stock.height)) for x in needs.matrices]
    return _faults(stock, trials, device, stock.invariant)


def packed_fault(kernels: Kernels, needs: Needs, device: Any, bits: int, invariant: bool) -> Fault | None:
    """What is wrong with attention over an int4 or int3 cache, which no other trial here covers."""
    trials = [_attention(own, f"int{bits}") for own in needs.by_heads]
    return _faults(kernels, trials, device, invariant).get(ATTENTION)


def _attention(needs: Needs, cache: str) -> _Trial:
    heads = needs.heads, needs.kv_heads, needs.head_dim
    return _Trial(ATTENTION, probe.attention, (cache, needs.dtype, *heads, probe.LENGTH, needs.sinks, needs.latent))


def _matmuls(needs: Needs) -> dict[str, str]:
    """A model can be quantised after it has loaded, but not to a format that is only imported."""
    return {form: part for form, part in MATMULS.items() if needs.imported or form not in IMPORTED}


def _trials(needs: Needs, heights: tuple[int, ...]) -> list[_Trial]:
    return list(dict.fromkeys(trial for own in needs.by_heads for trial in _own_trials(own, heights)))


def _own_trials(needs: Needs, heights: tuple[int, ...]) -> Iterator[_Trial]:
    for cache in (needs.dtype,) if needs.latent else (needs.dtype, "int8"):
        yield _attention(needs, cache)
    yield _Trial(SAMPLING, probe.sampling)
    yield _Trial(ROWS, probe.small_operations, (needs.dtype, needs.head_dim, max(2, needs.heads)))
    for form, part in _matmuls(needs).items():
        yield _Trial(part, probe.matmul, (form, needs.dtype, 192, 1024, heights))
        if needs.experts or form == "dense":  # any model can take adapters
            yield _Trial(part, probe.grouped_matmul, (form, needs.dtype))
    if needs.experts:
        yield _Trial(ROUTING, probe.routing)
    for shape in needs.delta_rules:
        yield _Trial(DELTA_RULE, probe.delta_rule, (shape,))


def _faults(kernels: Kernels, trials: list[_Trial], device: Any, invariant: bool) -> dict[str, Fault]:
    """The fault of each part that has one. A part that is both wrong and variable is reported as wrong."""
    with ThreadPoolExecutor() as pool:  # these threads are also outside any jit or mesh of the caller's
        found = zip(trials, pool.map(functools.partial(_fault, kernels, device), trials), strict=True)
        faults = [(trial.part, fault) for trial, fault in found if fault and (invariant or not fault.varies)]
    return dict(sorted(faults, key=lambda pair: (pair[0], not pair[1].varies)))


@functools.cache
def _fault(kernels: Kernels, device: Any, trial: _Trial) -> Fault | None:
    try:
        with jax.default_device(device):
            verdict = trial.run(kernels, *trial.arguments)
    except Exception as error:  # compilers raise errors of many kinds
        return Fault(f"it failed with {type(error).__name__}: {error!s:.300}")
    return Fault(verdict.fault, varies=verdict.accurate) if verdict.fault else None
