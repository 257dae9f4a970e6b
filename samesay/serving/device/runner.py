"""Owns a model's cache on the device, and pads each piece of work to a bucket that has a compiled program."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from samesay import checks
from samesay.cache import Batch, KVCache, Span, make_batch
from samesay.cache.batch import BatchShape
from samesay.cache.budget import Budget
from samesay.decode import Drawn, Draws, Row, make_draws
from samesay.decode.eviction import make_eviction
from samesay.decode.sampler import Weightless
from samesay.decode.speculation import Drafts, Goal
from samesay.errors import InputError
from samesay.model import CausalLM
from samesay.model.layers.linear import Lora
from samesay.model.lora.adapting import attach
from samesay.model.parallel.sharding import first_device, replicate
from samesay.serving.config import ResolvedConfig
from samesay.serving.device import programs, transfer
from samesay.serving.structured.vocabulary import Mask, mask_words

logger = logging.getLogger(__name__)

# A CPU's kernels skip padded rows, so its buckets can be far apart and few programs need compiling. An accelerator's
# tiles follow the bucket, and so do the exchanges on a mesh.
_CPU_BUCKET_RATIO, _BUCKET_RATIO = 4, 2
_CURE = "lower num_pages or memory_share"


# By row of logits, for those that are steered. It is called once the model is under way, so the two overlap.
Masks = Callable[[], Mapping[int, Mask]]


class Results(NamedTuple):
    """In NumPy arrays. Row `r` has those from `bounds[r]` to `bounds[r + 1]`: several, if its drafts were right."""

    drawn: Drawn
    bounds: Sequence[int]
    logits: Callable[[int], np.ndarray]  # fetches a row's


class _Flat(NamedTuple):
    weights: list[Array]
    structure: Any
    shape: object  # stands for the structure, which is slow to hash


class Runner:
    """If a call or its result raises, the cache's contents are lost."""

    def __init__(self, model: CausalLM, limits: ResolvedConfig, kv_quant: str | None) -> None:
        self.vocabulary = model.config.vocabulary
        self._kv_quant = kv_quant
        self._pool_bytes = limits.num_pages * limits.page_size * model.cache_bytes_per_token(kv_quant, limits.page_size)
        self._model = model
        self._limits = limits
        self._plain = self._flattened(model, None)
        self._adapted: _Flat | None = None
        self._weightless = jax.tree.structure(Weightless.of(model))
        self._programs: dict[tuple[Any, ...], programs.Program] = {}  # the most recently used last
        self._on_cpu = first_device(model.mesh).platform == "cpu"
        self._carried: Array | None = None
        self._cache: KVCache | None = self._allocate()
        self.compilations = 0

    @property
    def cache_bytes(self) -> int:
        return 0 if self._cache is None else self._pool_bytes

    @property
    def has_adapters(self) -> bool:
        return self._adapted is not None

    def install(self, model: CausalLM, loras: Sequence[Lora | None] | None) -> bool:
        """Returns whether the weights are new. Whatever keeps its shape keeps its programs."""
        is_new, self._model = model is not self._model, model
        self._plain = self._flattened(model, self._plain) if is_new else self._plain
        self._adapted = self._flattened(attach(model, loras), self._adapted) if loras else None
        return is_new

    def start(
        self, spans: Sequence[Span], rows: Sequence[Row], tokens: int, masks: Masks = dict
    ) -> Callable[[], Results]:
        """Starts a step with room for `tokens`. The result waits for it."""
        shape, sample = self._shape(tokens), programs.Sample(self._limits.max_step_outputs)
        logits = self._run(programs.logits, f"the {shape.tokens}-token step", make_batch(spans, shape), self._carry())
        fetch, self._carried = self._sample(sample, self._told(rows, shape, masks, shape.outputs), logits)
        return lambda: Results(fetch(), range(len(rows) + 1), lambda row: np.asarray(logits.values)[row].copy())

    def start_verifying(
        self,
        spans: Sequence[Span],
        rows: Sequence[Row],
        tokens: int,
        drafts: Drafts,
        places: Sequence[int],
        masks: Masks = dict,
    ) -> Callable[[], Results]:
        """The same, where `tokens` counts the drafts too. `places` says which of them are each row's, or -1."""
        shape = self._shape(tokens, max(len(spans), len(rows)))
        sent = make_batch(spans, shape), _padded(places, shape.outputs, -1)
        tried = self._run(programs.try_drafts, f"the {shape.tokens}-token step with drafts", sent, drafts)
        variant = tried.logits.shape, drafts.tokens.shape
        fetch, _ = self._sample(programs.accept, self._told(rows, shape, masks, len(tried.logits)), tried, variant)

        def results() -> Results:
            drawn, counts = fetch()
            kept = np.arange(drawn.tokens.shape[1])[None] < counts[:, None]
            return Results(
                jax.tree.map(lambda x: x[kept], drawn),
                [0, *np.cumsum(counts).tolist()],
                lambda row: np.asarray(tried.logits)[np.asarray(tried.first)[row]].copy(),
            )

        return results

    def draft(
        self,
        program: programs.Draft,
        spans: Sequence[Span],
        rows: Sequence[Row],
        counts: Sequence[int],
        least_chance: float,
    ) -> Drafts:
        """Each span has one or two tokens."""
        size = self._bucket(len(spans), self._limits.max_batch)
        shape = BatchShape(2 * size, size, size, self._table_width)
        goal: Any = _padded(counts, size, 0), np.float32(least_chance)
        sent = make_batch(spans, shape), make_draws(rows, size), Goal(*goal)
        return self._run(program, f"drafting for {size} at once", sent)

    def read_ahead(self, spans: Sequence[Span], tokens: int) -> None:
        shape = self._shape(tokens)
        self._run(programs.read_ahead, f"the drafter's {shape.tokens}-token step", make_batch(spans, shape))

    def evict(
        self, tokens: Sequence[int], budget: Budget, source: Sequence[int], target: Sequence[int], adapter: int | None
    ) -> None:
        eviction = make_eviction(tokens, budget, source, target, self._limits.page_size, adapter)
        self._run(programs.evict, f"eviction for budgets up to {eviction.capacity}", eviction)

    def copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        size = self._bucket(len(pairs), self._limits.max_batch)
        self._run(programs.copy_pages, f"a copy of {size} pages", _padded(pairs, size, (0, self._limits.num_pages)))

    def buckets(self, most: int) -> list[int]:
        """The sizes that up to `most` of something are padded to."""
        return sorted({self._bucket(1 << power, most) for power in range(most.bit_length() + 1)})

    def release_cache(self) -> None:
        self._cache = self._carried = None

    def release_all(self) -> None:
        del self._model, self._plain, self._adapted
        self.release_cache()

    def _run(self, function: Callable[..., Any], label: str, sent: Any, resident: Any = None) -> Any:
        """Runs a program of the model's, and gives what that leaves on the device."""
        batches = jax.tree.leaves(sent, is_leaf=lambda node: isinstance(node, Batch)) if self._adapted else []
        adapted = any(isinstance(batch, Batch) and batch.adapters is not None for batch in batches)
        model = self._adapted if adapted and self._adapted else self._plain
        program = self._program(function, model.structure, sent, None, label + " with adapters" * adapted, model.shape)
        cache, self._cache = self._cache or self._allocate(), None  # it is donated
        (_, resident), self._cache = program.run(model.weights, cache, transfer.join(sent), resident)
        return resident

    def _told(self, rows: Sequence[Row], shape: BatchShape, masks: Masks, places: int) -> tuple[Draws, Mask | None]:
        """What the sampler is told. Edits always come with masks, which keeps down the number of programs."""
        draws, given = make_draws(rows, shape.outputs), masks()
        if draws.edits is None and not given:
            return draws, None
        allowed = np.full((places, mask_words(self.vocabulary)), 2**32 - 1, np.uint32)
        for place, mask in given.items():
            allowed[place] = mask
        return draws, allowed

    def _sample(
        self, function: Callable[..., Any], sent: Any, resident: Any, variant: object = None
    ) -> tuple[Callable[[], Any], Any]:
        program = self._program(function, self._weightless, sent, variant, None, None)
        (words, resident), _ = program.run([], None, transfer.join(sent), resident)
        words.copy_to_host_async()
        return lambda: transfer.split(np.asarray(words), program.fetched), resident

    def _program(
        self, function: Callable[..., Any], structure: Any, sent: Any, variant: object, label: str | None, shape: object
    ) -> programs.Program:
        form = transfer.Form.of(sent)
        if (program := self._programs.pop(key := (function, form, variant, shape), None)) is None:
            if label:
                logger.info("Compiling %s", label)
            program = programs.program_for(function, structure, form, variant)
            self.compilations += 1
            if len(self._programs) == programs.MOST_KEPT:  # every new processor brings programs of its own
                del self._programs[next(iter(self._programs))]
        self._programs[key] = program
        return program

    def _flattened(self, model: CausalLM, before: _Flat | None) -> _Flat:
        weights, structure = jax.tree.flatten(self._committed(model))
        if before and structure == before.structure:
            return before._replace(weights=weights)
        return _Flat(weights, structure, object())

    def _committed(self, arrays: Any) -> Any:
        """JAX compiles again for an array that is tied to its device where the last was not. This copies nothing."""
        return jax.device_put(arrays, first_device(None)) if self._model.mesh is None else arrays

    def _carry(self) -> Array:
        if self._carried is not None:
            return self._carried
        nothing = np.zeros((self._limits.max_step_outputs, programs.CARRIED), np.int32)
        return self._committed(nothing) if self._model.mesh is None else replicate(nothing, self._model.mesh)

    @property
    def _table_width(self) -> int:
        return min(self._limits.pages_for(self._limits.max_context), self._limits.num_pages)

    def _shape(self, tokens: int, rows: int | None = None) -> BatchShape:
        size = self._bucket(tokens, self._limits.max_step_tokens)
        rows = size if rows is None else self._bucket(rows, size)
        limits = self._limits
        return BatchShape(size, min(rows, limits.max_step_outputs), min(rows, limits.max_batch), self._table_width)

    def _bucket(self, count: int, most: int) -> int:
        size = 1
        while size < count:
            size *= _CPU_BUCKET_RATIO if self._on_cpu else _BUCKET_RATIO
        return min(size, most)

    def _allocate(self) -> KVCache:
        pool = f"a pool of {self._limits.num_pages} pages"
        if self._on_cpu:
            checks.memory(self._pool_bytes, pool, _CURE)
        try:
            cache = self._model.empty_cache(self._limits.num_pages, self._limits.page_size, self._kv_quant)
            return jax.block_until_ready(self._committed(cache))
        except jax.errors.JaxRuntimeError as error:
            raise InputError(f"{pool} does not fit on the device; {_CURE} ({error})") from error


def _padded(values: Sequence[Any], size: int, fill: Any) -> np.ndarray:
    return np.array([*values, *[fill] * (size - len(values))], np.int32)
