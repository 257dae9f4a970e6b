"""The target's hidden states, on their way to a draft head.

They are kept by the target's own pages. So a head can read a sequence whenever it is first asked to draft for it, and
a cached prefix brings its features along. Wrong ones cost only wrong drafts.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from samesay.cache import Batch
from samesay.kernels.interface import Pages, Ragged
from samesay.model.causal import CausalLM, run_block
from samesay.model.heads import Head
from samesay.model.layers import Step

FEATURE_TYPE = jnp.bfloat16


class Tapped(NamedTuple):
    """A step's hidden states, and the pages of the layer that keeps them."""

    values: Float[Array, "tokens taps*hidden"]
    ragged: Ragged

    def kept(self, head: Head, pages: Float[Array, "pages page_size hidden"]) -> Array:
        """The pages, with these tokens' features written in."""
        tokens = jnp.zeros(len(self.values), jnp.int32)
        features = head.features(self.values, head.step_of(Batch(tokens, self.ragged, tokens, tokens[0])))
        places = self.ragged.places(len(tokens), *pages.shape[:2])
        return pages.at[places.page, places.slot].set(features.astype(pages.dtype), mode="drop")


class Tap:
    """Watches one pass of a model for these hidden states, and for the pages of the layer `keeper`."""

    def __init__(self, model: CausalLM, taps: tuple[int, ...], keeper: int) -> None:
        self._model, self._taps, self._keeper, self._seen = model, taps, keeper, dict[int, Array]()

    def visit(self, layer: int, block: Any, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        self._seen[layer], (x, pages) = x, run_block(block, x, pages, step)
        if layer == self._keeper:
            self._ragged = step.ragged
        if layer + 1 == len(self._model.blocks) and layer + 1 in self._taps:
            self._seen[layer + 1] = self._model.norm(x, step)
        return x, pages

    def result(self) -> Tapped:
        return Tapped(jnp.concatenate([self._seen[x].astype(jnp.float32) for x in self._taps], axis=1), self._ragged)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Features:
    pages: Float[Array, "pages page_size hidden"]
    page_tables: Int[Array, "groups slots width"]  # the target's
    group: int = dataclasses.field(metadata={"static": True})

    def added(self, batch: Batch, slots: Int[Array, " sequences"]) -> Batch:
        """A head's batch, with its features."""
        place, offset = jnp.divmod(batch.positions, self.pages.shape[1])
        features = self.pages[self.page_tables[self.group, slots[batch.owners], place], offset]
        return dataclasses.replace(batch, features=features.astype(jnp.float32))


def keeper_of(model: CausalLM) -> int:
    """The layer that holds its pages longest."""
    specs = model.specs
    return max(range(len(specs)), key=lambda x: (not specs[x].recurrent, specs[x].window or float("inf")))
