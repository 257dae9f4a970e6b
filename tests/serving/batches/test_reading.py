"""Files as people save them. None of this needs a model."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samesay import InputError, Sampling
from samesay.serving.batches.columns import near_miss
from samesay.serving.batches.rows import Carried, Defaults, as_json, error_line, read_row
from samesay.serving.batches.source import Shard, Source

CLEAN = '"id",prompt,top_p,max_tokens,topic\na,"Héllo, ""you""\nthere",0.5,,x\nb, 😀 ; | ,,7,y\n'
EXPECTED = [('Héllo, "you"\nthere', Sampling(top_p=0.5)), (" 😀 ; | ", Sampling(max_tokens=7))]


@pytest.fixture
def read(tmp_path):
    """Each row's prompt and settings, or its line and error."""

    def read(name, content, form=None, encoding=None, shard=Shard(), defaults=Defaults({})):  # noqa: B008
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        source, rows = Source(tmp_path / name, form, encoding, shard), []
        for entry in source.entries():
            try:
                rows.append(read_row(entry, defaults, is_table=source.is_table))
            except InputError as error:
                rows.append((entry.line, str(error)))
        assert source.rows == len(rows)
        return rows

    return read


def rewritten(delimiter, **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


SAVED = {
    "clean": CLEAN,
    "a mark before a quoted header": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "ctrl-z": CLEAN + "\x1a",
    "semicolons and decimal commas": rewritten(";").replace("0.5", "0,5"),
    "a line that names the separator": "sep=;\n" + rewritten(";"),
    "tabs": rewritten("\t"),
    "all quoted": rewritten(",", quoting=csv.QUOTE_ALL),
    "blank rows": "\n,,,\n" + CLEAN.replace("x\n", "x\n\n,,,,\n  \n") + "\n\n",
    "a title": 'Prompts for "run 3; final",,,,\nPrompt\n\n' + CLEAN,
    "another case": CLEAN.replace('"id",prompt,top_p,max_tokens', " ID , Prompt,Top P,maxTokens"),
    "empty columns": CLEAN.replace("topic\n", "topic,,\n").replace("x\n", "x,,\n"),
    "spaces after the commas": "id, prompt, top_p, max_tokens, stop\n"
    'a, "Héllo, ""you""\nthere", 0.5, , \nb, " 😀 ; | ", , 7, NA\n',
    "a title that is padded": "Prompt,summary v2,,,\n" + CLEAN,
    "a comma at the end of each row": CLEAN.replace("x\n", "x,\n").replace("y\n", "y,\n"),
    "a short row": CLEAN.replace(",,x", ""),
    "numbers from a data frame": CLEAN.replace(",,7,", ",NA,7.0,"),
    "two files joined": CLEAN.replace("x\n", "x\n\ufeff" + CLEAN.partition("\n")[0] + "\n"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, how):
    assert read("in.CSV", SAVED[how]) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_so_do_json_lines_and_text(read, encoding, newline):
    rows = [
        {"Prompt": EXPECTED[0][0], "sampling": {"top_p": 0.5}, "seed": None},
        {"prompt": " 😀 ; | ", "max_tokens": 7.0},
    ]
    lines = ["", *(json.dumps(row, ensure_ascii=False) for row in rows), " ", ""]
    assert read("in.jsonl", newline.join(lines).encode(encoding)) == EXPECTED
    text = newline.join([' a, "b\u2028c ', "", "é"]).encode(encoding)
    assert read("in.txt", text) == [(' a, "b\u2028c ', Sampling()), ("é", Sampling())]


TOOLS = [{"name": "look", "parameters": {"type": "object"}}]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, "b") for name in ("adapter", "cache_salt", "regex", "stop")),
        *(("cache_salt", salt) for salt in ("123", "none", "null", "a ")),
        *(("tool_choice", choice) for choice in ("none", "auto", "look")),
        ("tool_format", "hermes"),
    ],
)
def test_a_setting_that_is_text_is_read_as_text(read, name, cell):
    shared = {"tools": TOOLS, "tool_choice": "required"} if name.startswith("tool") else {}
    rows = read("in.csv", f"prompt,{name}\na,{cell}\n", defaults=Defaults(shared))
    assert rows == [("a", Sampling(**shared | {name: cell}))]


def test_a_tool_choice_that_may_be_pythons_none_is_refused(read):
    [(_, error)] = read("in.csv", "prompt,tool_choice\na,None\n", defaults=Defaults({"tools": TOOLS}))
    assert "tool_choice must be auto, none," in error


CELLS = st.text(st.sampled_from("ab ,;\t\"|\né\\'"), min_size=1).filter(str.strip)


@settings(max_examples=60)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, delimiter):
    with (path := tmp_path_factory.mktemp("table") / "in.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("note", "prompt"), *rows])
    assert [tuple(entry.fields.values()) for entry in Source(path, None, None, Shard()).entries()] == rows


def test_a_bad_json_line_is_an_error_of_its_own(read):
    bad = ["null", '{"prompt": "a"', '"a"', '{"prompt": "a", "prompt": "b"}', '{"text": "a"}', "[" * 100_000]
    bad += ['{"prompt": "a", "messages": []}', '{"prompt": "a", "temperature": NaN}', '{"messages": "a"}']
    bad += ['{"prompt": "a", "sampling": {"temprature": 0}}', '{"prompt": "a", "n": 1, "N": 2}']
    content = "\n".join(['{"prompt": [5, 6]}', *bad, ""]).encode() + b'{"prompt": "\xe9"}\n{"prompt": "z"}'
    first, *errors, last = read("in.jsonl", content)
    assert (first, last) == (([5, 6], Sampling()), ("z", Sampling()))
    causes = ["this is null", "not valid JSON", 'this is "a"', "'prompt' is there twice", "no prompt", "128 levels"]
    causes += ["both", "temperature must", "messages must", "sampling must", "n is given twice", "not valid UTF-8"]
    assert [(line, cause in error) for (line, error), cause in zip(errors, causes, strict=True)] == [
        (line, True) for line in range(2, 14)
    ]


@pytest.mark.parametrize("title", ["Exported,2024-01-02", "Owner:,Ann", "Prompts for the run, final", "Report,"])
def test_a_title_as_wide_as_the_header_is_not_taken_for_it(read, title):
    assert read("in.csv", f"{title}\nprompt,topic\na,b\n") == [("a", Sampling())]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", '{"prompt": "a"}\n\n{"prompt": "LONG"}\n{"prompt": "b"}\n{"prompt": "LONG"}'),
        ("in.txt", "a\n\nLONG\nb\nLONG"),
        ("in.csv", 'id,prompt\n1,a\n2,"LONG\nmore"\n3,b\n4,LONG'),
    ],
)
def test_a_line_that_is_too_long_to_hold_costs_one_row(read, monkeypatch, name, content):
    monkeypatch.setattr("samesay.serving.batches.source.LONGEST_LINE", 50)
    first, skipped, second, last = read(name, content.replace("LONG", "x" * 170))
    assert (first[0], skipped[0], second[0]) == ("a", 3, "b")
    assert skipped[1] == last[1] == "it has over 33554432 characters, which is the limit for a row"


def test_a_broken_quote_or_a_stray_comma_costs_one_row(read):
    rows = read("in.csv", 'id,prompt\n1,"never closed\n2,b\n3,"c"\n4,d, and e\n5,\n6,a 5" nail\n7,"open')
    assert [row[0] for row in rows] == [2, "b", "c", 5, 6, 'a 5" nail', 8]
    assert "not closed" in rows[0][1]
    assert "more cells than the header's 2" in rows[3][1]


@pytest.mark.parametrize(("name", "delimiter"), [("in.csv", ","), ("in.tsv", "\t")])
def test_the_rest_of_a_broken_cell_is_not_run_as_a_prompt(read, name, delimiter):
    content = 'id|prompt\n1|"He said "no" and left.\n\nThen| she replied"\n2|b\n'.replace("|", delimiter)
    assert [row[0] for row in read(name, content)] == [2, 4, "b"]


def test_a_stray_comma_is_seen_even_if_it_only_moves_an_empty_cell(read):
    assert [row[0] for row in read("in.csv", "id,prompt,note\n1,Hello, world,\n2,b,\n3,c,\n")] == [2, "b", "c"]


def test_a_quote_that_may_have_swallowed_rows_is_pointed_out(read, caplog):
    assert len(read("in.tsv", 'id\tprompt\n1\t"To be\n2\tb\n3\tIt is 15"\n')) == 1
    assert "line 2: a quoted cell runs on to line 4" in caplog.text


def test_one_column_has_no_delimiter_and_tsv_needs_no_quoting(read):
    assert [row[0] for row in read("in.csv", 'prompt\na, b; c\n"d,\ne"\nprompt\n')] == ["a, b; c", "d,\ne", "prompt"]
    assert read("in.csv", "prompt\nsome text with a \0 in it\n")[0][0] == "some text with a \0 in it"
    assert len(read("in.csv", "prompt\na\nDefine: token, prompt, temperature\n")) == 2
    assert read("in.tsv", 'prompt\tn\n"Hi," she said\t2\n') == [('"Hi," she said', Sampling(n=2))]


@pytest.mark.parametrize(
    ("name", "cell", "value"),
    [
        ("ignore_eos", "TRUE", True),
        ("seed", "18446744073709551615", 2**64 - 1),
        ("temperature", "0,125", 0.125),
        ("stop", " none", " none"),
        ("stop", '["\\n", "a"]', ["\n", "a"]),
        ("stop_tokens", "2, 13", [2, 13]),
        ("logit_bias", '{"5": -Infinity}', {5: float("-inf")}),
        ("max_tokens", "1,000", InputError("ambiguous")),
        ("max_tokens", "1.000", InputError("ambiguous")),
        ("repetition_penalty", "1,250", InputError("ambiguous")),
        ("seed", "1.23457E+15", InputError("may have rounded")),
        ("stop", "['a', 'b']", InputError("JSON list")),
        ("stop", " ", ()),
        ("stop", "\\n", InputError("for a newline write")),
        ("logit_bias", json.dumps({"9" * 5000: 1}), InputError("a token of logit_bias")),
        ("json_schema", "[" * 20_000, InputError("128 levels")),
        ("truncate", "maybe", InputError("True or False")),
        ("top_k", "2.5", InputError("an integer")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_cell_is_read_as_its_setting_or_said_to_be_ambiguous(read, name, cell, value):
    csv.writer(text := io.StringIO()).writerows([("prompt", name), ("a", cell)])
    [(_, result)] = read("in.csv", text.getvalue())
    assert str(value) in result if isinstance(value, InputError) else result == Sampling(**{name: value})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "prompt\na\ncafé\n".encode("cp1252"), "line 3 is not valid utf-8.*--encoding"),
        ("in.txt", "abc\n".encode("utf-16-le"), "--encoding utf-16-le"),
        ("in.txt", "abc\n".encode("utf-16")[:-1], "not valid utf-16"),
        ("in.csv", "id,promt\n1,a\n", "is 'promt' meant to be prompt"),
        ("in.csv", "Why is it so?\n", "--format text"),
        ("in.csv", "id,text\n1,prompt\n2,b\n", "no column named prompt or messages; its columns are 'id', 'text'\\. "),
        ("in.csv", "My data\nname;body text\na;b\nc;Messages\nd;e\n", "its columns are 'name', 'body text'"),
        ("in.csv", ",text,note\n0,prompt\n1,b\n", "its columns are '', 'text', 'note'"),
        ("in.csv", "text\nhello\nprompt\nb\n", "its columns are 'text'"),
        ("in.csv", "prompt,n,Prompt\na,1,b\n", "the column 'prompt' 2 times"),
        ("in.csv", "prompt\n", "no rows"),
        ("in.jsonl", "", "no rows"),
        ("in.json", '[\n{"prompt": "a"}\n]', "one JSON document"),
        ("in.txt", "id\tprompt\n1\ta\n".encode("utf-16"), "starts like a table"),
        ("in.txt", '{"prompt": "a"}\n', "starts like JSON Lines"),
        ("in.xlsx", "PK", "use --format"),
    ],
)
def test_a_file_that_is_ambiguous_as_a_whole_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_flags_settle_what_was_ambiguous(read):
    assert read("in.dat", "prompt\ncafé\n".encode("cp1252"), "csv", "cp1252") == [("café", Sampling())]
    assert [row[0] for row in read("in.txt", "prompt\na\n", "text")] == ["prompt", "a"]
    with pytest.raises(InputError, match="byte-order mark says"):
        read("in.txt", "a".encode("utf-16"), None, "cp1252")


def test_a_row_overrides_the_job_and_every_chat_gets_the_system_message(read):
    chat = [{"role": "user", "content": "b"}]
    content = "\n".join(map(json.dumps, [{"prompt": "b", "seed": 0}, {"messages": chat}]))
    assert read("in.jsonl", content, defaults=Defaults({"seed": 4, "top_k": 2}, chat=True, system="s")) == [
        ([{"role": "system", "content": "s"}, *chat], Sampling(seed=0, top_k=2)),
        ([{"role": "system", "content": "s"}, *chat], Sampling(seed=4, top_k=2)),
    ]


def test_likely_mistakes_are_pointed_out_once(read, caplog):
    read("in.jsonl", '{"prompt": "a"}\n' + '{"prompt": "a", "temprature": 0, "topic": 1}\n' * 3)
    [miss, repeat] = caplog.messages
    assert "line 2: 'temprature' means nothing here" in miss
    assert miss.endswith("did you mean temperature?")
    assert "line 2 asks for the same as the row before" in repeat
    meant = {"max_new_tokens": "max_tokens", "temp": "temperature", "sede": "seed", "prompts": "prompt"}
    meant |= dict.fromkeys(["topic", "answer", "prompt_id", "label", "source", "split", "step"])
    assert {name: near_miss(name) for name in meant} == meant


def test_other_columns_are_carried_through_without_overwriting_ours(tmp_path):
    row = '{"ID": 7, "prompt": "", "text": 1, "input_text": 2, "x": [NaN], "error": "\\ud800"}'
    (path := tmp_path / "in.jsonl").write_text(row)
    [entry] = Source(path, None, None, Shard()).entries()
    assert json.loads(as_json(error_line(Carried.of(entry, Defaults({})), "why")).encode()) == {
        "line": 1,
        "id": 7,
        "error": "line 1: why",
        "version": 1,
        "input_input_text": 1,
        "input_text": 2,
        "x": [None],
        "input_error": "\ud800",
    }
