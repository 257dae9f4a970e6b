import contextlib
import datetime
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
from samesay.lab import Training, finetune, finetuning
from samesay.lab.examples import read_examples
from samesay.lab.runs import Run
from samesay.model import Adapter, Tokenizer
from samesay.model.files.folder import Files
from samesay.model.text.chat import Template
from samesay.quant import Matrix
from samesay.quant.double import DoubleQuantised
from samesay.serving.outputs.records import Origin
from tests import tiny
from tests.kernels.helpers import normal, packed

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Q1", "A1", "Q2", "A2"], strict=True)
]
ROWS = [
    {"messages": [{"role": "user", "content": f"{i}?"}, {"role": "assistant", "content": "the cab"}]} for i in range(10)
]
TRAINING = Training(rank=2, learning_rate=0.03, epochs=2, batch_size=2, accumulation=2, save_every=2, dropout=0.05)


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@pytest.fixture
def counted(folder, tmp_path):
    """The text of the tokens that count, in each example."""

    def counted(rows, most=64, source=folder):
        tokenizer = Tokenizer.read(Files(source, None))
        examples = read_examples(write_rows(tmp_path / "data.jsonl", rows), tokenizer, most, datetime.datetime.now())
        return [tokenizer.decode(np.array(x.tokens)[x.counted].tolist()) for x in examples]

    return counted


def test_only_answers_count_and_every_token_of_a_text_does_once(counted, folder, tmp_path, caplog):
    assert counted([{"messages": CHAT}, {"Prompt": "Q: ", "completion": "A", "id": 1}]) == ["A1</s>A2</s>", "A</s>"]
    assert counted([{"text": "0123456"}], most=4) == ["012", "345", "6</s>"]
    assert not caplog.text
    assert counted([{"messages": CHAT}, {"prompt": "x" * 30, "completion": "A"}], most=22) == ["A"]
    assert "2 examples are over max_length=22" in caplog.text

    forgetful = shutil.copytree(folder, tmp_path / "forgetful")
    (forgetful / "chat_template.jinja").write_text(
        tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else '.' }}")
    )
    assert counted([{"messages": CHAT}], source=forgetful) == ["A1</s>", "A2</s>"]


@pytest.mark.parametrize("forgets", [False, True])
def test_the_work_on_a_chat_grows_as_its_length_does(counted, folder, tmp_path, monkeypatch, forgets):
    source, rendered, render = shutil.copytree(folder, tmp_path / "model"), [], Template.render
    content = "{{ m.content if loop.last or m.role == 'user' else '.' }}" if forgets else "{{ m.content }}"
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", content))
    monkeypatch.setattr(Template, "render", lambda self, *x, **y: rendered.append(len(x[0])) or render(self, *x, **y))
    texts = counted([{"messages": CHAT * 50}], 64 if forgets else 4000, source)
    assert texts == (["A1</s>", "A2</s>"] if forgets else ["A1</s>A2</s>" * 50])
    assert sum(rendered) < 12 * 200  # rendering every start of the chat would take 30,000 messages


def test_a_template_that_numbers_its_turns_still_has_only_its_answers_counted(counted, folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "numbering")
    numbered = tiny.TEMPLATE.replace("[{{ m.role }}]", "{{ '#' * loop.index if m.role == 'user' }}[{{ m.role }}]")
    (source / "chat_template.jinja").write_text(numbered)
    assert counted([{"messages": CHAT * 2}], 200, source) == ["A1</s>A2</s>" * 2]


def test_messages_are_read_as_when_they_are_served(counted):
    typed = [x | {"role": x["role"].title(), "content": [{"type": "text", "text": x["content"]}]} for x in CHAT]
    assert counted([{"messages": typed}]) == counted([{"messages": CHAT}])


@pytest.mark.parametrize(("row", "ends"), [({}, 2), ({"allow_control_tokens": True}, 4)])
def test_a_control_tokens_name_is_text_unless_the_row_asks(folder, tmp_path, row, ends):
    path = write_rows(tmp_path / "data.jsonl", [{"messages": [x | {"content": "</s>"} for x in CHAT[:2]], **row}])
    [example] = read_examples(path, Tokenizer.read(Files(folder, None)), 64, datetime.datetime.now())
    assert example.tokens.count(tiny.END) == ends


def test_a_row_may_have_arguments_for_the_template(counted, folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "signing")
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ sign }}"))
    assert counted([{"messages": CHAT[:2], "template_args": {"sign": "!"}}], source=source) == ["A1!</s>"]
    with pytest.raises(InputError, match="line 1: template_args is for a chat"):
        counted([{"text": "a", "template_args": {"sign": "!"}}], source=source)


def test_an_answer_may_follow_calls_that_have_no_content(counted):
    calling = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    [text] = counted([{"messages": [CHAT[0], calling, CHAT[1]]}], most=200)
    assert text.startswith("<tool_call>")
    assert text.endswith("</tool_call></s>A1</s>")


def test_a_template_that_moves_the_system_message_is_trained_as_it_is_served(folder, tmp_path):
    moving = shutil.copytree(folder, tmp_path / "moving")
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
    )
    (moving / "chat_template.jinja").write_text(template + "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}")
    tokenizer, data = Tokenizer.read(Files(moving, None)), [{"messages": [{"role": "system", "content": "S "}, *CHAT]}]
    examples = read_examples(write_rows(tmp_path / "data.jsonl", data), tokenizer, 64, datetime.datetime.now())
    assert [tokenizer.decode(x.tokens) for x in examples] == ["[S Q1]A1</s>", "[Q1]A1</s>[S Q2]A2</s>"]
    assert [x.counted[-4:] for x in examples] == [[False, True, True, True]] * 2
    assert [sum(x.counted) for x in examples] == [3, 3]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (None, 'a row has "text"'),
        ({"prompt": "Q"}, 'a row has "text"'),
        ({"text": 5}, "text must be text"),
        ({"messages": CHAT[:1]}, "the chat has no answer"),
        ({"messages": [{"role": "user"}]}, "the content of message 0"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(counted, row, message):
    with pytest.raises(InputError, match=f"line 2: {message}"):
        counted([{"text": "fine"}, row])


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
    data, out, drawn = write_rows(tmp_path / "data.jsonl", ROWS), tmp_path / "out", finetuning._Trainer._drawn
    seen, longer = [], write_rows(tmp_path / "held.jsonl", [{"messages": ROWS[0]["messages"] * 3}])

    def watched(trainer, step):
        assert {
            type(x) for x in jax.tree.leaves(trainer._model.blocks, is_leaf=finetuning.is_matrix) if x.shape[1:]
        } == {DoubleQuantised}
        if len(seen) == 3:
            seen.append([])
            raise KeyboardInterrupt
        seen.append(drawn(trainer, step))
        return seen[-1]

    monkeypatch.setattr(finetuning._Trainer, "_drawn", watched)
    monkeypatch.setattr(finetuning, "new_seed", iter(range(9)).__next__)
    with pytest.raises(KeyboardInterrupt):
        finetune(folder, data, out, TRAINING, quant="nf4")
    assert not (out / "adapter_config.json").exists()
    resumed = finetune(folder, data, out, TRAINING, quant="nf4", held_out=longer)
    assert seen[2] == seen[4]  # it went on from the checkpoint after two steps
    tokens = [example.tokens for step in seen[:2] + seen[4:] for example in step]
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
