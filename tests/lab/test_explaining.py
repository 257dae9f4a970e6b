"""Each cause is planted, and has to be named."""

import copy
import dataclasses
import math

import pytest

import samesay
from samesay import InputError, Sampling, lab
from tests import families, tiny
from tests.decode.test_editing import no_echo
from tests.serving.structured.helpers import NOW

BASE = Sampling(seed=1, max_tokens=12, ignore_eos=True)


def chat(system="Be brief.", old="Hi", last="Why?"):
    roles = "system", "user", "assistant", "user"
    return [{"role": role, "content": text} for role, text in zip(roles, (system, old, "Hello", last), strict=True)]


def reply(engine, prompt=None, **changes):
    return engine.generate([prompt or chat()], dataclasses.replace(BASE, **changes))[0]


def effects(found):
    return [(difference.kind, difference.effect) for difference in found.differences]


@pytest.mark.parametrize(
    ("cause", "prompt", "changes"),
    [
        ("seed", None, {"seed": 2}),
        ("seed", None, {"first_sample": 1}),
        ("settings", None, {"temperature": 0.1}),
        ("settings", None, {"beams": 2}),
        ("settings", None, {"max_tokens": 5}),
        ("system prompt", chat(system="Be thorough."), {}),
        ("system prompt", chat()[1:], {}),
        ("history", chat(old="Good morning"), {}),
        ("history", [chat()[0], chat()[3]], {}),
        ("prompt", chat(last="How so?"), {}),
    ],
)
def test_a_change_to_the_request(engine, cause, prompt, changes):
    found = lab.explain(reply(engine).record, reply(engine, prompt, **changes).record, [engine])
    assert (found.causes, effects(found)) == ([cause], [(cause, "gives the second")])
    assert cause in found.verdict


def test_tools(engine):
    a, b = (reply(engine, chat()[3:], ignore_eos=False, tools=tools) for tools in ([], [NOW]))
    assert effects(lab.explain(a, b, [engine])) == [("tools", "gives the second")]


@pytest.mark.parametrize("prompt", [chat(old="x" * 50), "the" + "xyz" * 30], ids=["chat", "text"])
def test_truncation(start, engine, prompt):
    found = lab.explain(reply(engine, prompt), reply(start(max_context=80), prompt, truncate=True), [engine])
    assert effects(found) == [("truncation", "gives the second")]


def test_another_template(engine, tmp_path):
    (tiny.write(tmp_path) / "chat_template.jinja").write_text("Today is Friday." + tiny.TEMPLATE)
    with samesay.load(tmp_path, num_pages=64) as other:
        assert lab.explain(reply(engine), reply(other), [engine]).causes == ["template"]


def test_weights(engine, tmp_path):
    with samesay.load(tiny.write(tmp_path, tiny.weights(seed=1)), num_pages=64) as other:
        a, b = reply(engine), reply(other)
    assert effects(lab.explain(a, b, [engine, tmp_path])) == [("weights", "gives the second")]
    found = lab.explain(a, b, [engine])
    assert (found.causes, effects(found)) == (["weights"], [("weights", None)])
    assert "second record was not run" in found.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("form", [{"quant": "int4"}, {"kv_quant": "int8"}], ids=str)
def test_quantisation(start, engine, folder, form):
    found = lab.explain(reply(engine), reply(start(**form)), [engine, folder])
    assert (found.causes, effects(found)) == (["quantisation"], [("quantisation", "gives the second")])


def test_an_adapter(engine, pretrained):
    engine.load_adapter("a", families.random_adapter(pretrained().model, 1, rank=3))
    assert effects(lab.explain(reply(engine), reply(engine, adapter="a"), [engine])) == [
        ("adapter", "gives the second")
    ]


def test_the_backend(engine, folder, monkeypatch):
    monkeypatch.setenv("SAMESAY_KERNELS", "reference")
    with samesay.load(folder, max_step_tokens=1, num_pages=64) as other:
        found = lab.explain(reply(engine), reply(other), [engine])
    assert (found.causes, [side.reproduced for side in found.sides]) == (["backend"], [True, False])


@pytest.mark.slow
def test_the_context_that_chooses_a_models_angles(tmp_path):
    folder, replies = families.write(tmp_path, "phi3"), []
    for context in (100, 200):
        with samesay.load(folder, max_context=context, num_pages=8) as engine:
            replies.append(reply(engine, [5, 6, 7]))
    assert effects(lab.explain(*replies, [folder])) == [("context", "gives the second")]
    with samesay.load(folder, max_context=200, num_pages=8, quant="int8") as engine:
        both = dict(effects(lab.explain(replies[0], reply(engine, [5, 6, 7]), [folder])))
    assert list(both) == ["quantisation", "context"]
    assert None not in both.values()


def test_versions(engine):
    old = copy.deepcopy((new := reply(engine)).record) | {"outcome": "0" * 32}
    old["setup"]["numerics"] = "cpu-0"
    assert lab.explain(old, new, [engine]).causes == ["versions"]


def test_a_difference_that_is_only_noted_is_not_blamed(engine):
    other = copy.deepcopy((own := reply(engine)).record) | {"outcome": "0" * 32}
    other["setup"] |= {"jax": "0.1", "kernels": "cpu-neon", "mesh": 4}
    for models in ([engine], []):
        found = lab.explain(other, own, models)
        assert (found.causes, found.differences) == ([], [])
        assert all(text in found.notes[-1] for text in ("Noted", '"0.1" against', "cpu-neon", "mesh 4"))


@pytest.mark.slow
def test_other_weights_are_told_from_another_quantisation_of_the_same(start, engine, folder, tmp_path):
    a, rounded = reply(engine), reply(start(quant="int4"))
    weights = tiny.weights()
    weights["lm_head.weight"] *= -1  # as after merging an adapter, the vectors are the same
    with samesay.load(tiny.write(tmp_path, weights), quant="int4", num_pages=64) as other:
        b = reply(other)
    assert effects(lab.explain(a, rounded)) == [("quantisation", None)]
    found = lab.explain(a, b, [folder, tmp_path])
    assert [(x.kind, x.untried) for x in found.differences] == [("weights", None), ("quantisation", None)]
    with samesay.load(tiny.write(tmp_path, tiny.weights(seed=1)), quant="int4", num_pages=64) as other:
        assert lab.explain(a, reply(other)).causes == ["weights", "quantisation"]


def test_the_cause_is_told_from_differences_that_do_nothing(engine):
    a, b = reply(engine, temperature=0), reply(engine, chat(system="No."), temperature=0, seed=2, top_k=5)
    found = lab.explain(a, b, [engine])
    assert effects(found) == [("seed", "none"), ("settings", "none"), ("system prompt", "gives the second")]
    assert found.causes == ["system prompt"]
    assert lab.explain(a, b).causes == ["settings", "system prompt"]


def test_two_causes_are_both_named(engine):
    found = lab.explain(reply(engine), reply(engine, chat(old="Yo"), seed=2), [engine])
    assert (found.causes, {x.effect for x in found.differences}) == (["seed", "history"], {"changes tokens"})


def test_the_margin_is_the_bias_that_would_have_turned_the_draw(engine):
    a, b = reply(engine), reply(engine, temperature=0.7)
    found = lab.explain(a.record, b.record, [engine])
    at, (first, second) = found.position, found.sides
    assert a.tokens[:at] == b.tokens[:at]
    assert a.tokens[at] == first.token != second.token == b.tokens[at]
    assert first.probability == math.exp(a.logprobs[at]) == pytest.approx(second.rival_probability, rel=1e-5)
    for more, token in ((-0.001, first.token), (0.001, second.token)):
        nudged = reply(engine, a.prompt_tokens + a.tokens[:at], logit_bias={second.token: first.margin + more})
        assert nudged.tokens[0] == token


def test_the_same_reply_needs_no_explaining(engine):
    found = lab.explain(reply(engine, temperature=0), reply(engine, temperature=0, seed=2), [engine])
    assert (found.same, found.causes, found.position, effects(found)) == (True, [], None, [("seed", None)])


def test_the_same_tokens_can_be_cut_into_other_texts(engine):
    a, b = (reply(engine, "<think>", thinking_markers=markers) for markers in (None, ("<think>", "</think>")))
    found = lab.explain(a, b, [engine])
    assert (found.same, found.causes, "thinking_markers cut" in found.verdict) == (True, ["settings"], True)


def test_one_constraint_is_tried_in_place_of_another(engine):
    a, b = reply(engine, ignore_eos=False, regex="x"), reply(engine, ignore_eos=False, choices=["y"])
    assert effects(lab.explain(a, b, [engine])) == [("settings", "gives the second")]


def test_what_it_cannot_run_or_account_for_it_says(engine):
    a = reply(engine)
    found = lab.explain(a, reply(engine, processors=[no_echo], temperature=0), [engine])
    assert "processors or guard" in found.notes[0]
    found = lab.explain(a, a.record | {"outcome": "0" * 32}, [engine])
    assert (found.causes, "edited" in found.verdict) == ([], True)
    with pytest.raises(InputError, match="not a whole record"):
        lab.explain(a, {})
