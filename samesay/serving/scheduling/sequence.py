"""What the scheduler schedules: tokens, and how far they are computed. Host code: it imports no JAX."""

import dataclasses
from collections.abc import Sequence as Items
from typing import Any

from samesay.cache.budget import Budget
from samesay.cache.pool import page_name


@dataclasses.dataclass(eq=False, slots=True)
class PageTable:
    """The pages of a running sequence. Only the cache manager changes it."""

    pages: list[dict[int, int]]  # for each group of layers, by their place in the sequence, in order
    computed: int = 0  # positions, counting those of steps that are only planned
    evicted: int = 0  # how many of those have left the cache
    published: int = 0  # how many of its first pages have been offered for reuse
    ready: int = 0  # short of this position, it can advance with no change to its pages
    owed: Items[int] = ()  # pages that it will take from each pool before it has computed all that it knows
    snapshots: Items[int] = ()  # places whose states are worth keeping, beside those at fixed positions


@dataclasses.dataclass(eq=False)
class Sequence:
    """Tokens to run through the model. More may follow, as steps draw them."""

    tokens: list[int]
    wanted: int  # logits are still wanted from this position on, so the cache cannot stand in for it
    limit: int  # the most positions that it will ever compute
    salt: bytes  # only sequences with the same salt share pages
    budget: Budget | None = None
    adapter: str | None = None  # its fingerprint
    steer: Any = ()  # its steering vectors, which only the runner reads
    forks: bool = False  # others go on from its end, as beams do
    names: list[bytes] = dataclasses.field(default_factory=list)  # of its full pages, as far as they were needed
    prompt_length: int = 0  # if the tokens after those are a sample's

    pending: int = 0  # tokens that are being drawn on the device
    unsure: int = 0  # drafts that are being checked there: it may be this much further on than the host knows
    flow: int = 0  # the scheduler shares steps out between flows; the lower is the older
    slot: int = 0  # its row of the state on the device, while it runs
    table: PageTable | None = None  # None unless it is running

    @property
    def known(self) -> int:
        """The positions whose tokens will be known by the time that the next step runs."""
        return min(len(self.tokens) + self.pending, self.limit)

    @property
    def computed(self) -> int:
        return self.table.computed if self.table else 0

    def forced(self) -> list[int]:
        """The tokens that it is sure to draw next."""
        return []

    def name(self, length: int, page_size: int) -> bytes:
        """The name of the page in which its first `length` tokens end."""
        names, full = self.names, length // page_size
        while len(names) < full:
            start = len(names) * page_size
            names.append(page_name(names[-1] if names else self.salt, self.tokens[start : start + page_size]))
        last = names[full - 1] if full else self.salt
        return page_name(last, self.tokens[full * page_size : length]) if length % page_size else last
