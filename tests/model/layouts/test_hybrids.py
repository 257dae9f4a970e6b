"""Qwen3.5's mixture, quantised as its publishers do: under the names of a model with images, and only in part."""

import json
import re

import numpy as np
import pytest

from samesay.model import export, load
from tests import families
from tests.model.layouts.packers import awq, fp8, gptq, read, write
from tests.model.layouts.test_reading import assert_same

EXPERT, SHARED = (f"model.layers.1.mlp.{name}.up_proj.weight" for name in ("experts.3", "shared_expert"))
DYNAMIC = {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*mtp.*": {}}


def as_published(tensors):
    for name in list(tensors):
        tensors[re.sub(r"^model\.", "model.language_model.", name)] = tensors.pop(name)
    tensors |= {name: np.ones((2, 2), "f") for name in ("mtp.fc.weight", "model.visual.pos_embed.weight")}


def fused(tensors):
    found = [re.fullmatch(r"(.+\.experts)\.0\.down_proj\.(.+)", name) for name in tensors]
    for experts, part in (x.groups() for x in found if x):
        for stack, held in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            each = [[tensors.pop(f"{experts}.{i}.{name}.{part}") for name in held] for i in range(7)]
            if part != "input_scale":
                tensors[f"{experts}.{stack}{part.removeprefix('weight')}"] = np.stack([*map(np.concatenate, each)])
    as_published(tensors)


@pytest.mark.parametrize(
    ("layout", "settings", "quantised", "edit", "form"),
    [
        (gptq(32, lambda _: ""), {"dynamic": DYNAMIC}, r"\.experts\.", as_published, "int4"),
        (
            awq(),
            {"modules_to_not_convert": ["linear_attn", "self_attn", "shared_expert", "model.layers.0."]},
            r"1\.mlp\.experts\.",
            as_published,
            "int4",
        ),
        (fp8((30, 32)), {}, "_proj(_qkv|_z)?$", as_published, "dense"),
        (fp8((30, 32)), {}, "_proj(_qkv|_z)?$", fused, "dense"),
    ],
    ids=["gptq", "awq", "fp8", "fused fp8"],
)
def test_every_weight_is_read(tmp_path, monkeypatch, recwarn, layout, settings, quantised, edit, form):
    def choose(module):
        return bool(re.search(quantised, module))

    meant = write(
        tmp_path, (layout[0], layout[1] | settings), "qwen3_5_moe_text", choose, edit, model_type="qwen3_5_moe"
    )
    values, forms, foretold, _ = read(tmp_path, monkeypatch)
    assert_same(values, meant)
    assert (forms[EXPERT], forms[SHARED], foretold, list(recwarn)) == (form, "dense", forms, [])


@pytest.mark.long
def test_an_export_in_the_gptq_layout_says_what_it_leaves_out(tmp_path):
    sizes = dict.fromkeys(("hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 128)
    sizes |= {"head_dim": 80, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    loaded = load(families.write(tmp_path / "model", "qwen3_5_moe_text", **sizes), quant="int4")
    export(loaded, out := tmp_path / "out", layout="gptq")
    dynamic = json.loads((out / "config.json").read_text())["quantization_config"]["dynamic"]
    assert list(dynamic) == [rf"-:.*\.{end}$" for end in ("in_proj_a", "in_proj_b", "shared_expert_gate")]
    assert load(out).fingerprint == loaded.fingerprint
