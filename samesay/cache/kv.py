"""The keys and values on the device."""

import dataclasses

import jax
import jax.numpy as jnp

from samesay.cache.spec import Groups
from samesay.kernels.interface import Pages
from samesay.kernels.packed import Balance


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """Each layer's pages, in the kernels' own layout. Donate it to `jit`, and it is updated in place.

    In an engine's pool, `groups` of layers share the arrays, and a batch has a page table for each group.
    An int4 or int3 cache has so many `bits`, and `balances` for the keys of each layer.
    """

    layers: tuple[Pages, ...]
    groups: Groups | None = dataclasses.field(default=None, metadata={"static": True})
    page_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    bits: int | None = dataclasses.field(default=None, metadata={"static": True})
    balances: tuple[Balance | None, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def zeros(self) -> "KVCache":
        """An empty cache of the same shapes and sharding."""
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self)
