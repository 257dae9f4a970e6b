"""The tokenizer of a checkpoint that brings only a SentencePiece model."""

import contextlib
import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from samesay.errors import CheckpointError
from samesay.model.files.fields import Fields
from samesay.model.text.config import TokenizerConfig
from samesay.model.text.control import AddedToken

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class _Added(NamedTuple):
    id: int
    lstrip: bool = False  # it takes in the white space before it
    rstrip: bool = False


class Pieces:
    """A tokenizer that cuts added and special tokens out of a text, and has SentencePiece encode what is between."""

    joins_plainly = True

    def __init__(self, model: bytes, config: TokenizerConfig) -> None:
        proto, settings = _parsed(model), config.settings
        self._spaced = settings.flag("add_prefix_space", proto.normalizer_spec.add_dummy_prefix)
        self._model, self._legacy = model, settings.flag("legacy", not config.has_class)
        self.is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE
        self._first, self._later = self._processors(proto)
        plain = self._later
        self._texts = {
            index: _bytes_of(piece, plain.is_byte(index)) for index, piece in enumerate(x.piece for x in proto.pieces)
        }
        self.vocabulary = {piece.piece: index for index, piece in enumerate(proto.pieces)}

        own = {"bos_token": plain.bos_id(), "eos_token": plain.eos_id(), "unk_token": plain.unk_id()}
        named = {name: plain.id_to_piece(index) for name, index in own.items() if index >= 0}
        self.special = named | {role: x.content for role, x in config.named.items()}
        extra = [*(x.content for x in config.extra), *(x.piece for x in proto.pieces if x.type == x.CONTROL)]
        self._added = self._read_added(config, self.special, extra)
        self.vocabulary |= {text: added.id for text, added in self._added.items()}
        self._texts |= {added.id: text.replace(_SPACE, " ").encode() for text, added in self._added.items()}
        self.special_tokens = {token for token, x in (config.listed or {}).items() if x.special}
        self.special_tokens |= {self.vocabulary[text] for text in self.special.values() if text}
        self.special_tokens |= set(filter(plain.is_control, range(len(proto.pieces))))
        self._splitter = _splitter(self._added)
        self._user_defined = [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
        self._start = self._mark(settings, self.special, "bos_token")
        self._end = self._mark(settings, self.special, "eos_token")
        rules = [self._spaced, self._legacy, self._start, sorted(self._added.items())]
        self.definition = model + json.dumps(rules if self._end is None else [*rules, self._end]).encode()

        # What these files were taken for in records before version 3, by which those are matched.
        self.former_definition, self.former_special = self.definition, named | dict(config.former_named)
        with contextlib.suppress(CheckpointError):  # then it refused them
            lists = (settings.get(f"{x}_special_tokens") or () for x in ("additional", "extra"))
            added = self._read_added(config, self.former_special, [x for each in lists for x in each])
            start = self._mark(settings, self.former_special, "bos_token")
            rules = [self._spaced, settings.flag("legacy", False), start, sorted(added.items())]
            self.former_definition = model + json.dumps(rules).encode()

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
        if add_start and self._start is not None and ids[:1] != [self._start]:
            ids.insert(0, self._start)
        return [*ids, self._end] if add_start and self._end is not None else ids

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

    def _mark(self, settings: Fields, special: Mapping[str, str], role: str) -> int | None:
        """The token that is added at one end of a raw text, if any."""
        return self.vocabulary.get(special.get(role, "")) if settings.flag(f"add_{role}", role == "bos_token") else None

    def _read_added(
        self, config: TokenizerConfig, special: Mapping[str, str], extra: Sequence[Any]
    ) -> dict[str, _Added]:
        added, source = {x.content: _Added(token) for token, x in config.older.items()}, config.settings.source
        for token, entry in (config.listed or {}).items():
            if entry.single_word:
                raise CheckpointError(f"{source}: {entry.content!r:.80} is single_word, which needs a tokenizer.json")
            added[entry.content] = _Added(token, entry.lstrip, entry.rstrip)
        for text in filter(
            None, (*special.values(), *(x for x in extra if isinstance(x, str) and x in self.vocabulary))
        ):
            if text not in added and text not in self.vocabulary:
                raise CheckpointError(f"{source}: the special token {text!r:.80} has no id")
            added.setdefault(text, _Added(self.vocabulary.get(text, 0)))
        return {text: entry for text, entry in added.items() if text}


def _parsed(model: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2  # most models do not need it

    return sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]


def _splitter(added: Mapping[str, _Added]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})")


def _bytes_of(piece: str, is_byte: bool) -> bytes:
    return bytes.fromhex(piece[3:5]) if is_byte else piece.replace(_SPACE, " ").encode()
