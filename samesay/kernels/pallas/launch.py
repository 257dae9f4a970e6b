"""Starts a Pallas kernel, on its chip or in an interpreter."""

from collections.abc import Callable
from typing import Any

from jax import lax


def fenced(call: Callable[..., Any], interpret: Any) -> Callable[..., Any]:
    """An interpreted kernel is ordinary JAX code. This keeps XLA from fusing it with its neighbours, as on a chip."""
    if not interpret:
        return call
    return lambda *arrays: lax.optimization_barrier(call(*lax.optimization_barrier(arrays)))
