"""Each layout reads as the weights that its tensors stand for. Nothing is compiled here."""

import re

import numpy as np
import pytest

from samesay import CheckpointError
from samesay.model.checkpoints.layouts import grids
from tests.model.layouts import packers
from tests.model.layouts.packers import assert_same, awq, bnb, bnb8, compressed, fp8, gptq, is_projection, read, write

ONE = {"num_hidden_layers": 1}
EVEN = ONE | {"hidden_size": 64, "intermediate_size": 192, "head_dim": 32}  # as NF4's blocks need
Q, K, DOWN = (f"model.layers.0.{name}_proj" for name in ("self_attn.q", "self_attn.k", "mlp.down"))
HALF, SINGLE = {"dtype": "float16"}, {"dtype": "float32"}
CASES = {
    "awq": (awq(), ONE, "int4", "int4"),
    "awq by rows": (awq(None), ONE, "int4", "int4"),
    "awq in small groups": (awq(8), ONE, "dense", None),
    "int4": (compressed(), ONE, "int4", "int4"),
    "int4 with zero points and an order": (
        compressed(cell=(1, 64), symmetric=False, shuffled=True),
        ONE,
        "int4",
        "int4",
    ),
    "int4 in bytes, by blocks": (compressed(cell=(16, 32), symmetric=False, packed=False), ONE, "int4", "int4"),
    "int4 by tensors": (compressed(cell=(None, None), symmetric=False), ONE, "int4", "int4"),
    "int4 with float32 scales": (compressed(dtype="float32", shuffled=True), ONE | SINGLE, "dense", None),
    "int8 by rows": (compressed(8, (1, None), packed=False), ONE, "int8", "int8"),
    "int8 in words, in an order": (compressed(8, (1, 64), shuffled=True), ONE, "int8", "int8"),
    "int8 in groups of 32": (compressed(8, (1, 32)), ONE, "q8_0", "int8"),
    "int8 with a float16 scale": (compressed(8, (None, None), "float16"), ONE | HALF, "q8_0", "int8"),
    "int8 with zero points": (compressed(8, (1, 64), symmetric=False), ONE, "dense", None),
    "floats by blocks": (compressed(8, (32, 64), packed=False, floats=True), ONE, "dense", None),
    "fp8 by blocks": (fp8((32, 64)), ONE, "dense", None),
    "fp8 with exponents": (fp8((32, 64), dtype="float8_e8m0fnu", codes="float8_e5m2"), ONE, "dense", None),
    "fp8 with a scalar": (fp8((None, None), dtype="bfloat16", stored=()), ONE, "dense", None),
    "fbgemm": (fp8((1, None), "weight_scale", quant_method="fbgemm_fp8"), ONE, "dense", None),
    "nf4": (bnb(block=128, storage="bfloat16"), EVEN, "nf4", "nf4"),
    "nf4 of float16": (bnb(dtype="float16"), EVEN | HALF, "nf4_f32", "nf4"),
    "nf4, doubly": (bnb(double=True), EVEN, "nf4_f32", "nf4"),
    "nf4 with blocks across rows": (bnb(double=True), ONE, "dense", None),
    "fp4": (bnb("fp4"), EVEN, "dense", None),
    "LLM.int8": (bnb8(), ONE, "dense", None),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_exact_and_in_the_form_that_the_config_foretells(tmp_path, monkeypatch, caplog, case):
    monkeypatch.setattr(grids, "_AT_ONCE", 5000)
    layout, changes, form, quant = CASES[case]
    meant = write(tmp_path, layout, **changes)
    values, forms, foretold, recipe = read(tmp_path, monkeypatch)
    assert_same(values, meant)
    assert forms == foretold == {name: form if "_proj" in name else "dense" for name in meant}
    assert (recipe["format"], caplog.text.count("are widened")) == (quant, form == "dense")


def test_widening_rounds_once_and_says_its_cost_and_what_goes_unapplied(tmp_path, monkeypatch, caplog):
    meant = write(tmp_path, fp8((32, 32), kv_cache_scheme="static"), **ONE)
    values, *_, recipe = read(tmp_path, monkeypatch, "bfloat16")
    assert_same(values, {name: x.astype("bfloat16") for name, x in meant.items()})
    assert recipe == {"format": None, "bits": 8, "group": None, "method": "imported", "layout": "fp8", "widened": 4}
    unapplied, widened = caplog.messages
    assert "its activations and KV cache quantised" in unapplied
    assert re.search(r"has 44,640 weights .* to bfloat16 and take 89.3 kB; quant .* 46 kB as int8 or", widened)


def test_parts_of_a_slot_that_differ_are_widened_together(tmp_path, monkeypatch):
    (four, settings), (eight, other) = compressed(), compressed(8, (1, None))
    settings["config_groups"]["other"] = other["config_groups"]["group_0"] | {"targets": ["re:.*(gate|down)_proj"]}
    settings["config_groups"]["last"] = settings["config_groups"]["group_0"] | {"targets": [DOWN]}
    settings["ignore"] += ["re:.*0.self_attn.k"]

    def choose(module):
        return eight if re.search("gate_|1.mlp.down", module) else module != K and is_projection(module)

    meant = write(tmp_path, (four, settings), choose=choose)
    values, forms, foretold, recipe = read(tmp_path, monkeypatch)
    assert_same(values, meant)
    names = [f"model.layers.{i}.{x}_proj.weight" for i in (0, 1) for x in ("self_attn.q", "mlp.up", "mlp.down")]
    assert ([forms[name] for name in names], foretold) == (["dense", "dense", "int4", "int4", "dense", "int8"], forms)
    assert (recipe["format"], recipe["bits"], recipe["widened"]) == (None, None, 3)


def test_one_scale_that_float16_lacks_widens_its_matrix_alone(tmp_path, monkeypatch):
    write(tmp_path, compressed(), edit=lambda t: t[f"{DOWN}.weight_scale"].put(0, 1e-7), **ONE)
    _, forms, _, recipe = read(tmp_path, monkeypatch)
    assert (forms[f"{DOWN}.weight"], forms[f"{Q}.weight"], recipe["format"]) == ("dense", "int4", None)


@pytest.mark.parametrize(
    ("inputs_of", "form"),
    [(lambda x: x.rpartition(".")[0] + str(x.endswith(("w2", "o_proj"))), "int4"), (str, "dense")],
)
def test_each_expert_may_have_its_own_order_but_gate_and_up_must_share_one(tmp_path, monkeypatch, inputs_of, form):
    meant = write(tmp_path, gptq(32, inputs_of), "mixtral", **ONE)
    values, forms, *_ = read(tmp_path, monkeypatch)
    assert_same(values, meant)
    assert [forms[f"model.layers.0.block_sparse_moe.experts.3.w{i}.weight"] for i in (1, 2)] == [form, "int4"]


@pytest.mark.parametrize(
    ("layout", "name"), [(awq(), "modules_to_not_convert"), (bnb(), "llm_int8_skip_modules")], ids=["awq", "nf4"]
)
def test_skipped_modules_are_floats(tmp_path, monkeypatch, layout, name):
    def choose(module):  # bitsandbytes spares the head only if it is given no list
        return ".mlp." in module or (module == "lm_head" and "int8" in name)

    meant = write(tmp_path, (layout[0], layout[1] | {name: ["self_attn", "gate"]}), choose=choose, **EVEN)
    values, forms, foretold, recipe = read(tmp_path, monkeypatch)
    assert_same(values, meant)
    assert (forms, forms[f"{Q}.weight"], forms[f"{DOWN}.weight"]) == (foretold, "dense", recipe["format"])


@pytest.mark.parametrize("tied", [False, True])
def test_the_embedding_and_the_head_may_be_quantised(tmp_path, monkeypatch, tied):
    pack, settings = compressed(8, (1, None))
    settings |= {"ignore": [], "config_groups": {"all": settings["config_groups"]["group_0"]}}
    settings["config_groups"]["all"]["targets"] += ["Embedding"]
    meant = write(tmp_path, (pack, settings), choose=lambda _: True, tie_word_embeddings=tied, **ONE)
    values, forms, foretold, _ = read(tmp_path, monkeypatch)
    assert_same(values, meant)
    assert ("lm_head.weight" in forms, forms, set(forms.values())) == (not tied, foretold, {"int8"})


@pytest.mark.parametrize(
    ("layout", "as_stored", "form"),
    [(bnb(), False, "nf4"), (compressed(), True, "dense"), (fp8((32, 16)), True, "dense")],
    ids=["nf4", "int4", "fp8"],
)
def test_gpt2_has_transposed_matrices_under_other_names(tmp_path, monkeypatch, layout, as_stored, form):
    def rename(tensors):
        tensors.update({name.removeprefix("transformer."): tensors.pop(name) for name in list(tensors)})

    meant = write(tmp_path, layout, "gpt2", edit=rename, as_stored=as_stored, n_layer=1, n_embd=64, n_head=2)
    values, forms, foretold, _ = read(tmp_path, monkeypatch)
    assert_same(values, meant)
    assert (forms["transformer.h.0.mlp.c_fc.weight"], forms) == (form, foretold)


def _scheme(**changes):
    return {"config_groups": {"a": {"targets": ["Linear"], "weights": {"num_bits": 4} | changes}}}


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        (awq(), {"quant_method": "x" * 9000}, "only those with awq, bitsandbytes"),
        (awq(), {"version": "gemv"}, "version is 'gemv'"),
        (awq(), {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (awq(), {"bits": 3}, "bits is 3"),
        (awq(), {"modules_to_not_convert": "gate"}, "must be a list of names"),
        (compressed(), {"format": "nvfp4-pack-quantized"}, "format is 'nvfp4-pack-quantized'"),
        (compressed(), {"format": "dense"}, "format is 'dense'"),
        (compressed(), {"sparsity_config": {"format": "sparse-24-bitmask"}}, "format is 'sparse-24-bitmask'"),
        (compressed(), {"transform_config": {"config_groups": {"u": {}}}}, "transform_config rotates"),
        (compressed(), {"ignore": ["re:("]}, "'re:(' is not a pattern"),
        (compressed(), _scheme(num_bits=3), "num_bits is 3"),
        (compressed(), _scheme(type="float"), "num_bits is 4"),
        (compressed(), _scheme(strategy="tensor_group"), "strategy is 'tensor_group'"),
        (compressed(), _scheme(strategy="block", block_structure=[0, 1]), "must be two positive integers"),
        (fp8((1, 1)), {"weight_block_size": 128}, "must be two positive integers"),
        (fp8((1, 1)), {"expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        (bnb(), {"load_in_8bit": True}, "just one of"),
        (bnb(), {"bnb_4bit_quant_type": "af4"}, "bnb_4bit_quant_type is 'af4'"),
    ],
)
def test_other_settings_are_refused_by_name_before_any_tensor_is_needed(tmp_path, layout, changes, message):
    packers.families.tiny.write(tmp_path, {}, quantization_config=layout[1] | changes)
    with pytest.raises(CheckpointError, match=re.escape(message)) as raised:
        packers.Source(packers.Files(tmp_path, None))
    assert len(str(raised.value)) < 300 + len(str(tmp_path))


def _set(name, value):
    return lambda tensors: tensors.update({name: value})


STATE = f"{Q}.weight.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize(
    ("layout", "edit", "message"),
    [
        (awq(), _set("model.layers.0.mlp.act.scales", np.ones(3, "f")), "act.scales scales an activation"),
        (compressed(symmetric=False), lambda t: t.pop(f"{K}.weight_zero_point"), f"lacks the tensor {K}.weight_zero"),
        (compressed(), _set(f"{K}.weight_shape", np.array([40, 71])), "weight_shape is (40, 71)"),
        (compressed(packed=False), lambda t: t[f"{K}.weight"].put(0, 8), "do not fit in 4 bits"),
        (fp8((32, 32)), lambda t: t.pop(f"{K}.weight_scale_inv"), f"lacks the tensor {K}.weight_scale_inv"),
        (fp8((32, 32)), _set(f"{K}.weight_scale_inv", np.ones((3, 2), "f")), "the config implies (2, 3)"),
        (bnb(), _set(STATE, np.frombuffer(b"[1]", np.uint8)), "does not hold a JSON object"),
        (bnb(), _set(STATE, np.frombuffer(b'{"shape": [72, 120]}', np.uint8)), "the config implies [120, 72]"),
        (bnb8(), _set(f"{K}.weight_format", np.full((), 2, np.uint8)), "names a GPU's tiling"),
    ],
)
def test_bad_tensors_are_named(tmp_path, monkeypatch, layout, edit, message):
    write(tmp_path, layout, edit=edit, **ONE)
    with pytest.raises(CheckpointError, match=re.escape(message)):
        read(tmp_path, monkeypatch)
