"""A GGUF model wherever a model is named, and what is made of it afterwards."""

import json
from pathlib import Path

import pytest

import samesay
from samesay import Sampling
from samesay.cli.main import main
from samesay.model import export, load, save
from tests import families
from tests.cli.test_batch import lines_of, write_rows
from tests.model.gguf_files import writing

POOL = "--num-pages=64"


@pytest.fixture(scope="module")
def mixed(blocked, tmp_path_factory):
    """As llama.cpp makes a Q4_0 file: with a head of a type that has to be widened, and a few matrices in Q4_1."""
    tensors = writing.quantised(blocked[1], "Q4_0", output="Q5_1", ffn_down="Q4_1", attn_v="Q8_0")
    return writing.write(tmp_path_factory.mktemp("mixed") / "tiny-Q4_0.gguf", blocked[0], tensors)


def test_a_file_gives_its_folders_reply(file, engine):
    sampling = Sampling(seed=1, max_tokens=6)
    with samesay.load(file, num_pages=64) as other:
        [ours], [theirs] = (x.generate([[{"role": "user", "content": "the ab"}]], sampling) for x in (other, engine))
    assert (ours.tokens, ours.logprobs) == (theirs.tokens, theirs.logprobs)


@pytest.mark.slow
def test_a_job_replays_from_any_folder(file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(file.parent)
    write_rows(rows := tmp_path / "in.jsonl", [{"prompt": "a"}])
    assert main(["batch", str(rows), str(tmp_path / "out.jsonl"), f"--model={file.name}", "--max-tokens=6", POOL]) == 0
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    assert main(["replay", "out.jsonl", "--json", POOL]) == 0
    assert json.loads(capsys.readouterr().out)["record"] == lines_of(Path("out.jsonl"))[0]["record"]


def test_info_reads_a_header(mixed, capsys):
    assert main(["info", str(mixed), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["download"], found["recipe"]["type"], found["dtype"]) == (mixed.stat().st_size, "Q4_0", "float16")


@pytest.mark.parametrize(
    "quant",
    [pytest.param(None, marks=pytest.mark.slow), *(pytest.param(x, marks=pytest.mark.long) for x in ("int4", "nf4"))],
)
def test_a_records_quant_loads_the_same_weights_again(mixed, quant, caplog):
    first = load(mixed, quant=quant)
    assert sum("are widened to float16" in message for message in caplog.messages) == (quant is None)
    again = load(mixed, quant=first.quant, dtype=first.model.dtype)
    assert (again.fingerprint, again.recipe) == (first.fingerprint, first.recipe)


@pytest.mark.long
def test_a_quantised_file_replays_drafts_and_takes_an_adapter(mixed, tmp_path, capsys):
    families.random_adapter(load(mixed).model, rank=3).save(lora := tmp_path / "lora")
    flags = f"--model={mixed}", POOL, "--json"

    def reply(*more):
        assert main(["generate", "the", "--seed=1", "--max-tokens=9", *flags, *more]) == 0
        return capsys.readouterr().out

    (tmp_path / "reply.json").write_text(plain := reply())
    drafted, adapted = reply(f"--draft={mixed}"), reply(f"--adapter={lora}")
    assert json.loads(drafted)["logprobs"] == json.loads(plain)["logprobs"] != json.loads(adapted)["logprobs"]
    assert main(["replay", str(tmp_path / "reply.json"), POOL]) == 0
    assert main(["check", f"--model={mixed}"]) == 0


@pytest.mark.long
@pytest.mark.parametrize("write", [save, export])
def test_a_quantised_file_is_saved_and_exported_as_it_is(mixed, tmp_path, write):
    write(first := load(mixed), tmp_path / "out")
    again = load(tmp_path / "out")
    assert (again.fingerprint, again.recipe, again.end_tokens) == (first.fingerprint, first.recipe, first.end_tokens)
    assert again.tokenizer.fingerprint == first.tokenizer.fingerprint


@pytest.mark.long
def test_a_file_is_quantised_and_fine_tuned(file, tmp_path, pretrained):
    assert main(["quantize", str(file), str(tmp_path / "int8"), "--quant=int8"]) == 0
    assert load(tmp_path / "int8").fingerprint == pretrained(quant="int8").fingerprint
    write_rows(rows := tmp_path / "texts.jsonl", [{"text": f"the ab {number}"} for number in range(8)])
    assert main(["finetune", str(rows), str(tmp_path / "run"), f"--model={file}", "--steps=1"]) == 0
