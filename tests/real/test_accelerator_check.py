import json
import os
import subprocess
import sys
import time
import types

import pytest

from scripts.accelerator import main


@pytest.mark.real
def test_it_runs_at_toy_size(tmp_path):
    command = ["scripts/accelerator-check", "--toy", "--seconds", "1500", "--out", tmp_path / "out.json"]
    done = subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert {case["status"] for case in cases} == {"ok"}
    assert {case["section"] for case in cases} == {"summary", *(name for group, _ in main.GROUPS for name in group)}


WORKER = """
import json, os, sys, time
from scripts.accelerator import worker
cases = {"raises": lambda: 1 / 0, "dies": lambda: os._exit(3)}
cases |= {"works": lambda: {"x": 1}, "hangs": lambda: time.sleep(60)}
for name, case in cases.items():
    if name not in json.loads(sys.argv[1])["skip"]:
        worker.run(name, case, alone=True)
"""


@pytest.mark.slow
def test_it_goes_on_past_a_case_that_raises_or_dies_and_ends_one_that_hangs(tmp_path, monkeypatch):
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda c, **others: start([c[0], "-c", WORKER, c[-1]], **others))
    main.run_section(
        "engine", main.Report(tmp_path / "out.json"), types.SimpleNamespace(toy=True), time.monotonic() + 6
    )
    assert [
        (x["name"], x["status"], *x["figures"].values())
        for x in json.loads((tmp_path / "out.json").read_text())["cases"]
    ] == [
        ("raises", "FAILED", "ZeroDivisionError: division by zero"),
        ("dies", "FAILED", "its process ended with status 3"),
        ("works", "ok", 1),
        ("hangs", "FAILED", "its time ran out"),
        ("the rest", "FAILED", "its time ran out"),
    ]
