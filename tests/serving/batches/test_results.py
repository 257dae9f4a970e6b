"""Lines as tables, and their summary. None of this needs a model."""

import csv
import json

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samesay.serving.batches.results import csv_file, parquet_file
from samesay.serving.batches.results.layout import Layout
from samesay.serving.batches.results.summary import Tally


def lines_with(rows):
    return [{"line": line, "id": None, "version": 1, **row} for line, row in enumerate(rows, 1)]


def as_parquet(path, rows, schema=None):
    lines = lines_with(rows)
    parquet_file.write(path, [[line] for line in lines], Layout.of(lines, schema and json.dumps(schema)), None)
    return pq.read_table(path)


def as_csv(path, rows):
    csv_file.write(path, lines := lines_with(rows), Layout.of(lines, None), ",")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_no_cell_or_header_is_a_formula_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "\t=1", "\r=1", " \n=1", "\uff1d1", "- a list", "'=1"]
    plain = ["-5", "-1,5e-3", "a=b", "'quoted'", "é 😀"]
    rows = as_csv(tmp_path / "a.csv", [{"id": x, "text": x, "=name": x} for x in formulas + plain])
    expected = [f"'{x}" for x in formulas] + plain
    assert [[row[name] for row in rows] for name in ("id", "text", "'=name")] == [expected] * 3
    numbers = as_csv(tmp_path / "a.csv", [{"x": x} for x in (-2, -0.1, 2**64 - 1, float("-inf"), True)])
    assert [row["x"] for row in numbers] == ["-2", "-0.1", str(2**64 - 1), "'-Infinity", "true"]


@settings(max_examples=60)
@given(st.text(st.sampled_from("'=-+@1 \t\r\n\",;a"), max_size=6))
def test_a_cell_gives_its_text_back(tmp_path_factory, text):
    [row] = as_csv(tmp_path_factory.mktemp("table") / "a.csv", [{"text": text}])
    assert csv_file.original(row["text"]) == text


@pytest.mark.parametrize(
    ("values", "kind", "stored"),
    [
        ([1, None, -(2**63)], "int64", None),
        ([0, 2**64 - 1], "uint64", None),
        ([1, 0.5], "double", None),
        ([True, None], "bool", None),
        ([["a", None], []], "list<element: string>", None),
        ([-1, 2**63], "string", ["-1", str(2**63)]),
        ([0.5, 2**53 + 1], "string", ["0.5", str(2**53 + 1)]),
        (["a", 1, {"é": [1]}], "string", ["a", "1", '{"é": [1]}']),
        (["\ud800"], "string", ["\\ud800"]),
    ],
    ids=ascii,
)
def test_a_column_gets_a_type_that_holds_all_its_values_exactly(tmp_path, values, kind, stored):
    column = as_parquet(tmp_path / "a.parquet", [{"x": value} for value in values])["x"]
    assert (str(column.type), column.to_pylist()) == (kind, stored or values)


def test_a_schemas_fields_have_their_types_even_if_no_answer_has_them(tmp_path):
    fields = {
        "score": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}},
        "Text": {"type": ["boolean", "null"]},
        "next": {"$ref": "#"},
    }
    schema = {"$ref": "#/$defs/top", "$defs": {"top": {"type": "object", "properties": fields}, "tag": {"enum": [1]}}}
    table = as_parquet(tmp_path / "a.parquet", [{"error": "refused", "Score": "mine"}], schema)
    assert [str(table[name].type) for name in ("score", "tags", "answer_Text", "next")] == [
        "double",
        "list<element: int64>",
        "bool",
        "string",
    ]
    assert table["input_Score"].to_pylist() == ["mine"]


def remarks_on(texts):
    tally = Tally()
    for line in lines_with({"text": text, "finish_reason": "stop"} for text in texts):
        tally.add(line)
    return tally.summary().remarks[1:]


def test_the_commonest_answers_are_counted_and_one_that_comes_late_among_many_is_found():
    assert remarks_on([" b", "a", "b\n", *"cdef"]) == [
        'Commonest answers: "b" 2, "a" 1, "c" 1, "d" 1, "e" 1, and 1 more.'
    ]
    assert remarks_on(["x" * 99 + end for end in "ab"]) == []
    [remark] = remarks_on([*map(str, range(5000)), *["\x1blate"] * 50])
    assert remark.startswith('Commonest answers: "\\u001blate" at least 50, ')
