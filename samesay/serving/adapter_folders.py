"""Lets the library's requests name an adapter by its folder. A server never opens a path that a request names."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path

from samesay import storage
from samesay.errors import InputError
from samesay.model.lora.adapter import Adapter
from samesay.model.lora.peft_format import CONFIG, WEIGHTS
from samesay.serving.core import Core
from samesay.serving.execution.weights import WeightsVersion

_MOST_KEPT = 4  # unless one call needs more


class AdapterFolders:
    def __init__(self, core: Core) -> None:
        self._core, self._lock = core, threading.Lock()
        self._stamps: dict[str, object] = {}  # of the folders that are loaded, with the most recently used last

    def set(self, name: str, adapter: Adapter | None) -> None:
        """Gives an adapter a name, which stays until the user takes it out."""
        if not isinstance(name, str) or not name:
            raise InputError(f"an adapter's name must be a string of one character or more, but is {name!r:.80}")
        with self._lock:
            self._core.change(lambda weights: weights.with_adapters({name: adapter}))
            self._stamps.pop(name, None)

    def weights_for(self, adapters: Iterable[str | None]) -> WeightsVersion:
        """A version with each of these adapters that is a folder, as its files are now."""
        if not (names := dict.fromkeys(filter(None, adapters))):
            return self._core.weights
        with self._lock:
            weights = self._core.weights
            if url := next((name for name in names if name not in weights.adapters and storage.as_url(name)), None):
                raise InputError(f"a request cannot open the URL {url}; give it a name with load_adapter first")
            folders = (name for name in names if name in self._stamps or name not in weights.adapters)
            wanted = {name: _stamp(name) for name in folders if os.path.isdir(os.path.expanduser(name))}
            others = [name for name in self._stamps if name not in names]
            changes: dict[str, Adapter | None] = {
                name: Adapter.load(name) for name, stamp in wanted.items() if stamp != self._stamps.get(name)
            }
            if changes:
                changes |= dict.fromkeys(others[: max(0, len(others) + len(wanted) - _MOST_KEPT)])
                weights = self._core.change(lambda weights: weights.with_adapters(changes))
            self._stamps = {name: x for name, x in self._stamps.items() if name not in wanted | changes} | wanted
            return weights


def _stamp(folder: str) -> object:
    paths = [Path(os.path.expanduser(folder), name) for name in (CONFIG, WEIGHTS)]
    return [(x.st_ino, x.st_size, x.st_mtime_ns) for x in (path.stat() for path in paths if path.exists())]
