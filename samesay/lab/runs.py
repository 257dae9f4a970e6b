"""A fine-tuning run's folder: what the run is of, and its checkpoints. docs/training.md describes the format."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from samesay import storage
from samesay.errors import CheckpointError, InputError
from samesay.model.adapter import WEIGHTS
from samesay.model.fields import Fields
from samesay.model.stored import check_orbax_path
from samesay.serving.records import differences

VERSION = 1
_RUN, _CHECKPOINTS = "run.json", "checkpoints"


class Run:
    """`earlier` is what an earlier run in the folder was of, by section; empty if none has anything to lose."""

    def __init__(self, out: str | os.PathLike[str], defaults: Mapping[str, Any]) -> None:
        self._defaults = defaults  # of the settings, for messages
        self.folder = check_orbax_path(out)
        self.earlier: Mapping[str, Any] = {}
        self._stack = contextlib.ExitStack()
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            self._stack.callback(os.close, lock := os.open(self.folder, os.O_RDONLY))
        try:
            self._lock(lock)
            self._read()
        except BaseException:
            self.close()
            raise

    def check(self, sections: Mapping[str, Any]) -> None:
        given = json.loads(json.dumps(sections)) if self.earlier else {}
        found = [
            differences({**self._defaults, **self.earlier[name]}, {**self._defaults, **given[name]}) for name in given
        ]
        if any(found):
            raise InputError(
                f"{self.folder} is from another run: {'; '.join(filter(None, found))}. Choose a new folder"
            )

    def begin(self, sections: Mapping[str, Any], state: Any) -> tuple[int, Any]:
        """The step to go on from, and the state there."""
        import orbax.checkpoint as ocp  # slow to import

        self.check(sections)
        with self._writing():
            if not self.earlier:
                (scratch := self.folder / f"{_RUN}.new").write_text(
                    json.dumps({"version": VERSION, **sections}, indent=1)
                )
                scratch.replace(self.folder / _RUN)
            options = ocp.CheckpointManagerOptions(
                max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
            )
            self._manager = self._stack.enter_context(
                ocp.CheckpointManager(self.folder / _CHECKPOINTS, options=options)
            )
        if (step := self._manager.latest_step()) is None:
            return 0, state
        try:
            stored = self._manager.restore(step, args=ocp.args.PyTreeRestore())
            return step, jax.tree.unflatten(jax.tree.structure(state), [stored[name] for name in _named(state)])
        except Exception as error:  # Orbax raises errors of many kinds
            damaged = self.folder / _CHECKPOINTS / str(step)
            raise CheckpointError(
                f"{damaged} is damaged; delete it to go on from the one before: {error!r:.300}"
            ) from error

    def save(self, step: int, state: Any) -> None:
        import orbax.checkpoint as ocp

        with self._writing():
            self._manager.save(step, args=ocp.args.PyTreeSave(jax.tree.map(np.asarray, _named(state))))

    def close(self) -> None:
        self._stack.close()

    def _lock(self, descriptor: int) -> None:
        if not storage.lock(descriptor, self.folder):
            raise InputError(f"another run is writing {self.folder}")

    def _read(self) -> None:
        if (path := self.folder / _RUN).exists():
            fields = Fields.read(path)
            if (version := fields.count("version")) != VERSION:
                raise CheckpointError(f"{path} has version {version}, and this samesay reads {VERSION}; upgrade it")
            if (self.folder / WEIGHTS).exists() or any(
                x.name.isdecimal() for x in self.folder.glob(f"{_CHECKPOINTS}/*")
            ):
                self.earlier = {name: fields.section(name).values for name in ("settings", "model", "data")}
        elif any(entry.name != f"{_RUN}.new" for entry in self.folder.iterdir()):
            raise InputError(f"{self.folder} is not empty, and holds no run to resume; choose another folder")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # Orbax's storage layer raises ValueError for a full disk
            raise CheckpointError(f"could not write {self.folder}: {error}") from error


def _named(state: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(state)}
