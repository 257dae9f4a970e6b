"""The pool's size, on mock devices. Their figures have the form that each of XLA's allocators gives."""

import ctypes
import types

import jax
import pytest

import samesay
from samesay import memory
from samesay.lab.chip.cases import MODELS
from samesay.lab.chip.models import checkpoint
from samesay.model.checkpoints.checkpoint import Target
from samesay.serving.config import EngineConfig
from samesay.serving.execution.sizing import resolve

GIB = 1 << 30
TOKENS_IN_GIB = 8192  # of the 8B model


class Chip:
    device_kind = "Mock"

    def __init__(self, platform="gpu", version="PJRT C API\ncuda 13000", number=0, **gib):
        self.platform, self.local_hardware_id = platform, number
        self.client = types.SimpleNamespace(platform_version=version)
        self._stats = {name: int(size * GIB) for name, size in gib.items()}

    def memory_stats(self):
        return self._stats or None


def bfc(limit, pool, used=16, **others):
    return Chip(bytes_limit=limit, pool_bytes=pool, bytes_in_use=used, **others)


def with_free(gib):
    return Chip("tpu", bytes_limit=16 + gib, bytes_in_use=16)


class Driver:
    """As libcuda: every call returns a status, and memory is that of the current context."""

    def __init__(self, *free):
        self.free, self.current, self.retained = free, [], 0

    def cuDeviceGet(self, card, number):
        card[0] = number
        return 0 if number < len(self.free) else 101

    def cuDevicePrimaryCtxRetain(self, context, card):
        context[0], self.retained = 2**40 + card.value, self.retained + 1

    def cuDevicePrimaryCtxRelease_v2(self, card):
        self.retained -= 1

    def cuCtxPushCurrent_v2(self, context):
        self.current.append(context.value)

    def cuCtxPopCurrent_v2(self, context):
        context[0] = self.current.pop()

    def cuMemGetInfo_v2(self, free, total):
        if (gib := self.free[self.current[-1] - 2**40]) is None:
            return 999
        free[0], total[0] = int(gib * GIB), 80 * GIB
        return 0


@pytest.fixture
def machine(monkeypatch):
    """Sets what the driver has free on each card. With no cards, it does not load."""
    driver = Driver()

    def load(name):
        if not driver.free:
            raise OSError(f"{name}: no such file")
        return driver

    def machine(*free, preallocate=True):
        driver.free = free
        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", str(preallocate).lower())

    yield machine
    assert (driver.current, driver.retained) == ([], 0)


KNOWN = {
    "JAX 0.10": (bfc(60, 60), True, 19.5, 44),
    "JAX 0.12, which may grow": (bfc(80, 60), True, 19.5, 63),
    "JAX 0.12 beside another process": (bfc(80, 60), True, 4.5, 48),
    "JAX 0.12 on a full card": (bfc(80, 60), True, 0.25, 44),
    "a preallocation that fell short": (bfc(60, 36), True, 2.5, 22),
    "a memory fraction of 0.5": (bfc(40, 40), True, 39.5, 24),
    "no preallocation": (bfc(60, 18), False, 61.5, 44),
    "no preallocation, beside another process": (bfc(60, 18), False, 10.5, 12),
    "cuda_async": (Chip(bytes_limit=60, bytes_in_use=16), True, 19.5, 44),
    "cuda_async with no preallocation": (Chip(bytes_limit=60, bytes_in_use=16), False, 10.5, 10),
    "cuda_async past its limit": (Chip(bytes_limit=60, bytes_in_use=70), True, 9, 0),
    "platform": (Chip(), True, 50.5, 50),
    "AMD, all of it preallocated": (bfc(60, 60, version="rocm 70000"), True, None, 44),
    "a TPU": (Chip("tpu", bytes_limit=31, bytes_in_use=16, bytes_reserved=1), True, None, 14),
}


@pytest.mark.parametrize(("chip", "preallocate", "driver", "free"), KNOWN.values(), ids=KNOWN)
def test_free_memory_is_what_jax_holds_unused_and_what_it_can_still_get(
    machine, caplog, chip, preallocate, driver, free
):
    machine(driver, preallocate=preallocate)
    assert memory.free_bytes([chip]) == free * GIB
    assert not caplog.text


DOUBTFUL = {
    "AMD, which may grow": (bfc(80, 60, version="rocm 70000"), True, [1], 44, "only NVIDIA's driver. Only what JAX"),
    "no driver": (bfc(80, 60), True, [], 44, "libcuda.so.1: no such file"),
    "no driver or preallocation": (bfc(60, 18), False, [], 44, "no other process"),
    "no such card": (bfc(80, 60, number=1), True, [1], 44, "cuDeviceGet with error 101"),
    "a driver that fails": (Chip(), True, [None], None, "cuMemGetInfo_v2 with error 999"),
    "platform with no driver": (Chip(), True, [], None, "allocator gives no figure"),
    "another kind of chip": (Chip("neuron"), True, [], None, "JAX gives no figure"),
}


@pytest.mark.parametrize(("chip", "preallocate", "driver", "free", "why"), DOUBTFUL.values(), ids=DOUBTFUL)
def test_it_says_once_when_free_memory_cannot_be_known(machine, caplog, chip, preallocate, driver, free, why):
    machine(*driver, preallocate=preallocate)
    assert memory.free_bytes([chip, chip]) == (free and free * GIB)
    [message] = caplog.messages
    assert why in message


def test_the_fullest_card_decides(machine):
    machine(50.5, 20.5, 5.5)
    assert memory.free_bytes([Chip(number=0), Chip(number=1)]) == 20 * GIB


@pytest.fixture(scope="module")
def models():
    """Models of real sizes, with no weights."""
    made = {name: checkpoint(config, Target()).empty("bfloat16", tied=False) for name, config in MODELS.items()}
    mesh = jax.sharding.Mesh(jax.devices(), ("model",))
    return made | {"sharded": checkpoint(MODELS["8B"], Target(mesh)).empty("bfloat16", tied=False)}


@pytest.fixture
def pool(models, monkeypatch):
    """Gives the size of the 8B model's pool on a chip, in GiB."""

    def pool(chip, draft=None, hosts=None, **config):
        monkeypatch.setattr(jax, "local_devices", lambda: [chip])
        limits = resolve(EngineConfig(**config), models["8B"], models.get(draft), None, hosts)
        return limits.num_pages * limits.page_size / TOKENS_IN_GIB

    return pool


@pytest.mark.parametrize(
    ("free", "config", "size"),
    [
        (60, {}, 15),
        (60, {"owns_device": True}, 54),
        (60, {"memory_share": 0.5}, 30),
        (60, {"memory_share": 0.5, "owns_device": True}, 30),
        (60, {"memory_share": 1}, 58),
        (60, {"max_context": 131072}, 16),
        (60, {"max_context": 1024, "owns_device": True}, 8),  # all that 64 sequences can use
        (60, {"num_pages": 512}, 1),
        (3, {}, 1),
    ],
)
def test_the_pool_takes_its_share_of_a_chip(pool, caplog, free, config, size):
    assert pool(with_free(free), **config) == size
    assert not caplog.text


@pytest.mark.parametrize(
    ("free", "config", "size"),
    [
        (10, {"owns_device": True}, 8),
        (10, {"max_context": 131072}, 8),
        (16.1, {"max_context": 131072}, 14),
        (1.01, {}, 0.25),
        (0, {}, 16 / TOKENS_IN_GIB),
    ],
)
def test_a_small_card_keeps_room_for_a_step_and_says_that_the_pool_is_short(pool, caplog, free, config, size):
    assert pool(with_free(free), **config) == size
    assert f"room for {size * TOKENS_IN_GIB:.0f} tokens, short of a context of 131072" in caplog.text


def test_a_large_step_gets_room_for_its_logits(pool):
    logits = 8192 * MODELS["8B"]["vocab_size"] * 4 / GIB
    assert 60 - 5 * logits < pool(with_free(60), memory_share=1, max_step_tokens=8192) < 60 - 2 * logits


def test_a_draft_models_pool_comes_out_of_the_same_share(pool):
    assert pool(with_free(60), "1B", memory_share=0.5) == 24  # its tokens are a quarter of the size
    assert pool(with_free(60), "1B") == 12


def test_a_little_more_free_memory_leaves_the_size_and_so_the_compiled_programs_as_they_were(pool):
    assert [pool(with_free(free)) for free in (60, 60.3, 61.9, 62)] == [15, 15, 15, 15.5]


@pytest.mark.parametrize("name", ["8B", "sharded"])
@pytest.mark.parametrize("kv_quant", [None, "int8"])
def test_no_array_of_a_pool_outgrows_a_32_bit_offset(models, monkeypatch, name, kv_quant):
    monkeypatch.setattr(memory, "free_bytes", lambda devices: 1000 * GIB)
    model = models[name]
    pages = resolve(EngineConfig(memory_share=1), model, None, kv_quant, None).num_pages

    def elements(pages):
        return max(x.size for x in jax.tree.leaves(model.cache_shapes(pages, 16, kv_quant))) // model.division.devices

    assert elements(pages) < 2**31 <= elements(pages + 1)


def test_a_mesh_has_the_memory_of_all_its_devices(models, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda devices: 10 * GIB if len(devices) == 4 else 0)
    limits = resolve(EngineConfig(memory_share=0.5), models["sharded"], None, None, None)
    assert limits.num_pages * limits.page_size == 20 * TOKENS_IN_GIB


def test_with_no_figure_the_pool_has_a_fixed_size_and_a_share_is_refused(pool, machine, caplog):
    machine()
    assert pool(Chip(), owns_device=True) == 1
    assert "fixed size of at most 8192 tokens; set num_pages" in caplog.text
    with pytest.raises(samesay.InputError, match="free memory is not known; set num_pages"):
        pool(Chip(), memory_share=0.5)


@pytest.mark.parametrize(("other", "size"), [(with_free(20), 5), (Chip("neuron"), 1)])
def test_hosts_agree_on_the_size_that_suits_them_all(pool, other, size):
    sent = []
    hosts = types.SimpleNamespace(numbers=lambda own: sent.append(own) or (lambda: sent))
    for _ in range(2):  # the first time round, each host's number is collected
        sizes = [pool(chip, hosts=hosts) for chip in (with_free(60), other)]
    assert sizes == [size, size]


def test_a_cpu_has_a_fixed_pool_unless_it_is_owned_or_given_a_share(models, monkeypatch):
    monkeypatch.setattr(memory, "free_on_host", lambda: 40 * GIB)
    config = (
        EngineConfig(),
        EngineConfig(max_context=16384),
        EngineConfig(owns_device=True),
        EngineConfig(memory_share=0.5),
    )
    pages = [resolve(x, models["8B"], None, None, None).num_pages for x in config]
    assert [16 * count / TOKENS_IN_GIB for count in pages] == [1, 2, 10, 20]
    assert resolve(EngineConfig(), models["1B"], models["1B"], None, None).num_pages == 1024  # 512 MiB


def test_load_takes_a_share(folder, pretrained, monkeypatch):
    page = 16 * pretrained(dtype=None, quant=None).model.cache_bytes_per_token()
    monkeypatch.setattr(memory, "free_on_host", lambda: 200 * page)
    with samesay.load(folder, memory_share=0.1) as engine:
        assert engine.stats().cache_bytes == 20 * page


@pytest.mark.parametrize("share", [0, -0.5, 1.01, 90, float("nan"), "0.5", True])
def test_a_share_is_above_0_and_at_most_1(share):
    with pytest.raises(samesay.InputError, match="memory_share must be a finite number above 0 and at most 1"):
        samesay.load("not read", memory_share=share)


def test_a_share_and_a_number_of_pages_are_refused_together():
    with pytest.raises(samesay.InputError, match="num_pages and memory_share"):
        samesay.load("not read", memory_share=0.5, num_pages=8)
