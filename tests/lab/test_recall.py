import json
import re

import numpy as np
import pytest

import samesay
from samesay.cli.main import main
from samesay.lab import Variant, evaluate_recall, plot, recall
from tests import tiny
from tests.lab.test_quantizing import TEXT

WINDOW = 2000


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("long"), max_position_embeddings=WINDOW)


def test_a_quiz_plants_facts_evenly_and_asks_for_each_once(pretrained):
    tokenizer = pretrained().tokenizer
    quiz = recall.make_quiz(tokenizer, tokenizer.encode("z" * 2999), 0)
    text = tokenizer.decode(quiz.tokens)
    facts = re.findall(r"The code of the (\w+) is (\d+)\.", text)
    assert (len(quiz.tokens), quiz.tokens[0], len(dict(facts)), len(facts)) == (3000, tiny.START, 20, 40)
    assert sorted(facts[:20]) == sorted(facts[20:]) != facts[20:] != facts[:20]
    assert [tokenizer.decode([quiz.tokens[x] for x in places]) for places in quiz.answers] == [x for _, x in facts[:20]]
    assert min(places.start for places in quiz.answers) > text.rindex("z") - 40 * 3  # " the" is one token
    gaps = [len(run) for run in re.findall("z+", text)[1:-1] if len(run) > 1]
    assert (len(gaps), max(gaps) - min(gaps)) == (19, 1)


def test_recall_is_counted_by_depth(long_folder, monkeypatch, tmp_path):
    """The model is a stand-in, which looks up the last 16 tokens within its budget and repeats what followed."""

    def window_logits(model, tokens, kv_quant, budget):
        logits, seen = np.zeros((len(tokens) + recall.CHUNK, 301), np.float32), {}
        for at in range(len(tokens)):
            line = tuple(tokens[max(0, at - 15) : at + 1])
            if at - (before := seen.get(line, -(10**6))) < (budget.slots if budget else WINDOW):
                logits[at, tokens[before + 1]] = 20
            seen[line] = at
        for start in range(0, len(tokens), recall.CHUNK):
            yield logits[start : start + recall.CHUNK], min(recall.CHUNK, len(tokens) - start)

    monkeypatch.setattr(recall, "window_logits", window_logits)
    whole, cut = evaluate_recall(long_folder, "z" * 5000, [Variant(kv_budget=800)], window=WINDOW, windows=2)
    assert (whole.facts, whole.recalled, whole.by_depth, round(whole.logprob, 3)) == (40, 1, [1] * 10, 0)
    assert (cut.by_depth[:3], cut.by_depth[-1], cut.cache_bytes / whole.cache_bytes) == ([0] * 3, 1, 0.4)
    assert cut.logprob == pytest.approx((1 - cut.recalled) * 4 * np.log(1 / 301), rel=0.1)
    plot([whole, cut], tmp_path / "recall.svg")
    assert (tmp_path / "recall.svg").read_text().count("<!-- 100% -->") > 10


@pytest.mark.long
def test_the_command_measures_what_an_engine_would_compute(long_folder, tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text(TEXT * 3)
    arguments = ["eval", str(path), "--model", str(long_folder), "--recall", "--window", str(WINDOW), "--windows", "1"]
    assert main([*arguments, "--json"]) == 0
    found = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [one["variant"]["kv_quant"] for one in found] == [None, "int8", "int4", "int3"]
    with samesay.load(long_folder, kv_quant="int3") as engine:
        quiz = recall.make_quiz(engine.tokenizer, engine.tokenizer.encode(TEXT * 3)[:WINDOW], 0)
        scores = np.array([0, *engine.score([quiz.tokens])[0]])
    assert found[3]["logprob"] == pytest.approx(np.mean([scores[places].sum() for places in quiz.answers]), rel=1e-5)
    assert main([*arguments, "--config", "kv_budget=500", "--plot", str(tmp_path / "recall.png")]) == 0
    assert capsys.readouterr().out.splitlines()[2].split()[:2] == ["kv_budget=500", "0.0%"]
