"""An accelerator's own kernels, with others in place of each one that cannot be used on this chip and model."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jaxtyping import Array

from samesay.kernels.formulas import Activation
from samesay.kernels.interface import (
    Count,
    Filters,
    Kernels,
    Layout,
    Logprobs,
    Pages,
    Ragged,
    Routes,
    Routing,
    Scores,
    Weights,
)
from samesay.kernels.lookups import Use, layout_for
from samesay.kernels.maths import PlainMaths
from samesay.kernels.packed import Packed
from samesay.kernels.parts import ATTENTION, DELTA_RULE, MATMULS, ROUTING, ROWS, SAMPLING
from samesay.kernels.products import xla_matmul
from samesay.kernels.recurrence import Rule, StatePages, Trail
from samesay.kernels.segments import Segments
from samesay.kernels.xla import Xla

_SHARED_BYTES = {(8, 0): 163 << 10, (9, 0): 227 << 10, (10, 0): 227 << 10}  # by compute capability


@dataclasses.dataclass(frozen=True)
class Accelerated:
    """Implements `interface.Kernels`."""

    fast: Kernels
    replaced: tuple[tuple[str, Kernels], ...] = ()  # each part that `Xla` does, or `fast` with tiles of one height
    invariant: bool = True  # if not, XLA multiplies by dense matrices. It would have to build the quantised ones first.
    # As for `Xla`.
    check_packed: Callable[[int], None] | None = dataclasses.field(default=None, compare=False, repr=False)
    definition = None
    maths = PlainMaths()

    @property
    def name(self) -> str:
        changes = [f"{'xla' if isinstance(other, Xla) else 'one-height'} {part}" for part, other in self.replaced]
        return self.fast.name + (f" ({', '.join(changes)})" if changes else "")

    @property
    def tunable(self) -> bool:
        return any(other.tunable for part, other in self.replaced if part in (*MATMULS.values(), ATTENTION))

    @property
    def layout(self) -> Layout:
        return _LayoutByForm(tuple((form, self._for(part).layout) for form, part in MATMULS.items()))

    def for_forms(self, forms: Collection[str]) -> "Accelerated":
        """These kernels, without the stand-ins for matmuls that a model with these forms of matrix never calls."""
        unused = {part for form, part in MATMULS.items() if form not in forms}
        return dataclasses.replace(self, replaced=tuple(pair for pair in self.replaced if pair[0] not in unused))

    def matmul(self, x: Array, weights: Weights, live: Count, residual: Array | None = None) -> Array:
        kernels = self._for(MATMULS[weights.form])
        if weights.form == "dense" and not self.invariant and kernels is self.fast:
            return xla_matmul(x, weights, residual)
        return kernels.matmul(x, weights, live, residual)

    def grouped_matmul(self, x: Array, stack: Weights, segments: Segments) -> Array:
        return self._for(MATMULS[stack.form]).grouped_matmul(x, stack, segments)

    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Count, centred: bool = False) -> Array:
        return self._for(ROWS).rms_norm(x, weight, epsilon, live, centred)

    def rotate(self, x: Array, cos: Array, sin: Array, rotated: int, live: Count) -> Array:
        return self._for(ROWS).rotate(x, cos, sin, rotated, live)

    def activate(self, x: Array, kind: Activation, live: Count) -> Array:
        return self._for(ROWS).activate(x, kind, live)

    def soft_cap(self, x: Array, cap: float, live: Count) -> Array:
        return self._for(ROWS).soft_cap(x, cap, live)

    def route(self, logits: Array, bias: Array | None, routing: Routing, live: Count) -> Routes:
        return self._for(ROUTING).route(logits, bias, routing, live)

    def to_pages(self, slots: Array) -> Pages:
        return self._for(ATTENTION).to_pages(slots)

    def from_pages(self, pages: Pages, head_dim: int) -> Array:
        return self._for(ATTENTION).from_pages(pages, head_dim)

    def attention(
        self, qkv: Array, pages: Pages, ragged: Ragged, scores: Scores, sinks: Array | None = None
    ) -> tuple[Array, Pages]:
        return self._for(ATTENTION).attention(qkv, pages, ragged, scores, sinks)

    def to_history(self, slots: Array, bits: int) -> Pages:
        if self.check_packed:
            self.check_packed(bits)
        return self._for(ATTENTION).to_history(slots, bits)

    def from_history(self, history: Pages, bits: int, width: int) -> Array:
        return self._for(ATTENTION).from_history(history, bits, width)

    def packed_attention(
        self,
        qkv: Array,
        pages: Packed,
        ragged: Ragged,
        recent_table: Array,
        balance: Array,
        scores: Scores,
        sinks: Array | None = None,
    ) -> tuple[Array, Packed]:
        """Attention over codes. It is one part with `attention`, since its recent pages are those of `to_pages`."""
        return self._for(ATTENTION).packed_attention(qkv, pages, ragged, recent_table, balance, scores, sinks)

    def recur(self, rule: Rule, x: Array, pages: StatePages, trail: Trail) -> tuple[Array, StatePages]:
        return self._for(DELTA_RULE).recur(rule, x, pages, trail)

    def draw(self, logits: Array, keys: Array, filters: Filters, live: Count) -> tuple[Array, Array]:
        return self._for(SAMPLING).draw(logits, keys, filters, live)

    def temper(self, logits: Array, temperature: Array) -> Array:
        return self._for(SAMPLING).temper(logits, temperature)

    def logprobs(self, logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count) -> Logprobs:
        return self._for(SAMPLING).logprobs(logits, tokens, wanted, capacity, live)

    def _for(self, part: str) -> Kernels:
        return dict(self.replaced).get(part, self.fast)


@dataclasses.dataclass(frozen=True)
class _LayoutByForm:
    layouts: tuple[tuple[str, Layout], ...]

    def pack(self, form: str, rows: Sequence[Array]) -> Sequence[Array]:
        return dict(self.layouts)[form].pack(form, rows)

    def unpack(self, weights: Weights) -> Sequence[Array]:
        return dict(self.layouts)[weights.form].unpack(weights)

    def take(self, weights: Weights, outputs: Array) -> Sequence[Array]:
        return dict(self.layouts)[weights.form].take(weights, outputs)

    def for_lookups(self, form: str, use: Use) -> Layout:
        return layout_for(use, dict(self.layouts)[form], form)


class Unavailable(Exception):
    """Why a chip has no kernels of samesay's own."""


def for_chip(device: Any, dtype: str) -> Any:
    """A `Gpu` or a `Tpu`."""
    kind = device.device_kind
    if device.platform == "tpu" and not any(kind.startswith(f"TPU v{old}") for old in "234"):
        return own_kernels("tpu")(dtype)
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    if device.platform != "gpu" or not (major.isdigit() and minor[:1].isdigit()) or int(major) < 8:
        raise Unavailable(f"its own need an NVIDIA GPU from Ampere on, or a TPU from v5 on, and this is {kind}")
    gpu = own_kernels("gpu")
    return gpu(dtype, shared_bytes=_SHARED_BYTES.get((int(major), int(minor[0])), gpu.shared_bytes))


def own_kernels(platform: str) -> Any:
    """The class `Gpu` or `Tpu`. Each imports a backend of Pallas that this version of JAX may not have."""
    try:
        if platform == "gpu":
            from samesay.kernels.gpu import Gpu

            return Gpu
        from samesay.kernels.tpu import Tpu

        return Tpu
    except ImportError as error:
        backend = "Triton" if platform == "gpu" else "Mosaic"
        raise Unavailable(f"Pallas's {backend} backend cannot be imported from this JAX ({error})") from None
