"""Finds how to centre and balance each layer's keys, for an int4 or int3 cache.

Keys have a few channels that are large and nearly constant. So the model reads a fixed run of tokens, which depends on
nothing but the size of its vocabulary, and each layer notes the mean of its keys and their spread beside the queries'.
The result is a function of the weights alone, with the same bits on any mesh, and no adapter has a part in it.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from samesay.cache import Span, make_batch
from samesay.kernels.interface import Pages, Scores
from samesay.kernels.packed import WIDTH, Balance, unfused
from samesay.kernels.padding import pad_axis
from samesay.kernels.tiling import tree_sum
from samesay.model.causal import CausalLM, run_block
from samesay.model.config import HeadSizes
from samesay.model.layers.step import Lent, Step
from samesay.model.parallel.division import AXIS
from samesay.model.whole.step import Pool, WholeStep

_TOKENS, _FARTHEST = 128, 8192
_QUARTERS = np.array([1, 1.1892071, 1.4142135, 1.6817929], np.float32).view(np.int32)  # of an octave
_RANGE = 16  # octaves. A channel's energy counts as at most this far below its head's greatest.


def balances(model: CausalLM) -> tuple[Balance | None, ...]:
    """This device's balance for each layer that has keys of its own."""
    model, config = lax.stop_gradient(model), model.config
    count = min(_TOKENS, config.most_context)
    # RoPE's slow channels drift, so the tokens are turned as if spread over a long text, and most densely at its start.
    reach = min(config.most_context, _FARTHEST) - count
    spread = np.array([place + reach * place**3 // count**3 for place in range(count)], np.int32)
    batch = make_batch([Span(_tokens(config.vocabulary, count), 0, range(_TOKENS // 64), 0)])
    batch, positions = lax.optimization_barrier((dataclasses.replace(batch, adapters=jnp.full(1, -1)), spread))
    angles = tuple(rope.angles(model.kernels.maths, positions) for rope in config.ropes)
    fields: dict[str, Any] = vars(model.step_of(batch)) | {"angles": angles}
    copies, found = config.head_sizes[0].copies(model.division.devices), list[Balance | None]()

    def visit(layer: int, block: nnx.Module, x: Array, _: None, step: Step) -> tuple[Array, Lent | None]:
        x, noted = run_block(block, x, None, step)
        found.append((noted.pages if isinstance(noted, Lent) else noted) if model.owners[layer] == layer else None)
        return x, Lent.without_pages(noted)

    model.hidden(
        None, batch, _Noting(**fields, pool=Pool(1, _TOKENS // 64, 64, model.storage(None)), copies=copies), visit
    )
    return tuple(found)


def _tokens(vocabulary: int, count: int) -> list[int]:
    """As many from each of the top eight octaves of ids, since the lower an id is, the more often text has it."""
    return [vocabulary * (128 + place * 77 % 123) >> 8 + place * 5 % 8 for place in range(count)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Noting(WholeStep):
    """A step whose attention gives a balance in place of its pages."""

    copies: int = dataclasses.field(default=1, metadata={"static": True})  # devices that share out a key head's queries

    def with_heads(self, sizes: HeadSizes) -> Self:
        return dataclasses.replace(super().with_heads(sizes), copies=sizes.copies(self.devices))

    def attend(self, qkv: Array, pages: Pages, scores: Scores, sinks: Array | None = None) -> tuple[Array, Pages]:
        heads, later = qkv.shape[1] - 2 * self.kv_heads, pad_axis(qkv[1:], 2, WIDTH)  # the first token is unlike others
        queries, keys, _ = jnp.split(later.astype(jnp.float32), [heads, heads + self.kv_heads], axis=1)
        centre = unfused(tree_sum(keys, axis=0) * np.float32(1 / len(keys)))
        # It moves all of a query's scores alike, which only a cap or a sink would notice.
        centre = jnp.where(jnp.isfinite(centre) & (not scores.cap and sinks is None), centre, 0)
        asking = _energy(queries).reshape(self.kv_heads, -1, later.shape[2]).max(axis=1)
        if self.copies > 1:
            first = lax.axis_index(AXIS) // self.copies * self.copies
            asking = lax.dynamic_slice_in_dim(lax.all_gather(asking, AXIS), first, self.copies).max(axis=0)
        # Keys are divided by the fourth root of the ratio of the two energies, and queries multiplied by it.
        quarters = jnp.clip(_floored(_energy(keys - centre[None])) - _floored(asking) + (1 << 22) >> 23, -64, 64)
        balance = jnp.stack([centre, _two_to_quarters(-quarters), _two_to_quarters(quarters)])
        return super().attend(qkv, pages, scores, sinks)[0], balance


def _energy(x: Float[Array, "tokens heads width"]) -> Int[Array, "heads width"]:
    """The bits of each channel's sum of squares, which are near enough its logarithm. 0 if that is not finite."""
    total = tree_sum(unfused(x * x), axis=0)
    return jnp.where(jnp.isfinite(total), total.view(jnp.int32), 0)


def _floored(energy: Array) -> Array:
    return jnp.maximum(energy, energy.max(axis=1, keepdims=True) - (_RANGE << 23))


def _two_to_quarters(quarters: Array) -> Array:
    return (jnp.asarray(_QUARTERS)[quarters & 3] + (quarters >> 2 << 23)).view(jnp.float32)
