"""Kernels for TPUs from v5 on, in Pallas's Mosaic backend."""

import dataclasses
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from samesay.kernels import parts
from samesay.kernels.formulas import Activation
from samesay.kernels.interface import Count, Filters, Logprobs, Needs, Ragged, Routes, Routing, Scores, Weights
from samesay.kernels.padding import round_up
from samesay.kernels.pallas import pointwise
from samesay.kernels.pallas.sampling import LANES, Sampler
from samesay.kernels.segments import Segments
from samesay.kernels.tpu import attention, matmul, paging, rows


@dataclasses.dataclass(frozen=True)
class Tpu:
    """Implements `interface.Kernels`, for a model of this `dtype`. `interpret` goes to `pallas_call`."""

    dtype: str
    interpret: Any = False
    invariant = True
    tunable = False
    layout = matmul.Columns()

    @property
    def name(self) -> str:
        return "tpu-interpreted" if self.interpret else "tpu-mosaic"

    def uncovered(self, needs: Needs) -> dict[str, str]:
        """The parts that have no kernel for this model, and why."""
        reasons: dict[str, str] = {}
        if needs.head_dim not in (64, 128, 256):
            reasons |= dict.fromkeys([parts.ATTENTION, parts.ROWS], f"no kernel takes heads of size {needs.head_dim}")
        if needs.kv_heads > LANES:
            reasons[parts.ATTENTION] = f"a device can have at most {LANES} key heads"
        if needs.dtype == "float16":
            affected = parts.MATMULS["dense"], parts.ATTENTION, parts.ROWS
            reasons |= dict.fromkeys(affected, 'a TPU has no float16, so set dtype="bfloat16"')
        return reasons

    def matmul(self, x: Array, weights: Weights, live: Count, residual: Array | None = None) -> Array:
        return matmul.matmul(x, weights, live, residual, self.interpret)

    def grouped_matmul(self, x: Array, stack: Weights, segments: Segments) -> Array:
        return matmul.grouped_matmul(x, stack, segments, self.interpret)

    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Count, centred: bool = False) -> Array:
        return rows.rms_norm(x, weight, epsilon, live, centred, self.dtype, self.interpret)

    def rotate(self, x: Array, cos: Array, sin: Array, rotated: int, live: Count) -> Array:
        return rows.rotate(x, cos, sin, rotated, live, self.interpret)

    def activate(self, x: Array, kind: Activation, live: Count) -> Array:
        return rows.activate(x, kind, live, self.dtype, self.interpret)

    def route(self, logits: Array, bias: Array | None, routing: Routing, live: Count) -> Routes:
        return rows.route(logits, bias, routing, live, self.interpret)

    soft_cap = staticmethod(pointwise.soft_cap)
    to_pages = staticmethod(paging.to_pages)
    from_pages = staticmethod(paging.from_pages)

    def attention(self, qkv: Array, pages: paging.Pages, ragged: Ragged, scores: Scores) -> tuple[Array, paging.Pages]:
        return attention.attention(qkv, pages, ragged, scores, self.dtype, self.interpret)

    def draw(self, logits: Array, keys: Array, filters: Filters, live: Count) -> tuple[Array, Array]:
        return self._sampler(logits).draw(logits, keys, filters, live)

    def logprobs(self, logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count) -> Logprobs:
        return self._sampler(logits).logprobs(logits, tokens, wanted, capacity, live)

    def _sampler(self, logits: Array) -> Sampler:
        """A sum takes long to reach the scalar unit, so a row is taken whole."""
        height = round_up(pl.cdiv(logits.shape[1], LANES), 8)
        return Sampler(height, pl.BlockSpec(memory_space=pltpu.SMEM), pltpu.CompilerParams(), self.interpret)
