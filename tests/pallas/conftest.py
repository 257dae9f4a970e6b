import functools

import pytest

from samesay.kernels.gpu import Gpu
from samesay.kernels.tpu import Tpu


@pytest.fixture(params=[Gpu, Tpu], ids=["gpu", "tpu"])
def interpreted(request):
    """Makes a backend for a dtype."""
    return functools.partial(request.param, interpret=True)
