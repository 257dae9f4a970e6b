"""GGUF's quantised types, against the gguf package's own reading of them."""

import gguf
import jax
import numpy as np
import pytest

from samesay import CheckpointError
from samesay.model import load
from samesay.model.checkpoints.gguf import blocks
from samesay.model.checkpoints.layouts.grids import as_floats
from samesay.model.checkpoints.loading import Source
from samesay.model.files.folder import Files
from samesay.model.parameters import is_matrix, parameters, plain_rows
from samesay.quant import Matrix
from tests import families
from tests.model.gguf_files import writing
from tests.model.gguf_files.test_architectures import CASES
from tests.model.gguf_files.writing import Kind


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *(("Q4_0", form) for form in ("int4", "q4_1", "q8_0")),
        ("Q4_1", "q4_1"),
        ("MXFP4", "mxfp4"),
        *((kind, "q8_0") for kind in ("Q8_0", "Q5_0", "IQ4_NL")),
        *((kind, "dense") for kind in ("Q5_1", "Q4_K", "Q6_K", "BF16")),
    ],
)
def test_a_form_has_a_types_values_exactly(kind, form):
    values = np.random.RandomState(0).normal(size=(7, 768)).astype(np.float32)
    [(kind, rows)] = writing.quantised({"a.weight": values}, kind).values()
    matrix = blocks.matrix(kind, rows, form)
    assert matrix.form == form
    assert np.array_equal(as_floats(matrix, "float32"), gguf.dequantize(rows, kind))


def test_a_scale_whose_minimum_would_overflow_is_widened():
    rows = gguf.quantize(np.linspace(-1e5, 1e5, 32, dtype=np.float32)[None], Kind.Q4_0)
    assert np.array_equal(
        as_floats(blocks.matrix(Kind.Q4_0, rows, "q4_1"), "float32"), gguf.dequantize(rows, Kind.Q4_0)
    )


def sources(tmp_path, metadata, tensors):
    """Of a file, and of one that has the gguf package's float32 values for it."""
    files = {"a.gguf": tensors, "wide.gguf": writing.dequantised(tensors)}
    return [Source(Files(writing.write(tmp_path / name, metadata, x), None)) for name, x in files.items()]


@pytest.mark.parametrize(
    ("kind", "others", "forms", "quant", "dtype"),
    [
        ("Q8_0", {}, ("q8_0", "q8_0"), "int8", "float16"),
        ("Q4_0", {"attn_v": "Q8_0"}, ("q8_0", "int4"), "int4", "float16"),
        ("Q4_0", {"attn_k": "Q4_1", "token_embd": "F32"}, ("q4_1", "int4"), "int4", "float32"),
        ("Q4_1", {"attn_v": "Q8_0"}, ("dense", "q4_1"), "int4", "float16"),
        ("Q5_1", {"attn_q": "BF16"}, ("dense", "dense"), None, "bfloat16"),
    ],
)
def test_a_slot_keeps_its_codes_if_one_form_holds_them_all(tmp_path, blocked, kind, others, forms, quant, dtype):
    source, wide = sources(tmp_path, blocked[0], writing.quantised(blocked[1], kind, **others))
    ours, theirs = source.weights(None, None), wide.weights(None, None)
    block = ours.empty.blocks[0]
    assert tuple(source.layout.expected_form(x.matrix) for x in (block.attention.qkv, block.mlp.gate_up)) == forms
    assert (source.recipe["format"], source.recipe["type"], ours.empty.dtype) == (quant, kind, dtype)
    assert source.checkpoint.stated_dtype == dtype
    for one, other in zip(*map(jax.tree.leaves, (ours.empty, theirs.empty)), strict=True):
        assert np.array_equal(ours.read(one), theirs.read(other))


@pytest.mark.parametrize(("kind", "dtype"), [("F16", "float16"), ("BF16", "bfloat16")])
def test_a_file_of_floats_is_not_quantised(tmp_path, converted, kind, dtype):
    source, wide = sources(tmp_path, converted[0], writing.quantised(converted[1], kind))
    ours, theirs = source.weights(None, None), wide.weights(None, None)
    assert (source.recipe, ours.empty.dtype) == (None, dtype)
    for one, other in zip(*map(jax.tree.leaves, (ours.empty, theirs.empty)), strict=True):
        assert np.array_equal(ours.read(one).astype(np.float32), theirs.read(other))


@pytest.mark.parametrize(("width", "form"), [(32, "int4"), (16, "dense")])
def test_shuffled_inputs_keep_their_codes_if_each_head_is_whole_blocks(tmp_path, width, form):
    folder = families.write(tmp_path / "folder", "qwen3_5_text", **writing.BLOCKED, linear_value_head_dim=width)
    metadata, tensors = writing.convert(folder, "qwen35", CASES["qwen3_5_text"][1] | {"ssm.inner_size": 6 * width})
    source, wide = sources(tmp_path, metadata, writing.quantised(tensors, "Q4_0"))
    ours, theirs = source.weights(None, None), wide.weights(None, None)
    assert source.layout.expected_form(ours.empty.blocks[0].attention.out.matrix) == form
    for one, other in zip(*map(jax.tree.leaves, (ours.empty, theirs.empty)), strict=True):
        assert np.array_equal(ours.read(one), theirs.read(other))


def test_gpt_oss_keeps_the_codes_of_its_experts(tmp_path):
    architecture, keys, changes = CASES["gpt_oss"]
    folder = families.write(tmp_path / "folder", "gpt_oss", **changes, **writing.BLOCKED)
    metadata, tensors = writing.convert(folder, architecture, keys | {"expert_feed_forward_length": 160})
    tensors = writing.quantised(tensors, "Q8_0", **{f"ffn_{x}_exps": "MXFP4" for x in ("gate", "up", "down")})
    source, wide = sources(tmp_path, metadata, tensors)
    ours, theirs = source.weights(None, None), wide.weights(None, None)
    assert source.recipe["type"] == "MXFP4"
    for slot in (ours.empty.blocks[0].mlp.gate_up.matrix, ours.empty.blocks[0].mlp.down.matrix):
        assert source.layout.expected_form(slot) == ours._value(slot, "float32").form == "mxfp4"
    for one, other in zip(*map(jax.tree.leaves, (ours.empty, theirs.empty)), strict=True):
        assert np.array_equal(ours.read(one), theirs.read(other))

    tensors["blk.0.ffn_up_exps.weight"][1][-1, -1, 17] = 253
    ours = Source(Files(writing.write(tmp_path / "b.gguf", metadata, tensors), None)).weights(None, None)
    with pytest.raises(CheckpointError, match=r"ffn_up_exps\.weight has a scale that is too large"):
        ours.read(ours.empty.blocks[0].mlp.gate_up.matrix)


@pytest.mark.parametrize(("gate", "form"), [("Q8_0", "q8_0"), ("F16", "dense")])
def test_a_matrix_that_was_cut_in_two_may_have_two_types(tmp_path, gate, form):
    architecture, keys, changes = CASES["qwen3_next"]
    folder = families.write(tmp_path / "folder", "qwen3_next", **changes, hidden_size=96)
    metadata, tensors = writing.convert(folder, architecture, keys)
    source, wide = sources(tmp_path, metadata, writing.quantised(tensors, "F32", attn_qkv="Q4_0", attn_gate=gate))
    ours, theirs = source.weights(None, None), wide.weights(None, None)
    one, other = (x.empty.blocks[0].attention.mixed.matrix for x in (ours, theirs))
    assert source.layout.expected_form(one) == form
    assert np.array_equal(ours.read(one), theirs.read(other))


@pytest.mark.long
@pytest.mark.parametrize("family", ["mixtral", "gpt2", "gpt_neox"])
def test_experts_and_reordered_matrices_keep_their_codes(tmp_path, family):
    architecture, keys, _ = CASES[family]
    if family == "gpt2":
        changes, keys = {"n_embd": 96}, keys | {"embedding_length": 96, "feed_forward_length": 384}
    else:
        changes = writing.BLOCKED
    metadata, tensors = writing.convert(families.write(tmp_path / "folder", family, **changes), architecture, keys)
    sources(tmp_path, metadata, writing.quantised(tensors, "Q4_0", token_embd="Q4_1", output="Q8_0"))
    ours, theirs = (dict(parameters(load(tmp_path / x, dtype="float32").model)) for x in ("a.gguf", "wide.gguf"))
    assert {value.form for value in ours.values() if is_matrix(value)} >= {"int4", "q4_1"}
    for name, value in ours.items():
        if is_matrix(value):
            plain = Matrix.from_rows(value.form, jax.device_get(plain_rows(value)), value.shape[1])
            assert np.array_equal(as_floats(plain, "float32"), plain_rows(theirs[name])[0]), name
