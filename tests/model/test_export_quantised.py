"""Exports of quantised models: widened, and in the GPTQ layout."""

import json
import re
import shutil

import jax
import numpy as np
import pytest

import samesay
from samesay import CheckpointError, InputError, Sampling
from samesay.cli.main import main
from samesay.kernels import quantised
from samesay.model import export, load
from samesay.model.checkpoints.exports import exact, widening
from samesay.model.files.folder import Files
from samesay.quant import Matrix
from tests import families, tiny
from tests.kernels.helpers import assert_same_bits, imported
from tests.model.layouts import test_gptq
from tests.model.test_export import assert_loads_as, assert_same_tensors, config_in, tensors_in

EVEN = {"hidden_size": 64, "intermediate_size": 160, "head_dim": 16}  # multiples of 32, as the GPTQ layout needs
HEAD = "lm_head.weight"


def random_matrix(form, scale=0.01, shuffled=False):
    rng = np.random.RandomState(0)
    codes = rng.randint(-127, 128, (9, 128)).astype(np.int8)
    scales = (scale * rng.uniform(0.5, 2, (9, 2))).astype("float16" if form == "int4" else "bfloat16")
    rows = [codes if form == "int8" else rng.randint(0, 2**32, (9, 16), np.uint32), scales]
    rows += [rng.randint(0, 16, (9, 2)).astype(np.uint8)] * (form == "int4")
    return Matrix.from_rows(form, rows, 128, rng.permutation(128).astype(np.int32) if shuffled else None)


@pytest.mark.parametrize("form", ["int8", "int4", "nf4"])
def test_widening_gives_the_kernels_values_and_each_float_type_gives_the_codes_back(form, monkeypatch):
    monkeypatch.setattr(widening, "_AT_ONCE", 4 * 128)
    matrix = random_matrix(form, shuffled=True)
    expected = np.asarray(jax.jit(quantised.WIDEN[form])(*matrix.arrays))[:, matrix.order.argsort()]
    for dtype in ("float32", "bfloat16", "float16"):
        assert_same_bits(wide := widening.widen(matrix, dtype), expected.astype(dtype))
        assert_same_bits(widening.narrow(wide, form, 64, matrix.arrays[1:], matrix.order), matrix.arrays[0])


@pytest.mark.parametrize("form", ["int8", *sorted(quantised.IMPORTED)])
def test_other_projects_codes_are_widened_to_the_kernels_values_and_come_back(tmp_path, form):
    matrix, writer = imported(form, 9, 121), exact.Writer(tmp_path)
    expected = np.asarray(jax.jit(quantised.WIDEN[form])(*matrix.arrays))[:, :121]
    wide = {dtype: widening.widen(matrix, dtype) for dtype in ("float32", "bfloat16", "float16")}
    for dtype, values in wide.items():
        assert_same_bits(values, expected.astype(dtype))
        writer.add_matrix(dtype, matrix, values)
    writer.finish(None)
    reader = exact.Reader(files := Files(tmp_path, None), exact.Manifest.find(files))
    assert_same_bits([reader.restore(dtype, values) for dtype, values in wide.items()], [matrix] * 3)
    assert reader.manifest.version == (1 if form == "int8" else 2)
    if form != "int8":  # the floats alone hold every code but those that pad a row
        found = widening.narrow(wide["float32"], form, matrix.group, matrix.arrays[1:], None)
        assert_same_bits(*(x[:, : x.shape[1] * 120 // 128] for x in (found, matrix.arrays[0])))


@pytest.mark.parametrize(("form", "scale"), [("int8", 1e-9), ("int4", 0), ("nf4", np.nan)])
def test_codes_that_the_floats_hide_are_kept_too(tmp_path, monkeypatch, form, scale):
    monkeypatch.setattr(exact, "_MOST_HELD", 0)
    matrices = {"hidden": random_matrix(form, scale), "plain": random_matrix(form, shuffled=True)}
    writer, wide = exact.Writer(tmp_path), {name: widening.widen(x, "float16") for name, x in matrices.items()}
    for name, matrix in matrices.items():
        writer.add_matrix(name, matrix, wide[name])
    writer.finish(None)
    manifest = exact.Manifest.find(files := Files(tmp_path, None))
    assert (["places" in x["parts"] for x in manifest.parameters.values()], len(manifest.files)) == ([True, False], 2)
    assert_same_bits({name: exact.Reader(files, manifest).restore(name, x) for name, x in wide.items()}, matrices)


@pytest.mark.parametrize(
    ("quant", "dtype"),
    [
        pytest.param("int8", None, marks=pytest.mark.slow),
        pytest.param("int4", "bfloat16", marks=pytest.mark.long),
        pytest.param("nf4", "float16", marks=pytest.mark.long),
    ],
)
def test_a_widened_export_is_floats_to_others_and_the_quantised_model_to_us(pretrained, tmp_path, caplog, quant, dtype):
    loaded = pretrained(quant=quant, dtype=dtype)
    assert export(loaded, tmp_path)[:2] == ("widened", dtype or "float32")
    assert f"the {quant} weights are widened to {dtype or 'float32'}" in caplog.text
    matrix, tensors = loaded.model.blocks[1].mlp.down.matrix, tensors_in(tmp_path)
    expected = np.asarray(jax.jit(Matrix.take)(matrix, np.arange(72))).astype(loaded.model.dtype)
    assert_same_bits(tensors["model.layers.1.mlp.down_proj.weight"], expected)
    assert (tensors.keys(), "quantization_config" in config_in(tmp_path)) == (tiny.weights().keys(), False)
    assert_loads_as(tmp_path, loaded)
    shutil.rmtree(tmp_path / exact.FOLDER)
    assert load(tmp_path).quant is None


@pytest.mark.slow
def test_an_export_that_has_been_changed_is_not_taken_for_the_quantised_model(pretrained, tmp_path):
    export(pretrained(quant="int8"), tmp_path, layout="widened")
    tensors = tensors_in(tmp_path)
    tensors[HEAD][0, 0] = np.nextafter(tensors[HEAD][0, 0], np.float32(9))  # far less than would change a code
    tiny.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"head\.weight in .* has changed .* remove its folder samesay-exact"):
        load(tmp_path)
    (tmp_path / exact.FOLDER / "00001.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"has no samesay-exact/00001\.safetensors"):
        load(tmp_path)
    manifest = json.loads((tmp_path / exact.MANIFEST).read_text())
    for changes, message in [({"recipe": None}, "has been altered"), ({"version": 3}, "version 3.*upgrade")]:
        tiny.write_json(tmp_path / exact.MANIFEST, manifest | changes)
        with pytest.raises(CheckpointError, match=message):
            load(tmp_path)


@pytest.mark.slow
def test_an_adapter_merged_into_a_quantised_model_makes_a_float_one(pretrained, tmp_path):
    loaded, name = pretrained(quant="int8"), "model.layers.1.mlp.down_proj"
    adapter = families.random_adapter(loaded.model, rank=2, targets=["1.mlp.down_proj"])
    export(loaded, tmp_path / "plain")
    assert export(loaded, tmp_path / "merged", adapter=adapter)[:3] == ("widened", "float32", "merged")
    plain, merged, (a, b) = tensors_in(tmp_path / "plain"), tensors_in(tmp_path / "merged"), adapter.weights[name]
    np.testing.assert_allclose(merged.pop(f"{name}.weight"), plain.pop(f"{name}.weight") + 2 * b @ a, atol=1e-6)
    assert_same_tensors(merged, plain)
    assert load(tmp_path / "merged").quant is None


@pytest.mark.parametrize(
    ("group", "act_order", "version"),
    [
        pytest.param(64, True, "gptq_v2", marks=pytest.mark.slow),
        pytest.param(-1, False, "gptq", marks=pytest.mark.long),
    ],
)
def test_a_gptq_checkpoint_leaves_in_its_own_words_or_widened(tmp_path, monkeypatch, group, act_order, version):
    monkeypatch.setattr(test_gptq, "SIZES", EVEN)
    tensors, meant, settings = test_gptq.gptq_checkpoint(group, act_order, version)
    loaded = load(test_gptq.write(tmp_path / "hub", tensors, settings))
    out = tmp_path / "packed"
    assert export(loaded, out, layout="gptq").layout == "gptq"
    second = test_gptq.gptq_checkpoint(group, act_order, "gptq_v2")[0]
    assert_same_tensors(tensors_in(out), {name: x for name, x in second.items() if not name.endswith(".bias")})
    expected = settings | {"checkpoint_format": "gptq_v2", "sym": False, "meta": None}
    assert {name: config_in(out)["quantization_config"].get(name) for name in expected} == expected
    assert load(out).fingerprint == loaded.fingerprint

    export(loaded, out := tmp_path / "widened")
    assert_same_tensors(tensors_in(out), meant)
    assert "quantization_config" not in config_in(out)
    assert_loads_as(out, loaded)


@pytest.mark.slow
def test_what_the_gptq_layout_cannot_hold_is_refused(pretrained, tmp_path):
    for quant, message in [("int8", "holds int4, but .* is int8"), ("int4", r"multiples of 32, but .* is \(72, 120\)")]:
        with pytest.raises(InputError, match=message):
            export(pretrained(quant=quant), tmp_path, layout="gptq")


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("gemma2", EVEN), ("mixtral", EVEN), ("gpt2", {"n_embd": 64, "n_head": 2})],
)
def test_what_quantize_saved_leaves_in_both_layouts_with_its_recipe(tmp_path, capsys, family, sizes):
    source, saved = families.write(tmp_path / "source", family, **sizes), tmp_path / "saved"
    assert main(["quantize", str(source), str(saved), "--no-gptq", "--bits=3", "--dtype=bfloat16"]) == 0
    for layout, said in [("gptq", "int4 in the GPTQ layout"), ("widened", "int4 widened to bfloat16")]:
        assert main(["export", str(saved), str(tmp_path / layout), f"--layout={layout}"]) == 0
        assert capsys.readouterr().err.endswith(f" MB, {said}\n")
        assert assert_loads_as(tmp_path / layout, load(saved)).recipe["bits"] == 3


@pytest.mark.long
def test_int8_projections_of_an_int4_model_are_widened_in_the_gptq_layout(tmp_path):
    settings = samesay.lab.Gptq(text="the abbey " * 40, window=16, windows=2, int8_share=0.2)
    mixed = samesay.lab.quantize(tiny.write(tmp_path / "source", **EVEN), gptq=settings)
    export(mixed, tmp_path / "out", layout="gptq")
    [pattern] = config_in(tmp_path / "out")["quantization_config"]["dynamic"]
    floats = [name for name in tensors_in(tmp_path / "out") if name.endswith("_proj.weight")]
    assert floats == ["model.layers.1.mlp.down_proj.weight"]
    assert [n for n in (0, 1, 11) if re.match(pattern.removeprefix("-:"), f"model.layers.{n}.mlp.down_proj")] == [1]
    assert_loads_as(tmp_path / "out", mixed)


@pytest.mark.long
def test_a_record_of_a_quantised_model_replays_on_its_export(pretrained, start, tmp_path):
    [reply] = start(quant="int4").generate([[5, 6, 7]], Sampling(seed=1, max_tokens=4))
    export(pretrained(quant="int4"), tmp_path)
    with samesay.load(tmp_path, num_pages=64) as engine:
        assert engine.replay(reply.record) == reply
