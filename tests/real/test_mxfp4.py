"""A gpt-oss checkpoint in MXFP4, beside the weights that transformers dequantises from it."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from samesay.model import export, load, logits
from tests import families
from tests.kernels.helpers import assert_same_bits
from tests.model.layouts.test_mxfp4 import DOWN, SIZES, pack, weights_in
from tests.real.test_families import TOKENS, their_logits

pytestmark = pytest.mark.real


def test_its_weights_are_theirs_over_the_whole_range_of_scales(tmp_path):
    import torch
    from safetensors.numpy import save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    pack(families.write(tmp_path, "gpt_oss", **SIZES))
    tensors = load_file(path := tmp_path / "model.safetensors")
    blocks, scales = tensors[f"{DOWN}_blocks"], tensors[f"{DOWN}_scales"]
    scales.flat = np.arange(scales.size) % 253
    save_file(tensors, path)
    theirs = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
    ours = (weights := weights_in(tmp_path)).read(weights.empty.blocks[1].mlp.down.matrix)
    assert_same_bits(ours.reshape(5, 96, 160).swapaxes(1, 2), theirs.numpy())


@pytest.mark.long
def test_its_logits_are_theirs_but_for_the_rounding_of_the_experts_inputs(tmp_path, monkeypatch):
    import torch
    import transformers

    def opened(folder, **options):
        eager = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **eager, **options).float()

    torch.set_num_threads(1)
    pack(folder := families.write(tmp_path / "model", "gpt_oss", **SIZES))
    theirs = opened(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    expected = their_logits(theirs).detach().numpy()
    export(loaded := load(folder), tmp_path / "exported", layout="widened")
    assert_same_bits(their_logits(opened(tmp_path / "exported")).detach().numpy(), expected)

    # The native kernels round each block of inputs to steps of its largest over 127, an error of about 0.5% of its
    # typical value. The logits get about as much, and more at a token where it changes the choice of experts.
    errors = np.linalg.norm(jax.jit(logits)(loaded.model, TOKENS) - expected, axis=2) / np.linalg.norm(expected, axis=2)
    monkeypatch.setenv("SAMESAY_KERNELS", "xla")  # which round nothing in float32
    exact = np.abs(jax.jit(logits)(load(folder).model, TOKENS) - expected).max()
    print(f"native: {np.median(errors):.1e} of the norm, and at most {errors.max():.1e}; xla: {exact:.1e}")
    assert (np.median(errors) < 1e-2, exact < 1e-4) == (True, True)
