"""Jobs on OpenAI's batch files."""

import json
import shutil
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from samesay import Sampling
from tests import tiny
from tests.cli.test_batch import FLAGS, lines_of, write_rows
from tests.cli.test_batch_tables import rows_of

HI = [{"role": "user", "content": "Hi"}]


def request(name, url="/v1/chat/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}}


REQUESTS = [
    request("chat", messages=HI, n=2, logprobs=True, seed=2**63 + 1, max_completion_tokens=4),
    request("texts", "/v1/completions", prompt=["a", "b"], logprobs=1),
    request("score", "/v1/completions", prompt=[[5], [5, 6, 7]], echo=True, max_tokens=0, logprobs=2),
    request("cut", messages=HI, response_format={"type": "json_object"}, max_tokens=1),
    request("other", "/v1/embeddings", input="a"),
    request("streamed", messages=HI, stream=True),
    request("unknown", messages=HI, audio={}),
    request(7, messages=HI),
    None,
]


@pytest.fixture
def batch(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("in.jsonl"), REQUESTS)
    return lambda out, *flags, **model: run("batch", "in.jsonl", out, *FLAGS, "--seed=3", *flags, **model)[::2]


def test_requests_get_responses_with_the_librarys_bits_and_resume_to_the_same_bytes(batch, engine, run):
    status, errors = batch(out := Path("out.jsonl"))
    lines = lines_of(out)
    assert (status, "9 rows, 6 failed" in errors, errors.count("asks for the model 'gpt-4o'")) == (3, True, 1)
    assert [line["custom_id"] for line in lines] == [x and x["custom_id"] for x in REQUESTS]
    assert [line["response"]["status_code"] for line in lines] == [200, 200, 200, 422, 404, 400, 400, 400, 400]
    causes = "cut short", "the url must be", "stream cannot", "audio is not", "custom_id must", "line 9: a row is"
    assert all(cause in line["error"]["message"] for cause, line in zip(causes, lines[3:], strict=True))
    assert ([line["error"] for line in lines[:3]], len({line["id"] for line in lines})) == ([None] * 3, 9)

    chat, texts, score = (line["response"]["body"] for line in lines[:3])
    replies = engine.generate([HI], Sampling(seed=2**63 + 1, n=2, max_tokens=4))
    assert [(x.message.content, [y.logprob for y in x.logprobs.content]) for x in ChatCompletion(**chat).choices] == [
        (reply.text, reply.logprobs) for reply in replies
    ]
    replies = engine.generate(["a", "b"], Sampling(seed=3, max_tokens=6))
    assert [x.logprobs.token_logprobs for x in Completion(**texts).choices] == [reply.logprobs for reply in replies]
    alone, scored = (choice["logprobs"] for choice in score["choices"])
    assert (alone["token_logprobs"], scored["token_logprobs"]) == ([None], [None, *engine.score([[5, 6, 7]])[0]])
    [after] = engine.generate([[5, 6]], Sampling(max_tokens=1, top_logprobs=2))
    assert list(scored["top_logprobs"][2].values())[:2] == list(after.top_logprobs[0].values())

    whole = out.read_bytes()
    out.write_bytes(whole[: whole.index(b'"custom_id": "texts"')])
    assert (batch(out)[1].splitlines()[-2:], out.read_bytes()) == (errors.splitlines()[-2:], whole)
    replayed = run("replay", out, "--id=texts", "--json", "--num-pages=64", model=None)[1]
    assert [json.loads(line)["logprobs"] for line in replayed.splitlines()] == [reply.logprobs for reply in replies]


def test_they_can_be_answered_in_a_table(batch):
    batch("out.jsonl")
    batch("out.parquet")
    samples = [sample for line in lines_of(Path("out.jsonl"))[:2] for sample in line["samples"]]
    rows = rows_of(Path("out.parquet"))
    assert [(x["id"], x["logprobs"]) for x in rows[:4]] == [(x["id"], x["logprobs"]) for x in samples]
    assert (len(rows), "echo has no column" in rows[4]["error"]) == (11, True)


def test_a_body_that_asks_for_text_is_free_of_the_jobs_schema(batch):
    rows = [request("a", messages=HI), request("b", messages=HI, response_format={"type": "text"})]
    write_rows(Path("in.jsonl"), rows)
    batch(out := Path("out.jsonl"), '--json-schema={"const": 1}')
    assert ["json_schema" in line["samples"][0]["record"]["sampling"] for line in lines_of(out)] == [True, False]


def test_a_body_overrides_the_flags_and_they_the_checkpoint(batch, folder):
    shutil.copytree(folder, model := Path("model"))
    tiny.write_json(model / "generation_config.json", {"temperature": 0.5, "top_k": 3, "top_p": 0.5})
    write_rows(Path("in.jsonl"), [request("a", messages=HI, top_p=0.9)])
    flags = "--temperature=1", "--top-p=0.7"
    batch("out.jsonl", *flags, model=model)
    used = lines_of(Path("out.jsonl"))[0]["samples"][0]["record"]["sampling"]
    assert [used[name] for name in ("top_p", "temperature", "top_k", "max_tokens")] == [0.9, 1, 3, 6]
    assert "temperature was 1.0 and is None" in batch("out.jsonl", flags[1], model=model)[1]
    tiny.write_json(model / "generation_config.json", {})
    assert "generation_config was" in batch("out.jsonl", *flags, model=model)[1]
    assert "--chat does nothing" in batch("other.jsonl", "--chat")[1]
