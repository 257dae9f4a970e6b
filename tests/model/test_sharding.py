import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import samesay
from samesay import InputError, Sampling
from samesay.cache import Span, make_batch
from samesay.model import forward
from samesay.model.parallel.sharding import Sharded
from tests import families, oracle, tiny
from tests.digests import weights_digest
from tests.kernels.helpers import assert_same_bits

TOKENS = tiny.tokens(40)
BATCH = make_batch([Span(TOKENS, 0, range(3), outputs=40)])


def mesh(devices=4, kind=AxisType.Auto):
    return jax.make_mesh((devices,), ("model",), (kind,))


def logprobs(model):
    logits, _ = jax.jit(forward)(model, model.empty_cache(3), BATCH)
    return np.asarray(jax.nn.log_softmax(np.asarray(logits)))


def matrices(model):
    return [x for x in jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, Sharded)) if isinstance(x, Sharded)]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return functools.cache(
        functools.partial(samesay.model.load, tiny.write(tmp_path_factory.mktemp("wide"), **tiny.WIDE))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "devices", "own"),
    [
        (8, 4, 64, 4, (2, 1)),
        (8, 2, 20, 4, (2, 1)),  # each key head is on two devices, and a cut would split a group of weights
        pytest.param(15, 5, 64, 4, (6, 2), marks=pytest.mark.slow),  # the last two devices are filled up
        pytest.param(6, 1, 64, 4, (2, 1), marks=pytest.mark.slow),
        pytest.param(6, 2, 20, 3, (3, 1), marks=pytest.mark.slow),
        pytest.param(6, 2, 20, 1, (6, 2), marks=pytest.mark.slow),
    ],
)
def test_any_number_of_heads_on_any_number_of_devices(tmp_path, heads, kv_heads, head_dim, devices, own):
    changes = tiny.WIDE | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    changes |= {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": head_dim == 20}
    model, one = (samesay.model.load(tiny.write(tmp_path, **changes), mesh=x).model for x in (mesh(devices), None))
    assert_same_bits(logprobs(model), logprobs(one))
    assert (model.division.heads, model.division.kv_heads) == own
    expected = oracle.logprobs(tiny.weights(**changes), tiny.CONFIG | changes, TOKENS)
    np.testing.assert_allclose(logprobs(model), expected, atol=1e-4)


def test_a_device_is_sent_its_share_and_no_more(tmp_path, monkeypatch):
    changes = tiny.WIDE | {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
    folder, sent, make = tiny.write(tmp_path, **changes), [], jax.make_array_from_callback

    def watched(shape, sharding, callback, *others):
        return make(shape, sharding, lambda index: sent.append(part := callback(index)) or part, *others)

    monkeypatch.setattr(jax, "make_array_from_callback", watched)
    model = samesay.model.load(folder, mesh=mesh()).model
    whole = sum(x.nbytes for x in tiny.weights(**changes).values() if x.ndim == 2)
    assert sum(part.nbytes for part in sent if part.ndim == 2) == whole
    assert sum(x.arrays[0].addressable_shards[3].data.nbytes for x in matrices(model)) == whole / 4
    assert sum(x.addressable_shards[3].data.nbytes for x in model.empty_cache(1).layers) == 2 * 16 * 2 * 64 * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "quant", [pytest.param("int8", marks=pytest.mark.long), "int4", pytest.param("nf4", marks=pytest.mark.long)]
)
def test_quantised_shards_are_the_same_weights_however_they_are_made(load, tmp_path, quant):
    whole, sharded = load(quant=quant), load(quant=quant, mesh=mesh())
    assert (sharded.recipe, sharded.fingerprint) == (whole.recipe, whole.fingerprint)
    assert weights_digest(sharded.model) == weights_digest(whole.model)
    samesay.model.save(sharded, tmp_path / "saved")
    assert_same_bits(logprobs(sharded.model), expected := logprobs(whole.model))
    for other in (
        samesay.model.load(tmp_path / "saved", mesh=mesh()).model,
        jax.jit(samesay.model.quantize, static_argnums=1)(load(mesh=mesh()).model, quant),
    ):
        assert weights_digest(other) == weights_digest(whole.model)
        assert_same_bits(logprobs(other), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_without_the_promise_a_mesh_has_fewer_exchanges_and_nearly_the_same_result(tmp_path, family):
    folder = families.write(tmp_path, family, **tiny.WIDE)
    kept, cheap = (samesay.model.load(folder, mesh=mesh(), invariant=x).model for x in (True, False))
    texts = [jax.jit(forward).lower(x, x.empty_cache(3), BATCH).as_text() for x in (kept, cheap)]
    # One block stands for both where they are alike. The embedding has a sum, and the head a gather.
    blocks = 1 + (family != "llama")
    counts = [(text.count('.all_gather"'), text.count('.all_reduce"')) for text in texts]
    assert counts == [(1 + 4 * blocks, 1), (1, 1 + 2 * blocks)]
    np.testing.assert_allclose(logprobs(cheap), logprobs(kept), atol=1e-4)


@pytest.mark.long
def test_a_mesh_may_be_explicit_be_the_current_one_and_have_other_axes(tmp_path):
    folder, sampling = tiny.write(tmp_path, **tiny.WIDE), Sampling(seed=1, max_tokens=3)
    square = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    [expected] = samesay.load(folder, mesh=mesh(2)).generate([[5]], sampling)
    with jax.set_mesh(square):
        assert samesay.load(folder, mesh=square).generate([[5]], sampling) == [expected]
        model = samesay.model.load(folder, mesh=square, quant="int4").model
        assert np.isfinite(jax.jit(forward)(model, model.empty_cache(3), BATCH)[0]).all()


@pytest.mark.parametrize("bad", [4, "model", jax.make_mesh((4,), ("x",), (AxisType.Auto,))])
def test_what_is_not_a_mesh_with_a_model_axis_is_refused(folder, bad):
    with pytest.raises(InputError, match="with an axis 'model'"):
        samesay.load(folder, mesh=bad)
