import json

import jax
import pytest

import samesay
from samesay import InputError, memory
from samesay.cli.main import main
from samesay.model.checkpoints.loading import Source
from samesay.model.files.folder import Files
from samesay.model.placement import Rounding, finish
from samesay.quant import Matrix
from tests import families, tiny

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072}


@pytest.fixture
def large(tmp_path, hub, monkeypatch):
    """A model of 16 GB on the hub, and a machine with 10."""
    monkeypatch.setattr(memory, "room_for_weights", lambda _: 10**10)
    hub.publish("some/large", tiny.write(tmp_path / "large", {}, dtype="bfloat16", **LLAMA_8B))
    yield "some/large"
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def info(capsys, *arguments):
    status = main(["info", *map(str, arguments), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert status == (not found["loads"])
    return found


def test_a_model_that_cannot_fit_is_refused_before_its_download(large):
    with pytest.raises(InputError, match=r"16.1 GB, and only 10 GB is free; it would fit with quant='int8' \(8.28"):
        samesay.load(large)
    with pytest.raises(InputError, match=r"take 32.1 GB.*fit with quant='int8'"):
        samesay.model.load(large, dtype="float32")


def test_info_gives_the_sizes_and_reads_no_weights(large, capsys):
    found = info(capsys, large)
    assert (found["loads"], found["parameters"], found["context"]) == (False, 8_030_261_248, 131072)
    assert found["cache"][0] == {"context": 4096, "plain": 4096 * 32 * 2 * 8 * 128 * 2, "int8": 4096 * 32 * 2 * 8 * 130}
    assert main(["info", large]) == 1
    text = capsys.readouterr().out
    assert "does not load: the weights of some/large take 16.1 GB" in text
    assert "--quant int8 8.28 GB 8.82 GB 12.6 GB* 25.5 GB*" in " ".join(text.split())


def test_info_says_why_a_model_does_not_load(tmp_path, capsys):
    assert "'mamba' is not supported" in info(capsys, tiny.write(tmp_path, {}, model_type="mamba"))["obstacle"]
    (tmp_path / "model.safetensors").unlink()
    assert info(capsys, tiny.write(tmp_path, shards=2))["loads"]
    (tmp_path / "model-1.safetensors").unlink()
    assert "no shard model-1.safetensors" in info(capsys, tmp_path)["obstacle"]
    (tmp_path / "model.safetensors.index.json").unlink()
    assert "pickled .bin weights are never read" in info(capsys, tmp_path)["obstacle"]


def test_windows_and_longrope_count_in_the_contexts(tmp_path, capsys):
    folder = families.write(tmp_path, "phi3", max_position_embeddings=65536)
    found = info(capsys, folder)
    assert (found["context"], found["longest_context"]) == (128, 65536)
    assert [x["context"] for x in found["cache"]] == [4096, 32768, 65536]
    assert len({x["plain"] for x in found["cache"]}) == 1
    assert info(capsys, folder, "--max-context", 200)["cache"][0]["context"] == 200


@pytest.mark.parametrize("quant", [None, "int8", "int4"])
def test_the_sizes_are_those_of_the_loaded_model(tmp_path, quant):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 320, "head_dim": 32, "num_attention_heads": 2}
    source = Source(Files(tiny.write(tmp_path, dtype="float32", **sizes), None))
    weights = source.weights(None, quant)
    blank, shapes = weights.empty, []
    for slot in jax.tree.leaves(blank):
        value = jax.ShapeDtypeStruct(slot.shape, "float32")
        if slot.split:
            matrix = jax.eval_shape(lambda x: Matrix.from_rows("dense", [x], x.shape[1]), value)
            value = finish.eval_shape(matrix, "float32", quant and Rounding(quant).of(slot.split), blank.kernels.layout)
        shapes += jax.tree.leaves(value)
    assert source.footprint(None).size(quant) == sum(x.size * x.dtype.itemsize for x in shapes)
