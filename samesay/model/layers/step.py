"""What every layer needs to know about the batch."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from samesay.kernels.interface import Count, Kernels, Pages, Ragged, Scores
from samesay.kernels.packed import WIDTH, Balance, Packed
from samesay.kernels.padding import pad_axis
from samesay.kernels.recurrence import Rule, StatePages, Trail
from samesay.kernels.segments import Segments
from samesay.model.config import HeadSizes
from samesay.model.parallel.division import AXIS, Units, joined_indices


class Lent(NamedTuple):
    """What a block returns in place of its pages, to give arrays to the later blocks of which it is the owner."""

    pages: Pages
    arrays: Any  # they get these as `step.borrowed`

    @staticmethod
    def without_pages(pages: Pages) -> "Lent | None":
        """What to pass on of a block's second result, where its pages last only for its call."""
        return Lent(None, pages.arrays) if isinstance(pages, Lent) else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    """The keys and rate of dropout. Each token has its own key, so that its masks do not depend on the batch."""

    keys: UInt32[Array, "tokens 2"]
    rate: float = dataclasses.field(metadata={"static": True})

    def folded(self, numbers: Array | int) -> Self:
        """The keys with one number folded in, or one for each token."""

        def fold(key: Array, number: Array) -> Array:
            return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), number))

        spread = jnp.broadcast_to(jnp.asarray(numbers, jnp.uint32), len(self.keys))
        return dataclasses.replace(self, keys=jax.vmap(fold)(self.keys, spread))

    def kept(self, width: int, site: str) -> Bool[Array, "tokens width"]:
        keys = jax.random.wrap_key_data(self.folded(zlib.crc32(site.encode()) >> 1).keys, impl="threefry2x32")
        with jax.threefry_partitionable(True):  # so that the flag cannot change a mask
            draws = jax.vmap(lambda key: jax.random.bits(key, (width,), jnp.uint32))(keys)
        return draws >= jnp.uint32(int(self.rate * 2**32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """A step's batch, and its kernels. A layer does all its arithmetic through `kernels`, `scale` and `add`.

    XLA would pick the order of a reduction, and whether to fuse a product into a sum, by the size of the batch.
    """

    ragged: Ragged
    live: Count  # rows; the rest are padding
    positions: Int[Array, " tokens"]
    angles: tuple[tuple[Array, Array], ...]  # the cosines and sines, for each of the config's `ropes`
    adapters: Segments
    dropout: Dropout | None
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    kv_heads: int = dataclasses.field(metadata={"static": True})  # on this device
    devices: int = dataclasses.field(metadata={"static": True})  # that share the model
    layer_input: Any = dataclasses.field(default=None, kw_only=True)  # this block's, of the model's `layer_inputs`
    borrowed: Any = dataclasses.field(default=None, kw_only=True)  # what this block's owner has `Lent`
    # With an int4 or int3 cache: where this block's unrounded tokens lie, and how its keys are balanced.
    recent_table: Int[Array, "sequences places"] | None = dataclasses.field(default=None, kw_only=True)
    balance: Balance | None = dataclasses.field(default=None, kw_only=True)

    def with_heads(self, sizes: HeadSizes) -> Self:
        """The step for an attention layer whose heads may not be the config's."""
        return dataclasses.replace(self, kv_heads=sizes.own(self.devices).keys)

    def in_group(self, group: int, recent: int | None = None) -> Self:
        """The step for a layer of this group, and perhaps of a `recent` one, where the batch has a table for each."""
        tables = self.ragged.page_table
        ragged = dataclasses.replace(self.ragged, page_table=tables[group])
        return dataclasses.replace(self, ragged=ragged, recent_table=None if recent is None else tables[recent])

    def attend(self, qkv: Array, pages: Pages, scores: Scores, sinks: Array | None = None) -> tuple[Array, Pages]:
        if not isinstance(pages, Packed):
            return self.kernels.attention(qkv, pages, self.ragged, scores, sinks)
        assert self.recent_table is not None
        assert self.balance is not None
        attended, pages = self.kernels.packed_attention(
            pad_axis(qkv, 2, WIDTH), pages, self.ragged, self.recent_table, self.balance, scores, sinks
        )
        return attended[..., : qkv.shape[2]], pages

    def recur(self, rule: Rule, x: Float[Array, "tokens width"], pages: StatePages) -> tuple[Array, StatePages]:
        """Runs a recurrence over each sequence's new tokens. The layer's spec must be recurrent."""
        trail = Trail.of(self.ragged.starts, self.positions, self.ragged.page_table, pages)
        return self.kernels.recur(rule, x, pages, trail)

    def own(self, whole: Array, *axes: Units) -> Array:
        """This device's share of something that every device holds, whose last axis is these axes end to end."""
        if self.devices == 1:
            return whole
        indices = jnp.asarray(joined_indices([axis.cut(self.devices) for axis in axes], self.devices))
        own = indices[jax.lax.axis_index(AXIS)]
        return jnp.where(own.reshape(*[1] * (whole.ndim - 1), -1) < 0, 0, whole[..., own])

    def scale(self, x: Float[Array, "tokens width"], factor: float | Float[Array, ""]) -> Array:
        """A product that is rounded before any sum."""
        return self.kernels.maths.multiply(x.astype(jnp.float32), jnp.full(len(x), factor, jnp.float32))

    def dropped(self, x: Float[Array, "tokens width"], site: str) -> Array:
        """`x` after any dropout. `site` tells apart the places in a block where that applies."""
        if self.dropout is None:
            return x
        return jnp.where(self.dropout.kept(x.shape[1], site), self.scale(x, 1 / (1 - self.dropout.rate)), 0)

    def add(self, residual: Array, branch: Array, site: str) -> Array:
        branch = self.dropped(branch.astype(jnp.float32), site)
        return self.joined(residual + branch, lambda: branch)

    def joined(self, total: Array, branch: Callable[[], Array]) -> Array:
        """The stream, once a branch has been added to it. This is where a subclass reads or patches the branch."""
        return total
