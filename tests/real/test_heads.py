"""Multi-token heads beside transformers' own, on random weights."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import samesay
from samesay.model.checkpoints.heads import load_multi_token
from samesay.model.files.folder import Files
from tests import heads, tiny

pytestmark = pytest.mark.real
_QWEN = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "fc": "eh_proj", "norm": "post_norm"}


def qwen_head(theirs, folder):
    """transformers has the head's maths, and Qwen's layers, but does not know Qwen's names for the head."""
    import torch
    from transformers.modeling_layers import MtpModel

    theirs.config.num_mtp_layers, theirs.config.mtp_layer_types = 1, ["full_attention"]
    head, tensors = MtpModel(theirs, 1), load_file(folder / "model.safetensors")
    names = {f"mtp.{stored}.weight": f"{own}.weight" for stored, own in _QWEN.items()}
    names |= {name: re.sub("^mtp.layers.0", "mtp_block", name) for name in tensors if name.startswith("mtp.layers")}
    head.layers[0].load_state_dict({own: torch.from_numpy(tensors[stored]) for stored, own in names.items()})
    return head


@pytest.mark.parametrize("family", [pytest.param("qwen3_5_text", marks=pytest.mark.long), "deepseek_v3"])
def test_a_multi_token_head_gives_their_logits(tmp_path, family):
    import torch
    import transformers
    from transformers.modeling_layers import MtpModel

    folder, tokens = heads.write_multi_token(tmp_path, family), np.int32(tiny.tokens(41))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    theirs._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]  # they name the real model's layer 61
    head = MtpModel.from_pretrained(theirs) if family == "deepseek_v3" else qwen_head(theirs, folder)
    given = torch.from_numpy(tokens).long()[None]
    with torch.no_grad():
        hidden = theirs(given[:, :-1], output_hidden_states=True).hidden_states[-1]
        positions = torch.arange(1, 41)[None] if family == "deepseek_v3" else torch.arange(1, 41).expand(4, 1, 40)
        stream = head.eval().forward_layer(0, hidden, positions, None, input_ids=given[:, 1:])
        expected = np.hstack([theirs.lm_head(stream)[0], stream[0]])
    model = samesay.model.load(folder).model
    ours = load_multi_token(Files(folder, None), model, None)
    error = np.abs(np.hstack(heads.run(ours, heads.tapped(model, ours, tokens[:-1]), tokens[1:])) - expected).max()
    print(f"{family}: {error:.1e}")
    assert error < 1e-4
