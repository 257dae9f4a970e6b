"""Kernels for TPUs from v5 on, in Pallas's Mosaic backend."""

import dataclasses
from typing import Any

from jaxtyping import Array

from samesay.kernels import parts
from samesay.kernels.formulas import Activation
from samesay.kernels.interface import Count, Filters, Logprobs, Needs, Ragged, Routes, Routing, Scores, Weights
from samesay.kernels.maths import PlainMaths
from samesay.kernels.packed import Packed
from samesay.kernels.pallas import pointwise
from samesay.kernels.recurrence import DeltaRule, Rule, StatePages, Trail, scan
from samesay.kernels.segments import Segments
from samesay.kernels.tpu import attention, layouts, matmul, paging, recurrence, rows, sampling
from samesay.kernels.tpu.launch import LANES


@dataclasses.dataclass(frozen=True)
class Tpu:
    """Implements `interface.Kernels`, for a model of this `dtype`. `interpret` goes to `pallas_call`."""

    dtype: str
    interpret: Any = False
    one_height: bool = False  # of tiles, for a chip on which tiles of different heights give a row different bits
    invariant = True
    tunable = False
    definition = None
    maths = PlainMaths()
    tiled_by_height = (*parts.MATMULS.values(), parts.ATTENTION)  # the parts that `one_height` changes
    layout = layouts.Columns()

    @property
    def name(self) -> str:
        return "tpu-interpreted" if self.interpret else "tpu-mosaic"

    def uncovered(self, needs: Needs) -> dict[str, str]:
        """The parts that have no kernel for this model, and why."""
        reasons: dict[str, str] = {}
        if needs.kv_heads > LANES:
            reasons[parts.ATTENTION] = f"a device can have at most {LANES} key heads"
        if any(max(x.key_dim, x.value_dim) > recurrence.MOST_WIDTH for x in needs.delta_rules):
            reasons[parts.DELTA_RULE] = f"its keys and values can be at most {recurrence.MOST_WIDTH} wide"
        if needs.dtype == "float16":
            affected = parts.MATMULS["dense"], parts.ATTENTION, parts.ROWS
            reasons |= dict.fromkeys(affected, 'a TPU has no float16, so set dtype="bfloat16"')
        return reasons

    def matmul(self, x: Array, weights: Weights, live: Count, residual: Array | None = None) -> Array:
        return matmul.matmul(x, weights, live, residual, self.one_height, self.interpret)

    def grouped_matmul(self, x: Array, stack: Weights, segments: Segments) -> Array:
        return matmul.grouped_matmul(x, stack, segments, self.one_height, self.interpret)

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
    to_pages = staticmethod(paging.to_pages)
    from_pages = staticmethod(paging.from_pages)
    to_history = staticmethod(paging.to_pages)
    from_history = staticmethod(paging.from_history)

    def attention(
        self, qkv: Array, pages: paging.Pages, ragged: Ragged, scores: Scores, sinks: Array | None = None
    ) -> tuple[Array, paging.Pages]:
        return attention.attention(qkv, pages, ragged, scores, sinks, self.dtype, self.one_height, self.interpret)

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
            qkv, pages, ragged, recent_table, balance, scores, sinks, self.dtype, self.one_height, self.interpret
        )

    def draw(self, logits: Array, keys: Array, filters: Filters, live: Count) -> tuple[Array, Array]:
        return sampling.draw(logits, keys, filters, live, self.interpret)

    def logprobs(self, logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count) -> Logprobs:
        return sampling.logprobs(logits, tokens, wanted, capacity, live, self.interpret)
