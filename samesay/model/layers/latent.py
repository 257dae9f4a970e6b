"""Multi-head latent attention (MLA), as DeepSeek-V2 and V3 have it, in its absorbed form.

A head's keys and values are linear in a latent that all heads share. So its query is taken to the latent, attends over
latents, and what it gathers is taken to a value. Keys and values are never made, in prefill or in decoding.
"""

import dataclasses
from typing import NamedTuple, cast

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from samesay.cache.spec import Spec
from samesay.kernels.interface import Pages, Scores
from samesay.kernels.segments import Segments
from samesay.model.config import Config
from samesay.model.layers.linear import Linear, Lora
from samesay.model.layers.norm import Norm
from samesay.model.layers.pages import Latents
from samesay.model.layers.slots import Split
from samesay.model.layers.step import Step
from samesay.model.parallel.division import Units, Width
from samesay.quant import Matrix
from samesay.quant.by_head import ByHead, stack_of

_EPSILON = 1e-6  # of the latents' norms, whatever the config has for the others


class LatentSizes(NamedTuple):
    """The sizes of a `LatentAttention`. The rotated part of a key is the config's `head_dim`."""

    latent: int
    query_latent: int | None  # if the queries come through one too
    key_dim: int  # of the part that is not rotated
    value_dim: int
    interleaved: bool = True  # RoPE turns neighbouring features together, and not the two halves


class Expansion(Linear):
    """The projection from the latent to each head's key and value. It is applied a half at a time, to each head."""

    def __init__(self, heads: int, sizes: LatentSizes, name: str) -> None:
        halves = sizes.key_dim, sizes.value_dim
        split = Split("outputs", (Units(heads, sum(halves)),), halves=halves)
        super().__init__(sizes.latent, {name: heads * sum(halves)}, split)

    def to_latent(self, x: Float[Array, "tokens heads key_dim"], step: Step) -> Float[Array, "tokens heads latent"]:
        """Each query times the transpose of its head's half for keys."""
        y = _by_head(self._halves(self.matrix.arrays, self.matrix.shape[1])[0], x, step)
        return y if self.lora is None else self._adapted(self.lora, x, y, step, to_latent=True)

    def to_values(self, x: Float[Array, "tokens heads latent"], step: Step) -> Float[Array, "tokens heads value_dim"]:
        y = _by_head(self._halves(self.matrix.arrays, self.matrix.shape[1])[1], x, step)
        return y if self.lora is None else self._adapted(self.lora, x, y, step, to_latent=False)

    def _halves(self, arrays: tuple[Array, ...], inputs: int) -> list[Matrix]:
        return cast(ByHead, self.matrix.layout).stacks(arrays, inputs)

    def _adapted(self, lora: Lora, x: Array, y: Array, step: Step, *, to_latent: bool) -> Array:
        """`y` with what adapters add. Their small matrices are laid out here, for each of this device's heads."""
        (tokens, heads, _), kernels, count = x.shape, step.kernels, cast(int, lora.down.stack)
        [down], [up] = lora.down.to_rows(), lora.up.to_rows()
        rank = up.shape[1]
        own = self.matrix.beside_outputs(up.reshape(count, -1, rank).swapaxes(1, 2).reshape(count * rank, -1))
        own = own.reshape(count, rank, -1).swapaxes(1, 2).reshape(-1, rank)
        for_keys, for_values = self._halves(tuple(cast(ByHead, self.matrix.layout).pack("dense", [own])), rank)

        adapter = step.adapters.of_rows(tokens)[:, None]
        chosen = jnp.where(adapter < 0, count * heads, adapter * heads + jnp.arange(heads, dtype=jnp.int32)[None])
        order, places, by_head = Segments.sorting(chosen.reshape(-1), count * heads)
        by_adapter, rows = Segments(by_head.starts[::heads], by_head.chosen[:count]), x.reshape(-1, x.shape[2])[order]
        if to_latent:
            back = stack_of(down.reshape(count, rank, -1).swapaxes(1, 2), kernels.layout)
            change = back.multiply_by(kernels, for_keys.multiply_by(kernels, rows, by_head), by_adapter)
        else:
            change = for_values.multiply_by(kernels, lora.down.multiply_by(kernels, rows, by_adapter), by_head)
        return jnp.where(adapter[..., None] < 0, y, y + change[places].reshape(y.shape))


def _by_head(stack: Matrix, x: Float[Array, "tokens heads inputs"], step: Step) -> Float[Array, "tokens heads outputs"]:
    """Each head's rows times its own matrix. The live rows are put together, so that padding costs no product."""
    (tokens, heads, inputs), live = x.shape, jnp.maximum(step.live, 1)
    head, token = jnp.divmod(jnp.arange(tokens * heads, dtype=jnp.int32), live)
    numbers = jnp.arange(heads + 1, dtype=jnp.int32)
    rows = x.reshape(-1, inputs)[token * heads + jnp.minimum(head, heads - 1)]
    y = stack.multiply_by(step.kernels, rows, Segments(numbers * live, numbers[:-1]))
    return y[numbers[None, :-1] * live + jnp.arange(tokens, dtype=jnp.int32)[:, None]]


class LatentAttention(nnx.Module):
    """A block's attention over latents. A mesh shares out the heads, and every device keeps the latent."""

    def __init__(self, config: Config, sizes: LatentSizes, name: str) -> None:
        hidden, heads, bias = config.hidden, config.heads, config.attention_bias
        self.sizes, self.rotated = sizes, config.head_dim
        self.scores = Scores(cast(float, config.query_scale), latent=sizes.latent)
        widths = {f"{name}.kv_a_proj_with_mqa": sizes.latent + self.rotated}
        widths |= {f"{name}.q_a_proj": sizes.query_latent} if sizes.query_latent else {}
        self.down = Linear(hidden, widths, Split("outputs", tuple(map(Width, widths.values()))), bias=bias)
        self.latent_norm = Norm(f"{name}.kv_a_layernorm", sizes.latent, _EPSILON)
        self.query_norm = Norm(f"{name}.q_a_layernorm", sizes.query_latent, _EPSILON) if sizes.query_latent else None
        each, own = sizes.key_dim + self.rotated, "q_b_proj" if sizes.query_latent else "q_proj"
        self.queries = Linear(
            sizes.query_latent or hidden, {f"{name}.{own}": heads * each}, Split("outputs", (Units(heads, each),))
        )
        self.expansion = Expansion(heads, sizes, f"{name}.kv_b_proj")
        values = Split("inputs", (Units(heads, sizes.value_dim),))
        self.out = Linear(heads * sizes.value_dim, {f"{name}.o_proj": hidden}, values, bias=bias)

    @property
    def spec(self) -> Spec:
        return Spec(page=Latents(self.sizes.latent + self.rotated))

    def __call__(self, x: Array, pages: Pages, step: Step, residual: Array | None = None) -> tuple[Array, Pages]:
        sizes, rows = self.sizes, len(x)
        low = self.down.matrix.all_outputs(self.down(x, step))
        latent, key, query_latent = jnp.split(low, [sizes.latent, sizes.latent + self.rotated], axis=1)
        queries = self.queries(x if self.query_norm is None else self.query_norm(query_latent, step), step)
        plain, turning = jnp.split(queries.reshape(rows, -1, sizes.key_dim + self.rotated), [sizes.key_dim], axis=2)
        turning = jnp.concatenate([turning, key[:, None]], axis=1)
        if sizes.interleaved:  # the kernel pairs the halves. Scores are the same in any order that both sides share.
            turning = turning.reshape(rows, -1, self.rotated // 2, 2).swapaxes(2, 3).reshape(turning.shape)
        turned = step.kernels.rotate(turning, *step.angles[0], turning.shape[1], step.live)
        normed = self.latent_norm(latent, step).astype(jnp.float32)
        latents = jnp.concatenate([self.expansion.to_latent(plain, step), normed[:, None]], axis=1)
        both = jnp.concatenate([latents, turned], axis=2)
        attended, pages = dataclasses.replace(step, kv_heads=1).attend(both, pages, self.scores)
        return self.out(self.expansion.to_values(attended, step).reshape(rows, -1), step, residual), pages
