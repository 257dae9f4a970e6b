"""The one owner of the pools: it takes, shares, copies, compacts and frees pages. Host code: it imports no JAX.

Nobody writes to a page that another sequence holds or can find. A full page is published as soon as a step is planned
to fill it, since a step writes all its keys before it reads any. A page can be given away as soon as no later step
needs it, since the device does its work in order.

Each kind of page has a pool. Those of recurrent layers are large, so a sequence has them only where a step ends, and
for snapshots if there are some to spare.

The unrounded pages of an int4 or int3 cache are given back block by block, but for the first, which holds position 0.
If the pool has lost that page of a prefix, a sequence computes it again, and then skips the rest.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from samesay.cache.budget import Budget
from samesay.cache.pool import PagePool
from samesay.cache.spec import NOWHERE, pools_of
from samesay.serving.config import ResolvedConfig
from samesay.serving.scheduling.sequence import PageTable, Sequence


class Hit(NamedTuple):
    """What the pool already holds of a sequence."""

    tokens: int
    pages: list[dict[int, int]]  # to share, for each group
    tails: list[int]  # to copy, for each group, if the tokens end within a page
    branch: int = 0  # the pages that it would have, were it not for the states that are missing
    lacks_first: bool = False  # it would have more, were it not for a first page that is missing


class Compaction(NamedTuple):
    """An eviction from a full cache, which moves what stays from the source pages to the target pages."""

    sequence: Sequence
    length: int
    budget: Budget
    source: list[list[int]]  # for each group
    target: list[list[int]]  # NOWHERE in a place that needs no page


class Changes(NamedTuple):
    """What the device must do before the next step."""

    moves: list[Compaction | dict[tuple[int, int], int]]  # in order. A dict is copies: sources, by pool and target.
    entries: dict[tuple[int, int, int], int]  # of the page tables, by group, slot and place. -1 leaves a page out.


class CacheManager:
    def __init__(self, config: ResolvedConfig) -> None:
        self.config, self._size = config, config.page_size
        self.cached_tokens = self.evictions = 0
        self._homes = pools_of(config.specs)
        self._recurrent = [group for group, spec in enumerate(config.specs) if spec.recurrent]
        self._blocked = [group for group, spec in enumerate(config.specs) if spec.block]
        self._between = max(1, config.snapshot_tokens // config.page_size)  # the fewest pages between fixed snapshots
        self._weights = [config.pool_pages[0] / pages for pages in config.pool_pages]
        self.forget()

    def forget(self) -> None:
        """Starts again, for when the cache's contents are gone. No sequence may be open."""
        self.pools = [PagePool(pages) for pages in self.config.pool_pages]
        self._pools = [self.pools[home] for home in self._homes]  # each group's
        self._changes, self._owed = Changes([], {}), [0] * len(self.pools)
        self._coming: dict[bytes, Sequence] = {}  # the snapshots that the step being planned makes, by name

    def changes(self) -> Changes:
        """Hands over what has come up since the last call."""
        for sequence in self._coming.values():
            if sequence.table:
                self._publish_states(sequence, sequence.table)
        changes, self._changes, self._coming = self._changes, Changes([], {}), {}
        return changes

    def find(self, sequence: Sequence) -> Hit:
        """The longest prefix that need not be computed. A window or a state needs only the pages at its end."""
        size, specs = self._size, self.config.specs_under(sequence.budget)
        named = [pool.named for pool in self._pools]
        # Short of a budget, so that it cannot evict from pages that this same step has yet to fill.
        most = min(sequence.wanted, sequence.budget.slots - 1 if sequence.budget else sequence.wanted)
        start = count = branch = sequence.table.computed // size if sequence.table else 0
        gaps: dict[int, int] = {}  # each group's last page that is missing
        for place in range(start, most // size):
            name = sequence.name((place + 1) * size, size)
            for group, own in enumerate(named):
                if (group, name) not in own:
                    gaps[group] = place
            lacking = [x for x, gap in gaps.items() if gap >= specs[x].first_place((place + 1) * size, size)]
            if all(specs[x].recurrent for x in lacking):
                count, branch = count if lacking else place + 1, place + 1
            elif any(gap >= specs[x].first_place(most, size) for x, gap in gaps.items()):
                break
        firsts = [max(start, spec.first_place(count * size, size)) for spec in specs]
        pages = [
            {x: own[group, sequence.names[x]] for x in range(firsts[group], count)} for group, own in enumerate(named)
        ]
        for group in self._blocked if count and not start else ():
            if (first := named[group].get((group, sequence.names[0]))) is None:
                return Hit(0, [{} for _ in pages], [], lacks_first=True)
            pages[group] = {0: first} | pages[group]
        if sequence.forks and not sequence.table and 0 < most - count * size < size:
            name = sequence.name(most, size)
            if all((group, name) in own for group, own in enumerate(named)):
                return Hit(most, pages, [own[group, name] for group, own in enumerate(named)])
        return Hit(count * size, pages, [], branch)

    def shortfall(self, sequence: Sequence, hit: Hit, leaving: Iterable[Sequence] = ()) -> float:
        """What is lacking for a sequence to start, if these others were to give up their pages. See `need`."""
        tables, lacking = [other.table for other in leaving if other.table], []
        for number, pool in enumerate(self.pools):
            let_go = Counter(page for table in tables for page in self._of_pool(table.pages, number))
            freed = sum(pool.holders[page] == count for page, count in let_go.items())
            spare = pool.available + freed + sum(table.owed[number] for table in tables) - self._owed[number]
            lacking.append((self._need(sequence, hit, number, let_go) - spare) * self._weights[number])
        return max(lacking)

    def need(self, sequence: Sequence, hit: Hit) -> float:
        """The largest share of a pool that a sequence would take for all that it knows, in pages of the first."""
        return max(self._need(sequence, hit, number) * weight for number, weight in enumerate(self._weights))

    def open(self, sequence: Sequence, hit: Hit) -> None:
        """Gives a page table to a sequence that has its slot, and for which there is no shortfall."""
        last = sequence.wanted // self._size - 1  # which the same prompt would start from
        sequence.table = table = PageTable([{} for _ in hit.pages], owed=[0] * len(self.pools), snapshots=[last])
        self._adopt(sequence, table, hit)
        moves = self._changes.moves
        for group, source in enumerate(hit.tails):
            if not moves or not isinstance(copies := moves[-1], dict):
                moves.append(copies := {})
            copies[self._homes[group], self._take(sequence, table, group, hit.tokens // self._size)] = source
        self._review(sequence, table)

    def catch_up(self, sequence: Sequence) -> int:
        """Skips what others have computed since it last looked. That is how a request's samples share its prompt.

        It returns how far the sequence should go in this step: nowhere, if it can skip further after it.
        """
        table = sequence.table
        if not table or table.evicted:
            return sequence.known
        if (hit := self.find(sequence)).tokens > table.computed:
            self._adopt(sequence, table, hit)
            self._review(sequence, table)
        if hit.lacks_first:
            return self._size
        ahead = sequence.names[table.computed // self._size : hit.branch] if self._coming else ()
        return table.computed if any(name in self._coming for name in ahead) else sequence.known

    def extend(self, sequence: Sequence, end: int) -> int:
        """Counts positions up to `end` as computed, and gives them pages. It returns how far it got.

        That may be short of `end`, and is no further than before if a pool has no room.
        """
        table = sequence.table
        assert table is not None
        if end + sequence.unsure < table.ready:
            table.computed = end
            return end
        self._publish(sequence, table)
        self._publish_states(sequence, table)
        self._slide(sequence, table)
        if budget := sequence.budget:
            if table.computed == table.evicted + budget.slots:
                self._evict(sequence, table, budget)
            end = min(end, table.evicted + budget.slots)
        if self._reach(sequence, table, firsts := self._firsts(sequence, table, end)) >= end + sequence.unsure:
            self._allocate(sequence, table, firsts, end + sequence.unsure)
            start, table.computed = table.computed, end
            self._publish(sequence, table)
            for place in table.pages[self._recurrent[0]] if self._recurrent else ():
                if start // self._size <= place < self._full(sequence, table):
                    self._coming[sequence.names[place]] = sequence
        self._review(sequence, table)
        return table.computed

    def reserve(self, sequence: Sequence, end: int) -> int:
        """Gives pages to positions that only drafts may reach, as far as the pools have room. It returns how far."""
        table = sequence.table
        assert table is not None
        if end >= table.ready:
            firsts = self._housed(table)
            self._allocate(sequence, table, firsts, end := min(end, self._reach(sequence, table, firsts)))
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
        self._publish_states(sequence, table)
        if sequence.forks and table.computed == len(sequence.tokens) and table.computed % size:
            for group, pages in enumerate(table.pages):
                self._pools[group].publish(pages[table.computed // size], (group, sequence.name(table.computed, size)))
        for pool, groups in zip(self.pools, self.config.pools, strict=True):
            # The last first, so that a prefix outlives its continuations; but a state stands by itself.
            by_place = sorted(entry for group in groups for entry in table.pages[group].items())
            order = by_place if groups[0] in self._recurrent else reversed(by_place)
            pool.release((page for _, page in order), keep=self._keeps(sequence))
        self._owed = [all_ - own for all_, own in zip(self._owed, table.owed, strict=True)]
        sequence.table = None

    def discard_tail(self, sequence: Sequence) -> None:
        """Frees the part-full page that a fork has left, rather than let it crowd out a prefix."""
        if len(sequence.tokens) % self._size:
            name = sequence.name(len(sequence.tokens), self._size)
            for group, pool in enumerate(self._pools):
                if (page := pool.named.get((group, name))) is not None:
                    pool.release([pool.share(page)], keep=False)

    def verify(self, sequences: Iterable[Sequence]) -> None:
        """Raises AssertionError unless these are all the sequences that hold pages, and no page is lost."""
        tables = [sequence.table for sequence in sequences if sequence.table]
        for number, pool in enumerate(self.pools):
            pool.verify(page for table in tables for page in self._of_pool(table.pages, number))
            assert self._owed[number] == sum(table.owed[number] for table in tables), "pages are promised to nobody"

    def _of_pool(self, pages: list[dict[int, int]], pool: int) -> Iterable[int]:
        return itertools.chain.from_iterable(pages[group].values() for group in self.config.pools[pool])

    def _need(self, sequence: Sequence, hit: Hit, pool: int, let_go: Counter[int] | None = None) -> int:
        holders = self.pools[pool].holders
        shared = sum(holders[page] > (let_go[page] if let_go else 0) for page in self._of_pool(hit.pages, pool))
        return self.config.peaks(sequence.known, sequence.budget, sequence.known - hit.tokens)[pool] - shared

    def _put(self, sequence: Sequence, table: PageTable, group: int, place: int, page: int) -> int:
        table.pages[group][place] = self._changes.entries[group, sequence.slot, place] = page
        return page

    def _take(self, sequence: Sequence, table: PageTable, group: int, place: int) -> int:
        return self._put(sequence, table, group, place, self._pools[group].take())

    def _keeps(self, sequence: Sequence) -> bool:
        return self.config.prefix_cache or sequence.forks

    def _is_snapshot(self, table: PageTable, place: int) -> bool:
        """Whether the state after this page is worth keeping for reuse."""
        steps, rest = divmod(place + 1, self._between)
        # Ever further apart, or one long prompt would fill the pool.
        is_fixed = not rest and steps // (steps & -steps) in (1, 3)
        return place in table.snapshots or (self.config.prefix_cache and is_fixed)

    def _adopt(self, sequence: Sequence, table: PageTable, hit: Hit) -> None:
        for group, (pool, pages) in enumerate(zip(self._pools, hit.pages, strict=True)):
            own = table.pages[group]  # its last pages are part-full, or were reserved for drafts
            last = [own.pop(place) for place in list(own) if place >= table.computed // self._size]
            pool.release(last, keep=self._keeps(sequence))
            for place, page in pages.items():
                self._put(sequence, table, group, place, pool.share(page))
        self.cached_tokens += hit.tokens - table.computed
        table.computed, table.published = hit.tokens, hit.tokens // self._size
        table.snapshots = [*table.snapshots, table.published - 1, hit.branch - 1]
        for group in self._recurrent if hit.branch else ():
            # Or under load, the snapshots that each request leaves would push out the one that they all start from.
            pool, name = self._pools[group], (group, sequence.names[hit.branch - 1])
            if hit.branch > table.published or name in pool.favoured:
                pool.favour(name)
        self._slide(sequence, table)

    def _publish(self, sequence: Sequence, table: PageTable) -> None:
        """A page that ends in a pending token has no name yet, and waits for the next call."""
        for place in range(table.published, self._full(sequence, table)):
            name, table.published = sequence.name((place + 1) * self._size, self._size), place + 1
            for group, pages in enumerate(table.pages):
                if place in pages and group not in self._recurrent:
                    self._pools[group].publish(pages[place], (group, name))

    def _publish_states(self, sequence: Sequence, table: PageTable) -> None:
        """Offers the snapshots that earlier steps make. One cannot be read in the step that makes it."""
        for group in self._recurrent:
            for place, page in table.pages[group].items():
                if place < self._full(sequence, table):
                    self._pools[group].publish(page, (group, sequence.name((place + 1) * self._size, self._size)))

    def _full(self, sequence: Sequence, table: PageTable) -> int:
        """How many of its pages can be named."""
        return 0 if table.evicted else min(table.computed, len(sequence.tokens)) // self._size

    def _slide(self, sequence: Sequence, table: PageTable) -> None:
        """Gives back the pages that no later position reads."""
        for group, spec in enumerate(self.config.specs_under(sequence.budget)):
            pool, pages = self._pools[group], table.pages[group]
            first = spec.first_place(table.computed - self._evicted(table, group), self._size)
            for place in list(itertools.takewhile(first.__gt__, pages))[bool(spec.block) :]:
                is_useful = not spec.recurrent or sequence.forks or self._is_snapshot(table, place)
                pool.release([pages.pop(place)], keep=self._keeps(sequence) and is_useful)

    def _evicted(self, table: PageTable, group: int) -> int:
        return 0 if group in self._recurrent else table.evicted

    def _housed(self, table: PageTable) -> list[int]:
        """The place of the first page that each group lacks."""
        return [
            max(next(reversed(pages), -1) + 1, (table.computed - self._evicted(table, group)) // self._size)
            for group, pages in enumerate(table.pages)
        ]

    def _firsts(self, sequence: Sequence, table: PageTable, end: int) -> list[int]:
        """The place of each group's first new page, for a step to `end`. A state needs none for the step's middle."""
        firsts, specs = self._housed(table), self.config.specs_under(sequence.budget)
        for group in self._recurrent:
            firsts[group] = max(firsts[group], specs[group].first_place(end, self._size))
        return firsts

    def _reach(self, sequence: Sequence, table: PageTable, firsts: list[int]) -> int:
        """The position up to which it could have pages now."""
        ends = [
            self._evicted(table, groups[0]) + (firsts[groups[0]] + pool.available // len(groups)) * self._size
            for pool, groups in zip(self.pools, self.config.pools, strict=True)
        ]
        return min(ends) if sequence.budget is None else min(*ends, table.evicted + sequence.budget.slots)

    def _allocate(self, sequence: Sequence, table: PageTable, firsts: list[int], end: int) -> None:
        for number, (pool, groups) in enumerate(zip(self.pools, self.config.pools, strict=True)):
            places = range(firsts[groups[0]], self.config.pages_for(end - self._evicted(table, groups[0])))
            for place in range(self._housed(table)[groups[0]], places.start) if groups[0] in self._recurrent else ():
                spare = pool.available - len(groups) * (len(places) + 1) - self._owed[number] + table.owed[number]
                for group in groups:
                    if spare >= 0 and not table.evicted and self._is_snapshot(table, place):
                        self._take(sequence, table, group, place)
                    else:
                        self._changes.entries[group, sequence.slot, place] = -1
            for place, group in itertools.product(places, groups):
                self._take(sequence, table, group, place)

    def _review(self, sequence: Sequence, table: PageTable) -> None:
        """Works out when it next needs attention, and how many pages must be left for it."""
        budget, known, housed = sequence.budget, sequence.known, self._housed(table)
        ready = min(self._evicted(table, group) + place * self._size for group, place in enumerate(housed))
        ready = min(ready, table.evicted + budget.slots) if budget else ready
        table.ready = ready if table.evicted else min(ready, (table.published + 1) * self._size)
        owed = [0] * len(self.pools)
        if known > ready:
            peaks = self.config.peaks(known, budget, known - table.computed)
            held = [sum(len(table.pages[group]) for group in groups) for groups in self.config.pools]
            owed = [max(0, peak - own) for peak, own in zip(peaks, held, strict=True)]
        self._owed = [all_ + new - old for all_, new, old in zip(self._owed, owed, table.owed, strict=True)]
        table.owed = owed

    def _evict(self, sequence: Sequence, table: PageTable, budget: Budget) -> None:
        """Compacts a full cache in place, but for pages that others may want. With no room for that, does nothing."""
        source = [list(pages.values()) for pages in table.pages]
        staying: dict[int, dict[int, int | None]] = {}  # by group and place. A group with a block may have too few.
        for group, spec in enumerate(self.config.specs_under(budget)):
            if not spec.recurrent:
                places = spec.held_places(budget.kept, self._size)
                staying[group] = dict(itertools.zip_longest(places, source[group][: len(places)]))
        spared = []
        for pool, groups in zip(self.pools, self.config.pools, strict=True):
            own = [page for group in groups for page in staying.get(group, {}).values()]
            public, room = (
                [x for x in own if x is not None and not pool.is_private(x)],
                pool.available - own.count(None),
            )
            spared.append({page for page in public if len(public) <= room or pool.holders[page] > 1})
            if len(spared[-1]) > room:
                return
        target: list[list[int]] = [[] for _ in source]
        for group, pages in staying.items():
            pool, table.pages[group] = self._pools[group], {}
            for place, page in pages.items():
                taken = pool.take() if page is None or page in spared[self._homes[group]] else page
                pool.withdraw(self._put(sequence, table, group, place, taken))
            target[group] = [table.pages[group].get(x, NOWHERE) for x in range(self.config.pages_for(budget.kept))]
        for group in staying:
            kept = set(target[group])
            self._pools[group].release(
                (x for x in reversed(source[group]) if x not in kept), keep=self._keeps(sequence)
            )
        self._changes.moves.append(Compaction(sequence, table.computed, budget, source, target))
        table.evicted += budget.slots - budget.kept
        self.evictions += 1
