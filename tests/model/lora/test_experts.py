"""Adapters on experts and their routers, at every door. tests/real/test_adapters.py has PEFT's logits for them."""

import dataclasses

import jax
import numpy as np
import pytest

from samesay import InputError, Sampling
from samesay.lab import Training, finetune
from samesay.model import Adapter, adapt, export, load, merge, score, with_weights
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.files.folder import Files
from samesay.model.lora import adapting
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from tests import families, tiny
from tests.lab.training_data import write_rows
from tests.model.lora import files

long = pytest.mark.long
PROMPT = tiny.tokens(9)
SAMPLING = Sampling(seed=1, max_tokens=6, ignore_eos=True)
LIMITS = EngineConfig(num_pages=64, max_step_tokens=4)
MIXTURE, STACKS = "model.layers.1.mlp", {"experts.down_proj": (72, 150), "experts.gate_up_proj": (300, 72)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return families.write(tmp_path_factory.mktemp("qwen3_moe"), "qwen3_moe")


@pytest.fixture(scope="module")
def empty(source):
    return Checkpoint(Files(source, None)).empty("float32", tied=False)


@pytest.fixture(scope="module")
def adapters(empty):
    some = {f"{MIXTURE}.experts.{number}.up_proj": (150, 72) for number in (0, 1, 3, 4, 5)}  # no token avoids all
    return {
        "all": families.random_adapter(empty, 1, rank=3, targets=["experts", "gate"]),
        "wide": families.random_adapter(empty, 2, rank=70, targets=["experts.down_proj", "v_proj"]),
        "some": Adapter(files.pairs(some, 5), tuple((name, 9.0) for name in some)),
        "none": families.random_adapter(empty, 3, rank=2, targets=["v_proj"]),
    }


def test_experts_are_targets_only_when_they_are_named(empty):
    def names(*targets):
        adapter = jax.eval_shape(lambda: Adapter.new(empty, jax.random.key(0), rank=2, targets=targets or None))
        return {
            name.removeprefix(f"{MIXTURE}."): b.shape for name, (_, b) in adapter.weights.items() if MIXTURE in name
        }

    assert names() == names("gate_proj", "down_proj") == {}
    assert names("experts") == {name: (7, outputs, 2) for name, (outputs, _) in STACKS.items()}
    assert names("1.mlp.experts.down_proj", "gate") == {"experts.down_proj": (7, 72, 2), "gate": (7, 2)}
    with pytest.raises(InputError, match=r"gate, experts\.gate_up_proj, experts\.down_proj, but one is 'w1'"):
        names("w1")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"experts.down_proj": [(6, 2, 150), (6, 72, 2)]}, r"needs \(7, rank, 150\) and \(7, 72, rank\), .* 256$"),
        ({"experts.down_proj": [(7, 2, 72), (7, 150, 2)]}, "inputs and outputs swapped"),
        ({"experts.gate_up_proj": [(7, 513, 72), (7, 300, 513)]}, "at most 512"),
        ({"experts.7.down_proj": [(2, 150), (72, 2)]}, "this model has 7 experts"),
        ({"experts.0.up_proj": [(2, 72), (150, 2)], "experts.1.up_proj": [(2, 9), (150, 2)]}, r"need \(rank, 72\)"),
        ({"experts.0.down_proj": [(2, 150), (72, 2)], "experts.down_proj": [(7, 2, 150), (7, 72, 2)]}, "twice"),
    ],
)
def test_pairs_that_do_not_fit_the_experts_are_refused(empty, shapes, message):
    weights = {f"{MIXTURE}.{name}": tuple(np.zeros(x, np.float32) for x in own) for name, own in shapes.items()}
    with pytest.raises(InputError, match=message):
        adapting.check(empty, Adapter(weights, tuple((name, 1.0) for name in weights)))


def replies(pretrained, adapters, names, limits=LIMITS):
    with Engine(pretrained, limits, None, None, adapters) as engine:
        found = engine.generate([PROMPT] * len(names), [dataclasses.replace(SAMPLING, adapter=x) for x in names])
    return [(reply.tokens, reply.logprobs) for reply in found]


@pytest.mark.parametrize(
    ("options", "backend", "names"),
    [
        pytest.param({}, None, ["all"], marks=pytest.mark.slow),
        pytest.param({"dtype": "bfloat16", "quant": "int4"}, None, ["all", "wide", "some", "none", None], marks=long),
        pytest.param({}, "xla", ["all", "none"], marks=long),
    ],
    ids=str,
)
def test_a_reply_does_not_depend_on_the_other_adapters(source, adapters, monkeypatch, options, backend, names):
    if backend:
        monkeypatch.setenv("SAMESAY_KERNELS", backend)
    pretrained, everyone = load(source, **options), ["wide", None, "all", "none", "some"]
    together = dict(zip(everyone, replies(pretrained, adapters, everyone), strict=True))
    assert len({tuple(logprobs) for _, logprobs in together.values()}) == 5
    for name in names:
        assert replies(pretrained, {name: adapters[name]} if name else {}, [name]) == [together[name]]


@long
@pytest.mark.parametrize(("devices", "quant", "invariant"), [(3, "nf4", True), (2, None, False)])
def test_a_mesh_gives_the_replies_of_one_device(source, adapters, devices, quant, invariant):
    names, mesh = ["wide", None, "all", "some"], jax.make_mesh((devices,), ("model",))
    expected = replies(load(source, quant=quant), adapters, names)
    found = replies(load(source, quant=quant, mesh=mesh, invariant=invariant), adapters, names)
    if invariant:
        assert found == expected
    np.testing.assert_allclose(found, expected, atol=1e-4)


@long
def test_an_expert_that_no_token_chose_is_not_read(source, adapters):
    model, tokens, name = load(source).model, np.array([[5, 6]]), f"{MIXTURE}.experts.down_proj"
    scored, (a, b) = jax.jit(lambda x: score(adapt(model, x), tokens)), adapters["all"].weights[name]
    spoiled = [np.where(np.arange(7)[:, None, None] == number, np.float32("nan"), a) for number in range(7)]
    found = [scored(Adapter({name: (x, b)}, ((name, 1.0),))) for x in spoiled]
    assert sum(bool(np.isnan(x).any()) for x in found) == families.CONFIGS["qwen3_moe"]["num_experts_per_tok"]


@long
@pytest.mark.fused
def test_under_grad_it_has_the_engines_bits_and_a_mesh_has_its_gradient(source, adapters):
    pretrained, adapter = load(source, quant="int8"), adapters["all"]
    [(tokens, logprobs)] = replies(pretrained, {"all": adapter}, ["all"])

    def loss(adapter, model):
        return (scores := score(adapt(model, adapter), np.array([PROMPT + tokens]))).sum(), scores

    gradient, scores = (run := jax.jit(jax.grad(loss, has_aux=True)))(adapter, pretrained.model)
    assert scores[0, 8:].tolist() == logprobs
    sharded = run(adapter, load(source, quant="int8", mesh=jax.make_mesh((2,), ("model",))).model)[0]
    for ours, expected in zip(jax.tree.leaves(sharded), jax.tree.leaves(gradient), strict=True):
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())


@long
@pytest.mark.parametrize("name", ["all", "some"])
def test_a_merged_export_has_the_bits_that_merge_gives_on_any_mesh(source, adapters, tmp_path, name):
    loaded, sharded = load(source), load(source, mesh=jax.make_mesh((2,), ("model",)))
    export(loaded, tmp_path, adapter=adapters[name])
    for own in (loaded, sharded):
        assert with_weights(own, merge(own.model, adapters[name])).fingerprint == load(tmp_path).fingerprint
    assert load(tmp_path).fingerprint != loaded.fingerprint


@long
def test_finetune_trains_experts_over_a_quantised_model(source, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", [{"text": "the cab the cab"}] * 2)
    training = Training(rank=2, targets=["experts", "gate"], learning_rate=0.03, steps=4, seed=0)
    trained = finetune(source, data, tmp_path / "out", training, held_out=data, quant="nf4")
    assert trained.loss_after < trained.loss_before - 0.5
    assert Adapter.load(tmp_path / "out").fingerprint() == trained.adapter.fingerprint()
    assert [b.any() for _, b in trained.adapter.weights.values()] == [True] * 3
