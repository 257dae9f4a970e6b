"""generation_config.json: each field is applied, or named, or cannot change a reply."""

import dataclasses
import json
import math

import pytest

from samesay import CheckpointError, Sampling, Suggested
from samesay.serving.openai.requests import CHAT, read_request
from samesay.serving.openai.served import Served
from tests import tiny

TOOL = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture
def read(pretrained):
    def read(generation=None, **config):
        files = {"config.json": json.dumps(tiny.CONFIG | config).encode()}
        files |= {} if generation is None else {"generation_config.json": b""}
        loaded = pretrained(dtype=None, quant=None)
        return Suggested.of(dataclasses.replace(loaded, generation_config=generation or {}, companions=files))

    return read


@pytest.mark.parametrize(
    ("given", "applied"),
    [
        ({"temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
        ({"presence_penalty": 1.5, "frequency_penalty": 0.5}, {"presence_penalty": 1.5, "frequency_penalty": 0.5}),
        ({"stop_strings": "END", "min_new_tokens": 3}, {"stop": ["END"], "min_tokens": 3}),
        ({"stop": ["a", "b"], "stop_token_ids": [5]}, {"stop": ["a", "b"], "stop_tokens": [5]}),
        ({"suppress_tokens": [5, 5, tiny.END, 999]}, {"logit_bias": {5: -math.inf, tiny.END: -math.inf}}),
        ({"bad_words_ids": [[5], [tiny.END]]}, {"logit_bias": {5: -math.inf}}),
        ({"sequence_bias": [[[5], 2.0], [[6], 1]], "logit_bias": {"5": 1}}, {"logit_bias": {5: 3, 6: 1}}),
        ({"sequence_bias": [[[5], 2.0]], "suppress_tokens": [5]}, {"logit_bias": {5: -math.inf}}),
    ],
)
def test_what_sampling_can_express_is_applied(read, given, applied):
    assert (read(given).sampling(), read(given).warning) == (Sampling(**applied), None)


@pytest.mark.parametrize(
    "given",
    [
        {"max_new_tokens": 5, "max_length": 20, "min_length": 4, "max_time": 1.5},
        {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True},
        {"forced_bos_token_id": 0, "forced_eos_token_id": 0, "begin_suppress_tokens": [0]},
        {"no_repeat_ngram_size": 3, "top_h": 0.5, "eta_cutoff": 0.1, "cache_implementation": "quantized"},
        {"a_new_field": False, "do_sample": "yes", "seed": 0},
        {"stop_strings": [1], "presence_penalty": "high", "stop_token_ids": [999]},
        {"suppress_tokens": 5, "bad_words_ids": [5], "sequence_bias": {"5": 1}, "logit_bias": [1]},
    ],
)
def test_the_rest_is_named_and_so_is_what_is_malformed(read, given):
    suggested = read(given)
    assert (suggested.settings, suggested.unapplied) == ({}, given)
    assert all(f"{name}=" in suggested.warning for name in given)


def test_of_a_list_of_bad_words_only_those_of_several_tokens_are_named(read):
    suggested = read({"bad_words_ids": [[5], [6, 7]]})
    assert suggested.sampling() == Sampling(logit_bias={5: -math.inf})
    assert suggested.warning == "the checkpoint suggests bad_words_ids=[[6, 7]], which is not applied"


def test_what_changes_no_reply_is_neither_applied_nor_named(read):
    idle = {"_from_model_config": True, "eos_token_id": 4, "use_cache": False, "cache_implementation": "hybrid"}
    idle |= {"presence_penalty": 0, "suppress_tokens": [], "stop_strings": None, "unknown": None, "num_beams": 1}
    idle |= {"length_penalty": 2.0, "max_length": tiny.CONFIG["max_position_embeddings"], "do_sample": True}
    assert read(idle) == Suggested(settings={}, unapplied={})


def test_a_bad_filter_is_refused_unless_transformers_would_not_use_it(read):
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_p"):
        read({"top_p": 0})
    assert read({"top_p": 0, "do_sample": False}) == Suggested(settings={"temperature": 0}, unapplied={"top_p": 0})


def test_config_json_counts_only_without_the_file_and_not_for_the_defaults_that_were_written_into_it(read):
    older = {"do_sample": False, "top_k": 50, "max_length": 20, "num_beams": 2, "text_config": {"temperature": 0.7}}
    assert read(**older) == Suggested(settings={"temperature": 0.7}, unapplied={"num_beams": 2})
    assert read({}, **older) == Suggested(settings={}, unapplied={})


@pytest.mark.parametrize(
    ("own", "kept"),
    [
        ({"stop": (), "min_tokens": 0}, {"stop_tokens": [9]}),
        ({"max_tokens": 2, "ignore_eos": True}, {"stop": "END", "min_tokens": 2}),
        ({"regex": "a+"}, {"stop_tokens": [9]}),
        ({"tools": [TOOL], "tool_choice": "required"}, {"stop_tokens": [9]}),
        ({"tools": [TOOL]}, {"stop": "END", "stop_tokens": [9]}),
    ],
)
def test_a_suggestion_gives_way_to_a_request_that_it_cannot_go_with(read, own, kept):
    suggested = read({"stop_strings": ["END"], "min_new_tokens": 5, "stop_token_ids": [9], "top_k": 3})
    assert suggested.sampling(**own) == Sampling(top_k=3, **own, **kept)
    assert suggested.sampling(beams=2) == Sampling(beams=2)


def test_a_requests_biases_join_the_checkpoints_over_http_as_in_the_library(read, pretrained):
    suggested = read({"suppress_tokens": [5, 6], "presence_penalty": 1.5})
    served = Served("tiny", "f", pretrained(dtype=None, quant=None).tokenizer, 301, (), suggested)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "logit_bias": {"6": 0, "7": 2}}
    expected = Sampling(max_tokens=9, presence_penalty=1.5, logit_bias={5: -math.inf, 6: 0, 7: 2})
    assert read_request(CHAT, body, served).sampling == expected
    assert suggested.sampling(max_tokens=9, logit_bias={6: 0, 7: 2}) == expected
    assert json.loads(json.dumps(suggested.settings, allow_nan=False))["presence_penalty"] == 1.5


@pytest.mark.real
def test_every_field_of_transformers_is_known_and_its_defaults_name_only_the_length(read):
    from transformers import GenerationConfig

    defaults = GenerationConfig._get_default_generation_params()
    assert read(defaults).unapplied == {"max_length": 20}
    assert read(**defaults) == Suggested(settings={}, unapplied={})
    every = dict.fromkeys(GenerationConfig().to_dict().keys() - defaults.keys() - {"min_p"}, "?")
    assert read(every).unapplied.keys() - {"cache_implementation"} == read(**every).unapplied.keys()
