"""The one owner of the pool: it takes, shares, copies, compacts and frees pages. Host code: it imports no JAX.

Nobody writes to a page that another sequence holds or can find. A full page is published as soon as a step is planned
to fill it, since a step writes all its keys before it reads any. A page can be given away as soon as no later step
needs it, since the device does its work in order.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from samesay.cache.budget import Budget
from samesay.cache.pool import PagePool
from samesay.cache.spec import Spec
from samesay.serving.config import ResolvedConfig
from samesay.serving.scheduling.sequence import PageTable, Sequence


class Hit(NamedTuple):
    """What the pool already holds of a sequence."""

    tokens: int
    pages: list[dict[int, int]]  # to share, for each group
    tails: list[int]  # to copy, for each group, if the tokens end within a page


class Compaction(NamedTuple):
    """An eviction from a full cache, which moves what stays from the source pages to the target pages."""

    sequence: Sequence
    length: int
    budget: Budget
    source: list[list[int]]  # for each group
    target: list[list[int]]


class Changes(NamedTuple):
    """What the device must do before the next step."""

    moves: list[Compaction | dict[int, int]]  # in this order. A dict is copies: each target page's source.
    entries: dict[tuple[int, int, int], int]  # of the page tables, by group, slot and place


class CacheManager:
    def __init__(self, config: ResolvedConfig) -> None:
        self.config, self._size = config, config.page_size
        self.cached_tokens = self.evictions = 0
        self.forget()

    def forget(self) -> None:
        """Starts again, for when the cache's contents are gone. No sequence may be open."""
        self.pool = PagePool(self.config.num_pages * len(self.config.specs))
        self._changes, self._owed = Changes([], {}), 0

    def changes(self) -> Changes:
        """Hands over what has come up since the last call."""
        changes, self._changes = self._changes, Changes([], {})
        return changes

    def find(self, sequence: Sequence) -> Hit:
        """The longest prefix that need not be computed. A window needs only the pages at its end."""
        size, specs, named = self._size, self._specs(sequence), self.pool.named
        # Short of a budget, so that it cannot evict from pages that this same step has yet to fill.
        most = min(sequence.wanted, sequence.budget.slots - 1 if sequence.budget else sequence.wanted)
        start = count = sequence.table.computed // size if sequence.table else 0
        gaps: dict[Spec, int] = {}  # the last page that is missing
        for place in range(start, most // size):
            name = sequence.name((place + 1) * size, size)
            for group, spec in enumerate(specs):
                if (group, name) not in named:
                    gaps[spec] = place
            if not gaps or all(gap < spec.oldest((place + 1) * size) // size for spec, gap in gaps.items()):
                count = place + 1
            elif any(gap >= spec.oldest(most) // size for spec, gap in gaps.items()):
                break
        pages = [
            {x: named[group, sequence.names[x]] for x in range(max(start, spec.oldest(count * size) // size), count)}
            for group, spec in enumerate(specs)
        ]
        if sequence.forks and not sequence.table and 0 < most - count * size < size:
            name = sequence.name(most, size)
            if all((group, name) in named for group in range(len(specs))):
                return Hit(most, pages, [named[group, name] for group in range(len(specs))])
        return Hit(count * size, pages, [])

    def shortfall(self, sequence: Sequence, hit: Hit, leaving: Iterable[Sequence] = ()) -> int:
        """The pages that are lacking for a sequence to start, if these others were to give up theirs."""
        tables, holders = [other.table for other in leaving if other.table], self.pool.holders
        let_go = Counter(page for table in tables for page in _all(table.pages))
        freed = sum(holders[page] == count for page, count in let_go.items()) + sum(table.owed for table in tables)
        return self.need(sequence, hit, let_go) + self._owed - self.pool.available - freed

    def need(self, sequence: Sequence, hit: Hit, let_go: Counter[int] | None = None) -> int:
        """The pages that a sequence would take from the pool to compute all that it knows."""
        shared = sum(self.pool.holders[page] > (let_go[page] if let_go else 0) for page in _all(hit.pages))
        return self.config.peak(sequence.known, sequence.budget, sequence.known - hit.tokens) - shared

    def open(self, sequence: Sequence, hit: Hit) -> None:
        """Gives a page table to a sequence that has its slot, and for which there is no shortfall."""
        sequence.table = table = PageTable([{} for _ in hit.pages])
        self._adopt(sequence, table, hit)
        moves = self._changes.moves
        for group, source in enumerate(hit.tails):
            if not moves or not isinstance(copies := moves[-1], dict):
                moves.append(copies := {})
            copies[self._put(sequence, table, group, hit.tokens // self._size, self.pool.take())] = source
        self._review(sequence, table)

    def catch_up(self, sequence: Sequence) -> None:
        """Skips what others have computed since it last looked. That is how a request's samples share its prompt."""
        table = sequence.table
        if table and not table.evicted and (hit := self.find(sequence)).tokens > table.computed:
            self._adopt(sequence, table, hit)
            self._review(sequence, table)

    def extend(self, sequence: Sequence, end: int) -> int:
        """Counts positions up to `end` as computed, and gives them pages. It returns how far it got.

        That may be short of `end`, and is no further than before if the pool has no room.
        """
        table = sequence.table
        assert table is not None
        if end + sequence.unsure < table.ready:
            table.computed = end
            return end
        self._publish(sequence, table)
        self._slide(sequence, table)
        if budget := sequence.budget:
            if table.computed == table.evicted + budget.slots:
                self._evict(sequence, table, budget)
            end = min(end, table.evicted + budget.slots)
        if self._reach(sequence, table) >= end + sequence.unsure:
            self._allocate(sequence, table, end + sequence.unsure)
            table.computed = end
            self._publish(sequence, table)
        self._review(sequence, table)
        return table.computed

    def reserve(self, sequence: Sequence, end: int) -> int:
        """Gives pages to positions that only drafts may reach, as far as the pool has room. It returns how far."""
        table = sequence.table
        assert table is not None
        if end >= table.ready:
            self._allocate(sequence, table, end := min(end, self._reach(sequence, table)))
            self._review(sequence, table)
        return end

    def confirm(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        """Counts the drafts that were right. The others are rolled back by not being counted."""
        sequence.unsure -= drafts
        sequence.wanted += accepted
        if sequence.table:
            sequence.table.computed += accepted

    def close(self, sequence: Sequence) -> None:
        """Takes back a sequence's pages. The full ones stay to be found, and a fork's last one too."""
        table, size = sequence.table, self._size
        assert table is not None
        self._publish(sequence, table)
        if sequence.forks and table.computed == len(sequence.tokens) and table.computed % size:
            for group, pages in enumerate(table.pages):
                self.pool.publish(pages[table.computed // size], (group, sequence.name(table.computed, size)))
        # The last first, so that a prefix outlives its continuations.
        by_place = sorted((entry for pages in table.pages for entry in pages.items()), reverse=True)
        self._release(sequence, (page for _, page in by_place))
        self._owed -= table.owed
        sequence.table = None

    def discard_tail(self, sequence: Sequence) -> None:
        """Frees the part-full page that a fork has left, rather than let it crowd out a prefix."""
        if len(sequence.tokens) % self._size:
            name = sequence.name(len(sequence.tokens), self._size)
            found = (self.pool.named.get((group, name)) for group in range(len(self.config.specs)))
            self.pool.release([self.pool.share(page) for page in found if page is not None], keep=False)

    def verify(self, sequences: Iterable[Sequence]) -> None:
        """Raises AssertionError unless these are all the sequences that hold pages, and no page is lost."""
        tables = [sequence.table for sequence in sequences if sequence.table]
        self.pool.verify(page for table in tables for page in _all(table.pages))
        assert self._owed == sum(table.owed for table in tables), "pages are promised to nobody"

    def _specs(self, sequence: Sequence) -> tuple[Spec, ...]:
        """A budget moves a sequence's slots about, so its windows keep all their pages."""
        return (Spec(),) * len(self.config.specs) if sequence.budget else self.config.specs

    def _put(self, sequence: Sequence, table: PageTable, group: int, place: int, page: int) -> int:
        table.pages[group][place] = self._changes.entries[group, sequence.slot, place] = page
        return page

    def _release(self, sequence: Sequence, pages: Iterable[int]) -> None:
        self.pool.release(pages, keep=self.config.prefix_cache or sequence.forks)

    def _adopt(self, sequence: Sequence, table: PageTable, hit: Hit) -> None:
        for group, pages in enumerate(hit.pages):
            own = table.pages[group]  # its last pages are part-full, or were reserved for drafts
            self._release(sequence, [own.pop(place) for place in list(own) if place >= table.computed // self._size])
            for place, page in pages.items():
                self._put(sequence, table, group, place, self.pool.share(page))
        self.cached_tokens += hit.tokens - table.computed
        table.computed, table.published = hit.tokens, hit.tokens // self._size
        self._slide(sequence, table)

    def _publish(self, sequence: Sequence, table: PageTable) -> None:
        """A page that ends in a pending token has no name yet, and waits for the next call."""
        full = 0 if table.evicted else min(table.computed, len(sequence.tokens)) // self._size
        for place in range(table.published, full):
            name, table.published = sequence.name((place + 1) * self._size, self._size), place + 1
            for group, pages in enumerate(table.pages):
                if place in pages:
                    self.pool.publish(pages[place], (group, name))

    def _slide(self, sequence: Sequence, table: PageTable) -> None:
        """Gives back the pages that no later position reads."""
        for spec, pages in zip(self._specs(sequence), table.pages, strict=True):
            behind = itertools.takewhile((spec.oldest(table.computed) // self._size).__gt__, pages)
            self._release(sequence, [pages.pop(place) for place in list(behind)])

    def _housed(self, table: PageTable) -> int:
        """The place of the first page that it lacks, which is the same in every group."""
        return next(reversed(table.pages[0]), (table.computed - table.evicted) // self._size - 1) + 1

    def _reach(self, sequence: Sequence, table: PageTable) -> int:
        """The position up to which it could have pages now."""
        slots = (self._housed(table) + self.pool.available // len(table.pages)) * self._size
        return table.evicted + min(slots, sequence.budget.slots if sequence.budget else slots)

    def _allocate(self, sequence: Sequence, table: PageTable, end: int) -> None:
        for place in range(self._housed(table), self.config.pages_for(end - table.evicted)):
            for group in range(len(table.pages)):
                self._put(sequence, table, group, place, self.pool.take())

    def _review(self, sequence: Sequence, table: PageTable) -> None:
        """Works out when it next needs attention, and how many pages must be left for it."""
        slots, budget, known = self._housed(table) * self._size, sequence.budget, sequence.known
        ready = table.evicted + min(slots, budget.slots if budget else slots)
        table.ready = ready if table.evicted else min(ready, (table.published + 1) * self._size)
        gap, held = known - table.computed, sum(map(len, table.pages))
        owed = max(0, self.config.peak(known - table.evicted, budget, gap) - held) if known > ready else 0
        self._owed, table.owed = self._owed + owed - table.owed, owed

    def _evict(self, sequence: Sequence, table: PageTable, budget: Budget) -> None:
        """Compacts a full cache in place, but for pages that others may want. With no room for that, does nothing."""
        pool, kept = self.pool, self.config.pages_for(budget.kept)
        source = [list(pages.values()) for pages in table.pages]
        public = [page for pages in source for page in pages[:kept] if not pool.is_private(page)]
        spared = {page for page in public if len(public) <= pool.available or pool.holders[page] > 1}
        if len(spared) > pool.available:
            return
        target = [[pool.take() if page in spared else page for page in pages[:kept]] for pages in source]
        table.pages = [{} for _ in source]
        for group, pages in enumerate(target):
            for place, page in enumerate(pages):
                pool.withdraw(self._put(sequence, table, group, place, page))
        for old, new in zip(source, target, strict=True):
            self._release(sequence, [page for page, to in itertools.zip_longest(old, new) if page != to][::-1])
        self._changes.moves.append(Compaction(sequence, table.computed, budget, source, target))
        table.evicted += budget.slots - budget.kept
        self.evictions += 1


def _all(pages: list[dict[int, int]]) -> Iterable[int]:
    return itertools.chain.from_iterable(own.values() for own in pages)
