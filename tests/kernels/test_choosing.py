"""Which kernels a chip gets. The chips are pretended, and so are the probes' verdicts."""

import pickle
import sys
import types

import jax
import pytest
from jax.sharding import Mesh

import samesay
from samesay.kernels import backend, probe, trials
from samesay.kernels.accelerated import Accelerated
from samesay.kernels.gpu import Gpu
from samesay.kernels.interface import Needs
from samesay.kernels.quantised import IMPORTED, WIDEN
from samesay.kernels.tpu import Tpu
from samesay.kernels.xla import Xla
from samesay.lab.chip.models import checkpoint
from samesay.model.checkpoints.checkpoint import Target
from samesay.serving.device import launcher, programs
from tests import families
from tests.kernels.recurrent import QWEN3_NEXT

NEEDS = Needs("bfloat16", 32, 8, 128, experts=True, matrices=((300, 200),), delta_rules=(QWEN3_NEXT,))
SOUND, VARYING, WRONG = probe.Verdict(0, 1, True), probe.Verdict(0, 1, False), probe.Verdict(2, 1, True)
PROBES = "matmul", "places", "grouped_matmul", "small_operations", "routing", "sampling", "attention", "delta_rule"


def chip(platform, kind, capability=None):
    return type("Device", (), {"platform": platform, "device_kind": kind, "compute_capability": capability})()


H100, T4, V5 = chip("gpu", "NVIDIA H100 80GB HBM3", "9.0"), chip("gpu", "Tesla T4", "7.5"), chip("tpu", "TPU v5 lite")


@pytest.fixture(autouse=True)
def probes(monkeypatch):
    """Its `judge` takes a probe's name, the kernels and the probe's arguments. `tried` keeps those."""
    state = types.SimpleNamespace(judge=lambda *_: SOUND, tried=[])

    def pretended(name):
        def run(*arguments):
            state.tried.append((name, *arguments))
            return state.judge(name, *arguments)

        return run

    for name in PROBES:
        monkeypatch.setattr(probe, name, pretended(name))
    monkeypatch.setattr(trials.jax, "default_device", lambda _: trials.jax.named_scope("probe"))
    backend._warn_once.cache_clear()
    return state


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        (H100, Gpu("bfloat16", shared_bytes=227 << 10)),
        (chip("gpu", "NVIDIA L4", "8.9"), Gpu("bfloat16")),
        (V5, Tpu("bfloat16")),
        (chip("tpu", "TPU7x"), Tpu("bfloat16")),
    ],
)
def test_a_chip_that_is_covered_gets_its_own_kernels(probes, device, expected):
    assert backend.choose(device, NEEDS._replace(head_dim=80)) == Accelerated(expected)
    assert {name for name, *_ in probes.tried} == set(PROBES) - {"places"}


@pytest.mark.parametrize(
    ("device", "kind"),
    [
        (T4, "gpu without bfloat16"),
        (chip("gpu", "AMD Instinct MI300X", "gfx942"), "gpu"),
        (chip("tpu", "TPU v4"), "tpu"),
        (chip("METAL", "Apple M2"), "gpu without bfloat16"),
    ],
)
def test_any_other_gets_xla_once_every_operation_is_probed(probes, device, kind):
    with pytest.warns(RuntimeWarning, match=f"running on its xla kernels.*and this is {device.device_kind}"):
        assert backend.choose(device, NEEDS) == Xla("bfloat16", kind)
    assert {name for name, *_ in probes.tried} == set(PROBES)
    assert {tried[4:6] for tried in probes.tried if tried[0] == "places"} == {(300, 200)}


@pytest.mark.filterwarnings("ignore:samesay is")
@pytest.mark.parametrize("device", [H100, T4])
def test_the_imported_formats_are_probed_only_for_a_model_that_may_have_them(probes, device):
    for imported, expected in ((False, set(WIDEN) - IMPORTED), (True, set(WIDEN))):
        backend.choose(device, NEEDS._replace(imported=imported))
        for wanted in ("matmul", "grouped_matmul"):
            assert {tried[2] for tried in probes.tried if tried[0] == wanted} == expected


def test_without_triton_a_gpu_gets_xla_and_a_tpu_keeps_its_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "samesay.kernels.gpu", None)
    with pytest.warns(RuntimeWarning, match="xla kernels, because Pallas's Triton backend cannot be imported"):
        assert backend.choose(H100, NEEDS) == Xla("bfloat16", "gpu")
    assert backend.choose(V5, NEEDS).name == "tpu-mosaic"


def test_a_kernel_at_fault_is_tried_at_one_height_and_then_replaced_while_the_others_stay(probes):
    def judge(name, kernels, form=None, *_):
        if isinstance(kernels, Xla):
            return SOUND
        if (name, form) == ("matmul", "nf4"):
            raise ValueError("out of shared memory")
        if (name, form) == ("matmul", "int8"):
            return SOUND if kernels.one_height else VARYING
        return {"attention": VARYING, "routing": WRONG}.get(name, SOUND)

    probes.judge = judge
    with pytest.warns(RuntimeWarning) as caught:
        kernels = backend.choose(H100, NEEDS)
    assert kernels.name == "gpu-triton (xla attention, one-height int8 matmul, xla nf4 matmul, xla routing)"
    assert dict(kernels.replaced)["int8 matmul"] == Gpu("bfloat16", shared_bytes=227 << 10, one_height=True)
    causes = "depend on the rows", "ValueError: out of shared memory", "reference is 2", "one height of tile for int8"
    assert [cause in str(warning.message) for cause, warning in zip(causes, caught, strict=True)] == [True] * 4
    stock = {name for name, kernels, *_ in probes.tried if isinstance(kernels, Xla)}
    assert stock == {"attention", "matmul", "grouped_matmul", "places", "routing"}
    assert kernels.tunable


@pytest.mark.filterwarnings("ignore:samesay is")
@pytest.mark.parametrize("device", [H100, T4])
def test_a_chip_that_cannot_keep_the_promise_says_so_and_runs_without_it(probes, device):
    probes.judge = lambda name, *_: VARYING if name == "sampling" else SOUND
    with pytest.raises(samesay.InputError, match=r"cannot keep samesay's promise: in XLA's sampling.*invariant=False"):
        backend.choose(device, NEEDS)
    kernels = backend.choose(device, NEEDS, invariant=False)
    assert (kernels.name, kernels.invariant) == ("gpu-triton" if device is H100 else "xla", False)


@pytest.mark.filterwarnings("ignore:samesay is")
def test_a_chip_on_which_xla_is_wrong_is_refused_whatever_is_asked(probes):
    probes.judge = lambda name, *_: WRONG if name == "attention" else SOUND
    with pytest.raises(samesay.InputError, match="cannot run on Tesla T4: XLA's attention is unusable"):
        backend.choose(T4, NEEDS, invariant=False)


def test_a_kernel_that_spoils_the_device_is_named_with_the_way_round_it(probes):
    def judge(*_):
        raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    probes.judge = judge
    with pytest.raises(samesay.InputError, match=r"stand in for the gpu-triton.*ILLEGAL_ADDRESS.*SAMESAY_KERNELS=xla"):
        backend.choose(H100, NEEDS)


@pytest.mark.filterwarnings("ignore:samesay is")
def test_only_a_kernel_that_has_several_heights_gets_a_second_try(probes):
    probes.judge = lambda name, kernels, *_: (
        VARYING if name == "attention" and not getattr(kernels, "one_height", True) else SOUND
    )
    names = [backend.choose(device, NEEDS).name for device in (H100, V5)]
    assert names == ["gpu-triton (xla attention)", "tpu-mosaic (one-height attention)"]


@pytest.mark.parametrize(
    ("device", "sizes", "cause"),
    [
        (H100, {"key_dim": 257}, "at most 256 wide"),
        (H100, {"taps": 9}, "its convolution 8"),
        (V5, {"value_dim": 513}, "at most 512 wide"),
    ],
)
def test_a_delta_rule_that_is_too_large_takes_xla_and_says_so(probes, monkeypatch, device, sizes, cause):
    with pytest.warns(RuntimeWarning, match=f"xla for delta rule.*{cause}"):
        kernels = backend.choose(device, NEEDS._replace(delta_rules=(shape := QWEN3_NEXT._replace(**sizes),)))
    assert kernels.name.endswith("(xla delta rule)")
    assert [(type(tried[1]), tried[2]) for tried in probes.tried if tried[0] == "delta_rule"] == [(Xla, shape)]
    monkeypatch.setattr(Xla, "recur", lambda *_: "xla")
    assert kernels.recur(None, None, None, None) == "xla"


def test_the_delta_rule_is_probed_at_a_devices_share_of_a_model_that_has_it(probes, monkeypatch):
    monkeypatch.setattr("samesay.model.checkpoints.checkpoint.first_device", lambda _: V5)
    mesh = Mesh(jax.devices()[:2], ("model",))
    for family in "llama", "qwen3_5_text":
        checkpoint(families.CONFIGS[family] | {"model_type": family}, Target(mesh)).empty("float32", tied=False)
    assert [tried[2] for tried in probes.tried if tried[0] == "delta_rule"] == [(2, 4, 10, 7, 4)]


@pytest.mark.filterwarnings("ignore:samesay is")
@pytest.mark.parametrize(("device", "stands_in", "kind"), [(H100, False, Gpu), (V5, True, Xla), (T4, False, Xla)])
def test_a_packed_cache_is_probed_once_one_is_laid_out_and_a_fault_refuses_it(
    probes, monkeypatch, device, stands_in, kind
):
    def judge(name, kernels, cache=None, *_):
        return VARYING if cache == "int3" or (stands_in and (name, type(kernels)) == ("attention", Tpu)) else SOUND

    def lay_out(bits):
        return jax.eval_shape(lambda x: kernels.to_history(x, bits), jax.ShapeDtypeStruct((1, 16, 2, 8, 130), "int8"))

    def tried():
        return [(type(x[1]), *x[4:7]) for x in probes.tried if (x[0], *x[2:3]) == ("attention", "int4")]

    probes.judge = judge
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device] * (backend == device.platform))
    kernels = pickle.loads(
        pickle.dumps(backend.choose(device, NEEDS._replace(head_dim=96, other_heads=((32, 2, 512),))))
    )
    assert tried() == []
    assert lay_out(4) == lay_out(4)
    assert sorted(tried()) == [(kind, 32, 2, 512), (kind, 32, 8, 96)]
    with pytest.raises(samesay.InputError, match=r"kv_quant is 'int3'.*depend on the rows.*invariant=False") as caught:
        lay_out(3)
    assert ("SAMESAY_KERNELS=xla" in str(caught.value)) == (kind is Gpu)


def test_a_stand_in_for_a_format_that_the_model_lacks_asks_for_no_flags():
    kernels = Accelerated(Gpu("bfloat16"), (("nf4 matmul", Xla("bfloat16", "gpu")),))
    backend.check_for_any_jit(kernels, {"int4", "int8"})
    with pytest.raises(samesay.InputError, match="XLA_FLAGS"):
        backend.check_for_any_jit(kernels, {"nf4"})


@pytest.mark.filterwarnings("ignore:samesay is")
def test_xla_on_a_gpu_never_runs_autotuned(folder, monkeypatch):
    monkeypatch.setattr("samesay.model.checkpoints.checkpoint.first_device", lambda _: T4)
    with pytest.raises(samesay.InputError, match=r"XLA_FLAGS='--xla_gpu_autotune_level=0 .*', or .*invariant=False"):
        samesay.model.load(folder)
    assert not samesay.model.load(folder, invariant=False).model.kernels.tunable
    engines_model = samesay.model.checkpoints.loading.open_model(folder).model
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0")
    assert samesay.model.load(folder).model.kernels == engines_model.kernels

    monkeypatch.setattr(programs.jax, "jit", lambda _, **options: options["compiler_options"])
    structure = programs.jax.tree.structure(engines_model)
    assert launcher.Program(programs.logits, structure, None).run["xla_gpu_autotune_level"] == 0
