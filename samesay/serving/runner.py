"""Owns the cache on the device, and runs the compiled step."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samesay import checks
from samesay.cache import Batch, KVCache, Span, make_batch
from samesay.cache.batch import BatchShape
from samesay.cache.budget import Budget
from samesay.decode import Drawn, Draws, Row, make_draws, step
from samesay.decode.eviction import Eviction, evict, make_eviction
from samesay.decode.stepping import score_row
from samesay.errors import InputError
from samesay.model import CausalLM
from samesay.model.sharding import first_device, on_mesh, replicate
from samesay.serving import transfer
from samesay.serving.limits import Limits

logger = logging.getLogger(__name__)

# A CPU's kernels skip padded rows, so its buckets can be far apart and few programs need compiling. An accelerator's
# tiles follow the bucket, and so do the exchanges on a mesh.
_CPU_BUCKET_RATIO, _BUCKET_RATIO = 4, 2
_CARRIED = 3  # words that a row leaves on the device for the next step: its token, and its digest


def drawn_by_row(row: int) -> int:
    """Stands in a span for the token that this row of the previous step draws."""
    return -1 - row


class Runner:
    def __init__(self, model: CausalLM, limits: Limits, kv_quant: str | None) -> None:
        self._kv_quant = kv_quant
        self._pool_bytes = limits.num_pages * limits.page_size * model.cache_bytes_per_token(kv_quant, limits.page_size)
        self._eviction_capacities: set[int] = set()
        self._model = model
        self._limits = limits
        self._weights, self._structure = jax.tree.flatten(model)
        self._programs: dict[BatchShape, Program] = {}
        self._on_cpu = first_device(model.mesh).platform == "cpu"
        self._carried: Array | None = None
        self._cache: KVCache | None = self._allocate()

    @property
    def compilations(self) -> int:
        return len(self._programs) + len(self._eviction_capacities)

    @property
    def cache_bytes(self) -> int:
        return 0 if self._cache is None else self._pool_bytes

    def start(self, spans: Sequence[Span], rows: Sequence[Row]) -> Callable[[], Drawn]:
        """Starts a step. The result waits for it, and gives NumPy arrays. If either raises, the cache is lost."""
        shape = self._bucket(sum(len(span.tokens) for span in spans))
        if shape not in self._programs:
            logger.info("Compiling the %d-token step", shape.tokens)
            self._programs[shape] = program_for(self._structure, shape)
        program = self._programs[shape]
        inputs = transfer.join((make_batch(spans, shape), make_draws(rows, shape.outputs)))
        (words, self._carried), self._cache = program.step(self._weights, self._take_cache(), inputs, self._carry())
        words.copy_to_host_async()
        return lambda: transfer.split(np.asarray(words), program.drawn_like)

    def evict(self, tokens: Sequence[int], budget: Budget, source: Sequence[int], target: Sequence[int]) -> None:
        eviction = make_eviction(tokens, budget, source, target, self._limits.page_size)
        if eviction.capacity not in self._eviction_capacities:
            logger.info("Compiling eviction for budgets up to %d", eviction.capacity)
            self._eviction_capacities.add(eviction.capacity)
        self._cache = _eviction_program(self._structure)(self._weights, self._take_cache(), eviction)

    def release_cache(self) -> None:
        self._cache = self._carried = None

    def release_all(self) -> None:
        del self._model, self._weights
        self.release_cache()

    def _take_cache(self) -> KVCache:
        """For a program that it is donated to."""
        cache, self._cache = self._cache or self._allocate(), None
        return cache

    def _carry(self) -> Array:
        if self._carried is not None:
            return self._carried
        nothing = np.zeros((self._limits.max_step_outputs, _CARRIED), np.uint32)
        return jnp.asarray(nothing) if self._model.mesh is None else replicate(nothing, self._model.mesh)

    def _bucket(self, tokens: int) -> BatchShape:
        limits, size = self._limits, 1
        while size < tokens:
            size *= _CPU_BUCKET_RATIO if self._on_cpu else _BUCKET_RATIO
        size = min(size, limits.max_step_tokens)
        pages = min(limits.pages_for(limits.max_context), limits.num_pages)
        return BatchShape(size, min(size, limits.max_step_outputs), min(size, limits.max_batch), pages)

    def _allocate(self) -> KVCache:
        pool = f"a pool of {self._limits.num_pages} pages"
        if self._on_cpu:
            checks.memory(self._pool_bytes, pool, "lower num_pages")
        try:
            return jax.block_until_ready(
                self._model.empty_cache(self._limits.num_pages, self._limits.page_size, self._kv_quant)
            )
        except jax.errors.JaxRuntimeError as error:
            raise InputError(f"{pool} does not fit on the device; lower num_pages ({error})") from error


class Program:
    """The step for one bucket. It takes the weights as a flat list, because flattening a model takes milliseconds."""

    drawn_like: Drawn  # once it has been traced

    def __init__(self, structure: Any, shape: BatchShape) -> None:
        self.inputs_like = make_batch([Span([0], 0, [0])], shape), make_draws([score_row(0)], shape.outputs)

        def samesay_step(weights: list[Any], cache: KVCache, inputs: Array, carried: Array) -> tuple[Any, KVCache]:
            return on_mesh(self._step, structure.unflatten(weights), cache, inputs, carried)

        self.step = jax.jit(samesay_step, donate_argnums=1)

    def _step(self, model: CausalLM, cache: KVCache, inputs: Array, carried: Array) -> tuple[Any, KVCache]:
        drawn, cache = step(model, cache, *_filled_in(*transfer.split(inputs, self.inputs_like), carried))
        self.drawn_like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), drawn)
        rows = jnp.concatenate([drawn.tokens.astype(jnp.uint32)[:, None], drawn.digest], axis=1)
        return (transfer.join(drawn, jnp), jnp.pad(rows, [(0, len(carried) - len(rows)), (0, 0)])), cache


program_for = functools.lru_cache(maxsize=64)(Program)


def _filled_in(batch: Batch, draws: Draws, carried: Array) -> tuple[Batch, Draws]:
    """Undoes `drawn_by_row`."""
    awaited, source = batch.tokens < 0, carried[jnp.maximum(-1 - batch.tokens, 0)]
    tokens = jnp.where(awaited, source[:, 0].astype(jnp.int32), batch.tokens)
    digest = jnp.where(awaited[batch.outputs, None], source[batch.outputs, 1:], draws.digest)
    return dataclasses.replace(batch, tokens=tokens), dataclasses.replace(draws, digest=digest)


@functools.lru_cache(maxsize=8)
def _eviction_program(structure: Any) -> Callable[[list[Any], KVCache, Eviction], KVCache]:
    @functools.partial(jax.jit, donate_argnums=1)
    def samesay_evict(weights: list[Any], cache: KVCache, eviction: Eviction) -> KVCache:
        return evict(structure.unflatten(weights), cache, eviction)

    return samesay_evict
