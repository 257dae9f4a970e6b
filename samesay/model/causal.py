"""What every family has in common: an embedding, blocks over a paged cache, and a head."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from samesay.cache import Batch, KVCache
from samesay.errors import InputError
from samesay.kernels import slots
from samesay.kernels.interface import Count, Kernels, Pages
from samesay.model.config import Config
from samesay.model.division import Division
from samesay.model.layers import Step
from samesay.model.sharding import SHARED_OUT, on_mesh


class CausalLM(nnx.Module):
    """A model with its weights. It is a pytree: pass it to `jit` as an argument."""

    blocks: nnx.List  # each maps (x, pages, step) to (x, pages)

    def __init__(self, kernels: Kernels, config: Config, dtype: str) -> None:
        self.kernels = kernels
        self.config = config
        self.dtype = dtype
        self.mesh: Mesh | None = None
        self.end_tokens: tuple[int, ...] = ()

    @property
    def division(self) -> Division:
        return Division.of(self.config, self.mesh)

    def embed(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        raise NotImplementedError

    def logits(self, x: Float[Array, "rows hidden"], live: Count) -> Float[Array, "rows vocabulary"]:
        raise NotImplementedError

    def step_of(self, batch: Batch) -> Step:
        return Step(batch.ragged, batch.live_tokens, *self.config.rope.angles(batch.positions), self.division.kv_heads)

    def hidden(self, cache: KVCache, tokens: Array, step: Step) -> tuple[Float[Array, "tokens hidden"], KVCache]:
        x, layers = self.embed(tokens), []
        for block, pages in zip(self.blocks, cache.layers, strict=True):
            x, written = _apply(block, x, pages, step)
            layers.append(written)
        return x, KVCache(tuple(layers))

    def empty_cache(self, num_pages: int, page_size: int = 16, kv_quant: str | None = None) -> KVCache:
        shapes = self.cache_shapes(num_pages, page_size, kv_quant)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), shapes)

    def own_empty_cache(self, num_pages: int, page_size: int, kv_quant: str | None) -> KVCache:
        """One device's part of it, for use inside `on_mesh`."""
        shapes = self.cache_shapes(num_pages, page_size, kv_quant)
        return jax.tree.map(lambda x: jnp.zeros((num_pages, *x.shape[1:]), x.dtype), shapes)

    def cache_shapes(self, num_pages: int, page_size: int, kv_quant: str | None) -> KVCache:
        """On a mesh, each device has every page, with its own heads in it."""
        storage, division = slots.STORAGE[check_kv_quant(kv_quant) or self.dtype], self.division
        width = slots.width(self.config.head_dim, storage)
        stored = jax.ShapeDtypeStruct((num_pages * division.devices, page_size, 2, division.kv_heads, width), storage)
        sharding = None if self.mesh is None else NamedSharding(self.mesh, SHARED_OUT)
        layer = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            jax.eval_shape(self.kernels.to_pages, stored),
        )
        return KVCache((layer,) * self.config.layers)

    def cache_bytes_per_token(self, kv_quant: str | None = None, page_size: int = 16) -> int:
        """Over all devices."""
        page = self.cache_shapes(1, page_size, kv_quant)
        return -(-sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(page)) // page_size)


def check_kv_quant(kv_quant: str | None) -> str | None:
    if kv_quant not in (None, "int8"):
        raise InputError(f"kv_quant is {kv_quant!r}, but the only supported format is int8")
    return kv_quant


def forward(model: CausalLM, cache: KVCache, batch: Batch) -> tuple[Float[Array, "rows vocabulary"], KVCache]:
    """The logits after each of `batch.outputs`, and the cache with the batch's keys and values written in."""
    return on_mesh(_forward, model, cache, jax.tree.map(jnp.asarray, batch))


def _forward(model: CausalLM, cache: KVCache, batch: Batch) -> tuple[Array, KVCache]:
    x, cache = model.hidden(cache, batch.tokens, model.step_of(batch))
    return model.logits(x[batch.outputs], batch.live_outputs), cache


@jax.jit
def _apply(block: nnx.Module, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
    """Blocks that are alike are traced and lowered once."""
    return block(x, pages, step)
