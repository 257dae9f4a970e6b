"""Are the kernels right, and is the promise kept?"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from samesay.kernels import probe
from samesay.kernels.quantised import WIDEN
from samesay.lab.chip.cases import CACHES, DTYPE, Cases, Failed, Figures, Setting, heads, matrices
from samesay.lab.chip.models import own_kernels, random_model
from samesay.lab.promise import Trial
from samesay.model.checkpoints.checkpoint import Target


def kernels(setting: Setting) -> Cases:
    """The cases that probe each kernel. They are not cached on disk, since a program may hold a whole matrix."""
    for model, config in setting.models.items():
        ours, length = own_kernels(config), 300 if setting.toy else 5000
        probes: dict[str, tuple[Any, ...]] = {
            f"attention, {cache} cache": (probe.attention, cache, DTYPE, *heads(config), length) for cache in CACHES
        }
        probes["row operations"] = probe.small_operations, DTYPE, config["head_dim"], config["num_attention_heads"]
        probes["routing"] = (probe.routing,)
        probes["sampling"] = probe.sampling, config["vocab_size"]
        for form in ["dense"] if setting.toy else WIDEN:
            probes[f"{form} grouped"] = probe.grouped_matmul, form, DTYPE, *[config["hidden_size"] // 2] * 2
        for name, shape in list(matrices(config).items())[-1 if setting.toy else 0 :]:
            probes |= {f"{form} {name}": (probe.matmul, form, DTYPE, *shape) for form in WIDEN}
        for name, (function, *arguments) in probes.items():
            yield f"{model} {name}", functools.partial(_judged, function, ours, *arguments)


def _judged(function: Callable[..., probe.Verdict], *arguments: Any) -> Figures:
    verdict = function(*arguments)
    if verdict.fault:
        raise Failed({"error": verdict.fault, "invariant": verdict.invariant})
    return verdict._asdict()


def promise(setting: Setting) -> Cases:
    """The cases of batch invariance, on two layers: they compile some thirty programs, and more add no new kernel."""
    model, config = next(iter(setting.models.items()))
    config = config | {"num_hidden_layers": min(2, config["num_hidden_layers"])}
    yield f"{model} {DTYPE}", functools.partial(_trial, config, None, None, Target())
    if not setting.toy:
        several = Target(Mesh(jax.local_devices(), ("model",)) if jax.local_device_count() > 1 else None)
        name = f"{model} int4, int8 cache, devices: {jax.local_device_count()}"
        yield name, functools.partial(_trial, config, "int4", "int8", several)
        yield f"{model} {DTYPE}, int4 cache", functools.partial(_trial, config, None, "int4", Target())


def _trial(config: dict[str, Any], quant: str | None, kv_quant: str | None, target: Target) -> Figures:
    pretrained = random_model(config, quant, target)
    findings = list(Trial(pretrained, kv_quant=kv_quant).findings())
    figures = {"kernels": pretrained.model.kernels.name, "held": sum(finding.held for finding in findings)}
    faults = {
        "broken": [finding.case for finding in findings if not finding.same],
        "not shown": [finding.case for finding in findings if finding.same and not finding.happened],
    }
    if any(faults.values()):
        raise Failed(figures | {kind: cases for kind, cases in faults.items() if cases})
    return figures
