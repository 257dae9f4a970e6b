import dataclasses
import html.parser
import math

import jax
import numpy as np
import pytest

from samesay import InputError, Sampling, Steer, lab
from samesay.lab.stages import Moment
from samesay.model import activations
from samesay.serving.engine import core_of
from tests import families, tiny
from tests.serving.structured.helpers import wishing

FILTERS = {"temperature": 1.5, "top_k": 90, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "stages"),
    [
        (FILTERS, list(FILTERS)),
        (
            {"logit_bias": {9: 2}, "repetition_penalty": 1.5, "mirostat_tau": 3},
            ["logit_bias", "repetition_penalty", "mirostat_tau"],
        ),
        ({"regex": "[a-m]{9}", "temperature": 0}, ["constraint", "greedy"]),
        ({}, []),
    ],
    ids=str,
)
def test_the_first_stage_is_the_model_and_the_last_is_what_the_engine_drew_from(engine, settings, stages):
    sampling = Sampling(seed=3, max_tokens=6, first_sample=2, **settings)
    found = lab.inspect(engine, "Once", sampling, position=4, top=3)
    reply, drawn = found.reply, found.candidates.index(found.reply.tokens[4])
    assert [reply] == engine.generate(["Once"], dataclasses.replace(sampling, top_logprobs=3))
    assert [stage.name for stage in found.stages] == ["model", *stages]
    assert math.log(found.stages[0].probabilities[drawn]) == pytest.approx(reply.logprobs[4], abs=1e-5)
    assert math.log(found.stages[-1].probabilities[drawn]) == pytest.approx(reply.sampling_logprobs[4], abs=1e-5)
    assert "".join(found.pieces) == reply.text

    core = core_of(engine)
    for at, token in enumerate(reply.tokens):
        moment = Moment(core, core.inputs.request("Once", sampling), 2, reply.tokens[:at], reply.sampling_logprobs[:at])
        assert moment.scores.argmax() == token


@pytest.mark.slow
def test_the_lens_goes_from_the_embedding_to_the_models_own_answer(engine, pretrained, tmp_path):
    model, weights = pretrained().model, tiny.weights()
    engine.load_adapter("a", families.random_adapter(model, rank=2))
    steer = [Steer(1, np.linspace(-1, 1, model.config.hidden))]
    found = lab.inspect(engine, "Once", Sampling(seed=3, max_tokens=3, adapter="a", steer=steer), position=2, lens=True)
    assert [layer.blocks for layer in found.lens] == [0, 1, 2]
    assert math.log(found.lens[2].probability) == pytest.approx(found.reply.logprobs[2], abs=1e-5)
    assert list(found.lens[2].top) == list(found.reply.top_logprobs[2])

    embedded = np.asarray(jax.jit(activations)(model, np.array([found.reply.tokens[1:2]])).residual[0][0, 0])
    first = weights["lm_head.weight"] @ (embedded * weights["model.norm.weight"])
    assert list(found.lens[0].top) == np.argsort(-first)[:8].tolist()
    assert found.lens[0].rank == 1 + (first > first[found.reply.tokens[2]]).sum()
    for name in ("lens.svg", "lens.html"):
        lab.plot(found, tmp_path / name)
        assert "logit lens" in (picture := (tmp_path / name).read_text())
        assert "mathdefault" not in picture
    with pytest.raises(InputError, match="kv_budget"):
        lab.inspect(engine, "Once", Sampling(kv_budget=40), lens=True)


def test_each_filter_keeps_what_it_should(engine):
    model, warm, top_k, top_p, min_p, _ = lab.inspect(engine, "Once", Sampling(max_tokens=1, **FILTERS), top=64).stages
    assert (model.kept, warm.kept, top_k.kept) == (301, 301, 90)
    assert warm.entropy > model.entropy
    assert top_p.kept == np.searchsorted(np.cumsum([*top_k.probabilities, 1]), 0.9) + 1 or top_p.kept > 64
    assert min_p.kept == sum(x >= 0.1 * top_p.probabilities[0] for x in top_p.probabilities) < top_p.kept


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_model_text_stays_text_on_the_page(engine, tmp_path):
    markup = '</span></div><script>x</script><img src=x onerror="x">{{ 7 * 7 }}&amp;'
    found, plain = (lab.inspect(engine, *wishing(engine, text)) for text in (markup + "\x1b\u202e", "words"))
    # A real vocabulary has such tokens whole.
    whole = {"pieces": [markup] * len(found.pieces), "texts": dict.fromkeys(found.texts, "<script>")}
    for name, each in (("plain", plain), ("marked", found), ("whole", dataclasses.replace(found, **whole))):
        lab.plot(each, tmp_path / f"{name}.html")
        assert Page(tmp_path / f"{name}.html").elements == Page(tmp_path / "plain.html").elements
    page = Page(tmp_path / "marked.html")
    assert markup + "\\x1b\\u202e" in page.text
    assert page.elements.isdisjoint({"script", "link", "src", "href"})


def test_what_cannot_be_inspected_or_drawn_is_refused(engine, tmp_path):
    with pytest.raises(InputError, match="run from 0 to 1"):
        lab.inspect(engine, "Hi", Sampling(max_tokens=2, ignore_eos=True), position=2)
    with pytest.raises(InputError, match="one sample"):
        lab.inspect(engine, "Hi", Sampling(n=2))
    with pytest.raises(InputError, match="needs an Engine"):
        lab.inspect("a model", "Hi")
    with pytest.raises(InputError, match="plot takes"):
        lab.plot([1], tmp_path / "x.png")


def test_a_probe_counts_what_the_replies_did(engine):
    [x] = engine.tokenizer.encode_plainly("x")
    strategies = {
        "stuck": Sampling(temperature=0, logit_bias={x: 99}, max_tokens=12),
        "coin": Sampling(choices=["x", "yy"], temperature=1e6, seed=5),
        "beam": Sampling(beams=2, max_tokens=3),
    }
    stuck, coin, beam = lab.probe(engine, "Hi", strategies, seeds=20)
    assert (stuck.counts, stuck.repetition, stuck.entropy, stuck.lengths) == ({"x" * 12: 1}, 0.9, 0, {12: 1})
    assert [reply.record["sampling"]["seed"] for reply in coin.replies] == list(range(5, 25))
    heads = sum(reply.tokens == [x, tiny.END] for reply in coin.replies)
    assert (coin.distinct, coin.agreement, coin.lengths) == (2, max(heads, 20 - heads) / 20, {2: heads, 3: 20 - heads})
    assert coin.entropy == pytest.approx(20 * math.log(2) / (60 - heads), abs=1e-4)
    assert len(beam.replies) == 1


def test_a_probe_checks_every_strategy_before_it_runs_one(engine):
    for strategies in ({}, {"a": Sampling(), "b": Sampling(n=2)}, {"a": Sampling(), "b": Sampling(regex="(")}):
        with pytest.raises(InputError):
            lab.probe(engine, "Hi", strategies)
    assert engine.stats().steps == 0


def test_a_continued_reply_can_be_inspected(engine):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "the"}]
    found = lab.inspect(engine, chat, Sampling(seed=0, max_tokens=2, continue_final_message=True))
    assert found.reply.prompt_tokens == engine.tokenizer.encode_chat(chat, continue_final_message=True)
