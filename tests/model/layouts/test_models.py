"""What becomes of an imported model: running, rounding again, saving, exporting and replaying."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import samesay
from samesay import InputError
from samesay.cli.main import main
from samesay.model import adapt, export, load, save, score, with_weights
from tests import families, tiny
from tests.model.layouts.packers import awq, bnb, compressed, fp8, gptq, is_projection, write
from tests.model.test_export import assert_loads_as, assert_same_tensors, tensors_in

ONE = {"num_hidden_layers": 1}
EVEN = ONE | {"hidden_size": 64, "intermediate_size": 192, "head_dim": 16}
WHOLE = EVEN | {"head_dim": 32}  # every row is whole blocks of NF4
TOKENS = np.array([tiny.tokens(12)])
DOWN = "model.layers.0.mlp.down_proj"
RECORD = Path(__file__).parents[2] / "fixtures" / "imported-gptq-reply.json"
scores = jax.jit(score)


def experts(folder):
    """A Mixtral in which each input of each expert has its own activation order."""
    layout = gptq(32, lambda module: module.rpartition(".")[0] + str(module.endswith(("w2", "o_proj"))))
    return write(folder, layout, "mixtral", **EVEN)


def as_floats(folder, meant, family="llama", **changes):
    """An unquantised checkpoint of the same weights."""
    families.write(folder, family, **changes)
    tiny.save_file(tensors_in(folder) | {x: y.copy(order="C") for x, y in meant.items()}, folder / "model.safetensors")
    return folder


def mesh_of(devices):
    return Mesh(jax.devices()[:devices], ("model",))


@pytest.mark.slow
def test_a_stored_record_of_experts_with_their_own_orders_keeps_its_bits(tmp_path):
    experts(tmp_path)
    with samesay.load(tmp_path, num_pages=8, max_batch=1, max_step_tokens=4) as engine:
        assert engine.replay(record := json.loads(RECORD.read_text())).record["outcome"] == record["outcome"]


@pytest.mark.long
def test_experts_with_their_own_orders_compute_their_model_and_its_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESAY_KERNELS", "reference")  # these do not round the activations
    plain = as_floats(tmp_path / "plain", experts(tmp_path / "hub"), "mixtral", **EVEN)
    ours, theirs = load(tmp_path / "hub").model, load(plain).model
    assert ours.blocks[0].mlp.down.matrix.order.shape == (4, 192)
    adapter = families.random_adapter(theirs, rank=2, targets=["o_proj"])
    both = jax.jit(jax.value_and_grad(lambda adapter, model: score(adapt(model, adapter), TOKENS).sum()))
    for actual, expected in zip(*(jax.tree.leaves(both(adapter, x)) for x in (ours, theirs)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.long
def test_experts_keep_their_orders_on_a_mesh_and_when_saved_or_exported(tmp_path):
    meant = experts(hub := tmp_path / "hub")
    loaded = load(hub)
    save(load(hub, mesh=mesh_of(3)), tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "samesay.json").read_text())["version"] == 3
    assert_loads_as(tmp_path / "saved", loaded)
    with samesay.load(tmp_path / "saved", mesh=mesh_of(3), num_pages=8, max_batch=1, max_step_tokens=4) as engine:
        assert engine.replay(record := json.loads(RECORD.read_text())).record["outcome"] == record["outcome"]
    for layout, expected in {"gptq": tensors_in(hub), "widened": meant}.items():
        export(loaded, tmp_path / layout, layout=layout)
        assert_same_tensors({name: tensors_in(tmp_path / layout)[name] for name in expected}, expected)
        assert load(tmp_path / layout).fingerprint == loaded.fingerprint


@pytest.mark.parametrize(
    ("layout", "quant"),
    [
        pytest.param(fp8((32, 32)), "int8", marks=pytest.mark.slow, id="widened"),
        pytest.param(awq(), "int8", marks=pytest.mark.long, id="kept"),
    ],
)
def test_quant_rounds_the_exact_values_and_the_recipe_says_both(tmp_path, caplog, layout, quant):
    plain = as_floats(tmp_path / "plain", write(tmp_path / "hub", layout, **ONE), **ONE)
    loaded, expected = (load(x, quant=quant, dtype="bfloat16") for x in (tmp_path / "hub", plain))
    assert (loaded.fingerprint, "widened" in caplog.text) == (expected.fingerprint, False)
    source = loaded.recipe["source"]
    assert (loaded.recipe, source["layout"]) == (expected.recipe | {"source": source}, layout[1]["quant_method"])


def tiny_scale(tensors):
    tensors[f"{DOWN}.weight_scale"].put(0, 1e-7)


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "edit", "quant", "recorded"),
    [
        (awq(), None, None, "int4"),
        (bnb(double=True), None, None, "nf4"),
        (compressed(8, (1, 32)), None, None, "int8"),
        (compressed(), tiny_scale, None, None),
        (compressed(), tiny_scale, "int4", "int4"),
        (fp8((32, 32)), None, None, None),
    ],
    ids=["awq", "nf4_f32", "q8_0", "partly widened", "partly rounded", "fp8"],
)
def test_a_record_replays_on_the_checkpoint_and_on_its_copies(tmp_path, layout, edit, quant, recorded):
    write(hub := tmp_path / "hub", layout, edit=edit, **WHOLE)
    with samesay.load(hub, quant=quant, num_pages=8, max_batch=1) as engine:
        [reply] = engine.generate([[5]], samesay.Sampling(seed=1, max_tokens=3))
    assert reply.record["model"]["quant"] == recorded
    tiny.write_json(record := tmp_path / "record.json", reply.record)
    save(loaded := load(hub, quant=quant), tmp_path / "saved")
    export(loaded, tmp_path / "exported")
    for name in ("hub", "saved", "exported"):
        assert main(["replay", str(record), f"--model={tmp_path / name}", "--num-pages=8", "--max-batch=1"]) == 0


@pytest.mark.long
def test_its_own_format_rounds_only_what_had_to_be_widened(tmp_path):
    write(tmp_path, compressed(cell=(1, 64)), edit=tiny_scale, **EVEN)
    loaded = load(tmp_path, quant="int4")
    mlp = loaded.model.blocks[0].mlp
    assert (mlp.gate_up.matrix.group, mlp.down.matrix.group, loaded.model.embedding.matrix.form) == (64, 32, "dense")
    assert (loaded.recipe["method"], loaded.recipe["rounded"]) == ("imported", 1)
    with pytest.raises(InputError, match=r"one group size, but the model has \[32, 64\]"):
        export(loaded, tmp_path / "out", layout="gptq")


@pytest.mark.long
def test_quantize_starts_from_an_import_or_from_a_saved_model(tmp_path):
    plain = as_floats(tmp_path / "plain", write(hub := tmp_path / "hub", bnb(double=True), **WHOLE), **WHOLE)
    save(load(hub), tmp_path / "saved")
    for options in ({"bits": 3}, {"gptq": samesay.lab.Gptq(text="the abbey " * 40, window=16, windows=2)}):
        expected, *others = (samesay.lab.quantize(x, **options) for x in (plain, hub, tmp_path / "saved"))
        assert {(x.fingerprint, x.recipe["source"]["format"]) for x in others} == {(expected.fingerprint, "nf4")}


@pytest.mark.long
@pytest.mark.parametrize(("bits", "cell"), [(4, (1, None)), (8, (1, None)), (8, (1, 32))])
def test_a_tied_embedding_in_the_checkpoint_s_codes_computes_its_model_on_any_mesh(tmp_path, bits, cell):
    """These codes reach -128, which samesay's own rounding never gives."""
    changes = ONE | {"tie_word_embeddings": True, "dtype": "float32"}
    meant = write(tmp_path / "hub", compressed(bits, cell), choose=lambda _: True, **changes)
    ours, plain = load(tmp_path / "hub").model, load(as_floats(tmp_path / "plain", meant, **changes)).model
    assert ours.embedding.matrix.form != "dense"
    np.testing.assert_allclose(scores(ours, TOKENS), scores(plain, TOKENS), atol=0.05 if bits == 4 else 1e-3)
    assert (scores(load(tmp_path / "hub", mesh=mesh_of(2)).model, TOKENS) == scores(ours, TOKENS)).all()


@pytest.mark.long
def test_new_weights_take_an_import_s_forms_where_rounding_gives_them(tmp_path):
    floats = load(families.write(tmp_path / "plain", "llama", **EVEN), dtype="bfloat16").model
    for name, layout in {"own": awq(32), "other": awq(64), "widened": fp8((32, 32))}.items():
        write(tmp_path / name, layout, choose=lambda module: is_projection(module) and "o_proj" not in module, **EVEN)
    swapped = with_weights(load(tmp_path / "own"), floats)
    attention = swapped.model.blocks[0].attention
    assert (attention.qkv.matrix.form, attention.out.matrix.form, swapped.quant) == ("int4", "dense", "int4")
    with pytest.raises(InputError, match="int4 of its checkpoint, which samesay's rounding does not give"):
        with_weights(load(tmp_path / "other"), floats)
    swapped = with_weights(widened := load(tmp_path / "widened"), floats)
    assert (swapped.recipe, with_weights(swapped, widened.model).recipe) == (None, widened.recipe)
