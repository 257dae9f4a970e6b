"""What an adapter's files mean. tests/real/test_adapters.py compares that with PEFT."""

import json

import numpy as np
import pytest

from samesay import CheckpointError
from samesay.model import Adapter
from samesay.model.files import tensors
from samesay.model.lora import patterns
from tests.model.lora import files

Q0, V0, Q1, V1 = NAMES = [f"model.layers.{i}.self_attn.{x}_proj" for i in (0, 1) for x in "qv"]
PAIRS = files.pairs(dict.fromkeys(NAMES, (3, 4)))
MIXTURE = "model.layers.0.block_sparse_moe"
GATE_UP, DOWN, ROUTER = (f"model.layers.0.mlp.{x}" for x in ("experts.gate_up_proj", "experts.down_proj", "gate"))
EACH = files.pairs(files.of_each_expert(MIXTURE, 3, 4, 5))


def load(folder, pairs=PAIRS, others=(), **settings):
    return Adapter.load(files.write(folder, pairs, others, **settings))


def changes(adapter):
    return {name: scale * adapter.weights[name][1] @ adapter.weights[name][0] for name, scale in adapter.scales}


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"target_modules": ["q_proj", "_proj"]}, [Q0, Q1]),
        ({"target_modules": r".*\.1\..*|q_proj"}, [Q1, V1]),
        ({"target_modules": "All-Linear", "exclude_modules": ["0.self_attn.v_proj"]}, [Q0, Q1, V1]),
        ({"exclude_modules": ".*q_proj"}, [V0, V1]),
        ({"target_modules": ["q_proj", V1], "layers_to_transform": 0}, [Q0, V1]),
        ({"layers_to_transform": [1], "layers_pattern": ["h", "lay.rs"]}, [Q1, V1]),
        ({"target_modules": [], "target_parameters": ["v_proj.weight"], "layers_to_transform": [0]}, [V0, V1]),
    ],
    ids=str,
)
def test_only_targets_apply_and_one_warning_names_the_rest(tmp_path, settings, kept):
    with pytest.warns(UserWarning, match="left out") as caught:
        adapter = load(tmp_path, **settings)
    [warning] = caught
    assert list(adapter.weights) == kept == [name for name in NAMES if name not in str(warning.message)]
    assert warning.filename == __file__


def test_tensors_that_are_left_out_need_not_be_of_a_kind_that_is_supported(tmp_path):
    with pytest.warns(UserWarning, match="does not target model.embed_tokens, whose"):
        adapter = load(tmp_path, others={"model.embed_tokens.lora_embedding_A": np.ones((2, 9), "f")})
    assert list(adapter.weights) == NAMES


def test_settings_that_cannot_change_the_result_are_passed_over(tmp_path):
    idle = {"runtime_config": {"ephemeral_gpu_offload": True}, "loftq_config": {"loftq_bits": 4}, "lora_dropout": 0.1}
    idle |= {"init_lora_weights": "nora", "layers_to_transform": [], "a_later_one": None}
    assert load(tmp_path, **idle).fingerprint() == load(tmp_path).fingerprint()


def test_an_alpha_may_turn_a_change_off_or_around(tmp_path):
    adapter = load(tmp_path, lora_alpha=-3, alpha_pattern={f"^{Q1}": 0, "q_proj": 5})
    assert dict(adapter.scales) == {Q0: 2.5, V0: -1.5, Q1: 0, V1: -1.5}
    adapter.save(tmp_path)
    assert Adapter.load(tmp_path).fingerprint() == adapter.fingerprint()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_modules": ["k_proj"]}, "targets none of the adapter's tensors, which are for model.layers.0"),
        ({"target_modules": 5}, "target_modules must be a pattern or a list of names, but is 5"),
        ({"target_modules": "*_proj"}, "target_modules has a pattern that cannot be matched: nothing to repeat"),
        ({"target_modules": "(" * 5000}, "target_modules has a pattern that cannot be matched"),
        ({"target_modules": ".*", "layers_to_transform": [0]}, "layers_to_transform needs target_modules to be a list"),
        ({"layers_to_transform": ["0"]}, "layers_to_transform must be"),
        ({"target_parameters": "q_proj.weight"}, "target_parameters must be a list"),
        ({"rank_pattern": {"v_proj": 4}}, rf"for {V0} are \(2, 4\) and \(3, 2\), but .* give a rank of 4"),
        ({"lora_alpha": False}, "lora_alpha must be"),
        ({"arrow_config": {}}, "arrow_config is {}"),
        ({"a_later_one": 1}, "a_later_one is 1"),
    ],
    ids=lambda x: str(x)[:40],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path, **settings)


@pytest.mark.parametrize(
    "setting", ["target_modules", "exclude_modules", "layers_pattern", "rank_pattern", "alpha_pattern"]
)
def test_a_pattern_that_would_run_for_years_is_stopped(tmp_path, monkeypatch, setting):
    monkeypatch.setattr(patterns, "MOST_SECONDS", 0.02)
    endless = "(.*.*)*(.*.*)*!"
    settings = {setting: {endless: 2} if setting.startswith(("rank", "alpha")) else endless}
    with pytest.raises(CheckpointError, match=f"{setting}.* takes over 0.02 s to match"):
        load(tmp_path, **settings, layers_to_transform=[0] if setting == "layers_pattern" else None)


@pytest.mark.parametrize("alphas", [{}, {"1.w3": 3}])
def test_the_pairs_of_all_experts_are_stacked_and_are_saved_so(tmp_path, alphas):
    adapter = load(tmp_path, EACH, target_modules="all-linear", lora_alpha=6, use_rslora=True, alpha_pattern=alphas)
    each = {name: (3 if alphas and name.endswith("1.w3") else 6) / 2**0.5 * b @ a for name, (a, b) in EACH.items()}
    expected = {
        stack: [np.concatenate([each[f"{MIXTURE}.experts.{i}.{part}"] for part in parts]) for i in range(3)]
        for stack, parts in ((GATE_UP, ["w1", "w3"]), (DOWN, ["w2"]))
    } | {ROUTER: each[f"{MIXTURE}.gate"]}
    assert changes(adapter).keys() == expected.keys()
    for name, change in changes(adapter).items():
        np.testing.assert_allclose(change, expected[name], atol=1e-7)
    adapter.save(tmp_path)
    assert Adapter.load(tmp_path).fingerprint() == adapter.fingerprint()


def test_the_pairs_of_some_experts_stay_apart_since_the_model_may_have_more(tmp_path):
    with pytest.warns(UserWarning, match=r"experts\.2\.w3, .*\.gate, whose"):
        adapter = load(tmp_path, EACH, target_modules=r".*experts\.[01]\.w\d")
    assert list(adapter.weights) == [f"{MIXTURE}.experts.{i}.w{j}" for i in (0, 1) for j in (1, 2, 3)]
    adapter.save(tmp_path)
    assert Adapter.load(tmp_path).fingerprint() == adapter.fingerprint()


def test_a_great_many_tensors_are_read_without_opening_their_file_for_each(tmp_path, monkeypatch):
    opened, real = [], tensors.safe_open
    monkeypatch.setattr(tensors, "safe_open", lambda *given: opened.append(given) or real(*given))
    pairs = files.pairs(files.of_each_expert(MIXTURE, 200, 4, 5))
    a, b = load(tmp_path, pairs, target_modules=["w1", "w2", "w3", "gate"]).weights[DOWN]
    assert (a[123].tolist(), b[123].tolist()) == tuple(x.tolist() for x in pairs[f"{MIXTURE}.experts.123.w2"])
    assert len(opened) == 1


def test_a_stack_is_known_by_the_depth_of_its_wrapper(tmp_path):
    outer = "model.layers.0.mlp.experts"
    both = files.pairs({outer: (4, 5)}, 6) | files.pairs({f"{outer}.base_layer": (10, 4)}, 12)

    def shapes(pairs, **settings):
        return {name: b.shape for name, (_, b) in load(tmp_path, pairs, **settings).weights.items()}

    expected = {DOWN: (3, 4, 2), GATE_UP: (3, 10, 4)}
    assert shapes(both, target_parameters=["gate_up_proj", "down_proj"], rank_pattern={"gate_up_proj": 4}) == expected
    assert shapes(both, target_modules=["w1", "w2", "w3"]) == expected
    assert shapes({outer: both[f"{outer}.base_layer"]}, target_parameters=[GATE_UP], r=4) == {GATE_UP: (3, 10, 4)}
    with pytest.warns(UserWarning, match=r"experts\.base_layer, whose"):
        assert shapes(both, target_parameters=["experts.down_proj"]) == {DOWN: (3, 4, 2)}
    with pytest.raises(CheckpointError, match="a rank of 4 for each expert"):
        shapes(both, target_parameters=["gate_up_proj", "down_proj"], r=4)


def test_a_base_models_revision_has_a_field_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "a@b").mkdir(parents=True)
    adapter = load(tmp_path / "first")
    for base, name, revision in (
        ("lab/tiny@refs/pr/1", "lab/tiny", "refs/pr/1"),
        *((x, x, None) for x in ("lab/tiny", "runs/a@b", "gs://bucket/a@b")),
    ):
        adapter.save("again", base_model=base)
        config = json.loads((tmp_path / "again" / "adapter_config.json").read_text())
        assert (config["base_model_name_or_path"], config.get("revision")) == (name, revision)
