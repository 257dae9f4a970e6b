"""Owns a model's cache and page tables on the device, and pads each piece of work to a bucket that has a program."""

import dataclasses
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from samesay import checks
from samesay.cache import KVCache
from samesay.cache.batch import Steering
from samesay.decode.eviction import make_eviction
from samesay.decode.features import Features, Tapped
from samesay.decode.progress import LATEST, Chains, Latest, Progress, Rows, Spans
from samesay.decode.speculation import Drafts, Goal
from samesay.decode.steering import Steer, steering_table
from samesay.errors import InputError
from samesay.model import CausalLM
from samesay.model.lora.adapting import Stack, attach
from samesay.model.parallel.replicas import on_replica
from samesay.model.parallel.sharding import first_device
from samesay.serving.config import ResolvedConfig
from samesay.serving.device import programs
from samesay.serving.device.launcher import Flat, Launcher, Replica, padded
from samesay.serving.scheduling.cache_manager import Changes, Compaction
from samesay.serving.scheduling.scheduler import Work

ENTRY_BUCKETS = 64, 4096  # of the page tables' entries that one program writes
_CURE = "lower num_pages or memory_share"


class Watcher(NamedTuple):
    """Takes hidden states from each of a runner's steps."""

    program: programs.TappedLogits
    keep: Callable[[Tapped], None]


class Runner:
    """Runs a model over its cache. If a call or its result raises, the cache's contents are lost."""

    def __init__(self, model: CausalLM, config: ResolvedConfig, kv_quant: str | None, replica: Replica) -> None:
        self.config, self.launcher, self._mesh = config, Launcher(model, replica), replica.mesh
        self.model, self.stack = model, Stack({}, None)
        model = on_replica(model, replica.mesh)
        self._shapes = model.pool_shapes(config.pool_pages, config.page_size, kv_quant)
        self._plain = Flat.of(model)
        self._adapted: Flat | None = None
        self._numbers: dict[str | None, int] = {}  # of the adapters in the stack
        self._cache: KVCache | None = None
        self._page_tables: Array | None = None
        self._vectors: Array | None = None  # each slot's steering, once a sequence has had any
        self._steers: dict[int, Items[Steer]] = {}  # what those were made from
        self.watcher: Watcher | None = None
        self.allocate()

    @property
    def page_tables(self) -> Array:
        assert self._page_tables is not None
        return self._page_tables

    @property
    def cache_bytes(self) -> int:
        return 0 if self._cache is None else self._shapes.nbytes

    def install(self, model: CausalLM, stack: Stack) -> None:
        plain = self._plain if model is self.model else Flat.of(on_replica(model, self._mesh), self._plain)
        adapted = on_replica(attach(model, stack.loras), self._mesh) if stack.loras else None
        flat = None if adapted is None else Flat.of(adapted, self._adapted)
        if model is not self.model and self._cache is not None:
            self._cache = self._balanced(self._cache, plain)
        self.model, self.stack, self._plain, self._adapted = model, stack, plain, flat
        self._numbers = {None: -1} | {fingerprint: number for number, fingerprint in enumerate(stack.adapters)}

    def apply(self, changes: Changes) -> None:
        """Does on the device what the cache manager has decided."""
        if self._cache is None:
            self.allocate()
        for move in changes.moves:
            if isinstance(move, Compaction):
                self._evict(move)
            else:
                for pool in sorted({pool for pool, _ in move}):
                    self._copy(pool, [(target, source) for (own, target), source in move.items() if own == pool])
        entries = np.array([(*where, page) for where, page in changes.entries.items()], np.int32)
        for start in range(0, len(entries), ENTRY_BUCKETS[1]):
            part = entries[start : start + ENTRY_BUCKETS[1]]
            *where, pages = padded(part, ENTRY_BUCKETS[len(part) > ENTRY_BUCKETS[0]], [2**31 - 1] * 4).T
            self._page_tables = self.launcher.start(programs.put, self._page_tables, (tuple(where), pages)).owned

    def start(
        self, work: Items[Work[Any]], given: list[int], tokens: int, latest: Latest, drafts: Drafts | None = None
    ) -> tuple[Any, Rows]:
        """Starts the model, for `tokens` in all with any drafts. Each row of logits is `given` a token, or -1."""
        size = self.launcher.bucket(tokens, self.config.max_step_tokens)
        rows = size if drafts is None else self.launcher.bucket(max(len(work), len(given)), size)
        spans, variant = self._spans(work, given, size, rows), drafts and drafts.tokens.shape
        scores = len(given) > self.config.usual_step_outputs
        label = f"the {size}-token step{' for scoring' * scores}{' with drafts' * bool(drafts)}"
        state: Any = self._page_tables, latest, None, drafts
        if any([own[0].steer for own in work]):  # noqa: C419 - a list is the faster
            spans, label = spans._replace(steered=self._steered(work, len(spans.columns))), f"{label} with steering"
            state = self._page_tables, latest, self._vectors, drafts
        program = self.watcher.program if self.watcher else programs.logits
        left = self._run(program, label, spans, state, variant, adapted=spans.adapters is not None)
        if self.watcher:
            left, tapped = left
            self.watcher.keep(tapped)
        return left

    def draft(
        self,
        program: programs.Draft,
        counts: Mapping[Any, int],
        least_chance: float,
        state: tuple[Progress, Chains | None],
    ) -> Drafts:
        """Starts drafting so many tokens for each sequence, after its newest two."""
        (progress, chains), size = state, self.launcher.bucket(len(counts), self.config.max_batch)
        spans = self._spans([(x, LATEST, LATEST + 2, 1) for x in counts], [], 2 * size, size)
        goal: Any = padded(list(counts.values()), size, 0), np.float32(least_chance)
        sent, variant = (spans, chains, Goal(*goal)), progress.edits and progress.edits.history.shape
        resident = self._page_tables, progress, self._features()
        return self._run(program, f"drafting for {size} at once", sent, resident, variant)

    def read_ahead(self, work: Items[Work[Any]], tokens: int, latest: Latest) -> None:
        """Starts a step that wants no logits."""
        size = self.launcher.bucket(tokens, self.config.max_step_tokens)
        spans, state = self._spans(work, [], size, size), (self._page_tables, latest, self._features())
        self._run(programs.read_ahead, f"the drafter's {size}-token step", spans, state)

    def wait(self) -> None:
        """Waits for all that has been started, and raises any fault that it left in the cache."""
        jax.block_until_ready((self._cache, self._page_tables))

    def allocate(self) -> None:
        config, pool = self.config, f"a pool of {self.config.num_pages} pages"
        pool += f" for each of {config.replicas} replicas" * (config.replicas > 1)
        # A sequence can outgrow the pool only if every layer gives pages back, or by eviction beside a state.
        outgrows = all(x.window or x.block for x in config.specs) or any(x.recurrent for x in config.specs)
        most = config.max_context if outgrows else len(config.specs) * config.num_pages
        tables = len(config.specs), config.max_batch, min(config.pages_for(config.max_context), most)
        if self.launcher.on_cpu:
            devices = len(self.model.mesh.local_devices) if self.model.mesh else 1  # every replica's, on this host
            checks.memory(self._shapes.nbytes // self.model.division.devices * devices, pool, _CURE)
        try:
            cache = self._shapes.zeros()
            cache = cache if self.model.mesh else jax.device_put(cache, first_device(None))  # as `Flat.of` explains
            self._cache = self._balanced(jax.block_until_ready(cache), self._plain)
            self._page_tables = self.launcher.place(np.zeros(tables, np.int32))
        except jax.errors.JaxRuntimeError as error:
            raise InputError(f"{pool} does not fit on the device; {_CURE} ({error})") from error

    def release_cache(self) -> None:
        self._cache = self._page_tables = self._vectors = None
        self._steers.clear()

    def release_all(self) -> None:
        del self.model, self.stack, self._plain, self._adapted
        self.watcher = None
        self.release_cache()

    def _features(self) -> Features | None:
        """What its model reads beside the tokens."""
        return None

    def _balanced(self, cache: KVCache, model: Flat) -> KVCache:
        if not cache.bits:
            return cache
        label = f"the balances of the int{cache.bits} cache"
        found = self.launcher.start(programs.balance, KVCache(()), None, model=model, label=label).owned
        return dataclasses.replace(cache, balances=found.balances)

    def _spans(self, work: Items[Work[Any]], given: list[int], size: int, rows: int) -> Spans:
        tokens: list[int] = []
        columns: list[int] = []
        for sequence, start, end, outputs in work:
            if 0 <= start < len(sequence.tokens) - 1:
                tokens += sequence.tokens[start:end]
                columns += sequence.slot, start, end - start, outputs, sequence.table.evicted
            else:
                tokens += (0,) * (end - start)
                columns += sequence.slot, LATEST, end - start, outputs, sequence.table.evicted
        sequences, adapters = min(rows, self.config.max_batch), None
        if self._adapted and any(sequence.adapter for sequence, *_ in work):
            adapters = padded([self._numbers[sequence.adapter] for sequence, *_ in work], sequences, -1)
        # Even padded rows of logits take time to clear, so a prefill does not run the program that has room to score.
        usual = self.config.usual_step_outputs
        outputs = min(rows, usual) if len(given) <= usual else min(size, self.config.max_step_outputs)
        outputs_given = padded(given, outputs, -1)
        return Spans(padded(tokens, size, 0), padded(columns, 5 * sequences, 0).reshape(-1, 5), outputs_given, adapters)

    def _steered(self, work: Items[Work[Any]], size: int) -> Any:
        """Writes the vectors of the sequences that are new to their slots, and gives `Spans.steered`."""
        config = self.model.config
        if self._vectors is None:
            shape = self.config.max_batch, config.layers, config.hidden
            self._vectors = self.launcher.place(np.zeros(shape, np.float32))
        for sequence, *_ in work:
            if sequence.steer and self._steers.get(sequence.slot) is not sequence.steer:
                sent = (padded([sequence.slot], 1, 0),), steering_table(sequence.steer, config)[None]
                self._vectors = self.launcher.start(programs.put, self._vectors, sent).owned
                self._steers[sequence.slot] = sequence.steer
        return padded([sequence.slot if sequence.steer else -1 for sequence, *_ in work], size, -1)

    def _evict(self, order: Compaction) -> None:
        sequence, length, budget, source, target = order
        adapter = self._numbers[sequence.adapter] if sequence.adapter else None
        size, recurrent = self.config.page_size, any(spec.recurrent for spec in self.config.specs)
        eviction = make_eviction(sequence.tokens[:length], budget, source, target, size, adapter, recurrent=recurrent)
        if sequence.steer:
            steering: Any = steering_table(sequence.steer, self.model.config)[None], padded([0], 1, 0)
            eviction = dataclasses.replace(
                eviction, window=dataclasses.replace(eviction.window, steering=Steering(*steering))
            )
        self._run(
            programs.evict, f"eviction for budgets up to {eviction.capacity}", eviction, adapted=adapter is not None
        )

    def _copy(self, pool: int, pairs: list[tuple[int, int]]) -> None:
        size = self.launcher.bucket(len(pairs), self.config.most_copies(pool))
        for start in range(0, len(pairs), size):
            cache, self._cache = self._cache, None
            self._cache = self.launcher.start(
                programs.Copy(pool), cache, padded(pairs[start:][:size], size, (2**31 - 1, 0))
            ).owned

    def _run(
        self,
        function: Callable[..., Any],
        label: str,
        sent: Any,
        resident: Any = None,
        variant: object = None,
        *,
        adapted: bool = False,
    ) -> Any:
        """Starts a program of the model's, and gives what that leaves on the device."""
        model, label = self._adapted if adapted else self._plain, label + " with adapters" * adapted
        cache, self._cache = self._cache, None  # it is donated
        self._cache, left, _ = self.launcher.start(
            function, cache, sent, resident, model=model, variant=variant, label=label
        )
        return left
