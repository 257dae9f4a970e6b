"""Checkpoints that each library wrote, beside its own dequantised weights. scripts/long-tests installs them."""

import importlib.util
import json
import sys
import types

import numpy as np
import pytest

import samesay
from tests import tiny
from tests.model.layouts.packers import assert_same, read

pytestmark = [pytest.mark.real, pytest.mark.long]

EVEN = {"hidden_size": 192, "intermediate_size": 320, "head_dim": 32, "num_hidden_layers": 1}
RAGGED = {"num_hidden_layers": 1}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def opened(folder, dtype, **options):
    import torch
    import transformers

    torch.set_num_threads(1)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype), **options)


def floats(tensor):
    return tensor.detach().float().numpy()


def matrices(model):
    return {name: floats(x) for name, x in model.named_parameters() if x.ndim == 2 and name.endswith(".weight")}


def save(model, folder, settings=None):
    tiny.write(folder, {})
    model.save_pretrained(folder)
    if settings:
        config = json.loads((folder / "config.json").read_text())
        tiny.write_json(folder / "config.json", config | {"quantization_config": settings})
    return folder


def check(folder, monkeypatch, expected, dtype, form):
    """The library gives weights in `dtype`, so ours are rounded to that, once."""
    values, forms, foretold, _ = read(folder, monkeypatch, dtype)
    assert_same({name: x.astype(np.float32) for name, x in values.items()}, expected)
    assert (forms["model.layers.0.mlp.down_proj.weight"], forms) == (form, foretold)


def by_bitsandbytes(source, dtype, **settings):
    """A quantised model, and its matrices in float32."""
    import bitsandbytes.functional as bnb
    import torch
    import transformers

    model = opened(source, dtype, quantization_config=transformers.BitsAndBytesConfig(**settings), device_map="cpu")
    expected = {}
    for name, x in model.named_parameters():
        if state := getattr(x, "quant_state", None):
            state = bnb.QuantState.from_dict(state.as_dict(packed=True), x.device)
            state.dtype = torch.float32
            x = bnb.dequantize_4bit(x.data, state)
        elif getattr(x, "SCB", None) is not None:
            x = bnb.int8_vectorwise_dequant(x.data, x.SCB)
        expected |= {name: floats(x)} if x.ndim == 2 else {}
    return model, expected


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.mark.parametrize(
    ("dtype", "sizes", "settings", "form"),
    [
        ("bfloat16", EVEN, NF4, "nf4"),
        ("float16", EVEN, NF4 | {"llm_int8_skip_modules": ["o_proj", "k_proj"]}, "nf4_f32"),
        ("bfloat16", EVEN, NF4 | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}, "nf4_f32"),
        ("bfloat16", RAGGED, NF4 | {"bnb_4bit_use_double_quant": True}, "dense"),
        ("bfloat16", EVEN, {"load_in_4bit": True}, "dense"),
        ("float16", RAGGED, {"load_in_8bit": True}, "dense"),
    ],
)
def test_bitsandbytes(tmp_path, monkeypatch, dtype, sizes, settings, form):
    model, expected = by_bitsandbytes(tiny.write(tmp_path / "source", **sizes), dtype, **settings)
    check(save(model, tmp_path / "out"), monkeypatch, expected, "float32", form)


def compress(model, folder, groups, ignore):
    """Quantises each cell over its own range, and saves as llm-compressor does. The model is left dequantised."""
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    for module in (x for x in model.modules() if hasattr(x, "weight_scale")):
        scheme, weight = module.quantization_scheme.weights, module.weight.data
        cell = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, scheme.group_size)}
        cell = tuple(cell.get(scheme.strategy, scheme.block_structure))
        low, high = (x * torch.max_pool2d(x * weight[None], cell, ceil_mode=True)[0] for x in (-1, 1))
        for name, value in zip(("scale", "zero_point"), calculate_qparams(low, high, scheme), strict=True):
            getattr(module, f"weight_{name}").data.copy_(value.reshape(module.weight_scale.shape))
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(save(model, folder))
    compressor.decompress_model(model)
    return folder


def group(*targets, **weights):
    return {"targets": list(targets or ["Linear"]), "weights": weights}


@pytest.mark.filterwarnings("error:.*has no use for")
@pytest.mark.parametrize(
    ("dtype", "sizes", "groups", "form"),
    [
        ("bfloat16", EVEN, {"a": group(num_bits=4, group_size=64, actorder="weight")}, "int4"),
        ("float16", EVEN, {"a": group(num_bits=4, group_size=32, symmetric=False)}, "int4"),
        ("bfloat16", RAGGED, {"a": group(num_bits=4, strategy="channel", symmetric=False)}, "int4"),
        ("bfloat16", RAGGED, {"a": group(num_bits=4, strategy="tensor", symmetric=False)}, "int4"),
        ("float32", EVEN, {"a": group(num_bits=4, group_size=32)}, "dense"),
        ("bfloat16", RAGGED, {"a": group(strategy="channel")}, "int8"),
        ("float16", RAGGED, {"W8A8": ["Linear"]}, "q8_0"),
        ("bfloat16", RAGGED, {"a": group(strategy="block", block_structure=[32, 64])}, "int8"),
        ("float32", EVEN, {"a": group(group_size=64, symmetric=False)}, "dense"),
        ("bfloat16", RAGGED, {"FP8": ["Linear"]}, "dense"),
        ("float32", RAGGED, {"FP8_DYNAMIC": ["Linear"]}, "dense"),
        ("bfloat16", EVEN, {"FP8_BLOCK": ["Linear"]}, "dense"),
        (
            "bfloat16",
            EVEN,
            {"a": group(num_bits=4, group_size=32), "b": group("re:.*(down|k)_proj", "Embedding", strategy="channel")},
            "int8",
        ),
    ],
)
def test_compressed_tensors(tmp_path, monkeypatch, dtype, sizes, groups, form):
    model = opened(tiny.write(tmp_path / "source", **sizes), dtype)
    folder = compress(model, tmp_path / "out", groups, ["lm_head", "re:.*o_proj"])
    check(folder, monkeypatch, matrices(model), dtype, form)


@pytest.mark.parametrize(("block", "scales"), [((32, 64), "float"), ((32, 64), "ue8m0"), (None, "float")])
def test_the_fp8_of_transformers(tmp_path, monkeypatch, block, scales):
    import transformers
    from safetensors.torch import load_file, save_file
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scales)
    folder = tiny.write(tmp_path, **EVEN, quantization_config=settings.to_dict())
    tensors, quantiser = load_file(path := folder / "model.safetensors"), types.SimpleNamespace()
    quantiser.quantization_config = settings  # from_pretrained quantises only on a GPU
    tensors |= Fp8Quantize(quantiser).convert({name: x for name, x in tensors.items() if "_proj" in name})
    save_file({name: x.clone() for name, x in tensors.items()}, path)
    for dtype in ("float32", "bfloat16"):
        check(folder, monkeypatch, matrices(opened(folder, dtype)), dtype, "dense")


@pytest.mark.parametrize("size", [32, 64])
def test_autoawq(tmp_path, monkeypatch, size):
    import torch

    # Its __init__ imports its models, which need transformers 4. Its packing does not.
    package = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    monkeypatch.setitem(sys.modules, "awq", package)
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model = opened(tiny.write(tmp_path / "source", **EVEN), "float16")
    expected = matrices(model)
    for name, linear in [(name, x) for name, x in model.named_modules() if name.endswith("_proj")]:
        groups = linear.weight.data.unflatten(1, (-1, size)).float()
        scales = ((groups.amax(2) - groups.amin(2)) / 13).half()  # with room, since the packer does not clip
        zeros = (1 - groups.amin(2) / scales).round()
        packed = WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T.contiguous(), zeros=zeros.T)
        model.set_submodule(name, packed)
        values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T
        assert torch.allclose(values, linear.weight.float(), atol=float(scales.max()))
        expected[f"{name}.weight"] = floats(values)
    settings = {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "gemm"}
    check(save(model, tmp_path / "out", settings), monkeypatch, expected, "float32", "int4")


def test_smollm2_in_nf4_gives_the_logprobs_of_the_weights_that_bitsandbytes_stands_for(tmp_path, monkeypatch):
    import torch
    import transformers

    model, expected = by_bitsandbytes(SMOL, "bfloat16", **NF4, bnb_4bit_use_double_quant=True)
    model.save_pretrained(tmp_path)
    (tokenizer := transformers.AutoTokenizer.from_pretrained(SMOL)).save_pretrained(tmp_path)
    with monkeypatch.context() as patch:
        check(tmp_path, patch, expected, "float32", "nf4_f32")
    widened = opened(SMOL, "float32")
    widened.load_state_dict({name: torch.from_numpy(x) for name, x in expected.items()}, strict=False)
    with samesay.load(tmp_path, dtype="float32", num_pages=16) as engine:
        prompt = tokenizer("The capital of France is").input_ids
        [reply] = engine.generate([prompt], samesay.Sampling(temperature=0, max_tokens=24))
    logits = widened(torch.tensor([prompt + reply.tokens])).logits[0, len(prompt) - 1 : -1]
    theirs = floats(logits.log_softmax(-1))[np.arange(len(reply.tokens)), reply.tokens]
    print(f"{reply.text!r}: logprobs differ by at most {np.abs(theirs - reply.logprobs).max():.1e}")
    assert reply.tokens == logits.argmax(-1).tolist()
    np.testing.assert_allclose(reply.logprobs, theirs, atol=0.02)  # the kernels hold NF4's levels to 11 bits
