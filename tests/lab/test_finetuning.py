import contextlib
import errno
import fcntl
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import samesay
from samesay import InputError
from samesay.cli.main import main
from samesay.kernels.gpu import Gpu
from samesay.kernels.panels import Panels
from samesay.lab import Training, finetune, finetuning, losses
from samesay.lab.packing import Shape
from samesay.lab.runs import Run
from samesay.model import Adapter
from samesay.model.parameters import is_matrix
from samesay.quant import Matrix
from samesay.quant.double import DoubleQuantised
from samesay.serving.outputs.records import Origin
from tests.compiling import compilations
from tests.kernels.helpers import normal, packed
from tests.lab.training_data import write_rows

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = [
    {"messages": [{"role": "user", "content": f"{i}?"}, {"role": "assistant", "content": "the cab"}]} for i in range(10)
]
TRAINING = Training(rank=2, learning_rate=0.03, epochs=2, batch_size=2, accumulation=2, save_every=2, dropout=0.05)


@pytest.mark.parametrize(("name", "value"), [("alpha", 0), ("alpha", "8"), ("targets", []), ("targets", 5)])
def test_a_bad_setting_is_refused_before_any_work(name, value):
    with pytest.raises(InputError, match=f"{name} must"):
        Training(**{name: value})


def test_settings_that_mean_the_same_are_one_run_and_can_be_stored():
    odd = Training(alpha=np.float32(8), targets={"v_proj", "q_proj"})
    assert json.dumps(vars(odd)) == json.dumps(vars(Training(alpha=8, targets=["v_proj", "q_proj"])))


@pytest.mark.parametrize("layout", [Panels(), Gpu.layout], ids=["cpu", "gpu"])
def test_quantising_the_scales_saves_nearly_half_of_their_room_and_hardly_moves_a_weight(layout):
    values = normal(128, 1024) * np.logspace(-1, 0, 128, dtype=np.float32)[:, None]
    single = packed(values, "nf4", layout=layout)
    double = jax.jit(DoubleQuantised.of)(single)
    assert 8 * sum(x.nbytes for x in double.arrays) / values.size == pytest.approx(4.126, abs=1e-3)
    errors = [np.linalg.norm(jax.jit(lambda x: x.take(np.arange(128)))(plain(x)) - values) for x in (single, double)]
    assert errors[0] != errors[1] < 1.02 * errors[0]


def plain(matrix):
    return Matrix.from_rows(matrix.form, matrix.to_rows(), matrix.shape[1])


@pytest.mark.slow
def test_qlora_learns_and_a_run_that_is_stopped_resumes_to_the_same_bytes(folder, tmp_path, monkeypatch):
    data, out = write_rows(tmp_path / "data.jsonl", ROWS), tmp_path / "out"
    pack, add = finetuning.packed, losses.add_gradient
    seen, longer = [], write_rows(tmp_path / "held.jsonl", [{"messages": ROWS[0]["messages"] * 3}])

    def watched(examples, shape):
        seen.append(examples)
        if len(seen) == 4:
            raise KeyboardInterrupt
        return pack(examples, shape)

    def checked(sums, model, *others):
        assert {type(x) for x in jax.tree.leaves(model.blocks, is_leaf=is_matrix) if x.shape[1:]} == {DoubleQuantised}
        return add(sums, model, *others)

    monkeypatch.setattr(finetuning, "packed", watched)
    monkeypatch.setattr(losses, "add_gradient", checked)
    monkeypatch.setattr(finetuning, "new_seed", iter(range(9)).__next__)
    with pytest.raises(KeyboardInterrupt):
        finetune(folder, data, out, TRAINING, quant="nf4")
    assert not (out / "adapter_config.json").exists()
    resumed = finetune(folder, data, out, TRAINING, quant="nf4", held_out=longer)
    assert seen[2] == seen[4]  # it went on from the checkpoint after two steps
    tokens = [example.tokens for step in seen[:2] + seen[4:7] for example in step]
    assert (len(tokens), sorted(tokens[:10]) == sorted(tokens[10:]), tokens[:10] != tokens[10:]) == (20, True, True)
    assert resumed.loss_after < 0.7 * resumed.loss_before

    finetune(folder, data, tmp_path / "whole", Training(**vars(TRAINING) | {"seed": resumed.seed}), quant="nf4")
    assert len({(x / "adapter_model.safetensors").read_bytes() for x in (out, tmp_path / "whole")}) == 1
    with pytest.raises(InputError, match=r"another run: .*quant was nf4 and is None"):
        finetune(folder, data, out, TRAINING)


def test_a_folder_of_another_run_or_of_the_users_is_left_alone(folder, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", ROWS)
    with pytest.raises(InputError, match="holds no run to resume"):
        finetune(folder, data, tmp_path)
    with pytest.raises(InputError, match="another run: rank was 1 and is 16"):
        finetune(folder, data, shutil.copytree(FIXTURES / "run-v1", tmp_path / "run"))

    shutil.rmtree(tmp_path / "run" / "checkpoints")
    (tmp_path / "run" / "adapter_model.safetensors").unlink()
    with contextlib.closing(Run(tmp_path / "run", {})) as run:  # it has nothing to lose, so another may take its place
        assert run.earlier == {}


@pytest.mark.parametrize("fixture", ["run-v1", "run-v2"])
def test_a_run_of_any_format_knows_its_own_weights_from_others(pretrained, tmp_path, fixture):
    def check(loaded):
        with contextlib.closing(Run(out, {})) as run:
            run.recognise(origin := Origin.of(loaded, None))
            run.check({"model": origin.model})

    out = shutil.copytree(FIXTURES / fixture, tmp_path / "run")
    check(samesay.model.load(FIXTURES / "checkpoint-v1"))
    with pytest.raises(InputError, match="another run: weights was"):
        check(pretrained(quant="int4"))


def test_two_runs_cannot_share_a_folder_and_one_that_cannot_be_locked_warns(tmp_path, monkeypatch, caplog):
    with contextlib.closing(Run(tmp_path, {})), pytest.raises(InputError, match="another run is writing"):
        Run(tmp_path, {})

    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    Run(tmp_path, {}).close()
    assert "cannot be locked" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["run-v1", "run-v2"])
def test_a_run_of_any_format_resumes_from_the_command_line(tmp_path, capsys, fixture):
    out, data = shutil.copytree(FIXTURES / fixture, tmp_path / "run"), str(write_rows(tmp_path / "data.jsonl", ROWS))
    flags = [
        f"--model={FIXTURES / 'checkpoint-v1'}",
        "--rank=1",
        "--targets=q_proj",
        "--steps=2",
        "--learning-rate=0.1",
    ]
    assert main(["finetune", data, str(out), *flags, "--held-out", data]) == 0
    printed = capsys.readouterr()
    assert ("1/2" in printed.err, "0/2" in printed.err, "Held-out loss" in printed.out) == (True, False, True)
    [(ours, stored)] = zip(
        Adapter.load(out).weights.values(), Adapter.load(FIXTURES / fixture).weights.values(), strict=True
    )
    np.testing.assert_allclose(ours[1], stored[1], atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [None, Shape(1, 60, 3)], ids=["a pass a step", "several"])
def test_a_run_that_began_on_padded_batches_goes_on_packed_to_the_same_adapter(tmp_path, monkeypatch, shape):
    """The fixture has the first of four steps, and the adapter with which the padded run ended."""
    stored, passes, add = FIXTURES / "run-v2-padded", [], losses.add_gradient
    out = shutil.copytree(stored, tmp_path / "run", ignore=shutil.ignore_patterns("adapter_*"))
    monkeypatch.setattr(losses, "add_gradient", lambda *x: passes.append(x[3].segments) or add(*x))
    if shape:
        monkeypatch.setattr(finetuning, "choose_shape", lambda *_: shape)
    sizes = {"rank": 1, "epochs": 2, "batch_size": 3, "accumulation": 2}
    training = Training(**sizes, targets=["q_proj", "down_proj"], learning_rate=0.03)
    trained = finetune(FIXTURES / "checkpoint-v1", stored / "data.jsonl", out, training)
    in_a_row = [len(set(row) - {-1}) for segments in passes for row in segments.tolist()]
    assert (trained.steps, sum(in_a_row), max(in_a_row) > 2, len(passes) > 3) == (4, 14, True, bool(shape))
    for ours, theirs in zip(*(jax.tree.leaves(Adapter.load(x)) for x in (out, stored)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.long
def test_qlora_on_a_mesh_compiles_once_and_resumes_to_the_same_bytes(folder, tmp_path, monkeypatch):
    data, save, compiled = FIXTURES / "run-v2-padded/data.jsonl", Run.save, []
    flags = f"--model={folder} --mesh=2x2 --quant=nf4 --targets=v_proj --rank=1 --steps=3 --save-every=1 --seed=1"
    flags += " --batch-size=1 --accumulation=5"  # so that a step has several passes

    def train(out, last):
        def stopping(run, step, state):
            assert len(jax.tree.leaves(state)[0].devices()) == 4
            compiled.append(sum("/compile/" in event for event in events))  # Orbax has events too
            save(run, step, state)
            if step == last:
                raise KeyboardInterrupt

        monkeypatch.setattr(Run, "save", stopping)
        with compilations() as events:
            return main(["finetune", str(data), str(tmp_path / out), *flags.split()])

    assert (train("whole", None), train("parts", 1), train("parts", None)) == (0, 130, 0)
    assert (len(compiled), 0 < compiled[0] == compiled[2]) == (6, True)
    assert len({(tmp_path / x / "adapter_model.safetensors").read_bytes() for x in ("whole", "parts")}) == 1
    assert all(b.any() for _, b in Adapter.load(tmp_path / "whole").weights.values())


@pytest.mark.long
def test_the_held_out_loss_has_the_same_bits_in_any_batch_and_on_any_mesh(folder, tmp_path, caplog):
    data, mesh = FIXTURES / "run-v2-padded/data.jsonl", jax.make_mesh((2, 2), ("data", "model"))
    plain, spread = (
        finetune(folder, data, tmp_path / str(size), Training(steps=1, batch_size=size), held_out=data, mesh=own)
        for size, own in ((8, None), (1, mesh))
    )
    assert plain.loss_before == spread.loss_before != spread.loss_after
    assert "some of the 2 replicas are idle" in caplog.text
    assert {len(x.devices()) for x in jax.tree.leaves(spread.adapter)} == {1}


def test_a_mesh_that_cannot_train_is_refused_before_any_work(tmp_path):
    for mesh, message in [(jax.make_mesh((2,), ("model",)), "as --mesh 2x1 does"), (2, "mesh must be a")]:
        with pytest.raises(InputError, match=message):
            finetune(FIXTURES / "checkpoint-v1", tmp_path / "absent.jsonl", tmp_path / "out", mesh=mesh)
