import dataclasses
import json
import sys

import pytest

from samesay import Sampling, ToolCall
from samesay.cli import terminal

TITLE, SPELLED = "\x1b]0;T\a", r"\x1b]0;T\x07"
SAYING = "Hi", "--seed=1", f"--choices={json.dumps([TITLE])}", "--num-pages=64"


@pytest.fixture
def on_terminal(monkeypatch, capsys):
    def on_terminal():
        for stream in (sys.stdout, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)

    return on_terminal


def test_a_reply_is_exact_in_a_file_and_spelled_out_on_a_terminal(run, on_terminal):
    assert run("generate", *SAYING)[:2] == (0, f"{TITLE}\n")
    record = run("generate", *SAYING, "--json")[1]
    on_terminal()
    assert run("generate", *SAYING)[:2] == run("replay", "-", "--num-pages=64", stdin=record)[:2] == (0, f"{SPELLED}\n")
    assert run("generate", *SAYING, "--n=2", "--best")[:2] == (0, f"{SPELLED}\n")


def test_a_records_fields_are_spelled_out_in_reports_and_errors(run, engine, on_terminal):
    [reply] = engine.generate([[5]], Sampling(max_tokens=1))
    other = reply.record | {"setup": reply.record["setup"] | {"kernels": TITLE}}
    on_terminal()
    report = run("explain", "-", "--no-run", stdin=json.dumps([reply.record, other]), model=None)[1]
    error = run("replay", "-", stdin=json.dumps({"record": reply.record, "model": f"./{TITLE}"}), model=None)[2]
    for text, spelled in ((report, json.dumps(TITLE)), (error, SPELLED)):
        assert (spelled in text, "\x1b" in text, "\a" in text) == (True, False, False)


def test_reasoning_and_calls_are_spelled_out_too(engine, on_terminal, capsys):
    *_, chunk = engine.stream([5], Sampling(max_tokens=1))
    reply = dataclasses.replace(chunk.reply, text="", tool_calls=[ToolCall(id="1", name="\x9b2J", arguments={})])
    on_terminal()
    terminal.print_stream([dataclasses.replace(chunk, text="", reasoning=TITLE, reply=reply)])
    out, err = capsys.readouterr()
    assert (r'"\x9b2J"' in out, err) == (True, f"\x1b[2m{SPELLED}\n\x1b[0m")
