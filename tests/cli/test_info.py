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
from tests.model.gguf_files import writing

EVEN = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 320, "head_dim": 32, "num_attention_heads": 2}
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
    heads, unrounded = 32 * 2 * 8, 37 * 16 * 256  # a step's prefill, a block and the first page
    sizes = {"plain": 4096 * 256, "int8": 4096 * 130, "int4": 4096 * 66 + unrounded, "int3": 4096 * 50 + unrounded}
    assert found["cache"][0] == {"context": 4096} | {name: heads * size for name, size in sizes.items()}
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


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "gpt_oss", "qwen3_next"])
def test_info_describes_every_kind_of_page_and_says_which_cannot_be_quantised(tmp_path, capsys, family):
    tiny.write_json(tiny.write(tmp_path, {}) / "config.json", families.CONFIGS[family] | {"model_type": family})
    found, is_latent = info(capsys, tmp_path), family == "deepseek_v3"
    [size] = found["cache"]
    assert found["loads"]
    assert (size["plain"], size["int8"]) == (256 * 2 * 28 * 2, None) if is_latent else size["int8"] < size["plain"]
    assert main(["info", str(tmp_path)]) == 0
    assert ("int8 saves refused" in " ".join(capsys.readouterr().out.split())) == is_latent


def test_windows_and_longrope_count_in_the_contexts(tmp_path, capsys):
    folder = families.write(tmp_path, "phi3", max_position_embeddings=65536)
    found = info(capsys, folder)
    assert (found["context"], found["longest_context"]) == (128, 65536)
    assert [x["context"] for x in found["cache"]] == [4096, 32768, 65536]
    assert len({x["plain"] for x in found["cache"]}) == 1
    assert info(capsys, folder, "--max-context", 200)["cache"][0]["context"] == 200


@pytest.mark.parametrize("quant", [None, "int8", "int4"])
def test_the_sizes_are_those_of_the_loaded_model(tmp_path, quant):
    source = Source(Files(tiny.write(tmp_path, dtype="float32", **EVEN), None))
    weights = source.weights(None, quant)
    blank, shapes = weights.empty, []
    for slot in jax.tree.leaves(blank):
        value = jax.ShapeDtypeStruct(slot.shape, "float32")
        if slot.split:
            matrix = jax.eval_shape(lambda x: Matrix.from_rows("dense", [x], x.shape[1]), value)
            value = finish.eval_shape(matrix, "float32", quant and Rounding(quant).of(slot.split), blank.kernels.layout)
        shapes += jax.tree.leaves(value)
    assert source.footprint(None).size(quant) == sum(x.size * x.dtype.itemsize for x in shapes)


def gguf_file(folder):
    """Q4_0, but for a head and some rows of each fused matrix that no form holds."""
    metadata, tensors = writing.convert(tiny.write(folder, **EVEN))
    tensors = writing.quantised(tensors, "Q4_0", output="Q5_1", attn_v="Q5_1", token_embd="Q8_0")
    return writing.write(folder / "a.gguf", metadata, tensors)


@pytest.mark.parametrize("quant", [None, "int4", pytest.param("int8", marks=pytest.mark.long)])
def test_the_sizes_of_a_quantised_file_are_those_of_the_loaded_model(tmp_path, capsys, quant):
    found = info(capsys, file := gguf_file(tmp_path))
    assert (found["recipe"]["type"], found["download"]) == ("Q4_0", file.stat().st_size)
    loaded = samesay.model.load(file, quant=quant).model
    assert found["weights"][quant or "stored"] == sum(x.nbytes for x in jax.tree.leaves(loaded))


def test_a_gguf_file_on_the_hub_is_described_and_refused_from_its_header(tmp_path, hub, capsys, monkeypatch):
    (folder := tmp_path / "published").mkdir()
    gguf_file(tmp_path).rename(folder / "a-Q4_0.gguf")
    hub.publish("some/gguf", folder)
    assert main(["info", "some/gguf:Q4_0"]) == 0
    assert "gguf Q4_0, with float16" in capsys.readouterr().out
    sizes = info(capsys, "some/gguf")["weights"]
    monkeypatch.setattr(memory, "room_for_weights", lambda _: sizes["int4"])
    with pytest.raises(InputError, match=r"it would fit with quant='int4' .* or quant='nf4'"):
        samesay.load("some/gguf")
    assert not hub.downloads


def test_weights_that_must_be_widened_count_at_that_size(large, tmp_path, hub, capsys):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = tiny.write(tmp_path / "fp8", {}, dtype="bfloat16", quantization_config=settings, **LLAMA_8B)
    hub.publish("some/fp8", folder)
    assert main(["info", "some/fp8"]) == 1
    text = capsys.readouterr().out
    assert "take 16.1 GB, and only 10 GB is free; it would fit with quant='int8'" in text
    assert "fp8, mostly or wholly widened to bfloat16" in text
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    hub.publish("some/awq", tiny.write(tmp_path / "awq", {}, dtype="float16", quantization_config=settings, **LLAMA_8B))
    ends, vectors = 2 * 128256 * 4096, 65 * 4096
    expected = (8_030_261_248 - ends - vectors) * (4 + 24 / 128) / 8 + 2 * ends + 4 * vectors
    assert info(capsys, "some/awq")["weights"]["stored"] == expected


def test_a_context_that_the_model_lacks_is_refused_before_its_download(tmp_path, hub):
    hub.publish("some/tiny", tiny.write(tmp_path))
    for load in (samesay.load, samesay.model.load):
        with pytest.raises(InputError, match="max_context is 257, but the model was made for at most 256 tokens"):
            load("some/tiny", max_context=257)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
