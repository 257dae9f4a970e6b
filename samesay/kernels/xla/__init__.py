"""The kernels in stock XLA, for any chip.

XLA picks the order of a sum, and which multiply-adds to fuse, from the shapes that it sees. So it is shown each
operation in one shape only, a tile at a time. Nothing binds it to treat those alike, so they are probed on the chip
before they are used.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from samesay.kernels import formulas
from samesay.kernels.interface import Count, Filters, Logprobs, Ragged, Routes, Routing, Scores, Weights
from samesay.kernels.maths import PlainMaths
from samesay.kernels.packed import Packed
from samesay.kernels.recurrence import DeltaRule, Rule, StatePages, Trail, scan
from samesay.kernels.routing import routes
from samesay.kernels.segments import Segments
from samesay.kernels.tiling import Result
from samesay.kernels.xla import attention, matmul, recurrence, sampling
from samesay.kernels.xla.attention import History
from samesay.kernels.xla.shapes import SHAPES, Shapes
from samesay.kernels.xla.tiles import by_tiles


@dataclasses.dataclass(frozen=True)
class Xla:
    """Implements `interface.Kernels`, for a model of this `dtype` on this kind of `chip`."""

    dtype: str
    chip: str  # as `shapes.chip_of` names it
    invariant: bool = True  # if not, a matmul takes all its rows as one tile
    # It is called with the bits of any history that is laid out, and raises if such a cache cannot be used.
    check_packed: Callable[[int], None] | None = dataclasses.field(default=None, compare=False, repr=False)
    name = "xla"
    definition = None
    maths = PlainMaths()
    layout = matmul.Rows()

    @property
    def tunable(self) -> bool:
        return self.invariant and self.chip not in ("cpu", "tpu")

    @property
    def height(self) -> int:
        """The height of a matmul's tiles."""
        return self._shapes.rows

    def widens(self, form: str) -> bool:
        """Whether a matrix of this form is converted, a strip at a time, before it is multiplied."""
        return form != "dense" or self.dtype not in ("float32", *self._shapes.operands, *self._shapes.as_stored)

    @property
    def _shapes(self) -> Shapes:
        return SHAPES[self.chip]

    def matmul(self, x: Array, weights: Weights, live: Count, residual: Array | None = None) -> Array:
        shapes = self._shapes if self.invariant else dataclasses.replace(self._shapes, rows=len(x))
        return matmul.matmul(shapes, self.dtype, x, weights, live, residual)

    def grouped_matmul(self, x: Array, stack: Weights, segments: Segments) -> Array:
        return matmul.grouped_matmul(self._shapes, self.dtype, x, stack, segments)

    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Count, centred: bool = False) -> Array:
        def normalise(x: Array) -> Array:
            x = x - x.sum(axis=1, keepdims=True) / x.shape[1] if centred else x
            return x * lax.rsqrt((x * x).sum(axis=1, keepdims=True) / x.shape[1] + epsilon) * weight[None]

        return self._by_tiles(normalise, live, x)

    def rotate(self, x: Array, cos: Array, sin: Array, rotated: int, live: Count) -> Array:
        turn = jax.vmap(functools.partial(formulas.rotate, rotated))
        return self._by_tiles(turn, live, x, cos[:, None], sin[:, None])

    def recur(self, rule: Rule, x: Array, pages: StatePages, trail: Trail) -> tuple[Array, StatePages]:
        if not isinstance(rule, DeltaRule):
            return scan(rule, x, pages, trail)
        return recurrence.delta_rule(self._shapes, rule, x, pages, trail)

    def activate(self, x: Array, kind: formulas.Activation, live: Count) -> Array:
        return self._by_tiles(lambda x: formulas.activate(kind, x, jax.nn.sigmoid), live, x)

    def soft_cap(self, x: Array, cap: float, live: Count) -> Array:
        return self._by_few_rows(lambda x: formulas.soft_cap(x, cap), live, x)

    def route(self, logits: Array, bias: Array | None, routing: Routing, live: Count) -> Routes:
        def choose(logits: Array) -> Routes:
            found = routes(logits, None if bias is None else bias[None], logits.shape[1], routing)
            return Routes(*(x[:, : routing.used] for x in found))

        return self._by_tiles(choose, live, logits)

    to_pages = staticmethod(attention.to_pages)
    from_pages = staticmethod(attention.from_pages)
    from_history = staticmethod(attention.from_history)

    def attention(
        self, qkv: Array, pages: attention.Pages, ragged: Ragged, scores: Scores, sinks: Array | None = None
    ) -> tuple[Array, attention.Pages]:
        return attention.attention(self._shapes, qkv, pages, ragged, scores, sinks)

    def to_history(self, slots: Array, bits: int) -> History:
        if self.check_packed:
            self.check_packed(bits)
        return attention.to_history(slots, bits)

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
        return attention.packed_attention(self._shapes, qkv, pages, ragged, recent_table, balance, scores, sinks)

    def draw(self, logits: Array, keys: Array, filters: Filters, live: Count) -> tuple[Array, Array]:
        return self._by_few_rows(sampling.draw, live, logits, keys, filters)

    def temper(self, logits: Array, temperature: Array) -> Array:
        return self._by_few_rows(sampling.temper, jnp.int32(len(logits)), logits, temperature)

    def logprobs(self, logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count) -> Logprobs:
        return self._by_few_rows(functools.partial(sampling.logprobs, capacity), live, logits, tokens, wanted)

    def _by_tiles(self, function: Callable[..., Result], live: Count, *arguments: Any) -> Result:
        return by_tiles(self._shapes, self._shapes.rows, function, live, *arguments)

    def _by_few_rows(self, function: Callable[..., Result], live: Count, *arguments: Any) -> Result:
        return by_tiles(self._shapes, self._shapes.sampled, function, live, *arguments)
