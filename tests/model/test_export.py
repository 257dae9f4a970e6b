"""Exports, read back by samesay and by safetensors. tests/real opens them in transformers."""

import dataclasses
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import samesay
from samesay import CheckpointError, InputError
from samesay.cli.main import main
from samesay.model import Adapter, adapt, export, load, merge, save, with_weights
from samesay.model import families as registry
from samesay.model.checkpoints.exports import conversion, exact
from samesay.model.layers import Norm
from tests import families, tiny
from tests.kernels.helpers import assert_same_bits
from tests.model import test_destinations

mount = test_destinations.mount
IMAGES = {"text_config": families.CONFIGS["gemma3_text"] | {"eos_token_id": 5}, "eos_token_id": [1, 7]}


def tensors_in(folder):
    return {name: x for path in folder.glob("model*.safetensors") for name, x in load_file(path).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    assert_same_bits(actual, expected)


def assert_loads_as(folder, expected):
    again = load(folder)
    assert_same_bits(again.model, expected.model)
    assert (again.fingerprint, again.recipe) == (expected.fingerprint, expected.recipe)
    assert (again.model.dtype, again.end_tokens) == (expected.model.dtype, expected.end_tokens)
    for name in ("fingerprint", "chat_fingerprint"):
        assert getattr(again.tokenizer, name) == getattr(expected.tokenizer, name)
    return again


def changed(loaded):
    """The model with every weight scaled, so that its vectors use all of a float32's bits."""
    rng = np.random.RandomState(0)
    return with_weights(loaded, jax.tree.map(lambda x: np.asarray(x, "f") * np.float32(rng.rand()), loaded.model))


def test_an_export_has_the_tensors_and_the_files_that_were_loaded(pretrained, folder, tmp_path):
    written = export(pretrained(), out := tmp_path / "new" / "[out]")
    assert_same_tensors(tensors_in(out), tiny.weights())
    assert sorted(os.listdir(out)) == sorted(os.listdir(folder))
    assert config_in(out) == tiny.CONFIG | {"dtype": "float32", "torch_dtype": "float32"}
    assert written == ("float", "float32", None, sum(path.stat().st_size for path in out.iterdir()))
    assert os.listdir(out.parent) == [out.name]
    assert_loads_as(out, pretrained())


def test_the_small_files_go_along_though_the_source_is_gone_and_the_config_describes_the_export(tmp_path):
    source = tiny.write(tmp_path / "source", tiny.weights(), tie_word_embeddings=True, torch_dtype="float16")
    small = {"chat_template.jinja": "{{ messages[0].content }}é", "generation_config.json": '{"eos_token_id": 9}'}
    for name, text in small.items():
        (source / name).write_text(text, "utf-8")
    loaded = load(source)  # whose head is its own, whatever the config says
    shutil.rmtree(source)
    export(loaded, out := tmp_path / "out")
    assert {name: (out / name).read_text("utf-8") for name in small} == small
    assert (config_in(out)["tie_word_embeddings"], config_in(out)["torch_dtype"]) == (False, "float32")
    assert assert_loads_as(out, loaded).end_tokens == (1, 9)


def test_shards_keep_to_their_size_unless_one_tensor_is_larger(pretrained, tmp_path):
    export(pretrained(), tmp_path, shard_gb=70e-6)
    shards = {path.name: load_file(path) for path in sorted(tmp_path.glob("*.safetensors"))}
    sizes = [(sum(x.nbytes for x in shard.values()), len(shard)) for shard in shards.values()]
    assert {(size <= 70_000, count == 1) for size, count in sizes} - {(True, True)} == {(True, False), (False, True)}
    assert list(shards) == [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    assert json.loads((tmp_path / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": sum(size for size, _ in sizes)},
        "weight_map": {tensor: name for name, shard in shards.items() for tensor in shard},
    }
    assert_same_tensors(tensors_in(tmp_path), tiny.weights())


def test_a_vector_has_the_models_type_unless_that_would_round_it(tmp_path):
    weights = {name: x.astype("bfloat16") for name, x in tiny.weights().items()}
    weights["model.norm.weight"] = tiny.weights()["model.norm.weight"]
    export(loaded := load(tiny.write(tmp_path / "source", weights)), out := tmp_path / "out")
    assert_same_tensors(tensors_in(out), weights)
    assert config_in(out)["dtype"] == "bfloat16"
    assert_loads_as(out, loaded)


@pytest.mark.slow
def test_only_one_parameter_is_on_the_host_at_a_time(tmp_path, monkeypatch):
    loaded, plain_rows = load(tiny.write(tmp_path / "source", num_hidden_layers=24)), conversion.plain_rows
    export(loaded, tmp_path / "compiled")
    monkeypatch.setattr(conversion, "plain_rows", lambda x: list(map(np.array, plain_rows(x))))  # which are traced
    tracemalloc.start()
    try:
        size = export(loaded, tmp_path / "out").size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 301 * 72 * 4 < peak < size / 4


def test_a_full_disk_leaves_nothing(pretrained, tmp_path):
    export(pretrained(), tmp_path / "compiled")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"could not write .*out: File too large$"):
            export(pretrained(), tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["compiled"]


@pytest.mark.parametrize("renames", [True, False])
def test_half_an_export_is_not_a_model_and_one_that_is_stopped_leaves_nothing(pretrained, mount, monkeypatch, renames):
    def stop(*_):
        assert len(list(out.parent.rglob("model.safetensors"))) == 1
        assert (list(out.parent.rglob("config.json")), out.exists()) == ([], not renames)
        raise KeyboardInterrupt

    out = mount(99 if renames else 0) / "out"
    with monkeypatch.context() as patch:
        patch.setattr(exact.Writer, "finish", stop)
        with pytest.raises(KeyboardInterrupt):
            export(pretrained(), out)
    assert os.listdir(out.parent) == []
    export(pretrained(), out)
    assert_same_tensors(tensors_in(out), tiny.weights())


@pytest.mark.long
def test_a_kill_leaves_no_folder_and_the_next_export_names_what_it_did_leave(pretrained, folder, tmp_path, caplog):
    program = f"""if True:
        import os, samesay
        from samesay.model.checkpoints.exports import exact
        exact.Writer.finish = lambda *_: os.kill(os.getpid(), {int(signal.SIGKILL)})
        samesay.model.export(samesay.model.load({str(folder)!r}), {str(tmp_path / "out")!r})
    """
    assert subprocess.run([sys.executable, "-c", program], timeout=300, check=False).returncode == -signal.SIGKILL
    [left] = tmp_path.iterdir()
    assert left.name.startswith(".out.unfinished-")
    export(pretrained(), tmp_path / "out")
    assert f"{left} is from another write" in caplog.text


def test_a_folder_that_is_there_or_appears_meanwhile_is_not_harmed(pretrained, tmp_path, monkeypatch):
    def take(*_):
        out.mkdir()
        (out / "config.json").write_text("mine")

    out = tmp_path / "out"
    monkeypatch.setattr(exact.Writer, "finish", take)
    with pytest.raises(CheckpointError, match="so the model is in"):
        export(pretrained(), out)
    with pytest.raises(InputError, match="already exists"):
        export(pretrained(), out)
    assert {path.name: path.read_text() for path in out.iterdir()} == {"config.json": "mine"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"folder": None}, "must be a folder or a gs:// URL, but is None"),
        ({"folder": "s3://bucket/out"}, "only gs:// URLs"),
        ({"layout": "awq"}, "layout must be widened or gptq, but is 'awq'"),
        ({"layout": "gptq"}, "the model is not quantised"),
        ({"layout": "gptq", "adapter": "any"}, "cannot be merged into the gptq layout"),
        ({"merge": False}, "no adapter is given"),
        ({"merge": "no"}, "merge must be True or False"),
        ({"adapter": {}}, "adapter must be an Adapter"),
        ({"adapter": Adapter({"x": (np.ones((1, 1)),) * 2}, (("x", 1),)), "merge": False}, "the adapter changes x"),
        ({"shard_gb": 0}, "shard_gb must be a finite number above 0"),
        ({"loaded": "a name"}, r"with_weights\(loaded, params\), not 'a name'"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(pretrained, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        export(**{"loaded": pretrained(), "folder": tmp_path / "new" / "out"} | arguments)
    assert os.listdir(tmp_path) == []


def test_weights_that_were_donated_are_refused(folder, tmp_path):
    (loaded := load(folder)).model.norm.weight.get_value().delete()
    with pytest.raises(InputError, match="donated or deleted"):
        export(loaded, tmp_path)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.slow if name in families.UNLIKE_LLAMA else pytest.mark.long)
        for name in families.CONFIGS
    ],
)
def test_each_family_leaves_as_it_came_and_comes_back_changed_with_every_bit(tmp_path, family):
    loaded = load(source := families.write(tmp_path / "source", family))
    export(loaded, tmp_path / "same")
    # A norm that is stored less 1 has already lost its last bits, when the 1 was added.
    shifted = {name for slot in jax.tree.leaves(loaded.model.blank()) if slot.offset for name in slot.tensors}
    expected = {name: x + 1 - 1 if name in shifted else x for name, x in tensors_in(source).items()}
    assert_same_tensors(tensors_in(tmp_path / "same"), expected)
    export(trained := changed(loaded), tmp_path / "trained")
    assert_loads_as(tmp_path / "trained", trained)
    assert [(tmp_path / x / exact.FOLDER).exists() for x in ("same", "trained")] == [False, bool(shifted)]


@pytest.mark.slow
def test_gemma_with_images_leaves_as_its_language_model_under_the_same_fingerprint(tmp_path, caplog):
    source = families.write(tmp_path / "source", "gemma3_text")
    plain = tensors_in(source)
    whole = {f"language_model.{name}": x for name, x in plain.items()} | {"vision_tower.x": np.ones(3, "f")}
    tiny.save_file(whole, source / "model.safetensors")
    tiny.write_json(source / "config.json", IMAGES | {"model_type": "gemma3"})
    loaded = load(source)
    adapter = families.random_adapter(loaded.model, rank=1, targets=["q_proj"])
    export(loaded, out := tmp_path / "out", adapter=adapter, merge=False)
    assert (tensors_in(out).keys(), config_in(out)["model_type"]) == (plain.keys(), "gemma3_text")
    assert "the language model alone" in caplog.text
    again = assert_loads_as(out, loaded)
    export(again, twice := tmp_path / "twice", adapter=adapter, merge=False)
    assert config_in(twice) == config_in(out)
    new = families.random_adapter(again.model, rank=1, targets=["q_proj"])
    for own in (Adapter.load(out), Adapter.load(twice), new):
        assert list(own.weights) == [f"model.layers.{i}.self_attn.q_proj" for i in range(2)] != list(adapter.weights)


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    return samesay.model.register


@pytest.mark.slow
def test_a_registered_family_gets_its_own_names_back_even_through_a_saved_checkpoint(tmp_path, register, caplog):
    class Mine(registry.llama.Llama):
        @staticmethod
        def tensor_name(stored):
            return f"model.{stored.removeprefix('trunk.')}" if "head" not in stored else stored

    register("mine", Mine)
    weights = {name.replace("model.", "trunk."): x for name, x in tiny.weights().items()}
    loaded = load(tiny.write(tmp_path / "source", weights, model_type="mine", auto_map={"AutoConfig": "mine.Mine"}))
    save(loaded, tmp_path / "saved")
    export(load(tmp_path / "saved"), out := tmp_path / "out")
    assert_same_tensors(tensors_in(out), weights)
    assert sorted(os.listdir(out)) == sorted(os.listdir(tmp_path / "source"))
    assert "auto_map names Python files" in caplog.text
    assert_loads_as(out, loaded)

    older = dataclasses.replace(loaded, companions={"config.json": loaded.companions["config.json"]})
    with pytest.raises(InputError, match=r"name for model\..* is not known: this family reads .* as model\.model\."):
        export(older, tmp_path / "other")


@pytest.mark.slow
def test_a_tensor_that_two_layers_read_is_written_once_while_their_copies_agree(tmp_path, register):
    class Sharing(registry.llama.Llama):
        def __init__(self, config):
            super().__init__(config)
            self.norm = Norm("model.layers.0.input_layernorm", config.hidden, config.norm_epsilon)

    register("llama", Sharing)
    weights = {name: x for name, x in tiny.weights().items() if name != "model.norm.weight"}
    export(loaded := load(tiny.write(tmp_path / "source", weights)), tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), weights)
    with pytest.raises(InputError, match=r"share model\.layers\.0\.input_layernorm\.weight, but their copies"):
        export(changed(loaded), tmp_path / "other")
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


@pytest.mark.parametrize(
    ("devices", "invariant", "quant"),
    [
        pytest.param(3, True, None, marks=pytest.mark.slow),
        pytest.param(2, False, None, marks=pytest.mark.long),
        pytest.param(4, True, "int4", marks=pytest.mark.long),
        pytest.param(2, False, "nf4", marks=pytest.mark.long),
    ],
)
def test_a_mesh_writes_the_bytes_that_one_device_does(pretrained, folder, tmp_path, devices, invariant, quant):
    mesh = jax.make_mesh((devices,), ("model",))
    export(load(folder, quant=quant, mesh=mesh, invariant=invariant), tmp_path / "mesh")
    export(pretrained(quant=quant), tmp_path / "one")
    sharded, single = (
        {path.relative_to(out): path.read_bytes() for path in out.rglob("*.*")}
        for out in (tmp_path / "mesh", tmp_path / "one")
    )
    assert (sharded == single, len(single)) == (True, 6 if quant else 4)


@pytest.mark.parametrize(
    ("dtype", "devices"),
    [
        pytest.param(None, None, marks=pytest.mark.slow),
        pytest.param("bfloat16", None, marks=pytest.mark.long),
        pytest.param(None, 2, marks=pytest.mark.long),
    ],
)
def test_a_merged_export_has_the_bits_that_merge_gives(pretrained, folder, tmp_path, dtype, devices):
    loaded = load(folder, dtype=dtype, mesh=devices and jax.make_mesh((devices,), ("model",)))
    adapter = families.random_adapter(pretrained().model, rank=2, targets=["k_proj", "down_proj"])
    assert export(loaded, tmp_path, adapter=adapter).adapter == "merged"
    assert load(tmp_path).fingerprint == with_weights(loaded, merge(loaded.model, adapter)).fingerprint
    assert load(tmp_path).fingerprint != loaded.fingerprint
    with pytest.raises(InputError, match="export the plain model, and pass adapter="):
        export(dataclasses.replace(loaded, model=adapt(loaded.model, adapter)), tmp_path / "other")


def test_the_command_puts_an_adapter_beside_the_weights_and_says_so(pretrained, folder, tmp_path, capsys):
    adapter, out = families.random_adapter(pretrained().model, rank=2, targets=["q_proj"]), tmp_path / "out"
    adapter.save(tmp_path / "adapter")
    command = ["export", str(folder), str(out), f"--adapter={tmp_path / 'adapter'}", "--no-merge", "--shard-gb=3e-4"]
    assert main(command) == 0
    assert capsys.readouterr().err == f"Wrote {out}: 1 MB, in float32, with the adapter beside it\n"
    assert (Adapter.load(out).fingerprint(), len(list(out.glob("model-*")))) == (adapter.fingerprint(), 2)
    assert_same_tensors(tensors_in(out), tiny.weights())
    assert main(["export", str(tmp_path / "absent"), str(out)]) == 2  # before the model is looked for
    assert "already exists" in capsys.readouterr().err
