import json

import jsonschema
import pytest

import samesay
from tests.schemas import SCHEMAS

pytestmark = pytest.mark.real


@pytest.mark.long
def test_a_small_model_finishes_varied_schemas_and_all_that_it_finishes_is_valid():
    samples = 10
    prompts = [[{"role": "user", "content": f"Describe {subject} in JSON."}] for subject in SCHEMAS]
    settings = [samesay.Sampling(seed=0, n=samples, json_schema=schema) for schema in SCHEMAS.values()]
    with samesay.load("HuggingFaceTB/SmolLM2-135M-Instruct", quant="int8") as engine:
        replies = engine.generate(prompts, settings)
    for reply in replies:
        if reply.finish_reason == "stop":
            schema = json.loads(reply.record["sampling"]["json_schema"])
            jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())
        else:
            assert (reply.finish_reason, len(reply.tokens)) == ("length", 256)
    finished = sum(reply.finish_reason == "stop" for reply in replies)
    print(f"{finished} of {len(replies)} finished")
    assert finished >= 0.9 * len(replies) > 20 * samples
