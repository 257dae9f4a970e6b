"""Prompts that are far too long, or nested far too deeply."""

import functools
import itertools
import json

import pytest

from samesay import CheckpointError, InputError, Sampling
from samesay.cache.spec import Spec
from samesay.lab import explain
from samesay.model import Tokenizer
from samesay.model.files.folder import Files
from samesay.model.text import encoding
from samesay.serving.config import EngineConfig
from samesay.serving.inputs.processor import InputProcessor
from samesay.serving.inputs.prompts import as_prompts
from samesay.serving.outputs.records import Record
from samesay.serving.structured.state import GrammarCompiler
from tests import tiny

HUGE = "the cab, " * 900_000
FITTED = Sampling(seed=0, max_tokens=20, truncate=True)
DEEP_TEXT = "[" * 20_000 + "]" * 20_000
DEEP = functools.reduce(lambda inner, _: [inner], range(20_000), [])


@pytest.fixture
def inputs(folder):
    tokenizer = Tokenizer.read(Files(folder, None))
    compiler = GrammarCompiler(tokenizer, 301, [tiny.END])
    return InputProcessor(
        tokenizer, 301, [tiny.END], EngineConfig().resolve(256, 64, (Spec(),)), lambda: 0, compiler, (2, 8)
    )


@pytest.fixture
def tokenised(inputs, monkeypatch):
    """The length of each text that reaches the tokenizer."""
    monkeypatch.setattr(encoding, "PART", 4096)
    lengths, encode = [], inputs.tokenizer._inner.encode
    monkeypatch.setattr(inputs.tokenizer._inner, "encode", lambda x, **y: lengths.append(len(x)) or encode(x, **y))
    return lengths


def chat(*texts):
    return [{"role": role, "content": x} for role, x in zip(itertools.cycle(["user", "assistant"]), texts)]


@pytest.mark.parametrize("prompt", [HUGE, chat(HUGE)], ids=["text", "chat"])
def test_a_huge_prompt_is_refused_after_its_first_part(inputs, tokenised, prompt):
    with pytest.raises(InputError, match=r"has about \d{7} tokens, which leaves no room"):
        inputs.request(prompt, Sampling())
    with pytest.raises(InputError, match=r"has about \d{7} tokens, but the context holds 256"):
        inputs.tokens_to_score(prompt, None)
    assert sum(tokenised) < 20_000


@pytest.mark.parametrize(
    ("prompt", "shorter"),
    [(HUGE, HUGE[-900:]), (chat(HUGE, "a", "b", "c", "d"), chat(HUGE[-900:], "a", "b", "c", "d"))],
    ids=["text", "chat"],
)
def test_truncation_tokenises_little_more_than_it_keeps(inputs, tokenised, prompt, shorter):
    request, expected = inputs.request(prompt, FITTED), inputs.request(shorter, FITTED)
    assert (request.tokens, request.chat) == (expected.tokens, expected.chat)
    assert request.dropped == pytest.approx(5 * 900_000, rel=0.01)
    assert sum(tokenised) < 20_000


def test_a_huge_chat_of_names_is_tokenised_no_further_either(inputs, tokenised, monkeypatch):
    encode = inputs.tokenizer._encode_aliased
    monkeypatch.setattr(inputs.tokenizer, "_encode_aliased", lambda x: tokenised.append(len(x)) or encode(x))
    with pytest.raises(InputError, match=r"has about \d{6} tokens, which leaves no room"):
        inputs.request(chat("</s> " * 100_000), Sampling())
    assert 0 < sum(tokenised) < 20_000


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]


NESTED = {
    "a prompt": lambda inputs: inputs.request(DEEP, None),
    "prompts": lambda _: as_prompts({"a": DEEP}),
    "a message": lambda inputs: inputs.tokenizer.encode_chat([{"role": "user", "content": DEEP}]),
    "arguments": lambda inputs: inputs.request(calling({"a": DEEP}), None),
    "arguments as text": lambda inputs: inputs.request(calling(DEEP_TEXT), None),
    "a chat's tools": lambda inputs: inputs.tokenizer.encode_chat(chat("a"), tools=DEEP),
    "tools": lambda _: Sampling(tools=DEEP),
    "a tool as text": lambda _: Sampling(tools=[DEEP_TEXT]),
    "a schema": lambda _: Sampling(json_schema={"const": DEEP}),
    "a schema as text": lambda _: Sampling(json_schema=DEEP_TEXT),
    "a record": lambda _: Record.from_json({"version": 1, "sampling": DEEP}),
    "a record as text": lambda _: Record.from_json(DEEP_TEXT),
    "a record to explain": lambda _: explain(DEEP_TEXT, DEEP_TEXT),
}


@pytest.mark.parametrize("what", NESTED)
def test_deep_nesting_is_refused_with_its_limit(inputs, what):
    with pytest.raises(InputError, match="nested too deeply: the limit is 128 levels"):
        NESTED[what](inputs)


def test_so_is_a_deeply_nested_file_of_a_checkpoint(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"a": "DEEP"}).replace('"DEEP"', DEEP_TEXT))
    with pytest.raises(CheckpointError, match=r"config\.json is nested too deeply"):
        Files(tmp_path, None).fields("config.json")
