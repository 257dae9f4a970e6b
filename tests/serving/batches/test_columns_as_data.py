"""Templates and Parquet inputs. None of this needs a model."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from samesay import InputError, Sampling
from samesay.serving.batches.rows import Defaults, read_row
from samesay.serving.batches.source import Shard, Source
from samesay.serving.batches.template import Template
from tests.serving.batches.test_reading import EXPECTED, SAVED

HI = [{"role": "user", "content": "Hi"}]


def read(path, template=None):
    """Each row's prompt and settings, or its error."""
    options = {"columns": template.columns, "as_data": True} if template else {}
    source, rows = Source(path, None, None, Shard(), **options), []
    for entry in source.entries():
        try:
            rows.append(read_row(entry, Defaults({}, template=template), is_table=source.is_table))
        except InputError as error:
            rows.append(str(error))
    return rows


@pytest.mark.parametrize("how", SAVED)
def test_a_table_fills_a_template_the_same_however_it_was_saved(tmp_path, how):
    content = SAVED[how]
    if isinstance(content, str):
        content = content.replace("prompt,", "question,").replace("Prompt,", "Question,").encode()
    (path := tmp_path / "in.csv").write_bytes(content)
    name = "question" if b"uestion," in content else "prompt"
    assert read(path, Template.parse(f"{{id}}: {{{name}}}")) == [
        (f"{label}: {prompt}", Sampling()) for label, (prompt, _) in zip("ab", EXPECTED, strict=True)
    ]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_so_does_a_data_frame_in_any_format(tmp_path, suffix):
    frame = pd.DataFrame({"Mail Subject": ["{body}", None, None], "body": ["é\n", "b", None], "n": [1, 2, 3]})
    frame["prompt"] = frame["Prompt"] = "data"
    path = tmp_path / f"in.{suffix}"
    path.write_text(frame.to_csv() if suffix == "csv" else frame.to_json(orient="records", lines=True))
    if suffix == "parquet":
        frame.to_parquet(path)
    assert read(path, Template.parse("{{{mail_subject}}} {body}")) == [
        ("{{body}} é\n", Sampling()),
        ("{} b", Sampling()),
        "mail_subject and body are empty",
    ]
    assert [prompt for prompt, _ in read(path, Template.of_column("n"))] == ["1", "2", "3"]
    with pytest.raises(InputError, match="could be the column 'prompt' or 'Prompt'"):
        read(path, Template.of_column("PROMPT"))
    with pytest.raises(InputError, match=r"no column named text; its columns are .*'body'"):
        read(path, Template.of_column("text"))


def test_a_prompt_column_may_hold_chats_or_tokens(tmp_path):
    rows = [{"q": HI}, {"q": [5, 6]}, {"q": {"a": 1}}, {"other": 1}]
    (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    chat, tokens, neither, lacking = read(path, Template.of_column("q"))
    assert (chat[0], tokens[0], "q must be text" in neither, "no column named q" in lacking) == (HI, [5, 6], True, True)
    pd.DataFrame({"messages": [json.dumps(HI)], "n": 2}).to_csv(tmp_path / "in.csv")
    assert read(tmp_path / "in.csv", Template.of_column("messages")) == [(HI, Sampling())]


@pytest.mark.parametrize("text", ["no column", "{a} {}", "{a", "{a}}", '{a} as {"label": 1}', "{a{b}}"])
def test_a_template_that_is_not_one_is_refused(text):
    with pytest.raises(InputError, match=r"like \{subject\}"):
        Template.parse(text)


def test_a_template_evaluates_nothing():
    with pytest.raises(InputError, match=r"no column named a\.__class__"):
        Template.parse("{a.__class__}").fill({"a": "x"})


def test_parquet_gives_the_settings_that_json_lines_would(tmp_path):
    named = [{"role": "user", "content": "Hi", "name": "Ann"}]
    columns = {
        "messages": [HI, named, None, None],
        "prompt": [None, None, "a", "b"],
        "seed": pa.array([2**64 - 1, None, None, None], pa.uint64()),
        "top_p": pa.array([0.7, float("nan"), None, None], pa.float32()),
        "max_tokens": [None, 7.0, None, None],
        "stop": ["\n", "", None, None],
        "logit_bias": pa.array([None, [(5, -1.5)], None, None], pa.map_(pa.int32(), pa.float32())),
        "choices": [None, None, '["x"]', "[x"],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "in.parquet")
    *good, bad = read(path)
    assert good == [
        (HI, Sampling(seed=2**64 - 1, top_p=0.7, stop="\n")),
        (named, Sampling(max_tokens=7, logit_bias={5: -1.5})),
        ("a", Sampling(choices=["x"])),
    ]
    assert "choices ('[x') is not valid JSON" in bad


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("in.parquet", lambda data: data[:-9], "damaged, or is not Parquet"),
        ("in.parquet", lambda data: data[:4] + bytes(30) + data[34:], "damaged, or is not Parquet"),
        ("in.parquet", lambda data: b"", "damaged, or is not Parquet"),
        (
            "in.parquet",
            lambda data: data.replace(b"hello", b"hell\xff"),
            "column 'prompt' of type string cannot be read",
        ),
        ("in.parquet", lambda data: data.replace(b"prompx", b"prompt"), "the column 'prompt' 2 times"),
        ("in.parquet", lambda data: b'{"prompt": "a"}', "--format jsonl"),
        ("in.csv", lambda data: data, "--format parquet"),
    ],
)
def test_a_file_that_is_not_sound_parquet_is_refused_with_the_cause(tmp_path, name, change, message):
    table = pa.table({"prompt": ["hello"], "prompx": [1]})
    pq.write_table(table, path := tmp_path / name, compression="none", store_schema=False)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        read(path)
