"""XLA's own compilers for GPUs and TPUs, with neither present. They refuse a kernel that overflows on-chip memory."""

import math
import os
import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh

from samesay.kernels import accelerated, slots
from samesay.kernels.interface import Ragged, Scores
from samesay.kernels.quantised import IMPORTED
from samesay.kernels.xla import Xla
from samesay.kernels.xla.shapes import chip_of
from samesay.lab.chip.cases import MODELS
from tests.pallas.abstract import (
    DEEPSEEK,
    E2B,
    GPT_OSS,
    HYBRIDS,
    PAGES,
    abstract_model,
    abstractly_adapted,
    shaped,
    traced_products,
    traced_step,
)

pytestmark = [pytest.mark.chips, pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")]

# The compute capability, and the shared memory that a program can have.
GPUS = {
    "H100": ("major: 9 feature_extension: ACCELERATED_FEATURES", 227),
    "A100": ("major: 8", 163),
    "T4": ("major: 7 minor: 5", 64),
    "L4": ("major: 8 minor: 9", 99),
}


def devices(chip):
    assert os.environ.get("TPU_SKIP_MDS_QUERY") == "1", "run these through scripts/kernel-tests, with no network"
    if chip not in GPUS:
        return topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices
    capability, shared = GPUS[chip]
    description = f"""
        platform_name: "CUDA" device_description_str: "NVIDIA {chip}"
        gpu_device_info {{
          cuda_compute_capability {{ {capability} }}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared << 10}
          shared_memory_per_core: {shared + 1 << 10}
          threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 1536
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          core_count: 100 fpus_per_core: 128 clock_rate_ghz: 1.5
          memory_bandwidth: 2000000000000 l2_cache_size: 40000000 device_memory_size: 80000000000
        }}"""
    jax.devices()  # finds the plugin
    return topologies.get_topology_desc(chip, "cuda", target_config=description, topology="1x1x4").devices


def kernels_for(device, invariant=True):
    return accelerated.Accelerated(accelerated.for_chip(device, "bfloat16"), invariant=invariant)


@pytest.mark.parametrize(
    ("chip", "name", "layers", "count", "quant", "kv_quant", "tokens"),
    [
        ("v5e", "8B", 32, 4, None, None, 1),
        ("v6e", "8B", 32, 4, "int4", "int8", 512),
        ("v5e", "8B", 1, 4, "int8", "int8", 512),
        ("v6e", "8B", 1, 4, None, None, 32),
        ("v5e", "1B", 1, 1, "nf4", None, 8),
        ("H100", "8B", 32, 4, None, None, 1),
        ("H100", "8B", 1, 1, "int4", "int8", 512),
        pytest.param("A100", "1B", 1, 1, "nf4", None, 64, marks=pytest.mark.long),
        pytest.param("L4", "8B", 1, 1, "int8", None, 512, marks=pytest.mark.long),
    ],
)
def test_the_whole_step_compiles_with_the_cache_in_place(
    monkeypatch, chip, name, layers, count, quant, kv_quant, tokens
):
    mesh, config = Mesh(devices(chip)[:count], ("model",)), MODELS[name] | {"num_hidden_layers": layers}
    model = abstract_model(monkeypatch, config, kernels_for(mesh.devices[0]), mesh, quant)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced, cache = traced_step(model, tokens, kv_quant)
        compiled = traced.lower().compile()
    memory, text = compiled.memory_analysis(), compiled.as_text()
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)) // count
    assert memory.alias_size_in_bytes == held
    # Room for logits and activations, and none for a copy of a layer's cache or of the embedding.
    assert memory.temp_size_in_bytes < (8 << 20) + min(tokens, 64) * (3 << 20)
    first = jax.tree.leaves(cache)[0]
    assert not re.search(rf"\[{len(first) // count},{first.shape[1]},[\d,]+\]\S* (copy|transpose)\(", text)
    assert len(re.findall(r'custom_call_target="(tpu_custom_call|__gpu\$xla.gpu.triton)"', text)) >= 9 * layers
    assert len(re.findall(r" all-reduce(-start)?\(", text)) == (count > 1)  # the embedding's, which adds only zeros
    assert " conditional(" not in text


@pytest.mark.long
@pytest.mark.parametrize(
    ("chip", "name", "tokens"),
    [("H100", "Qwen3-Next", 512), ("L4", "Qwen3.5-0.8B", 1), ("T4", "Qwen3.5-0.8B", 32), ("v5e", "Qwen3-Next", 512)],
)
def test_a_step_with_recurrent_layers_compiles_with_the_states_in_place(monkeypatch, chip, name, tokens):
    mesh = Mesh(devices(chip)[:1], ("model",))
    kernels = Xla("bfloat16", chip_of(mesh.devices[0])) if chip == "T4" else kernels_for(mesh.devices[0])
    model = abstract_model(monkeypatch, HYBRIDS[name], kernels, mesh, None)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced, cache = traced_step(model, tokens)
        memory = traced.lower().compile().memory_analysis()
    sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)]
    assert memory.alias_size_in_bytes >= sum(sizes)  # a TPU pads the odd sizes
    assert memory.temp_size_in_bytes < min(sizes)


@pytest.mark.long
@pytest.mark.parametrize(("chip", "tokens"), [("H100", 1), ("H100", 512), ("L4", 1), ("L4", 512), ("v5e", 64)])
@pytest.mark.parametrize("config", [GPT_OSS, DEEPSEEK, E2B], ids=["sinks", "latent", "shared keys"])
def test_the_other_hybrids_compile_with_the_cache_in_place(monkeypatch, config, chip, tokens):
    mesh, small = Mesh(devices(chip)[:1], ("model",)), config | {"vocab_size": 4000, "vocab_size_per_layer_input": 4000}
    model = abstract_model(monkeypatch, small, kernels_for(mesh.devices[0]), mesh, None, mxfp4=config is GPT_OSS)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced, cache = traced_step(model, tokens)
        compiled = traced.lower().compile()
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache))
    assert compiled.memory_analysis().alias_size_in_bytes >= held
    assert not re.search(rf"\[{PAGES},[\d,]+\]\S* (copy|transpose)\(", compiled.as_text())


@pytest.mark.parametrize(
    ("chip", "config", "kv_quant", "tokens", "on_xla"),
    [
        ("L4", MODELS["1B"], "int3", 1, False),
        pytest.param("H100", MODELS["8B"], "int4", 512, False, marks=pytest.mark.long),
        pytest.param("H100", E2B, "int3", 1, False, marks=pytest.mark.long),
        pytest.param("L4", E2B, "int4", 512, False, marks=pytest.mark.long),
        pytest.param("A100", GPT_OSS, "int3", 512, False, marks=pytest.mark.long),
        pytest.param("T4", MODELS["8B"], "int3", 512, True, marks=pytest.mark.long),
        pytest.param("v5e", MODELS["8B"], "int3", 512, False, marks=pytest.mark.long),
    ],
)
def test_a_step_compiles_with_a_packed_cache_in_place(monkeypatch, chip, config, kv_quant, tokens, on_xla):
    mesh, small = Mesh(devices(chip)[:1], ("model",)), {"vocab_size": 4000, "vocab_size_per_layer_input": 4000}
    small |= {"num_hidden_layers": 1} if config["model_type"] == "llama" else {}
    kernels = Xla("bfloat16", chip_of(mesh.devices[0])) if on_xla else kernels_for(mesh.devices[0])
    model = abstract_model(monkeypatch, config | small, kernels, mesh, None, mxfp4=config is GPT_OSS)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced, cache = traced_step(model, tokens, kv_quant)
        compiled = traced.lower().compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache.layers))
    assert memory.temp_size_in_bytes < (8 << 20) + min(tokens, 64) * (3 << 20)
    sizes = "|".join({f"{len(x)},{x.shape[1]}" for x in jax.tree.leaves(cache.layers)})
    assert not re.search(rf"\[({sizes}),[\d,]+\]\S* (copy|transpose|convert)\(", compiled.as_text())


@pytest.mark.long
@pytest.mark.parametrize("form", sorted(IMPORTED))
@pytest.mark.parametrize(("chip", "rows"), [("H100", 1), ("L4", 512), ("v5e", 512)])
def test_products_with_the_imported_formats_compile(chip, rows, form):
    mesh = Mesh(devices(chip)[:1], ("model",))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        text = traced_products(kernels_for(mesh.devices[0]), form, mesh, rows).lower().compile().as_text()
    assert len(re.findall(r'custom_call_target="(tpu_custom_call|__gpu\$xla.gpu.triton)"', text)) == 2


@pytest.mark.parametrize(
    ("chip", "quant", "kv_quant", "tokens"),
    [
        ("H100", "int4", "int8", 1),
        pytest.param("H100", "int8", None, 512, marks=pytest.mark.long),
        pytest.param("T4", None, None, 32, marks=pytest.mark.long),
        ("v5e", "int4", "int8", 32),
    ],
)
def test_xlas_step_widens_no_whole_matrix_and_has_the_cache_in_place(monkeypatch, chip, quant, kv_quant, tokens):
    mesh, config = Mesh(devices(chip)[:1], ("model",)), MODELS["8B"] | {"num_hidden_layers": 2}
    model = abstract_model(monkeypatch, config, Xla("bfloat16", chip_of(mesh.devices[0])), mesh, quant)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced, cache = traced_step(model, tokens, kv_quant)
        compiled = traced.lower().compile()
    memory, text = compiled.memory_analysis(), compiled.as_text()
    assert memory.alias_size_in_bytes == sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache))
    assert not re.search(rf"\[{PAGES},16,\d+\]\S* (copy|transpose)\(", text)
    widened = re.findall(r"(?:bf16|f32)\[([\d,]+)\]" if quant else r"f32\[([\d,]+)\]", text)
    assert max(math.prod(map(int, shape.split(","))) for shape in widened) < 4096 * 4096  # the smallest matrix
    assert chip not in GPUS or ("__cublas" in text and "gemm_fusion" not in text)
    assert memory.temp_size_in_bytes < (96 << 20) + tokens * (1 << 19)


@pytest.mark.parametrize("chip", ["v6e", "H100"])
@pytest.mark.parametrize("program", ["verify", *(pytest.param(x, marks=pytest.mark.long) for x in ("draft", "evict"))])
def test_the_other_programs_compile_with_the_cache_in_place_and_64_bit_types_on(monkeypatch, chip, program):
    mesh, config = Mesh(devices(chip)[:2], ("model",)), MODELS["1B"] | {"num_hidden_layers": 1, "vocab_size": 4000}
    with jax.enable_x64(True), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        model = abstract_model(monkeypatch, config, kernels_for(mesh.devices[0]), mesh, None)
        traced, cache = traced_step(model, 8, None, program)
        memory = traced.lower().compile().memory_analysis()
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)) // 2
    assert memory.temp_size_in_bytes < held / 4 < memory.alias_size_in_bytes == held


_EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 128,
    "moe_intermediate_size": 768,
    "hidden_size": 2048,
    "head_dim": 128,
}
_GEMMA = {"model_type": "gemma2", "head_dim": 256, "num_attention_heads": 16, "hidden_size": 3584}
_GPT2 = {"model_type": "gpt2", "n_layer": 1, "tie_word_embeddings": True}


@pytest.mark.parametrize("chip", ["v6e", "H100"])
@pytest.mark.parametrize(
    ("changes", "quant", "tokens"),
    [
        (_EXPERTS, "int4", 64),
        pytest.param(_GEMMA, None, 1, marks=pytest.mark.long),
        pytest.param(_GPT2, "int8", 512, marks=pytest.mark.long),
    ],
    ids=["experts", "gemma", "gpt2"],
)
def test_the_other_families_compile_with_adapters_and_copy_no_expert(monkeypatch, chip, changes, quant, tokens):
    mesh, config = (
        Mesh(devices(chip)[:2], ("model",)),
        MODELS["8B"] | {"num_hidden_layers": 1, "vocab_size": 4000} | changes,
    )
    model = abstractly_adapted(abstract_model(monkeypatch, config, kernels_for(mesh.devices[0]), mesh, quant))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        assert traced_step(model, tokens)[0].lower().compile().memory_analysis().temp_size_in_bytes < 64 << 20


@pytest.mark.parametrize("chip", ["v5e", "L4"])
@pytest.mark.parametrize(("cache", "head_dim", "page_size"), [("int8", 256, 5), ("float32", 64, 100)])
def test_attention_compiles_with_windows_caps_and_odd_sizes(chip, cache, head_dim, page_size):
    mesh = Mesh(devices(chip)[:1], ("model",))
    kernels, storage = kernels_for(mesh.devices[0]), slots.STORAGE[cache]
    pages = jax.eval_shape(
        kernels.to_pages, shaped((99, page_size, 2, 3, slots.width(head_dim, storage)), storage, mesh)
    )
    ragged = Ragged(*(shaped(shape, np.int32, mesh) for shape in [(8,), (7,), (7, 50)]))
    attend = jax.jit(lambda *arguments: kernels.attention(*arguments, Scores(0.1, 1000, 50.0)))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        pages = jax.tree.map(lambda x: shaped(x.shape, x.dtype, mesh), pages)
        assert (
            "attention"
            in attend.lower(shaped((100, 15, head_dim), np.float32, mesh), pages, ragged).compile().as_text()
        )
