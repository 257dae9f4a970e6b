"""An accelerator's kernels, with the reference in place of each one that cannot be used on this chip and model."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jaxtyping import Array

from samesay.kernels import probe
from samesay.kernels.formulas import Activation
from samesay.kernels.gpu import Gpu
from samesay.kernels.gpu.attention import ROWS
from samesay.kernels.interface import Count, Filters, Kernels, Layout, Logprobs, Needs, Pages, Ragged, Scores, Weights
from samesay.kernels.pallas.products import xla_matmul
from samesay.kernels.quantised import WIDEN
from samesay.kernels.reference import Reference
from samesay.kernels.segments import Segments
from samesay.kernels.tpu import Tpu
from samesay.kernels.tpu.launch import LANES

HEAD_DIMS = (64, 128, 256)
_MATMULS = {form: f"{form} matmul" for form in WIDEN}
_ATTENTION, _ROWS, _SAMPLING = "attention", "row operations", "sampling"
_SHARED_BYTES = {(8, 0): 163 << 10, (9, 0): 227 << 10, (10, 0): 227 << 10}  # by compute capability


@dataclasses.dataclass(frozen=True)
class Accelerated:
    """Implements `interface.Kernels`."""

    fast: Kernels
    replaced: tuple[str, ...] = ()  # the parts that the reference does
    invariant: bool = True  # if not, XLA multiplies by dense matrices. It would have to build the quantised ones first.

    @property
    def name(self) -> str:
        return self.fast.name + (f" (reference {', '.join(self.replaced)})" if self.replaced else "")

    @property
    def layout(self) -> Layout:
        return _LayoutByForm(tuple((form, self._for(part).layout) for form, part in _MATMULS.items()))

    def matmul(self, x: Array, weights: Weights, live: Count, residual: Array | None = None) -> Array:
        kernels = self._for(_MATMULS[weights.form])
        if weights.form == "dense" and not self.invariant and kernels is self.fast:
            return xla_matmul(x, weights, residual)
        return kernels.matmul(x, weights, live, residual)

    def grouped_matmul(self, x: Array, stack: Weights, segments: Segments) -> Array:
        return self._for(_MATMULS[stack.form]).grouped_matmul(x, stack, segments)

    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Count, centred: bool = False) -> Array:
        return self._for(_ROWS).rms_norm(x, weight, epsilon, live, centred)

    def rotate(self, x: Array, cos: Array, sin: Array, rotated: int, live: Count) -> Array:
        return self._for(_ROWS).rotate(x, cos, sin, rotated, live)

    def activate(self, x: Array, kind: Activation, live: Count) -> Array:
        return self._for(_ROWS).activate(x, kind, live)

    def soft_cap(self, x: Array, cap: float, live: Count) -> Array:
        return self._for(_ROWS).soft_cap(x, cap, live)

    def exp(self, x: Array, live: Count) -> Array:
        return self._for(_ROWS).exp(x, live)

    def to_pages(self, slots: Array) -> Pages:
        return self._for(_ATTENTION).to_pages(slots)

    def from_pages(self, pages: Pages, head_dim: int) -> Array:
        return self._for(_ATTENTION).from_pages(pages, head_dim)

    def attention(self, qkv: Array, pages: Pages, ragged: Ragged, scores: Scores) -> tuple[Array, Pages]:
        return self._for(_ATTENTION).attention(qkv, pages, ragged, scores)

    def draw(self, logits: Array, keys: Array, filters: Filters, live: Count) -> tuple[Array, Array]:
        return self._for(_SAMPLING).draw(logits, keys, filters, live)

    def logprobs(self, logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count) -> Logprobs:
        return self._for(_SAMPLING).logprobs(logits, tokens, wanted, capacity, live)

    def _for(self, part: str) -> Kernels:
        return Reference() if part in self.replaced else self.fast


@dataclasses.dataclass(frozen=True)
class _LayoutByForm:
    layouts: tuple[tuple[str, Layout], ...]

    def pack(self, form: str, rows: Sequence[Array]) -> Sequence[Array]:
        return dict(self.layouts)[form].pack(form, rows)

    def unpack(self, weights: Weights) -> Sequence[Array]:
        return dict(self.layouts)[weights.form].unpack(weights)

    def take(self, weights: Weights, outputs: Array) -> Sequence[Array]:
        return dict(self.layouts)[weights.form].take(weights, outputs)


def for_chip(device: Any, dtype: str) -> Gpu | Tpu | None:
    """None if the kernels do not cover this chip."""
    kind = device.device_kind
    if device.platform == "tpu":
        return None if any(kind.startswith(f"TPU v{old}") for old in "234") else Tpu(dtype)
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    if device.platform != "gpu" or not (major.isdigit() and minor[:1].isdigit()) or int(major) < 8:
        return None
    return Gpu(dtype, shared_bytes=_SHARED_BYTES.get((int(major), int(minor[0])), Gpu.shared_bytes))


def uncovered(fast: Gpu | Tpu, needs: Needs) -> dict[str, str]:
    """The parts that have no kernel for this model, and why."""
    reasons: dict[str, str] = {}
    if needs.head_dim not in HEAD_DIMS:
        reasons |= dict.fromkeys(
            [_ATTENTION, _ROWS], f"heads must have one of the sizes {HEAD_DIMS}, not {needs.head_dim}"
        )
    if isinstance(fast, Gpu) and needs.heads > ROWS * needs.kv_heads:
        reasons[_ATTENTION] = f"at most {ROWS} query heads can share a key head"
    if isinstance(fast, Tpu) and needs.kv_heads > LANES:
        reasons[_ATTENTION] = f"a device can have at most {LANES} key heads"
    if isinstance(fast, Tpu) and needs.dtype == "float16":
        reasons |= dict.fromkeys(
            [_MATMULS["dense"], _ATTENTION, _ROWS], 'a TPU has no float16, so set dtype="bfloat16"'
        )
    return reasons


@functools.cache
def faults(fast: Gpu | Tpu, needs: Needs, device: Any) -> dict[str, str]:
    """The parts that are not covered, do not compile, or fail a small probe on this device; and why."""
    heads = needs.heads, needs.kv_heads, needs.head_dim
    probes: list[tuple[str, Callable[[], probe.Verdict]]] = [
        *((part, functools.partial(probe.matmul, fast, form, needs.dtype)) for form, part in _MATMULS.items()),
        *(
            (part, functools.partial(probe.grouped_matmul, fast, form, needs.dtype))
            for form, part in _MATMULS.items()
            if needs.experts
        ),
        *(
            (_ATTENTION, functools.partial(probe.attention, fast, x, needs.dtype, *heads))
            for x in (needs.dtype, "int8")
        ),
        (_ROWS, lambda: probe.small_operations(fast, needs.dtype, needs.head_dim)),
        (_SAMPLING, lambda: probe.sampling(fast)),
    ]

    def fault(run: Callable[[], probe.Verdict]) -> str | None:
        try:
            with jax.default_device(device):
                return run().fault
        except Exception as error:  # compilers raise errors of many kinds
            return f"it failed with {type(error).__name__}: {error!s:.300}"

    reasons = uncovered(fast, needs)
    with ThreadPoolExecutor() as pool:  # these threads are also outside any jit or mesh of the caller's
        found = [(part, pool.submit(fault, run)) for part, run in probes if part not in reasons]
    return reasons | {part: reason for part, future in found if (reason := future.result())}
