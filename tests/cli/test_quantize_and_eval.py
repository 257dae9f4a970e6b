import json
import re
import subprocess
import sys

import pytest

from samesay import InputError
from samesay.cli import quantize
from samesay.lab import Gptq
from tests.lab.test_quantizing import TEXT


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-16")
    return tmp_path / "text.txt"


@pytest.mark.slow
def test_quantise_then_evaluate_generate_and_replay(run, folder, text, tmp_path):
    out, picture = tmp_path / "out", tmp_path / "picture.png"
    status, _, err = run("quantize", folder, out, "--calibration", text, "--window", 64, "--windows", 40, model=None)
    assert (status, err.splitlines()[-1].startswith(f"Wrote {out}")) == (0, True)

    arguments = ["eval", text, "--window", 150, "--windows", 2, "--config", "int4", "--config", f"model={out}"]
    exact, rounded, solved = map(json.loads, run(*arguments, "--json")[1].splitlines())
    assert exact["kl"] == 0 < solved["kl"] < rounded["kl"]
    status, table, _ = run(*arguments, "--plot", picture)
    assert (status, table.splitlines()[2].split()[:2]) == (0, ["int4", f"{rounded['perplexity']:.3f}"])
    assert picture.read_bytes().startswith(b"\x89PNG")

    _, line, _ = run(
        "generate",
        "Hi",
        "--json",
        "--kv-quant",
        "int8",
        "--kv-budget",
        40,
        "--max-tokens",
        40,
        "--ignore-eos",
        model=out,
    )
    record = json.loads(line)["record"]
    assert (record["model"]["recipe"]["method"], record["model"]["kv_quant"], record["sampling"]["kv_budget"]) == (
        "gptq",
        "int8",
        40,
    )
    assert run("replay", "-", "--json", stdin=line, model=None)[:2] == (0, line)


@pytest.mark.long
def test_the_default_needs_no_text_and_shows_each_stage_once(folder, tmp_path):
    command = [sys.executable, "-m", "samesay", "quantize", folder, tmp_path / "out", "--window=32", "--windows=8"]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stderr
    assert re.search("Loading the model.*Writing: 100%.*GPTQ: 100%.*Saving.*Wrote", shown, re.DOTALL)
    assert shown.count("Loading the model") == 1


@pytest.mark.parametrize(
    ("arguments", "gptq"),
    [
        ("", Gptq()),
        ("--seed 3 --windows 8 --no-correct-drift", Gptq(seed=3, windows=8, correct_drift=False)),
        ("--calibration TEXT --int8-share 0", Gptq(text=TEXT, int8_share=0)),
        ("--no-gptq", None),
        ("--quant nf4", None),
    ],
)
def test_int4_gets_gptq_unless_it_is_turned_off(run, folder, text, tmp_path, monkeypatch, arguments, gptq):
    given = []

    def refuse(*_, gptq, **__):
        given.append(gptq)
        raise InputError("far enough")

    monkeypatch.setattr(quantize, "quantize", refuse)
    run("quantize", folder, tmp_path / "out", *(text if x == "TEXT" else x for x in arguments.split()), model=None)
    assert given == [gptq]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quantize MODEL MODEL", "already exists"),
        ("quantize MODEL OUT --no-gptq --damping 0.1", "--damping is for GPTQ"),
        ("quantize MODEL OUT --no-gptq --calibration TEXT", "--calibration is for GPTQ"),
        ("quantize MODEL OUT --quant nf4 --seed 1", "GPTQ applies to int4 only"),
        ("quantize MODEL OUT --calibration TEXT --seed 1", "seed is for text that the model writes"),
        ("quantize MODEL OUT --int8-share 2", "int8_share must be"),
        ("quantize MODEL OUT", "window is 512 tokens, but the model's context is 256"),
        ("quantize MODEL OUT --calibration TEXT --damping 0", "damping must be"),
        ("quantize MODEL OUT --calibration absent.txt", "cannot read absent.txt"),
        ("quantize MODEL OUT --quant int2", "quant is 'int2'"),
        ("eval TEXT --model MODEL --config int5", "--config int5: quant is 'int5'"),
        ("eval TEXT --model MODEL --config budget=9", "budget is unknown"),
        ("eval TEXT --model MODEL --config int4,nf4", "repeated"),
        ("eval TEXT --model MODEL --config kv_budget=half", "kv_budget must be"),
        ("eval TEXT --model MODEL --config keep=recent", "needs a kv_budget"),
        ("eval TEXT --model MODEL --config model=./absent", "no folder ./absent"),
        ("eval TEXT --model MODEL --plot picture.bmp", "must end in"),
        ("eval TEXT --model MODEL --plot absent/picture.png", "cannot write"),
        ("eval TEXT --model MODEL", "context is 256"),
        ("generate Hi --model MODEL --kv-quant int2", "kv_quant is 'int2'"),
        ("generate Hi --model MODEL --kv-quant int4 --page-size 5", "page_size is 5, but with an int4 cache"),
        ("eval TEXT --model MODEL --recall --window 200", "to hold the facts"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(run, folder, text, tmp_path, arguments, message):
    paths = {"MODEL": folder, "TEXT": text, "OUT": tmp_path / "out"}
    status, out, err = run(*(paths.get(word, word) for word in arguments.split()), model=None)
    [line] = err.splitlines()
    assert (status > 0, out, message in line) == (True, "", True)
    assert list(tmp_path.iterdir()) == [text]
