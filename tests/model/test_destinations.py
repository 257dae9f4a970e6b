"""Saving to a mounted bucket, which may refuse to rename a folder, or anything."""

import contextlib
import errno
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

from samesay import CheckpointError, InputError
from samesay.lab.runs import Run
from samesay.model import load, save
from samesay.model.checkpoints import destinations, stored
from tests.kernels.helpers import assert_same_bits

SECTIONS = {"settings": {}, "model": {}, "data": {}}


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Makes a folder that renames only what has at most `limit` files, as gcsfuse does, and syncs no folder."""

    def mount(limit, *, files=True):
        rename, fsync = os.rename, os.fsync

        def limited(source, target):
            if len(list(Path(source).rglob("*"))) > limit if os.path.isdir(source) else not files:
                raise OSError(errno.EMFILE, "Too many open files")
            rename(source, target)

        def of_files(descriptor):
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                raise OSError(errno.EINVAL, "Invalid argument")
            fsync(descriptor)

        monkeypatch.setattr(os, "rename", limited)
        monkeypatch.setattr(os, "fsync", of_files)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        (tmp_path / "mount").mkdir()
        return tmp_path / "mount"

    return mount


@pytest.mark.parametrize("limit", [0, 3])
def test_a_model_is_saved_where_a_folder_cannot_be_renamed(mount, pretrained, limit):
    out = destinations.check(mount(limit) / "out")
    save(pretrained(quant="int4"), out)
    assert_same_bits(load(out).model, pretrained(quant="int4").model)
    assert (list(out.parent.iterdir()), list(out.glob(".*"))) == ([out], [])


def test_there_half_a_save_is_not_a_checkpoint_and_one_that_is_stopped_leaves_nothing(mount, pretrained, monkeypatch):
    def stop(manifest, folder):
        with pytest.raises(CheckpointError, match="not a whole checkpoint"):
            load(out)
        with pytest.raises(InputError, match="a save that has not finished"):
            destinations.check(out)
        raise KeyboardInterrupt

    out = mount(0) / "out"
    monkeypatch.setattr(stored.Manifest, "write", stop)
    with pytest.raises(KeyboardInterrupt):
        save(pretrained(quant="int4"), out)
    assert list(out.parent.iterdir()) == []


def test_there_a_folder_that_was_taken_during_the_work_is_left_alone(mount, pretrained):
    out = destinations.check(mount(0) / "out")
    (out / "theirs").mkdir(parents=True)
    with pytest.raises(CheckpointError, match="so the model is in") as raised:
        stored.write(pretrained(quant="int4"), out)
    assert (os.listdir(out), load(str(raised.value).split()[-1]).quant) == (["theirs"], "int4")


def test_a_mount_that_renames_nothing_is_refused_before_the_work(mount):
    out = mount(0, files=False) / "out"
    for begin in (destinations.check, lambda out: Run(out, {})):
        with pytest.raises(InputError, match="cannot rename a file"):
            begin(out)
    assert list(out.parent.glob("**/.*")) == []


def test_a_local_path_that_orbax_would_take_for_a_bucket_is_refused():
    with pytest.raises(InputError, match="takes /gs/ for gs://"):
        destinations.locate("/gs/scratch/run")


def resumed(out, steps=()):
    with contextlib.closing(Run(out, {})) as run:
        done, state = run.begin(SECTIONS, {"x": np.zeros(1)})
        for step in steps:
            run.save(step, {"x": np.full(1, step)})
    return done, state["x"].tolist()


def test_a_run_there_resumes_from_its_last_whole_step(mount):
    out = mount(0) / "run"
    assert resumed(out, [1, 2, 3]) == (0, [0])
    assert sorted(os.listdir(out / "checkpoints")) == ["2", "3"]
    (out / "checkpoints/3/commit_success.txt").unlink()
    (out / "checkpoints/3/_CHECKPOINT_METADATA").write_text(json.dumps({"commit_timestamp_nsecs": None}))
    shutil.rmtree(out / "checkpoints/3/default/d")
    assert (resumed(out, [3]), resumed(out)) == ((2, [2]), (3, [3]))


def test_a_step_that_was_finished_by_renaming_alone_is_not_cleared_away(tmp_path):
    resumed(tmp_path, [1])
    for mark in list(tmp_path.rglob("commit_success.txt")):
        mark.unlink()
    assert resumed(tmp_path) == (1, [1])
