"""What each layer keeps in the cache, and how layers that differ share one pool. Host code: it imports no JAX."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Self

_MOST_GROUPS = 8  # about: each group has a page table of its own for every sequence


@dataclasses.dataclass(frozen=True)
class Spec:
    """How far back a layer reads its pages. That is all that the cache manager knows of it.

    A layer with a fixed-size state has a window of two. It keeps in each page its state after that page's last token,
    so a full page is a snapshot, and prefix reuse, preemption and beams treat it as they treat any other.
    """

    window: int | None = None  # counting the token itself

    def oldest(self, position: int) -> int:
        """The first position whose page the layer reads when it computes this one."""
        return 0 if self.window is None else max(0, position + 1 - self.window)


@dataclasses.dataclass(frozen=True)
class Groups:
    """A model's layers, in groups of one size whose members have the same spec.

    The first layers of all the groups share one array, the second layers another, and so on. So a page holds one
    group's keys and values, is the same size for any group, and can pass from a window to a full layer.
    """

    specs: tuple[Spec, ...]  # one for each group
    homes: tuple[tuple[int, int], ...]  # each layer's group, and its array

    @classmethod
    def of(cls, layers: Sequence[Spec]) -> Self:
        size = max(min(Counter(layers).values()), -(-len(layers) // _MOST_GROUPS))
        groups: dict[tuple[Spec, int], int] = {}
        homes, seen = [], Counter[Spec]()
        for spec in layers:
            number, array = divmod(seen[spec], size)
            homes.append((groups.setdefault((spec, number), len(groups)), array))
            seen[spec] += 1
        return cls(tuple(spec for spec, _ in groups), tuple(homes))

    @property
    def arrays(self) -> int:
        return 1 + max(array for _, array in self.homes)
