"""Starts a Triton kernel. Every kernel here sees its arrays whole, and finds its own part from its program ids."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from samesay.kernels.pallas.launch import fenced


def launch(
    kernel: Callable[..., None],
    results: Any,
    grid: tuple[int, ...],
    *,
    name: str,
    interpret: bool,
    warps: int = 4,
    stages: int = 1,
    aliases: dict[int, int] | None = None,
) -> Callable[..., Any]:
    """With several `stages`, Triton copies the next turns' tiles to shared memory while a loop computes."""
    params = plt.CompilerParams(num_warps=warps, num_stages=stages)
    call = pl.pallas_call(
        kernel,
        results,
        grid=grid,
        input_output_aliases=aliases or {},
        compiler_params=params,
        interpret=interpret,
        name=name,
    )
    return fenced(call, interpret)


def down(size: int) -> Array:
    """0 to `size - 1`, as a column."""
    return lax.broadcasted_iota(jnp.int32, (size, 1), 0)


def across(size: int) -> Array:
    """0 to `size - 1`, as a row."""
    return lax.broadcasted_iota(jnp.int32, (1, size), 1)


def interleaved(even: Array, odd: Array) -> Array:
    """The columns of each in turn. Both stay in the registers of the thread that has them."""
    return jnp.stack([even, odd], axis=-1).reshape(len(even), -1)


def low_half(both: Array) -> Array:
    """The bfloat16 in the low half of each word."""
    return lax.bitcast_convert_type(both.astype(jnp.int16), jnp.bfloat16)


def pairs(both: Array) -> Array:
    """Both halves of each word, as bfloat16. This compiles to nothing: they stay in their register."""
    return interleaved(low_half(both), low_half(both >> 16))
