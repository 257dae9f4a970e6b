"""Adapters and live weights, in an engine."""

import dataclasses
import gc
import json
import threading
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest

import samesay
from samesay import CheckpointError, InputError, ReplayError, Sampling
from samesay.model import Adapter, load, merge, quantize, save, with_weights
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from samesay.serving.speculative.lookup import Lookup
from tests import families, oracle, tiny
from tests.compiling import compilations
from tests.serving.gate import Gate
from tests.serving.server.conftest import eventually

PROMPT = tiny.tokens(40)
SAMPLING = Sampling(seed=1, max_tokens=8, ignore_eos=True)


def under(adapter, **settings):
    return dataclasses.replace(SAMPLING, adapter=adapter, **settings)


@pytest.fixture(scope="module")
def adapters(pretrained):
    model = pretrained().model
    return {
        "a": families.random_adapter(model, 1, rank=3),
        "b": families.random_adapter(model, 2, rank=70, targets=["v_proj", "1.mlp.down_proj"]),
    }


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("other"), tiny.weights(1))


def with_adapters(engine, **adapters):
    for name, adapter in adapters.items():
        engine.load_adapter(name, adapter)
    return engine


@pytest.mark.slow
def test_one_prompt_under_each_adapter_and_none_equals_its_cold_run(start, adapters):
    cold = [with_adapters(start(), **{name: adapters[name]}).generate([PROMPT], under(name))[0] for name in "ab"]
    cold += start().generate([PROMPT], SAMPLING)
    assert len({reply.record["outcome"] for reply in cold}) == 3
    engine = with_adapters(start(), **adapters)
    for _ in range(2):
        assert engine.generate([PROMPT] * 3, [under("a"), under("b"), SAMPLING]) == cold
    assert engine.stats().cached_tokens == 3 * 32
    assert engine.score([PROMPT + cold[0].tokens], adapter="a")[0][39:] == cold[0].logprobs

    with_adapters(engine, a=adapters["b"], b=adapters["a"])  # new weights under the old names
    assert engine.generate([PROMPT] * 2, [under("b"), under("a")]) == cold[:2]
    assert engine.replay(cold[0].record) == cold[0]
    engine.unload_adapter("b")
    with pytest.raises(ReplayError, match="needs the adapter"):
        engine.replay(cold[0].record)
    with pytest.raises(InputError, match="no adapter named 'b'; these are: a"):
        engine.generate([PROMPT], under("b"))

    weights = tiny.weights()
    for name, (a, b) in adapters["a"].weights.items():
        weights[f"{name}.weight"] += 2 * b @ a
    np.testing.assert_allclose(
        cold[0].logprobs, oracle.scores(weights, tiny.CONFIG, PROMPT + cold[0].tokens)[39:], atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("quant", "devices"), [pytest.param("int4", None, marks=pytest.mark.long), (None, 2)])
def test_adapters_mix_with_drafts_beams_eviction_preemption_and_a_mesh(folder, start, adapters, quant, devices):
    pretrained = load(folder, quant=quant, mesh=devices and jax.make_mesh((devices,), ("model",)))
    prompt, settings = (
        tiny.tokens(5) * 3,
        [under("a", kv_budget=32, max_tokens=40), under("b", temperature=0, max_tokens=45), SAMPLING],
    )
    settings.append(Sampling(beams=2, max_tokens=4, adapter="a"))
    with Engine(pretrained, EngineConfig(num_pages=64, max_step_tokens=4), None, None, adapters) as engine:
        alone = [engine.generate([prompt], one)[0] for one in settings]
    with Engine(
        pretrained, EngineConfig(num_pages=5, max_step_tokens=4, draft_tokens=2), None, Lookup(), adapters
    ) as engine:
        assert engine.generate([prompt] * 4, settings) == alone
        stats = engine.stats()
    assert min(stats.drafted_tokens, stats.evictions, stats.preemptions) > 0
    [scores] = with_adapters(start(quant=quant), **adapters).score([prompt + alone[3].tokens], adapter="a")
    np.testing.assert_allclose(scores[-4:], alone[3].logprobs, atol=1e-4)


@pytest.mark.slow
def test_a_folder_is_an_adapter_and_is_read_again_when_it_changes(start, adapters, tmp_path):
    engine, expected = start(), with_adapters(start(), **adapters).generate([PROMPT] * 2, [under("a"), under("b")])
    for name, reply in zip("ab", expected, strict=True):
        adapters[name].save(tmp_path)
        assert engine.generate([PROMPT], under(tmp_path)) == [reply]
    assert str(tmp_path) not in json.dumps(reply.record)
    adapters["a"].save(tmp_path)
    assert engine.replay(reply.record) == reply


def test_few_folders_stay_loaded_unless_one_call_needs_them(engine, adapters, tmp_path):
    for folder in (folders := [str(tmp_path / str(index)) for index in range(7)]):
        adapters["a"].save(folder)
    with_adapters(engine, named=adapters["a"])
    assert list(engine._folders.weights_for(folders[:6]).adapters) == ["named", *folders[:6]]
    engine._folders.weights_for(folders[:1])
    assert set(engine._folders.weights_for(folders[6:]).adapters) == {"named", folders[0], *folders[4:]}


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora is True"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({}, {"x.lora_A.weight": (3, 4)}, "only one of the matrices for x"),
        ({}, {"x.lora_magnitude_vector": (3,)}, "not one of LoRA's two matrices"),
        ({}, {"lm_head.lora_A.weight": (3, 72), "lm_head.lora_B.weight": (301, 3)}, "changes lm_head, which is not"),
        (
            {},
            {"model.layers.0.mlp.up_proj.lora_A.weight": (3, 9), "model.layers.0.mlp.up_proj.lora_B.weight": (100, 3)},
            r"needs \(rank, 72\)",
        ),
    ],
)
def test_an_adapter_that_cannot_be_applied_as_it_is_is_refused(engine, tmp_path, settings, tensors, message):
    tiny.write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA", "r": 3, "target_modules": ".*"} | settings)
    tiny.save_file(
        {name: np.zeros(x, np.float32) for name, x in tensors.items()}, tmp_path / "adapter_model.safetensors"
    )
    with pytest.raises((CheckpointError, InputError), match=message):
        engine.load_adapter("a", tmp_path)


def test_the_pure_functions_refuse_what_they_would_get_wrong(pretrained, adapters):
    for call in (samesay.model.adapt, merge, Adapter.new, quantize):
        with pytest.raises(InputError, match="must be a model"):
            call(pretrained(), adapters["a"])
    with pytest.raises(InputError, match="merge, and then quantise"):
        merge(pretrained(quant="int8").model, adapters["a"])
    with pytest.raises(InputError, match=r"samesay\.model\.adapt"):
        samesay.decode.generate(pretrained().model, [[5]], under("a"))
    with pytest.raises(InputError, match="but one is 'qkv'"):
        Adapter.new(pretrained().model, jax.random.key(0), targets=["qkv"])


@pytest.mark.parametrize(
    "form",
    [{}, *(pytest.param({"dtype": "bfloat16", "quant": x}, marks=pytest.mark.slow) for x in (None, "nf4"))],
    ids=str,
)
def test_after_a_swap_nothing_compiles_and_the_reply_is_a_fresh_engines(start, other, tmp_path, form):
    engine, source = start(**form), load(other)
    [before] = engine.generate([PROMPT], SAMPLING)
    save(source, tmp_path / "saved")
    engine.update_weights(source.model)
    for leaf in jax.tree.leaves(source.model):  # as donating them does
        leaf.delete()
    with compilations() as events:
        [after] = engine.generate([PROMPT], SAMPLING)
    assert (events, engine.stats().cached_tokens) == ([], 0)
    with samesay.load(tmp_path / "saved", num_pages=64, **form) as fresh:
        assert fresh.generate([PROMPT], SAMPLING) == [after]
    with samesay.load(other, num_pages=64, **form) as original:
        assert original.generate([PROMPT], SAMPLING) == [after]
    assert after.logprobs != before.logprobs
    with pytest.raises(ReplayError, match="weights was"):
        engine.replay(before.record)


@pytest.mark.parametrize(
    "form",
    [{}, {"quant": "int8"}]
    + [pytest.param({"dtype": "bfloat16", "quant": x}, marks=pytest.mark.slow) for x in (None, "int4", "nf4")],
    ids=str,
)
def test_weights_that_are_swapped_back_replay_their_own_records(start, pretrained, other, form):
    [before] = (engine := start(**form)).generate([PROMPT], SAMPLING)
    for params in (pretrained().model, pretrained(**form).model):
        engine.update_weights(load(other).model)
        engine.update_weights(params)
        assert engine.replay(before.record) == before


def test_weights_that_are_swapped_back_get_their_recipe_and_former_names_back():
    solved = load(Path(tiny.__file__).parent / "fixtures" / "checkpoint-v1")
    away = with_weights(solved, jax.tree.map(lambda x: x * 2 if x.dtype == np.float32 else x, solved.model))
    assert away.fingerprint != solved.fingerprint
    assert with_weights(away, solved.model).provenance == solved.provenance


def test_requests_keep_the_weights_that_they_came_to(start, other, monkeypatch):
    engine, swapped, params = start(max_batch=1), start(), load(other).model
    swapped.update_weights(params)
    [old], [new] = engine.generate([PROMPT], SAMPLING), swapped.generate([PROMPT], SAMPLING)
    gate, weights = Gate(monkeypatch), engine._core.weights
    running, queued = (engine.submit(PROMPT, SAMPLING) for _ in range(2))
    gate.reach(2)
    (swap := threading.Thread(target=engine.update_weights, args=[params])).start()
    eventually(lambda: engine._core.weights is not weights)
    later, cancelled = (engine.submit(PROMPT, SAMPLING) for _ in range(2))
    cancelled.cancel()
    assert swap.is_alive()
    gate.open()
    swap.join()
    assert running.result() + queued.result() + later.result() == [old, old, new]
    assert cancelled.result()[0].finish_reason == "cancelled"


def test_a_handle_does_not_keep_old_weights_alive(folder, other):
    with samesay.load(folder, num_pages=64) as engine:
        old = weakref.ref(jax.tree.leaves(engine._core.weights.pretrained.model)[0])
        (handle := engine.submit(PROMPT, SAMPLING)).result()
        engine.update_weights(load(other).model)
        gc.collect()
        assert (old(), handle.done()) == (None, True)


def test_weights_that_do_not_fit_are_refused_and_the_old_ones_keep_serving(engine, pretrained, adapters, tmp_path):
    model, expected = pretrained().model, engine.generate([PROMPT], SAMPLING)
    for params, message in [
        ({"w": np.zeros(3)}, "must be a model"),
        (load(tiny.write(tmp_path, intermediate_size=64)).model, "their intermediate is 64, not 100"),
        (jax.tree.map(lambda x: x[:-1] if x.ndim == 1 else x, model), "attention_norm.weight has the shape"),
        (jax.tree.map(lambda x: x[:-1] if x.ndim == 3 else x, model), "out.weight has the shape"),
        (jax.tree.map(lambda x: x[:, :-1] if x.ndim == 3 else x, model), "out.weight has the shape"),
        (quantize(model, "int8"), "is not quantised as the model's own is"),
        (samesay.model.adapt(model, adapters["a"]), "has an adapter attached"),
    ]:
        with pytest.raises(InputError, match=message):
            engine.update_weights(params)
    assert engine.generate([PROMPT], SAMPLING) == expected


def test_the_fingerprint_follows_every_value_and_its_place(pretrained):
    model = pretrained().model
    leaves, structure = jax.tree.flatten(model)
    at = next(index for index, leaf in enumerate(leaves) if leaf.ndim == 3)
    own = np.asarray(leaves[at])
    nudged = own.copy()
    nudged[1, 2, 3] = np.nextafter(own[1, 2, 3], 9)
    versions = [own, nudged, own[:, ::-1], -own]
    found = [with_weights(pretrained(), structure.unflatten([*leaves[:at], x, *leaves[at + 1 :]])) for x in versions]
    assert len({one.fingerprint for one in found}) == 4
    assert found[0].fingerprint == with_weights(pretrained(), model).fingerprint


@pytest.mark.slow
def test_a_sharded_engine_takes_weights_from_one_device_or_its_own_mesh(folder, other):
    mesh = jax.make_mesh((2,), ("model",))
    with samesay.load(folder, mesh=mesh, num_pages=64) as engine, samesay.load(other, mesh=mesh, num_pages=64) as fresh:
        engine.generate([PROMPT], SAMPLING)
        replies = []
        for params in (load(other).model, load(other, mesh=mesh).model):
            engine.update_weights(params)
            with compilations() as events:
                replies += engine.generate([PROMPT], SAMPLING)
            assert not events
        assert replies[0] == replies[1]
        assert replies[0].logprobs == fresh.generate([PROMPT], SAMPLING)[0].logprobs
