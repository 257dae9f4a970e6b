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
from samesay.cache.spec import NOWHERE
from samesay.kernels import packed, slots
from samesay.kernels.interface import Pages, Scores
from samesay.kernels.padding import pad_axis, power_of_two
from samesay.kernels.recurrence import Rule, StatePages, Trail
from samesay.kernels.tiling import tree_sum
from samesay.model import CausalLM
from samesay.model.causal import run_block
from samesay.model.config import HeadSizes
from samesay.model.layers import Step
from samesay.model.parallel.division import AXIS
from samesay.model.parallel.sharding import on_mesh

_LEAST_CAPACITY = 256  # each size is a large program, and this much padding costs little beside the window


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Eviction:
    window: Batch  # the newest tokens, over a private copy of `source`
    budget: Any  # a Budget of arrays
    source: Int[Array, "*groups pages"]
    target: Int[Array, "*groups pages"]  # may overlap its own group's source
    capacity: int = dataclasses.field(metadata={"static": True})


def capacity_for(slots: int) -> int:
    """A budget, rounded up so that few shapes compile."""
    return max(_LEAST_CAPACITY, power_of_two(slots))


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
    capacity = capacity_for(budget.slots)
    width = max(-(-capacity // page_size), recurrent * (-(-MAX_WINDOW // page_size) + 2))
    span = Span(
        tokens[-budget.window :], len(tokens) - budget.window, range(width), 0, len(tokens) - budget.slots, adapter
    )

    def padded(pages: Sequence[Any], fill: int) -> Any:
        if np.ndim(pages[0]):
            return np.array([[*own, *[fill] * (width - len(own))] for own in pages], np.int32)
        return padded([pages], fill)[0]

    window = make_batch([span], BatchShape(MAX_WINDOW, 1, 1, width))
    return Eviction(window, jax.tree.map(np.int32, budget), padded(source, 0), padded(target, NOWHERE), capacity)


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
    # The source and the target of an int4 or int3 cache's unrounded pages.
    recent_pages: tuple[Array, Array] | None = None
    earlier: Array | None = None  # the slots' importance to the layers before, that share these pages
    is_last: bool = dataclasses.field(default=True, metadata={"static": True})  # of those that share them

    def with_heads(self, sizes: HeadSizes) -> Self:
        return dataclasses.replace(super().with_heads(sizes), copies=sizes.copies(self.devices))

    def in_group(self, group: int, recent: int | None = None) -> Self:
        sources, targets = self.eviction.source, self.eviction.target
        eviction = dataclasses.replace(self.eviction, source=sources[group], target=targets[group])
        recent_pages = None if recent is None else (sources[recent], targets[recent])
        return dataclasses.replace(self, eviction=eviction, recent_pages=recent_pages)

    def attend(self, qkv: Array, pages: Pages, scores: Scores, sinks: Array | None = None) -> tuple[Array, Pages]:
        eviction = dataclasses.replace(self.eviction, source=self._after(qkv, self.eviction.source))
        own = dataclasses.replace(self, eviction=eviction)
        attend = own._attend_packed if isinstance(pages, packed.Packed) else own._attend_plain
        attended, pages = attend(qkv, pages, scores, sinks)
        return self._after(pages, attended), pages

    def _after(self, earlier: Any, x: Array) -> Array:
        """`x`, once those arrays are ready. Otherwise XLA would hold its copies of every layer's pages at once."""
        for array in jax.tree.leaves(earlier):
            x = jnp.where(self.eviction.budget.slots < 0, array[(0,) * array.ndim].astype(x.dtype), x)
        return x

    def _attend_plain(self, qkv: Array, pages: Pages, scores: Scores, sinks: Array | None) -> tuple[Array, Any]:
        paged = self.kernels.from_pages(copy := _taken(pages, self.eviction.source), qkv.shape[2])
        importance = self._weighed(qkv, paged, scores, sinks)
        attended, _ = super().attend(qkv, copy, scores, sinks)
        if not self.is_last:
            return attended, _Weighed(pages, importance)
        kept = _compacted(paged, self._order(importance, scores))
        return attended, _written(pages, self.eviction.target, self.kernels.to_pages(kept))

    def _attend_packed(
        self, qkv: Array, pages: packed.Packed, scores: Scores, sinks: Array | None
    ) -> tuple[Array, Any]:
        """The window runs over a widened copy. The block in which the sequence goes on is then filled from that copy.

        So of its slots, the first token and the window's are unrounded, and the others hold what their codes stand for.
        """
        assert self.recent_pages is not None
        assert self.balance is not None
        kernels, (recent_source, recent_target) = self.kernels, self.recent_pages
        turned = packed.turned(pad_axis(qkv, 2, packed.WIDTH), self.balance)
        codes = kernels.from_history(_taken(pages.history, self.eviction.source), pages.bits, width := turned.shape[2])
        first = kernels.from_pages(_taken(pages.recent, recent_source[:1]), width)[0, 0]
        paged = slots.store(packed.read(codes, pages.bits), first.dtype).at[0, 0].set(first)
        importance = self._weighed(turned, paged, scores, sinks)
        attended, copy = super().attend(turned, kernels.to_pages(paged), scores, sinks)
        attended = packed.hadamard(attended.astype(jnp.float32))[..., : qkv.shape[2]]
        if not self.is_last:
            return attended, _Weighed(pages, importance)
        order = self._order(importance, scores)
        history = kernels.to_history(_compacted(codes, order), pages.bits)
        recent = kernels.to_pages(_compacted(kernels.from_pages(copy, width), order))
        return attended, packed.Packed(
            _written(pages.history, self.eviction.target, history),
            _written(pages.recent, recent_target, recent),
            pages.bits,
        )

    def _weighed(self, qkv: Array, paged: Array, scores: Scores, sinks: Array | None) -> Array:
        """The slots' importance to this layer, and to those before it that share its pages."""
        # The barrier hides the page size, which must not shape the arithmetic.
        keys = slots.read(lax.optimization_barrier(paged.reshape(-1, *paged.shape[2:])[: self.eviction.capacity, 0]))
        importance = self._importance(qkv[:, : -scores.sides * keys.shape[1]] * scores.scale, keys, scores, sinks)
        return importance if self.earlier is None else self.earlier + importance

    def _order(self, importance: Array, scores: Scores) -> Int[Array, "kv_heads capacity"]:
        budget = self.eviction.budget
        if scores.window:  # a layer whose whole window fits keeps just that, and loses nothing
            fits = budget.kept >= scores.window
            budget = budget._replace(
                first=jnp.where(fits, 0, budget.first), recent=jnp.where(fits, budget.kept, budget.recent)
            )
        return _kept_first(importance, budget)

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


def _compacted(paged: Array, order: Int[Array, "kv_heads capacity"]) -> Array:
    """Pages of slots, with each head's in this order."""
    stored = paged.reshape(-1, *paged.shape[2:])
    by_slot = jnp.pad(order.T, [(0, len(stored) - order.shape[1]), (0, 0)])
    return jnp.take_along_axis(stored, by_slot[:, None, :, None], axis=0, mode="promise_in_bounds").reshape(paged.shape)


def _taken(pages: Pages, source: Array) -> Pages:
    return jax.tree.map(lambda x: x[source], pages)


def _written(pages: Pages, target: Array, new: Pages) -> Pages:
    return jax.tree.map(lambda old, own: old.at[target].set(own, mode="drop"), pages, new)
