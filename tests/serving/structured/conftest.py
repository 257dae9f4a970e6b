import pytest

from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine


@pytest.fixture(scope="module")
def engine(pretrained):
    with Engine(
        pretrained(dtype=None, quant=None), EngineConfig(num_pages=200, max_batch=4, max_step_tokens=64)
    ) as engine:
        yield engine
