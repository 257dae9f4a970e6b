"""The step of a pass over whole sequences, which keeps no cache and has derivatives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from samesay.kernels import gradients, slots
from samesay.kernels.interface import Pages, Ragged, Scores
from samesay.kernels.recurrence import Rule, StatePages, Trail, whole_rows
from samesay.model.layers.pages import packed_shapes
from samesay.model.layers.step import Step


class Pool(NamedTuple):
    """The sizes and type of the pages that attention's kernel gets for one call."""

    rows: int
    num_pages: int
    page_size: int
    storage: str
    bits: int | None = None  # of an int4 or int3 cache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholeStep(Step):
    """A step over whole sequences, in which attention's kernel gets pages that last only for its call."""

    pool: Pool = dataclasses.field(metadata={"static": True})
    tap: Callable[[Array, Array], Array] | None = dataclasses.field(default=None, metadata={"static": True})

    def joined(self, total: Array, branch: Callable[[], Array]) -> Array:
        return total if self.tap is None else self.tap(total, branch())

    def attend(self, qkv: Array, pages: Pages, scores: Scores, sinks: Array | None = None) -> tuple[Array, Pages]:
        kernels, kv_heads, (rows, num_pages, page_size, storage, bits) = self.kernels, self.kv_heads, self.pool
        if bits:
            shapes = packed_shapes(kernels, (num_pages, page_size, kv_heads, qkv.shape[2]), storage, bits)
        else:
            shape = num_pages, page_size, scores.sides, kv_heads, slots.width(qkv.shape[2], storage)
            shapes = jax.eval_shape(kernels.to_pages, jax.ShapeDtypeStruct(shape, storage))

        def exact(qkv: Array, ragged: Ragged, _: Array, sinks: Array | None) -> Array:
            own = dataclasses.replace(self, ragged=ragged, recent_table=ragged.page_table)
            return Step.attend(own, qkv, jax.tree.map(jnp.zeros_like, shapes), scores, sinks)[0]

        def plain(qkv: Array, _: Ragged, positions: Array, sinks: Array | None) -> Array:
            attend = functools.partial(gradients.causal_attention, kv_heads=kv_heads, scores=scores, sinks=sinks)
            attended = jax.vmap(attend)(qkv.reshape(rows, -1, *qkv.shape[1:]), positions.reshape(rows, -1))
            return attended.reshape(len(qkv), *attended.shape[2:])

        return gradients.with_gradient(exact, plain, qkv, self.ragged, self.positions, sinks), None

    def recur(self, rule: Rule, x: Array, pages: Pages) -> tuple[Array, Pages]:
        kernels, (rows, _, page_size, *_) = self.kernels, self.pool

        def exact(rule: Rule, x: Array, starts: Array, positions: Array) -> Array:
            unused = StatePages.empty(rule.start(), x.shape[1], 1, page_size)
            trail = Trail.of(starts, positions, jnp.full((len(starts) - 1, 1), -1, jnp.int32), unused)
            return kernels.recur(rule, x, unused, trail)[0]

        def plain(rule: Rule, x: Array, _: Array, positions: Array) -> Array:
            each_row = jax.vmap(functools.partial(whole_rows, rule))
            return each_row(x.reshape(rows, -1, x.shape[1]), positions.reshape(rows, -1)).reshape(len(x), -1)

        return gradients.with_gradient(exact, plain, rule, x, self.ragged.starts, self.positions), None
