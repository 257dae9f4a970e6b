import json

import pytest

from samesay import json_text
from samesay.errors import InputError

TOO_DEEP = "^the record is nested too deeply: the limit is 128 levels of lists and objects$"


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a": ', "}")])
def test_nesting_is_read_up_to_the_limit_and_no_further(opening, closing):
    deepest = opening * 128 + "1" + closing * 128
    assert json.dumps(json_text.loads(deepest, "the record")) == deepest
    assert json_text.raw_decode(f"x{deepest}y", 1, "the record") == (json.loads(deepest), len(deepest) + 1)
    for depth in (129, 900, 20_000):
        text = opening * depth + "1" + closing * depth
        with pytest.raises(InputError, match=TOO_DEEP):
            json_text.loads(text, "the record")
        with pytest.raises(InputError, match=TOO_DEEP):
            json_text.raw_decode(text, 0, "the record")


def test_brackets_in_a_string_are_not_nesting():
    assert json_text.loads(json.dumps(["[" * 1000]).encode("utf-16"), "the record") == ["[" * 1000]


def test_a_value_that_contains_itself_is_too_deep():
    loop = []
    loop += [loop, {"again": (loop,)}, loop]
    with pytest.raises(InputError, match=TOO_DEEP):
        json_text.check_depth(loop, "the record")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[1,", "Expecting value at column 4"),
        ('[1,\n "a', "Unterminated string starting at line 2, column 2"),
        (b'"\xff"', "can't decode"),
        ("1" * 5000, "4300"),
    ],
    ids=["cut", "lines", "bytes", "digits"],
)
def test_broken_json_gets_one_line_that_says_where(text, cause):
    with pytest.raises(InputError, match=f"^the record is not valid JSON: .*{cause}.*$"):
        json_text.loads(text, "the record")
