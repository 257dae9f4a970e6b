"""Comparisons with transformers, on real checkpoints and on small random ones that it reads too."""

import jax
import numpy as np
import pytest

import samesay
from samesay.cache import Span, make_batch
from samesay.cache.batch import BatchShape
from tests import tiny

pytestmark = pytest.mark.real

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "Why is the sky blue? Explain it at length."}]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def their_logprobs(model, tokens):
    import torch
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return theirs(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def largest_error(engine, model, tokens):
    expected = their_logprobs(model, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
    return np.abs(engine.score([tokens])[0] - expected).max()


@pytest.fixture(scope="module")
def small():
    with samesay.load(SMALL, dtype="float32") as engine:
        yield engine


@pytest.fixture(scope="module")
def small_model():
    return samesay.model.load(SMALL, dtype="float32").model


def test_64_greedy_tokens_and_their_alternatives_agree(small):
    [reply] = small.generate([CHAT], samesay.Sampling(temperature=0, max_tokens=64, top_logprobs=20))
    expected = their_logprobs(SMALL, reply.prompt_tokens + reply.tokens)[-65:-1]
    assert reply.tokens == expected.argmax(axis=1).tolist()
    error = max(
        abs(row[token] - x) for row, top in zip(expected, reply.top_logprobs, strict=True) for token, x in top.items()
    )
    print(f"largest error among the top 20: {error:.1e}")
    assert error < 1e-3


@pytest.mark.long
def test_logprobs_of_a_long_text_agree(small, pytestconfig):
    tokens = small.tokenizer.encode((pytestconfig.rootpath / "LICENSE").read_text())[:2048]
    error = largest_error(small, SMALL, tokens)
    print(f"largest error over {len(tokens)} tokens: {error:.1e}")
    assert error < 1e-3


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        pytest.param([{"role": "user", "content": "Name a fruit."}], {"length_penalty": 1.0}, marks=pytest.mark.long),
        ([{"role": "user", "content": "Say hello. " * 20}], {"length_penalty": 0.5, "min_tokens": 4}),
        pytest.param("The best thing about the sea is", {"length_penalty": 2.0}, marks=pytest.mark.long),
    ],
)
def test_beam_search_returns_their_sequences(small, prompt, settings):
    import torch
    import transformers

    torch.set_num_threads(1)  # its threads spin, and another test has the other core
    replies = small.generate([prompt], samesay.Sampling(beams=4, n=4, max_tokens=20, **settings))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32).generate(
        torch.tensor([replies[0].prompt_tokens]),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=20,
        min_new_tokens=settings.get("min_tokens"),
        length_penalty=settings["length_penalty"],
        pad_token_id=0,
    )
    sequences = theirs[:, len(replies[0].prompt_tokens) :].tolist()
    assert [reply.tokens for reply in replies] == [x[: x.index(2) + 1] if 2 in x else x for x in sequences]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7},
        {"top_k": 20},
        {"top_p": 0.9},
        {"min_p": 0.02},
        {"typical_p": 0.6},
        {"repetition_penalty": 1.6},
        {"logit_bias": {2: 14.0, 260: -3.0}},
        {"logit_bias": {2: 14.0}, "min_tokens": 5},
        {"temperature": 1.4, "top_k": 200, "top_p": 0.95, "min_p": 0.01, "typical_p": 0.8, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_each_filter_and_penalty_agrees_on_the_same_logits(small_model, small, settings):
    """A token's sampling logprob is theirs only if the two keep the same tokens, with the same logits."""
    import torch
    from transformers import generation

    [reply] = small.generate(["The sea is"], samesay.Sampling(seed=1, max_tokens=24, **settings))
    tokens, start = reply.prompt_tokens + reply.tokens, len(reply.prompt_tokens)
    stages = {
        "logit_bias": lambda x: generation.SequenceBiasLogitsProcessor([[[token], bias] for token, bias in x.items()]),
        "repetition_penalty": generation.RepetitionPenaltyLogitsProcessor,
        "min_tokens": lambda x: generation.MinNewTokensLengthLogitsProcessor(start, x, [2]),
        "temperature": generation.TemperatureLogitsWarper,
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
        "typical_p": generation.TypicalLogitsWarper,
    }
    chain = generation.LogitsProcessorList(make(settings[name]) for name, make in stages.items() if name in settings)
    batch = make_batch([Span(tokens, 0, [0, 1], len(tokens))], BatchShape(32, 32, 1, 2))
    logits = torch.tensor(np.asarray(jax.jit(samesay.model.forward)(small_model, small_model.empty_cache(2), batch)[0]))
    expected = [
        chain(torch.tensor([tokens[:at]]), logits[at - 1 : at].clone()).log_softmax(-1)[0, tokens[at]].item()
        for at in range(start, len(tokens))
    ]
    np.testing.assert_allclose(reply.sampling_logprobs, expected, atol=2e-5)


@pytest.mark.long
def test_mirostat_holds_its_target_surprise(small):
    """It can only cut tokens off, so the temperature must leave more surprise than the target."""
    sampling = samesay.Sampling(seed=1, mirostat_tau=3, temperature=1.3, max_tokens=300, ignore_eos=True)
    [reply] = small.generate(["Once upon a time"], sampling)
    assert -np.mean(reply.sampling_logprobs[50:]) / np.log(2) == pytest.approx(3, abs=0.15)


def test_tokens_and_rendered_chats_agree(small):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(SMALL)
    for text in ["  two  spaces\n\n\ttab ", "небо 空 👩‍🔬 é", "<|im_start|>user 1234.5"]:
        assert small.tokenizer.encode(text) == theirs.encode(text)
        chat = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
        for messages in (chat, chat[1:]):
            expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert small.tokenizer.encode_chat(messages, allow_control_tokens=True) == expected
            assert (small.tokenizer.encode_chat(messages) == expected) == ("<|im_start|>" not in text)


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 500000.0},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **LLAMA3}},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.3}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    ],
    ids=str,
)
def test_rope_scalings_and_biases_agree_at_late_positions_with_an_odd_head_size(tmp_path, changes):
    folder = tiny.write(tmp_path, max_position_embeddings=2048, **changes)
    with samesay.load(folder) as engine:
        assert largest_error(engine, folder, tiny.tokens(2048)) < 1e-3


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_tied_embeddings_agree(tmp_path, head):
    weights = tiny.weights(tie_word_embeddings=head != "different")
    if head == "equal":
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    folder = tiny.write(tmp_path, weights, tie_word_embeddings=True)
    with samesay.load(folder) as engine:
        assert largest_error(engine, folder, tiny.tokens(50)) < 1e-4


def test_a_sharded_checkpoint_that_transformers_saved_agrees(tmp_path):
    import transformers

    source, saved = tiny.write(tmp_path / "source"), tmp_path / "saved"
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(saved, max_shard_size="100KB")
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(saved)
    assert len(list(saved.glob("*.safetensors"))) > 2
    with samesay.load(saved) as engine:
        assert largest_error(engine, saved, engine.tokenizer.encode_chat(CHAT)) < 1e-4
