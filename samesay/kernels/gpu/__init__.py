"""Kernels for NVIDIA GPUs from Ampere on, in Pallas's Triton backend."""

import dataclasses

from jaxtyping import Array

from samesay.kernels import parts
from samesay.kernels.formulas import Activation
from samesay.kernels.gpu import attention, matmul, packing, recurrence, rows, sampling
from samesay.kernels.interface import Count, Filters, Logprobs, Needs, Ragged, Routes, Routing, Scores, Weights
from samesay.kernels.maths import PlainMaths
from samesay.kernels.packed import Packed
from samesay.kernels.pallas import pointwise
from samesay.kernels.recurrence import DeltaRule, Rule, StatePages, Trail, scan
from samesay.kernels.segments import Segments


@dataclasses.dataclass(frozen=True)
class Gpu:
    """Implements `interface.Kernels`, for a model of this `dtype`."""

    dtype: str
    interpret: bool = False
    shared_bytes: int = 99 << 10  # what a program may take of shared memory; it changes no result
    one_height: bool = False  # of tiles, for a chip on which tiles of different heights give a row different bits
    invariant = True
    tunable = False
    definition = None
    maths = PlainMaths()
    tiled_by_height = tuple(parts.MATMULS.values())  # the parts that `one_height` changes
    layout = matmul.Steps()

    @property
    def name(self) -> str:
        return "gpu-interpreted" if self.interpret else "gpu-triton"

    def uncovered(self, needs: Needs) -> dict[str, str]:
        """The parts that have no kernel for this model, and why."""
        reasons: dict[str, str] = {}
        if any(x.key_dim > recurrence.MOST_KEY_DIM or x.taps > recurrence.MOST_TAPS for x in needs.delta_rules):
            reasons[parts.DELTA_RULE] = (
                f"its keys can be at most {recurrence.MOST_KEY_DIM} wide, and its convolution {recurrence.MOST_TAPS}"
            )
        if not needs.latent and needs.heads > attention.ROWS * needs.kv_heads:
            reasons[parts.ATTENTION] = f"at most {attention.ROWS} query heads can share a key head"
        return reasons

    def matmul(self, x: Array, weights: Weights, live: Count, residual: Array | None = None) -> Array:
        return matmul.matmul(x, weights, live, residual, self.shared_bytes, self.one_height, self.interpret)

    def grouped_matmul(self, x: Array, stack: Weights, segments: Segments) -> Array:
        return matmul.grouped_matmul(x, stack, segments, self.shared_bytes, self.one_height, self.interpret)

    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Count, centred: bool = False) -> Array:
        return rows.rms_norm(x, weight, epsilon, live, centred, self.dtype, self.interpret)

    def rotate(self, x: Array, cos: Array, sin: Array, rotated: int, live: Count) -> Array:
        return rows.rotate(x, cos, sin, rotated, live, self.interpret)

    def recur(self, rule: Rule, x: Array, pages: StatePages, trail: Trail) -> tuple[Array, StatePages]:
        if not isinstance(rule, DeltaRule):
            return scan(rule, x, pages, trail)
        return recurrence.delta_rule(rule, x, pages, trail, self.interpret)

    def activate(self, x: Array, kind: Activation, live: Count) -> Array:
        return rows.activate(x, kind, live, self.dtype, self.interpret)

    def route(self, logits: Array, bias: Array | None, routing: Routing, live: Count) -> Routes:
        return rows.route(logits, bias, routing, live, self.interpret)

    soft_cap = staticmethod(pointwise.soft_cap)
    temper = staticmethod(pointwise.temper)
    to_pages = staticmethod(attention.to_pages)
    from_pages = staticmethod(attention.from_pages)
    to_history = staticmethod(packing.to_history)
    from_history = staticmethod(packing.from_history)

    def attention(
        self, qkv: Array, pages: attention.Pages, ragged: Ragged, scores: Scores, sinks: Array | None = None
    ) -> tuple[Array, attention.Pages]:
        return attention.attention(qkv, pages, ragged, scores, sinks, self.dtype, self.interpret)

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
        return attention.packed_attention(
            qkv, pages, ragged, recent_table, balance, scores, sinks, self.dtype, self.interpret
        )

    def draw(self, logits: Array, keys: Array, filters: Filters, live: Count) -> tuple[Array, Array]:
        return sampling.draw(logits, keys, filters, live, self.interpret)

    def logprobs(self, logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count) -> Logprobs:
        return sampling.logprobs(logits, tokens, wanted, capacity, live, self.interpret)
