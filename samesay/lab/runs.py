"""A fine-tuning run's folder: what the run is of, and its checkpoints. docs/finetuning.md describes the format."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xxhash

from samesay import json_text, storage
from samesay.errors import CheckpointError, InputError
from samesay.model.checkpoints import destinations, slabs
from samesay.model.files import buckets
from samesay.model.files.buckets import AnyPath
from samesay.model.files.fields import Fields
from samesay.model.lora.peft_format import WEIGHTS
from samesay.serving.outputs.records import Origin
from samesay.serving.outputs.setups import differences
from samesay.serving.outputs.upgrades import upgrade

logger = logging.getLogger(__name__)
VERSION = 2
_RUN, _CHECKPOINTS = "run.json", "checkpoints"
_COMMITTED, _METADATA = "commit_success.txt", "_CHECKPOINT_METADATA"  # Orbax's, in the folder of a step
_CHECKSUM = "checksum"  # the name of one more array beside the state's, since Orbax does not check their values


class Run:
    """The folder of one run, which is locked until `close`.

    `earlier` is what an earlier run in the folder was of, by section; empty if none has anything to lose.
    """

    def __init__(self, out: str | os.PathLike[str], defaults: Mapping[str, Any]) -> None:
        self._defaults = defaults  # of the settings, for messages
        self.folder = destinations.locate(out)
        self.earlier: dict[str, Any] = {}
        self._stack = contextlib.ExitStack()
        try:
            with self._writing():
                self._lock()
                self._read()
            destinations.rehearse(self.folder, self.folder)
        except BaseException:
            self.close()
            raise

    def recognise(self, origin: Origin) -> None:
        """Gives the earlier run's weights the name that they have now, if they are those of `origin`."""
        if self.earlier:
            self.earlier["model"] = origin.read_again(self.earlier["model"])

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
        """Returns the step to go on from, and the state there."""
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
                ocp.CheckpointManager(self.folder / _CHECKPOINTS, options=options, item_handlers=slabs.tree_handler({}))
            )
        if (step := self._manager.latest_step()) is None:
            return 0, state
        try:
            stored = self._manager.restore(step, args=ocp.args.PyTreeRestore())
            arrays = {name: stored[name] for name in _named(state)}
            if _CHECKSUM in stored and not np.array_equal(stored[_CHECKSUM], _checksum(arrays)):
                raise ValueError("its values are not those that were saved")
        except Exception as error:  # Orbax raises errors of many kinds
            before = max((x for x in self._manager.all_steps() if x < step), default=0)
            raise CheckpointError(
                f"{self._step_folder(step)} is damaged; delete it to go on from step {before}: {buckets.reason(error)}"
            ) from error
        return step, jax.tree.unflatten(jax.tree.structure(state), arrays.values())

    def save(self, step: int, state: Any) -> None:
        """Writes a checkpoint. If that fails, the earlier ones stay."""
        import orbax.checkpoint as ocp

        arrays, folder = jax.tree.map(np.asarray, _named(state)), self._step_folder(step)
        try:
            self._manager.save(step, args=ocp.args.PyTreeSave(arrays | {_CHECKSUM: _checksum(arrays)}))
        except Exception as error:
            with contextlib.suppress(OSError):
                if not buckets.in_bucket(folder) and not _is_finished(folder):
                    shutil.rmtree(folder)  # which gives a full disk its room back
            raise CheckpointError(
                f"could not write {folder}: {buckets.reason(error)}. The same command goes on from the last checkpoint"
            ) from error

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
            if (version := fields.count("version")) > VERSION:
                raise CheckpointError(f"{path} has version {version}, and this samesay reads {VERSION}; upgrade it")
            if WEIGHTS in names or self._finished_steps():
                self.earlier = {name: fields.section(name).values for name in ("settings", "model", "data")}
                if version == 1:  # its model is described as in a record of that version
                    record = upgrade({"version": 1, "model": self.earlier["model"], "setup": {}})
                    self.earlier["model"] = record["model"]
        elif any(name != f"{_RUN}.new" and not name.startswith(destinations.TRIAL) for name in names):
            raise InputError(f"{self.folder} is not empty, and holds no run to resume; choose another folder")

    def _describe(self, text: str) -> None:
        if buckets.in_bucket(self.folder):  # where a file appears whole
            (self.folder / _RUN).write_text(text)
        else:
            (scratch := self.folder / f"{_RUN}.new").write_text(text)
            scratch.replace(self.folder / _RUN)

    def _step_folder(self, step: int) -> AnyPath:
        return self.folder / _CHECKPOINTS / str(step)

    def _finished_steps(self) -> list[AnyPath]:
        return [x for x in buckets.entries(self.folder / _CHECKPOINTS) if x.name.isdecimal() and _is_finished(x)]

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return buckets.failing_as(f"could not write {self.folder}")


def _is_finished(step: AnyPath) -> bool:
    """Whether a step is whole. An Orbax that finished one by renaming its folder may have marked only the time."""
    if (step / _COMMITTED).exists():
        return True
    try:
        return json_text.loads((step / _METADATA).read_bytes(), _METADATA).get("commit_timestamp_nsecs") is not None
    except (FileNotFoundError, ValueError):
        return False


def _checksum(arrays: Mapping[str, Any]) -> np.ndarray:
    digest = xxhash.xxh3_128()
    for name in sorted(arrays):
        digest.update(np.asarray(arrays[name]).tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _named(state: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(state)}
