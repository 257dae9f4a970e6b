import pytest

from samesay.serving.engine import Engine
from samesay.serving.limits import Wishes


@pytest.fixture(scope="module")
def engine(pretrained):
    with Engine(pretrained(dtype=None, quant=None), Wishes(num_pages=200, max_batch=4, max_step_tokens=64)) as engine:
        yield engine
