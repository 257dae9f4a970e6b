"""Who holds which page, and which pages hold a known prefix. Host code: it imports no JAX."""

import array
import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def page_name(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and, through `parent`, by all the tokens before them."""
    return hashlib.blake2b(parent + array.array("I", tokens).tobytes(), digest_size=20).digest()


class PagePool:
    """A reference-counted allocator with a prefix index.

    A page is in use (held at least once), evictable (not held, but still found under its name) or free.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._holders = [0] * num_pages
        self._free = list(reversed(range(num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def evictable(self) -> int:
        return len(self._evictable)

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The pages that hold the longest known run of `names`."""
        pages = []
        for name in names:
            if (page := self._by_name.get(name)) is None:
                break
            pages.append(page)
        return pages

    def acquire(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Holds `shared` and `count` more pages, and returns them all; or, if there is no room, does nothing."""
        if count > self.free + self.evictable - sum(page in self._evictable for page in shared):
            return None
        for page in shared:
            self._evictable.pop(page, None)
        pages = [*shared, *(self._take() for _ in range(count))]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, name: bytes) -> None:
        """Offers a page for reuse. Nobody may write to it again."""
        if name not in self._by_name:
            self._by_name[name] = page
            self._names[page] = name

    def release(self, pages: Sequence[int], *, keep: bool) -> None:
        """Lets go of one sequence's pages. With `keep`, published ones stay until their room is needed."""
        for page in reversed(pages):  # so that a prefix outlives its continuations
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if keep and page in self._names:
                self._evictable[page] = None
            else:
                self._forget(page)
                self._free.append(page)

    def discard(self, names: Iterable[bytes]) -> None:
        """Frees the pages under these names that nobody holds, rather than let them crowd out a prefix."""
        for page in map(self._by_name.get, names):
            if page is not None and page in self._evictable:
                del self._evictable[page]
                self._forget(page)
                self._free.append(page)

    def verify(self, held: Iterable[Sequence[int]]) -> None:
        """Raises AssertionError unless the pool is consistent, and `held` lists all that hold its pages."""
        holders = Counter(page for pages in held for page in pages)
        assert self._holders == [holders[page] for page in range(self.num_pages)], "a reference count is wrong"
        every_page = sorted([*holders, *self._free, *self._evictable])
        assert every_page == list(range(self.num_pages)), "a page is lost, or in two states"
        assert self._by_name == {name: page for page, name in self._names.items()}, "the index disagrees with itself"
        assert self._evictable.keys() <= self._names.keys() - set(self._free), "an evictable page has no name"
        assert self._names.keys().isdisjoint(self._free), "a free page can still be found"

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        page, _ = self._evictable.popitem(last=False)
        self._forget(page)
        return page

    def _forget(self, page: int) -> None:
        if (name := self._names.pop(page, None)) is not None:
            del self._by_name[name]
