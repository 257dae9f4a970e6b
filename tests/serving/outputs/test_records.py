import copy
import json

import pytest

import samesay
from samesay import InputError, ReplayError, Sampling, lab
from samesay.model import families as registry
from samesay.serving.outputs.records import family_name
from tests import tiny

SAMPLING = Sampling(temperature=0.8, top_p=0.9, seed=2**63 + 1, n=2, max_tokens=12, stop="never", top_logprobs=2)


@pytest.fixture
def reply(engine):
    return engine.generate(["Once"], SAMPLING)[1]


def edited(record, section, **changes):
    record = copy.deepcopy(record)
    (record[section] if section else record).update(changes)
    return record


def test_a_record_survives_json_and_replays_on_other_limits(start, reply):
    text = json.dumps(reply.record, allow_nan=False)
    assert json.loads(text) == reply.record
    assert start(page_size=3, num_pages=50, max_step_tokens=4).replay(text) == reply


def test_replay_names_what_differs_in_the_model(start, tmp_path, reply):
    with pytest.raises(
        ReplayError, match="dtype was float32 and is bfloat16 here; quant was None and is int8 here; recipe was"
    ):
        start(dtype="bfloat16", quant="int8").replay(reply.record)
    with pytest.raises(ReplayError, match="kv_quant was None and is int8 here"):
        start(kv_quant="int8").replay(reply.record)
    with pytest.raises(ReplayError, match="needs a max_context of 17, and it is 16"):
        start(max_context=16).replay(reply.record)
    with pytest.raises(ReplayError, match="weights was values:"):
        samesay.load(tiny.write(tmp_path, tiny.weights(seed=1))).replay(reply.record)
    tiny.piece_tokenizer().save(str(tiny.write(tmp_path) / "tokenizer.json"))
    with pytest.raises(ReplayError, match="tokenizer was xxh3:"):
        samesay.load(tmp_path).replay(reply.record)


@pytest.mark.slow
def test_replay_on_other_kernels_says_so(folder, reply, monkeypatch):
    monkeypatch.setenv("SAMESAY_KERNELS", "reference")
    with pytest.raises(ReplayError, match=r"not the recorded ones: numerics was cpu-1 and is reference on cpu, jaxlib"):
        samesay.load(folder, max_step_tokens=1).replay(reply.record)


@pytest.mark.parametrize("changes", [{"numerics": "cpu-0"}, {"invariant": False}, {"llguidance": "0.1"}], ids=str)
def test_the_same_bits_under_another_arithmetic_come_with_a_warning(engine, reply, changes):
    with pytest.warns(UserWarning, match=f"is the recorded one, although {next(iter(changes))} was"):
        assert engine.replay(edited(reply.record, "setup", **changes)) == reply


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["kernels", "device", "system", "jax", "jaxlib", "mesh", "samesay"])
def test_any_other_difference_of_setup_is_noted_and_never_blamed(engine, reply, caplog, name):
    record = edited(reply.record, "setup", **{name: 7})
    with caplog.at_level("INFO", "samesay"):
        assert engine.replay(record) == reply
    assert [x.levelname for x in caplog.records if f"{name} was 7" in x.getMessage()] == ["INFO"]
    with pytest.raises(ReplayError, match="ones: the arithmetic is the same, so the record was edited"):
        engine.replay(edited(record, "sampling", seed=1))


def test_a_recipe_refuses_no_replay(start):
    [reply] = (engine := start(quant="int8")).generate(["Once"], Sampling(seed=1, max_tokens=3))
    assert engine.replay(edited(reply.record, "model", recipe={"method": "another"})) == reply


def test_a_replay_that_fails_is_an_error(tmp_path):
    weights = tiny.weights()
    weights["model.norm.weight"][0] = float("nan")
    with samesay.load(tiny.write(tmp_path, weights), num_pages=64) as engine:
        [failed] = engine.generate(["Once"])
        with pytest.raises(samesay.EngineError, match=r"did not finish.*not finite"):
            engine.replay(failed.record)


def test_an_edited_record_does_not_pass(engine, reply):
    with pytest.raises(ReplayError, match="edited"):
        engine.replay(edited(reply.record, "sampling", seed=1))


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        (None, {"version": 4}, "has version 4.*upgrade it"),
        (None, {"version": 0}, "has version 0"),
        (None, {"version": 1, "setup": []}, "its setup is missing"),
        (None, {"strategy": "oracle"}, "strategy 'oracle'"),
        (None, {"prompt_tokens": "Once"}, "prompt_tokens"),
        (None, {"prompt_tokens": [999]}, "out of range"),
        (None, {"sample": -1}, "sample"),
        ("sampling", {"top_z": 5}, "setting 'top_z'"),
        ("sampling", {"seed": None}, "seed"),
        ("sampling", {"top_p": 7}, "top_p"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused(engine, reply, section, changes, message):
    with pytest.raises(InputError, match=message):
        engine.replay(edited(reply.record, section, **changes))


def test_a_record_needs_every_field(engine, reply):
    for name in reply.record:
        with pytest.raises(InputError, match=name):
            engine.replay({key: value for key, value in reply.record.items() if key != name})
    for junk in ("{", "[]", None):
        with pytest.raises(InputError, match="JSON"):
            engine.replay(junk)


class Twin(registry.llama.Llama):
    """Another family, which reads the same checkpoints."""


def test_a_record_names_the_family_that_made_it(engine, folder, monkeypatch):
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    samesay.model.register("llama", Twin)
    with samesay.load(folder, num_pages=64) as twin:
        ours, theirs = (x.generate([[5]], Sampling(seed=1, max_tokens=1))[0].record for x in (engine, twin))
        assert theirs == ours | {"model": ours["model"] | {"family": f"{__name__}.Twin"}}
        assert twin._core.fingerprint != engine._core.fingerprint
        with pytest.raises(ReplayError, match=r"another model: family was Llama and is .*\.Twin here$"):
            twin.replay(ours)
        [found] = lab.explain(ours, theirs).differences
        assert (found.kind, found.detail[:14]) == ("weights", 'family "Llama"')

        unnamed = theirs | {"model": {name: x for name, x in theirs["model"].items() if name != "family"}}
        assert twin.replay(unnamed).record == theirs
        assert lab.explain(unnamed, theirs).differences == []


def test_the_built_in_families_keep_the_names_that_records_have_for_them():
    names = "Gemma2 Gemma3 Gpt2 Llama Mistral Mixtral Qwen2 Qwen3 Qwen3Moe SmolLM3"
    assert set(map(family_name, registry._FAMILIES.values())) >= set(names.split())
