"""Tokenizers whose files disagree, each with a text and the tokens that transformers gives it."""

import json
from typing import Any, NamedTuple

import tokenizers

from tests import tiny

S = "\N{LOWER ONE EIGHTH BLOCK}"


def entry(content, **flags):
    plain = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    return {"content": content, **plain, "special": True, **flags}


class Case(NamedTuple):
    base: str  # "bytes", "merges" (the same, with no tokenizer.json), or "pieces" and its variants
    settings: dict[str, Any]
    text: str
    tokens: str  # their names, with spaces between
    files: dict[str, Any] = {}  # noqa: RUF012
    model_type: str = "llama"
    is_as_before: bool = False  # the ids are those of the definition alone, and so is the fingerprint


_ENDS = {"0": entry("<s>"), "1": entry("</s>")}
_LLAMA = {"tokenizer_class": "LlamaTokenizer", "unk_token": "<s>"}
_GPT2 = {"tokenizer_class": "GPT2Tokenizer", "unk_token": "<s>"}
_MAP = "special_tokens_map.json"
CASES = {
    "listed and not defined": Case(
        "bytes",
        {"added_tokens_decoder": _ENDS | {"264": entry("<y>", special=False), "263": entry("<x>", rstrip=True)}},
        "<x>  a<y>",
        "<s> <x> a <y>",
    ),
    "listed with other edges": Case(
        "bytes", {"added_tokens_decoder": _ENDS | {"1": entry("</s>", lstrip=True)}}, "a </s>", "<s> a </s>"
    ),
    "listed as defined": Case("bytes", {"added_tokens_decoder": _ENDS}, "a </s>", "<s> a Ġ </s>", is_as_before=True),
    "named and not defined": Case(
        "bytes",
        {"additional_special_tokens": ["<y>", "the"], "image_token": "<x>", "pad_token": "ab"},
        "<y><x> the abab",
        "<s> <y> <x> Ġ the Ġ ab ab",
    ),
    "the map replaces the config": Case(
        "bytes", {"eos_token": "<x>"}, "<x><y>", "<s> < x > <y>", {_MAP: {"eos_token": {"content": "<y>"}}}
    ),
    "the list replaces the map": Case(
        "bytes",
        {"added_tokens_decoder": _ENDS},
        "<y>",
        "<s> < y >",
        {_MAP: {"eos_token": "<y>", "additional_special_tokens": ["<y>"]}, "added_tokens.json": {"<y>": 263}},
        is_as_before=True,
    ),
    "the older files": Case(
        "bytes",
        {},
        "<x><y>",
        "<s> <x> <y>",
        {_MAP: {"additional_special_tokens": ["<x>"]}, "added_tokens.json": {"<y>": 263}},
    ),
    "empty tokens": Case(
        "bytes", {}, "ab", "<s> ab", {_MAP: {"bos_token": "", "pad_token": {"content": ""}}}, is_as_before=True
    ),
    "the definition adds the start token": Case(
        "bytes", {"add_bos_token": False, "add_eos_token": True}, "ab", "<s> ab", is_as_before=True
    ),
    "a space before the text": Case("bytes", _GPT2 | {"add_prefix_space": True}, "the", "<s> Ġthe"),
    "Llama's class on bytes": Case("bytes", _LLAMA, "the", "<s> the", is_as_before=True),
    "GPT-2's merges": Case("merges", {"unk_token": "<s>"}, "the  the</s>", "the Ġ Ġthe </s>", model_type="gpt2"),
    "merges with both ends": Case(
        "merges", _GPT2 | {"add_bos_token": True, "add_eos_token": True}, "ab", "<s> ab </s>"
    ),
    "GPT-NeoX's merges": Case(
        "merges", {"unk_token": "<s>", "pad_token": "<s>"}, "e\u0301", "Ã ©", model_type="gpt_neox"
    ),
    "Qwen's merges": Case(
        "merges", _LLAMA | {"pad_token": "<s>"}, "e\u0301 the!😀", "Ã © Ġthe !ð Ł ĺ Ģ", model_type="qwen2"
    ),
    "Qwen3-Next's merges": Case(
        "merges", {"unk_token": "<s>", "pad_token": "<s>"}, "e\u0301!😀", "Ã © !ð Ł ĺ Ģ", model_type="qwen3_next"
    ),
    "Llama 2": Case("pieces", _LLAMA, "the</s><s>a", f"<s> {S}the </s> <s> a"),
    "Llama 2, normalised": Case("pieces, normalised", _LLAMA, "the</s><s>a", f"<s> {S}the </s> <s> a"),
    "Llama 2, legacy": Case("pieces", _LLAMA | {"legacy": True}, "a</s>a", f"<s> {S}a </s> {S}a"),
    "Llama 2, no space": Case("pieces", _LLAMA | {"add_prefix_space": False}, "a a", f"<s> a {S}a"),
    "Llama 2, saved later": Case("pieces, always", _LLAMA, "a</s>a", f"<s> {S}a </s> a"),
    "Llama 2, saved as it says": Case(
        "pieces, always", _LLAMA | {"legacy": True}, "a</s>a", f"<s> {S}a </s> {S}a", is_as_before=True
    ),
    "Mistral": Case("pieces", _LLAMA, "a</s>a", f"<s> {S}a </s> {S}a", model_type="mistral", is_as_before=True),
    "Phi-3": Case("pieces", _LLAMA, " a", f"<s> {S} {S}a", model_type="phi3", is_as_before=True),
}


def write(folder, case):
    inner = tiny.piece_tokenizer() if case.base.startswith("pieces") else tiny.byte_tokenizer()
    if case.base.endswith("normalised"):
        inner.add_special_tokens([tokenizers.AddedToken(x, normalized=True, special=True) for x in ("<s>", "</s>")])
    if case.base.endswith("always"):
        inner.normalizer, inner.pre_tokenizer = None, tokenizers.pre_tokenizers.Metaspace(split=False)
    if case.base == "merges":
        inner.model.save(str(folder))
    else:
        inner.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": tiny.TEMPLATE} | case.settings
    files = {"config.json": {"model_type": case.model_type}, "tokenizer_config.json": settings} | case.files
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
