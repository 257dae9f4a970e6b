"""Gives any backend derivatives. The values are the backend's own, bit for bit; the derivatives are plain JAX's.

Rounding inside a kernel counts as if it had not happened. Every row must be live.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from samesay.kernels import formulas, quantised
from samesay.kernels.formulas import Activation
from samesay.kernels.interface import Count, Kernels, Logprobs, Routes, Routing, Scores, Weights
from samesay.kernels.padding import pad_axis
from samesay.kernels.segments import Segments
from samesay.kernels.tangents import as_if

_QUERIES = 256  # at a time, so that attention's memory grows with the length and not with its square


def with_gradient(exact: Callable[..., Any], plain: Callable[..., Any], *arguments: Any) -> Any:
    """`exact(*arguments)` in float32, with the derivatives of `plain`. That must take every array as an argument."""
    value = jax.tree.map(lambda x: x.astype(jnp.float32), exact(*lax.stop_gradient(arguments)))
    return as_if(plain, value, arguments)


@dataclasses.dataclass(frozen=True)
class Differentiable:
    """Implements `interface.Kernels`. Attention over a cache and sampling have no gradient."""

    exact: Kernels

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "exact"), name)

    def matmul(self, x: Array, weights: Weights, live: Count, residual: Array | None = None) -> Array:
        bare = weights._replace(arrays=())

        def plain(x: Array, arrays: Any, residual: Array | None) -> Array:
            y = jnp.matmul(x, self._widened(bare, arrays, x.shape[1]).T, precision=_precision(arrays))
            return y if residual is None else y + residual

        def exact(x: Array, arrays: Any, residual: Array | None) -> Array:
            return self.exact.matmul(x, bare._replace(arrays=arrays), live, residual)

        return with_gradient(exact, plain, x, weights.arrays, residual)

    def grouped_matmul(self, x: Array, stack: Weights, segments: Segments) -> Array:
        bare = stack._replace(arrays=())

        def plain(x: Array, arrays: Any, segments: Segments) -> Array:
            matrices = jax.vmap(lambda own: self._widened(bare, own, x.shape[1]).T)(arrays)
            if len(segments.chosen) == 1:
                return jnp.matmul(x, matrices[segments.chosen[0]], precision=_precision(arrays))
            # lax.ragged_dot has no second derivative, and vmap takes it only with every operand batched. Tiles as high
            # as the mean segment do at most twice its work.
            tiles = segments.tiles(len(x), height := -(-len(x) // len(segments.chosen)))
            tiled = x[tiles.sources].reshape(-1, height, x.shape[1])
            y = jnp.matmul(tiled, matrices[tiles.chosen], precision=_precision(arrays)).reshape(-1, bare.outputs)
            return jnp.where(segments.of_rows(len(x))[:, None] >= 0, y[tiles.places], 0)

        def exact(x: Array, arrays: Any, segments: Segments) -> Array:
            return self.exact.grouped_matmul(x, bare._replace(arrays=arrays), segments)

        return with_gradient(exact, plain, x, stack.arrays, segments)

    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Count, centred: bool = False) -> Array:
        def plain(x: Array, weight: Array) -> Array:
            x = x - x.mean(axis=1, keepdims=True) if centred else x
            return x * lax.rsqrt((x * x).mean(axis=1, keepdims=True) + epsilon) * weight[None]

        return with_gradient(lambda x, weight: self.exact.rms_norm(x, weight, epsilon, live, centred), plain, x, weight)

    def rotate(self, x: Array, cos: Array, sin: Array, rotated: int, live: Count) -> Array:
        def plain(x: Array, cos: Array, sin: Array) -> Array:
            return jax.vmap(functools.partial(formulas.rotate, rotated))(x, cos[:, None], sin[:, None])

        return with_gradient(lambda x, cos, sin: self.exact.rotate(x, cos, sin, rotated, live), plain, x, cos, sin)

    def activate(self, x: Array, kind: Activation, live: Count) -> Array:
        plain = functools.partial(formulas.activate, kind, sigmoid=jax.nn.sigmoid)
        return with_gradient(lambda x: self.exact.activate(x, kind, live), plain, x)

    def soft_cap(self, x: Array, cap: float, live: Count) -> Array:
        return with_gradient(lambda x: self.exact.soft_cap(x, cap, live), lambda x: formulas.soft_cap(x, cap), x)

    def route(self, logits: Array, bias: Array | None, routing: Routing, live: Count) -> Routes:
        def plain(logits: Array, chosen: Array) -> Array:
            scores = jax.nn.sigmoid(logits) if routing.sigmoid else jax.nn.softmax(logits)
            shares = jnp.take_along_axis(scores, chosen, axis=1, mode="clip")
            return shares / shares.sum(axis=1, keepdims=True) if routing.normalised else shares

        exact = self.exact.route(*lax.stop_gradient((logits, bias)), routing, live)
        return Routes(exact.chosen, as_if(plain, exact.shares, (logits, exact.chosen)))

    def temper(self, logits: Array, temperature: Array) -> Array:
        def plain(logits: Array, temperature: Array) -> Array:
            return (logits - logits.max(axis=1, keepdims=True)) / temperature[:, None]

        return with_gradient(self.exact.temper, plain, logits, temperature)

    def logprobs(self, logits: Array, tokens: Array, wanted: Array, capacity: int, live: Count) -> Logprobs:
        def plain(logits: Array, tokens: Array) -> Array:
            return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens, axis=1, mode="clip")

        exact = self.exact.logprobs(lax.stop_gradient(logits), tokens, wanted, capacity, live)
        chosen = as_if(plain, exact.chosen[:, None], (logits, tokens[:, None]))[:, 0]
        return Logprobs(chosen, exact.top_tokens, as_if(plain, exact.top_logprobs, (logits, exact.top_tokens)))

    def _widened(self, bare: Weights, arrays: Any, depth: int) -> Float[Array, "outputs depth"]:
        rows = self.exact.layout.unpack(bare._replace(arrays=arrays))
        trimmed = (array[: bare.outputs, :width] for array, width in zip(rows, bare.widths, strict=True))
        return quantised.WIDEN[bare.form](*trimmed)[:, :depth]


def causal_attention(
    qkv: Float[Array, "length all_heads head_dim"],
    positions: Int[Array, " length"],
    kv_heads: int,
    scores: Scores,
    sinks: Array | None = None,
) -> Array:
    """Attention over whole sequences that lie end to end, in plain JAX."""
    length, _, head_dim = qkv.shape
    queries, rest = jnp.split(qkv, [qkv.shape[1] - scores.sides * kv_heads], axis=1)
    keys, values = rest[:, :kv_heads], rest[:, -kv_heads:, : scores.latent]
    size = min(length, _QUERIES)
    blocks = pad_axis(queries, 0, size).reshape(-1, size, kv_heads, queries.shape[1] // kv_heads, head_dim)

    @jax.checkpoint
    def attend(first: Array, block: Array) -> Array:
        logits = jnp.einsum("qhgd,khd->hgqk", block, keys, precision=lax.Precision.HIGHEST) * scores.scale
        logits = formulas.soft_cap(logits, scores.cap) if scores.cap else logits
        own = jnp.minimum(first + jnp.arange(size, dtype=jnp.int32), length - 1)
        back = own[:, None] - jnp.arange(length, dtype=jnp.int32)[None]
        visible = (back >= 0) & (back <= positions[own][:, None]) & (back < (scores.window or length))
        logits = jnp.where(visible[None, None], logits, -jnp.inf)
        if sinks is not None:
            logits = jnp.concatenate([logits, jnp.tile(sinks.reshape(kv_heads, -1, 1, 1), (1, 1, size, 1))], axis=3)
        weights = jax.nn.softmax(logits)[..., :length]
        return jnp.einsum("hgqk,khd->qhgd", weights, values, precision=lax.Precision.HIGHEST)

    attended = lax.map(lambda pair: attend(*pair), (jnp.arange(len(blocks), dtype=jnp.int32) * size, blocks))
    return attended.reshape(-1, queries.shape[1], values.shape[2])[:length]


def _precision(arrays: Any) -> lax.Precision:
    return lax.Precision.HIGHEST if arrays[0].dtype == jnp.float32 else lax.Precision.DEFAULT
