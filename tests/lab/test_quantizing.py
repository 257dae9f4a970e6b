import random
import weakref

import jax
import numpy as np
import pytest

import samesay
from samesay import InputError
from samesay.lab import Gptq, quantize
from samesay.lab.variants import window_logits
from samesay.lab.windows import cut_windows
from samesay.model.checkpoints.fingerprints import unrounded_part
from samesay.model.files import tensors
from tests import tiny

TEXT = " ".join(random.Random(0).choices(["the", "cat", "sat", "on", "a", "mat", "and", "slept"], k=2000))
SETTINGS = Gptq(text=TEXT[:6000], window=64, windows=40)


def divergence(exact, rounded):
    tokens = exact.tokenizer.encode(TEXT[-120:])
    p, q = (
        jax.nn.log_softmax(next(window_logits(x.model, tokens, None, None))[0][: len(tokens)]) for x in (exact, rounded)
    )
    return (np.exp(p) * (p - q)).sum(axis=1).mean()


@pytest.mark.slow
def test_gptq_beats_rounding_on_held_out_text_and_its_fingerprint_names_its_result(folder, pretrained, capsys):
    solved = quantize(folder, gptq=SETTINGS)
    assert "8/8" in capsys.readouterr().err
    assert divergence(pretrained(), solved) < 0.6 * divergence(pretrained(), pretrained(quant="int4"))
    assert unrounded_part(solved.fingerprint) == unrounded_part(pretrained().fingerprint)
    assert solved.recipe["calibration"].items() >= {"windows": 40, "window": 64}.items()
    assert quantize(folder, gptq=SETTINGS).provenance == solved.provenance
    assert quantize(folder, gptq=Gptq(text=TEXT[1000:], window=64, windows=40)).fingerprint != solved.fingerprint


@pytest.mark.long
def test_three_bits_are_worse_than_four_and_gptq_helps_there_too(folder, pretrained):
    solved, rounded = quantize(folder, bits=3, gptq=SETTINGS), quantize(folder, bits=3)
    assert solved.recipe["bits"] == rounded.recipe["bits"] == 3
    four, three, three_solved = (divergence(pretrained(), x) for x in (pretrained(quant="int4"), rounded, solved))
    assert max(four, three_solved) < 0.6 * three


@pytest.mark.slow
@pytest.mark.parametrize("gptq", [None, SETTINGS], ids=["rounding", "gptq"])
def test_the_full_precision_model_is_never_resident(tmp_path, monkeypatch, gptq):
    read, alive, most = tensors.Tensors.read, weakref.WeakValueDictionary(), []

    def watched(self, name):
        alive[name] = tensor = read(self, name)
        most.append(len(alive))
        return tensor

    monkeypatch.setattr(tensors.Tensors, "read", watched)
    model = quantize(tiny.write(tmp_path, num_hidden_layers=6), gptq=gptq).model
    assert len(most) == 57
    assert max(most) <= 12  # two threads, each with up to three tensors and the three that JAX has yet to let go of
    assert (model.embedding.matrix.form, model.head.matrix.form, model.blocks[5].mlp.down.matrix.form) == (
        "int8",
        "int8",
        "int4",
    )


def test_windows_each_have_a_start_token_and_can_be_spread_over_the_text(pretrained):
    loaded, text = pretrained(), "0123456789"

    def cut(length, most, spread):
        windows = cut_windows(loaded.tokenizer, loaded.model.config, text, length, most, spread=spread)
        return [loaded.tokenizer.decode(window) for window in windows]

    assert (cut(3, 2, False), cut(3, 2, True)) == (["<s>01", "<s>23"], ["<s>01", "<s>45"])
    with pytest.warns(UserWarning, match="fills only 3 of the 9"):
        assert cut(4, 9, True) == ["<s>012", "<s>345", "<s>678"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quant": "nf4", "gptq": SETTINGS}, "GPTQ applies to int4 only"),
        ({"quant": "int8", "bits": 4}, "bits applies to int4 only"),
        ({"bits": 2}, "bits must be an integer from 3 to 4"),
        ({"gptq": "text"}, "gptq must be"),
        ({"quant": None}, "quant is None"),
        ({"gptq": Gptq(text="", window=64)}, "has 0 tokens"),
        ({"gptq": Gptq(text=TEXT)}, "the model's context is 256"),
        ({"gptq": Gptq(text="a" * 9999, window=64, windows=40, damping=1e-20)}, "unstable at model.layers.0"),
    ],
)
def test_bad_settings_are_refused(folder, arguments, message):
    with pytest.raises(InputError, match=message):
        samesay.lab.quantize(folder, **arguments)
