import json

import pytest

from samesay.model import Adapter
from tests import families, tiny

SHORT = "--max-tokens=6", "--num-pages=64"
PNG = b"\x89PNG"


@pytest.mark.slow
def test_inspect_prints_and_saves_and_lets_no_control_character_through(run, engine, tmp_path, monkeypatch):
    [bell] = engine.tokenizer.encode_plainly("\a")
    command = "inspect", "Hi", "--seed=1", "--top-k=3", f"--logit-bias={bell}=50", *SHORT
    status, out, _ = run(*command, "--plot", tmp_path / "a.png", "--html", tmp_path / "a.html")
    assert (status, out.splitlines()[0], "\a" in out, "\x1b" in out) == (0, "\\x07" * 6, False, False)
    assert "tokens kept 301 301 3" in " ".join(out.split())
    assert (tmp_path / "a.png").read_bytes().startswith(PNG)
    assert (tmp_path / "a.html").read_text().startswith("<!DOCTYPE html>")
    assert json.loads(run(*command, "--json")[1])["reply"]["tokens"] == [bell] * 6
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert run(*command)[1].startswith("\x1b[")


@pytest.mark.slow
def test_probe_crosses_strategies_with_sweeps(run, tmp_path):
    command = (
        "probe",
        "Hi",
        "--seeds=3",
        "--strategy=top_k=1",
        "--strategy=sampled",
        "--sweep=temperature=0.5,2",
        *SHORT,
    )
    found = {x["strategy"]: len(x["counts"]) for x in map(json.loads, run(*command, "--json")[1].splitlines())}
    assert found == {
        f"{name},temperature={t}": count for name, count in (("top_k=1", 1), ("sampled", 3)) for t in (0.5, 2)
    }
    status, out, _ = run("probe", "Hi", "--seeds=3", *SHORT, "--plot", tmp_path / "a.png")
    assert (status, [line.split()[0] for line in out.splitlines()[:3]]) == (0, ["strategy", "greedy", "beam"])
    assert (tmp_path / "a.png").read_bytes().startswith(PNG)


def test_eval_compares_formats_on_a_task(run, tmp_path):
    (task := tmp_path / "q.csv").write_text("question,answer\nA,1\nB,1\nC,2\nD,1\n")
    command = "eval", "--task", task, "--config=unquantised", "--config=int8", "--strategy=greedy", "--style=plain"
    status, out, _ = run(*command, "--regex=1", "--plot", tmp_path / "a.png")
    rows = [line.split()[:7] for line in out.splitlines()[1:]]
    assert (status, rows) == (0, [[x, "plain", "greedy", "75.0%", "30.1%", "to", "95.4%"] for x in ("float32", "int8")])
    assert (tmp_path / "a.png").read_bytes().startswith(PNG)


def test_a_task_takes_an_adapter_by_hub_name_and_tells_its_configurations_apart(run, pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr(Adapter, "load", {"someone/lora": families.random_adapter(pretrained().model, rank=2)}.get)
    (task := tmp_path / "q.csv").write_text("question,answer\nA,1\n")
    command = "eval", "--task", task, "--config=int8", "--config=int8,dtype=bfloat16", "--adapter=someone/lora"
    status, out, _ = run(*command, "--strategy=greedy", "--style=plain", "--max-tokens=2", "--json")
    assert (status, [json.loads(line)["weights"] for line in out.splitlines()]) == (0, ["int8", "dtype=bfloat16, int8"])


@pytest.mark.parametrize("flag", ["--config=model=./absent", "--adapter=./absent"])
def test_a_task_with_a_mistyped_name_fails_before_anything_runs(run, tmp_path, flag):
    (task := tmp_path / "q.csv").write_text("question,answer\nA,1\n")
    status, out, err = run("eval", "--task", task, "--style=plain", "--config=unquantised", flag)
    assert (status, out, err) == (1, "", "samesay: error: there is no folder ./absent\n")


def test_explain_finds_the_model_in_the_files(run, tmp_path):
    for name, flag in (("a", "--seed=1"), ("b", "--seed=2")):
        (tmp_path / name).write_text(run("generate", "Hi", flag, "--json", *SHORT)[1])
    status, out, _ = run("explain", tmp_path / "a", tmp_path / "b", "--plot", tmp_path / "a.png", model=None)
    assert (status, out.startswith("The cause is the seed"), "it won by" in out) == (0, True, True)
    assert (tmp_path / "a.png").read_bytes().startswith(PNG)
    found = json.loads(run("explain", tmp_path / "a", tmp_path / "b", "--no-run", "--json", model=None)[1])
    assert (found["causes"], found["position"], found["sides"][0]["reproduced"]) == (["seed"], 0, None)


def test_chat_takes_a_calls_result_as_its_next_line(run, tmp_path):
    model = tiny.write(tmp_path, max_position_embeddings=512)
    (model / "chat_template.jinja").write_text(
        "{{ raise_exception('not a result') if messages[-1].content == '3' and messages[-1].role != 'tool' }}"
        "{{ tools }}{{ messages[-1] }}"
    )
    flags = '--tools=[{"name": "f"}]', "--tool-choice=f", "--tool-format=llama", "--max-tokens=90"
    status, out, err = run("chat", *flags, "--num-pages=64", "--seed=0", stdin="Hi\n3\n", model=model)
    assert (status, [json.loads(line)["name"] for line in out.splitlines()]) == (0, ["f", "f"])
    assert "type each call's result" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "Hi", "--html=a.png"], "must end in .html"),
        (["inspect", "Hi", "--plot=missing/a.png"], "cannot write"),
        (["probe", "Hi", "--strategy=warm"], "the strategy warm"),
        (["probe", "Hi", "--strategy=greedy", "--sweep=temperature=1,2"], "one setting twice"),
        (["generate", "Hi", "--choices=null"], "must be a JSON list"),
        (["probe", "Hi", "--sweep=top_p"], "--sweep needs"),
        (["eval", "notes.txt", "--temperature=0"], "--temperature does nothing without --task"),
        (["eval", "--task=q.csv", "--window=9"], "--window does nothing with --task"),
        (["generate", "Hi", "--json-schema=@missing.json"], "missing.json"),
        (["generate", "Hi", "--choices=a,b"], "must be a JSON list"),
    ],
    ids=str,
)
def test_bad_flags_are_refused_before_a_model_is_looked_for(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = run(*arguments, model=tmp_path / "none")
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
