"""The tokenizer of a checkpoint that brings only a SentencePiece model."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from samesay.errors import CheckpointError
from samesay.model.files.fields import Fields

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class _Added(NamedTuple):
    id: int
    lstrip: bool = False  # it takes in the white space before it
    rstrip: bool = False


class Pieces:
    """A tokenizer that cuts added and special tokens out of a text, and has SentencePiece encode what is between."""

    joins_plainly = True

    def __init__(self, model: bytes, settings: Fields, added_file: Fields, special: Mapping[str, str]) -> None:
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2  # most models do not need them

        proto: Any = sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]
        self._spaced = settings.flag("add_prefix_space", proto.normalizer_spec.add_dummy_prefix)
        self.is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE
        processors = []
        for proto.normalizer_spec.add_dummy_prefix in (self._spaced, False):
            processors.append(SentencePieceProcessor(model_proto=proto.SerializeToString()))
        self._first, plain = processors
        self._later = self._first if settings.flag("legacy", False) else plain  # for text after an added token
        self._texts = {
            index: _bytes_of(piece, plain.is_byte(index)) for index, piece in enumerate(x.piece for x in proto.pieces)
        }
        self.vocabulary = {piece.piece: index for index, piece in enumerate(proto.pieces)}

        own = {"bos_token": plain.bos_id(), "eos_token": plain.eos_id(), "unk_token": plain.unk_id()}
        self.special = {name: plain.id_to_piece(index) for name, index in own.items() if index >= 0} | dict(special)
        self._added = self._read_added(settings, added_file)
        self.vocabulary |= {text: added.id for text, added in self._added.items()}
        self._texts |= {added.id: text.replace(_SPACE, " ").encode() for text, added in self._added.items()}
        listed = settings.section("added_tokens_decoder")
        self.special_tokens = {int(x) for x in listed.values if listed.section(x).flag("special", False)}
        self.special_tokens |= {self.vocabulary[text] for text in self.special.values() if text}
        self.special_tokens |= set(filter(plain.is_control, range(len(proto.pieces))))
        longest_first = sorted(self._added, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        start = self.special.get("bos_token") if settings.flag("add_bos_token", True) else None
        self._start = None if start is None else self.vocabulary[start]
        rules = [self._spaced, self._later is self._first, self._start, sorted(self._added.items())]
        self.definition = model + json.dumps(rules).encode()

    def id_of(self, piece: str) -> int | None:
        return self.vocabulary.get(piece)

    def token_bytes(self, count: int) -> list[bytes]:
        return [self._texts.get(token, b"") for token in range(count)]

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        parts, ids = self._splitter.split(text), []
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(self._added[part].id)
                continue
            part = part.lstrip() if index and self._added[parts[index - 1]].rstrip else part
            part = part.rstrip() if index + 1 < len(parts) and self._added[parts[index + 1]].lstrip else part
            ids += (self._later if index else self._first).encode(part)
        return [self._start, *ids] if add_start and self._start is not None and ids[:1] != [self._start] else ids

    def decode(self, tokens: Sequence[int]) -> str:
        if tokens and min(tokens) < 0:
            raise OverflowError
        text = b"".join(self._texts.get(token, b"") for token in tokens).decode(errors="replace")
        return text.removeprefix(" ") if self._spaced else text

    def _read_added(self, settings: Fields, added_file: Fields) -> dict[str, _Added]:
        added = {text: _Added(added_file.natural(text)) for text in added_file.values}
        listed = settings.section("added_tokens_decoder")
        for number in listed.values:
            entry = listed.section(number)
            entry.require("single_word", False)
            added[entry.text("content")] = _Added(int(number), entry.flag("lstrip", False), entry.flag("rstrip", False))
        others = [*(settings.get("additional_special_tokens") or ()), *(settings.get("extra_special_tokens") or ())]
        for text in (*self.special.values(), *(x for x in others if isinstance(x, str) and x in self.vocabulary)):
            if text not in added and text not in self.vocabulary:
                raise CheckpointError(f"{settings.source}: the special token {text!r} has no id")
            added.setdefault(text, _Added(self.vocabulary.get(text, 0)))
        return {text: entry for text, entry in added.items() if text}


def _bytes_of(piece: str, is_byte: bool) -> bytes:
    return bytes.fromhex(piece[3:5]) if is_byte else piece.replace(_SPACE, " ").encode()
