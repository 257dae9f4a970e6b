"""The small operations between matmuls, on tiles of one height."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from samesay.kernels import formulas
from samesay.kernels.interface import Count, Routes, Routing
from samesay.kernels.padding import pad_axis, power_of_two
from samesay.kernels.pallas.pointwise import sigmoid
from samesay.kernels.routing import routes
from samesay.kernels.tpu.launch import LANES, launch, live_tiles

_HEIGHT = 16


def rms_norm(x: Array, weight: Array, epsilon: float, live: Count, centred: bool, dtype: str, interpret: Any) -> Array:
    def normalise(x: Array, weight: Array) -> Array:
        x = x - x.sum(axis=1, keepdims=True) * (1 / x.shape[1]) if centred else x
        return x * lax.rsqrt((x * x).sum(axis=1, keepdims=True) * (1 / x.shape[1]) + epsilon) * weight

    return _by_tiles(normalise, [x], [weight[None]], x.shape[1], dtype, live, interpret)


def rotate(x: Array, cos: Array, sin: Array, rotated: int, live: Count, interpret: Any) -> Array:
    """Each half of a head is padded to a power of two, so that one bit of a lane's number says which it is in."""
    rows, heads, head_dim = x.shape
    half = power_of_two(head_dim // 2)
    strip = max(LANES, 2 * half)

    def turn(x: Array, cos: Array, signed_sin: Array) -> Array:
        lane, strips = lax.broadcasted_iota(jnp.int32, cos.shape, 1), []
        for start in range(0, x.shape[1], strip):
            own = x[:, start : start + strip]
            partner = jnp.where(lane & half == 0, pltpu.roll(own, strip - half, 1), pltpu.roll(own, half, 1))
            strips.append(jnp.where(start + lane < rotated * 2 * half, own * cos + partner * signed_sin, own))
        return jnp.concatenate(strips, axis=1)

    flat = pad_axis(pad_axis(x.reshape(rows, heads, 2, -1), 3, half).reshape(rows, -1), 1, strip)
    cos, sin = pad_axis(cos, 1, half), pad_axis(sin, 1, half)
    angles = [jnp.tile(jnp.concatenate(pair, axis=1), (1, strip // (2 * half))) for pair in ((cos, cos), (-sin, sin))]
    turned = _by_tiles(turn, [flat, *angles], [], flat.shape[1], x.dtype, live, interpret)
    return turned[:, : heads * 2 * half].reshape(rows, heads, 2, half)[..., : head_dim // 2].reshape(x.shape)


def activate(x: Array, kind: formulas.Activation, live: Count, dtype: str, interpret: Any) -> Array:
    def activated(x: Array) -> Array:
        return formulas.activate(kind, x, sigmoid)

    return _by_tiles(activated, [x], [], formulas.width_after(kind, x.shape[1]), dtype, live, interpret)


def route(logits: Array, bias: Array | None, routing: Routing, live: Count, interpret: Any) -> Routes:
    def choose(padded: Array, bias: Array | None = None) -> Array:
        chosen, shares = routes(padded, bias, logits.shape[1], routing)
        return jnp.concatenate([chosen.astype(jnp.float32), shares], axis=1)

    padded, biases = pad_axis(logits, 1, LANES), [] if bias is None else [pad_axis(bias[None], 1, LANES)]
    both = _by_tiles(choose, [padded], biases, 2 * padded.shape[1], jnp.float32, live, interpret)
    chosen, shares = (x[:, : routing.used] for x in jnp.split(both, 2, axis=1))
    return Routes(chosen.astype(jnp.int32), shares)


def _by_tiles(
    function: Callable[..., Array],
    tiled: Sequence[Array],
    whole: Sequence[Array],
    width: int,
    dtype: Any,
    live: Count,
    interpret: Any,
) -> Array:
    def kernel(*refs: Any) -> None:
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1])).astype(dtype)

    def tile(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((_HEIGHT, width), lambda index: (index, 0))

    rows = len(tiled[0])
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=0,
        grid=(live_tiles(live, rows, _HEIGHT),),
        in_specs=[*(tile(x.shape[1]) for x in tiled), *(pl.BlockSpec(x.shape, lambda _: (0, 0)) for x in whole)],
        out_specs=tile(width),
    )
    result = jax.ShapeDtypeStruct((rows, width), dtype)
    return launch(kernel, result, grid, name=function.__name__, interpret=interpret)(*tiled, *whole)
