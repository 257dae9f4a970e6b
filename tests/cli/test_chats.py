"""The settings of chats, as flags and in a batch's rows."""

import csv
import json

from tests import chatting
from tests.chatting import assistant, read, user

CHAT = [user("<|close|>"), assistant("b")]
SETTINGS = {"continue_final_message": True, "template_args": {"persona": "a"}, "allow_control_tokens": True}


def test_generate_takes_them_as_flags(run, tmp_path):
    flags = "--continue-final-message", "--template-args", '{"persona": "a"}', "--allow-control-tokens"
    model = chatting.write(tmp_path)
    _, out, _ = run("generate", json.dumps(CHAT), "--messages", "--json", "--max-tokens", 1, *flags, model=model)
    assert json.loads(out)["record"]["prompt_tokens"] == read(model).encode_chat(CHAT, **SETTINGS)


def test_chat_refuses_an_argument_once_and_not_at_every_turn(run):
    status, _, err = run("chat", "--template-args", '{"a": 1}', stdin="a\nb\n")
    assert (bool(status), err.count("never reads")) == (True, 1)


def test_a_table_takes_them_as_columns(run, tmp_path):
    model, rows, out = chatting.write(tmp_path / "model"), tmp_path / "rows.csv", tmp_path / "out.jsonl"
    with rows.open("w", newline="") as file:
        cells = list(map(json.dumps, [CHAT, *SETTINGS.values()]))
        csv.writer(file).writerows([["messages", *SETTINGS], cells, [cells[0], "", "", ""]])
    run("batch", rows, out, "--max-tokens", 1, model=model)
    prompts = [json.loads(line)["record"]["prompt_tokens"] for line in out.read_text().splitlines()]
    assert prompts == [read(model).encode_chat(CHAT, **SETTINGS), read(model).encode_chat(CHAT)]
