"""SmolLM2 as GGUF, beside transformers' reader of the same file.

The file is written here in the way of llama.cpp's converter, which is no package. docs/gguf.md compares with llama.cpp.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, snapshot_download

import samesay
from samesay.model import Tokenizer
from samesay.model.files.folder import Files
from tests.model.gguf_files import writing
from tests.real.test_tokenizers import SMOL, assert_encodes_and_decodes_alike, chats, corpus

pytestmark = [pytest.mark.real, pytest.mark.long]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    from safetensors.torch import load_file, save_file

    source, folder = Path(snapshot_download(SMOL, allow_patterns=["*.json"])), tmp_path_factory.mktemp("smol")
    config, definition, settings = (
        json.loads((source / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    (folder / "config.json").write_text(json.dumps(config | {"head_dim": 64}))
    weights = load_file(hf_hub_download(SMOL, "model.safetensors"))
    save_file({name: x.float() for name, x in weights.items()}, folder / "model.safetensors")
    metadata, tensors = writing.convert(folder, keys={"rope.freq_base": float(config["rope_theta"])})
    ids, added = definition["model"]["vocab"], {token["id"] for token in definition["added_tokens"]}
    vocabulary = {
        "pre": "smollm",
        "tokens": sorted(ids, key=ids.get),
        "token_type": [3 if token in added else 1 for token in range(len(ids))],
        "merges": definition["model"]["merges"],
        "bos_token_id": config["bos_token_id"],
        "eos_token_id": config["eos_token_id"],
        "add_bos_token": False,
    }
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return metadata | {"tokenizer.chat_template": settings["chat_template"], "general.name": "SmolLM2"}, tensors


# In the quantised types, the kernels round their inputs to 8 bits.
@pytest.mark.parametrize(("kind", "tolerance"), [("F16", 1e-3), ("Q8_0", 0.03), ("Q4_0", 0.3), ("Q5_1", 1e-3)])
def test_a_file_has_its_checkpoints_ids_and_the_logprobs_that_transformers_reads(tmp_path, converted, kind, tolerance):
    import torch
    import transformers

    torch.set_num_threads(1)
    file = writing.write(tmp_path / "smol.gguf", converted[0], writing.quantised(converted[1], kind))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    tokenizer, texts = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL), corpus(300, ["<|im_end|>"])
    with samesay.load(file, dtype="float32", num_pages=8) as engine:
        assert_encodes_and_decodes_alike(engine.tokenizer, tokenizer, texts)
        first = Tokenizer.read(Files(SMOL, None))
        assert all(engine.tokenizer.encode_chat(chat) == first.encode_chat(chat) for chat in chats(texts[:50]))
        chat = [{"role": "user", "content": "What is the best way to learn a language?"}]
        [reply] = engine.generate([chat], samesay.Sampling(temperature=0, max_tokens=24))
    with torch.no_grad():
        logits = theirs(torch.tensor([reply.prompt_tokens + reply.tokens])).logits[0, -25:-1]
    logprobs = logits.log_softmax(-1).numpy()
    expected = logprobs[np.arange(24), reply.tokens]
    print(f"{kind}: logprobs differ by at most {np.abs(expected - reply.logprobs).max():.1e}")
    np.testing.assert_allclose(reply.logprobs, expected, atol=tolerance)
    assert (logprobs.max(axis=1) - expected).max() <= tolerance
