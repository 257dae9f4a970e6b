"""KV eviction in the manner of ScissorHands (Liu et al., arXiv 2305.17118).

Tokens that attention has kept returning to tend to stay important. So when a sequence's cache is full, its newest few
tokens run through the model once more, and each layer's each head keeps the recent slots and those that they attended
to most. Keys are stored rotated, so a slot can move without its position changing. Layers that share pages
choose together.

It takes one sequence and one head at a time, in shapes that only its budget decides, whatever the batch and the mesh.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from samesay.cache import Batch, KVCache, Span, make_batch
from samesay.cache.batch import BatchShape
from samesay.cache.budget import MAX_WINDOW, Budget
from samesay.kernels import slots
from samesay.kernels.interface import Pages, Scores
from samesay.kernels.padding import power_of_two
from samesay.kernels.recurrence import Rule, StatePages, Trail
from samesay.kernels.tiling import tree_sum
from samesay.model import CausalLM
from samesay.model.causal import run_block
from samesay.model.config import HeadSizes
from samesay.model.layers import Step
from samesay.model.parallel.division import AXIS
from samesay.model.parallel.sharding import on_mesh

_NOWHERE = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Eviction:
    window: Batch  # the newest tokens, over a private copy of `source`
    budget: Any  # a Budget of arrays
    source: Int[Array, "*groups pages"]
    target: Int[Array, "*groups pages"]  # may overlap its own group's source
    capacity: int = dataclasses.field(metadata={"static": True})  # the budget, rounded up so that few shapes compile


def make_eviction(
    tokens: Sequence[int],
    budget: Budget,
    source: Sequence[Any],
    target: Sequence[Any],
    page_size: int,
    adapter: int | None = None,
    *,
    recurrent: bool = False,
) -> Eviction:
    """An eviction from a full cache that holds these `tokens`. For a cache with groups, each has a row of pages.

    A `recurrent` model's states stay as they are. Their source is the pages that the window reads.
    """
    capacity = power_of_two(budget.slots)
    width = max(-(-capacity // page_size), recurrent * (-(-MAX_WINDOW // page_size) + 2))
    span = Span(
        tokens[-budget.window :], len(tokens) - budget.window, range(width), 0, len(tokens) - budget.slots, adapter
    )

    def padded(pages: Sequence[Any], fill: int) -> Any:
        if np.ndim(pages[0]):
            return np.array([[*own, *[fill] * (width - len(own))] for own in pages], np.int32)
        return padded([pages], fill)[0]

    window = make_batch([span], BatchShape(MAX_WINDOW, 1, 1, width))
    return Eviction(window, jax.tree.map(np.int32, budget), padded(source, 0), padded(target, _NOWHERE), capacity)


def evict(model: CausalLM, cache: KVCache, eviction: Eviction) -> KVCache:
    """Writes the slots to keep, in order, into the target pages. No other page changes."""
    return on_mesh(_evict, model, cache, jax.tree.map(jnp.asarray, eviction))[1]


def _evict(model: CausalLM, cache: KVCache, eviction: Eviction) -> tuple[None, KVCache]:
    copies = model.config.head_sizes[0].copies(model.division.devices)
    step = _Evicting(**vars(model.step_of(eviction.window)), eviction=eviction, copies=copies, heads=model.config.heads)
    owners, sums = model.owners, dict[int, Any]()

    def visit(layer: int, block: nnx.Module, x: Array, pages: Pages, step: Any) -> tuple[Array, Pages]:
        def unwrapped(node: Any) -> Any:
            if isinstance(node, _Weighed):
                node, sums[owner] = node
            return node

        owner = owners[layer]
        step = dataclasses.replace(step, earlier=sums.get(owner), is_last=owner not in owners[layer + 1 :])
        x, pages = run_block(block, x, pages, step)
        return x, jax.tree.map(unwrapped, pages, is_leaf=lambda node: isinstance(node, _Weighed))

    return None, model.hidden(cache, eviction.window, step, visit)[1]


class _Weighed(NamedTuple):
    """Pages that a later layer has still to read, and the attention that their slots have had so far."""

    pages: Pages
    importance: Float[Array, "kv_heads capacity"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Evicting(Step):
    eviction: Eviction
    copies: int = dataclasses.field(metadata={"static": True})  # devices that share out a key head's queries
    heads: int = dataclasses.field(metadata={"static": True})  # the config's, on all devices
    earlier: Array | None = None  # the slots' importance to the layers before, that share these pages
    is_last: bool = dataclasses.field(default=True, metadata={"static": True})  # of those that share them

    def with_heads(self, sizes: HeadSizes) -> Self:
        return dataclasses.replace(super().with_heads(sizes), copies=sizes.copies(self.devices))

    def in_group(self, group: int) -> Self:
        source, target = self.eviction.source[group], self.eviction.target[group]
        return dataclasses.replace(self, eviction=dataclasses.replace(self.eviction, source=source, target=target))

    def attend(self, qkv: Array, pages: Pages, scores: Scores, sinks: Array | None = None) -> tuple[Array, Pages]:
        kernels = self.kernels
        eviction, copy = self.eviction, jax.tree.map(lambda x: x[self.eviction.source], pages)
        paged = kernels.from_pages(copy, qkv.shape[2])
        stored = paged.reshape(-1, *paged.shape[2:])
        # The barrier hides the page size, which must not shape the arithmetic.
        keys = slots.read(lax.optimization_barrier(stored[: eviction.capacity, 0]))
        importance = self._importance(qkv[:, : -scores.sides * keys.shape[1]] * scores.scale, keys, scores, sinks)
        importance = importance if self.earlier is None else self.earlier + importance
        attended, _ = super().attend(qkv, copy, scores, sinks)
        if not self.is_last:
            return attended, _Weighed(pages, importance)
        budget = eviction.budget
        if scores.window:  # a layer whose whole window fits keeps just that, and loses nothing
            fits = budget.kept >= scores.window
            budget = budget._replace(
                first=jnp.where(fits, 0, budget.first), recent=jnp.where(fits, budget.kept, budget.recent)
            )
        order = _kept_first(importance, budget).T
        order = jnp.pad(order, [(0, len(stored) - len(order)), (0, 0)])
        compact = jnp.take_along_axis(stored, order[:, None, :, None], axis=0, mode="promise_in_bounds")
        kept = kernels.to_pages(compact.reshape(paged.shape))
        return attended, jax.tree.map(lambda old, new: old.at[eviction.target].set(new, mode="drop"), pages, kept)

    def recur(self, rule: Rule, x: Array, pages: StatePages) -> tuple[Array, StatePages]:
        size = pages.log.shape[1]
        skipped = jnp.maximum(self.positions[0] // size - 1, 0) * size
        trail = Trail.of(self.ragged.starts, self.positions - skipped, self.eviction.source[None], pages)
        return self.kernels.recur(rule, x, pages, trail._replace(pages=jnp.full_like(trail.pages, -1)))

    def _importance(
        self,
        queries: Float[Array, "window heads head_dim"],
        keys: Float[Array, "capacity kv_heads head_dim"],
        settings: Scores,
        sinks: Float[Array, " heads"] | None,
    ) -> Float[Array, "kv_heads capacity"]:
        """The attention that each slot gets from the window."""
        (window, heads, _), (capacity, kv_heads, _) = queries.shape, keys.shape
        maths, budget, cap = self.kernels.maths, self.eviction.budget, settings.cap
        token, slot = jnp.arange(window, dtype=jnp.int32)[:, None], jnp.arange(capacity, dtype=jnp.int32)[None]

        def of_head(head: Array) -> Array:
            scores = maths.dot(queries[:, head], keys[:, head // (heads // kv_heads)])
            scores = self.kernels.soft_cap(scores, cap, jnp.int32(window)) if cap else scores
            scores = jnp.where(slot <= budget.slots - budget.window + token, scores, -jnp.inf)
            peak = scores.max(axis=1, keepdims=True)
            peak = peak if sinks is None else jnp.maximum(peak, sinks[head])
            total = tree_sum(weights := maths.apply("exp", scores - peak))
            total = total if sinks is None else total + maths.apply("exp", sinks[head] - peak)[:, 0]
            return tree_sum(jnp.where(token < budget.window, maths.divide(weights, total), 0), axis=0)

        by_head = lax.map(of_head, jnp.arange(heads, dtype=jnp.int32))
        if settings.latent and self.devices > 1:  # every device must keep the same slots. The last heads are filling.
            by_head = lax.all_gather(by_head, AXIS, tiled=True)[: self.heads]
        elif self.copies > 1:
            first = lax.axis_index(AXIS) // self.copies * self.copies
            by_head = lax.dynamic_slice_in_dim(lax.all_gather(by_head, AXIS), first, self.copies)
        return tree_sum(by_head.reshape(kv_heads, -1, capacity), axis=1)


def _kept_first(importance: Float[Array, "kv_heads capacity"], budget: Budget) -> Int[Array, "kv_heads capacity"]:
    """For each head, the slots to keep in their order, and then the rest."""
    slot = jnp.arange(importance.shape[1], dtype=jnp.int32)[None]
    priority = jnp.where((slot < budget.first) | (slot >= budget.slots - budget.recent), jnp.inf, importance)
    ranked = jnp.argsort(jnp.where(slot < budget.slots, -priority, jnp.nan), axis=1).astype(jnp.int32)  # NaN sorts last
    return jnp.sort(jnp.where(slot < budget.kept, ranked, importance.shape[1] - 1), axis=1)
