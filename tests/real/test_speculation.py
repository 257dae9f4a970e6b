import pytest

import samesay
from samesay import Sampling

pytestmark = pytest.mark.real


@pytest.mark.long
def test_135m_drafting_for_360m_changes_no_bit():
    name = "HuggingFaceTB/SmolLM2-{}-Instruct".format
    prompts = [[{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Write fizzbuzz.", "Hi")]
    settings = [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.95}, {"mirostat_tau": 3, "frequency_penalty": 0.3}]
    settings = [Sampling(seed=1, max_tokens=48, **x) for x in settings]
    with samesay.load(name("360M"), quant="int8", draft=name("135M"), draft_tokens=3) as engine:
        drafted, stats = engine.generate(prompts, settings), engine.stats()
    with samesay.load(name("360M"), quant="int8") as engine:
        assert drafted == engine.generate(prompts, settings)
    assert 0.3 < stats.accepted_tokens / stats.drafted_tokens < 1
