"""A cache in which each row has pages of its own, for loops that need no cache manager."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from samesay.cache import KVCache
from samesay.cache.spec import Groups, Spec
from samesay.model import CausalLM

# A recurrent layer's pages are large, so a row has a few, and reuses them in turn.
STATE_PAGE, _STATE_PAGES = 16, 4
SURE_REWIND = STATE_PAGE * (_STATE_PAGES - 2)
_SPECS = Spec(), Spec(1, recurrent=True)


def shapes(model: CausalLM, rows: int, capacity: int, page_size: int, kv_quant: str | None) -> KVCache:
    """The cache of so many rows of so many tokens."""
    cache = model.cache_shapes(rows * -(-capacity // page_size), page_size, kv_quant)
    if not any(spec.recurrent for spec in model.specs):
        return cache
    layers = tuple(
        model.page_shapes(spec, rows * _STATE_PAGES, STATE_PAGE, kv_quant) if spec.recurrent else pages
        for spec, pages in zip(model.specs, cache.layers, strict=True)
    )
    homes = tuple((int(spec.recurrent), owner) for spec, owner in zip(model.specs, model.owners, strict=True))
    return dataclasses.replace(cache, layers=layers, groups=Groups(_SPECS, homes))


def page_table(cache: KVCache, rows: int, capacity: int) -> Int[np.ndarray, "*groups rows pages"]:
    assert cache.page_size
    pages, first = -(-capacity // cache.page_size), np.arange(rows, dtype=np.int32)[:, None]
    if cache.groups is None:
        return first * pages + np.arange(pages, dtype=np.int32)
    places = np.arange(max(pages, -(-capacity // STATE_PAGE)), dtype=np.int32)
    return np.stack([first * pages + np.minimum(places, pages - 1), first * _STATE_PAGES + places % _STATE_PAGES])


def earliest(peaks: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """The least length from which a row's state can go on, once the row has been this long."""
    first = (peaks - 1) // STATE_PAGE - (_STATE_PAGES - 1)
    return jnp.where(first > 0, (first + 1) * STATE_PAGE, 0)


def taken(cache: KVCache, count: int, rows: Int[Array, " taken"]) -> KVCache:
    """These rows of one device's cache of `count` rows."""
    return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:])[rows].reshape(-1, *x.shape[1:]), cache)
