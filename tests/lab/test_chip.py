"""`samesay check --speed`, on mock cases. tests/real/test_accelerator_check.py runs the real ones."""

import dataclasses
import json
import signal

import pytest

from samesay.cli import speed
from samesay.cli.main import main
from samesay.lab.chip import report, sections
from samesay.lab.chip.cases import DECODE, FREE, SHARE, Result, Setting
from samesay.lab.chip.sections import Section, Supervisor


def mock(name, **others):
    return Section(name, f"tests.lab.chip_cases:{name}", 1, **others)


def outcomes(section, seconds=60, patience=60):
    supervisor = Supervisor([], lambda results: None)
    supervisor.run_section(section, seconds, patience)
    return [(result.name, result.status, *result.figures.values()) for result in supervisor.results]


def test_a_case_that_raises_dies_or_hangs_loses_no_other():
    assert outcomes(mock("troubled", timed=True), patience=2) == [
        ("raises", "FAILED", "ZeroDivisionError: division by zero"),
        ("dies", "FAILED", "its process ended with status 3"),
        ("hangs", "FAILED", "its time ran out; raise --seconds"),
        ("finds a fault", "FAILED", "wrong"),
        ("works", "ok", 1),
    ]


def test_of_cases_that_run_side_by_side_only_the_one_at_fault_is_blamed():
    assert outcomes(mock("deadly")) == [("bystander", "ok"), ("dies", "FAILED", "its process ended with status 3")]


def test_a_section_ends_when_its_time_is_up_or_its_cases_cannot_be_listed():
    assert outcomes(mock("slow"), seconds=0.3)[-1] == ("the rest", "FAILED", "its time ran out; raise --seconds")
    assert outcomes(mock("unlisted")) == [("the rest", "FAILED", "ValueError: no kernels")]


@pytest.fixture
def check(monkeypatch, capsys):
    monkeypatch.setattr(sections, "DEVICE", mock("device"))
    xla = dataclasses.replace(mock("told", kernels="xla"), name="xla-told")
    monkeypatch.setattr(speed, "SECTIONS", [mock("unlisted"), mock("told"), xla, mock("interrupted", timed=True)])
    return lambda *flags: (main(["check", *map(str, flags)]), *capsys.readouterr())


def test_the_command_prints_and_keeps_what_passed_beside_what_failed(check, tmp_path):
    path = tmp_path / "new" / "out.json"
    status, out, _ = check("--speed", "--shape", "1B", "--only", "told", "xla-told", "unlisted", "--out", path)
    assert (status, "| Mock" in out, "ValueError: no kernels" in out) == (1, True, True)
    cases = {case["section"]: case["figures"] for case in json.loads(path.read_text())["cases"]}
    assert cases["told"] == {"kernels": None, "shapes": ["1B"], "chip": "Mock", "platform": "gpu"}
    assert cases["xla-told"]["kernels"] == "xla"


def test_ctrl_c_ends_the_worker_and_prints_what_there_is(check, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    status, out, _ = check("--speed", "--only", "told", "interrupted")
    assert (status, "told: told" in out, "interrupted" in out) == (130, True, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--speed", "--model", "x"], "--model cannot be used with --speed"),
        (["--speed", "--no-invariant"], "--no-invariant cannot be used with --speed"),
        (["--speed", "--seed", 0], "--seed cannot be used with --speed"),
        (["--shape", "1B"], "--shape does nothing without --speed"),
        (["--speed", "--seconds", "nan"], "--seconds must be a finite number above 0"),
        (["--speed", "--seconds", 0], "--seconds must be a finite number above 0"),
        (["--speed", "--out", "."], "cannot write .: Is a directory"),
        (["--speed", "--out", "gs://bucket/x.json"], "--out must be a local file"),
    ],
)
def test_bad_flags_are_refused_before_any_work(check, flags, message):
    status, out, err = check(*flags)
    assert (status, out, message in err) == (2, "", True)


@pytest.mark.parametrize(
    ("asked", "platform", "free", "shapes"),
    [
        ([], "gpu", 29.5, ["8B", "1B"]),
        ([], "tpu", 15, ["1B"]),
        ([], "gpu", None, ["1B"]),
        ([], "cpu", 500, ["1B"]),
        (["1B", "8B"], "gpu", 15, ["8B", "1B"]),
    ],
)
def test_the_shapes_are_those_that_fit_unless_others_are_asked_for(asked, platform, free, shapes):
    assert list(Setting(asked, {"platform": platform, FREE: free}).models) == shapes


def test_the_ratios_leave_out_only_what_needs_a_failed_case():
    rates = {
        "engine": {"bfloat16": 100, "int8": 160, "bfloat16, not invariant": 125},
        "xla-engine": {"bfloat16": 60, "int8": 80, "int4": 90, "bfloat16, not invariant": 120},
        "transformers": {"bfloat16": 25},
    }
    results = [
        Result(section, f"8B {name}", "ok", {DECODE: rate, SHARE: rate / 200})
        for section, cases in rates.items()
        for name, rate in cases.items()
    ]
    assert report.ratios([*results, Result("engine", "8B int4", "FAILED", {"error": "no"})]) == {
        "8B bfloat16, over copy bandwidth": 0.5,
        "8B int8, over bfloat16": 1.6,
        "8B bfloat16 on xla, over our kernels": 0.6,
        "8B int8 on xla, over our kernels": 0.5,
        "8B with the promise, over without": 0.8,
        "8B with the promise, over without, on xla": 0.5,
        "8B ours, over transformers": 4,
    }


def test_the_report_tells_a_broken_promise_from_one_that_was_not_shown():
    trials = {"a": ("ok", {}), "b": ("FAILED", {"broken": ["streamed"]}), "c": ("FAILED", {"error": "no time"})}
    table = report.markdown([Result("promise", name, *outcome) for name, outcome in trials.items()])
    assert "| held (a); BROKEN (b); not shown (c) |" in table
    assert "| the promise on xla    | not tried" in table


def test_an_errors_text_stays_text():
    table = report.markdown([Result("engine", "x", "FAILED", {"error": "a|b\n<img> *[c](d)* `\\` \x1b[2J"})])
    assert table.splitlines()[-1].endswith(r"| error: a\|b \<img\> \*\[c\](d)\* \`\\\` \\x1b\[2J |")
