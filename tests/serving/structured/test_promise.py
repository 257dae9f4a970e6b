"""Structured replies are the same in any batch, under any drafter, and from the library, gRPC and the commands."""

import csv
import json
import random
from pathlib import Path

import pytest

from samesay import Sampling
from samesay.serving.outputs.records import Record
from samesay.serving.speculative.lookup import Lookup
from tests import tiny
from tests.cli.conftest import run  # noqa: F401
from tests.schemas import SCHEMAS
from tests.serving.outputs.test_upgrades import as_version_1
from tests.serving.server.conftest import refusal, serve, served  # noqa: F401
from tests.serving.speculative.test_speculation import Scripted
from tests.serving.structured.helpers import ADD, HI, MARKERS, NOW, THING

THOUGHT = {"thinking_markers": MARKERS, "thinking_budget": 5}
CONSTRAINTS = [
    {"json_schema": THING},
    {"regex": " ?[a-c]{9},none"},
    {"choices": ["yes", "no, é"]},
    {"grammar": 'start: ("x" | "y")~5'},
    {"tools": [ADD, NOW], "tool_choice": "add", "tool_format": "mistral"},
    {"json_schema": THING, **THOUGHT},
]
FORMATS = [
    *({"tools": [ADD], "tool_choice": "add", "tool_format": name} for name in ("llama", "qwen3-coder", "gemma4")),
    {"tools": [ADD], "tool_choice": "add", "tool_format": "harmony", "thinking_budget": 3},
    {"choices": ["the", "that"], "leading_space": True},
]
PROMPT = "Hi <think>"


def workload(rng):
    for _ in range(24):
        constraint = rng.choice(
            [*CONSTRAINTS, {}, {}, THOUGHT, {"tools": [ADD]}, {"json_schema": rng.choice([*SCHEMAS.values()])}]
        )
        settings = rng.choice([{}, {"temperature": 0}, {"top_p": 0.8}, {"mirostat_tau": 4}, {"frequency_penalty": 1}])
        settings |= rng.choice([{}, {}, {"kv_budget": 33}]) | {
            "n": rng.choice([1, 2]),
            "max_tokens": rng.randint(9, 70),
        }
        yield "x" * rng.choice([1, 15, 40]) + PROMPT, Sampling(seed=rng.getrandbits(64), **constraint, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "limits"),
    [
        pytest.param(None, {"overlap": True, "num_pages": 12, "max_step_tokens": 16}, marks=pytest.mark.long),
        pytest.param("scripted", {"draft_tokens": 8, "max_step_tokens": 64, "max_batch": 4}, marks=pytest.mark.long),
        *(
            pytest.param(
                name,
                {"draft_tokens": 3, "num_pages": 12, "max_step_tokens": 16, "overlap": True},
                marks=pytest.mark.slow if name == "scripted" else pytest.mark.long,
            )
            for name in ("scripted", "int4", "ngram")
        ),
    ],
    ids=str,
)
def test_a_mixed_batch_gives_each_its_solo_reply(start, engine, pretrained, drafter, limits):
    prompts, settings = map(list, zip(*workload(random.Random(str((drafter, limits)))), strict=True))
    expected = [reply for request in zip(prompts, settings, strict=True) for reply in engine.generate(*request)]
    assert {reply.finish_reason for reply in expected} == {"stop", "length"}
    drafters = {"scripted": lambda: Scripted(expected, 0.2), "int4": lambda: pretrained(quant="int4"), "ngram": Lookup}
    crowded = start(draft=drafter and drafters[drafter](), **limits)
    assert crowded.generate(prompts, settings) == expected
    stats = crowded.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens if drafter else stats.overlaps > 0
    assert stats.preemptions > 0 or "num_pages" not in limits


@pytest.mark.slow
def test_calls_in_other_formats_are_the_same_in_a_batch_under_drafts(start, engine):
    settings = [Sampling(seed=seed, max_tokens=200, **x) for seed, x in enumerate(FORMATS)]
    expected = [engine.generate(["Hi"], sampling)[0] for sampling in settings]
    assert [(x.finish_reason, len(x.tool_calls)) for x in expected] == [("stop", 1)] * 4 + [("stop", 0)]
    crowded = start(draft=Scripted(expected, 0.2), draft_tokens=3, num_pages=24, max_step_tokens=16, overlap=True)
    assert crowded.generate(["Hi"] * len(settings), settings) == expected
    assert crowded.stats().accepted_tokens > 0


def test_what_a_constraint_forces_is_drafted(start, engine):
    sampling, drafted = Sampling(seed=0, choices=["0123456789"]), start(draft=Lookup(), draft_tokens=4)
    assert drafted.generate(["Hi"], sampling) == engine.generate(["Hi"], sampling)
    assert drafted.stats().accepted_tokens >= 6


@pytest.mark.slow
def test_grpc_gives_the_librarys_replies(served, engine):  # noqa: F811
    for constraint in [*CONSTRAINTS, {"thinking_markers": ()}, FORMATS[2], FORMATS[-1]]:
        [expected] = engine.generate([PROMPT], sampling := Sampling(seed=1, max_tokens=90, **constraint))
        chunks = list(served.client.stream(PROMPT, sampling))
        assert served.client.generate([PROMPT], sampling) == [expected] == [chunks[-1].reply]
        assert "".join(chunk.reasoning for chunk in chunks) == expected.reasoning
        chat, brief = (
            [*HI, expected.message, {"role": "tool", "content": "3", "tool_call_id": "x"}],
            Sampling(seed=0, max_tokens=2),
        )
        assert served.client.generate([chat], brief) == engine.generate([chat], brief)
    code, message = refusal(served.client.generate, ["Hi"], Sampling(json_schema={"type": "thing"}))
    assert (code, "thing" in message) == ("INVALID_ARGUMENT", True)


def as_cell(value):
    return value if isinstance(value, str) else json.dumps(value)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_batch_file_gives_them_too(run, engine, tmp_path, suffix):  # noqa: F811
    rows, source = (
        [{"prompt": PROMPT, **constraint} for constraint in [*CONSTRAINTS, {"regex": "("}]],
        tmp_path / f"in.{suffix}",
    )
    with source.open("w", newline="") as file:
        if suffix == "csv":
            writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
            writer.writeheader()
            writer.writerows({name: as_cell(value) for name, value in row.items()} for row in rows)
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
    out = tmp_path / "out.jsonl"
    assert run("batch", source, out, "--seed=1", "--max-tokens=90", "--num-pages=64")[0] == 3
    *lines, failed = map(json.loads, out.read_text().splitlines())
    expected = engine.generate([PROMPT] * len(CONSTRAINTS), [Sampling(seed=1, max_tokens=90, **x) for x in CONSTRAINTS])
    for line, reply in zip(lines, expected, strict=True):
        assert (line["record"], line["text"], line.get("reasoning", "")) == (reply.record, reply.text, reply.reasoning)
        assert line.get("tool_calls", []) == list(map(vars, reply.tool_calls))
    assert "regex cannot be used" in failed["error"]


@pytest.mark.slow
@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=lambda constraint: "+".join(constraint))
def test_and_so_does_the_command_line(run, engine, tmp_path, constraint):  # noqa: F811
    flags = ["--raw", "--seed=1", "--max-tokens=90", "--num-pages=64"]
    for name, value in constraint.items():
        (path := tmp_path / name).write_text(as_cell(value), "utf-8-sig")
        in_file = name in ("json_schema", "tools", "grammar")
        flags += [
            f"--{name.replace('_', '-')}",
            *(value if value is MARKERS else [f"@{path}" if in_file else as_cell(value)]),
        ]
    [reply] = engine.generate([PROMPT], Sampling(seed=1, max_tokens=90, **constraint))
    status, out, err = run("generate", PROMPT, *flags)
    assert (status, out) == (0, "".join([reply.text, *(json.dumps(vars(call)) for call in reply.tool_calls), "\n"]))
    assert reply.reasoning in err
    assert json.loads(saved := run("generate", PROMPT, *flags, "--json")[1])["record"] == reply.record
    assert run("replay", "-", stdin=saved)[:2] == (0, out)


def test_structured_records_of_version_1_still_open_whole_and_give_their_tokens(engine):
    for line in (Path(tiny.__file__).parent / "fixtures" / "steered-v1.jsonl").read_text().splitlines():
        stored = json.loads(line)
        upgraded = as_version_1(Record.from_json(stored["record"]).to_json())
        kept = {"tool_format": "mistral-old"} if stored["record"]["sampling"].get("tool_format") == "mistral" else {}
        assert upgraded["sampling"].pop("leading_space", False) is False
        assert upgraded == stored["record"] | {"sampling": stored["record"]["sampling"] | kept}
        with pytest.warns(UserWarning, match="no bits to check"):
            assert engine.replay(stored["record"] | {"outcome": None}).tokens == stored["tokens"]
