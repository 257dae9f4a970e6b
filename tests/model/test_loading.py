import re

import ml_dtypes
import numpy as np
import pytest

import samesay
from samesay import CheckpointError, InputError
from samesay.model import load
from tests import oracle, tiny

EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"
MIXTRAL = {"model_type": "mixtral", "architectures": None}


def test_the_fingerprint_follows_content_not_files(tmp_path, pretrained):
    fingerprint = pretrained().fingerprint
    assert load(tiny.write(tmp_path / "sharded", shards=3)).fingerprint == fingerprint
    weights = tiny.weights()
    weights[UP][-1, -1] = np.nextafter(weights[UP][-1, -1], 9)
    assert load(tiny.write(tmp_path / "nudged", weights)).fingerprint != fingerprint
    assert load(tiny.write(tmp_path / "config", rope_theta=500.0)).fingerprint != fingerprint


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_default_dtype_is_the_checkpoints(tmp_path, dtype):
    model = load(tiny.write(tmp_path, {name: x.astype(dtype) for name, x in tiny.weights().items()})).model
    assert model.embedding.matrix.arrays[0].dtype == model.dtype == np.dtype(dtype)
    assert model.empty_cache(1).layers[0].dtype.itemsize == np.dtype(dtype).itemsize


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "both, differing"])
def test_tied_embeddings_however_they_are_stored(tmp_path, stored):
    weights = tiny.weights()
    if stored != "both, differing":
        weights[HEAD] = weights[EMBEDDING]
    left_out = {"embedding": HEAD, "head": EMBEDDING}.get(stored)
    folder = tiny.write(tmp_path, {k: v for k, v in weights.items() if k != left_out}, tie_word_embeddings=True)
    assert load(folder).model.config.tied == (stored != "both, differing")
    tokens = tiny.tokens(12)
    with samesay.load(folder) as engine:
        np.testing.assert_allclose(engine.score([tokens])[0], oracle.scores(weights, tiny.CONFIG, tokens), atol=1e-4)


def test_every_spelling_of_rope_scaling_is_read_alike(tmp_path, pretrained):
    spellings = [
        {"rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_theta": 5.0, "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000}},
    ]
    for spelling in spellings:
        frequencies = load(tiny.write(tmp_path, **spelling)).model.config.rope.frequencies
        assert frequencies == tuple(x / 4 for x in pretrained().model.config.rope.frequencies)


def test_end_tokens_are_the_tokenizers_and_those_of_the_first_file_that_names_any(tmp_path):
    tiny.write(tmp_path, eos_token_id=[7, 8])
    for generation, named in (({"eos_token_id": [9, 8]}, (8, 9)), ({"eos_token_id": None}, (7, 8))):
        tiny.write_json(tmp_path / "generation_config.json", generation)
        assert load(tmp_path).end_tokens == (tiny.END, *named)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "architecture 'bert' is not supported"),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic' is not supported"),
        ({"rope_parameters": {"rope_type": "novel"}}, "RoPE scaling 'novel' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with 'hqq'"),
        ({"hidden_size": "72"}, "hidden_size must be a positive integer, but is '72'"),
        ({"num_key_value_heads": 4}, "6 attention heads cannot share 4"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id"),
        ({"num_hidden_layers": 10**9}, "config.json: num_hidden_layers is 1000000000, but can be at most 1024"),
        ({"head_dim": 2**32}, "config.json: head_dim is 4294967296, but can be at most 4096"),
        ({"head_dim": None, "hidden_size": 6 << 24}, "config.json: head_dim is 16777216"),
        ({"max_position_embeddings": 10**400}, "config.json: max_position_embeddings is 1000"),
        ({"rms_norm_eps": 10**400}, "config.json: rms_norm_eps is 1000"),
        ({"rope_scaling": {"unknown": 10**400}}, "config.json: unknown is 1000"),
        ({"rope_theta": 1}, "rope_theta must be above 1"),
        ({"model_type": "gpt2", "architectures": None, "n_layer": 10**9}, "n_layer is 1000000000"),
        (MIXTRAL | {"num_local_experts": 10**9}, "num_local_experts is 1000000000"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"intermediate_size": 99}, "down_proj.weight has shape (72, 100), but the config implies (72, 99)"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        load(tiny.write(tmp_path, tiny.weights(), **changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop(UP), f"lacks the tensor {UP}"),
        (lambda w: w.pop(HEAD), f"lacks the tensor {HEAD}"),
        (lambda w: w.update({UP: w[UP].T.copy()}), f"{UP} has shape (72, 100)"),
        (lambda w: w.update({UP: w[UP].astype(np.int8)}), f"{UP} is I8"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, change, message):
    change(weights := tiny.weights())
    with pytest.raises(CheckpointError, match=re.escape(message)):
        load(tiny.write(tmp_path, weights))


def test_tensors_that_the_config_does_not_use_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match=r"no use for 9 tensors, such as model\.layers\.1\."):
        load(tiny.write(tmp_path, tiny.weights(), num_hidden_layers=1))


@pytest.mark.parametrize(
    "name", ["model-1.safetensors", "model.safetensors.index.json", "config.json", "tokenizer.json"]
)
@pytest.mark.parametrize("kept", [None, 0, 0.01, 0.99])
def test_a_file_that_is_missing_or_cut_short_is_named(tmp_path, name, kept):
    path = tiny.write(tmp_path, shards=3) / name
    if kept is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(CheckpointError, match=re.escape(name)):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_saved_on_windows_load(tmp_path, pretrained, encoding):
    for path in tiny.write(tmp_path).glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    loaded = load(tmp_path)
    assert (loaded.fingerprint, loaded.tokenizer.fingerprint) == (
        pretrained().fingerprint,
        pretrained().tokenizer.fingerprint,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"dtype": "wide"}, "dtype is 'wide'"),
        ({"quant": "int3"}, "quant is 'int3'"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_bad_arguments_are_refused(folder, options, message):
    with pytest.raises(InputError, match=message):
        load(folder, **options)


def test_paths_that_hold_no_model_are_refused(folder):
    with pytest.raises(CheckpointError, match="there is no folder"):
        load(folder / "absent")
    with pytest.raises(CheckpointError, match="is a file"):
        load(folder / "config.json")
