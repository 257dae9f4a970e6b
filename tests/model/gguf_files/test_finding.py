"""The ways to name a GGUF model: a file, a folder, and on the hub."""

import re
import shutil

import huggingface_hub
import numpy as np
import pytest

from samesay import CheckpointError, InputError, memory
from samesay.model import Adapter, load
from samesay.model.checkpoints.gguf import header
from samesay.model.checkpoints.loading import Source
from samesay.model.files.folder import Files
from tests.model.gguf_files import writing
from tests.model.gguf_files.test_architectures import assert_same_model

NAME = "lab/tiny-GGUF"
SPLIT = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
MANY = ["m-BF16.gguf", "m-F16.gguf", "m.Q4_0.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-F16.gguf", *SPLIT]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return folder


def test_a_file_or_its_folder_gives_the_model_that_was_converted(file, pretrained):
    assert load(file).fingerprint == pretrained().fingerprint
    assert Files(file.parent, None).gguf == [file.name]


def test_a_file_needs_no_suffix(tmp_path, file, folder):
    assert_same_model(shutil.copy(file, tmp_path / "sha256-0123"), folder)


def test_a_folder_is_gguf_only_if_it_has_no_other_weights(tmp_path):
    touch(tmp_path, "a.gguf", "mmproj-a.gguf", "mtp-a.gguf", "imatrix.gguf", "._a.gguf", "config.json")
    assert Files(tmp_path, None).gguf == ["a.gguf"]
    with pytest.raises(CheckpointError, match=r"has 2 GGUF models; name one, as in .*/a.gguf. It has a.gguf, b.gguf$"):
        Files(touch(tmp_path, "b.gguf"), None)
    assert Files(touch(tmp_path, "model.safetensors"), None).gguf == []
    assert Files(tmp_path / "b.gguf", None).gguf == ["b.gguf"]


def test_a_wrong_name_says_what_is_wrong(tmp_path, file, monkeypatch):
    monkeypatch.chdir(touch(tmp_path, "models/empty.gguf", "notes.txt"))
    for name in ("absent.gguf", "models/absent.gguf", tmp_path / "a" / "b.gguf"):
        with pytest.raises(CheckpointError, match="there is no file"):
            load(name)
    with pytest.raises(CheckpointError, match="is not a GGUF file"):
        load("models/empty.gguf")
    with pytest.raises(CheckpointError, match=r"notes\.txt is a file; give .*, or a GGUF file"):
        load("notes.txt")
    with pytest.raises(CheckpointError, match=r"give the folder that holds adapter_config\.json"):
        Adapter.load(file)
    with pytest.raises(InputError, match=r"revision applies to hub models only, and .* is a file"):
        load(file, revision="main")


def test_the_parts_of_a_split_model_are_found_from_any_of_them(tmp_path, converted, folder):
    writing.write(tmp_path / "a.gguf", *converted, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    for name in (tmp_path, second):
        assert_same_model(name, folder)
    with pytest.raises(CheckpointError, match=r"alone\.gguf is part 1 of 3, but its name does not say so"):
        load(shutil.copy(first, tmp_path / "alone.gguf"))
    shutil.copy(third, second)
    with pytest.raises(CheckpointError, match=f"{second.name} is part 3 of 3"):
        load(first)
    third.unlink()
    with pytest.raises(CheckpointError, match=f"has no part {third.name}"):
        load(first)


def test_a_hub_name_chooses_one_model(hub, tmp_path):
    hub.publish(NAME, source := touch(tmp_path, "config.json", *MANY))
    hub.publish(NAME, touch(source, "m-Q2_K.gguf", "n-Q4_0.gguf"), "next")
    chosen = {":F16": ["m-F16.gguf"], ":q4_0": ["m.Q4_0.gguf"], ":Q4_K_M": ["m-Q4_K_M.gguf"], ":Q8_0": SPLIT}
    chosen |= {":UD-Q4_K_M": ["m-UD-Q4_K_M.gguf"], "/m-BF16.gguf": ["m-BF16.gguf"], f"/{SPLIT[1]}": SPLIT}
    chosen |= {":Q2_K@next": ["m-Q2_K.gguf"]}
    for choice, names in chosen.items():
        files = Files(NAME + choice, None)
        assert (files.name, files.gguf) == (NAME + choice, names)
    refused = {
        "": f"has 6 GGUF models; name one, as in {NAME}/{SPLIT[0]} or {NAME}:Q8_0. It has {SPLIT[0]}, m-BF16.gguf,",
        ":Q4": "has no GGUF model for Q4; name one",
        "/m.gguf": "has no GGUF model for m.gguf; name one",
        ":Q4_0@next": f"has 2 GGUF models for Q4_0; name one, as in {NAME}/m.Q4_0.gguf. It has m.Q4_0.gguf, n-Q4_0",
    }
    for choice, message in refused.items():
        with pytest.raises(CheckpointError, match=re.escape(message)):
            Files(NAME + choice, None)
    assert hub.downloads == []


@pytest.fixture
def published(hub, tmp_path, converted):
    tensors = {"rope_freqs.weight": np.ones(10, np.float32)} | converted[1]
    hub.publish(NAME, writing.write(tmp_path / "source" / "tiny-F32.gguf", converted[0], tensors).parent)


def test_only_a_header_is_fetched_until_the_weights_are_wanted(hub, published, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_FETCH", 4096)
    source = Source(Files(NAME, None))
    assert (source.checkpoint.config.layers, hub.downloads) == (2, [])
    assert sum(fetch.sent for fetch in hub.log) < 20_000 < 500_000 < source.download_size()
    with monkeypatch.context() as patch:
        patch.setattr(memory, "room_for_weights", lambda _: 1000)
        with pytest.raises(memory.TooLarge):
            load(NAME)
    assert hub.downloads == []
    source.weights(None, None)
    assert hub.downloads == ["tiny-F32.gguf"]
    hub.log.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    Source(Files(f"{NAME}:F32", None)).weights(None, None)
    assert hub.log == []


def test_a_hub_that_fails_is_named(hub, published):
    hub.gated.add(NAME)
    with pytest.raises(CheckpointError, match="is gated"):
        load(NAME)
    hub.fail(429, ".gguf")
    with pytest.raises(CheckpointError, match=r"tiny-F32\.gguf of lab/tiny-GGUF could not be downloaded .*429"):
        load(NAME)


def test_a_hub_that_sends_no_parts_sends_the_file(hub, published, monkeypatch):
    handler, serve = hub.RequestHandlerClass, hub.RequestHandlerClass.do_GET

    def whole(self):
        del self.headers["Range"]
        serve(self)

    monkeypatch.setattr(handler, "do_GET", whole)
    files = Files(NAME, None)
    assert Source(files).checkpoint.config.layers == 2
    assert files.holds("tiny-F32.gguf")
