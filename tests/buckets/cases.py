"""gs:// URLs, through the real gcsfs, Orbax and TensorStore. test_isolated.py runs this file, with no network."""

import fcntl
import json
import os
import re
import shutil
import socket
import struct
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from samesay import CheckpointError, InputError
from samesay.cli import quantize
from samesay.cli.main import main
from samesay.lab import finetuning
from samesay.lab.runs import Run
from samesay.model import Adapter, export, load, save
from samesay.model.files.folder import Files
from tests import families
from tests.buckets.mock import Bucket
from tests.digests import CHECKPOINT_V1, weights_digest
from tests.kernels.helpers import assert_same_bits
from tests.model.gguf_files import writing

FIXTURES = Path(__file__).parents[1] / "fixtures"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


@pytest.fixture(scope="module")
def server():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this file through test_isolated.py"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    with Bucket() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ |= {
            "STORAGE_EMULATOR_HOST": f"http://{server.address}",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # that speaks gRPC
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{server.address}",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "nobody",
        }
        # Should a library look for a metadata server all the same, it comes to the mock, and is counted as a stray.
        os.environ |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], server.address)
        import fsspec

        fsspec.config.conf["gcs"] = {"token": "anon"}

        def watch(event, arguments):
            if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
                server.strays.append(arguments[0])

        sys.addaudithook(watch)
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def bucket(server, tmp_path, monkeypatch):
    """Afterwards, checks that nothing went to a local folder named gs: instead."""
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    server.objects.clear()
    server.refuses = lambda method, name: False
    yield server
    assert (server.strays, list(here.iterdir())) == ([], [])


def upload(bucket, folder, prefix):
    for path in folder.rglob("*"):
        if path.is_file():
            bucket.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())


def test_quantize_reads_one_folder_of_a_bucket_and_writes_another(bucket, folder, pretrained, tmp_path):
    upload(bucket, folder, "source")
    bucket.put("lr=0.1/int8/", b"")  # a folder that was made in the console
    assert main(["quantize", "gs://bucket/source", "gs://bucket/lr=0.1/int8/", "--quant=int8"]) == 0
    expected, loaded = pretrained(quant="int8"), load(Path("gs://bucket/lr=0.1/int8"))
    assert_same_bits(loaded.model, expected.model)
    assert (loaded.fingerprint, loaded.recipe) == (expected.fingerprint, expected.recipe)

    written = {name: content for name, content in bucket.under("lr=0.1/int8/").items() if name}
    assert written.keys() == {"samesay.json", *json.loads(written["samesay.json"])["files"]}
    for name, content in written.items():
        (path := tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    assert_same_bits(load(tmp_path / "copy").model, expected.model)


def test_an_export_goes_to_a_bucket_whole_or_not_at_all(bucket, pretrained):
    loaded = pretrained(quant="int8")
    bucket.refuses = lambda method, name: (method, name) == ("POST", "out/config.json")
    with pytest.raises(CheckpointError, match=r"could not write gs://bucket/out: .*does not have access"):
        export(loaded, "gs://bucket/out")
    assert bucket.objects == {}
    bucket.refuses = lambda method, name: False
    assert export(loaded, "gs://bucket/out", shard_gb=3e-4).size == sum(map(len, bucket.objects.values()))
    assert_same_bits(load("gs://bucket/out").model, loaded.model)


def test_a_gguf_file_is_read_from_a_bucket(bucket, folder, pretrained, tmp_path):
    bucket.put("models/a.gguf", writing.write(tmp_path / "a.gguf", *writing.convert(folder)).read_bytes())
    assert load("gs://bucket/models/a.gguf").fingerprint == pretrained().fingerprint
    assert Files("gs://bucket/models", None).gguf == ["a.gguf"]
    with pytest.raises(CheckpointError, match=r"there is no file gs://bucket/models/b\.gguf"):
        load("gs://bucket/models/b.gguf")


def test_an_earlier_checkpoint_opens_from_a_bucket(bucket):
    upload(bucket, FIXTURES / "checkpoint-v1", "old")
    loaded = load("gs://bucket/old")
    assert weights_digest(loaded.model) == CHECKPOINT_V1


@pytest.mark.parametrize(
    ("out", "forbidden", "message"),
    [
        ("gs://bucket/taken", None, "already exists"),
        ("gs://bucket/taken/file", None, "already exists"),
        ("gs://absent/run", None, "no such bucket"),
        ("gs://bucket/run", "POST .*", "does not have access"),
        ("gs://bucket/run", "POST .*ocdbt.*", "does not have access"),  # only TensorStore is kept out
    ],
)
def test_a_bucket_that_cannot_take_the_model_is_refused_before_the_work(
    bucket, folder, monkeypatch, capsys, out, forbidden, message
):
    bucket.put("taken/file", b"mine")
    bucket.refuses = lambda method, name: forbidden and re.fullmatch(forbidden, f"{method} {name}")
    monkeypatch.delattr(quantize, "quantize")
    assert (main(["quantize", str(folder), out]), message in capsys.readouterr().err) == (2, True)
    assert bucket.objects == {"taken/file": b"mine"}


@pytest.mark.parametrize("failing", ["", "run/samesay.json"])
def test_if_the_bucket_fails_the_model_is_kept_on_this_machine(bucket, pretrained, failing):
    bucket.refuses = lambda method, name: name.startswith(failing)
    with pytest.raises(CheckpointError, match=r"does not have access.*so the model is in") as raised:
        save(pretrained(quant="int8"), "gs://bucket/run")
    assert_same_bits(load(str(raised.value).split()[-1]).model, pretrained(quant="int8").model)
    assert bucket.objects == {}


def test_half_a_save_is_neither_opened_nor_overwritten_until_it_is_removed(bucket, pretrained):
    bucket.refuses = lambda method, name: method == "DELETE" or (method, name) == ("POST", "run/samesay.json")
    with pytest.raises(CheckpointError, match="so the model is in"):
        save(pretrained(quant="int8"), "gs://bucket/run")
    bucket.refuses = lambda method, name: False
    with pytest.raises(CheckpointError, match="not a whole checkpoint"):
        load("gs://bucket/run")
    with pytest.raises(InputError, match="a save that has not finished"):
        save(pretrained(quant="int8"), "gs://bucket/run")
    bucket.objects.clear()  # behind the back of gcsfs, which remembers its listings
    save(pretrained(quant="int8"), "gs://bucket/run")
    assert load("gs://bucket/run").quant == "int8"


def test_a_model_that_is_absent_forbidden_or_damaged_is_named(bucket, folder):
    upload(bucket, folder, "source")
    for name, message in [("absent", "there is no folder"), ("source/config.json", "is a file")]:
        with pytest.raises(CheckpointError, match=message):
            load(f"gs://bucket/{name}")
    whole = bucket.objects["source/model.safetensors"]
    for damaged in (whole[:-1], whole[:100], b"", b"\xff" * 8, whole.replace(b'"shape":[72]', b'"shape":[71]')):
        bucket.put("source/model.safetensors", damaged)
        with pytest.raises(CheckpointError, match=r"model\.safetensors is damaged"):
            load("gs://bucket/source")
    bucket.refuses = lambda method, name: True
    with pytest.raises(CheckpointError, match=r"cannot read gs://bucket/source: .*does not have access"):
        load("gs://bucket/source")


def test_an_adapter_is_saved_replaced_and_loaded(bucket, pretrained):
    for rank in (1, 2):
        adapter = families.random_adapter(pretrained().model, rank=rank, alpha=4, targets=["q_proj"])
        adapter.save("gs://bucket/adapter")
        assert Adapter.load("gs://bucket/adapter").fingerprint() == adapter.fingerprint()
    bucket.refuses = lambda method, name: (method, name) == ("POST", "adapter/adapter_config.json")
    with pytest.raises(CheckpointError, match="could not write the adapter"):
        families.random_adapter(pretrained().model, rank=2, alpha=9, targets=["q_proj"]).save("gs://bucket/adapter")
    with pytest.raises(CheckpointError, match="has no adapter_config"):  # rather than new weights at the old scale
        Adapter.load("gs://bucket/adapter")


def test_a_run_in_a_bucket_resumes_from_its_last_whole_step_and_keeps_two(bucket, tmp_path, monkeypatch, capsys):
    (data := tmp_path / "data.txt").write_text("the cab " * 4)
    shutil.copytree(FIXTURES / "checkpoint-v1", model := tmp_path / "model")
    flags = [f"--model={model}", "--rank=1", "--targets=q_proj", "--steps=4", "--save-every=1", "--seed=1"]
    states, keep = [], Run.save
    monkeypatch.setattr(Run, "save", lambda run, *step: (states.append(step), keep(run, *step)))
    bucket.refuses = lambda method, name: method == "POST" and name.startswith("run/checkpoints/3/default/_METADATA")
    assert main(["finetune", str(data), "gs://bucket/run", *flags]) == 1
    assert "could not write gs://bucket/run" in capsys.readouterr().err
    assert bucket.under("run/checkpoints/3/")

    bucket.refuses = lambda method, name: False
    assert main(["finetune", str(data), "gs://bucket/run", *flags]) == 0
    assert [step for step, _ in states] == [1, 2, 3, 3, 4]
    assert_same_bits(states[2][1], states[3][1])
    assert {name.partition("/")[0] for name in bucket.under("run/checkpoints/")} == {"3", "4"}
    trained = Adapter.load("gs://bucket/run")
    assert trained.fingerprint() == states[-1][1][0].fingerprint()
    assert all(np.any(b) for _, b in trained.weights.values())

    monkeypatch.delattr(finetuning, "_Trainer")
    assert main(["finetune", str(data), "gs://bucket/run", *flags, "--rank=2"]) == 2
    assert main(["finetune", str(data), "gs://absent/run", *flags]) == 2
