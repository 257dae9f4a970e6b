"""The int4 and int3 caches, through each door. The kernels have tests of their own."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import samesay
from samesay import InputError, Sampling, decode
from samesay.cli.main import main
from samesay.lab import Variant, evaluate, inspect
from samesay.lab.promise import Trial
from samesay.model import load, score
from samesay.model.whole.balancing import balances
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from samesay.serving.execution.sizing import resolve
from tests import families, tiny
from tests.lab.test_quantizing import TEXT
from tests.serving.server.conftest import serve  # noqa: F401

PROMPT, LIMITS = tiny.tokens(150), {"max_batch": 4, "max_step_tokens": 16, "num_pages": 160}
SAMPLING = Sampling(seed=3, max_tokens=50, ignore_eos=True)


@pytest.fixture(scope="module")
def reply(pretrained):
    with Engine(pretrained(), EngineConfig(**LIMITS), "int4") as engine:
        return engine.generate([PROMPT], SAMPLING)[0]


def test_a_prefix_is_found_once_its_unrounded_pages_are_gone(start, reply):
    engine = start(kv_quant="int4", **LIMITS)
    engine.generate([PROMPT[:140]], dataclasses.replace(SAMPLING, max_tokens=1))
    [loop] = engine._executor._replicas.loops
    history, recent = loop.scheduler.cache.pools
    assert (history.num_pages, recent.num_pages) == (160, 21)
    engine.generate([tiny.tokens(100, seed) for seed in (1, 2, 3, 4)], dataclasses.replace(SAMPLING, max_tokens=1))
    assert (engine.generate([PROMPT], SAMPLING), engine.stats().cached_tokens) == ([reply], 128 - 16)
    assert (engine.generate([PROMPT], SAMPLING), engine.stats().cached_tokens) == ([reply], 128 - 16 + 144)
    assert reply.record["model"]["kv_quant"] == "int4"


@pytest.mark.long
def test_only_the_first_page_is_computed_again_however_large_a_step_is(start, reply):
    engine = start(kv_quant="int4", **LIMITS | {"max_step_tokens": 256})
    engine.generate([PROMPT], dataclasses.replace(SAMPLING, max_tokens=1))
    recent = engine._executor._replicas.loops[0].scheduler.cache.pools[1]
    recent.release([recent.take() for _ in range(recent.num_pages)], keep=False)
    assert (engine.generate([PROMPT], SAMPLING), engine.stats().cached_tokens) == ([reply], 128 - 16)


def test_new_weights_get_their_own_balance(start, reply, tmp_path):
    other = load(tiny.write(tmp_path, tiny.weights(seed=1)))
    with Engine(other, EngineConfig(**LIMITS), "int4") as engine:
        assert engine.generate([PROMPT], SAMPLING)[0].logprobs != reply.logprobs
        compilations = engine.stats().compilations
        engine.update_weights(start()._core.weights.pretrained.model)
        assert (engine.generate([PROMPT], SAMPLING), engine.stats().compilations) == ([reply], compilations)


def test_a_small_pool_is_not_outweighed_by_its_unrounded_tokens(pretrained):
    def pools(num_pages):
        return resolve(EngineConfig(num_pages=num_pages), pretrained().model, None, "int4", None).pool_pages

    assert (pools(400), pools(4000)) == ((400, 9 * 5 + 16), (4000, 63 * 5 + 16))


def test_what_cannot_be_packed_is_refused(start, pretrained, tmp_path):
    with pytest.raises(InputError, match="page_size is 8, but with an int3 cache it must be one of 16, 32, 64"):
        start(kv_quant="int3", page_size=8)
    with pytest.raises(InputError, match="two kinds of page"):
        pretrained().model.empty_cache(4, kv_quant="int4")
    with pytest.raises(InputError, match="kv_quant is 'int4', but this model has latent attention"):
        samesay.load(families.write(tmp_path, "deepseek_v3"), kv_quant="int4")


def test_a_token_takes_its_codes_and_two_scales(pretrained):
    sizes = [pretrained().model.cache_bytes_per_token(kv_quant) for kv_quant in ("int4", "int3")]
    assert sizes == [2 * 2 * 2 * (32 * bits // 8 + 2) for bits in (4, 3)]  # heads of 20 are padded to 32


@pytest.mark.slow
def test_score_has_the_engines_bits_and_only_later_blocks_feel_the_rounding(pretrained, reply):
    tokens, model = np.array([PROMPT + reply.tokens]), pretrained().model
    rounded, exact = (
        np.asarray(jax.jit(lambda m, x=x: score(m, tokens, kv_quant=x))(model))[0] for x in ("int4", None)
    )
    assert rounded[-50:].tolist() == reply.logprobs
    gaps = np.abs(rounded - exact)[-199:]
    assert gaps[:64].max() < 1e-4 < gaps[64:].mean() < 0.4


@pytest.mark.slow
def test_the_kit_has_the_engines_bits_and_rewinds_a_block(pretrained, reply):
    model, tokens = pretrained().model, np.array([PROMPT + reply.tokens])

    def following(logits, at):
        return model.kernels.logprobs(logits, tokens[0, at : at + len(logits)], np.zeros(70, np.int32), 1, np.int32(70))

    _, state = decode.prefill(model, tokens[:, :70], room=130, kv_quant="int4")
    state = decode.rewind(decode.advance(model, state, tokens[:, 70:140])[1], 11)
    logits, state = decode.advance(model, decode.take(state, [0]), tokens[:, 129:199])
    assert following(logits[0], 130).chosen[-50:].tolist() == reply.logprobs
    with pytest.raises(InputError, match="an int4 cache is sure of only 64 tokens"):
        decode.rewind(state, 72)
    again, _ = decode.advance(model, decode.rewind(state, 70), tokens[:, 129:199])
    assert (again == logits).all()


@pytest.mark.long
def test_layers_that_share_pages_advance_by_more_than_a_block(tmp_path):
    model, tokens = load(families.write(tmp_path, "gemma4_text")).model, np.array([tiny.tokens(200)])
    _, state = decode.prefill(model, tokens[:, :100], room=100, kv_quant="int4")
    first, halfway = decode.advance(model, state, tokens[:, 100:150])
    halves = np.concatenate([first, decode.advance(model, halfway, tokens[:, 150:])[0]], axis=1)
    assert (decode.advance(model, state, tokens[:, 100:])[0] == halves).all()


@pytest.mark.long
def test_the_pure_loop_with_a_draft_has_the_engines_bits(pretrained, reply):
    model = pretrained().model
    made = decode.generate(model, np.array([PROMPT]), SAMPLING, kv_quant="int4", draft=pretrained(quant="int4").model)
    assert (made.tokens[0].tolist(), made.logprobs[0].tolist()) == (reply.tokens, reply.logprobs)
    assert made.steps < 50


@pytest.mark.long
def test_beams_and_choices_go_on_from_their_parents_pages(start):
    engine = start(kv_quant="int3", max_batch=4)
    for length in (60, 125):
        best, *_ = engine.generate([PROMPT[:length]], Sampling(beams=3, max_tokens=9, ignore_eos=True))
        assert engine.score([PROMPT[:length] + best.tokens])[0][-9:] == best.logprobs
        assert engine.loglikelihood([(PROMPT[:length], best.tokens[:n]) for n in (2, 9)])[1].logprobs == best.logprobs


@pytest.mark.long
def test_an_adapter_has_no_part_in_the_balance(start, pretrained):
    model, engine = pretrained().model, start(kv_quant="int4")
    engine.load_adapter("a", adapter := families.random_adapter(model))
    [reply] = engine.generate([PROMPT], dataclasses.replace(SAMPLING, adapter="a"))

    def total(adapter):
        logprobs = score(samesay.model.adapt(model, adapter), np.array([PROMPT + reply.tokens]), kv_quant="int4")
        return logprobs.sum(), logprobs

    gradients, logprobs = jax.jit(jax.grad(total, has_aux=True))(adapter)
    assert logprobs[0, -50:].tolist() == reply.logprobs
    assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(gradients))


@pytest.mark.long
def test_balancing_tames_a_key_with_large_channels(tmp_path, monkeypatch):
    """One slow channel of each key has a large bias. Another is large, and its queries as small."""
    tensors = tiny.weights(attention_bias=True)
    for layer in (f"model.layers.{number}.self_attn" for number in range(2)):
        tensors[f"{layer}.k_proj.bias"][9::20] = 40
        for part in ("weight", "bias"):
            tensors[f"{layer}.k_proj.{part}"][5::10] *= 30
            tensors[f"{layer}.q_proj.{part}"][5::10] /= 30
    model, tokens = load(tiny.write(tmp_path, tensors, attention_bias=True, rope_theta=1e6)).model, np.array([PROMPT])
    exact = score(model, tokens)
    balanced = np.abs(score(model, tokens, kv_quant="int4") - exact).mean()
    plain = tuple(np.stack([0 * x[0], 1 + 0 * x[1], 1 + 0 * x[2]]) for x in jax.jit(balances)(model))
    monkeypatch.setattr("samesay.model.whole.passes.balances", lambda _: plain)
    assert balanced < np.abs(score(model, tokens, kv_quant="int4") - exact).mean() / 3


@pytest.mark.long
@pytest.mark.parametrize("budget", [None, 40, 100])
def test_an_evaluation_measures_what_an_engine_computes(start, folder, pretrained, budget):
    _, found = evaluate(folder, TEXT, [Variant(kv_quant="int3", kv_budget=budget)], window=250, windows=1)
    scores = start(kv_quant="int3").score([pretrained().tokenizer.encode(TEXT)[:250]], kv_budget=budget)
    assert found.perplexity == pytest.approx(np.exp(-np.mean(scores)), rel=1e-6)


@pytest.mark.long
def test_eviction_over_int4_loses_little_more_than_eviction_alone(start):
    alone, both = (np.array(start(kv_quant=x).score([tiny.tokens(250)], kv_budget=128)) for x in (None, "int4"))
    exact = np.array(start().score([tiny.tokens(250)]))
    assert np.abs(both - exact).mean() < 1.5 * np.abs(alone - exact).mean()


@pytest.mark.parametrize(
    ("family", "kv_quant"),
    [
        pytest.param("llama", "int3", marks=pytest.mark.slow),
        *(
            pytest.param(family, "int4", marks=pytest.mark.long)
            for family in ("mistral", "gemma2", "gemma4_text", "gpt_oss", "qwen3_5_text", "gpt2")
        ),
    ],
)
def test_the_promises_cases_hold(tmp_path, family, kv_quant):
    findings = list(Trial(load(families.write(tmp_path, family)), kv_quant=kv_quant).findings())
    assert (len(findings), [finding for finding in findings if not finding.held]) == (18, [])


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "qwen3_5_text"])
def test_hybrids_have_the_same_bits_in_score_in_the_kit_and_on_a_mesh(tmp_path, family):
    loaded, budgeted = load(folder := families.write(tmp_path, family)), dataclasses.replace(SAMPLING, kv_budget=100)
    with Engine(loaded, EngineConfig(**LIMITS), "int4") as engine:
        replies = engine.generate([PROMPT] * 2, [SAMPLING, budgeted])
    assert (
        score(loaded.model, np.array([PROMPT + replies[0].tokens]), kv_quant="int4")[0, -50:].tolist()
        == replies[0].logprobs
    )
    assert (
        decode.generate(loaded.model, np.array([PROMPT]), SAMPLING, kv_quant="int4").logprobs[0].tolist()
        == replies[0].logprobs
    )
    with samesay.load(folder, kv_quant="int4", mesh=Mesh(np.array(jax.devices()), ("model",)), **LIMITS) as engine:
        assert [x.logprobs for x in engine.generate([PROMPT] * 2, [SAMPLING, budgeted])] == [
            x.logprobs for x in replies
        ]


@pytest.mark.long
def test_replicas_and_the_lens_read_the_same_codes(folder, reply):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    with samesay.load(folder, kv_quant="int4", mesh=mesh, **LIMITS) as engine:
        replies = engine.generate([tiny.tokens(90, 1), PROMPT], SAMPLING)
        assert min(loop.steps for loop in engine._executor._replicas.loops) > 0
    assert replies[1].logprobs == reply.logprobs
    with samesay.load(folder, kv_quant="int4", **LIMITS) as engine:
        found = inspect(engine, PROMPT, SAMPLING, position=40, lens=True)
    assert np.log(found.lens[-1].probability) == pytest.approx(reply.logprobs[40], abs=1e-5)


@pytest.mark.long
def test_a_batch_job_has_the_engines_bits_and_its_records_replay(folder, reply, tmp_path, capsys):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": PROMPT, "seed": 3, "ignore_eos": True}))
    job = ["batch", str(rows), out := str(tmp_path / "out.jsonl"), "--model", str(folder), "--max-tokens", "50"]
    assert main([*job, "--kv-quant", "int4"]) == 0
    assert json.loads(Path(out).read_text())["logprobs"] == reply.logprobs
    assert main(["replay", out, "--model", str(folder)]) == 0
    assert main([*job, "--kv-quant", "int3"]) == 2
    assert "kv_quant" in capsys.readouterr().err


@pytest.mark.long
def test_a_server_has_the_engines_bits(serve, reply):  # noqa: F811
    assert serve(limits=LIMITS, kv_quant="int4").client.generate([PROMPT], SAMPLING) == [reply]
