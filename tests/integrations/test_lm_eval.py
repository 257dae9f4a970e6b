"""The backend for lm-evaluation-harness, beside the harness's own for transformers."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from samesay import EngineError, InputError, Sampling
from scripts.benchmarks.quiz import quiz
from tests import families, tiny

pytestmark = pytest.mark.real
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "the cat sat on the mat, and then the other cat sat on the table by the wall"


@pytest.fixture(scope="module")
def backend():
    from samesay.integrations.lm_eval import SamesayLM

    return SamesayLM


@pytest.fixture(scope="module")
def both(backend, folder):
    """The two backends on the tiny model, with a context that TEXT does not fit."""
    from lm_eval.models.huggingface import HFLM

    ours = backend(folder, max_length=16, num_pages=64)
    with ours.engine:
        yield ours, HFLM(str(folder), device="cpu", max_length=16)


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, own, index) for index, own in enumerate(arguments)]


def evaluated(backend, questions):
    """The accuracies, and each choice's logprob and whether it is greedy."""
    import lm_eval

    results = lm_eval.evaluate(backend, {"tasks": {"quiz": quiz(questions, seed=0)}}, bootstrap_iters=0)
    choices = [choice for sample in results["samples"]["quiz"] for choice in sample["filtered_resps"]]
    return [results["results"]["quiz"][f"{name},none"] for name in ("acc", "acc_norm")], choices


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.long)])
def test_five_shots_give_the_accuracy_of_transformers_and_the_same_bits_at_any_batch_size(backend, tmp_path, real):
    from lm_eval.models.huggingface import HFLM

    name, questions = (SMALL, 40) if real else (str(tiny.write(tmp_path, max_position_embeddings=2048)), 12)
    runs = []
    for size in (1, "auto"):
        with (ours := backend(name, dtype="float32", batch_size=size)).engine as engine:
            runs.append((evaluated(ours, questions), engine.stats().steps))
    ((accuracy, choices), steps), (batched, fewer) = runs
    assert (batched, fewer < steps) == ((accuracy, choices), True)
    their_accuracy, their_choices = evaluated(HFLM(name, dtype="float32", device="cpu", batch_size=4), questions)
    assert accuracy == their_accuracy
    assert accuracy[0] > (0.25 if real else 0)
    np.testing.assert_allclose(choices, their_choices, atol=2e-3, rtol=0)


@pytest.mark.long
def test_a_packed_cache_gives_the_same_bits_at_any_batch_size(backend, folder):
    asked, found = requests((TEXT * 2, " too"), (TEXT * 2, "."), (TEXT * 3, TEXT)), []
    for kv_quant, size in (("int4", 1), ("int4", "auto"), (None, "auto")):
        with (ours := backend(folder, kv_quant=kv_quant, batch_size=size, num_pages=160)).engine:
            found.append(ours.loglikelihood(asked))
    assert found[0] == found[1] != found[2]


def test_likelihoods_are_those_of_transformers_with_empty_and_long_contexts(both, caplog):
    asked = requests(("of", " the"), ("of ", "the end"), ("", "ab c"), (TEXT, " too"), (TEXT, "."), ("<s>a", " b"))
    ours, theirs = (x.loglikelihood(asked) for x in both)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
    assert "2 of 6 contexts lose their start" in caplog.text


def test_rolling_likelihoods_are_those_of_transformers(both):
    ours, theirs = (x.loglikelihood_rolling(requests((TEXT,), ("ab",), (TEXT[::-1],))) for x in both)
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_greedy_replies_are_those_of_transformers(both):
    [whole] = both[0].generate_until(requests(("of", {"max_gen_toks": 8})))
    stop = next(letter for letter in whole[1:] if letter.isascii() and letter != whole[0])
    settings = {"until": [stop], "max_gen_toks": 8, "do_sample": False, "num_beams": 1}
    ours, theirs = (x.generate_until(requests(("of", settings), (TEXT, {"max_new_tokens": 5}))) for x in both)
    assert ours == theirs
    assert ours[0] == whole.partition(stop)[0]


def test_the_best_beam_is_cut_at_a_stop_string(both):
    [whole] = both[0].engine.generate(["of"], Sampling(beams=2, max_tokens=8))
    settings = {"until": [stop := whole.text[-1]], "max_gen_toks": 8, "num_beams": 2}
    assert both[0].generate_until(requests(("of", settings))) == [whole.text.partition(stop)[0]]


def test_each_repeat_of_a_request_is_another_sample(both):
    ours, _ = both
    first, other = requests(*[("of", {"do_sample": True, "top_k": 50, "max_gen_toks": 6})] * 2)
    texts = [x.text for x in ours.engine.generate(["of"], Sampling(seed=0, n=2, top_k=50, max_tokens=6))]
    assert ours.generate_until([first, first, other]) == [texts[0], texts[1], texts[0]]
    assert texts[0] != texts[1]


def test_chats_are_rendered_as_transformers_renders_them(both):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    for arguments in ((chat, True), ([*chat, {"role": "assistant", "content": "It is"}], False)):
        assert both[0].apply_chat_template(*arguments) == both[1].apply_chat_template(*arguments)
    assert both[0].chat_template(True) == tiny.TEMPLATE


def test_an_engine_and_its_adapter_can_be_evaluated(backend, engine, pretrained):
    engine.load_adapter("a", families.random_adapter(pretrained().model))
    ours = backend(engine, adapter="a", add_bos_token=False)
    [expected] = engine.loglikelihood([(engine.tokenizer.encode_plainly("o"), "f")], adapter="a")
    assert ours.loglikelihood(requests(("o", "f"))) == [(expected.total, expected.is_greedy)]
    [reply] = engine.generate(
        [engine.tokenizer.encode_plainly("o")], Sampling(temperature=0, max_tokens=6, adapter="a")
    )
    assert ours.generate_until(requests(("o", {"max_gen_toks": 6}))) == [reply.text]
    assert "adapter a" in ours.get_model_info()["samesay"]


def test_what_cannot_be_done_is_refused(backend, both, engine, folder, caplog):
    ours, _ = both
    for message, attempt in {
        "takes no 'peft'; use adapter": lambda: backend(folder, peft="a"),
        "takes no 'parallelize'; it takes pretrained, .*quant": lambda: backend(folder, parallelize=True),
        "batch_size, if not": lambda: backend(folder, batch_size="many"),
        "quant is for loading a model": lambda: backend(engine, quant="int8"),
        "max_length must be an integer from 1 to 256": lambda: backend(engine, max_length=257),
        "not one named 'rag'": lambda: ours.chat_template("rag"),
        "has 0 tokens of its own": lambda: ours.loglikelihood(requests(("a", ""))),
        "from 1 to the max_length of 16": lambda: ours.loglikelihood(requests(("a", TEXT))),
        "leaves no room": lambda: ours.generate_until(requests(("a", {}))),
        "cannot set n": lambda: ours.generate_until(requests(("a", {"max_gen_toks": 1, "n": 2}))),
        "takes no 'penalty_alpha'": lambda: ours.generate_until(requests(("a", {"max_tokens": 1, "penalty_alpha": 1}))),
    }.items():
        with pytest.raises(InputError, match=message):
            attempt()
    backend(engine, device="cuda:0")
    assert "device=cuda:0 is not used" in caplog.text


def test_logits_that_are_not_finite_are_an_error_and_never_a_score(backend, tmp_path):
    weights = tiny.weights()
    weights["model.embed_tokens.weight"][tiny.START] = np.nan
    with (ours := backend(tiny.write(tmp_path, weights), max_length=16, num_pages=64)).engine:
        with pytest.raises(EngineError, match="not finite"):
            ours.loglikelihood(requests(("a", "c")))
        with pytest.raises(EngineError, match="not finite"):
            ours.generate_until(requests(("a", {"max_gen_toks": 1})))


def test_importing_it_loads_no_torch_and_hides_none_of_the_harnesss_own_backends():
    program = (
        "import sys, samesay.integrations.lm_eval as ours\n"
        "from lm_eval.api.registry import get_model, model_registry\n"
        "assert get_model('samesay') is ours.SamesayLM and 'hf' in model_registry\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.long
def test_the_harnesss_command_runs_a_task_with_a_chat_template(backend, folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "of", "choices": ["the", "a"], "answer": 0}))
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")}}
    task |= {"output_type": "multiple_choice", "test_split": "train", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "answer"}
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    command = [
        sys.executable,
        "-m",
        "samesay.integrations.lm_eval",
        "run",
        "--model",
        "samesay",
        "--batch_size",
        "auto",
    ]
    command += ["--model_args", f"pretrained={folder},num_pages=64", "--tasks", tmp_path / "own.yaml"]
    command += ["--apply_chat_template", "--log_samples", "--output_path", tmp_path / "out"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache"), "JAX_PLATFORMS": "cpu"}
    subprocess.run(command, check=True, env=os.environ | offline)
    [results], [samples] = (list(tmp_path.glob(f"out/*/{name}_*")) for name in ("results", "samples"))
    assert json.loads(results.read_text())["config"]["samesay"]["family"] == "Llama"
    with backend(folder, num_pages=64).engine as engine:
        expected = engine.loglikelihood([([{"role": "user", "content": "of"}], x) for x in ("the", "a")])
    assert [float(x) for x, _ in json.loads(samples.read_text())["filtered_resps"]] == [x.total for x in expected]
