import functools
import os
from pathlib import Path

import hypothesis
import jax
import pytest

import samesay
from samesay.kernels.cpu import library
from samesay.kernels.cpu.bindings import Native
from samesay.kernels.reference import Reference
from samesay.kernels.xla import Xla
from samesay.serving.engine import Engine
from samesay.serving.limits import Wishes
from tests import tiny

os.environ.setdefault("SAMESAY_CACHE", str(Path(__file__).parents[1] / "build" / "test-cache"))
os.environ.pop("SAMESAY_KERNELS", None)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    """`native` is each instruction set that this machine has, and `kernels` is those, XLA's and the reference."""
    for name, others in (("native", []), ("kernels", [Reference(), Xla("float32", "cpu")])):
        if name in metafunc.fixturenames:
            backends = [*others, *map(Native, library.instruction_sets())]
            metafunc.parametrize(name, backends, ids=[backend.name for backend in backends])


@pytest.fixture
def threads():
    yield library.set_threads
    library.set_threads(library.default_threads())


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def pretrained(folder):
    """Loads the tiny model, once for each set of arguments."""
    return functools.cache(functools.partial(samesay.model.load, folder))


@pytest.fixture
def start(pretrained):
    """Starts engines on the tiny model, and checks afterwards that none of them leaked a page."""
    engines = []

    def start(dtype=None, quant=None, kv_quant=None, draft=None, **limits):
        wishes = Wishes(**{"num_pages": 64} | limits)
        engines.append(Engine(pretrained(dtype=dtype, quant=quant), wishes, kv_quant, draft))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
        engine._worker._pipeline.scheduler.pool.verify([])


@pytest.fixture
def engine(start):
    return start()
