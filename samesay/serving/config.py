"""The sizes of an engine. Only `max_context` can change a reply: by ending it, or by choosing longrope's angles."""

import dataclasses
import functools

from samesay import checks
from samesay.cache.budget import MAX_WINDOW, Budget
from samesay.cache.spec import Spec, pools_of
from samesay.errors import InputError

MOST_BIASES = 4096  # that warming up provides for: a request's logit_bias and stop_tokens together
_MOST_SCORED = 512  # in a step. Each takes a float for every token of the vocabulary, and more would be no faster.
_STATES_A_SEAT = 3  # pages: a running sequence holds two, and the rest are snapshots
_TOKENS_A_SEAT = 640  # in an int4 or int3 cache, or a small pool's unrounded tokens would outweigh its codes
_LARGEST_BATCH = 1 << 16  # each of them has a row of state on the device, running or not


@dataclasses.dataclass(frozen=True)
class ResolvedConfig:
    """An `EngineConfig` with every size settled for one model."""

    page_size: int
    num_pages: int  # for each group of layers. The groups of a pool draw on them all alike.
    max_batch: int
    max_step_tokens: int
    max_context: int
    prefix_cache: bool
    specs: tuple[Spec, ...] = (Spec(),)  # of the model's groups of layers
    replicas: int = 1  # copies of the model, each of which has these sizes
    seats: int | None = None  # the sequences for which a bounded pool has room, if not `max_batch`
    snapshot_tokens: int = 64  # states are kept for reuse after 1, 2, 3, 4, 6, 8, 12... times about this many

    @property
    def usual_step_outputs(self) -> int:
        """The rows of logits that a step has room for, unless it scores more tokens than that."""
        return max(self.max_batch, 64)

    @property
    def max_step_outputs(self) -> int:
        """The most rows of logits in a step. Scoring wants one for every token."""
        return max(self.usual_step_outputs, min(self.max_step_tokens, _MOST_SCORED))

    @property
    def capacity(self) -> int:
        """The most sequences that run at once, over all replicas."""
        return self.max_batch * self.replicas

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    @functools.cached_property
    def pools(self) -> tuple[tuple[int, ...], ...]:
        """The groups that draw on each pool."""
        pools = pools_of(self.specs)
        return tuple(tuple(group for group, x in enumerate(pools) if x == pool) for pool in range(max(pools) + 1))

    def is_bounded(self, pool: int) -> bool:
        """Whether a pool is sized by the `seats`, since no sequence needs more of it for being long."""
        specs = [self.specs[group] for group in self.pools[pool]]
        if specs[0].recurrent or specs[0].block:
            return True
        return all(x.window for x in specs) and len({x.page for x in self.specs if not x.block}) > 1

    @functools.cached_property
    def pool_pages(self) -> tuple[int, ...]:
        """The size of each pool."""

        def own(spec: Spec) -> int:
            seats, whole = self.seats or self.max_batch, self.max_context
            if spec.recurrent:
                return max(_STATES_A_SEAT * seats, self._peak(Spec(MAX_WINDOW + 1, recurrent=True), whole, whole))
            if spec.block and self.num_pages < seats * self.pages_for(whole):
                seats = min(seats, max(1, self.num_pages * self.page_size // _TOKENS_A_SEAT))
            return min(self.num_pages, (seats - 1) * self._peak(spec, whole, 1) + self._peak(spec, whole, whole))

        return tuple(
            sum(own(self.specs[group]) if self.is_bounded(pool) else self.num_pages for group in groups)
            for pool, groups in enumerate(self.pools)
        )

    def most_copies(self, pool: int) -> int:
        """The most pages of a pool that are copied before a step: one for each group of each sequence."""
        most = self.max_batch * len(self.pools[pool])
        return min(most, self.pool_pages[pool] - 1) if self.specs[self.pools[pool][0]].recurrent else most

    def specs_under(self, budget: Budget | None) -> tuple[Spec, ...]:
        """A budget moves slots about, so windows keep all their pages; and it runs the newest tokens again."""
        if budget is None:
            return self.specs
        return tuple(
            Spec(budget.window + 1, recurrent=True) if x.recurrent else Spec(block=x.block) for x in self.specs
        )

    def peaks(self, positions: int, budget: Budget | None, gap: int) -> list[int]:
        """The most pages of each pool that a sequence holds while it computes the last `gap` of its positions."""
        slots = min(positions, budget.slots) if budget else positions
        each = [self._peak(x, positions if x.recurrent else slots, gap) for x in self.specs_under(budget)]
        return [sum(each[group] for group in groups) for groups in self.pools]

    def pages_needed(self, positions: int, kv_budget: int | None = None) -> int:
        """The least `num_pages` with which a sequence can compute this many positions, if the `seats` allow it."""
        peaks = zip(
            self.peaks(positions, Budget.of(kv_budget) if kv_budget else None, positions), self.pools, strict=True
        )
        return max((-(-peak // len(own)) for peak, own in peaks if not self.specs[own[0]].recurrent), default=1)

    def fits(self, positions: int, kv_budget: int | None = None) -> bool:
        """Whether a sequence can compute this many positions."""
        peaks = self.peaks(positions, Budget.of(kv_budget) if kv_budget else None, positions)
        return all(peak <= size for peak, size in zip(peaks, self.pool_pages, strict=True))

    def _peak(self, spec: Spec, positions: int, gap: int) -> int:
        if spec.block:
            return min(self.pages_for(positions), 1 + self.pages_for(spec.block - 1 + min(gap, self.max_step_tokens)))
        if spec.window is None:
            return self.pages_for(positions)
        most = self.pages_for(spec.window + min(gap, self.max_step_tokens) - 2) + 1 + spec.recurrent
        ends = 2 * (self.pages_for(spec.window - 1) + 2) if spec.recurrent else most  # it skips a step's middle
        return min(self.pages_for(positions), most, ends)


@dataclasses.dataclass(frozen=True)
class EngineConfig:
    """The limits that a user asked for. They are checked before a model is loaded, and completed after."""

    page_size: int = 16
    num_pages: int | None = None
    max_batch: int = 64
    max_step_tokens: int = 512
    max_context: int | None = None
    prefix_cache: bool = True
    draft_tokens: int | None = None  # None adapts
    memory_share: float | None = None  # of the memory that is free once the weights are loaded, for the pool
    overlap: bool | None = None  # plan a step ahead. By default on a single CPU, only after short steps.
    owns_device: bool = False  # nothing else needs it, so by default the pool takes more

    def __post_init__(self) -> None:
        checks.flag("prefix_cache", self.prefix_cache)
        if self.draft_tokens is not None:
            object.__setattr__(
                self, "draft_tokens", checks.integer("draft_tokens", self.draft_tokens, 1, checks.MAX_DRAFT_TOKENS)
            )
        optional = [name for name in ("num_pages", "max_context") if getattr(self, name) is not None]
        for name in ("page_size", "max_batch", "max_step_tokens", *optional):
            most = _LARGEST_BATCH if name == "max_batch" else 2**31 - 1
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), 1, most))
        if self.memory_share is not None:
            share = checks.real("memory_share", self.memory_share, "above 0 and at most 1", lambda x: 0 < x <= 1)
            object.__setattr__(self, "memory_share", share)
            if self.num_pages is not None:
                raise InputError("num_pages and memory_share each set the size of the pool; give only one")

    def context(self, model_context: int) -> int:
        if (context := self.max_context or model_context) > model_context:
            raise InputError(f"max_context is {context}, but the model was made for at most {model_context} tokens")
        return context

    def resolve(self, context: int, num_pages: int, specs: tuple[Spec, ...], replicas: int = 1) -> ResolvedConfig:
        return ResolvedConfig(
            self.page_size, num_pages, self.max_batch, self.max_step_tokens, context, self.prefix_cache, specs, replicas
        )
