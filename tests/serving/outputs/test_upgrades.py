"""Stored records. Those of version 1 were made by samesay 0.1.0."""

import json
from pathlib import Path

import pytest

import samesay
from samesay import ReplayError, lab
from samesay.model import load, save
from samesay.serving.outputs.records import Record
from tests import tiny

FIXTURES = Path(__file__).parents[2] / "fixtures"
OLD, NEW = (json.loads((FIXTURES / f"reply-v{version}.json").read_text()) for version in (1, 2))
# Records of the tiny model, by how their weights came into the engine.
NAMED = json.loads((FIXTURES / "weights-v1.json").read_text())
MAKER = r"made by samesay 0\.1\.0 with JAX 0\.10\.2"


def as_version_1(record):
    return record | {"version": 1, "setup": {name: x for name, x in record["setup"].items() if name != "numerics"}}


def rerun(engine, record):
    with pytest.warns(UserWarning, match="no bits to check this one against; numerics was before 0.2.0"):
        return engine.replay(record | {"outcome": None})


def test_a_version_1_record_still_opens_whole_and_gives_its_tokens(engine):
    upgraded = Record.from_json(OLD["record"]).to_json()
    assert (upgraded["version"], as_version_1(upgraded)) == (3, OLD["record"])
    assert Record.from_json(upgraded).to_json() == upgraded
    reply = rerun(engine, OLD["record"])
    assert reply.tokens == OLD["tokens"]
    assert reply.logprobs == pytest.approx(OLD["logprobs"], abs=1e-4)


def test_a_version_2_record_opens_whole_and_names_the_same_model(engine):
    assert Record.from_json(NEW["record"]).to_json() == NEW["record"] | {"version": 3}
    with pytest.warns(UserWarning, match="no bits to check this one against$"):
        reply = engine.replay(NEW["record"] | {"outcome": None})
    assert (reply.tokens, reply.record["model"]) == (NEW["tokens"], NEW["record"]["model"] | {"family": "Llama"})


@pytest.mark.filterwarnings("ignore:.*llguidance was")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("tokenizer", ["bytes", "pieces"])
@pytest.mark.slow
def test_structured_records_keep_their_bits_though_grammars_allow_more(tmp_path, version, tokenizer):
    if tokenizer == "pieces":
        tiny.piece_tokenizer().save(str(tiny.write(tmp_path) / "tokenizer.json"))
    lines = map(json.loads, (FIXTURES / f"structured-v{version}.jsonl").read_text().splitlines())
    with samesay.load(tmp_path if tokenizer == "pieces" else tiny.write(tmp_path), num_pages=64) as engine:
        for stored in (line for line in lines if line["tokenizer"] == tokenizer):
            reply = engine.replay(stored["record"])
            assert (reply.text, [call.name for call in reply.tool_calls]) == (stored["text"], stored["calls"])
            assert reply.record["outcome"] == stored["record"]["outcome"]


@pytest.mark.filterwarnings("error")
def test_an_old_record_whose_bits_still_hold_replays(engine):
    reply = rerun(engine, OLD["record"])
    assert engine.replay(OLD["record"] | {"outcome": reply.record["outcome"]}) == reply


def test_an_old_record_whose_bits_have_changed_names_what_made_it(engine):
    with pytest.raises(ReplayError, match=f"{MAKER}.*install those two and use the cpu-avx2 kernels") as raised:
        engine.replay(OLD["record"] | {"outcome": "0" * 32})
    assert "edit" not in str(raised.value)


@pytest.mark.parametrize(("quant", "how"), [(x, how) for x in (None, "int4") for how in ("loaded", "swapped", "saved")])
def test_an_old_record_knows_its_own_weights_from_others(start, pretrained, tmp_path, quant, how):
    engine, record = start(quant=quant), NAMED[f"{how} {quant}"]
    engine.update_weights(load(tiny.write(tmp_path, tiny.weights(seed=1))).model)
    with pytest.raises(ReplayError, match="of another model: weights was"):
        engine.replay(record)
    engine.update_weights(pretrained().model)
    assert rerun(engine, record).record["model"]["weights"] == pretrained(quant=quant).fingerprint


def test_a_checkpoint_that_is_saved_now_knows_the_old_records_of_its_source(pretrained, tmp_path):
    save(pretrained(quant="int4"), tmp_path / "saved")
    record = NAMED["loaded int4"]
    with samesay.load(tmp_path / "saved", num_pages=64) as engine:
        assert "result" not in rerun(engine, record).record["model"]["recipe"]
        solved = record["model"] | {"recipe": record["model"]["recipe"] | {"method": "gptq"}}
        with pytest.raises(ReplayError, match=r"of another model: .*gptq"):
            engine.replay(record | {"model": solved})


def test_explain_lays_an_old_records_other_bits_to_the_versions(engine, folder):
    old, new = OLD["record"] | {"outcome": "0" * 32}, rerun(engine, OLD["record"])
    found = lab.explain(old, new, [folder])
    assert (found.causes, [x.kind for x in found.differences]) == (["versions"], ["versions"])
    assert "made by samesay 0.1.0 with JAX 0.10.2" in found.notes[0]
    assert "only their model can tell" in lab.explain(old, new).differences[0].detail
    assert "only samesay 0.1.0 with JAX 0.10.2" in lab.explain(old, OLD, [engine]).verdict


def test_explain_finds_the_cause_between_two_old_records(folder):
    found = lab.explain(NAMED["loaded None"], NAMED["loaded int4"], [folder])
    assert [(x.kind, x.effect) for x in found.differences] == [("quantisation", "gives the second")]


@pytest.mark.slow
def test_a_record_replays_on_the_end_tokens_and_the_tokenizer_that_its_release_read(tmp_path, engine):
    """Older records counted config.json's end token beside generation_config.json's, and no added_tokens_decoder."""
    free = engine.generate(["a"], samesay.Sampling(seed=1, max_tokens=8, ignore_eos=True))[0].tokens
    tiny.write(tmp_path, eos_token_id=free[3])
    with samesay.load(tmp_path, num_pages=64) as before:
        settings = [samesay.Sampling(seed=1, max_tokens=8, min_tokens=least) for least in (0, 5)]
        replies = before.generate(["a", "a"], settings)
    assert (replies[0].tokens, replies[1].tokens[3] != free[3]) == (free[:4], True)
    tiny.write_json(tmp_path / "generation_config.json", {"eos_token_id": tiny.END})
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    tiny.write_json(tmp_path / "tokenizer_config.json", config | {"added_tokens_decoder": {"263": {"content": "<x>"}}})
    with samesay.load(tmp_path, num_pages=64) as after:
        assert after.tokenizer.fingerprint != replies[0].record["model"]["tokenizer"]
        assert after.generate(["a"], settings[0])[0].tokens == free
        for reply in replies:
            again = after.replay(reply.record)
            assert (again.tokens, again.logprobs, again.text) == (reply.tokens, reply.logprobs, reply.text)
            assert after.replay(again.record).record == again.record
        with pytest.raises(ReplayError, match="end_tokens was"):
            after.replay(reply.record | {"model": reply.record["model"] | {"end_tokens": [7]}})
