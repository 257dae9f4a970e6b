"""The keys and values on the device."""

import dataclasses

import jax
import jax.numpy as jnp

from samesay.cache.spec import Groups
from samesay.kernels.interface import Pages


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """Each layer's pages, in the kernels' own layout. Donate it to `jit`, and it is updated in place.

    In an engine's pool, `groups` of layers share the arrays, and a batch has a page table for each group.
    """

    layers: tuple[Pages, ...]
    groups: Groups | None = dataclasses.field(default=None, metadata={"static": True})
    page_size: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def zeros(self) -> "KVCache":
        """An empty cache of the same shapes and sharding."""
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self)
