"""Runs a draft head, and keeps for it the features of every token that the target computes."""

import numpy as np
from jaxtyping import Array

from samesay.cache.spec import pools_of
from samesay.decode.features import FEATURE_TYPE, Features, Tapped, keeper_of
from samesay.model.heads import Head
from samesay.serving.config import ResolvedConfig
from samesay.serving.device import programs
from samesay.serving.device.launcher import Replica
from samesay.serving.device.runner import Runner, Watcher


class HeadRunner(Runner):
    def __init__(self, head: Head, config: ResolvedConfig, target: Runner, group: int, replica: Replica) -> None:
        """`group` is the group of the target's layers whose page table also locates the features."""
        pages = target.config.pool_pages[pools_of(target.config.specs)[group]]
        self._target, self._group, self._shape = target, group, (pages, config.page_size, head.config.hidden)
        self._pages: Array | None = None
        super().__init__(head, config, None, replica)
        target.watcher = Watcher(programs.TappedLogits(head.taps, keeper_of(target.model)), self._keep)

    @property
    def cache_bytes(self) -> int:
        return super().cache_bytes + (0 if self._pages is None else self._pages.nbytes * self.model.division.devices)

    def release_cache(self) -> None:
        super().release_cache()
        self._pages = None

    def _features(self) -> Features:
        return Features(self._own_pages(), self._target.page_tables, self._group)

    def _own_pages(self) -> Array:
        if self._pages is None:
            self._pages = self.launcher.place(np.zeros(self._shape, FEATURE_TYPE))
        return self._pages

    def _keep(self, tapped: Tapped) -> None:
        pages, self._pages = self._own_pages(), None  # they are donated
        variant = tapped.values.shape, tapped.ragged.lengths.shape
        self._pages = self.launcher.start(programs.keep, pages, None, tapped, model=self._plain, variant=variant).owned
