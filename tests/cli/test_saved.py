"""replay, explain and inspect, on the rows of a job's output."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from samesay.cli.main import main
from tests import families, tiny
from tests.cli.test_batch import FLAGS, lines_of, write_rows

ROWS = [
    {"id": "=a", "prompt": "a", "model": "the user's own column"},
    {"id": 7, "prompt": "a", "seed": 2**64 - 1, "top_k": 5, "n": 2},
    {"id": "tuned", "prompt": "a", "adapter": "mine"},
    {"id": "bad"},
]
POOL = "--num-pages=64"


@pytest.fixture(scope="module")
def jobs(folder, pretrained, tmp_path_factory):
    """A folder with one job in each format. Its model and adapter were named by relative paths."""
    root = tmp_path_factory.mktemp("jobs")
    families.random_adapter(pretrained().model, rank=3).save(root / "lora")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        write_rows(Path("in.jsonl"), ROWS)
        for out in ("out.jsonl", "out.parquet", "out.csv"):
            flags = *map(str, FLAGS), "--seed=3", "--load-adapter=mine=lora", f"--model={os.path.relpath(folder)}"
            assert main(["batch", "in.jsonl", out, *flags]) == 3
    return root


@pytest.fixture
def lines(jobs):
    return lines_of(jobs / "out.jsonl")


@pytest.fixture
def replay(run):
    """Gives the exit status, the records that came out, and standard error."""

    def replay(*arguments, model=None):
        status, out, errors = run("replay", *arguments, "--json", POOL, model=model)
        return status, [json.loads(line)["record"] for line in out.splitlines()], errors

    return replay


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet", "out.csv"])
def test_replay_finds_rows_and_their_model_and_adapter(replay, jobs, lines, name):
    records = [line.get("record") for line in lines]
    assert replay(jobs / name)[:2] == (0, records[:4])
    assert replay(jobs / name, "--id=7", "--line=1", "--id", "=a")[:2] == (0, [records[x] for x in (1, 2, 0, 0)])
    assert "has no record: line 4: it has no prompt" in replay(jobs / name, "--id=bad")[2]


def test_so_it_does_in_a_job_that_is_under_way_and_in_rows_that_pandas_chose(replay, jobs, lines, folder, tmp_path):
    shutil.copy(jobs / "out.parquet.job", tmp_path)
    (tmp_path / "out.parquet.part").write_bytes((jobs / "out.jsonl").read_bytes()[:-20])
    assert replay(tmp_path / "out.parquet", "--line=2", "--sample=1")[:2] == (0, [lines[2]["record"]])
    chosen = pd.read_parquet(jobs / "out.parquet").query("sample == 1")[["line", "record"]].astype({"line": float})
    chosen.rename(columns=str.title).to_csv(tmp_path / "chosen.csv", sep=";")
    assert replay(tmp_path / "chosen.csv", "--line=2", model=folder)[:2] == (0, [lines[2]["record"]])


def test_what_cannot_be_found_is_asked_for_by_its_flag(run, replay, jobs, lines, folder, tmp_path, monkeypatch):
    shutil.copy(jobs / "out.jsonl", out := tmp_path / "out.jsonl")
    monkeypatch.setattr("samesay.cli.flags.DEFAULT_MODEL", str(tiny.write(tmp_path / "other", seed=1)))
    assert "or in a .job beside it. Name its own with --model" in replay(out, "--line=1")[2]
    assert "with --model" in run("explain", out, "--id=7", model=None)[2]
    assert "say where it is with --load-adapter" in replay(out, "--id=tuned", model=folder)[2]
    flag = f"--load-adapter={jobs / 'lora'}"
    assert replay(out, "--id=tuned", flag, model=folder)[:2] == (0, [lines[3]["record"]])

    job = json.loads((jobs / "out.jsonl.job").read_text())
    job["sources"] |= {"model": "/gone", "adapters": dict.fromkeys(job["sources"]["adapters"], "/gone")}
    tiny.write_json(tmp_path / "out.jsonl.job", job)
    assert replay(out)[2] == "samesay: error: there is no folder /gone. Say where the record's model is with --model\n"
    assert "the adapter that was at /gone" in replay(out, "--id=tuned", model=folder)[2]


def test_explain_takes_two_rows_or_one_row_of_two_jobs(run, jobs):
    def explain(*arguments):
        return json.loads(run("explain", *arguments, "--json", model=None)[1])

    found = explain(jobs / "out.parquet", "--line=1", "--id=tuned")
    assert (found["causes"], [side["reproduced"] for side in found["sides"]]) == (["adapter"], [True, True])
    both = jobs / "out.csv", jobs / "out.jsonl", "--no-run"
    assert explain(*both, "--id=tuned")["same"]
    assert explain(*both, "--id=7", "--sample=0", "--sample=1")["causes"] == ["seed"]


def test_inspect_takes_a_rows_prompt_and_settings_and_flags_change_them(run, jobs, lines):
    def inspect(*arguments):
        return json.loads(run("inspect", jobs / "out.parquet", *arguments, "--json", POOL, model=None)[1])

    found = inspect("--id=7", "--sample=1")
    assert (found["reply"]["logprobs"], found["stages"][1]["kept"]) == (lines[2]["logprobs"], 5)
    assert inspect("--id=7", "--sample=1", "--top-k=2")["stages"][1]["kept"] == 2
    assert inspect("--line=3")["reply"]["logprobs"] == lines[3]["logprobs"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay", "--id=8"], "has the id '8'"),
        (["replay", "--sample=0"], "--sample needs --id or --line"),
        (["replay", "--id=7", "--sample=2"], "no sample 2; it has 0, 1"),
        (["explain"], "there are more in"),
        (["explain", "--line=1"], "choose with --id, --line or --sample"),
        (["inspect", "--id=7"], "line 2 sample 0, line 2 sample 1"),
        (["inspect", "--line=1", "--raw"], "do nothing for a row"),
    ],
    ids=str,
)
def test_a_choice_that_does_not_fit_is_refused_before_a_model_is_looked_for(run, jobs, arguments, message):
    status, _, errors = run(*arguments, jobs / "out.csv", model="./absent")
    assert (status, message in errors) == (2, True)
