import jax
import pytest

from samesay.model import load
from samesay.model.checkpoints import fingerprints
from samesay.model.checkpoints.fingerprints import unrounded_part
from tests import tiny


def test_each_format_has_its_own_name_and_all_share_the_unrounded_part(pretrained):
    names = [pretrained(**form).fingerprint for form in ({}, {"dtype": "bfloat16"}, {"quant": "int8"})]
    assert (len(set(names)), len(set(map(unrounded_part, names)))) == (3, 1)


@pytest.mark.parametrize(("tensor", "parts"), [("model.norm.weight", 2), ("lm_head.weight", 1)])
def test_only_a_vector_changes_the_unrounded_part(pretrained, tmp_path, tensor, parts):
    weights = tiny.weights()
    weights[tensor][3] *= 2
    names = {pretrained().fingerprint, load(tiny.write(tmp_path, weights)).fingerprint}
    assert (len(names), len(set(map(unrounded_part, names)))) == (2, parts)


@pytest.mark.parametrize(
    ("devices", "invariant", "quant", "backend"),
    [
        (3, True, None, ""),
        (2, False, None, ""),
        pytest.param(None, True, None, "xla", marks=pytest.mark.long),
        pytest.param(4, True, "int4", "", marks=pytest.mark.slow),
        pytest.param(2, True, "int8", "gpu-interpreted", marks=pytest.mark.slow),
        pytest.param(2, True, "nf4", "tpu-interpreted", marks=pytest.mark.slow),
    ],
)
def test_the_name_is_the_same_on_any_mesh_and_backend(folder, monkeypatch, devices, invariant, quant, backend):
    expected, mesh = load(folder, quant=quant).provenance, devices and jax.make_mesh((devices,), ("model",))
    monkeypatch.setenv("SAMESAY_KERNELS", backend)
    assert load(folder, quant=quant, mesh=mesh, invariant=invariant).provenance == expected


def test_a_mesh_gathers_only_two_words_for_each_row(folder):
    matrix = load(folder, mesh=jax.make_mesh((2,), ("model",))).model.embedding.matrix
    gathers = [line for line in str(jax.make_jaxpr(fingerprints._sums)(matrix)).splitlines() if "all_gather[" in line]
    assert [",2]" in line and "u32[" in line for line in gathers] == [True]
