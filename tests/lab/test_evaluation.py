import json
from pathlib import Path

import numpy as np
import pytest

from samesay import InputError
from samesay.lab import Variant, evaluate, plot
from samesay.lab.evaluation import calibration
from tests import oracle, tiny
from tests.lab.test_quantizing import TEXT

WINDOW = 150


@pytest.fixture(scope="module")
def windows(pretrained):
    tokens = pretrained().tokenizer.encode(TEXT)[1:]
    return [[tiny.START, *tokens[start : start + WINDOW - 1]] for start in (0, WINDOW - 1)]


@pytest.fixture(scope="module")
def results(folder, tmp_path_factory):
    other = str(tiny.write(tmp_path_factory.mktemp("other"), rope_theta=5000.0))
    variants = [
        Variant(model=other),
        Variant(quant="int4", kv_quant="int8", kv_budget=40),
        Variant(kv_budget=40, keep="recent"),
        Variant(kv_budget=200),
    ]
    path = Path(other, "tokenizer.json")
    tiny.write_json(path, json.loads(path.read_text()))  # the same, saved again
    with pytest.warns(UserWarning, match="never reaches kv_budget=200"):
        return list(evaluate(folder, TEXT, variants, window=WINDOW, windows=2))


def test_the_figures_are_those_of_the_two_models(results, windows):
    exact, other = (
        np.concatenate([oracle.logprobs(tiny.weights(), tiny.CONFIG | changes, window[:-1]) for window in windows])
        for changes in ({}, {"rope_theta": 5000.0})
    )
    targets, figures = np.concatenate([window[1:] for window in windows]), results[1]
    assert figures.tokens == len(targets)
    assert figures.perplexity == pytest.approx(np.exp(-other[range(len(targets)), targets].mean()), rel=1e-4)
    assert figures.kl == pytest.approx((np.exp(exact) * (exact - other)).sum(axis=1).mean(), rel=1e-3)
    assert 1 > figures.top1 == (exact.argmax(axis=1) == other.argmax(axis=1)).mean()
    assert figures.ece == pytest.approx(
        calibration(np.exp(other.max(axis=1)), other.argmax(axis=1) == targets)[0], abs=1e-4
    )


def test_it_measures_what_an_engine_would_compute(results, windows, start):
    scores = start(quant="int4", kv_quant="int8").score(windows, kv_budget=40)
    assert results[2].perplexity == pytest.approx(np.exp(-np.mean(scores)), rel=1e-6)


def test_a_budget_that_is_never_reached_costs_nothing(results):
    assert [(one.kl, one.top1) for one in (results[0], results[4])] == [(0, 1)] * 2
    assert results[3].kl > 0.01


def test_bytes_are_counted(results):
    assert [one.cache_bytes for one in results[1:]] == [150 * 640, 40 * 176, 40 * 640, 150 * 640]
    assert results[2].weight_bytes < results[0].weight_bytes / 3


def test_calibration_error_weighs_each_bins_gap():
    ece, bins = calibration(np.array([0.1, 0.1, 0.1, 1.0]), np.array([0, 0, 1, 0]))
    np.testing.assert_allclose(bins, [(0.1, 1 / 3, 3), (1, 0, 1)])
    assert ece == pytest.approx((3 * (1 / 3 - 0.1) + 1) / 4)


@pytest.mark.parametrize(("count", "panel"), [(2, "Quality against size"), (5, "Eviction")])
def test_the_picture_names_every_variant(results, tmp_path, count, panel):
    plot(results[:count], tmp_path / "picture.svg")
    picture = (tmp_path / "picture.svg").read_text()
    assert all(text in picture for text in ("Reliability", panel, *(one.variant.label for one in results[:count])))


def test_models_with_different_tokenizers_are_not_compared(folder, tmp_path):
    tiny.piece_tokenizer().save(str(tiny.write(tmp_path) / "tokenizer.json"))
    with pytest.raises(InputError, match="another tokenizer"):
        list(evaluate(folder, TEXT, [Variant(model=str(tmp_path))], window=WINDOW, windows=1))


@pytest.mark.parametrize("variants", [Variant(quant="int8"), iter([Variant(quant="int8")])], ids=["bare", "iterator"])
def test_variants_that_are_not_a_list_are_refused(folder, variants):
    with pytest.raises(InputError, match="variants must be a list"):
        list(evaluate(folder, TEXT, variants, window=WINDOW, windows=1))
