"""A GGUF file of each family has the config and the weights of the folder that it was made from."""

import dataclasses

import jax
import numpy as np
import pytest

from samesay import CheckpointError
from samesay.model.checkpoints.checkpoint import Target
from samesay.model.checkpoints.gguf.architectures import ARCHITECTURES
from samesay.model.checkpoints.loading import Source
from samesay.model.files.folder import Files
from tests import families, tiny
from tests.model.gguf_files import writing

WINDOW = {"attention.sliding_window": 19}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 32}
LAYER_NORM = {"attention.layer_norm_epsilon": 1e-5}
GPT2 = {"block_count": 2, "context_length": 256, "embedding_length": 72, "feed_forward_length": 288}
DELTA = {"ssm.group_count": 3, "ssm.time_step_rank": 6, "ssm.state_size": 10, "ssm.inner_size": 42}
DELTA |= {"ssm.conv_kernel": 4, "rope.dimension_count": 8, "rope.dimension_sections": [2, 1, 1, 0]}
EXPERTS = {"expert_count": 7, "expert_used_count": 3, "expert_feed_forward_length": 150}
HYBRID_EXPERTS = DELTA | EXPERTS | {"full_attention_interval": 2, "expert_shared_feed_forward_length": 133}
GEMMA4 = WINDOW | {"rope.freq_base": 1e6, "final_logit_softcapping": 5.0, "embedding_length_per_layer_input": 0}
GEMMA4 |= {f"attention.{x}_length{kind}": n for x in ("key", "value") for kind, n in (("", 32), ("_swa", 20))}
DEEPSEEK_YARN = families.CONFIGS["deepseek_v3"]["rope_scaling"] | {"mscale": 0.707, "mscale_all_dim": 0.707}
LATENT = YARN | {"rope.scaling.yarn_log_multiplier": 0.0707, "rope.dimension_count": 6, "attention.head_count_kv": 1}
LATENT |= {"attention.q_lora_rank": 27, "attention.kv_lora_rank": 22, "leading_dense_block_count": 1}
LATENT |= {"attention.key_length": 28, "attention.value_length": 22}
LATENT |= {"attention.key_length_mla": 19, "attention.value_length_mla": 11}
LATENT |= {"expert_count": 9, "expert_used_count": 3, "expert_group_count": 3, "expert_group_used_count": 2}
LATENT |= {"expert_shared_count": 2, "expert_feed_forward_length": 75, "expert_gating_func": 2}
LATENT |= {"expert_weights_norm": True, "expert_weights_scale": 2.5}
# Each family's architecture, its further keys, and what must change in its config since no file can say it.
CASES = {
    "llama": ("llama", {}, {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("llama", WINDOW, {}),
    "mixtral": ("llama", WINDOW | {"expert_count": 4, "expert_used_count": 2}, {}),
    "qwen2": ("qwen2", {}, {"use_sliding_window": False}),
    "qwen3": ("qwen3", {}, {"use_sliding_window": False}),
    "qwen3_moe": (
        "qwen3moe",
        EXPERTS,
        {"use_sliding_window": False, "norm_topk_prob": True, "mlp_only_layers": []},
    ),
    "qwen3_5_text": ("qwen35", DELTA | {"full_attention_interval": 2}, {}),
    "qwen3_5_moe_text": ("qwen35moe", HYBRID_EXPERTS | {"feed_forward_length": None}, {}),
    "qwen3_next": ("qwen3next", HYBRID_EXPERTS, {"mlp_only_layers": [], "norm_topk_prob": True}),
    "gpt_oss": (
        "gpt-oss",
        WINDOW | YARN | {"expert_count": 5, "expert_used_count": 3, "expert_feed_forward_length": 100},
        {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    ),
    "deepseek_v3": ("deepseek2", LATENT, {"rope_scaling": DEEPSEEK_YARN}),
    "gemma4_text": (
        "gemma4",
        GEMMA4
        | {"attention.sliding_window_pattern": [True, False] * 2, "attention.shared_kv_layers": 2}
        | {"feed_forward_length": [100, 100, 200, 200], "embedding_length_per_layer_input": 11},
        {"global_head_dim": 32},
    ),
    "smollm3": ("smollm3", {"attention.rope_pattern": [True, False]}, {"use_sliding_window": False}),
    "gemma2": (
        "gemma2",
        WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
        {"query_pre_attn_scalar": 20},
    ),
    "gemma3_text": (
        "gemma3",
        WINDOW | {"attention.sliding_window_pattern": 2, "rope.freq_base_swa": 300.0, "rope.scaling.factor": 4.0},
        {"query_pre_attn_scalar": 20},
    ),
    "gpt2": ("gpt2", GPT2 | LAYER_NORM | {"attention.head_count": 6}, {}),
    "olmo2": ("olmo2", {}, {}),
    "olmo3": ("olmo2", WINDOW | YARN | {"attention.sliding_window_pattern": [True, False]}, {}),
    "gpt_neox": (
        "gptneox",
        LAYER_NORM | {"rope.dimension_count": 6, "rope.freq_base": 300.0, "attention.layer_norm_rms_epsilon": None},
        {},
    ),
    "granite": (
        "granite",
        {"embedding_scale": 3.0, "residual_scale": 0.4, "attention.scale": 0.3, "logit_scale": 1.7}
        | {"attention.head_count_kv": [2, 2]},
        {},
    ),
    "ministral3": ("mistral3", YARN | {"attention.temperature_scale": 0.3}, {}),
}


def assert_same_model(file, folder, target=None):
    ours, theirs = (Source(Files(x, None), target).weights("float32", None) for x in (file, folder))
    assert ours.empty.config.identity() == theirs.empty.config.identity()
    assert ours.empty.config == theirs.empty.config
    for one, other in zip(*map(jax.tree.leaves, (ours.empty, theirs.empty)), strict=True):
        name = next(iter(one.tensors))
        if name.endswith("A_log"):  # a file has its exponential, rounded
            np.testing.assert_allclose(ours.read(one), theirs.read(other), rtol=0, atol=5e-7)
        else:
            assert np.array_equal(ours.read(one), theirs.read(other)), name


def test_every_architecture_has_a_case():
    assert {architecture for architecture, *_ in CASES.values()} | {"phi3"} == set(ARCHITECTURES)


@pytest.mark.parametrize("family", CASES)
def test_a_file_is_the_model_of_its_folder(tmp_path, family):
    folder, metadata, tensors = converted_case(tmp_path, family)
    assert_same_model(writing.write(tmp_path / "a.gguf", metadata, tensors), folder)


@pytest.mark.parametrize("max_context", [None, 256])
def test_longrope_takes_its_factors_from_tensors(tmp_path, max_context):
    scaling = families.CONFIGS["phi3"]["rope_scaling"] | {"attention_factor": 1.25, "short_factor": [1.0, 1.1, 2.0]}
    folder = families.write(tmp_path / "folder", "phi3", rope_scaling=scaling)
    keys = {"rope.dimension_count": 6, "rope.scaling.original_context_length": 128, "rope.scaling.attn_factor": 1.25}
    metadata, tensors = writing.convert(folder, "phi3", WINDOW | keys)
    tensors |= {f"rope_factors_{x}.weight": np.float32(scaling[f"{x}_factor"]) for x in ("short", "long")}
    assert_same_model(writing.write(tmp_path / "a.gguf", metadata, tensors), folder, Target(max_context=max_context))


@pytest.mark.parametrize(
    ("family", "fused"),
    [
        ("llama", {"attn_qkv": "attn_q attn_k attn_v"}),
        ("mixtral", {"ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps"}),
        ("qwen3_5_text", {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"}),
    ],
)
def test_matrices_that_share_an_input_may_be_one_tensor(tmp_path, family, fused):
    folder, metadata, tensors = converted_case(tmp_path, family)
    for whole, roles in fused.items():
        first = roles.split()[0]
        for name in [name for name in tensors if f".{first}." in name]:
            parts = [tensors.pop(name.replace(first, role)) for role in roles.split()]
            tensors[name.replace(first, whole)] = np.concatenate(parts, axis=parts[0].ndim // 3)
    assert_same_model(writing.write(tmp_path / "a.gguf", metadata, tensors), folder)


def test_a_hybrid_may_list_its_layers_and_have_one_that_predicts_further_tokens(tmp_path):
    folder = families.write(tmp_path / "folder", "qwen3_5_text")
    keys = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]}
    metadata, tensors = writing.convert(folder, "qwen35", DELTA | keys)
    tensors["blk.2.nextn.enorm.weight"] = np.ones(72, np.float32)
    assert_same_model(writing.write(tmp_path / "a.gguf", metadata, tensors), folder)
    tensors["blk.0.ssm_a"] *= -1
    with pytest.raises(CheckpointError, match=r"blk\.0\.ssm_a must hold negative numbers"):
        assert_same_model(writing.write(tmp_path / "a.gguf", metadata, tensors), folder)


def converted_case(tmp_path, family):
    architecture, keys, changes = CASES[family]
    folder = families.write(tmp_path / "folder", family, **changes)
    return folder, *writing.convert(folder, architecture, keys)


def test_gemma_4_may_have_experts_and_keys_that_are_values(tmp_path):
    folder = families.write(
        tmp_path / "folder",
        "gemma4_text",
        **families.GEMMA4_EXPERTS | {"global_head_dim": 32, "use_double_wide_mlp": False},
    )
    keys = GEMMA4 | EXPERTS | {"attention.sliding_window_pattern": [True, False], "attention.head_count_kv": [6, 2]}
    assert_same_model(writing.write(tmp_path / "a.gguf", *writing.convert(folder, "gemma4", keys)), folder)


def test_gemma_4_passes_over_keys_that_no_layer_uses_and_checks_its_angles(tmp_path):
    folder, metadata, tensors = converted_case(tmp_path, "gemma4_text")
    tensors["blk.2.attn_k.weight"] = tensors["blk.0.attn_k.weight"]
    assert config_of(writing.write(tmp_path / "a.gguf", metadata, tensors)) == config_of(folder)
    tensors["rope_freqs.weight"][-1] = 2
    with pytest.raises(CheckpointError, match=r"rope_freqs\.weight must hold ones, and then only 1e\+30"):
        config_of(writing.write(tmp_path / "a.gguf", metadata, tensors))


def test_older_files_have_the_latents_expansion_whole(tmp_path):
    folder, metadata, tensors = converted_case(tmp_path, "deepseek_v3")
    for layer in range(2):
        keys, values = (tensors.pop(f"blk.{layer}.attn_{x}_b.weight") for x in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, 22)
    sizes = {"key_length": 19, "value_length": 11, "head_count_kv": 5, "key_length_mla": None, "value_length_mla": None}
    metadata |= {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    assert_same_model(writing.write(tmp_path / "a.gguf", metadata, tensors), folder)


def test_a_matrix_of_one_row_may_be_stored_as_a_vector(tmp_path):
    folder, metadata, tensors = converted_case(tmp_path, "qwen3_5_moe_text")
    tensors = {name: values.squeeze() for name, values in tensors.items()}
    assert_same_model(writing.write(tmp_path / "a.gguf", metadata, tensors), folder)


@pytest.mark.parametrize(
    ("family", "key", "value", "message"),
    [
        ("deepseek_v3", "expert_gating_func", None, "expert_gating_func is missing, but only 2"),
        ("deepseek_v3", "nextn_predict_layers", 2, "must be less than block_count"),
        ("gemma4_text", "feed_forward_length", [100, 100, 150, 150], "can only double"),
        ("gemma4_text", "attention.sliding_window_pattern", [True] * 4, "the last layer no window"),
        ("gpt_oss", "rope.freq_base_swa", 7.0, "rope.freq_base_swa is 7.0"),
    ],
)
def test_what_a_family_lacks_is_refused_by_name(tmp_path, family, key, value, message):
    _, metadata, tensors = converted_case(tmp_path, family)
    with pytest.raises(CheckpointError, match=message):
        config_of(writing.write(tmp_path / "a.gguf", metadata | {f"{CASES[family][0]}.{key}": value}, tensors))


def config_of(path):
    return Source(Files(path, None)).checkpoint.config


def test_the_factors_of_llama_3_give_its_scaling_back_and_others_divide_as_they_are(tmp_path, folder, converted):
    scaling = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaled = tiny.write(tmp_path / "folder", rope_scaling=scaling | {"original_max_position_embeddings": 8192})
    (metadata, tensors), plain = converted, np.float32(config_of(folder).rope.frequencies)

    def rope_with(factors):
        return config_of(writing.write(tmp_path / "a.gguf", metadata, tensors | {"rope_freqs.weight": factors})).rope

    assert rope_with(plain / np.float32(config_of(scaled).rope.frequencies)) == config_of(scaled).rope
    other = rope_with(factors := np.linspace(3, 1, 10, dtype=np.float32))
    assert (other.frequencies, other.magnitude, other.context) == (tuple((plain / factors).tolist()), 1, 256)
    for bad in (factors[:9], -factors, factors * np.nan):
        with pytest.raises(CheckpointError, match=r"rope_freqs\.weight must hold 10 positive numbers"):
            rope_with(bad)


@pytest.mark.parametrize(("architecture", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_largest_gemmas_scale_queries_by_their_width(architecture, layers):
    from samesay.model.checkpoints.gguf import architectures, header, metadata

    sizes = {key: tiny.CONFIG[name] for key, name in writing.LLAMA_KEYS.items()} | {"block_count": layers}
    keys = dataclasses.replace(metadata.Metadata.under(architecture, {}, "a"), values=sizes)
    embedding = header.Stored("a", "token_embd.weight", (301, 72), writing.Kind.F32, 0)
    assert architectures.config(keys, {embedding.name: embedding}, None)[0]["query_pre_attn_scalar"] == 72 // 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba' is not supported; these are: deepseek2,"),
        ({"general.type": "adapter"}, "type is 'adapter', but only 'model'"),
        ({"llama.attention.clamp_kqv": 8.0}, "attention.clamp_kqv is 8.0, which is not supported"),
        ({"llama.attention.causal": False}, "attention.causal is False"),
        ({"llama.of_tomorrow": 1}, "of_tomorrow is 1"),
        ({"prism.hadamard.version": 1}, "hadamard.version is 1"),
        ({"llama.rope.dimension_count": 10}, "rope.dimension_count is 10, but only 20"),
        ({"llama.rope.scaling.type": "cubic"}, "rope.scaling.type is 'cubic'"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope needs the tensors"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "rope.scaling.attn_factor is 2.0"),
        ({"llama.attention.value_length": 8}, "value_length is 8, but only 20"),
        ({"llama.attention.head_count_kv": [2, 3]}, "head_count_kv differs between layers"),
        ({"llama.block_count": 10**9}, "block_count is 1000000000, but can be at most 1024"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2."),
        ({"llama.block_count": 1}, "has the tensor 'blk.1.attn_k.weight', which is not supported"),
        ({"llama.context_length": None}, "context_length is missing"),
        ({"llama.embedding_length": "72"}, "embedding_length must be a positive integer"),
        ({"llama.feed_forward_length": 64}, r"has shape \(72, 100\), but its metadata implies \(72, 64\)"),
    ],
)
def test_what_would_change_the_maths_is_refused_by_name(tmp_path, converted, changes, message):
    with pytest.raises(CheckpointError, match=message):
        config_of(writing.write(tmp_path / "a.gguf", converted[0] | changes, converted[1]))


def test_keys_that_change_nothing_pass(tmp_path, folder, converted):
    idle = {"llama.expert_count": 0, "llama.vocab_size": 301, "llama.rope.scaling.type": "none", "someone.made_at": "x"}
    assert config_of(writing.write(tmp_path / "a.gguf", converted[0] | idle, converted[1])) == config_of(folder)
