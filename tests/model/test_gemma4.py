"""Shared keys, per-layer inputs and heads that differ by layer. tests/real compares Gemma 4 with transformers."""

import dataclasses

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import softmax

import samesay
from samesay import CheckpointError, Sampling
from samesay.cache import Span, make_batch
from samesay.cache.budget import Budget
from samesay.decode.eviction import evict, make_eviction
from samesay.kernels import backend, probe, trials
from samesay.model import Adapter, activations, adapt, load, logits, placement, score
from samesay.model.causal import own_forward
from samesay.model.checkpoints.checkpoint import Checkpoint, Target
from samesay.model.families import gemma4
from samesay.model.files.folder import Files
from samesay.model.layers import Step
from samesay.model.lora import adapting
from samesay.model.parameters import is_matrix, parameters, plain_rows
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from tests import families, tiny
from tests.model.test_families import Repeating, assert_calibration_pays_and_is_saved, config_of

FAMILY, SLIDING, FULL = "gemma4_text", "sliding_attention", "full_attention"
TOKENS = tiny.tokens(50)
# Everything at once. Four devices fill up the three key heads of a window, and copy the one of a full layer.
ALL = {"num_key_value_heads": 3, "attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}
ALL |= {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 150}


def blank(folder, target=None, **changes):
    tiny.write_json(tiny.write(folder, {}) / "config.json", families.CONFIGS[FAMILY] | {"model_type": FAMILY} | changes)
    return Checkpoint(Files(folder, None), target).empty("bfloat16", tied=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_activation": "gelu"},
        {"use_bidirectional_attention": "all"},
        {"vocab_size_per_layer_input": 300},
        {"num_kv_shared_layers": 3},
        {"num_kv_shared_layers": 4},
        {"num_kv_shared_layers": 9},
        {"per_layer_config": {"1": {"head_dim": 28}}},
        {"per_layer_config": {"1": {"intermediate_size": 28}}},
        {"per_layer_config": {"4": {}}},
        {"top_k_experts": 8, "num_experts": 7, "enable_moe_block": True},
        {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"partial_rotary_factor": 0.5},
        {"sliding_window": None},
    ],
    ids=str,
)
def test_a_value_that_it_cannot_follow_is_refused_by_name(tmp_path, changes):
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        config_of(tmp_path, FAMILY, **changes)


def test_the_full_layers_heads_are_read_in_either_spelling(tmp_path):
    named = config_of(tmp_path, FAMILY, **ALL)
    assert named.head_sizes == ((6, 3, 20), (6, 1, 28))
    listed = {layer: {"head_dim": 28, "num_key_value_heads": 1} for layer in ("01", "03")}
    assert config_of(tmp_path, FAMILY, **ALL, per_layer_config=listed, global_head_dim=8) == named
    assert config_of(tmp_path, FAMILY, **ALL | {"attention_k_eq_v": False}).head_sizes[1] == (6, 3, 28)
    assert config_of(tmp_path, FAMILY, per_layer_config={}).head_sizes == ((6, 2, 20),)


def test_layers_that_share_keys_take_no_cache(tmp_path):
    shape = {"num_hidden_layers": 35, "layer_types": [*[SLIDING] * 4, FULL] * 7, "num_key_value_heads": 1}
    shape |= {"head_dim": 256, "global_head_dim": 512}
    sharing, whole = (blank(tmp_path, **shape, num_kv_shared_layers=count) for count in (20, 0))
    assert sharing.owners == (*range(15), *[13, 13, 13, 13, 14] * 4)
    for model, (sliding, full) in ((sharing, (12, 3)), (whole, (28, 7))):
        expected = 2 * 2 * (sliding * 256 + full * 512)
        assert model.cache_bytes_per_token() == expected
        assert model.pool_shapes([1, 1], 16, None).nbytes == 16 * expected
    assert sharing.cache_bytes_per_token("int8") == 2 * (12 * 258 + 3 * 514)


def test_each_kind_of_head_is_probed_as_a_device_has_it(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(backend, "choose", lambda _, needs, **__: asked.append(needs))
    blank(tmp_path, Target(jax.make_mesh((4,), ("model",))), **ALL)
    found = {trial.arguments[2:5] for trial in trials._trials(*asked, (1,)) if trial.run is probe.attention}
    assert found == {(2, 1, 20), (2, 1, 28)}


@pytest.mark.slow
def test_keys_weights_in_a_layer_that_shares_are_left_out_and_blocks_are_traced_once(tmp_path, monkeypatch, recwarn):
    shape = {"num_hidden_layers": 8, "layer_types": [SLIDING, FULL] * 4}
    tensors = load_file(families.write(tmp_path, FAMILY, **shape, num_kv_shared_layers=4) / "model.safetensors")
    spare = {name.replace(".1.", ".5."): x for name, x in tensors.items() if ".1.self_attn." in name} | tensors
    assert len(spare) == len(tensors) + 3
    tiny.save_file(spare | {"model.layers.8.self_attn.k_norm.weight": np.ones(2, "f")}, tmp_path / "model.safetensors")
    model = load(tmp_path).model
    [warning] = [str(x.message) for x in recwarn if "no use for" in str(x.message)]
    assert "no use for 1 tensors, such as model.layers.8." in warning

    pair = np.ones((2, 72), "f"), np.ones((168, 2), "f")
    adapter = Adapter.new(model, jax.random.key(0), rank=2, targets=["5.self_attn.q_proj"])
    adapter = dataclasses.replace(adapter, weights=adapter.weights | {"model.layers.5.self_attn.v_proj": pair})
    assert list(adapting.check(model, adapter)) == ["model.layers.5.self_attn.q_proj"]

    calls, call = [], gemma4.Block.__call__
    monkeypatch.setattr(gemma4.Block, "__call__", lambda *given: calls.append(1) or call(*given))
    jax.eval_shape(own_forward, model, model.cache_shapes(1, 16, None), jax.device_put(make_batch([Span([5], 0, [0])])))
    assert len(calls) == 4  # with a window or not, and sharing or not


@pytest.mark.parametrize(
    "quant", [pytest.param("int8", marks=pytest.mark.slow), pytest.param("int4", marks=pytest.mark.long)]
)
def test_large_matrices_are_rounded_in_pieces_to_the_same_weights(tmp_path, monkeypatch, quant):
    whole, shapes, rounded = load(families.write(tmp_path, FAMILY), quant=quant), [], placement._rounded
    monkeypatch.setattr(placement, "_MOST_AT_ONCE", 13_000)
    monkeypatch.setattr(placement, "_rounded", lambda piece, how: shapes.append(piece.shape) or rounded(piece, how))
    assert load(tmp_path, quant=quant).fingerprint == whole.fingerprint
    assert {(295, 44), (6, 44)} < set(shapes)  # the 301 rows of the second embedding


@pytest.mark.slow
def test_layers_that_share_pages_keep_the_slots_that_they_attend_to_together(tmp_path):
    model, budget, pages = load(families.write(tmp_path, FAMILY)).model, Budget.of(50), [3, 0, 2, 1]

    @jax.jit
    def run(model, batch):
        seen = []

        class Watched(Step):
            def attend(self, qkv, *others):
                seen.append(qkv)
                return super().attend(qkv, *others)

        step = Watched(**vars(model.step_of(batch)))
        return model.hidden(model.empty_cache(4), batch, step, lambda _, block, *given: block(*given))[1], seen

    before, seen = run(model, make_batch([Span(TOKENS, 0, pages)]))
    after = jax.jit(evict)(model, before, make_eviction(TOKENS, budget, pages, pages[:3], 16))

    def slots(cache, layer, width):
        paged = model.kernels.from_pages(cache.layers[layer][np.array(pages)], width)
        return np.asarray(paged).reshape(-1, 2, 2, width)

    def kept(head, layers):
        queries = np.concatenate([seen[layer][:, 3 * head : 3 * head + 3] for layer in layers], axis=1)
        scores = np.einsum("qgd,kd->gqk", queries, seen[1][:, 6 + head])
        weights = softmax(np.where(np.tri(50, dtype=bool), scores, -np.inf), axis=-1)
        importance = weights[:, -budget.window :].sum((0, 1))
        importance[: budget.first] = importance[-budget.recent :] = np.inf
        return sorted(np.argsort(-importance)[: budget.kept])

    for head in range(2):
        assert kept(head, [1]) != kept(head, [1, 3]) != kept(head, [3])
        assert (slots(after, 1, 28)[: budget.kept, :, head] == slots(before, 1, 28)[kept(head, [1, 3]), :, head]).all()
    assert (slots(after, 0, 20)[: budget.kept] == slots(before, 0, 20)[50 - budget.kept : 50]).all()


@pytest.mark.slow
def test_an_engine_gives_the_bits_of_a_whole_pass_while_its_windows_give_pages_back(tmp_path):
    folder, vector = families.write(tmp_path, FAMILY), np.linspace(-1, 1, 72, dtype=np.float32)
    sampling = Sampling(seed=1, max_tokens=40, ignore_eos=True, steer=[samesay.Steer(0, vector)])
    loaded = load(folder, quant="int8")
    with Engine(loaded, EngineConfig(num_pages=8, max_batch=1, max_step_tokens=4), "int8", None) as engine:
        [reply] = engine.generate([TOKENS], sampling)
        assert engine._core.inputs.config.pool_pages == (3, 8)  # where the 90 tokens take 6
    patch = {("residual", 0): lambda x: x + vector[None, None]}
    scored = jax.jit(lambda model, tokens: score(model, tokens, patch=patch, kv_quant="int8"))
    assert scored(loaded.model, np.array([TOKENS + reply.tokens]))[0, 49:].tolist() == reply.logprobs


@pytest.mark.long
@pytest.mark.parametrize(("quant", "kv_quant"), [("int4", "int8"), (None, None)])
def test_a_mesh_gives_one_devices_bits_with_drafts_an_adapter_and_eviction(tmp_path, quant, kv_quant):
    folder, replies = families.write(tmp_path, FAMILY, **ALL), []
    sampling = Sampling(seed=1, max_tokens=30, ignore_eos=True, logit_bias={9: 6}, kv_budget=16, adapter="a")
    for mesh, drafter in ((None, None), (jax.make_mesh((4,), ("model",)), Repeating())):
        loaded = load(folder, quant=quant, mesh=mesh)
        limits = EngineConfig(num_pages=16, max_step_tokens=4, draft_tokens=drafter and 3)
        with Engine(loaded, limits, kv_quant, drafter) as engine:
            engine.load_adapter("a", families.random_adapter(loaded.model, rank=2))
            replies += engine.generate([[5, 6, 7]], sampling)
            stats = engine.stats()
    assert stats.evictions > 1
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert (replies[0].tokens, replies[0].logprobs) == (replies[1].tokens, replies[1].logprobs)


@pytest.mark.long
def test_the_pure_loop_gives_the_bits_of_a_whole_pass(tmp_path):
    model = load(families.write(tmp_path, FAMILY, **ALL), dtype="bfloat16").model
    adapted = adapt(model, families.random_adapter(model, rank=2))
    made = samesay.decode.generate(adapted, [TOKENS], Sampling(seed=1, max_tokens=9, ignore_eos=True))
    assert (jax.jit(score)(adapted, np.array([TOKENS + made.tokens[0].tolist()]))[:, 49:] == made.logprobs).all()


@pytest.mark.long
def test_a_patch_in_an_owner_reaches_the_layers_that_share_its_keys(tmp_path):
    model, tokens = load(families.write(tmp_path, FAMILY)).model, np.array([TOKENS])
    plain = jax.jit(activations)(model, tokens)

    def run(**patches):
        return jax.jit(lambda model: logits(model, tokens, patch=dict(patches.values())))(model)

    expected, restored = run(), (("residual", 3), lambda _: plain.residual[3])
    assert (run(a=(("attention", 1), lambda x: x), b=(("mlp", 2), lambda x: x), c=restored) == expected).all()
    # Layer 3 has its input back, so only the keys of layer 1 can tell it of the change.
    assert np.abs(run(a=(("residual", 1), lambda x: -x), c=restored) - expected).max() > 0.1


@pytest.mark.long
def test_it_can_be_calibrated_and_saved(tmp_path, pytestconfig):
    inputs = assert_calibration_pays_and_is_saved(tmp_path, pytestconfig, FAMILY).inputs
    assert (inputs.embedding.matrix.form, inputs.projection.matrix.form) == ("int8", "int4")


@pytest.mark.long
def test_a_mesh_gives_one_devices_gradients_unless_it_copies_any_layers_key_head(tmp_path):
    folder, tokens = families.write(tmp_path, FAMILY), np.array([TOKENS[:24]])
    gradient = jax.jit(jax.grad(lambda model: score(model, tokens).mean()))
    alone, shared = (gradient(load(folder, mesh=mesh).model) for mesh in (None, jax.make_mesh((2,), ("model",))))
    for (name, a), (_, b) in zip(parameters(alone), parameters(shared), strict=True):
        a, b = (np.asarray(plain_rows(x)[0] if is_matrix(x) else x) for x in (a, b))
        np.testing.assert_allclose(b, a, atol=1e-4 * np.abs(a).max(), err_msg=name)
    copying = blank(tmp_path, Target(jax.make_mesh((2,), ("model",))), **ALL)  # only its full layers have one key head
    with pytest.raises(samesay.InputError, match="copies of a key head"):
        score(copying, tokens)


@pytest.mark.long
@pytest.mark.parametrize("chosen", ["xla", "gpu-interpreted", "tpu-interpreted"])
def test_the_other_kernels_agree_and_score_as_they_decode(tmp_path, monkeypatch, chosen):
    plain, prompt = load(folder := families.write(tmp_path, FAMILY)).model, TOKENS[:22]
    monkeypatch.setenv("SAMESAY_KERNELS", chosen)
    with samesay.load(folder, num_pages=8, max_step_tokens=16) as engine:
        [reply] = engine.generate([prompt], Sampling(seed=1, max_tokens=4, ignore_eos=True))
        assert engine.score([prompt + reply.tokens])[0][-4:] == reply.logprobs
    assert reply.record["setup"]["kernels"] == chosen
    expected = jax.jit(score)(plain, np.array([prompt + reply.tokens]))
    np.testing.assert_allclose(reply.logprobs, expected[0, -4:], atol=1e-4)
