"""The tokenizer of a checkpoint that brings a tokenizer.json, or vocab.json and merges.txt."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

from samesay.errors import CheckpointError
from samesay.model.files.fields import Fields
from samesay.model.text.config import Entry, TokenizerConfig
from samesay.model.text.control import AddedToken

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_NORMALISED = "by the normaliser"  # as in the files of Llama 2's time, which put a space after each added token too
# With these, what a token adds to a text does not depend on which token came before it.
_PLAIN_DECODERS = decoders.ByteLevel, decoders.Metaspace, decoders.Sequence
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Whole:
    """A tokenizer in the tokenizers library. `definition` is a tokenizer.json, unless it is already `built`."""

    def __init__(self, definition: bytes, config: TokenizerConfig, built: tokenizers.Tokenizer | None = None) -> None:
        self._inner = built or tokenizers.Tokenizer.from_buffer(definition)
        # Some files were saved with a trainer's settings still on.
        self._inner.no_truncation()
        self._inner.no_padding()
        # What these files were taken for in records before version 3, by which those are matched.
        self.former_definition, self.former_special = definition, config.former_named
        declared = str(config.settings.get("tokenizer_class"))
        if declared.startswith("LlamaTokenizer") and _space_scheme(self._inner) == _NORMALISED:
            self.former_definition += _llama_scheme(config.settings).encode()

        defaults = {role: x for role, x in config.defaults.items() if self._inner.token_to_id(x) is not None}
        named = {role: Entry(x, True, False) for role, x in defaults.items()} | dict(config.named)
        self.special = {role: x.content for role, x in named.items()}
        # Only what changes the ids goes into the definition, so that a tokenizer keeps its fingerprint otherwise.
        spacing = self._follow_the_class(config) if config.has_class else ""
        changes: list[object] = [*self._add_tokens(dataclasses.replace(config, named=named))]
        changes += self._mark_the_ends(config.settings) if built else []
        self.definition = definition + spacing.encode() + (json.dumps(changes).encode() if changes else b"")
        self.id_of, self.is_bpe = self._inner.token_to_id, isinstance(self._inner.model, tokenizers.models.BPE)
        self.decode = functools.partial(self._inner.decode, skip_special_tokens=False)
        self.joins_plainly = isinstance(self._inner.decoder, _PLAIN_DECODERS)

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._inner.get_vocab()

    @property
    def special_tokens(self) -> set[int]:
        return {token for token, added in self._inner.get_added_tokens_decoder().items() if added.special}

    @property
    def added_tokens(self) -> dict[str, AddedToken]:
        added, named = self._inner.get_added_tokens_decoder(), {*self.special.values(), *self._also_special}
        return {x.content: AddedToken(token, x.special or x.content in named) for token, x in added.items()}

    def with_aliases(self, aliases: Mapping[str, str]) -> Callable[[str], list[int]]:
        """An encoder that knows these tokens by their aliases alone, and adds none."""
        model, added = self._inner.model, self._inner.get_added_tokens_decoder()
        other = tokenizers.Tokenizer(model)  # which is shared, not copied
        other.normalizer, other.pre_tokenizer = self._inner.normalizer, self._inner.pre_tokenizer
        renamed = {
            token: tokenizers.AddedToken(aliases[x.content], lstrip=x.lstrip, rstrip=x.rstrip, normalized=False)
            for token, x in added.items()
            if x.content in aliases
        }
        other.add_tokens(list((added := added | renamed).values()))
        # A model that has a name in its own vocabulary may still arrive at it, and then it is spelled out.
        unknown = getattr(model, "unk_token", None) or self.special.get("unk_token", "<unk>")
        meant = {
            token: [piece.id for character in name for piece in model.tokenize(character)]
            for name in aliases.keys() - {unknown}
            if (token := model.token_to_id(name)) is not None
        }
        meant |= {other.token_to_id(x.content): [token] for token, x in added.items()}

        def encode(text: str) -> list[int]:
            [encoding] = other.encode_batch([text], add_special_tokens=False)
            return [token for found in encoding.ids for token in meant.get(found, (found,))]

        return encode

    def token_bytes(self, count: int) -> list[bytes]:
        """Each token's bytes: what it adds after another. Only part of a character has to be read off its name."""
        before = self.decode(anchor := self.encode("a", add_start=False))
        texts = self._inner.decode_batch([[*anchor, token] for token in range(count)], skip_special_tokens=False)
        return [
            _named_bytes(self._inner.id_to_token(token) or "")
            if "\ufffd" in text
            else text.removeprefix(before).encode()
            for token, text in enumerate(texts)
        ]

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        # Unlike encode(), this lets go of the GIL, so a long prompt does not stall the engine.
        [encoding] = self._inner.encode_batch([text], add_special_tokens=add_start)
        ids = encoding.ids
        return ids[1:] if len(ids) > 1 and ids[0] == ids[1] and encoding.sequence_ids[0] is None else ids

    def _follow_the_class(self, config: TokenizerConfig) -> str:
        """Puts a space before the text where the class in transformers would. Returns what that changed."""
        inner, settings = self._inner, config.settings
        splitter, own = inner.pre_tokenizer, _space_scheme(inner)
        if config.kind in ("GPT2", "GPTNeoX") and isinstance(splitter, pre_tokenizers.ByteLevel):
            if splitter.add_prefix_space == (spaced := settings.flag("add_prefix_space", False)):
                return ""
            splitter.add_prefix_space = spaced
            return f"add_prefix_space={spaced}"
        if config.kind != "Llama" or own in (None, scheme := _llama_scheme(settings)):
            return ""
        inner.normalizer, inner.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        inner.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (scheme != "never"))
        if any(x.normalized for x in inner.get_added_tokens_decoder().values()):
            # Some versions of the library would go on looking for them as the old normaliser spelled them.
            self._inner = tokenizers.Tokenizer.from_str(inner.to_str())
        return scheme

    def _add_tokens(self, config: TokenizerConfig) -> list[Entry]:
        """Adds what the config has and the definition lacks, in transformers' order. Returns what can change an id."""
        inner = self._inner
        have = {x.content: _entry(x) for x in inner.get_added_tokens_decoder().values()}
        if (listed := config.listed) is None:
            taken = inner.get_added_tokens_decoder()
            listed = {token: x for token, x in config.older.items() if token not in taken and x.content not in have}
        wanted = {x.content: x for _, x in sorted(listed.items())}
        for entry in (*config.named.values(), *config.extra):
            if entry.content not in have:
                wanted.setdefault(entry.content, entry)
        self._also_special = {text for text, x in wanted.items() if x.special}
        # Whether a token is special changes no id, and constraints go by the definition's word for it.
        entries = [x._replace(special=have.get(text, x).special) for text, x in wanted.items() if text]
        entries = [x for x in entries if x != have.get(x.content)]
        if entries:
            inner.add_tokens([tokenizers.AddedToken(**x._asdict()) for x in entries])
        if inner.normalizer is None:
            return [x for x in entries if x._replace(normalized=not x.normalized) != have.get(x.content)]
        return entries

    def _mark_the_ends(self, settings: Fields) -> list[str]:
        """Has a raw text start and end as the settings say, where there is no tokenizer.json to. Returns how."""
        start, end = (
            [text] if settings.flag(f"add_{role}", False) and (text := self.special.get(role)) else []
            for role in ("bos_token", "eos_token")
        )
        marks = [{"id": str(n), "ids": [self._inner.token_to_id(x)], "tokens": [x]} for n, x in enumerate(start + end)]
        template = ["0"] * len(start) + ["$A"] + [str(len(start))] * len(end)
        self._inner.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
        return template + start + end


def from_merges(vocabulary: Fields, merges: str, config: TokenizerConfig) -> Whole:
    """The tokenizer of a checkpoint that has only vocab.json and merges.txt, whose class has to tell the rest."""
    if config.kind not in ("GPT2", "GPTNeoX", "Qwen2"):
        named = f", {config.kind:.40}Tokenizer," if config.kind else ""
        raise CheckpointError(
            f"{vocabulary.source} and merges.txt do not say how to split a text, and the tokenizer's class{named} "
            "is not GPT2Tokenizer, GPTNeoXTokenizer or Qwen2Tokenizer; save a tokenizer.json with transformers"
        )
    pairs = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", merges), 1):
        if len(pair := line.split()) == 2 and not line.startswith("#version"):
            pairs.append((pair[0], pair[1]))
        elif pair and not line.startswith("#version"):
            raise CheckpointError(f"line {number} of merges.txt must have two tokens, but is {line!r:.80}")
    if not pairs:
        raise CheckpointError(f"the merges.txt beside {vocabulary.source} is empty")
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(dict(vocabulary.values), pairs))
    spaced, is_qwen = config.settings.flag("add_prefix_space", False), config.kind == "Qwen2"
    inner.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=spaced, use_regex=not is_qwen)
    if is_qwen:
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), "isolated")
        inner.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    if config.kind != "GPT2":
        inner.normalizer = tokenizers.normalizers.NFC()
    inner.decoder = decoders.ByteLevel()
    definition = json.dumps([config.kind, spaced, sorted(vocabulary.values.items()), pairs]).encode()
    return Whole(definition, config, inner)


def _entry(token: tokenizers.AddedToken) -> Entry:
    return Entry(*(getattr(token, name) for name in Entry._fields))


def _llama_scheme(settings: Fields) -> str:
    if not settings.flag("add_prefix_space", True):
        return "never"
    return "always" if settings.flag("legacy", False) else "first"


def _space_scheme(inner: tokenizers.Tokenizer) -> str | None:
    """Where a definition in SentencePiece's manner puts a space, in Metaspace's words. None for any other."""
    splitter, sample = inner.pre_tokenizer, inner.normalizer and inner.normalizer.normalize_str("a b")
    if isinstance(splitter, pre_tokenizers.Metaspace):
        return "split" if splitter.split else splitter.prepend_scheme
    schemes = {f"{_SPACE}a{_SPACE}b": _NORMALISED, f"a{_SPACE}b": "never"}
    return schemes.get(sample) if splitter is None else None


def _named_bytes(name: str) -> bytes:
    """The bytes in a token's name. SentencePiece uses hex, and GPT-2 a byte's own character or one from U+0100 on."""
    if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
        return bytes.fromhex(name[3:5])
    if all(ord(character) < 256 + len(_UNPRINTABLE) for character in name):
        return bytes(code if code < 256 else _UNPRINTABLE[code - 256] for code in map(ord, name))
    return name.replace(_SPACE, " ").encode()
