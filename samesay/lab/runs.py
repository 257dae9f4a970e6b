"""A fine-tuning run's folder: what the run is of, and its checkpoints. docs/training.md describes the format."""

import contextlib
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from samesay import json_text, storage
from samesay.errors import CheckpointError, InputError
from samesay.model.checkpoints import destinations, slabs
from samesay.model.files import buckets
from samesay.model.files.buckets import AnyPath
from samesay.model.files.fields import Fields
from samesay.model.lora.adapter import WEIGHTS
from samesay.serving.outputs.records import differences

logger = logging.getLogger(__name__)
VERSION = 1
_RUN, _CHECKPOINTS = "run.json", "checkpoints"
_COMMITTED, _METADATA = "commit_success.txt", "_CHECKPOINT_METADATA"  # Orbax's, in the folder of a step


class Run:
    """`earlier` is what an earlier run in the folder was of, by section; empty if none has anything to lose."""

    def __init__(self, out: str | os.PathLike[str], defaults: Mapping[str, Any]) -> None:
        self._defaults = defaults  # of the settings, for messages
        self.folder = destinations.locate(out)
        self.earlier: Mapping[str, Any] = {}
        self._stack = contextlib.ExitStack()
        try:
            with self._writing():
                self._lock()
                self._read()
            destinations.rehearse(self.folder, self.folder)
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
                self._describe(json.dumps({"version": VERSION, **sections}, indent=1))
            for finished in self._finished_steps():
                if not (finished / _COMMITTED).exists():  # or Orbax would clear it away
                    (finished / _COMMITTED).write_text("Checkpoint commit was successful\n")
            options = ocp.CheckpointManagerOptions(
                max_to_keep=2,
                enable_async_checkpointing=False,
                cleanup_tmp_directories=True,
                atomicity_options=slabs.without_renaming(),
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

    def _lock(self) -> None:
        if buckets.in_bucket(self.folder):
            logger.warning("%s cannot be locked, so take care that no other run writes it", self.folder)
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        self._stack.callback(os.close, descriptor := os.open(self.folder, os.O_RDONLY))
        if not storage.lock(descriptor, self.folder):
            raise InputError(f"another run is writing {self.folder}")

    def _read(self) -> None:
        names = {entry.name for entry in buckets.entries(self.folder)}
        if _RUN in names:
            fields = Fields.read(path := self.folder / _RUN)
            if (version := fields.count("version")) != VERSION:
                raise CheckpointError(f"{path} has version {version}, and this samesay reads {VERSION}; upgrade it")
            if WEIGHTS in names or self._finished_steps():
                self.earlier = {name: fields.section(name).values for name in ("settings", "model", "data")}
        elif any(name != f"{_RUN}.new" and not name.startswith(destinations.TRIAL) for name in names):
            raise InputError(f"{self.folder} is not empty, and holds no run to resume; choose another folder")

    def _describe(self, text: str) -> None:
        if buckets.in_bucket(self.folder):  # where a file appears whole
            (self.folder / _RUN).write_text(text)
        else:
            (scratch := self.folder / f"{_RUN}.new").write_text(text)
            scratch.replace(self.folder / _RUN)

    def _finished_steps(self) -> list[AnyPath]:
        return [x for x in buckets.entries(self.folder / _CHECKPOINTS) if x.name.isdecimal() and _is_finished(x)]

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return buckets.failing_as(f"could not write {self.folder}")


def _is_finished(step: AnyPath) -> bool:
    """An Orbax that finished a step by renaming its folder may have left no mark but the time at which it did."""
    if (step / _COMMITTED).exists():
        return True
    try:
        return json_text.loads((step / _METADATA).read_bytes(), _METADATA).get("commit_timestamp_nsecs") is not None
    except (FileNotFoundError, ValueError):
        return False


def _named(state: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(state)}
