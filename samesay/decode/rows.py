"""A cache in which each row has pages of its own, for loops that need no cache manager.

Of the pages that are needed only for a while, a row has a few, and reuses them in turn. Those are a recurrent layer's,
and the unrounded ones of an int4 or int3 cache.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from samesay.cache import Batch, KVCache
from samesay.cache.budget import Budget
from samesay.cache.spec import NOWHERE, Groups, Spec
from samesay.decode.eviction import Eviction, make_eviction
from samesay.kernels.interface import Pages, Scores
from samesay.kernels.packed import BITS, BLOCK
from samesay.model import CausalLM
from samesay.model.causal import own_forward, run_block
from samesay.model.layers import Step
from samesay.model.layers.pages import packed_specs
from samesay.model.parallel.sharding import on_mesh
from samesay.model.whole.balancing import balances

SMALL_PAGE = 16  # of those that are reused, and of all in an int4 or int3 cache
_STATE_PAGES, _RECENT_PAGES = 4, 2 * BLOCK // SMALL_PAGE  # beside the recent ones, a row keeps the page of position 0
_FULL, _STATES, _RECENT = Spec(), Spec(1, recurrent=True), Spec(block=BLOCK)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def empty(model: CausalLM, rows: int, capacity: int, page_size: int, kv_quant: str | None) -> KVCache:
    """The cache of so many rows of so many tokens."""
    shapes, devices = _shapes(model, rows, capacity, page_size, kv_quant), model.division.devices

    def own(model: CausalLM, _: None) -> tuple[None, KVCache]:
        cache = jax.tree.map(lambda x: jnp.zeros((len(x) // devices, *x.shape[1:]), x.dtype), shapes)
        return None, dataclasses.replace(cache, balances=balances(model)) if cache.bits else cache

    return on_mesh(own, model, None)[1]


def _shapes(model: CausalLM, rows: int, capacity: int, page_size: int, kv_quant: str | None) -> KVCache:
    bits, owners = BITS.get(kv_quant or ""), model.owners
    page_size = SMALL_PAGE if bits else page_size
    specs, recents = zip(*(packed_specs(spec, kv_quant) for spec in model.specs), strict=True)

    @functools.cache
    def pages(spec: Spec) -> Pages:
        each = _STATE_PAGES if spec.recurrent else 1 + _RECENT_PAGES if spec.block else -(-capacity // page_size)
        return model.page_shapes(spec, rows * each, SMALL_PAGE if spec.recurrent else page_size, kv_quant)

    def arrays(specs: tuple[Spec | None, ...]) -> tuple[Pages, ...]:
        return tuple(pages(spec) if spec and owners[layer] == layer else None for layer, spec in enumerate(specs))

    kinds = _FULL, *[_STATES] * any(spec.recurrent for spec in specs), *[_RECENT] * any(recents)
    if len(kinds) == 1:
        return KVCache(arrays(specs), None, page_size)
    homes = tuple((int(spec.recurrent), owner) for spec, owner in zip(specs, owners, strict=True))
    if not any(recents):
        return KVCache(arrays(specs), Groups(kinds, homes), page_size)
    seconds = tuple(spec and (len(kinds) - 1, len(owners) + x) for spec, x in zip(recents, owners, strict=True))
    return KVCache(arrays(specs) + arrays(recents), Groups(kinds, homes, seconds), page_size, bits)


def page_table(cache: KVCache, rows: int, capacity: int) -> Int[np.ndarray, "*groups rows pages"]:
    assert cache.page_size
    pages, first = -(-capacity // cache.page_size), np.arange(rows, dtype=np.int32)[:, None]
    if cache.groups is None:
        return first * pages + np.arange(pages, dtype=np.int32)
    places = np.arange(max(pages, -(-capacity // SMALL_PAGE)), dtype=np.int32)
    tables = {
        _FULL: first * pages + np.minimum(places, pages - 1),
        _STATES: first * _STATE_PAGES + places % _STATE_PAGES,
        _RECENT: first * (1 + _RECENT_PAGES) + (places > 0) * (1 + places % _RECENT_PAGES),
    }
    return np.stack([tables[spec] for spec in cache.groups.specs])


def forward(model: CausalLM, cache: KVCache, batch: Batch, width: int) -> tuple[Array, KVCache]:
    """`own_forward`, where no row brings more than `width` tokens."""
    owners = model.owners

    def visit(layer: int, block: Any, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        return run_block(block, x, pages, _Wide(**vars(step), is_last=owners[layer] not in owners[layer + 1 :]))

    return own_forward(model, cache, batch, visit if cache.bits and width > BLOCK else None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Wide(Step):
    """A step with more tokens than a row's recent pages hold. Each layer has a page for every place, while it runs."""

    is_last: bool = dataclasses.field(metadata={"static": True})  # no later layer still reads these pages

    def attend(self, qkv: Array, pages: Pages, scores: Scores, sinks: Array | None = None) -> tuple[Array, Pages]:
        assert self.recent_table is not None
        table, own = self.recent_table, dataclasses.replace(self, recent_table=self.ragged.page_table)
        spread = dataclasses.replace(pages, recent=jax.tree.map(lambda x: x[table.reshape(-1)], pages.recent))
        attended, spread = Step.attend(own, qkv, spread, scores, sinks)
        if not self.is_last:
            return attended, dataclasses.replace(spread, recent=pages.recent)
        place = jnp.arange(table.shape[1], dtype=jnp.int32)[None]
        back = (self.ragged.lengths[:, None] - 1) // SMALL_PAGE - place
        target = jnp.where((place == 0) | ((back >= 0) & (back < _RECENT_PAGES)), table, NOWHERE).reshape(-1)
        recent = jax.tree.map(lambda old, new: old.at[target].set(new, mode="drop"), pages.recent, spread.recent)
        return attended, dataclasses.replace(spread, recent=recent)


def rewinding(cache: KVCache, peaks: Int[Array, " rows"]) -> Iterator[tuple[Int[Array, " rows"], str]]:
    """Each least length from which a row can go on, once it has been this long, and the reason for it."""
    specs = cache.groups.specs if cache.groups else ()
    if _STATES in specs:
        first, sure = (peaks - 1) // SMALL_PAGE - (_STATE_PAGES - 1), SMALL_PAGE * (_STATE_PAGES - 2)
        yield jnp.where(first > 0, (first + 1) * SMALL_PAGE, 0), f"recurrent layers are sure of only {sure} tokens"
    if _RECENT in specs:
        yield ((peaks - 1) // BLOCK - 1) * BLOCK, f"an int{cache.bits} cache is sure of only {BLOCK} tokens"


def eviction(cache: KVCache, table: Int[np.ndarray, "*groups 1 pages"], tokens: list[int], budget: Budget) -> Eviction:
    """The eviction in place from a full cache of one row, whose pages are all `SMALL_PAGE`s."""
    specs, full = cache.groups.specs if cache.groups else (_FULL,), -(-budget.slots // SMALL_PAGE)
    source: list[Any] = []
    target: list[Any] = []
    for spec, pages in zip(specs, table.reshape(len(specs), -1), strict=True):
        window = Spec(budget.window + 1, recurrent=True).held_places(len(tokens), SMALL_PAGE)
        held = spec.held_places(budget.kept, SMALL_PAGE)
        source.append(pages[window] if spec.recurrent else pages[:full])
        target.append([page if place in held else NOWHERE for place, page in enumerate(pages[:full])])
    if cache.groups is None:
        [source], [target] = source, target
    return make_eviction(tokens, budget, source, target, SMALL_PAGE, recurrent=_STATES in specs)


def taken(cache: KVCache, count: int, rows: Int[Array, " taken"]) -> KVCache:
    """These rows of one device's cache of `count` rows."""
    layers = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:])[rows].reshape(-1, *x.shape[1:]), cache.layers)
    return dataclasses.replace(cache, layers=layers)
