import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import pytest

from samesay import Sampling
from samesay.cli import processes
from samesay.serving.batches.results.output import Output
from samesay.serving.device.runner import Runner
from samesay.serving.outputs.records import llguidance_version
from samesay.version import __version__
from tests import families, tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"
FLAGS = ["--max-tokens", 6, "--num-pages", 64]
ROWS = [
    {"id": "first", "prompt": "the cab", "topic": {"a": 1}},
    {"prompt": "x" * 300},
    {"messages": [{"role": "user", "content": "Hi"}], "n": 3, "temperature": 0.5, "top_logprobs": 2},
    None,
    {"prompt": [5, 6, 7], "seed": 9, "max_tokens": 40},
    {"prompt": "last"},
]


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "in.jsonl", ROWS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(run, source, out):
    """Gives the exit status and standard error."""
    return lambda *flags, out=out: run("batch", source, out, *FLAGS, *flags)[::2]


@pytest.mark.slow
def test_a_joined_process_runs_a_copy_of_the_model_on_each_of_its_chips(batch, out, tmp_path, monkeypatch):
    batch("--seed", 3, out=tmp_path / "alone.jsonl")
    used, start, devices = [], Runner.start, jax.devices()[:2]

    def noted(runner, *arguments):
        used.append(runner._mesh.devices.item())
        return start(runner, *arguments)

    monkeypatch.setattr(processes, "join", lambda _: True)
    monkeypatch.setattr(
        processes, "jax", mock.Mock(wraps=jax, default_backend=lambda: "gpu", local_devices=lambda: devices)
    )
    monkeypatch.setattr(Runner, "start", noted)
    assert batch("--seed", 3)[0] == 3
    assert set(used) == set(devices)
    dealt, alone = ([line | {"record": None} for line in lines_of(path)] for path in (out, tmp_path / "alone.jsonl"))
    assert dealt == alone


def test_good_rows_get_the_librarys_replies_in_order_and_bad_ones_their_errors(batch, out, engine, run):
    status, errors = batch("--seed", 3)
    lines = lines_of(out)
    assert (status, "6 rows, 2 failed" in errors, "6/6 rows" in errors, "tokens/s" in errors) == (3, True, True, True)
    assert [line["line"] for line in lines] == [1, 2, 3, 3, 3, 4, 5, 6]
    assert (lines[0]["id"], lines[0]["topic"]) == ("first", {"a": 1})
    assert lines[1]["error"].startswith("line 2: the prompt has 301 tokens")
    assert lines[5]["error"].startswith("line 4: a row is an object")

    common, good = {"seed": 3, "max_tokens": 6}, [line for line in lines if "error" not in line]
    settings = [{}, {"n": 3, "temperature": 0.5, "top_logprobs": 2}, {"seed": 9, "max_tokens": 40}, {}]
    prompts = ["the cab", ROWS[2]["messages"], [5, 6, 7], "last"]
    for line, reply in zip(good, engine.generate(prompts, [Sampling(**common | x) for x in settings]), strict=True):
        expected = json.loads(json.dumps(vars(reply)))
        assert all(line[name] == value for name, value in expected.items() if value and name != "prompt_tokens")
    status, replayed, _ = run("replay", out, "--json", "--num-pages", 64)
    assert (status, [json.loads(x)["record"] for x in replayed.splitlines()]) == (0, [x["record"] for x in good])


def test_rows_choose_among_the_jobs_adapters(batch, source, out, engine, pretrained, tmp_path):
    families.random_adapter(pretrained().model, rank=3).save(tmp_path / "lora")
    write_rows(source, [{"prompt": "a", "adapter": name} for name in ("mine", str(tmp_path / "lora"), None)])
    assert batch("--seed", 3, "--load-adapter", f"mine={tmp_path / 'lora'}")[0] == 3
    mine, unknown, plain = lines_of(out)
    expected = engine.generate(
        ["a"] * 2, [Sampling(seed=3, max_tokens=6, adapter=x) for x in (tmp_path / "lora", None)]
    )
    assert [mine["record"], plain["record"]] == [reply.record for reply in expected]
    assert unknown["error"].startswith("line 2: there is no adapter named")


def test_cut_anywhere_it_resumes_to_the_same_bytes_under_the_seed_that_it_drew(batch, out):
    batch()
    whole = out.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in (1, ends[0], ends[1], ends[2] - 1, ends[3], ends[3] + 50, ends[5], len(whole)):
        out.write_bytes(whole[:cut])
        status, errors = batch("--max-batch", 64, "--no-prefix-cache")
        assert (out.read_bytes(), status, "6 rows, 2 failed" in errors) == (whole, 3, True)
    out.unlink()
    batch()
    assert out.read_bytes() != whole  # a new job, with a new seed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--temperature", 0.5], "in the settings, temperature was None and is 0.5"),
        (["--seed", 4], "seed was 3 and is 4"),
        (["--chat"], "chat was False"),
        (["--shard", "0/2", "--seed", 3], "shard was 0/1"),
        (["--max-context", 200], "in the setup, max_context was 256 and is 200"),
        ("input", "in the input, content was"),
        ("output", "it has 2 rows, where the input has 3"),
    ],
)
def test_it_does_not_mix_two_jobs_unless_told_to(batch, source, out, change, message):
    batch("--seed", 3)
    kept = b"".join(out.read_bytes().splitlines(keepends=True)[change == "output" : 5])
    out.write_bytes(kept + b'{"line": 4, "i')
    if change == "input":
        write_rows(source, [*ROWS, {"prompt": "more"}])
    flags, job = change if isinstance(change, list) else [], Path(f"{out}.job").read_bytes()
    status, errors = batch(*flags)
    assert (status, message in errors, "--force" in errors) == (2, True, True)
    assert (out.read_bytes(), Path(f"{out}.job").read_bytes()) == (kept + b'{"line": 4, "i', job)

    assert batch(*flags, "--force")[0] == 3
    assert (whole := out.read_bytes()).startswith(kept)
    assert lines_of(out)[-1]["line"] == (7 if change == "input" else 5 if "--shard" in flags else 6)
    assert (batch(*flags)[0], out.read_bytes()) == (3, whole)  # and from then on, this is the job


def test_it_overwrites_nothing_that_is_not_its_own(batch, source, out):
    out.write_text("precious\n")
    assert "no out.jsonl.job to resume it by" in batch("--force")[1]
    assert "the same file" in batch(out=source)[1]
    assert (out.read_text(), lines_of(source)) == ("precious\n", ROWS)
    out.unlink()
    batch()
    running = Output(out)
    assert "another job is writing" in batch()[1]
    running.close()
    out.write_bytes(damaged := out.read_bytes().replace(b'{"line": 2', b"\0\0\0"))
    assert "line 2 of" in batch()[1]
    assert out.read_bytes() == damaged


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shard", "0/2"], "shards need a --seed"),
        (["--shard", "2/2"], "--shard must be I/N"),
        (["--system", "s"], "--system needs --chat"),
        (["--stop-tokens", 999], "out of range"),
        (["--process", "0/2"], "go together"),
    ],
)
def test_a_fault_of_the_whole_job_is_not_blamed_on_its_rows(batch, out, flags, message):
    status, errors = batch(*flags)
    assert (status, message in errors) == (2, True)
    assert not out.exists() or not out.read_bytes()


def test_shards_together_hold_the_lines_of_one_run(batch, out, tmp_path):
    batch("--seed", 3)
    parts = [tmp_path / f"part{index}.jsonl" for index in range(4)]
    assert [batch("--seed", 3, "--shard", f"{i}/4", out=part)[0] for i, part in enumerate(parts)] == [0, 3, 0, 3]
    assert subprocess.check_output(["sort", "-s", "-t:", "-k2,2n", *parts]) == out.read_bytes()


def test_a_full_disk_loses_nothing_that_was_written(batch, out, tmp_path):
    batch("--seed", 3, out=tmp_path / "whole")
    whole, limits = (tmp_path / "whole").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
    try:
        status, errors = batch("--seed", 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, f"cannot write {out}: File too large" in errors, "the same command goes on" in errors) == (
        1,
        True,
        True,
    )
    assert out.read_bytes() == whole[: whole.rfind(b"\n", 0, len(whole) // 2) + 1]
    assert (batch("--seed", 3)[0], out.read_bytes()) == (3, whole)


def test_rows_that_a_failed_step_cut_short_are_left_for_the_next_run(batch, out, tmp_path, monkeypatch):
    batch("--seed", 3, out=tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "start", lambda *_: 1 / 0)
        status, errors = batch("--seed", 3)
    assert (status, "a step failed: ZeroDivisionError" in errors) == (1, True)
    assert (batch("--seed", 3)[0], out.read_bytes()) == (3, (tmp_path / "whole").read_bytes())


def test_a_row_is_not_written_off_for_the_memory_that_was_free_that_day(run, source, out, tmp_path, monkeypatch):
    flags = ["--max-tokens", 6, "--seed", 3]
    run("batch", source, tmp_path / "whole", *flags, "--num-pages", 64)
    monkeypatch.setattr("samesay.serving.execution.sizing._FIXED_BYTES", 0)
    monkeypatch.setattr("samesay.serving.execution.sizing._FIXED_TOKENS", 32)
    monkeypatch.setattr("samesay.memory.free_bytes", lambda _: None)
    status, _, errors = run("batch", source, out, *flags)
    assert (status, "line 5: a prompt of 3 tokens" in errors, lines_of(out)[-1]["line"]) == (1, True, 4)
    assert (run("batch", source, out, *flags, "--num-pages", 64)[0], out.read_bytes()) == (
        3,
        (tmp_path / "whole").read_bytes(),
    )


def test_a_template_that_shows_the_date_keeps_the_one_on_which_the_job_began(run, folder, source, out, tmp_path):
    shutil.copytree(folder, dated := tmp_path / "dated")
    (dated / "chat_template.jinja").write_text("{{ strftime_now('%Y %H %S') }}{{ messages[0].content }}")
    run("batch", source, out, *FLAGS, "--date", "1999-01-01", model=dated)
    whole = out.read_bytes()
    out.write_bytes(whole.partition(b"\n")[0] + b"\n")
    assert (run("batch", source, out, *FLAGS, model=dated)[0], out.read_bytes()) == (3, whole)
    assert tiny.byte_tokenizer().decode(lines_of(out)[2]["record"]["prompt_tokens"]) == "1999 00 00Hi"
    assert "shards need a --date" in run("batch", source, tmp_path / "o", "--seed=1", "--shard=0/2", model=dated)[2]


def test_an_input_that_changes_under_the_job_stops_it(batch, source, monkeypatch):
    begin = Output.begin
    monkeypatch.setattr(Output, "begin", lambda *x: (begin(*x), write_rows(source, ROWS[:2])))
    assert "was changed while the job was running" in batch()[1]


def test_a_job_of_format_1_resumes(run, tmp_path):
    shutil.copytree(FIXTURES / "batch-v1", job := tmp_path / "job")
    before = (job / "out.jsonl").read_bytes()
    status, _, errors = run("batch", job / "in.csv", job / "out.jsonl", *FLAGS)
    assert (status, "samesay was 0.1.0" in errors, "--force" in errors, "weights" in errors) == (2, True, True, False)
    status, _, errors = run("batch", job / "in.csv", job / "out.jsonl", *FLAGS, "--force")
    assert (status, "Resuming after line 4" in errors) == (3, True)
    assert (job / "out.jsonl").read_bytes().startswith(before)
    lines = lines_of(job / "out.jsonl")
    assert [(x["line"], x.get("sample")) for x in lines] == [(2, 0), (3, None), (4, 0), (4, 1), (5, 0)]
    assert {x["record"]["sampling"]["seed"] for x in lines if "record" in x} == {3}


@pytest.mark.parametrize(
    ("changes", "status"),
    [({"jax": "0.1", "kernels": "cpu-neon", "mesh": 4, "recipe": {}}, 3), ({"numerics": "cpu-0"}, 2)],
    ids=["noted", "deciding"],
)
def test_a_job_of_format_2_resumes_unless_its_bits_would_change(run, tmp_path, changes, status):
    shutil.copytree(FIXTURES / "batch-v2", job := tmp_path / "job")
    stored = json.loads((job / "out.jsonl.job").read_text())
    stored["setup"] |= {"samesay": __version__, "llguidance": llguidance_version(), **changes}
    tiny.write_json(job / "out.jsonl.job", stored)
    found, _, errors = run("batch", job / "in.csv", job / "out.jsonl", *FLAGS)
    assert (stored["version"], found, f"{next(iter(changes))} was" in errors) == (2, status, True)
    assert len(lines_of(job / "out.jsonl")) == (5 if status == 3 else 3)


@pytest.mark.long
def test_killed_at_random_moments_it_ends_byte_for_byte_the_same(run, folder, source, out, tmp_path):
    rng = random.Random(0)
    rows = [{"prompt": tiny.tokens(rng.randint(0, 20), i), "n": rng.randint(1, 3)} for i in range(1500)]
    run("batch", write_rows(source, rows), tmp_path / "whole", *FLAGS, "--seed", 3)
    whole = (tmp_path / "whole").read_bytes()
    command = [
        *map(str, [sys.executable, "-m", "samesay", "batch", source, out, "--model", folder, *FLAGS, "--seed", 3])
    ]
    for size in sorted(rng.sample(range(len(whole) // 2), 4)):
        with subprocess.Popen(command) as process:
            while process.poll() is None and not (out.exists() and out.stat().st_size > size):
                time.sleep(0.001)
            os.kill(process.pid, signal.SIGKILL)
        assert process.returncode == -signal.SIGKILL
        assert size < out.stat().st_size < len(whole)
    assert (subprocess.run(command, check=False).returncode, out.read_bytes()) == (3, whole)
