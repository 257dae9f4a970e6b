"""Moves a pytree of small 32-bit arrays as one array, since a transfer costs much the same whatever its size."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np


class Form(NamedTuple):
    """A pytree without its values. It is hashable."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, tree: Any) -> "Form":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))


def join(tree: Any, xp: Any = np) -> Any:
    """The tree's words end to end, or None if it has none. `xp` is numpy or jax.numpy."""
    leaves = jax.tree.leaves(tree)
    return xp.concatenate([leaf.reshape(-1).view(np.int32) for leaf in leaves]) if leaves else None


def split(words: Any, form: Form) -> Any:
    """Undoes `join`."""
    parts, start = [], 0
    for shape, dtype in form.leaves:
        end = start + math.prod(shape)
        parts.append(words[start:end].view(dtype).reshape(shape))
        start = end
    return jax.tree.unflatten(form.structure, parts)
