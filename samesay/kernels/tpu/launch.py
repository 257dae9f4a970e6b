"""Starts a Mosaic kernel."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from samesay.kernels.interface import Count
from samesay.kernels.pallas.launch import fenced

LANES = 128
_VMEM_BYTES = 60 << 20  # every chip from v5 on has 64 MiB or more


def live_tiles(live: Count, rows: int, height: int) -> Count:
    """A grid's size may be known only on the device, so padded rows take no programs at all.

    It is hidden even when it is known. Otherwise an interpreted grid of one program is no loop, and XLA:CPU fuses the
    code around it into it, barriers or not.
    """
    return lax.optimization_barrier((jnp.clip(live, 1, rows).astype(jnp.int32) + height - 1) // height)


def launch(
    kernel: Callable[..., None],
    results: Any,
    grid: pltpu.PrefetchScalarGridSpec,
    *,
    name: str,
    interpret: Any,
    aliases: dict[int, int] | None = None,
) -> Callable[..., Any]:
    """The programs of a grid run in order, and the next one's blocks are copied in while this one computes."""
    call = pl.pallas_call(
        kernel,
        results,
        grid_spec=grid,
        input_output_aliases=aliases or {},
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=_VMEM_BYTES),
        interpret=interpret,
        name=name,
    )
    return fenced(call, interpret)
