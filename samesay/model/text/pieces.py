"""The tokenizer of a checkpoint that brings only a SentencePiece model."""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from samesay.errors import CheckpointError
from samesay.model.files.fields import Fields
from samesay.model.text.control import AddedToken

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class _Added(NamedTuple):
    id: int
    lstrip: bool = False  # it takes in the white space before it
    rstrip: bool = False


class Pieces:
    """A tokenizer that cuts added and special tokens out of a text, and has SentencePiece encode what is between."""

    joins_plainly = True

    def __init__(self, model: bytes, settings: Fields, added_file: Fields, special: Mapping[str, str]) -> None:
        proto = _parsed(model)
        self._spaced = settings.flag("add_prefix_space", proto.normalizer_spec.add_dummy_prefix)
        self._model, self._legacy = model, settings.flag("legacy", False)
        self.is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE
        self._first, self._later = self._processors(proto)
        plain = self._later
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
        self._splitter = _splitter(self._added)
        self._user_defined = [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
        start = self.special.get("bos_token") if settings.flag("add_bos_token", True) else None
        self._start = None if start is None else self.vocabulary[start]
        rules = [self._spaced, self._legacy, self._start, sorted(self._added.items())]
        self.definition = model + json.dumps(rules).encode()

    @property
    def added_tokens(self) -> dict[str, AddedToken]:
        ids = {name: self.vocabulary[name] for name in (*self._user_defined, *self._added)}
        return {name: AddedToken(token, token in self.special_tokens) for name, token in ids.items()}

    def with_aliases(self, aliases: Mapping[str, str]) -> Callable[[str], list[int]]:
        """An encoder that knows these tokens by their aliases alone, and adds none."""
        other, proto = copy.copy(self), _parsed(self._model)
        for piece in proto.pieces:
            if piece.type in (piece.NORMAL, piece.USER_DEFINED):
                piece.piece = aliases.get(piece.piece, piece.piece)
        other._first, other._later = self._processors(proto)
        other._added = {aliases.get(name, name): added for name, added in self._added.items()}
        other._splitter = _splitter(other._added)
        return lambda text: other.encode(text, add_start=False)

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

    def _processors(self, proto: Any) -> tuple[Any, Any]:
        """SentencePiece for the start of a text, and for what follows an added token."""
        from sentencepiece import SentencePieceProcessor

        def processor(*, spaced: bool) -> Any:
            proto.normalizer_spec.add_dummy_prefix = spaced
            return SentencePieceProcessor(model_proto=proto.SerializeToString())

        first = processor(spaced=self._spaced)
        return first, first if self._legacy else processor(spaced=False)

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


def _parsed(model: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2  # most models do not need it

    return sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]


def _splitter(added: Mapping[str, _Added]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})")


def _bytes_of(piece: str, is_byte: bool) -> bytes:
    return bytes.fromhex(piece[3:5]) if is_byte else piece.replace(_SPACE, " ").encode()
