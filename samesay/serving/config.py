"""The sizes of an engine. Only `max_context` can change a reply: by ending it, or by choosing longrope's angles."""

import dataclasses

from samesay import checks
from samesay.cache.budget import Budget
from samesay.cache.spec import Spec
from samesay.errors import InputError

MOST_BIASES = 4096  # that warming up provides for: a request's logit_bias and stop_tokens together
_MOST_SCORED = 512  # in a step. Each takes a float for every token of the vocabulary, and more would be no faster.
_LARGEST_BATCH = 1 << 16  # each of them has a row of state on the device, running or not


@dataclasses.dataclass(frozen=True)
class ResolvedConfig:
    """An `EngineConfig` with every size settled for one model."""

    page_size: int
    num_pages: int  # for each group of layers. The groups draw on them all alike.
    max_batch: int
    max_step_tokens: int
    max_context: int
    prefix_cache: bool
    specs: tuple[Spec, ...] = (Spec(),)  # of the model's groups of layers
    replicas: int = 1  # copies of the model, each of which has these sizes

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

    def peak(self, positions: int, budget: Budget | None, gap: int) -> int:
        """The most pages, of all groups, that a sequence holds while it computes the last `gap` of its positions."""
        if budget:
            return len(self.specs) * self.pages_for(min(positions, budget.slots))
        whole, chunk = self.pages_for(positions), min(gap, self.max_step_tokens)
        return sum(min(whole, self.pages_for(x.window + chunk - 2) + 1) if x.window else whole for x in self.specs)

    def pages_needed(self, positions: int, kv_budget: int | None = None) -> int:
        """The least `num_pages` with which a sequence can compute this many positions."""
        return -(-self.peak(positions, Budget.of(kv_budget) if kv_budget else None, positions) // len(self.specs))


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
    overlap: bool | None = None  # plan a step ahead. By default not on a single CPU, which has no core to spare.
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
