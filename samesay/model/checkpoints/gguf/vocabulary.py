"""Makes a tokenizer's usual files from the vocabulary in a GGUF file. They follow llama.cpp's rules.

A record names its tokenizer by a hash of these files, so what they hold must not change.
"""

import json
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from samesay.errors import CheckpointError
from samesay.model.checkpoints.gguf.metadata import Metadata
from samesay.model.checkpoints.gguf.splitters import SPLITTERS

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# A file names few of its end tokens, so llama.cpp knows the others by their text.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>"}
_ENDS |= {"<\uff5cend▁of▁sentence\uff5c>"}
# These count only as control tokens. To Qwen and Gemma, "</s>" is HTML.
_ENDS_IF_CONTROL = {"</s>", "<eos>", "<EOT>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"}
_ENDS_IF_CONTROL |= {"<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "[EOS]", "[EOT]"}
_HARMONY = {"<|return|>", "<|call|>"}  # beside which "<|end|>" ends only one of a reply's messages
# Gemma 4's control tokens that the converter calls the user's, so that llama.cpp shows them.
_SHOWN = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
_END_KEYS = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN
# These say nothing about how a prompt is tokenised.
_IDLE = "token_type_count", "clean_spaces", "add_sep_token", "suppress_tokens"
_NEUTRAL = dict.fromkeys(
    ("add_eos_token", "add_space_prefix", "remove_extra_whitespaces", "normalizer.nfc", "normalizer.lowercase"),
    (False,),
)


class Vocabulary:
    """A GGUF file's tokens. `files` are the tokenizer's, by name."""

    def __init__(self, values: Mapping[str, Any], file: str) -> None:
        self._keys = keys = Metadata.under("tokenizer.ggml", values, file)
        makers = {"gemma4": self._by_characters, "gpt2": self._byte_level, "llama": self._pieces}
        if (model := keys.text("model")) not in makers:
            raise CheckpointError(
                f"{keys.source}: the model {model!r:.80} is not supported; these are: {', '.join(makers)}"
            )
        self._texts = [text or f"[EMPTY_{token}]" for token, text in enumerate(keys.items("tokens", (str,)))]
        self._ids = {text: token for token, text in enumerate(self._texts)}
        if len(self._ids) < (count := len(self._texts)):
            twice = next(text for token, text in enumerate(self._texts) if self._ids[text] != token)
            raise CheckpointError(f"{keys.source}: tokens has {twice!r:.80} twice")
        self._types = keys.items("token_type", (int,), count) if "token_type" in keys.values else [1] * count
        for text in (_ENDS | _SHOWN if model == "gemma4" else _ENDS) & self._ids.keys():
            self._types[self._ids[text]] = TokenType.CONTROL
        self._marks = {"unknown": 0, "bos": 1, "eos": 2} if model == "llama" else {}
        for key in (key for key in keys.values if key.endswith("_token_id")):
            if keys.natural(key) < count:  # some files spell "none" as the largest number
                self._marks[key.removesuffix("_token_id")] = keys.natural(key)
        # llama.cpp goes by the model's name for this, as the file has no place for it.
        self._strips = any(name in str(values.get("general.name")).lower() for name in ("phi-3", "phi3"))

        settings: dict[str, Any] = {_NAMED[x]: self._texts[token] for x, token in self._marks.items() if x in _NAMED}
        self.files = makers[model](settings)
        if templates := _templates(Metadata.under("tokenizer", values, file)):
            settings["chat_template"] = templates
        self.files["tokenizer_config.json"] = json.dumps(settings, indent=1).encode()
        keys.asked.update(_IDLE)
        keys.refuse_the_rest(_NEUTRAL)

    @property
    def start_token(self) -> int | None:
        return self._marks.get("bos")

    @property
    def end_tokens(self) -> list[int]:
        named = (self._ids[text] for text in (_ENDS | _ENDS_IF_CONTROL) & self._ids.keys())
        marked = (self._marks[key] for key in _END_KEYS if key in self._marks)
        ends = {*marked, *(token for token in named if self._types[token] == TokenType.CONTROL)}
        return sorted(ends - {self._ids.get("<|end|>")} if self._ids.keys() >= _HARMONY else ends)

    def _byte_level(self, settings: dict[str, Any]) -> dict[str, bytes]:
        keys = self._keys
        if keys.get("pre") is None:
            raise CheckpointError(
                f"{keys.source}: pre is missing, so the file does not say how to split a text; convert the model again "
                "with a newer llama.cpp"
            )
        if (splitter := SPLITTERS.get(name := keys.text("pre"))) is None:
            raise CheckpointError(
                f"{keys.source}: the pre-tokenizer {name!r:.80} is not supported; these are: "
                f"{', '.join(sorted(SPLITTERS))}"
            )
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        cuts = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in splitter.patterns
        ]
        steps = {
            "normalizer": {"type": "NFC"} if keys.flag("normalizer.nfc", False) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, as_bytes]},
            "post_processor": self._starting() if self._adds_start(splitter.adds_start) else None,
            "decoder": as_bytes,
        }
        return self._merging(settings, steps, {"ignore_merges": splitter.whole_words})

    def _by_characters(self, settings: dict[str, Any]) -> dict[str, bytes]:
        """Gemma 4's BPE: it has SentencePiece's spaces and bytes, but a list of merges, and it cuts no words."""
        self._keys.require("pre", "gemma4", "default")
        spaces, back = (
            {"type": "Replace", "pattern": {"String": a}, "content": b} for a, b in ((" ", _SPACE), (_SPACE, " "))
        )
        self._keys.asked.add("add_bos_token")  # which early files have wrong, so llama.cpp overrides it too
        steps = {
            "normalizer": spaces,
            "pre_tokenizer": None,
            "post_processor": self._starting(),
            "decoder": {"type": "Sequence", "decoders": [back, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        }
        return self._merging(settings, steps, {"byte_fallback": True})

    def _merging(self, settings: dict[str, Any], steps: dict[str, Any], rules: dict[str, bool]) -> dict[str, bytes]:
        """The tokenizer.json of a BPE with these rules, and these steps around it."""
        self._keys.asked.add("scores")
        added = self._added((*_SPECIAL, TokenType.USER_DEFINED))
        definition = {
            "version": "1.0",
            "added_tokens": [{"id": token, **entry} for token, entry in added.items()],
            **steps,
            "model": {
                "type": "BPE",
                **rules,
                "vocab": {text: token for token, text in enumerate(self._texts) if not self._is_padding(token)},
                "merges": self._keys.items("merges", (str,)),
            },
        }
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        return {"tokenizer.json": json.dumps(definition, ensure_ascii=False).encode()}

    def _starting(self) -> dict[str, Any]:
        """The step of a tokenizer.json that puts the start token first."""
        name = self._texts[token := self._required_start()]
        start, first, second = (
            {kind: {"id": label, "type_id": 0}}
            for kind, label in (("SpecialToken", name), ("Sequence", "A"), ("Sequence", "B"))
        )
        return {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, start, second],
            "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]}},
        }

    def _pieces(self, settings: dict[str, Any]) -> dict[str, bytes]:
        """A SentencePiece model, whose BPE is llama.cpp's: it joins the pair of the highest score first."""
        from sentencepiece import sentencepiece_model_pb2

        keys, count = self._keys, len(self._texts)
        keys.asked.update(("pre", "merges"))
        spaced = keys.flag("add_space_prefix", True)
        keys.require("metaspace.prepend_scheme", "always" if spaced else "never", "first")
        scores = keys.items("scores", (float, int), count)
        while count and self._is_padding(count - 1):
            count -= 1
        # Where no space follows them, SentencePiece finds the user's tokens itself, and faster.
        added = self._added((*_SPECIAL, TokenType.USER_DEFINED) if spaced or self._strips else _SPECIAL)
        model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        unknown, add = self._marks["unknown"], model.pieces.add
        for token, (text, score, kind) in enumerate(zip(self._texts[:count], scores, self._types, strict=False)):
            if token == unknown or kind == TokenType.UNKNOWN:  # SentencePiece wants exactly one
                kind = TokenType.UNKNOWN if token == unknown else TokenType.CONTROL
            elif kind == TokenType.USER_DEFINED and token not in added and text.replace(" ", _SPACE) not in self._ids:
                text = text.replace(" ", _SPACE)  # as it was before the conversion
            add(piece=text, score=score, type=kind if 1 <= kind <= TokenType.BYTE else TokenType.UNUSED)
        trainer, normaliser = model.trainer_spec, model.normalizer_spec
        trainer.model_type, trainer.byte_fallback = trainer.BPE, TokenType.BYTE in self._types
        trainer.unk_id, trainer.unk_piece = unknown, self._texts[unknown]
        normaliser.name, normaliser.add_dummy_prefix, normaliser.remove_extra_whitespaces = "identity", spaced, False
        settings |= {
            "tokenizer_class": "LlamaTokenizer",
            "legacy": True,  # a space goes after each added token
            "add_prefix_space": spaced,
            "add_bos_token": self._adds_start(True),
            "added_tokens_decoder": added,
        }
        return {"tokenizer.model": model.SerializeToString(deterministic=True)}

    def _adds_start(self, default: bool) -> bool:
        if adds := self._keys.flag("add_bos_token", default):
            self._required_start()
        return adds

    def _required_start(self) -> int:
        if "bos" not in self._marks:
            raise CheckpointError(f"{self._keys.source}: prompts need a start token, but bos_token_id names none")
        return self._marks["bos"]

    def _added(self, types: tuple[int, ...]) -> dict[int, dict[str, Any]]:
        """The tokens that are cut out of a text before the rest is tokenised."""
        return {
            token: {
                "content": (text := self._texts[token]),
                "special": kind in _SPECIAL,
                "rstrip": self._strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("lstrip", "normalized", "single_word"), False),
            }
            for token, kind in enumerate(self._types)
            if kind in types
        }

    def _is_padding(self, token: int) -> bool:
        """Whether the converter made a token up, for a row of the embedding that has none."""
        return self._types[token] != TokenType.NORMAL and self._texts[token] == f"[PAD{token}]"


def _templates(keys: Metadata) -> str | list[dict[str, str]]:
    """The chat template, or all of them by name, as tokenizer_config.json has it."""
    names = {key: key.partition(".")[2] or "default" for key in keys.values if key.partition(".")[0] == "chat_template"}
    if list(names) == ["chat_template"]:
        return keys.text("chat_template")
    return [{"name": name, "template": keys.text(key)} for key, name in sorted(names.items())]
