"""The sizes of an engine. Only `max_context` can change a reply, by ending it."""

import dataclasses
import logging

from samesay import checks
from samesay.errors import InputError

logger = logging.getLogger(__name__)

MOST_BIASES = 4096  # that warming up provides for: a request's logit_bias and stop_tokens together
_DEFAULT_POOL_BYTES = 512 << 20
_DEFAULT_POOL_TOKENS = 8192  # at least, for models whose tokens are large


@dataclasses.dataclass(frozen=True)
class Limits:
    page_size: int
    num_pages: int
    max_batch: int
    max_step_tokens: int
    max_context: int
    prefix_cache: bool

    @property
    def max_step_outputs(self) -> int:
        """Rows of logits in a step. Scoring wants one for every token, so a small batch limit must not throttle it."""
        return max(self.max_batch, 64)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


@dataclasses.dataclass(frozen=True)
class Wishes:
    """The limits that a user asked for. They are checked before a model is loaded, and completed after."""

    page_size: int = 16
    num_pages: int | None = None
    max_batch: int = 64
    max_step_tokens: int = 512
    max_context: int | None = None
    prefix_cache: bool = True
    draft_tokens: int | None = None  # None adapts
    overlap: bool | None = None  # plan a step ahead. By default on accelerators only: a CPU has no core to spare.
    owns_device: bool = False  # so the pool is sized from free memory, unless `num_pages` is set

    def __post_init__(self) -> None:
        checks.flag("prefix_cache", self.prefix_cache)
        if self.draft_tokens is not None:
            object.__setattr__(
                self, "draft_tokens", checks.integer("draft_tokens", self.draft_tokens, 1, checks.MAX_DRAFT_TOKENS)
            )
        optional = [name for name in ("num_pages", "max_context") if getattr(self, name) is not None]
        for name in ("page_size", "max_batch", "max_step_tokens", *optional):
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), 1, 2**31 - 1))

    def complete(self, model_context: int, bytes_per_token: int, spare_bytes: int | None = None) -> Limits:
        context = self.max_context or model_context
        if context > model_context:
            raise InputError(f"max_context is {context}, but the model was made for at most {model_context} tokens")
        one_sequence = -(-context // self.page_size)
        tokens = max(_DEFAULT_POOL_BYTES // bytes_per_token, self.max_context or _DEFAULT_POOL_TOKENS)
        if spare_bytes is not None and (tokens := max(1, spare_bytes // bytes_per_token)) < context:
            logger.warning("free memory has room for %d tokens, short of a context of %d", tokens, context)
        num_pages = self.num_pages or min(-(-tokens // self.page_size), self.max_batch * one_sequence)
        return Limits(self.page_size, num_pages, self.max_batch, self.max_step_tokens, context, self.prefix_cache)
