"""What each layer keeps in the cache, and how layers that differ share pools. Host code: it imports no JAX."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

from samesay.errors import InputError

_MOST_GROUPS = 8  # about: each group has a page table of its own for every sequence
NOWHERE = 2**31 - 1  # a page that is in no pool, so that what is written there is dropped


@dataclasses.dataclass(frozen=True)
class Spec:
    """Which pages a layer reads, and what kind they are. That is all that the cache manager knows of it.

    A `recurrent` layer's page holds the inputs of its tokens, and once it is full, the state after them: a snapshot.
    The layer starts from the snapshot before its window, and writes only to the pages that it is given.

    With a `block`, only position 0 and the token's own aligned block of so many positions are read. An int4 or int3
    cache keeps those unrounded in such pages, beside the layer's others.
    """

    window: int | None = None  # counting the token itself
    page: Any = None  # a hashable `layers.Page`. None is for the config's keys and values.
    recurrent: bool = False
    block: int | None = None

    def oldest(self, position: int) -> int:
        """The first position that the layer reads when it computes this one, but for a block's position 0."""
        if self.block:
            return position - position % self.block
        return 0 if self.window is None else max(0, position + 1 - self.window)

    def first_place(self, position: int, page_size: int) -> int:
        """The place in its sequence of the first page that the layer reads when it computes this position."""
        return max(0, self.oldest(position) // page_size - self.recurrent)

    def held_places(self, length: int, page_size: int) -> list[int]:
        """The places of the pages that a sequence of this length needs, to go on."""
        places = range(self.first_place(length, page_size), -(-length // page_size))
        return [0, *places] if self.block and places.start else list(places)


def check_evictable(specs: Iterable[Spec]) -> None:
    """Refuses a `kv_budget` where a layer may use its pages outside `step.attend`: it would write over others'."""
    for page in (spec.page for spec in specs if spec.page is not None and not spec.recurrent):
        if not getattr(page, "evictable", False):
            raise InputError(
                f"kv_budget cannot be used with this model: its {type(page).__name__} pages are not evictable; "
                "leave it out"
            )


def pools_of(specs: Sequence[Spec]) -> tuple[int, ...]:
    """Each spec's pool. Those with one kind of page share one, and they are numbered as they come."""
    kinds = list(dict.fromkeys(spec.page for spec in specs))
    return tuple(kinds.index(spec.page) for spec in specs)


@dataclasses.dataclass(frozen=True)
class Groups:
    """A model's layers, in groups whose members have the same spec. Each group has a page table.

    In a pool, the first layers of all the groups share one array, the second layers another, and so on. So a page holds
    one group's part of some tokens, is the same size for any group, and can pass from a window to a full layer.
    """

    specs: tuple[Spec, ...]  # one for each group
    homes: tuple[tuple[int, int], ...]  # each layer's group, and its array
    recents: tuple[tuple[int, int] | None, ...] = ()  # the same for the unrounded pages of an int4 or int3 cache

    @classmethod
    def of(cls, layers: Sequence[Spec | int], recents: Sequence[Spec | None] = ()) -> Self:
        """Groups for an engine. A number stands for a layer that uses all the pages of that earlier one."""
        count = len(layers)
        seconds = [own + count if isinstance(own, int) else spec for own, spec in zip(layers, recents, strict=False)]
        owners = [spec for spec in (*layers, *seconds) if isinstance(spec, Spec)]
        sizes, firsts = dict[Any, int](), dict[Any, int]()
        for kind in dict.fromkeys(spec.page for spec in owners):
            own, firsts[kind] = [spec for spec in owners if spec.page == kind], sum(sizes.values())
            sizes[kind] = max(min(Counter(own).values()), -(-len(own) // _MOST_GROUPS))
        groups: dict[tuple[Spec, int], int] = {}
        homes: list[Any] = []
        seen = Counter[Spec]()
        for spec in (*layers, *seconds):
            if not isinstance(spec, Spec):
                homes.append(None if spec is None else homes[spec])
                continue
            number, array = divmod(seen[spec], sizes[spec.page])
            homes.append((groups.setdefault((spec, number), len(groups)), firsts[spec.page] + array))
            seen[spec] += 1
        return cls(tuple(spec for spec, _ in groups), tuple(homes[:count]), tuple(homes[count:]))

    @property
    def pools(self) -> tuple[int, ...]:
        """Each array's pool."""
        by_group = pools_of(self.specs)
        found = {array: by_group[group] for group, array in filter(None, (*self.homes, *self.recents))}
        return tuple(found[array] for array in range(len(found)))
