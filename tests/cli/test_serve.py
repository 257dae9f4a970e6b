"""`samesay serve` as a process of its own."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import openai
import pytest

import samesay
from samesay import Sampling
from samesay.cli.serve import read_tokens
from scripts.benchmarks import load
from tests import tiny
from tests.serving.server.conftest import eventually

DOCS = Path(__file__).parents[2] / "docs"
SMALL = ["--max-context=96", "--max-step-tokens=64"]


@pytest.mark.parametrize(
    ("flags", "token", "message"),
    [
        (["--tls-cert", "c"], None, "both a certificate and its key"),
        ([], "", "a token must be"),
        (["--http-port", 65536], None, "http_port must be an integer from 0 to 65535"),
        (["--token-file", "absent"], None, "cannot read absent"),
        (["--port", 0, "--record-log", "absent/log"], None, "cannot write the record log"),
        (["--coordinator", "nowhere", "--process", "0/2"], None, "--coordinator must be like"),
        (["--distributed", "--coordinator", "nowhere", "--process", "0/2"], None, "not allowed with"),
    ],
)
def test_bad_flags_are_one_line(run, monkeypatch, flags, token, message):
    if token is not None:
        monkeypatch.setenv("SAMESAY_TOKEN", token)
    status, _, errors = run("serve", *flags)
    assert (status, errors.count("\n"), message in errors) == (2, 1, True)


@pytest.mark.parametrize(
    "saved",
    [
        b"one\ntwo",
        b"\xef\xbb\xbfone\r\n\r\n  two \t\r\n\r\n",
        "one\r\ntwo\r\n".encode("utf-16"),
        b"one\rtwo\r",
        b"\xef\xbb\xbfone\n\xef\xbb\xbftwo\n",
        b"# Ann's\none\n#revoked\ntwo\n",
    ],
)
def test_a_token_file_holds_one_a_line_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "tokens").write_bytes(saved)
    assert read_tokens(str(path)) == ("one", "two")


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "holds no token"),
        (b"\xef\xbb\xbf\r\n#s3cret\r\n", "holds no token"),
        (b"one\n\ns3cret # Ann's\n", "line 3 of"),
    ],
)
def test_a_bad_token_file_is_refused_and_no_token_is_shown(run, tmp_path, saved, message):
    (path := tmp_path / "tokens").write_bytes(saved)
    status, _, errors = run("serve", "--token-file", path)
    assert (status, errors.count("\n"), message in errors, "s3cret" in errors) == (2, 1, True, False)


@pytest.mark.slow
@pytest.mark.parametrize("requests", [300, pytest.param(2000, marks=pytest.mark.long)])
def test_under_load_every_reply_is_its_solo_run_and_sigterm_drains(folder, start, monkeypatch, requests):
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    work, engine = load.errands(requests, 300, 0, distinct=requests // 10, troubled=True), start(max_context=96)
    with load.server("--model", folder, *SMALL, "--num-pages=16") as server:
        load.run(server, work)
        eventually(lambda: not any(server.metrics()[name] for name in ("used_pages", "running", "waiting")))
        assert server.metrics()["preemptions_total"] > 0
        before, _, after = server.log.read_text().partition("Serving on")
        assert ("XLA compilation" in before, after.count("\n")) == (True, 1), after

        with samesay.Client(server.address) as client:
            chunks = client.stream([5], sampling := Sampling(seed=1, n=32, max_tokens=90, ignore_eos=True))
            next(chunks)
            server.process.send_signal(signal.SIGTERM)
            drained = sorted((chunk.reply for chunk in chunks if chunk.reply), key=lambda reply: reply.sample)
        assert server.process.wait(60) == 0
    assert drained == engine.generate([[5]], sampling)

    for door in load.DOORS:
        outcomes = {(errand.manner, errand.code) for errand in work if errand.door == door} - {("late", "OK")}
        troubles = {("cancelled", "CANCELLED"), ("late", "DEADLINE_EXCEEDED"), ("invalid", "INVALID_ARGUMENT")}
        assert outcomes == {("whole", "OK"), ("streamed", "OK"), *troubles}
    solo = {key: engine.generate([key[0]], key[1])[0] for key in {(x.prompt, x.sampling) for x in work}}
    assert all(x.result == load.Result.of(solo[x.prompt, x.sampling]) for x in work if x.code == "OK")


@pytest.mark.slow
def test_the_manuals_examples_work_and_grpcurl_needs_only_reflection(folder, engine):
    assert shutil.which("grpcurl"), "this test needs grpcurl on PATH; .ci/run shows how to get it"
    page, names = (DOCS / "serving.md").read_text().replace("\\\n", ""), {}
    with load.server("--model", folder, "--no-warm-up", "--served-model-name=smol") as server:
        commands = [x.replace("127.0.0.1:50051", server.address) for x in re.findall(r"^grpcurl .*", page, re.M)]
        listed, whole, streamed, health = (subprocess.check_output(shlex.split(x), text=True) for x in commands)
        exec(re.search(r"```py\n(.*?)```", page, re.S)[1].replace("127.0.0.1:50051", server.address), {})
        for example in re.findall(r"```py\n(.*?)```", (DOCS / "http.md").read_text(), re.S):
            exec(example.replace("http://127.0.0.1:8000/v1", server.url), names)
    [reply] = engine.generate([[{"role": "user", "content": "Why is the sky blue?"}]], Sampling(seed=7, max_tokens=32))
    assert "samesay.v1.Inference.GetModelInfo" in listed
    assert json.loads(json.loads(whole)["completions"][0]["record"]) == reply.record
    assert '"finish_reason"' in streamed
    assert json.loads(health) == {"status": "SERVING"}


@pytest.fixture
def two_hosts(monkeypatch):
    """The flags of each of two processes on loopback."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with socket.create_server(("127.0.0.1", 0)) as free:
        return [[f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--process={rank}/2"] for rank in (0, 1)]


def statuses(command, each_ones_flags):
    processes = [subprocess.Popen([*command, *own]) for own in each_ones_flags]
    try:
        return [process.wait(200) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.long
def test_on_two_hosts_the_first_serves_and_the_other_follows(folder, two_hosts):
    flags = ["--model", folder, "--max-context=64", "--max-step-tokens=16", "--max-batch=4"]
    prompts, sampling = (
        [tiny.tokens(9) * 3, "the cab", tiny.tokens(5) * 2000],
        Sampling(seed=1, n=2, max_tokens=20, truncate=True),
    )
    biased = Sampling(seed=1, max_tokens=3, stop_tokens=[7] * 4096, stop=["😀" * 1000] * 4)  # it travels in parts
    with subprocess.Popen([sys.executable, "-m", "samesay", "serve", *map(str, flags), *two_hosts[1]]) as follower:
        try:
            with load.server(*flags, *two_hosts[0]) as server, samesay.Client(server.address) as client:
                for _ in client.stream([5], Sampling(n=50, max_tokens=60, ignore_eos=True)):
                    break
                served = client.generate(prompts, sampling), client.generate("a", biased), client.score(prompts[0])
                with openai.OpenAI(base_url=server.url, api_key="none") as http:
                    [echo] = http.completions.create(
                        model=str(folder), prompt=prompts[0], echo=True, max_tokens=0, logprobs=2
                    ).choices
                assert [echo.logprobs.token_logprobs[1:]] == served[2]
                eventually(lambda: not server.metrics()["used_pages"])
                assert server.metrics()["generated_tokens_total"] < 50 * 60
                for process in (follower, server.process):
                    os.kill(process.pid, signal.SIGTERM)
                assert (server.process.wait(60), follower.wait(60)) == (0, 0), server.log.read_text()
        finally:
            follower.kill()
    with samesay.load(folder, mesh=jax.make_mesh((2,), ("model",)), max_context=64) as engine:
        assert served == (engine.generate(prompts, sampling), engine.generate("a", biased), engine.score(prompts[0]))


@pytest.mark.slow
def test_on_two_hosts_both_keep_each_tokens_prefixes_apart(folder, two_hosts, tmp_path):
    """A follower that shared pages which the leader does not would run other steps than it."""
    (path := tmp_path / "tokens").write_text("ann\nbob\n")
    flags = ["--model", folder, "--max-context=64", "--max-batch=4", "--no-warm-up", "--token-file", path]
    prompt, sampling, cached, replies = tiny.tokens(40), Sampling(seed=1, max_tokens=3), [], []
    with subprocess.Popen([sys.executable, "-m", "samesay", "serve", *map(str, flags), *two_hosts[1]]) as follower:
        try:
            with load.server(*flags, *two_hosts[0]) as server:
                for token, scores in (("ann", True), ("bob", False), ("ann", False), ("bob", False)):
                    with samesay.Client(server.address, token=token, timeout=100) as client:
                        replies += client.score([prompt]) if scores else client.generate([prompt], sampling)
                    cached.append(server.metrics()["cached_tokens_total"])
        finally:
            follower.kill()
    assert cached == [0, 0, 32, 64]
    assert replies[1] == replies[2] == replies[3]


@pytest.mark.slow
def test_if_the_first_host_refuses_the_other_does_not_wait_for_it(folder, two_hosts, tmp_path):
    command = [sys.executable, "-m", "samesay", "batch", tmp_path / "absent.txt", tmp_path / "out", "--mesh=2"]
    assert statuses([*command, "--model", folder], two_hosts) == [2, 2]


@pytest.mark.long
@pytest.mark.parametrize("mesh", [[], ["--mesh=2"]])
def test_two_hosts_share_out_a_batch_jobs_rows_or_its_saved_model(run, pretrained, two_hosts, tmp_path, mesh):
    (source := tmp_path / "in.txt").write_text("a\nb\nthe\ncab\nab\n")
    samesay.model.save(pretrained(), saved := tmp_path / "saved")
    flags = ["--seed=1", "--max-tokens=4", *SMALL, *mesh]
    command = [sys.executable, "-m", "samesay", "batch", source, tmp_path / "out.jsonl", "--model", saved, *flags]
    assert statuses(command, two_hosts) == [0, 0]
    outputs = sorted(tmp_path.glob("out*.jsonl"))
    assert [x.name for x in outputs] == (["out.jsonl"] if mesh else ["out.0-of-2.jsonl", "out.1-of-2.jsonl"])
    assert run("batch", source, tmp_path / "one", *flags, model=saved)[0] == 0
    assert subprocess.check_output(["sort", "-s", "-t:", "-k2,2n", *outputs]) == (tmp_path / "one").read_bytes()
