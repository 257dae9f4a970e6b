"""A URL is never taken for a local folder with a colon in its name. tests/buckets has those that are used."""

import re
from pathlib import Path

import pytest

import samesay
from samesay import InputError, Sampling, storage
from samesay.model import Adapter, load, save
from samesay.model.checkpoints import loading


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("a\n")
    monkeypatch.chdir(tmp_path)
    yield
    assert [path.name for path in tmp_path.iterdir()] == ["in.txt"]


@pytest.mark.parametrize(
    "line",
    [
        "batch gs://bucket/in.txt out.jsonl",
        "batch in.txt gs://bucket/out.jsonl",
        "batch in.txt https://host/out.jsonl --coordinator=127.0.0.1:1 --process=1/2",
        "serve --record-log gs://bucket/log",
        "serve --token-file gs://bucket/token",
        "serve --tls-cert gs://bucket/cert --tls-key in.txt",
        "serve --tls-cert in.txt --tls-key gs://bucket/key",
        "replay gs://bucket/out.jsonl",
        "explain gs://bucket/out.jsonl",
        "eval gs://bucket/text",
        "eval --task gs://bucket/task.csv",
        "eval in.txt --plot gs://bucket/plot.png",
        "inspect Hi --html gs://bucket/page.html",
        "generate Hi --json-schema @gs://bucket/schema",
        "generate Hi --adapter s3://bucket/adapter",
        "generate Hi --draft hf://user/model",
        "serve --port=0 --load-adapter s3://bucket/lr=1",
        "finetune gs://bucket/data.txt out",
        "finetune in.txt out --held-out gs://bucket/data.txt",
        "finetune in.txt s3://bucket/run",
        "quantize model out --calibration gs://bucket/text",
        "quantize model file:///run",
        "quantize az://bucket/model out",
        "quantize model gs://bucket",
        "quantize model gs://bucket/a/../b",
        "quantize model gs://bucket/run#1",
    ],
)
def test_a_command_that_cannot_use_a_url_refuses_it_before_any_work(run, folder, monkeypatch, line):
    monkeypatch.delattr(loading, "open_model")
    status, _, errors = run(*line.split(), model=None if line.startswith("quantize") else folder)
    assert (status, errors.count("\n"), re.search(r"\w+://\S+", line)[0] in errors) == (2, 1, True), errors


def test_the_library_refuses_them_too(pretrained, engine, monkeypatch):
    for call in [
        lambda: load("s3://bucket/run"),
        lambda: save(pretrained(), Path("s3://bucket/run")),
        lambda: Adapter({"a": ([0], [0])}, (("a", 1.0),)).save("S3://bucket/run"),
        lambda: engine.generate(["Hi"], Sampling(adapter="s3://bucket/run")),
        lambda: samesay.Client("127.0.0.1:1", tls="s3://bucket/run"),
        lambda: (monkeypatch.setenv("SAMESAY_CACHE", "s3://bucket/run"), storage.cache_folder()),
    ]:
        with pytest.raises(InputError, match="s3://bucket/run"):
            call()


def test_a_local_path_may_have_a_colon(tmp_path):
    (tmp_path / "backup:").mkdir()
    assert [storage.as_url(x) for x in ("backup:/run", "./gs:/bucket", "run:1/a", "a=gs://b")] == [None] * 4
    (tmp_path / "backup:").rename("gs:")  # as a write that went astray would leave
    assert storage.as_url(Path("gs://bucket/run")) == "gs://bucket/run"
    (tmp_path / "gs:").rmdir()
