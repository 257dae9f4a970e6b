"""The keys and values on the device."""

import dataclasses

import jax

from samesay.kernels.interface import Pages


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """Each layer's pages, in the kernels' own layout. Donate it to `jit`, and it is updated in place."""

    layers: tuple[Pages, ...]
