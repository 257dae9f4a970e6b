"""Models on a hub that is slow, failing or out of reach."""

import json
import shutil

import huggingface_hub
import pytest

from samesay.errors import CheckpointError, InputError
from samesay.model import Adapter, load
from samesay.model.checkpoints.loading import Source
from samesay.model.files import hub as client
from samesay.model.files.folder import Files
from samesay.model.files.tensors import shards
from tests import tiny

NAME = "lab/tiny"


@pytest.fixture
def source(hub, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "source")
    tiny.write_json(copy / "generation_config.json", {"eos_token_id": [tiny.END, 9]})
    hub.publish(NAME, copy)
    return copy


def fetch(name=NAME, revision=None):
    """Gets all that loading would, and returns the end tokens."""
    checkpoint = Source(Files(name, revision)).checkpoint
    shards(checkpoint.files, None)
    return checkpoint.end_tokens


def fetch_as_transformers(source, *, without=()):
    """Leaves files in the cache, and marks for those that the hub lacks, but no list."""
    for name in {path.name for path in source.iterdir()} | {"generation_config.json", "added_tokens.json"}:
        if name in without:
            continue
        try:
            huggingface_hub.hf_hub_download(NAME, name)
        except huggingface_hub.errors.EntryNotFoundError:
            assert not (source / name).exists()


def test_a_model_downloads_only_what_it_needs_and_then_loads_offline(hub, tmp_path, pretrained, monkeypatch, caplog):
    (tiny.write(tmp_path, shards=2) / "pytorch_model.bin").write_text("")
    hub.publish(NAME, tmp_path)
    assert load(NAME).fingerprint == pretrained().fingerprint
    assert sorted(hub.downloads) == sorted(x.name for x in tmp_path.iterdir() if x.suffix != ".bin")
    hub.log.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load(NAME).fingerprint == pretrained().fingerprint
    assert (hub.log, caplog.messages) == ([], [])
    (Files(NAME, None).folder / "model-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"model-1\.safetensors of lab/tiny .*: HF_HUB_OFFLINE is set"):
        load(NAME)


def test_an_unsupported_model_is_refused_before_its_weights_download(hub, source):
    tiny.write_json(source / "config.json", {"model_type": "bert"})
    hub.publish(NAME, source)
    with pytest.raises(CheckpointError, match="'bert'"):
        load(NAME)
    assert hub.downloads == ["config.json"]


def test_what_the_hub_refuses_is_named(hub, source):
    (source / "config.json").unlink()
    hub.publish(NAME, source, "bare")
    hub.gated.add(NAME)
    refusals = {
        "lab/other": "unknown model 'lab/other'",
        "not a name": "unknown model 'not a name'",
        f"{NAME}@step7": "lab/tiny has no revision 'step7'",
        f"{NAME}@bare": r"lab/tiny@bare has no config\.json",
        NAME: "lab/tiny is gated",
    }
    for name, message in refusals.items():
        with pytest.raises(CheckpointError, match=message):
            load(name)
    for name, revision in ((f"{NAME}@a", "b"), (f"{NAME}@", None), (NAME, "../up"), (NAME, "/up")):
        with pytest.raises(InputError, match="revision"):
            load(name, revision=revision)


@pytest.mark.parametrize(("status", "file"), [(429, "generation_config.json"), (503, "tokenizer_config.json")])
def test_a_file_that_the_hub_fails_to_send_is_an_error_until_it_comes(hub, source, status, file):
    hub.fail(status, file)
    with pytest.raises(CheckpointError, match=f"{file} of lab/tiny could not be downloaded from the hub: .*{status}"):
        fetch()
    hub.fail(500)
    with pytest.raises(CheckpointError, match=f"{file} of lab/tiny could not be downloaded from the hub: .*500"):
        fetch()
    hub.recover()
    assert fetch() == (tiny.END, 9)


def test_a_list_of_files_that_the_hub_fails_to_send_is_an_error(hub, source):
    huggingface_hub.hf_hub_download(NAME, "config.json")
    hub.fail(429, "/tree/")
    with pytest.raises(CheckpointError, match=r"lab/tiny is not a folder, and could not be downloaded .*429"):
        fetch()
    with pytest.raises(CheckpointError, match=r"could not be downloaded .*429"):
        Adapter.load(NAME)


def test_a_downloaded_model_does_not_wait_for_a_silent_hub(hub, source, monkeypatch, caplog):
    fetch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr(client, "BRIEF", 0.05)
    hub.hang()
    assert fetch() == fetch() == (tiny.END, 9)
    said = "using the downloaded copy of lab/tiny, since the hub failed: it gave no answer"
    assert caplog.messages == [f"{said} in 0.05 seconds", f"{said} a moment ago"]


def test_a_slow_hub_is_awaited_for_what_is_not_downloaded(hub, source, monkeypatch):
    monkeypatch.setattr(client, "BRIEF", 0.001)
    hub.delay(0.03, "/api/")
    assert fetch() == (tiny.END, 9)
    (Files(NAME, None).folder / "generation_config.json").unlink()
    assert fetch() == (tiny.END, 9)


def test_a_silent_hub_is_an_error_for_what_is_not_downloaded(hub, source, monkeypatch):
    monkeypatch.setattr(client, "PATIENT", 0.05)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0)
    hub.hang()
    with pytest.raises(CheckpointError, match="could not be downloaded from the hub"):
        fetch()


def test_a_copy_that_another_program_downloaded_loads_without_the_hub(hub, source, caplog):
    (source / "generation_config.json").unlink()
    hub.publish(NAME, source)
    fetch_as_transformers(source)
    hub.fail(503)
    assert fetch() == (tiny.END,)
    assert sum("taken to be whole" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("missing", ["generation_config.json", "model.safetensors"])
def test_a_part_that_another_program_downloaded_is_an_error_without_the_hub(hub, source, missing):
    fetch_as_transformers(source, without=[missing])
    hub.fail(503)
    with pytest.raises(CheckpointError, match="503"):
        fetch()


def test_an_update_that_fails_leaves_the_downloaded_copy_in_use(hub, source):
    fetch()
    tiny.write_json(source / "generation_config.json", {"eos_token_id": [tiny.END, 8]})
    hub.publish(NAME, source)
    hub.fail(500, "model.safetensors")
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        fetch()
    hub.fail(500)
    assert fetch() == (tiny.END, 9)
    hub.recover()
    assert fetch() == (tiny.END, 8)
    hub.fail(500)
    assert fetch() == (tiny.END, 8)


def test_each_revision_is_its_own_model_with_or_without_the_hub(hub, source):
    tiny.write_json(source / "generation_config.json", {"eos_token_id": [tiny.END, 8]})
    commit = hub.publish(NAME, source, "refs/pr/1")
    for _ in range(2):
        assert fetch(f"{NAME}@refs/pr/1") == fetch(NAME, "refs/pr/1") == (tiny.END, 8)
        assert fetch() == (tiny.END, 9)
        hub.log.clear()
        assert (fetch(NAME, commit), hub.log) == ((tiny.END, 8), [])
        hub.fail(503)


def test_files_are_listed_with_their_sizes_and_not_downloaded(hub, source):
    (source / "more").mkdir()
    (source / "more" / "a.txt").write_text("abc")
    commit = hub.publish(NAME, source)
    expected = {x.name: x.stat().st_size for x in source.iterdir() if x.is_file()} | {"more/a.txt": 3}
    for files in (Files(source, None), Files(NAME, None)):
        assert (files.sizes(), files.sizes("more")) == (expected, {"more/a.txt": 3})
        assert files.sizes("absent") == files.sizes("config.json") == {}
    assert hub.downloads == ["config.json"]
    stored = hub.cache / "models--lab--tiny" / "samesay" / f"{commit}.json"
    assert json.loads(stored.read_text()) == {"version": 1, "sizes": expected}
    stored.write_text("[")
    assert Files(NAME, None).sizes() == expected
    assert not huggingface_hub.scan_cache_dir(hub.cache).warnings


def test_the_mock_serves_ranges(hub, source):
    url = huggingface_hub.hf_hub_url(NAME, "config.json")
    answer = huggingface_hub.get_session().get(url, headers={"Range": "bytes=2-9"})
    assert (answer.status_code, answer.content) == (206, (source / "config.json").read_bytes()[2:10])
    assert (hub.downloads, hub.log[-1].sent) == ([], 8)
