"""What the scheduler schedules: tokens, how far they are computed, and their pages. Host code: it imports no JAX."""

import dataclasses

from samesay.cache.budget import Budget
from samesay.cache.pool import PagePool, page_name
from samesay.serving.config import ResolvedConfig


@dataclasses.dataclass(eq=False)
class Sequence:
    tokens: list[int]
    wanted: int  # logits are still wanted from this position on, so the cache cannot stand in for it
    family: bytes  # only sequences of one family share pages
    budget: Budget | None = None
    adapter: int | None = None
    expected: int = 0  # tokens that are being drawn, and will follow `tokens` by the time that a step reads them
    computed: int = 0
    published: int = 0  # pages
    drafted: int = 0  # positions that a drafter's pool holds, in the pages of the same numbers
    evicted: int = 0  # of the computed tokens, how many have left the cache
    pages: list[int] = dataclasses.field(default_factory=list)
    names: list[bytes] = dataclasses.field(default_factory=list)

    @property
    def known(self) -> int:
        return len(self.tokens) + self.expected

    @property
    def reach(self) -> int:
        """The position up to which it can compute before it has to evict."""
        return self.known if self.budget is None else min(self.known, self.evicted + self.budget.slots)

    def name(self, index: int, page_size: int) -> bytes:
        """Of one of its full pages."""
        names = self.names
        while len(names) <= index:
            start = len(names) * page_size
            names.append(page_name(names[-1] if names else self.family, self.tokens[start : start + page_size]))
        return names[index]

    def publish(self, pool: PagePool, page_size: int) -> None:
        """Offers its full pages. One that ends in an expected token has no name yet, and waits for the next call."""
        full = min(self.computed, len(self.tokens)) // page_size
        while self.published < full and not self.evicted:
            pool.publish(self.pages[self.published], self.name(self.published, page_size))
            self.published += 1

    def inherit(self, pool: PagePool, page_size: int) -> tuple[int, int] | None:
        """A page to copy and the page to copy it to, if that saves computing the first part of its next one."""
        return None

    def evict(self, pool: PagePool, limits: ResolvedConfig) -> list[int]:
        """If its cache is full, lets go of all its pages and returns them.

        It then gets new ones as any sequence does, so a page that others hold or can find is never rewritten. The old
        ones stay readable: whoever is given them next writes after this sequence's compaction.
        """
        if self.budget is None or self.computed < self.reach:
            return []
        self.publish(pool, limits.page_size)
        source, self.pages = self.pages, []
        pool.release(source, keep=limits.prefix_cache)
        self.drafted = 0
        self.evicted += self.budget.slots - self.budget.kept
        return source

    def release(self, pool: PagePool, page_size: int, *, keep: bool) -> None:
        """Gives up its pages, at its end or for an older sequence. With `keep`, the full ones stay to be found."""
        self.publish(pool, page_size)
        pool.release(self.pages, keep=keep)
        self.pages, self.computed, self.evicted, self.drafted = [], 0, 0, 0
