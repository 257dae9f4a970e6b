"""Trained heads draft what one pass over the whole sequence would, and change no reply."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import samesay
from samesay import CheckpointError, InputError, Sampling
from samesay.model.checkpoints.heads import load_eagle, load_multi_token
from samesay.model.files.folder import Files
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from samesay.serving.speculative.lookup import Lookup
from samesay.serving.speculative.speculator import Speculator
from tests import families, heads, tiny
from tests.compiling import compilations

GREEDY, WIDTH = Sampling(temperature=0, seed=0, max_tokens=30, ignore_eos=True), 80
PROMPTS = [tiny.tokens(37), [*tiny.tokens(32), 7, 8], [9]]
SMALL = {"num_pages": 7, "max_step_tokens": 16, "max_batch": 4}


@pytest.fixture(autouse=True)
def only_heads(monkeypatch):
    monkeypatch.setattr(Lookup, "guess", lambda *_: [])


@pytest.fixture
def proposals(monkeypatch):
    """Each sequence's tokens, and the drafts that followed."""
    seen, real = [], Speculator.propose

    def propose(self, drawing, tokens, cache, sampler, *, ahead):
        if made := real(self, drawing, tokens, cache, sampler, ahead=ahead):
            seen.extend((list(x.tokens), made.fetch(sampler)[x.slot]) for x in made.counts)
        return made

    monkeypatch.setattr(Speculator, "propose", propose)
    return seen


def padded(tokens):
    return np.pad(np.int32(tokens), (0, WIDTH - len(tokens)))


def assert_chains(model, head, proposals):
    """Every draft is the best of the head's logits, with the model's features and then with its own."""
    for tokens, drafts in proposals:
        features = np.array(heads.tapped(model, head, padded(tokens)).astype(jnp.bfloat16), np.float32)
        for at, draft in enumerate(drafts, len(tokens) - 2):
            logits, carried = map(np.asarray, heads.run(head, features, padded((tokens + drafts)[1:])))
            assert logits[at].argmax() == (draft if head.shortlist is None else head.shortlist[draft])
            features[at + 1] = carried[at]


@pytest.fixture(scope="module")
def trained(pretrained, tmp_path_factory):
    """An EAGLE-3 head that has learnt the tiny model's replies, two tokens ahead."""
    with Engine(pretrained(), EngineConfig(num_pages=64)) as engine:
        texts = np.stack([padded(x.prompt_tokens + x.tokens) for x in engine.generate(PROMPTS, GREEDY)])
    residual = jax.jit(lambda model: samesay.model.activations(model, texts).residual)(pretrained().model)
    hidden = np.concatenate([residual[tap] for tap in heads.TAPS], axis=2)[:, :-2]
    embedded, wanted = tiny.weights()["model.embed_tokens.weight"][texts[:, 1:-1]], texts[:, 2:, None] == heads.KEPT

    def loss(weights):
        first, stream = jax.vmap(heads.eagle, (None, 0, 0))(weights, hidden @ weights["fc.weight"].T, embedded)
        second, _ = jax.vmap(heads.eagle, (None, 0, 0))(weights, jnp.roll(stream, 1, axis=1), embedded)
        return -jnp.sum(jax.nn.log_softmax(first) + jax.nn.log_softmax(second), where=wanted)

    @jax.jit
    def step(weights, state):
        changes, state = optax.adam(0.01).update(jax.grad(loss)(weights), state)
        return optax.apply_updates(weights, changes), state

    state = optax.adam(0.01).init(weights := heads.eagle_weights())
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for _ in range(25):
            weights, state = step(weights, state)
    return heads.write_eagle(tmp_path_factory.mktemp("eagle"), weights)


@pytest.mark.slow
def test_a_head_that_was_trained_is_accepted_through_hits_chunks_and_preemption(
    folder, pretrained, start, trained, proposals
):
    with samesay.load(folder, draft=trained, draft_tokens=3, **SMALL) as engine:
        assert engine.generate(PROMPTS, GREEDY) == start().generate(PROMPTS, GREEDY)
        stats = engine.stats()
        engine.release_cache()
        assert engine.stats().cache_bytes == 0
        assert engine.generate(PROMPTS[:1], GREEDY) == start().generate(PROMPTS[:1], GREEDY)
    assert min(stats.cached_tokens, stats.preemptions) > 0
    assert 40 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.cache_bytes == 7 * 16 * (3 * 2 * 40 * 4 + 72 * 2)  # three layers, and the features
    assert_chains(pretrained().model, load_eagle(Files(trained, None), pretrained().model, None), proposals)


@pytest.mark.long
@pytest.mark.parametrize("devices", [0, 2])
def test_with_overlap_a_mesh_int4_and_budgets_nothing_changes_and_nothing_compiles(folder, trained, devices):
    mesh = jax.make_mesh((devices,), ("model",), devices=jax.devices()[:devices]) if devices else None
    loaded = samesay.model.load(folder, mesh=mesh)
    head = load_eagle(Files(trained, None), loaded.model, "int8")
    settings = [GREEDY, Sampling(seed=1, temperature=0.2, max_tokens=30), Sampling(seed=1, kv_budget=16, max_tokens=30)]
    config = EngineConfig(draft_tokens=3, overlap=True, max_context=80, max_batch=4, max_step_tokens=16)
    with Engine(loaded, config, "int4", head) as engine, Engine(loaded, config, "int4") as plain:
        expected = plain.generate(PROMPTS, settings)
        engine.warm_up()
        with compilations() as events:
            assert engine.generate(PROMPTS, settings) == expected
        assert (events, engine.stats().accepted_tokens > 10) == ([], True)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("qwen3_5_text", marks=pytest.mark.slow),
        *(pytest.param(x, marks=pytest.mark.long) for x in ("deepseek_v3", "qwen3_next", "qwen3_5_moe_text")),
    ],
)
def test_a_checkpoints_own_head(tmp_path, family, proposals):
    folder, limits = heads.write_multi_token(tmp_path, family), {"num_pages": 16, "max_step_tokens": 16}
    with samesay.load(folder, draft="mtp", draft_tokens=3, **limits) as engine:
        [reply] = engine.generate(PROMPTS[:1], GREEDY)
        assert reply.error is None
        assert engine.score([reply.prompt_tokens + reply.tokens])[0][-30:] == reply.logprobs
    assert len(proposals) > 20
    model = samesay.model.load(folder).model
    assert_chains(model, head := load_multi_token(Files(folder, None), model, None), proposals)
    assert head.head.matrix.arrays[0] is model.head.matrix.arrays[0]


def test_eagle_is_the_plain_one(pretrained, tmp_path):
    weights, tokens = heads.eagle_weights(), padded(tiny.tokens(WIDTH))
    head = load_eagle(Files(heads.write_eagle(tmp_path, weights), None), pretrained().model, None)
    features = np.random.RandomState(0).normal(size=(WIDTH, 72)).astype("f")
    expected = jax.jit(heads.eagle)(weights, features, tiny.weights()["model.embed_tokens.weight"][tokens])
    np.testing.assert_allclose(np.hstack(heads.run(head, features, tokens)), np.hstack(expected), atol=2e-5)
    assert np.flatnonzero(head.shortlist < len(heads.KEPT)).tolist() == heads.KEPT.tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 96}, "for a model of width 96, not 72"),
        ({"vocab_size": 400}, "for a model of 400 tokens, not 301"),
        ({"eagle_config": None}, r"reads layers \[2, 1, -1\], but the model has 2"),
        ({"num_hidden_layers": 2}, "num_hidden_layers is 2"),
        ({"fc_norm": True}, "fc_norm is True"),
        ({"norm_before_fc": True}, "lacks the tensor input_norm.weight"),
        ({"speculators_model_type": "dflash"}, "only 'eagle3' is supported"),
        ({"draft_vocab_size": 200}, r"d2t has shape \(258,\)"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(pretrained, tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        load_eagle(Files(heads.write_eagle(tmp_path, heads.eagle_weights(), **changes), None), pretrained().model, None)


def test_tensors_that_a_heads_config_does_not_announce_get_a_warning(pretrained, tmp_path):
    heads.write_eagle(tmp_path, heads.eagle_weights() | {"fc.bias": np.ones(72, "f")})
    with pytest.warns(UserWarning, match=r"no use for 1 tensors, such as fc\.bias"):
        load_eagle(Files(tmp_path, None), pretrained().model, None)


@pytest.mark.parametrize(
    "context", [pytest.param(8, marks=pytest.mark.slow), *(pytest.param(x, marks=pytest.mark.long) for x in (2, 3))]
)
def test_a_head_drafts_after_warming_up_even_with_its_cache_released(folder, tmp_path, context):
    limits = {"max_context": context, "max_batch": 1, "max_step_tokens": 4}
    head = heads.write_eagle(tmp_path, heads.eagle_weights())
    with samesay.load(folder, draft=head, draft_tokens=1, **limits) as engine:
        engine.release_cache()
        engine.warm_up()
        [reply] = engine.generate([[9]], Sampling(seed=0, max_tokens=context - 1, ignore_eos=True))
        assert (len(reply.tokens), engine.stats().drafted_tokens > 0) == (context - 1, context > 3)


def test_arguments_that_a_head_cannot_honour_are_refused(folder, tmp_path):
    with pytest.raises(InputError, match="have a multi-token head, not llama"):
        samesay.load(folder, draft="mtp")
    with pytest.raises(InputError, match="draft is 'mtp:', which lacks a model's name"):
        samesay.load(folder, draft="mtp:")
    with pytest.raises(InputError, match="a vocabulary of its own"):
        samesay.load(folder, draft=heads.write_eagle(tmp_path / "eagle", {}), draft_vocabulary=9)


@pytest.mark.long
def test_a_saved_model_takes_the_head_of_its_original(tmp_path):
    original, saved = heads.write_multi_token(tmp_path / "original", "qwen3_5_text"), tmp_path / "saved"
    samesay.model.save(samesay.model.load(original, quant="int8"), saved)
    with pytest.raises(InputError, match='name the original, as in draft="mtp:NAME"'):
        samesay.load(saved, draft="mtp")
    with pytest.raises(CheckpointError, match="saved without its multi-token head"):
        samesay.load(families.write(tmp_path / "bare", "qwen3_5_text"), draft="mtp")
    with samesay.load(saved, draft=f"mtp:{original}", draft_tokens=2, draft_vocabulary=200) as engine:
        assert engine.generate(PROMPTS, GREEDY) == samesay.load(saved).generate(PROMPTS, GREEDY)
        assert engine.stats().drafted_tokens > 50
