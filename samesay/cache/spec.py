"""What each layer keeps in the cache, and how layers that differ share pools. Host code: it imports no JAX."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

from samesay.errors import InputError

_MOST_GROUPS = 8  # about: each group has a page table of its own for every sequence


@dataclasses.dataclass(frozen=True)
class Spec:
    """Which pages a layer reads, and what kind they are. That is all that the cache manager knows of it.

    A `recurrent` layer's page holds the inputs of its tokens, and once it is full, the state after them: a snapshot.
    The layer starts from the snapshot before its window, and writes only to the pages that it is given.
    """

    window: int | None = None  # counting the token itself
    page: Any = None  # a hashable `layers.Page`. None is for the config's keys and values.
    recurrent: bool = False

    def oldest(self, position: int) -> int:
        """The first position that the layer reads when it computes this one."""
        return 0 if self.window is None else max(0, position + 1 - self.window)

    def first_place(self, position: int, page_size: int) -> int:
        """The place in its sequence of the first page that the layer reads when it computes this position."""
        return max(0, self.oldest(position) // page_size - self.recurrent)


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

    @classmethod
    def of(cls, layers: Sequence[Spec | int]) -> Self:
        """Groups for an engine. A number stands for a layer that uses the pages of that earlier one."""
        owners = [spec for spec in layers if isinstance(spec, Spec)]
        sizes, firsts = dict[Any, int](), dict[Any, int]()
        for kind in dict.fromkeys(spec.page for spec in owners):
            own, firsts[kind] = [spec for spec in owners if spec.page == kind], sum(sizes.values())
            sizes[kind] = max(min(Counter(own).values()), -(-len(own) // _MOST_GROUPS))
        groups: dict[tuple[Spec, int], int] = {}
        homes: list[tuple[int, int]] = []
        seen = Counter[Spec]()
        for spec in layers:
            if isinstance(spec, int):
                homes.append(homes[spec])
                continue
            number, array = divmod(seen[spec], sizes[spec.page])
            homes.append((groups.setdefault((spec, number), len(groups)), firsts[spec.page] + array))
            seen[spec] += 1
        return cls(tuple(spec for spec, _ in groups), tuple(homes))

    @property
    def arrays(self) -> int:
        return 1 + max(array for _, array in self.homes)

    @property
    def pools(self) -> tuple[int, ...]:
        """Each array's pool."""
        by_group = pools_of(self.specs)
        found = {array: by_group[group] for group, array in self.homes}
        return tuple(found[array] for array in range(self.arrays))
