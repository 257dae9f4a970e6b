import dataclasses
import json
import math
import os
import re
import subprocess
import sys

import pytest

import samesay
from samesay import Sampling
from samesay.cli import flags
from tests import tiny

HI = [{"role": "user", "content": "Hi"}]
SEEDED = Sampling(temperature=0.7, seed=7, max_tokens=12)
FLAGS = ["--temperature", "0.7", "--seed", "7", "--max-tokens", "12"]


def test_every_setting_has_a_flag():
    assert list(flags._SAMPLING) == [
        x.name for x in dataclasses.fields(Sampling) if x.name not in ("processors", "guard")
    ]


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        (["Hi"], HI),
        (["-"], HI),
        (["Hi", "--raw"], "Hi"),
        (["Hi", "--system", "Be brief"], [{"role": "system", "content": "Be brief"}, *HI]),
        ([json.dumps(HI), "--messages"], HI),
        (["[4, 5]", "--tokens"], [4, 5]),
    ],
)
def test_generate_prints_the_librarys_reply(run, engine, arguments, prompt):
    status, out, err = run("generate", *arguments, *FLAGS, stdin="Hi")
    assert (status, out) == (0, engine.generate([prompt], SEEDED)[0].text + "\n")
    assert "Compiling" in err


def test_json_holds_the_librarys_bits(run, start):
    _, out, _ = run("generate", "Hi", *FLAGS, "--json", "--n", 2, "--top-logprobs", 2, "--quant", "int8")
    replies = start(quant="int8").generate([HI], dataclasses.replace(SEEDED, n=2, top_logprobs=2))
    for line, reply in zip(out.splitlines(), replies, strict=True):
        assert json.loads(line).items() >= json.loads(json.dumps(dataclasses.asdict(reply))).items()


@pytest.mark.slow
def test_flags_for_drafts_meshes_biases_beams_and_choosing(run, engine, folder):
    biased = engine.generate([HI], dataclasses.replace(SEEDED, logit_bias={70: 3, 9: -math.inf}))[0].text + "\n"
    drafting = ["--draft", folder, "--draft-quant", "int4", "--draft-tokens", 2]
    assert run("generate", "Hi", *FLAGS, "--logit-bias", "70=3,9=-inf", *drafting)[:2] == (0, biased)
    assert (
        run("generate", "Hi", "--beams", 3, "--max-tokens", 5)[1][:-1]
        == engine.generate([HI], Sampling(beams=3, max_tokens=5))[0].text
    )
    samples = engine.generate([HI], dataclasses.replace(SEEDED, n=4))
    assert run("generate", "Hi", *FLAGS, "--n", 4, "--best")[1] == samesay.best_of(samples).text + "\n"
    assert (
        run("generate", "Hi", *FLAGS, "--n", 4, "--vote", "[a-z]")[1]
        == samesay.vote(samples, "[a-z]").reply.text + "\n"
    )
    out = run("generate", "Hi", *FLAGS, "--json", "--mesh", 2, "--no-invariant")[1]
    assert json.loads(out)["record"]["setup"]["mesh"] == 2
    assert run("replay", "-", "--json", stdin=out, model=None)[:2] == (0, out)


def test_a_drawn_seed_is_shown_and_gives_the_reply_again(run):
    _, out, err = run("generate", "Hi", "--max-tokens", 9)
    assert run("generate", "Hi", "--max-tokens", 9, *re.search(r"--seed \d+", err).group().split())[1] == out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_replay_finds_its_model_and_format_from_the_file(run, tmp_path, encoding):
    out = run("generate", "Hi", *FLAGS, "--json", "--quant", "int8")[1] + run("generate", "Ho", *FLAGS, "--json")[1]
    (tmp_path / "replies").write_text(out + "\n", encoding, newline="\r\n")
    assert run("replay", tmp_path / "replies", "--json", model=None)[:2] == (0, out)


def test_replay_goes_on_past_a_record_that_fails(run, engine):
    [reply] = engine.generate([HI], SEEDED)
    status, out, err = run("replay", "-", stdin=json.dumps([reply.record | {"sample": 1}, reply.record], indent=2))
    assert (status, out) == (1, reply.text + "\n")
    assert "error: record 1: the reply's tokens or logprob bits are not the recorded ones" in err


def test_chat_keeps_its_history_reuses_the_cache_and_can_start_again(run, engine):
    question = {"role": "user", "content": "Tell me a long story, please"}
    status, out, err = run(
        "chat", *FLAGS, "--stats", stdin=f"{question['content']}\n\n/help\nHi\n/reset\nHi\n/exit\nunread\n"
    )
    [first] = engine.generate([[question]], SEEDED)
    later = engine.generate([[question, {"role": "assistant", "content": first.text}, *HI], HI], SEEDED)
    assert (status, out) == (0, "".join(reply.text + "\n" for reply in (first, *later)))
    cold, warm, _ = map(int, re.findall(r"\[(\d+) of", err))
    assert (cold, warm >= 32) == (0, True)


def test_chat_survives_a_turn_that_is_too_long(run, engine):
    status, out, err = run("chat", *FLAGS, stdin="x" * 300 + "\nHi\n")
    assert (status, out) == (1, engine.generate([HI], SEEDED)[0].text + "\n")
    assert "leaves no room" in err


def test_only_chat_starts_from_the_checkpoints_settings(run, tmp_path, engine):
    suggested = {"temperature": 0.1, "top_k": 2, "repetition_penalty": 1.2, "no_repeat_ngram_size": 3}
    tiny.write_json(tiny.write(tmp_path) / "generation_config.json", suggested)
    plain, narrow = engine.generate([HI, HI], [SEEDED, dataclasses.replace(SEEDED, top_k=2, repetition_penalty=1.2)])
    assert plain.text != narrow.text
    _, out, err = run("chat", *FLAGS, stdin="Hi\n", model=tmp_path)
    assert out == narrow.text + "\n"
    assert "warning: the checkpoint suggests no_repeat_ngram_size=3" in err
    assert run("generate", "Hi", *FLAGS, model=tmp_path)[1] == plain.text + "\n"


@pytest.mark.slow
def test_check_holds_in_new_processes_and_on_other_thread_counts(run):
    status, out, _ = run("check", "--dtype", "bfloat16")
    assert (status, out.splitlines()[-1]) == (0, "20 of 20 cases held.")
    assert re.search(r"in a new process +held", out)
    assert re.search(r"on \d threads?, not \d+ +held", out)


@pytest.mark.slow
def test_check_replays_the_longer_prompt_of_an_int4_cache_in_a_new_process(run):
    assert re.search(r"in a new process +held", run("check", "--kv-quant", "int4")[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "required: prompt"),
        (["generate", ""], "empty"),
        (["generate", "Hi", "--mesh", "5"], "from 1 to 4"),
        (["generate", "Hi", "--best"], "need --n"),
        (["generate", "Hi", "--draft-tokens", "2"], "does nothing without a draft"),
        (["generate", "Hi", "--logit-bias", "5"], "invalid biases value"),
        (["generate", "Hi", "--temp", "1"], "unrecognized arguments"),
        (["generate", "Hi", "--temperature", "nan"], "temperature must be"),
        (["generate", "Hi", "--top-k", "many"], "invalid int"),
        (["generate", "Hi", "--top-logprobs", "2"], "needs --json"),
        (["generate", "Hi", "--raw", "--system", "x"], "not allowed"),
        (["generate", "Hi", "--model", "./absent"], "no folder ./absent"),
        (["generate", "Hi", "--quant", "int5"], "quant is 'int5'"),
        (["generate", "Hi", "--tokens"], "needs integers"),
        (["generate", "999", "--tokens"], "token id 999 is out of range"),
        (["generate", "Hi", "--messages"], "valid JSON"),
        (["generate", "[" * 20_000, "--messages"], "--messages is nested too deeply"),
        (["generate", "Hi", "--tools", "[" * 20_000], "nested too deeply"),
        (["generate", "x" * 300], "no room"),
        (["replay", "absent.json"], "cannot read absent.json"),
        (["replay", "-"], "no record"),
        (["check", "--seed", "-1"], "seed"),
    ],
)
def test_bad_input_is_one_line_and_a_failing_status(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status > 0, out) == (True, "")
    [line] = err.splitlines()
    assert line.startswith("samesay: error: ")
    assert message in line


@pytest.mark.slow
def test_a_reader_that_goes_away_causes_no_traceback(folder):
    command = [sys.executable, "-m", "samesay", "generate", "Hi", "--model", folder, "--seed", "1"]
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, timeout=120)
    os.close(writer)
    assert done.returncode == 141
    assert "Error" not in done.stderr


@pytest.mark.slow
def test_a_full_disk_is_one_line(folder):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "samesay", "generate", "Hi", "--model", folder, "--seed", "1", "--n", "2"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, timeout=120)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "samesay: error: [Errno 28] No space left on device")
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_command_starts_before_jax_is_imported():
    program = (
        "import samesay.__main__, sys\n"
        "print('jax' in sys.modules, [name for name in samesay.__all__ if not hasattr(samesay, name)])"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False []\n"
