"""The native kernels' layout of an int4 or int3 history, which `PackedAttention` in src/api.h describes."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int8, UInt8

from samesay.kernels import slots
from samesay.kernels.packed import WIDTH

_CELL = 16  # tokens
_TOP_BITS = np.arange(3, dtype=np.uint8).reshape(1, 3, 1)


def to_history(stored: Int8[Array, "pages page_size 2 kv_heads width+2"], bits: int) -> UInt8[Array, "pages heads _"]:
    pages, _, _, heads, _ = stored.shape
    codes, scales = slots.split(stored.transpose(0, 3, 1, 2, 4))
    assert scales is not None
    codes, tiles = codes.astype(jnp.uint8), codes.shape[-1] // WIDTH
    keys = codes[..., 0, :].reshape(-1, _CELL, tiles, 4, 2, 4).transpose(4, 0, 2, 3, 1, 5)
    values = codes[..., 1, :].reshape(-1, 4, 4, tiles, 2, 16).transpose(4, 0, 3, 1, 5, 2)
    halves = jnp.concatenate([keys, values], axis=2).reshape(2, -1, 4, 64)
    lines = halves[0] | halves[1] << 4
    if bits == 3:
        lines = lines[:, :3] | (lines[:, 3:] >> _TOP_BITS & 0x11) << 3
    by_side = scales.reshape(-1, _CELL, 2).swapaxes(1, 2).reshape(-1, 2 * _CELL).view(jnp.uint8)
    return jnp.concatenate([lines.reshape(len(by_side), -1), by_side], axis=1).reshape(pages, heads, -1)


def from_history(history: UInt8[Array, "pages heads _"], bits: int, width: int) -> Array:
    (pages, heads, _), tiles = history.shape, width // WIDTH
    lines, scales = jnp.split(history.reshape(-1, (2 * tiles * bits + 1) * 64), [2 * tiles * bits * 64], axis=1)
    lines = lines.reshape(-1, bits, 64)
    if bits == 3:
        last = ((lines >> 3 & 0x11) << _TOP_BITS).sum(axis=1, keepdims=True, dtype=jnp.uint8)
        lines = jnp.concatenate([lines & 0x77, last], axis=1)
    halves = jnp.stack([lines & 15, lines >> 4]).reshape(2, -1, 2, tiles, 4, 16, 4).astype(jnp.int8)
    keys, values = halves[:, :, 0].transpose(1, 4, 2, 3, 0, 5), halves[:, :, 1].transpose(1, 3, 5, 2, 0, 4)
    codes = jnp.stack([side.reshape(pages, heads, -1, width) for side in (keys, values)], axis=3)
    scales = scales.view(jnp.bfloat16).reshape(-1, 2, _CELL).swapaxes(1, 2).reshape(codes.shape[:-1])
    return slots.join(codes, scales).transpose(0, 2, 3, 1, 4)
