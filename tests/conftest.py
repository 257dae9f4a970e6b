import functools
import gc
import itertools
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
from samesay.serving import core
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from tests import tiny

_HASTY = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if jax.__version_info__ < (0, 11):
    _HASTY += " --xla_cpu_use_fusion_emitters=false"
_IN_ONE_PIECE = "--xla_cpu_parallel_codegen_split_count=1"  # the workers already keep every core busy
_TESTS = itertools.count()

os.environ.setdefault("SAMESAY_CACHE", str(Path(__file__).parents[1] / "build" / "test-cache"))
os.environ.pop("SAMESAY_KERNELS", None)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--optimise", action="store_true", help="compile as XLA does for users, in three times as long")


def pytest_configure(config):
    """Most of the tests' time would go on optimising programs that run once. Child processes inherit the flags."""
    gc.set_threshold(100_000)  # tracing makes many objects, and few cycles
    wanted = _IN_ONE_PIECE if config.getoption("optimise") else f"{_IN_ONE_PIECE} {_HASTY}"
    if wanted not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {wanted}".strip()


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, so no collection need look at it


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python would each take seconds to look through JAX's caches


def pytest_generate_tests(metafunc):
    """`native` is each instruction set that this machine has, and `kernels` is those, XLA's and the reference.

    Only the best instruction set is among the quick tests, and those that differ little from it are long.
    """
    for name, others in (("native", []), ("kernels", [Reference(), Xla("float32", "cpu")])):
        if name in metafunc.fixturenames:
            *rest, best = *others, *map(Native, library.instruction_sets())
            usual = [*others, Native("portable"), Native("avx2")]
            cases = [
                pytest.param(x, id=x.name, marks=pytest.mark.slow if x in usual else pytest.mark.long) for x in rest
            ]
            metafunc.parametrize(name, [*cases, pytest.param(best, id=best.name)])


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled program holds mappings of memory, and XLA crashes when a process has Linux's most, 65,530."""
    if (maps := Path("/proc/self/maps")).exists() and next(_TESTS) % 5 == 0 and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def in_step_with_the_gate(request, monkeypatch):
    """Tests that hold an engine at a step count on the results of the steps before it."""
    if "gate" in request.fixturenames:
        monkeypatch.setattr(core, "_SHORT_STEP", 0)


@pytest.fixture
def threads():
    yield library.set_threads
    library.set_threads(library.default_threads())


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A mock hub with no models yet, and an empty cache. The hub's client reaches nothing else."""
    from tests.hub import MockHub  # the client is slow to import

    with MockHub(tmp_path_factory.mktemp("hub"), monkeypatch) as mock:
        yield mock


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
        config = EngineConfig(**{"num_pages": 64} | limits)
        engines.append(Engine(pretrained(dtype=dtype, quant=quant), config, kv_quant, draft))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
        for loop in engine._executor._replicas.loops:
            loop.scheduler.cache.verify([])


@pytest.fixture
def engine(start):
    return start()
