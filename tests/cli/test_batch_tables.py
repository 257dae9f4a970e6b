"""Jobs that read Parquet, make prompts from columns, and write tables."""

import csv
import datetime
import decimal
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from samesay import Sampling
from samesay.serving.batches.results import job_file
from samesay.serving.batches.results.output import Output
from samesay.serving.outputs.records import llguidance_version
from samesay.version import __version__
from tests import schemas, tiny
from tests.cli.test_batch import FIXTURES, FLAGS, ROWS, lines_of, write_rows

FORMS = "jsonl", "parquet", "csv", "tsv"
SEED = 2**64 - 1
LABEL = schemas.record(label={"enum": ["bug", "=fee"]}, error=schemas.FLAG)


def rows_of(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def write_tickets(path, count):
    rng = random.Random(0)
    bodies = [None if i % 97 == 5 else f"ticket {rng.getrandbits(rng.randint(1, 60)):x}" for i in range(count)]
    pq.write_table(pa.table({"id": range(count), "body": bodies}), path)
    return path


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batch(run):
    """Gives the exit status and standard error."""
    return lambda *arguments: run("batch", *FLAGS, *arguments)[::2]


def test_every_format_holds_the_same_bits_and_seeds(batch):
    source = write_rows(Path("in.jsonl"), ROWS)
    told = {batch(source, f"out.{x}", "--seed", SEED)[1].partition("Wrote out.")[2].partition(":")[2] for x in FORMS}
    lines, table = lines_of(Path("out.jsonl")), rows_of(Path("out.parquet"))
    assert (len(told), Path("out.parquet").read_bytes()[:4], lines[0]["record"]["sampling"]["seed"]) == (
        1,
        b"PAR1",
        SEED,
    )
    for line, row, *texts in zip(lines, table, rows_of(Path("out.csv")), rows_of(Path("out.tsv")), strict=True):
        tops = row["top_logprobs"] and [{str(x["token"]): x["logprob"] for x in top} for top in row["top_logprobs"]]
        row |= {name: json.loads(row[name]) for name in ("record", "topic") if row[name]} | {"top_logprobs": tops}
        assert {name: value for name, value in row.items() if value is not None or name == "id"} == line
        for cells in texts:
            names = line.keys() - {"id", "text", "error", "finish_reason"}
            assert {name: json.loads(cells[name]) for name in names} == {name: line[name] for name in names}
            assert cells["text"].removeprefix("'") == line.get("text", "").removeprefix("'")
    assert sorted(os.listdir()) == sorted(["in.jsonl", *(f"out.{x}{y}" for x in FORMS for y in ("", ".job"))])


def test_parquets_columns_keep_their_types_and_with_a_template_none_is_a_setting(batch, engine, monkeypatch):
    monkeypatch.setattr("samesay.serving.batches.parquet._MOST_ROWS", 2)
    monkeypatch.setattr("samesay.serving.batches.results.output._GROUP_BYTES", 3000)
    columns = {
        "id": pa.array([2**64 - 1 - i for i in range(5)], pa.uint64()),
        "question": pa.array(["a", "b", None, "d", "e"], pa.string_view()),
        "choices": [["x", "y"]] * 5,
        "seed": pa.array([0.1, float("nan"), None, float("inf"), 1], pa.float32()),
        "at": pa.array([1_700_000_000_123_456_789] * 5, pa.timestamp("ns", "UTC")),
        "text": pa.array(list("pqpqr")).dictionary_encode(),
        "a.b": [{"raw": b"\xff", "day": datetime.date(2024, 1, 2), "cost": decimal.Decimal("1.10")}] * 5,
    }
    pq.write_table(pa.table(columns), "in.parquet", row_group_size=3)
    flags = "--template", "{question} {{or}} {Choices}", "--seed=1", "--n=2"
    status, errors = batch("in.parquet", "out.parquet", *flags)
    out, twice = pq.read_table("out.parquet"), pq.read_table("in.parquet")
    assert (status, "settings" in errors, pq.read_metadata("out.parquet").num_row_groups > 1) == (0, False, True)
    for name in columns:
        kept = out["input_text" if name == "text" else name]
        assert (kept.type, repr(kept.to_pylist()[::2])) == (twice[name].type, repr(twice[name].to_pylist()))
    prompts = [f'{question} {{or}} ["x", "y"]' for question in ("a", "b", "", "d", "e")]
    replies = engine.generate(prompts, Sampling(seed=1, n=2, max_tokens=6))
    assert out["logprobs"].to_pylist() == [reply.logprobs for reply in replies]

    batch("in.parquet", "part.parquet", *flags, "--shard=1/3")
    assert repr(rows_of(Path("part.parquet"))) == repr([x for x in out.to_pylist() if x["line"] in (2, 5)])
    batch("in.parquet", "none.parquet", *flags, "--shard=5/6")
    assert pq.read_table("none.parquet").num_rows == 0
    batch("in.parquet", "out.jsonl", *flags)
    first = lines_of(Path("out.jsonl"))[0]
    assert [first[name] for name in ("id", "seed", "at", "a.b")] == [
        2**64 - 1,
        0.1,
        "2023-11-14 22:13:20.123456789Z",
        {"raw": "/w==", "day": "2024-01-02", "cost": "1.10"},
    ]


def test_otherwise_the_run_first_says_which_columns_are_settings(run):
    write_rows(Path("in.jsonl"), [{"prompt": "a", "Choices": ["x"], "top_k": None, "topic": 1}])
    errors = run("batch", "in.jsonl", "out.jsonl", model="./absent")[2]
    assert errors.startswith("Taking these columns as settings: 'Choices'. With --prompt-column or --template")


def test_a_labelling_job_gives_a_column_for_each_field_and_counts_the_answers(batch):
    pd.DataFrame({"body": list("abcdefg"), "label": ["bug"] * 7}).to_csv("in.csv", index=False)
    Path("template.txt").write_text("Label: {body}\r\n\r\n", "utf-16")
    flags = "--template=@template.txt", "--chat", f"--json-schema={json.dumps(LABEL)}", "--max-tokens=60", "--seed=1"
    status, errors = batch("in.csv", "out.parquet", *flags)
    frame = pd.read_parquet("out.parquet")
    answers = list(map(json.loads, frame["text"]))
    assert (status, list(frame["input_label"]), frame["error"].isna().all()) == (0, ["bug"] * 7, True)
    assert (list(frame["label"]), list(frame["answer_error"])) == tuple(
        [x[y] for x in answers] for y in ("label", "error")
    )
    counts = ", ".join(f'"{label}" {count}' for label, count in Counter(frame["label"]).most_common())
    assert f"Finish reasons: stop 7.\nCommonest label: {counts}.\nCommonest error: " in errors
    assert "[user]Label: a[assistant]" in tiny.byte_tokenizer().decode(json.loads(frame["record"][0])["prompt_tokens"])
    assert set(frame["label"]) == {"bug", "=fee"}
    batch("in.csv", "out.csv", *flags)
    assert list(pd.read_csv("out.csv")["label"]) == [x.replace("=", "'=") for x in frame["label"]]


def test_an_answer_that_its_constraint_does_not_accept_is_a_failed_row(batch):
    cut = [{"json_schema": LABEL}, {"regex": "x{9}"}, {"choices": ["xxxxx"]}, {"grammar": 'start: "xyzxyz"'}]
    cut += [{"tools": [{"name": "f"}], "tool_choice": "f", "tool_format": "llama", "messages": ROWS[2]["messages"]}]
    whole = [{"regex": "x{3,9}"}, {"choices": ["xxx"]}, {}]  # although they too run out of tokens
    write_rows(Path("in.jsonl"), [row if "messages" in row else {"prompt": "a", **row} for row in cut + whole])
    status, errors = batch("in.jsonl", "out.jsonl", "--max-tokens=3", "--seed=1")
    lines = lines_of(Path("out.jsonl"))
    assert (status, "8 rows, 5 failed" in errors, "Finish reasons: length 8." in errors) == (3, True, True)
    assert ["cut short at 3 tokens" in line.get("error", "") for line in lines] == [True] * 5 + [False] * 3
    assert lines[1]["text"] == "xxx"


def test_so_is_one_that_ends_as_its_tokens_run_out_but_fails_the_last_check(batch):
    twins = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2, "not": {"const": [1, 1]}}
    bias = dict.fromkeys(tiny.byte_tokenizer().encode("1", add_special_tokens=False).ids, 50)
    bias |= dict.fromkeys(tiny.byte_tokenizer().encode(" ", add_special_tokens=False).ids, -50)
    write_rows(Path("in.jsonl"), [{"prompt": "a", "json_schema": twins, "logit_bias": bias}])
    assert batch("in.jsonl", "out.jsonl", "--max-tokens=5")[0] == 3
    [line] = lines_of(Path("out.jsonl"))
    assert (line["text"], line["finish_reason"], "does not fit its schema" in line["error"]) == (
        "[1,1]",
        "length",
        True,
    )


@pytest.mark.parametrize("name", ["out.parquet", "out.csv"])
def test_stopped_anywhere_a_table_ends_with_the_same_bytes_and_is_never_seen_in_part(batch, name, monkeypatch):
    source, out, journal = write_rows(Path("in.jsonl"), ROWS), Path(name), Path(f"{name}.part")
    with monkeypatch.context() as patch:
        patch.setattr(Output, "finish", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        assert batch(source, out)[0] == 130
    lines, job = journal.read_bytes(), job_file.beside(out).read_bytes()
    assert not out.exists()
    told = batch(source, out)[1].partition("Wrote ")[2]
    whole = out.read_bytes()
    for cut in (1, len(lines) // 2, len(lines)):
        if cut < len(lines):  # otherwise it was killed between making OUT and removing the journal
            out.unlink()
            job_file.beside(out).write_bytes(job)
        journal.write_bytes(lines[:cut])
        Path(f"{name}.new").write_text("half a table")
        status, errors = batch(source, out)
        assert (status, errors.endswith(told), out.read_bytes(), len(os.listdir())) == (3, True, whole, 3)

    status, errors = batch(source, out)
    assert (status, errors.endswith(told.replace(":", " was already finished:", 1))) == (3, True)
    status, errors = batch(source, out, "--top-k=2", "--force")
    assert (status, "finished table of another job" in errors, out.read_bytes()) == (2, True, whole)
    out.unlink()
    assert (batch(source, out, "--top-k=2")[0], out.read_bytes() != whole) == (3, True)


def test_a_disk_that_fills_while_the_table_is_made_loses_nothing(batch, monkeypatch):
    source, limits, finish = (
        write_tickets(Path("in.parquet"), 4),
        resource.getrlimit(resource.RLIMIT_FSIZE),
        Output.finish,
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            Output, "finish", lambda *x: (resource.setrlimit(resource.RLIMIT_FSIZE, (99, limits[1])), finish(*x))
        )
        patch.setattr("samesay.cli.terminal.note", lambda _: None)
        try:
            status, _ = batch(source, "out.parquet", "--prompt-column=body")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, sorted(os.listdir())) == (1, ["in.parquet", "out.parquet.job", "out.parquet.part"])
    status, errors = batch(source, "out.parquet", "--prompt-column=body")
    assert (status, "Resuming after line 4" in errors, len(rows_of(Path("out.parquet")))) == (0, True, 4)


def test_forced_past_a_changed_input_each_row_keeps_the_columns_that_it_was_made_from(batch, monkeypatch):
    pq.write_table(pa.table({"q": ["a", "b"]}), "in.parquet")
    with monkeypatch.context() as patch:
        patch.setattr(Output, "finish", lambda *_: None)
        batch("in.parquet", "out.parquet", "--prompt-column=q")
    pq.write_table(pa.table({"q": ["x", "y", "z"]}), "in.parquet")
    assert "template was {'columns': ['q']" in batch("in.parquet", "out.parquet", "--template={q}")[1]
    assert batch("in.parquet", "out.parquet", "--prompt-column=q", "--force")[0] == 0
    assert [row["q"] for row in rows_of(Path("out.parquet"))] == ["a", "b", "z"]


def test_it_overwrites_no_table_that_is_not_its_own(batch):
    source, out = write_rows(Path("in.jsonl"), ROWS), Path("out.csv")
    out.write_text("precious")
    assert "no out.csv.job to resume it by" in batch(source, out)[1]
    shutil.copy(FIXTURES / "batch-v3" / "out.parquet.job", "out.csv.job")
    assert "this job did not write it" in batch(source, out)[1]
    running = Output(Path("other.parquet"))
    assert "another job is writing" in batch(source, "other.parquet")[1]
    assert Path("other.parquet.part").exists()
    running.close()
    assert (out.read_text(), sorted(os.listdir())) == ("precious", ["in.jsonl", "out.csv", "out.csv.job"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.parquet", "out.xlsx", "--prompt-column=body"], "does not write .xlsx"),
        (["in.parquet", "out.csv"], "its columns are 'id', 'body'. Choose one with --prompt-column"),
        (["in.parquet", "out.csv", "--template={bdoy}"], "no column named bdoy; its columns are 'id', 'body'"),
        (["in.parquet", "out.csv", "--template={body}", "--prompt-column=body"], "not allowed with"),
        (["in.parquet", "out.csv", "--prompt-column=body", "--encoding=cp1252"], "does nothing for Parquet"),
    ],
    ids=str,
)
def test_a_job_that_cannot_work_is_refused_before_a_model_is_looked_for(run, arguments, message):
    write_tickets(Path("in.parquet"), 2)
    status, _, errors = run("batch", *arguments, model="./absent")
    assert (status, message in errors, os.listdir()) == (2, True, ["in.parquet"])


def test_without_pyarrow_one_line_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    errors = run("batch", write_rows(Path("in.jsonl"), ROWS[:1]), "out.parquet", model="./absent")[2]
    assert errors == "samesay: error: Parquet needs pyarrow; install it with: pip install 'samesay[parquet]'\n"


def copy_job(fixture, name, new_name):
    """Copies an unfinished job, as if this release had begun it."""
    for path in (FIXTURES / fixture).iterdir():
        shutil.copy(path, path.name.replace(name, new_name))
    stored = json.loads(Path(f"{new_name}.job").read_text())
    stored["setup"] |= {"samesay": __version__, "llguidance": llguidance_version()}
    tiny.write_json(Path(f"{new_name}.job"), stored)
    return stored["version"]


def test_json_lines_that_an_earlier_release_began_under_a_tables_name_resume(batch, run):
    assert copy_job("batch-v2", "out.jsonl", "out.parquet") == 2
    status, errors = batch("in.csv", "out.parquet")
    assert (status, "begun as JSON Lines" in errors, len(lines_of(Path("out.parquet")))) == (3, True, 5)
    assert run("replay", "out.parquet", "--id=d", "--num-pages=64", model=None)[0] == 0


def test_a_job_of_format_3_resumes(batch):
    assert copy_job("batch-v3", "out.parquet", "out.parquet") == 3
    flags = "--template=Say {prompt}", "--n=2"
    status, errors = batch("in.csv", "out.parquet", *flags)
    batch("in.csv", "whole.parquet", *flags, "--seed=3")
    resumed, whole = ([row | {"record": None} for row in rows_of(Path(x))] for x in ("out.parquet", "whole.parquet"))
    assert (status, "Resuming after line 4" in errors, len(whole), resumed) == (3, True, 7, whole)


def command_for(folder, source, out, *flags):
    arguments = "batch", source, out, "--model", folder, "--prompt-column=body", "--seed=3", *FLAGS, *flags
    return [sys.executable, "-m", "samesay", *map(str, arguments)]


KILLED_WHILE_WRITING = """
import signal, pyarrow.parquet, samesay.__main__
pyarrow.parquet.ParquetWriter.close = lambda _: signal.raise_signal(signal.SIGKILL)
samesay.__main__.run()
"""


@pytest.mark.parametrize(
    ("count", "kills"), [pytest.param(1000, 1, marks=pytest.mark.slow), pytest.param(10_000, 8, marks=pytest.mark.long)]
)
def test_a_parquet_job_killed_at_random_moments_ends_with_the_rows_of_one_left_alone(batch, folder, count, kills):
    source, journal = write_tickets(Path("in.parquet"), count), Path("out.parquet.part")
    batch(source, "whole.parquet", "--prompt-column=body", "--seed=3")
    sizes = sorted(random.Random(0).sample(range(500 * count), kills))
    command = command_for(folder, source, "out.parquet")
    for size in sizes:
        with subprocess.Popen(command) as process:
            while process.poll() is None and not (journal.exists() and journal.stat().st_size > size):
                time.sleep(0.001)
            process.kill()
        assert (process.returncode, Path("out.parquet").exists()) == (-signal.SIGKILL, False)
    status = subprocess.call([sys.executable, "-c", KILLED_WHILE_WRITING, *command[3:]])
    assert (status, Path("out.parquet.new").exists(), Path("out.parquet").exists()) == (-signal.SIGKILL, True, False)
    assert batch(source, "out.parquet", "--prompt-column=body")[0] == 3
    assert Path("out.parquet").read_bytes() == Path("whole.parquet").read_bytes()
    assert pq.read_table("out.parquet")["id"].to_pylist() == list(range(count))


@pytest.mark.long
def test_a_parquet_jobs_memory_is_flat_from_ten_to_a_hundred_thousand_rows(folder):
    peaks = []
    for count in (10_000, 100_000):
        command = command_for(folder, write_tickets(Path("in.parquet"), count), f"{count}.parquet")
        # A process inherits its parent's peak, so a small one stands between.
        script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(-1)[2])"
        peaks.append(int(subprocess.check_output([sys.executable, "-c", script, *command])) / 1024)
        assert pq.read_metadata(f"{count}.parquet").num_rows == count
    print(f"Peak memory in MiB: {peaks}")
    assert peaks[1] < peaks[0] + 32
