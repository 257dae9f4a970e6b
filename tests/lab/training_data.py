"""Files of training data, and the examples in them."""

import datetime
import itertools
import json

from samesay.lab.datasets import Dataset
from samesay.lab.examples import read_examples
from tests import chatting

CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Q1", "A1", "Q2", "A2"], strict=True)
]


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def examples_in(path, model, most=400, **options):
    return read_examples(Dataset(path, **options), chatting.read(model), most, datetime.datetime.now())


def counted_text(examples, model):
    """The text of the tokens that count, in each example."""
    decode = chatting.read(model).decode
    return [decode(itertools.compress(*example)) for example in examples]
