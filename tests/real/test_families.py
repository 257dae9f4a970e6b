"""Each family beside transformers, on small random checkpoints that transformers itself saved; and PEFT's adapters."""

import copy
import dataclasses

import jax
import numpy as np
import pytest

import samesay
from samesay.model import Adapter, adapt, logits, merge, score
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.files.folder import Files
from samesay.model.parameters import is_matrix, parameters
from tests import families, tiny

pytestmark = pytest.mark.real

TOKENS = np.array([tiny.tokens(90)])  # far past every window
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
_GEMMA4_VISION = {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 16}
_GEMMA4_AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8}


def with_images(kind, text, vision, **others):
    text_config = families.CONFIGS[text] | {"model_type": text}
    return kind, {"text_config": text_config, "vision_config": VISION | {"patch_size": 4} | vision} | others


def qwen_vl(kind, text, vision, head_dim=12):
    rope = {"head_dim": head_dim, "rope_scaling": {"rope_type": "default", "mrope_section": [2, 2, 2]}}
    small = {"depth": 1, "hidden_size": 8, "num_heads": 1, "patch_size": 4}
    return kind, {"text_config": families.CONFIGS[text] | rope, "vision_config": small | vision}


CASES = {name: (name, config) for name, config in families.CONFIGS.items()} | {
    "normalised routing": ("qwen3_moe", families.CONFIGS["qwen3_moe"] | {"norm_topk_prob": True}),
    "neox in turn": (
        "gpt_neox",
        families.CONFIGS["gpt_neox"] | {"use_parallel_residual": False, "hidden_act": "gelu_fast"},
    ),
    "long angles": ("phi3", families.CONFIGS["phi3"] | {"original_max_position_embeddings": 32}),
    "mistral3": with_images("mistral3", "ministral3", {"model_type": "pixtral", "head_dim": 8}),
    "llava": with_images("llava", "llama", {"model_type": "clip_vision_model"}),
    "llava_next": with_images("llava_next", "mistral", {"model_type": "clip_vision_model"}),
    "llava_onevision": with_images("llava_onevision", "qwen2", {"model_type": "siglip_vision_model"}),
    "internvl": with_images("internvl", "qwen3", {}),
    "idefics3": with_images("idefics3", "llama", {}, pad_token_id=0),
    "smolvlm": with_images("smolvlm", "llama", {}, pad_token_id=0),
    "qwen2_vl": qwen_vl("qwen2_vl", "qwen2", {"embed_dim": 8}),
    "qwen2_5_vl": qwen_vl("qwen2_5_vl", "qwen2", {"out_hidden_size": 72}),
    "qwen3_vl": qwen_vl("qwen3_vl", "llama", {"out_hidden_size": 72, "deepstack_visual_indexes": [0]}),
    "moonlight": (
        "deepseek_v3",
        families.CONFIGS["deepseek_v3"]
        | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_scaling": None, "rope_interleave": False}
        | {"attention_bias": True, "norm_topk_prob": False, "rms_norm_eps": 0.01},
    ),
    "gemma4 dense": ("gemma4_text", families.GEMMA4_DENSE),
    "gemma4 experts": ("gemma4_text", families.GEMMA4_EXPERTS),
    "gemma4 with towers": with_images("gemma4", "gemma4_text", _GEMMA4_VISION, audio_config=_GEMMA4_AUDIO),
    "gemma4_unified": (
        "gemma4_unified",
        {"text_config": families.GEMMA4_DENSE, "vision_config": {"mm_embed_dim": 8}, "audio_config": {}},
    ),
    "qwen3_5": qwen_vl("qwen3_5", "qwen3_5_text", {"out_hidden_size": 72}, 30),
    "qwen3_5_moe": qwen_vl("qwen3_5_moe", "qwen3_5_moe_text", {"out_hidden_size": 72}, 30),
    "gemma3 with images": (
        "gemma3",
        {
            "text_config": families.CONFIGS["gemma3_text"],
            "vision_config": VISION | {"patch_size": 4},
            "mm_tokens_per_image": 4,
        },
    ),
}


def saved(folder, case):
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(CASES[case][0], **copy.deepcopy(CASES[case][1]))
    maker = getattr(
        transformers, f"AutoModelFor{'ImageTextToText' if 'vision_config' in CASES[case][1] else 'CausalLM'}"
    )
    theirs = maker.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    for name, value in theirs.named_parameters():  # norms and biases too
        inputs = value.shape[0 if ".c_" in name else -1]
        value.data = (
            value.data + 0.3 * torch.randn_like(value) if value.ndim == 1 else torch.randn_like(value) / inputs**0.5
        )
        if name.endswith("A_log"):  # so that a state remembers many tokens
            value.data = torch.randn_like(value) - 3
    for name, value in theirs.named_buffers():
        if name.endswith("layer_scalar"):
            value.uniform_(0.5, 1.5)
        if name.endswith("e_score_correction_bias"):
            value.normal_(0, 0.2)
    theirs.save_pretrained(folder)
    tiny.byte_tokenizer().save(str(folder / "tokenizer.json"))
    return theirs


def their_logits(theirs):
    import torch

    return theirs(input_ids=torch.tensor(TOKENS)).logits


# Each of the others differs from one of these only in how its config is read.
IN_CI = "mixtral", "qwen3", "gemma2", "gemma3 with images", "olmo3", "gpt_neox", "long angles", "granite", "mistral3"
IN_CI += "gpt_oss", "deepseek_v3"
IN_CI += "gemma4 with towers", "gemma4 experts"
GEMMA4 = [pytest.param(case, marks=pytest.mark.long) for case in ("gemma4_text", "gemma4 experts")]


@pytest.mark.parametrize("case", [x if x in IN_CI else pytest.param(x, marks=pytest.mark.long) for x in CASES])
def test_its_logits_are_theirs(tmp_path, case, recwarn):
    expected = their_logits(saved(tmp_path, case)).detach().numpy()
    error = np.abs(jax.jit(logits)(samesay.model.load(tmp_path, max_context=90).model, TOKENS) - expected).max()
    print(f"{case}: {error:.1e}")
    assert error < 1e-4
    assert not [warning for warning in recwarn if "no use for" in str(warning.message)]


@pytest.mark.long
def test_gpt_oss_has_their_defaults(tmp_path):
    import transformers

    sizes = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"
    whole, found = transformers.GptOssConfig().to_dict(), []
    for config in (whole, {name: whole[name] for name in ("model_type", *sizes)}):
        tiny.write_json(tiny.write(tmp_path, {}) / "config.json", config)
        found.append(Checkpoint(Files(tmp_path, None)).config)
    assert found[0] == dataclasses.replace(found[1], rope=found[0].rope)
    assert (found[0].rope.frequencies, found[0].rope.magnitude) == (found[1].rope.frequencies, found[1].rope.magnitude)


@pytest.mark.parametrize(
    "case",
    [
        "llama",
        *families.UNLIKE_LLAMA,
        *(pytest.param(x, marks=pytest.mark.long) for x in ("gpt_oss", "deepseek_v3")),
        *GEMMA4,
    ],
)
def test_every_gradient_is_theirs(tmp_path, case):
    import torch

    theirs = saved(tmp_path / "model", case)
    their_logits(theirs)[0, :-1].log_softmax(-1).gather(1, torch.tensor(TOKENS[0, 1:, None])).mean().backward()
    model = samesay.model.load(tmp_path / "model").model
    ours = jax.jit(jax.grad(lambda model: score(model, TOKENS).mean()))(model)

    # Saved as if they were weights, so that the loader lines them up with ours.
    for value in theirs.parameters():
        value.data = value.grad
    theirs.save_pretrained(tmp_path / "model")
    expected = dict(parameters(samesay.model.load(tmp_path / "model").model))
    slots = dict(parameters(model.blank()))
    for name, value in parameters(ours):
        actual, wanted = (x.to_rows()[0] if is_matrix(x) else x for x in (value, expected[name]))
        if name.endswith((".scalar", ".selection_bias")):  # which transformers keeps as buffers
            assert not actual.any()
            continue
        wanted = wanted - slots[name].offset
        assert np.abs(wanted).max() > 1e-4, name
        np.testing.assert_allclose(actual, wanted, atol=1e-4 * np.abs(wanted).max() + 2e-7, err_msg=name)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (
            "llama",
            {"target_modules": "all-linear", "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}},
        ),
        ("qwen3_moe", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "layers_to_transform": [1]}),
        ("gemma3 with images", {"target_modules": ["q_proj", "v_proj"]}),
        pytest.param("gemma4_text", {"target_modules": "all-linear"}, marks=pytest.mark.long),
        pytest.param("gemma4 experts", {"target_modules": "all-linear"}, marks=pytest.mark.long),
        pytest.param("gemma4 with towers", {"target_modules": r".*language_model.*[qv]_proj"}, marks=pytest.mark.long),
        ("gpt2", {"fan_in_fan_out": True}),
        pytest.param(
            "deepseek_v3",
            {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]},
            marks=pytest.mark.long,
        ),
    ],
)
def test_an_adapter_made_by_peft_gives_its_logits_and_comes_back_to_it(tmp_path, case, options):
    import peft

    config = peft.LoraConfig(r=5, lora_alpha=7, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    base = saved(tmp_path, case)
    plain = their_logits(base).detach().numpy()
    (theirs := peft.get_peft_model(base, config).eval()).save_pretrained(tmp_path / "adapter")
    expected = their_logits(theirs).detach().numpy()
    assert np.abs(expected - plain).max() > 0.1

    model, adapter = samesay.model.load(tmp_path).model, Adapter.load(tmp_path / "adapter")
    for changed in (adapt(model, adapter), merge(model, adapter)):
        np.testing.assert_allclose(jax.jit(logits)(changed, TOKENS), expected, atol=1e-4)
    assert Adapter.new(model, jax.random.key(0)).weights.keys() <= dict(saved(tmp_path, case).named_modules()).keys()
    adapter.save(tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(saved(tmp_path, case), tmp_path / "ours")
    np.testing.assert_allclose(their_logits(again).detach().numpy(), expected, atol=1e-5)


@pytest.mark.parametrize(
    "case", ["llama", *(pytest.param(x, marks=pytest.mark.long) for x in families.UNLIKE_LLAMA), *GEMMA4]
)
def test_activations_are_theirs(tmp_path, case):
    import torch

    theirs, branches = saved(tmp_path, case), {"attention": [], "mlp": []}
    # What is added to the stream, which in Gemma has been through a norm.
    names = {"gemma2": ("post_attention_layernorm", "post_feedforward_layernorm"), "gpt2": ("attn", "mlp")}
    names |= dict.fromkeys(("gemma4_text", "gemma4 experts"), names["gemma2"])
    for block in theirs.transformer.h if case == "gpt2" else theirs.model.layers:
        for own, name in zip(branches.values(), names.get(case, ("self_attn", "mlp")), strict=True):
            getattr(block, name).register_forward_hook(
                lambda _, __, out, own=own: own.append(out[0] if isinstance(out, tuple) else out)
            )
    tokens, mask = np.array([tiny.tokens(30, seed) for seed in range(2)]), np.arange(30)[None] >= np.array([[0], [7]])
    positions = torch.tensor(np.maximum(mask.cumsum(axis=1) - 1, 0))
    with torch.no_grad():
        given = {"attention_mask": torch.tensor(mask), "position_ids": positions, "output_hidden_states": True}
        branches["residual"] = theirs(torch.tensor(tokens), **given).hidden_states
    ours = jax.jit(samesay.model.activations)(samesay.model.load(tmp_path).model, tokens, mask=mask)
    for name, layers in branches.items():
        for our, their in zip(getattr(ours, name), layers, strict=True):
            np.testing.assert_allclose(np.asarray(our)[mask], their.numpy()[mask], atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("openai-community/gpt2", marks=pytest.mark.long),
        "EleutherAI/pythia-160m",
        pytest.param("allenai/OLMo-2-0425-1B-Instruct", marks=pytest.mark.long),
    ],
)
def test_a_real_checkpoint_gives_their_greedy_text(name):
    import torch
    import transformers

    torch.set_num_threads(1)
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(name), "The best way to learn a language is"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if tokenizer.chat_template:
        prompt = [{"role": "user", "content": "What is the best way to learn a language?"}]
        given = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    else:
        given = tokenizer(prompt, return_tensors="pt")
    [tokens] = theirs.generate(**given, do_sample=False, max_new_tokens=40).tolist()
    with samesay.load(name, dtype="float32", num_pages=8) as engine:
        [reply] = engine.generate([prompt], samesay.Sampling(temperature=0, max_tokens=40))
    assert (reply.prompt_tokens + reply.tokens, reply.text) == (tokens, tokenizer.decode(tokens[-40:]))
