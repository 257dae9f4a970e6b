"""Files of training data in every format, and a batch job's output among them."""

import json
from pathlib import Path
from string import ascii_letters

import pandas as pd
import pytest

from samesay import InputError
from samesay.cli.main import main
from samesay.serving.batches.results import csv_file
from samesay.serving.batches.results.layout import Layout
from tests import chatting
from tests.chatting import assistant, calling, user
from tests.lab.training_data import CHAT, counted_text, examples_in, write_rows

FIXTURES = Path(__file__).parents[1] / "fixtures"
LINES = '{"prompt": "é?", "completion": " oui"}\n{"text": "non"}\n'


def as_drawn(lines):
    """Each reply after its prompt, and which tokens count."""
    pairs = [(line["record"]["prompt_tokens"], line["tokens"]) for line in lines if not line.get("error")]
    return [(prompt + reply, [False] * len(prompt) + [True] * len(reply)) for prompt, reply in pairs]


def lines_of(path):
    return list(map(json.loads, path.read_text().splitlines(keepends=True)))


@pytest.fixture
def job_lines():
    text = (FIXTURES / "batch-v3/out.parquet.part").read_text()
    return list(map(json.loads, text[: text.rindex("\n")].split("\n")))


@pytest.mark.parametrize(
    ("name", "content", "options", "refusal"),
    [
        ("data.txt", LINES.encode(), {"format": "jsonl"}, "starts like JSON Lines; say which it is with --format"),
        ("data.txt", b'{"text": "non"}', {"format": "jsonl"}, "starts like JSON Lines"),
        ("data.txt", "prompt\tcompletion\né?\t oui\n".encode(), {"format": "tsv"}, "starts like a table"),
        ("data.txt", "non".encode("utf-16-le"), {"encoding": "utf-16-le"}, "no byte-order mark, use --encoding"),
        ("data.jsonl", LINES.encode("utf-16-be"), {"encoding": "utf-16-be"}, "no byte-order mark, use --encoding"),
        ("data.csv", "Prompt;Completion\né?; oui\n".encode("cp1252"), {"encoding": "cp1252"}, "line 2 is not valid"),
    ],
)
def test_a_file_that_is_not_what_its_name_says_is_refused_until_an_option_tells(
    folder, tmp_path, name, content, options, refusal
):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=refusal):
        examples_in(path, folder)
    found = counted_text(examples_in(path, folder, **options), folder)
    assert found in ([" oui</s>", "non</s>"], [" oui</s>"], ["non</s>"])


@pytest.mark.parametrize(
    ("name", "content", "refusal"),
    [
        ("data.jsonl", '{"text": "a"}\n{"text": "a", "text": "b"}', "line 2: .*'text' is there twice"),
        ("data.jsonl", '{"messages": [{"role": "user", "role": "assistant"}]}', "line 1: .*'role' is there twice"),
        ("data.csv", "text,text\na,b", "the column 'text' 2 times"),
        ("data.csv", "question,answer\na,b", "no column named text or .*; its columns are 'question', 'answer'"),
        ("data.csv", "prompt,completion\na,b\nc,", "line 3: a row has .* but this has prompt$"),
        ("data.json", '[\n{"text": "a"}\n]', "one JSON document"),
    ],
)
def test_a_file_that_would_be_read_in_part_is_refused(folder, tmp_path, name, content, refusal):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=refusal):
        examples_in(tmp_path / name, folder)


def test_the_command_passes_on_the_format_and_the_encoding(folder, tmp_path, capsys):
    (data := tmp_path / "data.txt").write_bytes('{"text": 5}'.encode("utf-16-le"))
    flags = f"--model={folder}", "--format=jsonl", "--encoding=utf-16-le"
    assert main(["finetune", str(data), str(tmp_path / "out"), *flags]) == 2
    assert "line 1: text must be text" in capsys.readouterr().err


def test_a_text_file_is_one_text_and_a_name_that_tells_nothing_means_json_lines(folder, tmp_path):
    (tmp_path / "a.txt").write_text("one\n\n{two}\n", "utf-16", newline="\r\n")
    assert counted_text(examples_in(tmp_path / "a.txt", folder), folder) == ["one\n\n{two}\n</s>"]
    (tmp_path / "train").write_text(LINES, "utf-8")
    assert counted_text(examples_in(tmp_path / "train", folder), folder) == [" oui</s>", "non</s>"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_a_table_gives_the_examples_that_json_lines_do(folder, tmp_path, caplog, suffix):
    tools = [[{"name": name, "parameters": {"properties": {name: {"type": "string"}}}}] for name in "fg"]
    rows = [
        {"messages": [user("Q"), calling({"f": "1"}), assistant("A", weight=0)], "tools": tools[0]},
        {"messages": [user("Q"), calling({"g": "2"}), *CHAT], "tools": tools[1], "choices": "not a setting"},
        {"text": 'a,"b"\n\tc', "temp": "nor a misspelt one"},
        *[{"prompt": "Q", "completion": " A"}] * 2,
    ]
    if suffix == "parquet":
        pd.DataFrame(rows).to_parquet(path := tmp_path / "data.parquet")
    else:
        cells = [{name: x if isinstance(x, str) else json.dumps(x) for name, x in row.items()} for row in rows]
        pd.DataFrame(cells).to_csv(path := tmp_path / f"data.{suffix}", sep={"csv": ",", "tsv": "\t"}[suffix])
    assert examples_in(path, folder) == examples_in(write_rows(tmp_path / "data.jsonl", rows), folder)
    assert not caplog.text


def test_a_jobs_output_gives_each_prompt_and_reply_with_the_loss_on_the_reply(folder, tmp_path, job_lines, caplog):
    carrying = [line | {"Text": "carried", "Error": "too", "completion": "and this"} for line in job_lines]
    assert examples_in(write_rows(tmp_path / "out.jsonl", carrying), folder) == as_drawn(job_lines)
    assert "1 of the job's rows failed" in caplog.text


def test_a_jobs_table_may_have_been_saved_again_with_other_capitals(folder, tmp_path, job_lines):
    csv_file.write(path := tmp_path / "out.csv", job_lines, Layout.of(job_lines, None), ";")
    header, _, rows = path.read_bytes().partition(b"\n")
    path.write_bytes(header.title() + b"\n" + rows)
    assert examples_in(path, folder) == as_drawn(job_lines)


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"record": None}, 'has no field "record"'),
        ({"tokens": None}, "needs its tokens"),
        ({"tokens": [5, -1]}, "a token id must be"),
        ({"text": "mended"}, "text was changed after the job"),
        ({"text": "="}, "text was changed after the job"),
    ],
)
def test_a_jobs_output_that_was_edited_is_refused(folder, tmp_path, job_lines, change, refusal):
    with pytest.raises(InputError, match=f"line 2: .*{refusal}"):
        examples_in(write_rows(tmp_path / "out.jsonl", [job_lines[0], job_lines[1] | change]), folder)


def test_the_output_of_a_job_with_another_tokenizer_is_refused(tmp_path, job_lines):
    with pytest.raises(InputError, match="line 1: the job's model has the tokenizer xxh3:"):
        examples_in(write_rows(tmp_path / "out.jsonl", job_lines), chatting.write(tmp_path / "other"))


@pytest.mark.slow
@pytest.mark.parametrize("of_openai", [False, True], ids=["plain", "openai"])
def test_a_jobs_output_gives_the_same_examples_in_each_of_its_formats(folder, tmp_path, caplog, of_openai):
    rows = [{"messages": CHAT[:1], "n": 2}, {"messages": []}, {"messages": CHAT[:3], "stop": list(ascii_letters)}]
    if of_openai:
        rows = [{"custom_id": str(i), "url": "/v1/chat/completions", "body": row} for i, row in enumerate(rows)]
    source, found = write_rows(tmp_path / "in.jsonl", rows), []
    for suffix in ["jsonl", "csv"] if of_openai else ["jsonl", "csv", "tsv", "parquet"]:
        flags = f"--model={folder}", "--seed=1", "--max-tokens=40", "--num-pages=64"
        out = tmp_path / f"out.{suffix}"
        assert main(["batch", str(source), str(out), *flags]) == 3
        caplog.clear()
        found.append(examples_in(out, folder))
        assert "1 of the job's rows failed" in caplog.text
    lines = [sample for line in lines_of(tmp_path / "out.jsonl") for sample in line.get("samples", [line])]
    assert (len(found[0]), lines[-1]["finish_reason"]) == (3, "stop")
    assert found == [as_drawn(lines)] * len(found)
