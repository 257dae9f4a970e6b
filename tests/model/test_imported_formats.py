"""Models that mix the imported formats with samesay's own and with floats, wherever their codes came from."""

import dataclasses
import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from samesay.kernels import backend
from samesay.kernels.quantised import IMPORTED
from samesay.lab import Training, finetune
from samesay.model import adapt, export, load, save, score
from samesay.model.checkpoints import stored
from samesay.model.checkpoints.checkpoint import Provenance
from samesay.model.checkpoints.exports import exact
from samesay.model.checkpoints.exports.widening import widen
from samesay.model.checkpoints.weights import fill
from samesay.model.parameters import linears, parameters, plain_rows
from samesay.model.placement import place
from samesay.quant import Matrix, recipes
from tests import families, tiny
from tests.kernels.helpers import assert_same_bits, imported
from tests.model.test_export import assert_loads_as
from tests.model.test_sharding import logprobs, mesh

FIXTURES = Path(__file__).parents[1] / "fixtures"
MIXED = "q8_0", "q4_1", "nf4_f32", "int4", "dense"


def mixed(loaded, forms=MIXED, *, widened=False):
    """The model with random codes in its matrices, in each of `forms` by turns; or with the floats they stand for."""
    blank, turns, own = loaded.model.blank(), itertools.cycle(forms), dict(parameters(loaded.model))
    values = {}
    for name, slot in parameters(blank):
        if slot.split is None or slot.split.kind == "whole" or (form := next(turns)) == "dense":
            values[id(slot)] = own[name]
            continue
        matrix = imported(form, *slot.shape)
        if widened:
            matrix = Matrix.from_rows("dense", [widen(matrix, "float32")], slot.shape[1])
        values[id(slot)] = place(blank, slot, matrix)
    model = fill(blank, lambda slot: values[id(slot)])
    known = Provenance.of(model, recipes.imported("gguf", "q8_0", 8, 32), [])
    return dataclasses.replace(loaded, model=model, provenance=known, first_provenance=known)


def manifest_of(folder, name=stored.MANIFEST):
    return json.loads((folder / name).read_text())


@pytest.mark.slow
def test_a_version_3_checkpoint_and_a_version_2_export_open_and_have_their_formats_probed(monkeypatch):
    """The fixtures are a toy of the earlier versions' shape, made `mixed`."""
    asked, choose = [], backend.choose
    monkeypatch.setattr(backend, "choose", lambda device, needs, **x: asked.append(needs) or choose(device, needs, **x))
    saved, manifest = load(FIXTURES / "checkpoint-v3"), manifest_of(FIXTURES / "checkpoint-v3")
    assert (manifest["version"], manifest["fingerprint"]) == (3, saved.fingerprint)
    assert {layer.matrix.form for layer in linears(saved.model)} == set(MIXED)
    assert manifest_of(FIXTURES / "export-v2", exact.MANIFEST)["version"] == 2
    assert_loads_as(FIXTURES / "export-v2", saved)
    assert [needs.imported for needs in asked] == [True, True]


@pytest.mark.long
@pytest.mark.parametrize(("forms", "versions"), [(MIXED, (3, 2)), (("int8", "int4", "dense"), (2, 1))])
def test_saving_and_exporting_lose_nothing_and_stop_older_readers_only_if_need_be(folder, tmp_path, forms, versions):
    loaded = mixed(load(folder, dtype="bfloat16"), forms)
    save(loaded, saved := tmp_path / "saved")
    export(loaded, exported := tmp_path / "exported", layout="widened")
    for written in (saved, exported):
        assert_loads_as(written, loaded)
    assert (manifest_of(saved)["version"], manifest_of(exported, exact.MANIFEST)["version"]) == versions


@pytest.mark.long
@pytest.mark.parametrize("form", sorted(IMPORTED))
def test_experts_and_an_embedding_give_the_same_bits_on_a_mesh_and_nearly_those_of_floats(tmp_path, form):
    source = families.write(tmp_path, "qwen3_moe", num_hidden_layers=1)
    one, spread = (mixed(load(source, mesh=x), [form]) for x in (None, mesh(2)))
    assert spread.fingerprint == one.fingerprint
    assert_same_bits(logprobs(spread.model), found := logprobs(one.model))
    errors = np.abs(found - logprobs(mixed(load(source), [form], widened=True).model))
    assert np.median(errors) < {"q8_0": 1e-4, "nf4_f32": 2e-3, "q4_1": 2e-2, "mxfp4": 2e-2}[form]


@pytest.mark.long
@pytest.mark.parametrize("form", sorted(IMPORTED))
def test_without_invariance_a_mesh_cuts_them_between_groups(tmp_path, form):
    source = tiny.write(tmp_path, **tiny.WIDE | {"num_hidden_layers": 1})
    one, spread = (mixed(load(source, **x), [form]).model for x in ({}, {"mesh": mesh(2), "invariant": False}))
    whole, cut = (model.blocks[0].mlp.down.matrix for model in (one, spread))
    assert cut.share.kind == "inputs"
    assert_same_bits(plain_rows(cut), plain_rows(whole))
    assert np.median(np.abs(logprobs(spread) - logprobs(one))) < 1e-3


@pytest.mark.long
@pytest.mark.parametrize(
    ("kernels_name", "forms", "most"),
    [("reference", MIXED, 1e-5), ("portable", ["q8_0", "nf4_f32"], 0.01), ("portable", ["q4_1"], 0.05)],
)
def test_an_adapters_gradient_is_that_over_the_floats_of_the_codes(folder, monkeypatch, kernels_name, forms, most):
    """The native kernels round their inputs on the way forward: to 16 bits, and for q4_1 to 8."""
    monkeypatch.setenv("SAMESAY_KERNELS", kernels_name)
    coded, floats = (mixed(load(folder), forms, widened=widened).model for widened in (False, True))
    adapter, tokens = families.random_adapter(coded, rank=2), np.array([tiny.tokens(12)])
    gradient = jax.jit(jax.grad(lambda adapter, model: score(adapt(model, adapter), tokens).sum()))
    for ours, theirs in zip(*(jax.tree.leaves(gradient(adapter, x)) for x in (coded, floats)), strict=True):
        assert np.linalg.norm(ours - theirs) < most * np.linalg.norm(theirs)


@pytest.mark.long
def test_finetuning_over_them_lowers_the_loss(tmp_path):
    data, training = FIXTURES / "run-v2-padded" / "data.jsonl", Training(rank=2, steps=8, learning_rate=0.03)
    trained = finetune(FIXTURES / "checkpoint-v3", data, tmp_path / "run", training, held_out=data)
    assert trained.loss_after < trained.loss_before
