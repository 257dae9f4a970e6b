"""Starts a Pallas kernel, on its chip or in an interpreter."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def fenced(call: Callable[..., Any], interpret: Any) -> Callable[..., Any]:
    """Keeps a kernel's surroundings out of it.

    Its integers are 32-bit whatever JAX's flags say. And an interpreted kernel is ordinary JAX code, which XLA must not
    fuse with its neighbours, since it cannot on a chip.
    """
    fence = lax.optimization_barrier if interpret else lambda arrays: arrays

    def run(*arrays: Any) -> Any:
        with jax.enable_x64(False):
            return fence(call(*fence(arrays)))

    return run
