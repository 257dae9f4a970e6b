"""Who holds which page, and which pages hold a known prefix. Host code: it imports no JAX."""

import array
import hashlib
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence

_PAGES_A_FAVOUR = 8  # so that names which nobody asks for again hold little of a pool


def page_name(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and, through `parent`, by all the tokens before them."""
    return hashlib.blake2b(parent + array.array("I", tokens).tobytes(), digest_size=20).digest()


class PagePool:
    """A reference-counted allocator with a prefix index.

    A page is in use (held at least once), cached (not held, but still found under its name) or free.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.holders = [0] * num_pages
        self.named: dict[Hashable, int] = {}
        self._free = list(reversed(range(num_pages)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._names: dict[int, Hashable] = {}
        self.favoured: OrderedDict[Hashable, None] = OrderedDict()  # names, the latest last

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        """How many pages can be taken: the free ones and the cached ones."""
        return len(self._free) + len(self._cached)

    def is_private(self, page: int) -> bool:
        """Whether its holder may rewrite it, since nobody else holds it or can find it."""
        return self.holders[page] == 1 and page not in self._names

    def take(self) -> int:
        """Holds a free page, or else the cached one that has lain longest. Favoured ones go last."""
        if self._free:
            page = self._free.pop()
        else:
            page = next((x for x in self._cached if self._names[x] not in self.favoured), next(iter(self._cached)))
            del self._cached[page]
        self.withdraw(page)
        self.holders[page] = 1
        return page

    def share(self, page: int) -> int:
        """Holds a page that was found by its name."""
        self._cached.pop(page, None)
        self.holders[page] += 1
        return page

    def publish(self, page: int, name: Hashable) -> None:
        """Offers a page for reuse. Nobody may write to it again."""
        if name not in self.named:
            self.named[name], self._names[page] = page, name

    def favour(self, name: Hashable) -> None:
        """Has the page of this name, now or later, outlast other cached ones. Only the latest few names count."""
        self.favoured[name] = None
        self.favoured.move_to_end(name)
        if len(self.favoured) > max(2, self.num_pages // _PAGES_A_FAVOUR):
            self.favoured.popitem(last=False)

    def withdraw(self, page: int) -> None:
        """Undoes `publish`."""
        if page in self._names:
            del self.named[self._names.pop(page)]

    def release(self, pages: Iterable[int], *, keep: bool) -> None:
        """Lets go of pages. With `keep`, published ones stay until their room is needed, the last of them longest."""
        for page in pages:
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            if keep and page in self._names:
                self._cached[page] = None
            else:
                self.withdraw(page)
                self._free.append(page)

    def verify(self, held: Iterable[int]) -> None:
        """Raises AssertionError unless the pool is consistent, and `held` has each page once for each holder."""
        holders = Counter(held)
        assert self.holders == [holders[page] for page in range(self.num_pages)], "a reference count is wrong"
        every_page = sorted([*holders, *self._free, *self._cached])
        assert every_page == list(range(self.num_pages)), "a page is lost, or in two states"
        assert self.named == {name: page for page, name in self._names.items()}, "the index disagrees with itself"
        assert self._cached.keys() <= self._names.keys(), "a cached page has no name"
        assert self._names.keys().isdisjoint(self._free), "a free page can still be found"
