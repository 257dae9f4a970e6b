import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import samesay
from samesay import InputError, Sampling
from samesay.decode import generate
from tests import tiny
from tests.decode.test_editing import no_echo

PROMPTS = [tiny.tokens(70), [5], tiny.tokens(9, 1), tiny.tokens(63, 2)]
PADDED = np.array([prompt + [-7] * (70 - len(prompt)) for prompt in PROMPTS], np.int32)
LENGTHS = np.array(list(map(len, PROMPTS)), np.int32)
STATEFUL = {"mirostat_tau": 5, "frequency_penalty": 0.4, "repetition_penalty": 1.2, "processors": [no_echo]}
STOPS = {"stop_tokens": range(100, 130), "min_tokens": 3, "logit_bias": {tiny.END: 2.5, 9: -np.inf}}


def assert_replies(generated, replies):
    generated = jax.device_get(generated)
    for row, reply in enumerate(replies):
        length, padding = generated.lengths[row], generated.tokens.shape[1] - len(reply.tokens)
        assert generated.tokens[row].tolist() == reply.tokens + [-1] * padding
        assert generated.logprobs[row].tolist() == reply.logprobs + [0] * padding
        assert generated.sampling_logprobs[row, :length].tolist() == reply.sampling_logprobs
        assert generated.stopped[row] == (reply.finish_reason == "stop")
    assert len(generated.tokens) == len(replies)


@pytest.mark.parametrize(
    ("settings", "drafts"),
    [
        pytest.param(
            {"top_p": 0.9, "n": 2, "first_sample": 3} | STOPS | STATEFUL, 3, marks=[pytest.mark.slow, pytest.mark.fused]
        ),
        ({"typical_p": 0.9} | STOPS, 0),
        pytest.param({"temperature": 0, "ignore_eos": True, "max_tokens": 200}, 7, marks=pytest.mark.long),
    ],
)
def test_inside_jit_it_gives_the_engines_bits(pretrained, engine, settings, drafts):
    sampling = Sampling(**{"max_tokens": 12} | settings)

    @jax.jit
    def run(model, draft, key):
        return generate(model, PADDED, sampling, key, lengths=LENGTHS, draft=draft, draft_tokens=drafts or 1)

    generated = run(pretrained().model, pretrained(quant="int4").model if drafts else None, jax.random.key(7))
    replies = engine.generate(PROMPTS, dataclasses.replace(sampling, seed=7))
    assert_replies(generated, replies)
    longest = max(len(reply.tokens) for reply in replies)
    assert -(-longest // (drafts + 1)) < generated.steps < longest if drafts else generated.steps == longest
    assert len({len(reply.tokens) for reply in replies}) > 1  # by stop tokens, or by the context


@pytest.mark.slow
def test_inside_pmap_with_a_key_for_each_prompt(pretrained, start):
    sampling, keys = Sampling(max_tokens=9), jax.random.split(jax.random.key(1), (2, 2))

    def run(model, draft, prompts, lengths, keys):
        return generate(model, prompts, sampling, keys, lengths=lengths, draft=draft, kv_quant="int8")

    models = pretrained().model, pretrained(quant="int4").model
    mapped = jax.pmap(run, in_axes=(None, None, 0, 0, 0))(
        *models, PADDED.reshape(2, 2, -1), LENGTHS.reshape(2, 2), keys
    )
    replies = start(kv_quant="int8").generate(
        PROMPTS, [dataclasses.replace(sampling, seed=key) for key in keys.ravel()]
    )
    for device in range(2):
        assert_replies(jax.tree.map(lambda x, device=device: np.asarray(x)[device], mapped), replies[2 * device :][:2])


@pytest.mark.slow
def test_on_a_mesh(folder):
    mesh, sampling = Mesh(jax.devices()[:2], ("model",)), Sampling(seed=3, max_tokens=9)
    model, draft = (samesay.model.load(folder, mesh=mesh, quant=quant).model for quant in (None, "int8"))
    generated = jax.jit(lambda model, draft: generate(model, PADDED[:1], sampling, draft=draft))(model, draft)
    engine = samesay.load(folder, mesh=mesh, draft=folder, draft_quant="int8", draft_tokens=2)
    assert_replies(generated, engine.generate(PROMPTS[:1], sampling))
    assert engine.stats().accepted_tokens > 0


@pytest.mark.slow
def test_the_loop_copies_no_cache(pretrained):
    def temporary(max_tokens):
        model = pretrained(dtype="bfloat16").model
        run = jax.jit(
            lambda model, prompts: generate(model, prompts, Sampling(seed=0, max_tokens=max_tokens), draft=model)
        )
        return run.lower(model, np.ones((64, 2), np.int32)).compile().memory_analysis().temp_size_in_bytes

    two_caches = 2 * 64 * 192 * pretrained(dtype="bfloat16").model.cache_bytes_per_token()
    assert temporary(254) - temporary(62) < 1.1 * two_caches


@pytest.mark.slow
def test_a_bad_row_spoils_no_other(pretrained, engine):
    sampling, prompts = Sampling(seed=1, max_tokens=4), np.array([[5, 6], [5, 999], [5, 6]], np.int32)
    generated = jax.jit(lambda m, n: generate(m, prompts, sampling, lengths=n))(pretrained().model, np.int32([2, 2, 3]))
    assert generated.tokens[0].tolist() == engine.generate([[5, 6]], sampling)[0].tokens
    assert (generated.lengths.tolist(), generated.failed.tolist()) == ([4, 0, 0], [False, True, True])


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"seed": None}, {}, "exactly one seed"),
        ({}, {"key": jax.random.key(0)}, "exactly one seed"),
        ({"seed": None}, {"key": 7}, "must be one threefry key"),
        ({"stop": "."}, {}, "needs the host"),
        ({"beams": 2}, {}, "needs the host"),
        ({"top_logprobs": 2}, {}, "need an engine"),
        ({"stop_tokens": [301]}, {}, "out of range"),
        ({}, {"prompts": [[1, 2], [3]]}, "padded to one width"),
        ({}, {"prompts": [1, 2]}, r"of shape \[prompts, width\]"),
        ({}, {"prompts": [[1.5]]}, "must be integers"),
        ({}, {"prompts": [[5, 301]]}, "token id 301 is out of range"),
        ({}, {"draft": "ngram"}, "needs an engine"),
        ({}, {"lengths": [0]}, "from 1 to 2 tokens"),
        ({}, {"draft_tokens": 0}, "draft_tokens"),
    ],
)
def test_what_it_cannot_do_is_refused(pretrained, settings, arguments, message):
    with pytest.raises(InputError, match=message):
        generate(pretrained().model, sampling=Sampling(**{"seed": 0} | settings), **{"prompts": [[1, 2]]} | arguments)
