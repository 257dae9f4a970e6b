"""The small operations between matmuls. A program works on one row, so the number of rows cannot matter."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from samesay.kernels import formulas
from samesay.kernels.gpu.launch import across, down, launch
from samesay.kernels.interface import Count, Routes, Routing
from samesay.kernels.padding import pad_axis, power_of_two
from samesay.kernels.pallas.pointwise import sigmoid
from samesay.kernels.routing import routes

_PIECE = 1024  # of a row, for the operations that need not see all of it


def rms_norm(x: Array, weight: Array, epsilon: float, live: Count, centred: bool, dtype: str, interpret: bool) -> Array:
    rows, width = x.shape
    size = power_of_two(width)

    def kernel(live: Any, x: Any, weight: Any, out: Any) -> None:
        row, inside = pl.program_id(0), jnp.arange(size, dtype=jnp.int32) < width
        column = pl.ds(0 * row, size)  # JAX 0.12 refuses a static slice past the end, even under a mask

        @pl.when(row < live[()])
        def _() -> None:
            values = plt.load(x.at[row, column], mask=inside, other=0)
            gains = plt.load(weight.at[column], mask=inside, other=0)
            if centred:
                values = jnp.where(inside, values - values.sum() * (1 / width), 0)
            normed = values * lax.rsqrt((values * values).sum() * (1 / width) + epsilon) * gains
            plt.store(out.at[row, column], normed.astype(out.dtype), mask=inside)

    result, warps = jax.ShapeDtypeStruct(x.shape, dtype), min(16, max(1, size // 256))
    return launch(kernel, result, (rows,), name="rms_norm", interpret=interpret, warps=warps)(live, x, weight)


def rotate(x: Array, cos: Array, sin: Array, rotated: int, live: Count, interpret: bool) -> Array:
    rows, heads, head_dim = x.shape
    half, width = head_dim // 2, power_of_two(head_dim // 2)
    together = max(1, _PIECE // (2 * width))

    def kernel(live: Any, x: Any, cos: Any, sin: Any, out: Any) -> None:
        row, first = pl.program_id(0), pl.program_id(1) * together

        @pl.when(row < live[()])
        def _() -> None:
            head, column = first + down(together), across(width)
            inside, halves = (head < heads) & (column < half), [(row, head, start + column) for start in (0, half)]
            low, high = (plt.load(x.at[part], mask=inside, other=0) for part in halves)
            c, s = (plt.load(ref.at[row, column], mask=column < half, other=0) for ref in (cos, sin))
            for part, old, new in zip(halves, (low, high), (low * c - high * s, high * c + low * s), strict=True):
                plt.store(out.at[part], jnp.where(head < rotated, new, old), mask=inside)

    result, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (rows, pl.cdiv(heads, together))
    return launch(kernel, result, grid, name="rotate", interpret=interpret)(live, x, cos, sin)


def activate(x: Array, kind: formulas.Activation, live: Count, dtype: str, interpret: bool) -> Array:
    rows, width = len(x), formulas.width_after(kind, x.shape[1])

    def kernel(live: Any, x: Any, out: Any) -> None:
        row, first = pl.program_id(0), pl.program_id(1) * _PIECE

        @pl.when(row < live[()])
        def _() -> None:
            inside = first + jnp.arange(_PIECE, dtype=jnp.int32) < width
            own = plt.load(x.at[row, pl.ds(first, _PIECE)], mask=inside, other=0)
            activated = formulas.curve(kind, own, sigmoid)
            if width < x.shape[1]:
                second = plt.load(x.at[row, pl.ds(width + first, _PIECE)], mask=inside, other=0)
                activated *= formulas.gated(kind, second)
            plt.store(out.at[row, pl.ds(first, _PIECE)], activated.astype(out.dtype), mask=inside)

    result, grid = jax.ShapeDtypeStruct((rows, width), dtype), (rows, pl.cdiv(width, _PIECE))
    name = kind if isinstance(kind, str) else "clamped_swiglu"
    return launch(kernel, result, grid, name=name, interpret=interpret)(live, x)


def route(logits: Array, bias: Array | None, routing: Routing, live: Count, interpret: bool) -> Routes:
    (rows, experts), width = logits.shape, power_of_two(logits.shape[1])

    def kernel(live: Any, logits: Any, bias: Any, chosen: Any, shares: Any) -> None:
        own = pl.ds(pl.program_id(0), 1), slice(None)

        @pl.when(pl.program_id(0) < live[()])
        def _() -> None:
            chosen[own], shares[own] = routes(logits[own], None if bias is None else bias[...], experts, routing)

    results = [jax.ShapeDtypeStruct((rows, width), dtype) for dtype in (jnp.int32, jnp.float32)]
    padded = jax.tree.map(lambda x: pad_axis(jnp.atleast_2d(x), 1, width), (logits, bias))
    found = launch(kernel, results, (rows,), name="route", interpret=interpret, warps=1)(live, *padded)
    return Routes(*(x[:, : routing.used] for x in found))
