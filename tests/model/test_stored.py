import json
import re
import shutil
from pathlib import Path

import pytest

import samesay
from samesay import CheckpointError, InputError, Sampling
from samesay.model import load, save
from samesay.model.checkpoints import stored
from samesay.model.checkpoints.loading import Source
from samesay.model.files.folder import Files
from tests import tiny
from tests.digests import CHECKPOINT_V1, weights_digest
from tests.kernels.helpers import assert_same_bits

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def original(tmp_path_factory, pretrained):
    save(pretrained(quant="int4"), path := tmp_path_factory.mktemp("saved") / "int4")
    return path


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize("quant", ["int8", "nf4"])
def test_a_saved_model_stands_alone_and_has_the_same_bits(tmp_path, quant):
    source = tiny.write(tmp_path / "source", tie_word_embeddings=True, attention_bias=True)
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    tiny.write_json(source / "generation_config.json", {"eos_token_id": 9})
    before = load(source, quant=quant, dtype="bfloat16")
    shutil.rmtree(source)
    save(before, tmp_path / "new" / "saved")
    after = load(tmp_path / "new" / "saved")
    assert_same_bits(after.model, before.model)
    assert (after.recipe, after.fingerprint, after.model.dtype) == (before.recipe, before.fingerprint, "bfloat16")
    assert (after.end_tokens, after.tokenizer.encode_chat(HI)) == ((1, 9), before.tokenizer.encode_chat(HI))


def test_it_gives_the_replies_and_records_of_quantising_on_load(original, start):
    [reply] = start(quant="int4").generate([HI], Sampling(seed=1, max_tokens=9))
    assert samesay.load(original, quant="int4", num_pages=64).replay(reply.record) == reply
    assert reply.record["model"]["recipe"].items() >= {"format": "int4", "method": "rounding", "bits": 4}.items()


def test_a_version_1_checkpoint_still_opens_whole():
    """The fixture is a toy of random numbers. Its recipe holds a hash of its parameters, from when it was made."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    loaded = load(fixtures / "checkpoint-v1")
    assert (weights_digest(loaded.model), "result" in loaded.recipe) == (CHECKPOINT_V1, False)
    expected = json.loads((fixtures / "checkpoint-v1-scores.json").read_text())
    [scores] = samesay.load(fixtures / "checkpoint-v1").score([expected["tokens"]])
    assert scores == pytest.approx(expected["logprobs"], abs=0.05)  # instruction sets round activations differently


def test_a_version_2_checkpoint_opens_under_the_name_that_it_was_saved_with():
    """The fixture is that of version 1, saved again."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    old, new = (load(fixtures / f"checkpoint-v{version}") for version in (1, 2))
    manifest = json.loads((fixtures / "checkpoint-v2" / "samesay.json").read_text())
    assert (weights_digest(new.model), new.provenance) == (CHECKPOINT_V1, old.provenance)
    assert (manifest["version"], manifest["fingerprint"]) == (2, new.fingerprint)


def test_a_version_1_export_opens_as_the_model_that_was_exported():
    """The fixture is that checkpoint, exported widened."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    exported, saved = load(fixtures / "export-v1"), load(fixtures / "checkpoint-v2")
    assert (weights_digest(exported.model), exported.fingerprint) == (CHECKPOINT_V1, saved.fingerprint)


def test_a_checkpoint_does_not_tell_where_it_was_written(original):
    assert not [path for path in original.rglob("*") if path.is_file() and bytes(original.parent) in path.read_bytes()]


def test_nothing_is_ever_overwritten(saved, pretrained, tmp_path):
    (tmp_path / "file").write_text("mine")
    for taken in (saved, tmp_path / "file"):
        with pytest.raises(InputError, match="already exists"):
            save(pretrained(quant="int8"), taken)
    with pytest.raises(InputError, match="cannot write"):
        save(pretrained(quant="int8"), tmp_path / "file" / "below")
    assert (load(saved).quant, (tmp_path / "file").read_text()) == ("int4", "mine")


@pytest.mark.parametrize(
    ("failure", "raised"), [(OSError(28, "No space"), CheckpointError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_save_that_fails_leaves_nothing(pretrained, tmp_path, monkeypatch, failure, raised):
    def fail(manifest, folder):
        assert (folder / "weights").exists()
        assert not (tmp_path / "out").exists()
        raise failure

    monkeypatch.setattr(stored.Manifest, "write", fail)
    with pytest.raises(raised):
        save(pretrained(quant="int4"), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_appears_during_a_save_is_left_alone(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr(stored.Manifest, "write", lambda *_: (tmp_path / "out" / "theirs").mkdir(parents=True))
    with pytest.raises(CheckpointError, match="so the model is in") as raised:
        save(pretrained(quant="int4"), tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["theirs"]
    assert Path(str(raised.value).split()[-1], "weights").exists()


@pytest.mark.parametrize(
    ("out", "message"), [("old [1]/out", "does not support"), ("a\\b", "does not support"), (".", "in use")]
)
def test_a_place_that_a_save_would_spoil_is_refused(pretrained, tmp_path, monkeypatch, out, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        save(pretrained(quant="int4"), out)
    assert list(tmp_path.iterdir()) == []


def test_every_file_that_is_missing_cut_short_or_altered_is_named(saved):
    for path in [path for path in saved.rglob("*") if path.is_file()]:
        content, middle = path.read_bytes(), path.stat().st_size // 2
        flipped = content[:middle] + (b"0" if content[middle : middle + 1] != b"0" else b"1") + content[middle + 1 :]
        for damaged in (None, content[:middle], flipped):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(CheckpointError, match=re.escape(path.name)):
                load(saved)
        path.write_bytes(content)
    assert load(saved).quant == "int4"


def test_the_weights_are_not_read_to_learn_how_they_are_quantised(saved):
    shutil.rmtree(saved / "weights")
    source = Source(Files(saved, None))
    assert source.recipe["format"] == "int4"
    with pytest.raises(CheckpointError, match="has no weights/"):
        source.weights(None, None)


def test_an_added_template_counts_as_an_alteration(saved):
    (saved / "chat_template.jinja").write_text("other")
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja was not part of it"):
        load(saved)


@pytest.mark.parametrize(
    ("changes", "message"), [({"version": 4}, "format version 4.*upgrade"), ({"dtype": "float16"}, "altered")]
)
def test_a_newer_or_edited_manifest_is_refused(saved, changes, message):
    tiny.write_json(saved / "samesay.json", json.loads((saved / "samesay.json").read_text()) | changes)
    with pytest.raises(CheckpointError, match=message):
        load(saved)


def test_gptq_does_not_start_from_int4(original):
    with pytest.raises(InputError, match="already int4"):
        samesay.lab.quantize(original, gptq=samesay.lab.Gptq(text="unread"))
