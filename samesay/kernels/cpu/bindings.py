"""The native kernels as JAX functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samesay.kernels import slots
from samesay.kernels.cpu import cells
from samesay.kernels.cpu.build import INSTRUCTION_SETS
from samesay.kernels.formulas import Activation, ClampedSwiglu, width_after
from samesay.kernels.interface import Count, Filters, Logprobs, Ragged, Routes, Routing, Scores, Weights
from samesay.kernels.packed import Packed
from samesay.kernels.panels import Panels, in_own_type, pack
from samesay.kernels.recurrence import DeltaRule, Rule, StatePages, Trail, scan
from samesay.kernels.segments import Segments

_CURVES = "swiglu", "geglu", "clamped_swiglu", "glu", "gelu", "erf_gelu", "soft_cap"  # as in api.h
_FUNCTIONS = "multiply", "divide", "exp", "cos", "sin"


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _scoring(scores: Scores) -> dict[str, Any]:
    return {
        "scale": np.float32(scores.scale),
        "window": np.int32(scores.window or 0),
        "cap": np.float32(scores.cap or 0),
    }


@dataclasses.dataclass(frozen=True)
class Native:
    """Implements `interface.Kernels`. `isa` is one of `library.instruction_sets()`."""

    isa: str
    invariant: bool = True  # if not, a mesh uses its cheaper exchange
    definition = "cpu-1"
    tunable = False
    layout = Panels()

    @property
    def name(self) -> str:
        return f"cpu-{self.isa}"

    @property
    def maths(self) -> "NativeMaths":
        return NativeMaths(self)

    def _call(self, kernel: str, results: Any, aliases: dict[int, int] | None = None) -> Callable[..., Any]:
        call = jax.ffi.ffi_call(f"samesay_{kernel}", results, input_output_aliases=aliases, vmap_method="sequential")
        isa = np.int32(list(INSTRUCTION_SETS).index(self.isa))
        return lambda *arrays, **attributes: call(*(a for a in arrays if a is not None), isa=isa, **attributes)

    def matmul(self, x: Array, weights: Weights, live: Count, residual: Array | None = None) -> Array:
        call = self._call("matmul", _floats(len(x), weights.outputs))
        group = np.int32(0 if weights.form == "dense" else weights.group)
        return call(live, x, *in_own_type(weights).arrays, residual, group=group)

    def grouped_matmul(self, x: Array, stack: Weights, segments: Segments, onto: Array | None = None) -> Array:
        """With `onto`, the products are added to that, and its other rows are not touched."""
        given = segments.starts, segments.chosen, x, *in_own_type(stack).arrays
        call = self._call("grouped_matmul", _floats(len(x), stack.outputs), None if onto is None else {len(given): 0})
        return call(*given, onto, group=np.int32(0 if stack.form == "dense" else stack.group))

    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Count, centred: bool = False) -> Array:
        return self._call("rms_norm", _floats(*x.shape))(live, x, weight, epsilon=np.float32(epsilon), centred=centred)

    def rotate(self, x: Array, cos: Array, sin: Array, rotated: int, live: Count) -> Array:
        return self._call("rotate", _floats(*x.shape))(live, x, cos, sin, rotated=np.int32(rotated))

    def activate(self, x: Array, kind: Activation, live: Count) -> Array:
        if isinstance(kind, ClampedSwiglu):
            return self._curve("clamped_swiglu", x, x.shape[1] // 2, live, kind.limit, kind.alpha)
        return self._curve(kind, x, width_after(kind, x.shape[1]), live)

    def soft_cap(self, x: Array, cap: float, live: Count) -> Array:
        return self._curve("soft_cap", x, x.shape[1], live, cap)

    def route(self, logits: Array, bias: Array | None, routing: Routing, live: Count) -> Routes:
        call = self._call("route", (_ints(len(logits), routing.used), _floats(len(logits), routing.used)))
        groups = {"groups": np.int32(routing.groups), "groups_used": np.int32(routing.groups_used)}
        return Routes(*call(live, logits, bias, normalised=routing.normalised, sigmoid=routing.sigmoid, **groups))

    def _curve(self, name: str, x: Array, width: int, live: Count, cap: float = 0, alpha: float = 1) -> Array:
        call = self._call("pointwise", _floats(len(x), width))
        return call(live, x, curve=np.int32(_CURVES.index(name)), cap=np.float32(cap), alpha=np.float32(alpha))

    def to_pages(self, stored: Array) -> Array:
        count, _, sides, kv_heads, _ = stored.shape
        if sides == 1:
            return stored.reshape(count, 1, 1, -1)
        keys, values = stored[:, :, 0].transpose(0, 2, 3, 1), stored[:, :, 1].swapaxes(1, 2)
        return jnp.stack([keys.reshape(count, kv_heads, -1), values.reshape(count, kv_heads, -1)], axis=2)

    def from_pages(self, pages: Array, head_dim: int) -> Array:
        width = slots.width(head_dim, pages.dtype)
        if pages.shape[2] == 1:
            return pages.reshape(len(pages), -1, 1, 1, width)
        keys = pages[:, :, 0].reshape(*pages.shape[:2], width, -1).transpose(0, 3, 1, 2)
        return jnp.stack([keys, pages[:, :, 1].reshape(*pages.shape[:2], -1, width).swapaxes(1, 2)], axis=2)

    def attention(
        self, qkv: Array, pages: Array, ragged: Ragged, scores: Scores, sinks: Array | None = None
    ) -> tuple[Array, Array]:
        tokens, all_heads, head_dim = qkv.shape
        results = (
            _floats(tokens, all_heads - scores.sides * pages.shape[1], scores.latent or head_dim),
            jax.ShapeDtypeStruct(pages.shape, pages.dtype),
        )
        call = self._call("attention", results, aliases={1: 1})
        return call(qkv, pages, *jax.tree.leaves(ragged), sinks, **_scoring(scores))

    to_history, from_history = staticmethod(cells.to_history), staticmethod(cells.from_history)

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
        (tokens, all_heads, width), arrays = qkv.shape, (pages.history, pages.recent)
        results = _floats(tokens, all_heads - 2 * pages.recent.shape[1], width), *jax.eval_shape(lambda: arrays)
        call = self._call("packed_attention", results, aliases={1: 1, 2: 2})
        given = qkv, *arrays, *jax.tree.leaves(ragged), recent_table, balance, sinks
        attended, history, recent = call(*given, bits=np.int32(pages.bits), **_scoring(scores))
        return attended, Packed(history, recent, pages.bits)

    def recur(self, rule: Rule, x: Array, pages: StatePages, trail: Trail) -> tuple[Array, StatePages]:
        if not isinstance(rule, DeltaRule):
            return scan(rule, x, pages, trail)
        arrays = jax.tree.leaves(pages)
        results = _floats(len(x), len(rule.decay_log) * rule.value_dim), *(_floats(*array.shape) for array in arrays)
        call = self._call("delta_rule", results, aliases={4: 1, 5: 2, 6: 3})
        out, matrices, tails, log = call(x, *jax.tree.leaves(rule), *arrays, *trail, key_heads=np.int32(rule.key_heads))
        return out, StatePages((matrices, tails), log)

    def draw(self, logits: Array, keys: Array, filters: Filters, live: Count) -> tuple[Array, Array]:
        call = self._call("draw", (_ints(len(logits)), _floats(len(logits))))
        return call(live, logits, keys, *jax.tree.leaves(filters))

    def temper(self, logits: Array, temperature: Array) -> Array:
        return self.maths.divide(logits - logits.max(axis=1, keepdims=True), temperature)

    def logprobs(self, logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count) -> Logprobs:
        rows = len(logits)
        call = self._call("logprobs", (_floats(rows), _ints(rows, capacity), _floats(rows, capacity)))
        return Logprobs(*call(live, logits, tokens, wanted))


@dataclasses.dataclass(frozen=True)
class NativeMaths:
    """Implements `interface.Maths`."""

    kernels: Native

    def multiply(self, x: Array, factors: Array) -> Array:
        return _multiply(self, x, factors)

    def divide(self, x: Array, divisors: Array) -> Array:
        return self._each("divide", x, divisors)

    def apply(self, function: Literal["exp", "cos", "sin"], x: Array) -> Array:
        return self._each(function, x, jnp.zeros(len(x), jnp.float32))

    def dot(self, a: Array, b: Array) -> Array:
        return self.kernels.matmul(a, Weights("dense", (pack(b),), len(b), b.shape[1:]), jnp.int32(len(a)))

    def _each(self, function: str, x: Array, y: Array) -> Array:
        return self.kernels._call("maths", _floats(*x.shape))(x, y, function=np.int32(_FUNCTIONS.index(function)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _multiply(maths: NativeMaths, x: Array, factors: Array) -> Array:
    return maths._each("multiply", x, factors)


@_multiply.defjvp
def _(maths: NativeMaths, values: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _multiply(maths, *values), jax.jvp(lambda x, factors: x * factors[:, None], values, tangents)[1]
