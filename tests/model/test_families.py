"""What must hold for every family. tests/real compares them with transformers."""

import dataclasses

import jax
import numpy as np
import pytest

import samesay
from samesay import CheckpointError, InputError, ReplayError, Sampling
from samesay.cache.budget import Budget
from samesay.cli.main import main
from samesay.lab import Gptq, quantize
from samesay.lab.promise import Trial
from samesay.lab.variants import window_logits
from samesay.model import families as registry
from samesay.model import layers, load, score
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.files.folder import Files
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from samesay.serving.outputs.records import family_name
from samesay.serving.speculative.lookup import Lookup
from tests import families, tiny

TOKENS = np.array([tiny.tokens(60)])


def config_of(tmp_path, family, **changes):
    tiny.write(tmp_path, {})
    tiny.write_json(tmp_path / "config.json", families.CONFIGS[family] | {"model_type": family} | changes)
    return Checkpoint(Files(tmp_path, None)).config


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"hidden_act": "gelu"}),
        ("mixtral", {"layer_types": ["full_attention"] * 2}),
        ("mistral", {"architectures": ["MistralForSequenceClassification"]}),
        ("mixtral", {"num_experts_per_tok": 5}),
        ("qwen2", {"use_mrope": True}),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}),
        ("qwen3_next", {"linear_num_key_heads": 4}),
        ("gemma2", {"hidden_activation": "gelu"}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}),
        ("olmo2", {"partial_rotary_factor": 0.5}),
        ("gpt_neox", {"hidden_act": "relu"}),
        ("phi3", {"partial_rotary_factor": 0.25}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}),
        ("granitemoehybrid", {"num_local_experts": 4}),
        ("gpt_oss", {"hidden_act": "gelu"}),
        ("gpt_oss", {"experts_per_token": 2}),
        ("gpt_oss", {"swiglu_limit": 0}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("deepseek_v3", {"num_key_value_heads": 1}),
        ("deepseek_v3", {"n_group": 2}),
        ("deepseek_v3", {"topk_group": 4}),
        ("gpt2", {"activation_function": "relu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_a_value_that_would_change_the_maths_is_refused_by_name(tmp_path, family, changes):
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        config_of(tmp_path, family, **changes)


def test_which_layers_have_a_window(tmp_path):
    def windows(family, **changes):
        return config_of(tmp_path, family, num_hidden_layers=3, **changes).windows

    assert (windows("mistral"), windows("mistral", sliding_window=None)) == ((19, 19, 19), ())
    assert (windows("qwen2"), windows("qwen2", use_sliding_window=False)) == ((None, 19, 19), ())
    assert (windows("qwen3_moe"), windows("gemma2")) == ((19, 19, 19), (19, None, 19))
    assert windows("mistral", layer_types=["full_attention", *["sliding_attention"] * 2]) == (None, 19, 19)


def test_yarn_stretches_the_context_and_leaves_the_fingerprint(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    for stated in (32768, 40960, 131072):
        config = config_of(tmp_path, "qwen3", rope_scaling=yarn, max_position_embeddings=stated)
        assert (config.context, config.identity()["context"]) == (131072, stated)
        assert "stated_context" not in config.identity()


def test_longrope_is_short_unless_a_longer_context_is_asked_for(tmp_path):
    config = config_of(tmp_path, "phi3")
    assert (config.context, config.most_context, config.reaching(128)) == (128, 256, config)
    long = config.reaching(129)
    assert long.context == 256
    assert long.identity() != config.identity()
    np.testing.assert_allclose(np.divide(config.rope.frequencies, long.rope.frequencies), [2, 5 / 1.5, 4.5], rtol=1e-6)
    scaling = families.CONFIGS["phi3"]["rope_scaling"]
    assert config_of(tmp_path, "phi3", rope_scaling=scaling | {"type": "su"}) == config
    for factors, cause in (([1, 2], "a list of 3"), ([1, 0, 2], "a positive number"), (None, "missing")):
        with pytest.raises(CheckpointError, match=f"long_factor (must be|is) {cause}"):
            config_of(tmp_path, "phi3", rope_scaling=scaling | {"long_factor": factors})


@pytest.mark.slow
def test_a_record_says_which_angles_it_had_and_replay_takes_them(tmp_path, capsys):
    folder, sampling = families.write(tmp_path / "model", "phi3"), Sampling(seed=1, max_tokens=3)
    with samesay.load(folder, max_context=200, num_pages=8) as engine:
        [reply] = engine.generate([[5, 6, 7]], sampling)
    assert reply.record["model"]["longrope_context"] == 256
    with samesay.load(folder, num_pages=8) as engine, pytest.raises(ReplayError, match="context was 256 and is 128"):
        engine.replay(reply.record)
    tiny.write_json(tmp_path / "record.json", reply.record)
    assert main(["replay", str(tmp_path / "record.json"), "--model", str(folder), "--num-pages", "8"]) == 0
    with pytest.raises(InputError, match="at most 256 tokens"):
        load(folder, max_context=257)


def test_the_text_model_of_a_checkpoint_with_images(tmp_path):
    def read(**config):
        tiny.write_json(tiny.write(tmp_path, {}) / "config.json", config)
        return Checkpoint(Files(tmp_path, None))

    sparse = read(model_type="llava", text_config={"model_type": "llama", "vocab_size": 32064}).config
    assert (sparse.hidden, sparse.layers, sparse.vocabulary, sparse.tied) == (4096, 32, 32064, False)
    inner = {"model_type": "llava", "text_config": {"model_type": "llama", "eos_token_id": [5, 6]}}
    assert (read(**inner).end_tokens, read(**inner, eos_token_id=7).end_tokens) == ((tiny.END, 5, 6), (tiny.END, 7))
    mrope = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 4, 4]}, "model_type": "qwen2_5_vl"}
    flat = read(**families.CONFIGS["llama"] | mrope)
    assert (flat.config.rope, family_name(flat.family)) == (config_of(tmp_path, "qwen2").rope, "Qwen2")
    for config, cause in (
        ({"text_config": {"model_type": "cohere2"}}, "text model's architecture, 'cohere2', is not supported"),
        ({"architectures": ["LlavaForSequenceClassification"]}, "does not generate text"),
    ):
        with pytest.raises(CheckpointError, match=cause):
            read(model_type="llava", **config)


@pytest.mark.slow
def test_windows_give_their_pages_back_and_no_bit_changes(tmp_path):
    folder = families.write(tmp_path, "gemma3_text", num_hidden_layers=4, sliding_window_pattern=4)
    prompt, sampling = tiny.tokens(150), Sampling(seed=1, max_tokens=90, ignore_eos=True)
    whole = samesay.decode.generate(load(folder).model, [prompt], sampling)  # which keeps every page
    with samesay.load(folder, num_pages=8, max_step_tokens=16) as engine:  # where 15 would hold every token
        [reply] = engine.generate([prompt], sampling)
        [later] = engine.generate([prompt + reply.tokens[:80]], dataclasses.replace(sampling, max_tokens=10))
        assert engine.stats().cached_tokens == 224
    assert (reply.logprobs, later.logprobs) == (whole.logprobs[0].tolist(), reply.logprobs[80:])


def test_a_family_of_the_users_own(tmp_path, monkeypatch):
    class Mine(registry.llama.Llama):
        @classmethod
        def read_config(cls, fields):
            return dataclasses.replace(super().read_config(fields), logit_cap=fields.number("my_cap"))

    tiny.write(tmp_path, model_type="mine", my_cap=0.01)
    with pytest.raises(CheckpointError, match=r"'mine' is not supported; these are: .*gemma2.*qwen3_moe"):
        load(tmp_path)
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    samesay.model.register("mine", Mine)
    with samesay.load(tmp_path, num_pages=64) as mine:
        np.testing.assert_allclose(mine.score([[5, 6]]), [[-np.log(301)]], atol=0.02)


@pytest.mark.slow
def test_a_budget_is_refused_for_a_kind_of_page_that_is_not_evictable(tmp_path, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Notes:
        def shapes(self, room):
            return jax.ShapeDtypeStruct((room.pages, room.page_size, 3), "float32")

    monkeypatch.setattr(layers.Attention, "spec", layers.Spec(page=Notes()))
    loaded, cause = load(tiny.write(tmp_path)), "kv_budget cannot be used with this model: its Notes pages"
    with Engine(loaded, EngineConfig(num_pages=64)) as engine:
        with pytest.raises(InputError, match="has Notes pages, which cannot be packed"):
            Engine(loaded, EngineConfig(num_pages=64), "int4")
        for call in (
            lambda: engine.generate([[5]], Sampling(kv_budget=16)),
            lambda: engine.score(TOKENS, kv_budget=16),
            lambda: engine.loglikelihood([([5], [6])], kv_budget=16),
            lambda: next(window_logits(loaded.model, [5], None, Budget.of(16))),
        ):
            with pytest.raises(InputError, match=cause):
                call()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("gemma2", {"quant": "int8"}, marks=pytest.mark.long),
        pytest.param("qwen3_moe", {"quant": "int4"}, marks=pytest.mark.long),
        pytest.param("deepseek_v3", {"quant": "int8", "dtype": "bfloat16"}, marks=pytest.mark.long),
        pytest.param("qwen3_5_text", {"quant": "int8"}, marks=pytest.mark.long),
        pytest.param("gemma4_text", {"quant": "int4"}, marks=pytest.mark.long),
        ("qwen3_5_moe_text", {"quant": "int4"}),
        pytest.param("qwen3_next", {"dtype": "bfloat16"}, marks=pytest.mark.long),
        pytest.param("gpt2", {"dtype": "bfloat16"}, marks=pytest.mark.long),
        *(
            pytest.param(name, {"quant": quant}, marks=pytest.mark.long)
            for name, quant in [("olmo2", None), ("olmo3", "int8"), ("gpt_neox", "int4"), ("granite", "nf4")]
        ),
        pytest.param("phi3", {"dtype": "bfloat16", "max_context": 256}, marks=pytest.mark.long),
        pytest.param("ministral3", {"dtype": "float16"}, marks=pytest.mark.long),
    ],
)
def test_the_promises_cases_hold(tmp_path, family, options):
    findings = list(Trial(load(families.write(tmp_path, family), **options)).findings())
    assert (len(findings), [finding for finding in findings if not finding.held]) == (18, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [x if x in families.UNLIKE_LLAMA else pytest.param(x, marks=pytest.mark.long) for x in list(families.CONFIGS)[1:]],
)
def test_it_runs_quantised_sharded_and_with_drafts(tmp_path, family):
    folder, mesh = families.write(tmp_path, family), jax.make_mesh((2,), ("model",))
    sampling, limits = Sampling(seed=1, max_tokens=30, ignore_eos=True), EngineConfig(num_pages=16, max_step_tokens=4)
    sharded = load(folder, quant="int8", mesh=mesh)
    with Engine(sharded, dataclasses.replace(limits, draft_tokens=3), None, Repeating()) as engine:
        [reply] = engine.generate([[5, 6, 7]], dataclasses.replace(sampling, logit_bias={9: 6}))
        tokens, stats = reply.prompt_tokens + reply.tokens, engine.stats()
        assert engine.score([tokens])[0][2:] == reply.logprobs
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    # The same weights on one device. Only the rounding of each device's inputs to 16 bits differs.
    np.testing.assert_allclose(
        jax.jit(score)(load(folder, quant="int8").model, np.array([tokens]))[0, 2:], reply.logprobs, atol=5e-3
    )


class Repeating(Lookup):
    def guess(self, tokens, count, others):
        return [9, 9, 8][:count]


def assert_calibration_pays_and_is_saved(tmp_path, pytestconfig, family):
    """Returns the calibrated model."""
    folder, text = families.write(tmp_path / "model", family), (pytestconfig.rootpath / "LICENSE").read_text()
    calibrated = quantize(folder, gptq=Gptq(text=text, window=64, windows=24))
    samesay.model.save(calibrated, tmp_path / "saved")
    tokens, scored = np.array(calibrated.tokenizer.encode(text)[:1024]).reshape(-1, 64), jax.jit(score)
    exact, rounded, solved = (scored(x.model, tokens) for x in (load(folder), load(folder, quant="int4"), calibrated))
    assert np.abs(solved - exact).mean() < np.abs(rounded - exact).mean()
    assert (scored(load(tmp_path / "saved").model, tokens) == solved).all()
    return calibrated.model


@pytest.mark.long
@pytest.mark.parametrize("family", ["mixtral", "qwen3_next"])
def test_experts_can_be_calibrated_and_saved(tmp_path, pytestconfig, family):
    assert_calibration_pays_and_is_saved(tmp_path, pytestconfig, family)


@pytest.mark.slow
def test_eviction_costs_nothing_where_every_layers_window_fits_the_budget(tmp_path):
    with samesay.load(families.write(tmp_path, "mistral"), num_pages=16) as engine:
        np.testing.assert_allclose(engine.score(TOKENS, kv_budget=32), engine.score(TOKENS), atol=1e-4)
        assert engine.stats().evictions > 1
